"""Finds the tables in a folder that list its images."""

import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from data_pipeline import arrow
from data_pipeline.labels.columns import matching
from data_pipeline.names import HELD_OUT, some, split_mentioned, split_named, words
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import as_flags
from data_pipeline.readers.inventory import PARQUET, TABLES, Folder, Inventory, has_suffix
from data_pipeline.readers.join import Candidates, Finder
from data_pipeline.readers.parquet import holds_images
from data_pipeline.readers.patterns import any_of, literal
from data_pipeline.readers.sheets import open_sheet
from data_pipeline.readers.table import Table
from util.errors import UsageError

_MAX_TABLES = 64  # text files in one folder. More are a caption or the boxes of each image
_NO_LISTS = re.compile("submission|readme", re.IGNORECASE)
_CLASS_LISTS = {"classes", "classnames", "map", "mapping"}  # whose numbers may by chance be the ids of images
_PREDICTED = re.compile(r"probability(_.+)?|predicted_.+")  # the headings that `predict` writes


def _is_list_folder(name: str) -> bool:
    return name.lower() in ("meta", "annotations", "labels", "lists", "splits")


def home_of(folder: Path) -> Path:
    """The data's folder is the tables' own, or the one above a folder such as meta/."""
    return Path(os.path.normpath(folder / "..")) if _is_list_folder(folder.absolute().name) else folder


def finder_in(home: Path) -> Finder:
    """Among all its images, which are listed only if a table needs that."""
    return Finder(cache(lambda: all_images(Inventory(home))))


def all_images(inventory: Inventory) -> Candidates:
    return Candidates(inventory.absolute(np.flatnonzero(inventory.is_image)))


def top_files(inventory: Inventory, suffixes: tuple[str, ...]) -> list[Path]:
    """Not those that lie among the images of one class or one patient."""
    tops = set(_top_folders(inventory.tree(inventory.is_image)))
    is_wanted = inventory.with_suffix(suffixes)
    counts = np.bincount(inventory.folder_of[is_wanted], minlength=len(inventory.folders))
    is_wanted &= np.array([folder in tops for folder in inventory.folders])[inventory.folder_of]
    is_wanted &= (counts <= _MAX_TABLES)[inventory.folder_of] | inventory.with_suffix((".csv", ".tsv", ".jsonl"))
    return [inventory.root / path for path in arrow.path_list(inventory.paths.filter(is_wanted))]


def _top_folders(folder: Folder) -> Iterator[str]:
    yield folder.path
    is_wrapper = len(folder.filled) == 1
    for child in folder.children:
        if is_wrapper or not child.total or split_named(child.name) or _is_list_folder(child.name):
            yield from _top_folders(child)


def tables_in(inventory: Inventory, finder: Finder, options: SourceOptions) -> tuple[list[Table], list[UsageError]]:
    """Those that list images and are not saved predictions, and why others could not be read."""
    tables, errors = [], []
    for file in top_files(inventory, TABLES + PARQUET):
        is_text, said = has_suffix(file, (".txt",)), words(file.stem)
        is_sidecar = is_text and re.search(r"\d", file.stem) and not split_mentioned(file.stem)
        if is_sidecar or _NO_LISTS.search(file.stem) or (has_suffix(file, PARQUET) and holds_images(file)):
            continue
        try:
            table = Table(open_sheet(file, options.encoding), finder, options)
        except UsageError as error:
            errors += [] if is_text else [error]  # most text files are prose
            continue
        has_paths = any("." in cell for cell in table.images.sample)
        if (has_paths or _CLASS_LISTS.isdisjoint(said)) and not any(map(_PREDICTED.fullmatch, table.header)):
            tables.append(table)
    return tables, errors


def with_the_columns(tables: list[Table], options: SourceOptions) -> list[Table]:
    """Without those that lack a column which the user names and another has. A held-out one may lack it."""
    for name in filter(None, (options.label_column, options.group_column)):
        first = name.partition(",")[0]
        if having := [each for each in tables if matching(first, each.columns) or matching(name, each.columns)]:
            tables = [each for each in tables if each in having or not each.columns or each.split in HELD_OUT]
    return tables


def one_for_each_split(tables: list[Table], root: Path, needs_training: bool) -> list[Table]:
    """Of train.csv and train_folds.csv, or of train.csv and notes.csv, the one that is named just for its split."""
    by_split: dict[str | None, list[Table]] = {}
    for table in tables:
        only_splits = table.split_column and not table.columns
        by_split.setdefault("every" if only_splits else table.split, []).append(table)
    if any(table.columns for table in by_split.get("train", ())):
        by_split.pop(None, None)
    elif tables and needs_training and by_split.keys() <= {*HELD_OUT}:
        raise UsageError(f"{some(each.file for each in tables)} lists held-out images, and no table the training ones")
    best = [[table for table in found if split_named(table.file.stem)] or found for found in by_split.values()]
    chosen = [found[0] for found in best]
    if rivals := next((found for found in best if found[1:]), None):
        advice = as_flags(table=pattern_of(chosen, root))
        raise UsageError(f"any of {some(table.file for table in rivals)} could be the list. Choose, as in {advice}")
    return chosen


def pattern_of(tables: list[Table], root: Path) -> str:
    return any_of([literal(table.file.relative_to(root).as_posix()) for table in tables])
