"""Refuses a folder whose layout gives labels or masks, if a file that would go unused may say otherwise."""

import mmap
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from data_pipeline import arrow
from data_pipeline.labels.classes import MIN_IMAGES_TO_JUDGE
from data_pipeline.labels.columns import group_columns, headed_as_labels
from data_pipeline.manifest import Column
from data_pipeline.names import HELD_OUT
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import as_flags
from data_pipeline.readers.inventory import SPREADSHEETS, Inventory, absolute_folder, has_suffix
from data_pipeline.readers.join import Candidates, Finder
from data_pipeline.readers.layouts import Layout
from data_pipeline.readers.sheets import open_sheet
from data_pipeline.readers.table import Table
from data_pipeline.readers.table_search import pattern_of, top_files
from data_pipeline.readers.tables import Listed
from util.errors import UsageError

_SOUGHT_NAMES = 8  # of images, in a file of annotations


def refuse_leftovers(
    inventory: Inventory, layout: Layout, tables: list[Table], listed: Listed, options: SourceOptions
) -> None:
    as_found, has_classes = as_flags(images=layout.images, masks=layout.masks), bool(listed.listing.labels)

    def refusal(table: Table, what: str, other_flags: str = "") -> UsageError:
        advice = f"{other_flags} {as_flags(table=pattern_of(_with_other_splits(table, tables), inventory.root))}"
        return UsageError(
            f"{table.file} lists these images, with {what}. To use it, give {advice.strip()}. "
            f"To go by the folders alone, give {as_found}"
        )

    for table in tables:
        if has_classes and not _agrees(table, listed, options):
            raise refusal(table, "other labels than the folders' names")
    if set(HELD_OUT).isdisjoint(listed.listing.manifest.splits):
        for table in tables:
            if table.split_column or table.split in HELD_OUT:
                raise refusal(table, "splits", as_found)
    if has_classes and (file := _labels_of_folders(inventory, options)):
        raise UsageError(
            f"{file} has a row for each folder, and may hold other labels than the folders' names. "
            f"To use it, give it a row for each image. To go by the folders, give {as_found}"
        )
    if has_classes and (file := _annotations(inventory, listed)):
        raise UsageError(
            f"{file} may hold other labels than the folders' names, and is of a kind that is not read. "
            f"To use it, save it as CSV, with a column of images. To go by the folders, give {as_found}"
        )


def _agrees(table: Table, listed: Listed, options: SourceOptions) -> bool:
    """Whether its labels divide the images as the folders do, under whatever names."""
    assert listed.listing.labels is not None
    rows = arrow.positions(table.find(table.images)["path"].chunk(0), listed.candidates.paths)
    folders = arrow.distinct(listed.listing.labels[0].load())[1][rows[rows >= 0]]
    others = [column for column in table.columns if column not in group_columns(table.columns, options)]
    columns = [column for column in headed_as_labels(others) or others if not _holds_ids(column)]
    for column in columns:
        cells = arrow.distinct(column.load())[1][rows >= 0]
        if len(set(zip(folders.tolist(), cells.tolist(), strict=True))) == len(set(folders)) == len(set(cells)):
            return True
    return not columns


def _holds_ids(column: Column) -> bool:
    return len(set(column.sample)) == len(column.sample) >= MIN_IMAGES_TO_JUDGE and all(map(str.isdigit, column.sample))


def _labels_of_folders(inventory: Inventory, options: SourceOptions) -> Path | None:
    """A table such as one of patients, with a column that some folders share and others do not."""
    folders = (absolute_folder(inventory.root) + folder[:-1] for folder in inventory.folders[1:])
    finder = Finder(cache(lambda: Candidates(arrow.paths(folders))), only_those=True)
    for file in top_files(inventory, (".csv", ".tsv", ".jsonl")):
        with suppress(UsageError):
            table = Table(open_sheet(file, options.encoding), finder, options)
            is_by_folder = len(table.images.load().unique()) == len(table.lines)
            if is_by_folder and any(1 < len(each.load().unique()) <= len(table.lines) / 2 for each in table.columns):
                return file
    return None


def _with_other_splits(first: Table, tables: list[Table]) -> list[Table]:
    alike = [table for table in tables if table.split and table.file.suffix == first.file.suffix]
    return list({table.split: table for table in [*reversed(alike), first]}.values()) if first.split else [first]


def _annotations(inventory: Inventory, listed: Listed) -> Path | None:
    """A spreadsheet, or JSON or XML that names most of a few images."""
    paths = listed.candidates.paths
    few = arrow.path_list(paths.take(np.unique(np.linspace(0, len(paths) - 1, _SOUGHT_NAMES).astype(int))))
    names = [os.fsencode(path.rpartition("/")[2]) for path in few]
    for file in top_files(inventory, (".json", ".xml", *SPREADSHEETS)):
        if has_suffix(file, SPREADSHEETS):
            return file
        if file.stat().st_size:
            with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if 2 * sum(content.find(name) >= 0 for name in names) > len(names):
                    return file
    return None
