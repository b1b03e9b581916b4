"""The rows of tables as listings."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_pipeline import arrow
from data_pipeline.decoding.images import SUFFIXES
from data_pipeline.labels.columns import column_named
from data_pipeline.manifest import Column, Listing, Manifest
from data_pipeline.names import some, split_named
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Account, as_flags
from data_pipeline.readers.inventory import absolute_folder, has_suffix
from data_pipeline.readers.join import Candidates, Finder
from data_pipeline.readers.table import Table, holds_masks
from data_pipeline.stores.encoded import FileStore
from util.errors import UsageError


@dataclass(frozen=True)
class Listed:
    """Images that were listed by other means, with the paths that a table may know them by."""

    listing: Listing
    make_candidates: Callable[[], Candidates]

    @cached_property
    def candidates(self) -> Candidates:
        return self.make_candidates()

    def finder(self, only_those: bool) -> Finder:
        return Finder(lambda: self.candidates, only_those)

    def rows_of(self, table: Table) -> np.ndarray:
        return arrow.positions(table.files["path"].chunk(0), self.candidates.paths)

    def take(self, rows: np.ndarray) -> Listing:
        labels = [replace(column, load=partial(_taken, column, rows)) for column in self.listing.labels or ()]
        return replace(self.listing, manifest=self.listing.manifest.take(rows), labels=labels)


def _taken(column: Column, rows: np.ndarray) -> pa.Array:
    return column.load().take(rows)


def list_tables(
    tables: Sequence[Table], listed: Listed | None, options: SourceOptions, wants_masks: bool, account: Account
) -> list[Listing]:
    """One for each table. With `listed`, the rows are those images, and otherwise they are named as the tables do."""
    described = [table for table in tables if table.columns]
    split_lists = [table for table in tables if not table.columns and (table.split or table.split_column)]
    if len(described) != 1 or described[0].split or described[0].split_column:
        split_lists = []
    tables = [table for table in tables if table not in split_lists]
    bases = [listed.take(listed.rows_of(table)) for table in tables] if listed else _as_named(tables)
    listings = []
    for table, base in zip(tables, bases, strict=True):
        manifest = replace(base.manifest.with_columns(line=table.lines), origins=(table.sheet.origin,))
        if table.splits is not None:
            manifest = manifest.with_columns(split=table.splits)
        elif split_lists:
            manifest = manifest.with_columns(split=_by_lists(table, split_lists))
        elif table.split and (tables[1:] or manifest.splits == [None]):
            manifest = manifest.with_split(table.split)
        elif manifest.splits == [None]:
            folders = arrow.around_last("/", table.files["path"].chunk(0), 0)
            manifest = with_splits_of_folders(manifest, folders.dictionary_encode(), table.file.parent)
        if wants_masks and (column := mask_column(table, options)):
            manifest = manifest.with_columns(mask=table.masks(column))
        if table.sheet.encoding == "cp1252" and not options.encoding:
            account.note(f"{table.file} is read as Windows-1252. If its names come out wrong, give --encoding")
        labels = base.labels if base.labels and not options.label_column else None
        listings.append(
            Listing(manifest, table.sheet.where, table.columns, labels, base.label_source, table.file.parent)
        )
    account.used_options |= {"path_column", "encoding", *["label_column"] * wants_masks}
    return listings


def _as_named(tables: Sequence[Table]) -> list[Listing]:
    """A name starts at the deepest folder that all the tables' entries start at or below."""
    found = pa.concat_tables([table.files for table in tables]).combine_chunks()
    paths, names = found["path"].chunk(0), found["name"].chunk(0)
    folders, base = arrow.distinct(found["base"].chunk(0))
    starts = list(map(os.fsdecode, folders))
    root = absolute_folder(os.path.commonpath(list(filter(None, starts)) or ["."]))
    if any(prefixes := [start.removeprefix(root) for start in starts]):
        names = arrow.joined(arrow.paths(prefixes).take(base), names)
    shown = root if tables[0].file.is_absolute() else os.path.relpath(root)
    whole = Manifest.of(FileStore("" if shown == "." else shown, names), names, arrow.positions(paths, paths))
    ends = np.cumsum([len(table.lines) for table in tables]).tolist()
    parts = (whole.table[end - len(table.lines) : end] for table, end in zip(tables, ends, strict=True))
    return [Listing(replace(whole, table=part), "") for part in parts]


def _by_lists(table: Table, lists: Sequence[Table]) -> pa.Array:
    """Lists without labels, such as train.txt and test.txt, give the splits of a table that has none."""
    paths, splits = table.files["path"].chunk(0), np.full(len(table.lines), None, object)
    for listed in lists:
        rows = np.flatnonzero((places := arrow.positions(paths, listed.files["path"].chunk(0))) >= 0)
        if twice := [row for row in rows.tolist() if splits[row] not in (None, listed.split)]:
            raise UsageError(f"{table.place(twice[0])}: its image is in {listed.file}, and in another split's list too")
        splits[rows] = listed.split if listed.splits is None else arrow.to_numpy(listed.splits)[places[rows]]
    if "train" not in splits:
        splits[splits == None] = "train"  # noqa: E711 (of each element)
    if None in splits:
        where = table.place(splits.tolist().index(None))
        raise UsageError(f"{where}: its image is in none of {some(each.file for each in lists)}. Add it to one")
    return arrow.texts(splits)


def with_splits_of_folders(manifest: Manifest, parents: pa.DictionaryArray, home: Path) -> Manifest:
    """Where all the images lie in folders such as train/ and test/. If only some lie in train/, none is held out."""
    found, which = parents.dictionary.to_pylist(), parents.indices
    folders, inside = [os.fsdecode(folder).split("/") for folder in found], absolute_folder(home).split("/")[:-1]
    shared = os.path.commonprefix(folders)  # noqa: RUF071 (of lists of names)
    splits = [next(filter(None, map(split_named, names[len(shared) :])), None) for names in folders]
    above = shared[len(inside) :] if shared[: len(inside)] == inside else []
    if "train" in splits and None not in splits:
        return manifest.with_columns(split=arrow.texts(splits).take(which))
    return manifest.with_split("train") if "train" in (*splits, *map(split_named, above)) else manifest


def mask_column(table: Table, options: SourceOptions) -> Column | None:
    files = [column for column in table.columns if any(has_suffix(cell, SUFFIXES) for cell in column.sample)]
    if files and options.label_column:
        return column_named(options.label_column, "--label_column", table.columns, table.sheet.where)
    if len(files := list(filter(holds_masks, files)) or files) > 1:
        advice = as_flags(label_column=files[0].heading or files[0].number)
        raise UsageError(
            f"{table.sheet.where}: any of the columns {some(files)} could name the masks. Choose: {advice}"
        )
    return files[0] if files else None
