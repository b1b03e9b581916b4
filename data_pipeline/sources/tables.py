"""Tables of paths, with optional labels and splits, as a data set."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import compress, count
from pathlib import Path

from data_pipeline.image_set import Splits
from data_pipeline.sources.cells import PROBED_ROWS, cell_at
from data_pipeline.sources.columns import Columns
from data_pipeline.sources.files import ImageFiles, Reading
from data_pipeline.sources.groups import groups_from_text
from data_pipeline.sources.labels import (
    Part,
    class_name,
    labels_from_text,
    some,
    split_mentioned,
    split_named,
    splits_to_open,
)
from data_pipeline.sources.raw import join_parts, raw_labels
from data_pipeline.sources.request import AS_FOUND, Request
from data_pipeline.sources.table import NoPaths, Table
from util.errors import UsageError

__all__ = ["PROBED_ROWS", "NoPaths", "Table", "join_tables", "open_tables", "split_of", "table_images"]


@dataclass
class _Rows:
    """The rows of one split."""

    paths: list[str] = field(default_factory=list)
    labels: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))  # for each column of them
    repeated: dict[int, list[str]] = field(default_factory=dict)  # an image's labels, where each has a row of its own
    groups: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    index_of: dict[str, int] = field(default_factory=dict)  # each file's first row
    label_source: str = ""

    def place(self, index: int) -> str:
        return self.tables[index].sheet.place(self.lines[index])

    def by_folder(self) -> dict[str | None, "_Rows"]:
        """The rows by split, if their paths part ways at folders such as train/ and test/. Otherwise nothing."""
        folders = {folder: folder.split("/") for folder in {path.rpartition("/")[0] for path in self.paths}}
        depth = len(os.path.commonprefix(list(folders.values())))  # noqa: RUF071 (of lists of names)
        splits = {folder: split_named(cell_at(parts, depth)) for folder, parts in folders.items()}
        if None in splits.values() or not {"train"} < set(splits.values()):
            return {}
        found = [splits[path.rpartition("/")[0]] for path in self.paths]
        return {split: self._where([own == split for own in found]) for split in dict.fromkeys(found)}

    def _where(self, is_kept: list[bool]) -> "_Rows":
        kept = {name: list(compress(getattr(self, name), is_kept)) for name in ("paths", "groups", "lines", "tables")}
        labels = {place: list(compress(column, is_kept)) for place, column in self.labels.items()}
        indices = enumerate(compress(count(), is_kept))
        repeated = {new: self.repeated[old] for new, old in indices if old in self.repeated}
        return replace(self, labels=labels, repeated=repeated, **kept)  # type: ignore[arg-type]


class _Listing:
    """The rows of tables by split, with their labels still as text."""

    def __init__(self, tables: list[Table], request: Request) -> None:
        self.request, self.splits = request, defaultdict[str | None, _Rows](_Rows)
        self.fault, self.repeats = "", 0  # the first fault that spoils the labels, and the rows left out
        is_comparable = len({table.base.is_absolute() for table in tables}) == 1
        self.root = os.path.commonpath([table.base for table in tables]) if is_comparable else ""

    def read(
        self, table: Table, label_columns: Sequence[int | None], group_column: int | None, split: str | None
    ) -> None:
        base = table.base.relative_to(self.root) if self.root else table.base
        prefix = "" if base == Path() else f"{base}/"
        present = [column for column in label_columns if column is not None]
        source = table.columns.source(*present) if present else ""
        split_column, split_in, width = table.columns.split(self.request), cache(split_named), table.columns.width
        # A folder's train/ is not scored just because one table lists it together with test/.
        by_folder = self.request.scoring and not self.request.names_train and split is None
        inside, named = table.base.parts[len(table.file.parent.parts) :], set[bool]()
        for line, path, cells in table.rows():
            if by_folder:
                split = split_in(inside[0] if inside else path.rpartition("/")[0].partition("/")[0])
                named.add(split is not None)
                if len(named) > 1 and split_column is None:
                    raise UsageError(
                        f"{table.file} lists images both inside and outside a split's folder, such as train/."
                        " To score them all, give the table itself as --data_path"
                    )
            if split_column is not None and not (split := split_in(name := cell_at(cells, split_column))):
                raise UsageError(f'{table.sheet.place(line)}: the split is "{name}". Use train, val or test.')
            if len(cells) != width and present and not self.fault:
                self.fault = table.shifted_cells(line, cells, present[0])
            rows, identity = self.splits[split], table.finder.identity(path)
            labels = ["" if column is None else cell_at(cells, column) for column in label_columns]
            is_more = identity in rows.index_of and self.request.labels == "raw" and len(labels) == 1
            for other in self.splits.values():
                if identity in other.index_of and not (is_more and other is rows):
                    self._check_repeat(f'{table.sheet.place(line)}: "{path}"', identity, labels, split, other)
            if is_more and labels[0] != (earlier := rows.labels[0][rows.index_of[identity]]):
                rows.repeated.setdefault(rows.index_of[identity], [earlier]).append(labels[0])
                continue
            if identity in rows.index_of and not self.request.options.lenient_data:
                self.repeats += 1  # a made split could put the two on either side
                continue
            rows.index_of.setdefault(identity, len(rows.paths))
            rows.paths.append(path if path.startswith("/") else prefix + path)
            for place, label in enumerate(labels):
                rows.labels[place].append(label)
            if self.request.options.group_column:
                rows.groups.append("" if group_column is None else cell_at(cells, group_column))
            rows.lines.append(line)
            rows.tables.append(table)
            rows.label_source = source

    def _check_repeat(self, image: str, identity: str, labels: list[str], split: str | None, other: _Rows) -> None:
        first = other.index_of[identity]
        label, earlier = ", ".join(labels), ", ".join(column[first] for column in other.labels.values())
        if other is not self.splits[split]:
            fault = f"{image} is in the {split} split, and in another too ({other.place(first)}). Delete one row."
            if not self.request.options.lenient_data:
                raise UsageError(fault)
            self.fault = self.fault or fault
        elif not self.fault and class_name(label) != class_name(earlier):
            self.fault = (
                f'{image} is labelled "{label}", and "{earlier}" too ({other.place(first)}).'
                " That looks like a mistake or like multi-label data, which is --task multilabel."
            )


def open_tables(files: list[Path], reading: Reading, notes: list[str], request: Request = AS_FOUND) -> Splits:
    """One table, or one for each split."""
    return join_tables([Table(file, request) for file in files], reading, notes, request)


def split_of(table: Path) -> str | None:
    """By the table's own name, as in train.csv, or its folder's, as in train/metadata.csv."""
    return split_mentioned(table.stem) or split_named(table.parent.name)


def join_tables(tables: list[Table], reading: Reading, notes: list[str], request: Request) -> Splits:
    tables = sorted(tables, key=lambda table: split_of(table.file) in ("val", "test"))
    listing, where = _Listing(tables, request), some(table.file for table in tables)
    first, is_raw = tables[0].columns, request.labels == "raw"
    by_table: list[list[int | None]]
    if is_raw:
        chosen = first.raw_labels(notes, request)
        by_table = [[_counterpart(first, column, table.columns) for column in chosen] for table in tables]
    else:
        by_table = [[column] for column in _label_columns(tables, notes, request)]
    group = first.group(request)
    for table, columns in zip(tables, by_table, strict=True):
        if table.encoding == "cp1252" and not request.options.encoding:
            notes.append(f"{table.file} is read as Windows-1252. If its names come out wrong, give --encoding")
        if table.base not in (table.file.parent, Path()):
            notes.append(f"the images of {table.file} are taken from {table.base}")
        named_split = split_of(table.file) if len(tables) > 1 or request.scoring else None
        listing.read(table, columns, _counterpart(first, group, table.columns), named_split)
    if listing.fault and request.options.lenient_data:
        notes.append(listing.fault)
    elif listing.fault:
        request.give_up_labels(listing.fault, notes)
        request = replace(request, labels="ignored")
    if listing.repeats:
        notes.append(f"ignored {listing.repeats:,} row(s) of {where} that repeat an earlier image")
    found, parts = dict(listing.splits), []
    may_mix_splits = set(found) == {None} and not split_of(tables[0].file) and not request.options.lenient_data
    if may_mix_splits and (by_folder := found[None].by_folder()):
        notes.append(f"{where} has no column of splits, so its paths' folders give them. --lenient_data pools them")
        found = by_folder
    for split in splits_to_open(found.keys(), where, notes, request):
        rows = found[split]
        images = ImageFiles(listing.root, rows.paths, None, reading)
        part = Part(images, (), f"the {split} split of {where}" if split else where, rows.label_source)
        if is_raw:
            for index, labels in rows.repeated.items():
                rows.labels[0][index] = str(labels)
            headings = [cell_at(first.header, column) or str(column + 1) for column in chosen] if first.header else []
            places = list(map(rows.place, range(len(images))))
            part.raw = raw_labels(headings, list(rows.labels.values()), places, rows.label_source, request)
        else:
            images.labels, part.classes = labels_from_text(rows.labels[0], rows.place, notes, request)
        part.groups = groups_from_text(rows.groups, rows.place)
        parts.append(part)
    return join_parts(parts, where, notes, request)


def table_images(file: Path, reading: Reading, request: Request = AS_FOUND) -> ImageFiles:
    table = Table(file, request)
    return ImageFiles(str(table.base), (path for _, path, _ in table.rows()), None, reading)


def _counterpart(first: Columns, column: int | None, other: Columns) -> int | None:
    """The first table's column in another: under the same heading or, with no header, in the same place."""
    if column is None or other is first:
        return column
    if first.header and other.header:
        return next(iter(other.matching(cell_at(first.header, column))), None)
    return column if other.width == first.width else None


def _label_columns(tables: list[Table], notes: list[str], request: Request) -> list[int | None]:
    """The first table's decides. Kaggle's test.csv lacks that column, and none of its others may stand in for it."""
    first = tables[0].columns
    columns = [label := first.label(notes, request)]
    for other in (table.columns for table in tables[1:]):
        if label is None:
            columns.append(None)
        elif first.header and other.header and (same := other.matching(cell_at(first.header, label))):
            columns.append(same[0])
        elif first.header and other.header and {*map(str.casefold, other.header)} <= {*map(str.casefold, first.header)}:
            columns.append(None)
        else:
            columns.append(other.label(notes, request) if other.others else None)
    return columns
