"""A folder of image files, labelled by its subfolders or else by the tables that lie in it."""

import re
from dataclasses import replace
from pathlib import Path

from data_pipeline.image_set import Splits
from data_pipeline.sources.files import Reading
from data_pipeline.sources.folders import is_wrapper, open_folders, remove_masks
from data_pipeline.sources.labels import some, split_mentioned, split_named, words
from data_pipeline.sources.listed_files import ANNOTATION_FOLDERS, usual_bases
from data_pipeline.sources.listed_val import with_listed_val
from data_pipeline.sources.parquet import holds_images
from data_pipeline.sources.request import Request
from data_pipeline.sources.table import NoPaths, Table
from data_pipeline.sources.tables import join_tables, split_of
from data_pipeline.sources.tree import ARRAYS, PARQUET, SHARDS, TABLES, Folder, has_suffix
from util.errors import UsageError

# Files of numbered classes, whose numbers may by chance be the ids of images.
_CLASS_LISTS = {"classes", "classnames", "map", "mapping"}
_PREDICTED = re.compile(r"probability(_.+)?|predicted_.+")  # the headings that `predict` writes


def open_tree(tree: Folder, reading: Reading, notes: list[str], request: Request) -> Splits:
    if masks := [] if request.options.lenient_data else remove_masks(tree):
        notes.append(f"ignored folders of masks: {some(masks)}. To read them too, give --lenient_data")
    levels, folder_notes = [tree], list(notes)
    while is_wrapper(tree, request.scoring):
        ignored = f", and ignoring {tree.loose} beside it" if tree.loose else ""
        folder_notes.append(f"{tree.path} has its images in one folder: using {tree.filled[0].path}{ignored}")
        levels.append(tree := tree.filled[0])
    files = [file for level in levels for file in table_files(level)]
    names_column = request.options.label_column or request.options.path_column or request.options.group_column
    if (names_column or request.labels == "raw") and (tables := listings(files, notes, request)):
        return _open_listings(tables, reading, notes, request)
    splits = open_folders(tree, reading, folder_notes, request)
    if len(splits.class_names) < 2 and request.labels != "ignored":
        table_notes: list[str] = []
        if listed := _labelled_by_tables(files, levels, splits, reading, table_notes, request):
            return replace(listed, notes=notes + table_notes)
        folder_notes += table_notes
        if masks and request.labels == "needed":
            raise UsageError(
                f"{masks[0]} holds masks for the images beside it. That looks like segmentation, which is"
                " main_segment.py. If these folders are classes after all, give --lenient_data"
            )
    elif listed := with_listed_val(splits, tree.path, files, reading, request):
        return listed
    if unused := [file for file in files if split_of(file) or not has_suffix(file, (".txt",))] + tree.find(
        ARRAYS + SHARDS
    ):
        folder_notes.append(f"reading the image files, not {some(unused)}. To use such a file, give it as --data_path")
    return splits


def table_files(folder: Folder) -> list[Path]:
    """The tables in a folder, in its splits' folders, and in a folder such as meta/."""
    inner = [child for child in folder.children if split_named(child.name) or child.name.lower() in ANNOTATION_FOLDERS]
    files = (file for place in (folder, *inner) for file in place.data_files if has_suffix(file, TABLES + PARQUET))
    return [file for file in files if {"submission", "readme"}.isdisjoint(words(file.stem))]


def listings(files: list[Path], notes: list[str], request: Request) -> list[Table]:
    """Those that list images, and are not saved predictions."""
    tables = []
    for file in dict.fromkeys(files):
        try:
            if not (has_suffix(file, PARQUET) and holds_images(file)):
                tables.append(Table(file, request))
        except UsageError as error:
            if has_suffix(file, (".txt",)):  # most are prose
                continue
            if request.needs_labels and not isinstance(error, NoPaths):
                raise
            notes.append(f"not used: {error}")
    tables = [table for table in tables if table.has_suffixes or _CLASS_LISTS.isdisjoint(words(table.file.stem))]
    return [table for table in tables if not any(map(_PREDICTED.fullmatch, table.header))]


def one_for_each_split(tables: list[Table], notes: list[str], request: Request) -> list[Table]:
    """Of train.csv and train_folds.csv, or of train.csv and notes.csv, the one that is named just for its split."""
    by_split: dict[str | None, list[Table]] = {}
    for table in tables:
        by_split.setdefault(split_of(table.file), []).append(table)
    if "train" in by_split:
        by_split.pop(None, None)
    elif None not in by_split and not request.scoring:
        raise UsageError(
            f"{some(table.file for table in tables)} lists held-out images, and no table the training ones"
        )
    chosen = []
    for rivals in by_split.values():
        if len(best := [table for table in rivals if split_named(table.file.stem)] or rivals) > 1:
            raise UsageError(f"any of {some(table.file for table in best)} could be the list. Give one as --data_path")
        chosen += best
    unused = f", not {some(table.file for table in tables if table not in chosen)}" if len(chosen) < len(tables) else ""
    notes.append(f"reading the list in {some(table.file for table in chosen)}{unused}")
    return chosen


def _open_listings(tables: list[Table], reading: Reading, notes: list[str], request: Request) -> Splits:
    return join_tables(one_for_each_split(tables, notes, request), reading, notes, request)


def _labelled_by_tables(
    files: list[Path], levels: list[Folder], folders: Splits, reading: Reading, notes: list[str], request: Request
) -> Splits | None:
    tables, tried = listings(files, notes, request), list[str]()
    plain = _plain([table for table in tables if any(table.file in level.data_files for level in levels)])
    optional = request.labels == "optional"
    if request.options.lenient_data and (plain or optional):
        tables = plain
    if not tables:
        return None
    try:
        listed = _open_listings(tables, reading, tried, request)
    except UsageError as error:
        if request.labels == "needed" or (plain and not optional):
            raise
        notes.append(f"not used: {error}")
        return None
    if not listed.class_names:
        notes += [note for note in tried if not note.startswith("reading the list")]
        return None
    count = len(listed.train) + len(listed.val or ())
    if count < len(folders.train):
        notes.append(f"{listed.label_source} labels {count:,} images, of {len(folders.train):,}")
        if optional and not plain:  # more images are worth more than labels to a recipe that needs none
            return None
    if folders.val is not None and listed.val is None and not request.scoring:
        tried.append(f"the held-out folder of {folders.description} is no split here: no table lists it as one")
    notes += tried
    return listed


def _plain(tables: list[Table]) -> list[Table]:
    """CSV files of paths, one or one for each split. Version 0.1 knew no others, and its runs keep their images."""
    plain = [
        table
        for table in tables
        if has_suffix(table.file, (".csv", ".tsv")) and table.has_suffixes and table.base in usual_bases(table.file)
    ]
    named = [split_mentioned(table.file.stem) for table in plain]
    return plain if len(plain) == 1 or (all(named) and len(set(named)) == len(named)) else []
