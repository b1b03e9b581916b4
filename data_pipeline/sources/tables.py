"""Tables of paths, with optional labels and splits, as a data set."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from data_pipeline.image_set import Splits
from data_pipeline.sources.cells import PROBED_ROWS, cell_at
from data_pipeline.sources.files import ImageFiles, Reading
from data_pipeline.sources.labels import (
    Part,
    class_name,
    join_listed,
    labels_from_text,
    some,
    split_mentioned,
    split_named,
    splits_to_open,
)
from data_pipeline.sources.request import AS_FOUND, Request
from data_pipeline.sources.table import NoPaths, Table
from util.errors import UsageError

__all__ = ["PROBED_ROWS", "NoPaths", "Table", "join_tables", "open_tables", "split_of", "table_images"]


@dataclass
class _Rows:
    """The rows of one split."""

    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    label_source: str = ""

    def place(self, index: int) -> str:
        return self.tables[index].sheet.place(self.lines[index])


def open_tables(files: list[Path], reading: Reading, notes: list[str], request: Request = AS_FOUND) -> Splits:
    """One table, or one for each split."""
    return join_tables([Table(file, request) for file in files], reading, notes, request)


def split_of(table: Path) -> str | None:
    """By the table's own name, as in train.csv, or its folder's, as in train/metadata.csv."""
    return split_mentioned(table.stem) or split_named(table.parent.name)


def join_tables(tables: list[Table], reading: Reading, notes: list[str], request: Request) -> Splits:
    found: defaultdict[str | None, _Rows] = defaultdict(_Rows)
    seen: dict[str, int] = {}  # for each file, the index of its first row in its split
    root = os.path.commonpath([table.base for table in tables]) if _share_a_root(tables) else ""
    tables = sorted(tables, key=lambda table: split_of(table.file) in ("val", "test"))
    where, faults, repeats = some(table.file for table in tables), list[str](), 0
    split_in: dict[str, str | None] = {}
    for table, column in zip(tables, _label_columns(tables, notes, request), strict=True):
        prefix = "" if table.base == Path(root) else f"{table.base.relative_to(root) if root else table.base}/"
        source = "" if column is None else table.columns.source(column)
        for line, path, label, split in _read(table, column, len(tables) > 1 or request.scoring, faults, notes):
            rows, identity = found[split], table.finder.identity(path)
            if identity not in seen:
                seen[identity], split_in[identity] = len(rows.paths), split
            elif (first := found[split_in[identity]]) is not rows:
                place = f'{table.sheet.place(line)}: "{path}" is in the {split} split, and in the {split_in[identity]}'
                _refuse_leak(f"{place} split too ({first.place(seen[identity])}). Delete one row.", faults, request)
            else:
                if class_name(other := rows.labels[seen[identity]]) != class_name(label) and not faults:
                    faults.append(
                        f'{table.sheet.place(line)}: "{path}" is labelled "{label}", and "{other}" too'
                        f" ({rows.place(seen[identity])}). A classifier needs one class for each image: delete one row."
                    )
                if not request.options.lenient_data:  # a made split could put the two on either side
                    repeats += 1
                    continue
            rows.paths.append(path if path.startswith("/") else prefix + path)
            rows.labels.append(label)
            rows.lines.append(line)
            rows.tables.append(table)
            rows.label_source = source
    if faults and request.options.lenient_data:
        notes.append(f"warning: {faults[0]}")
    elif faults:
        request.give_up_labels(faults[0], notes)
        request = replace(request, labels="ignored")
    if repeats:
        notes.append(f"ignored {repeats:,} row(s) of {where} that repeat an earlier image")
    parts = []
    for split in splits_to_open(found.keys(), where, notes, request):
        rows = found[split]
        labels, classes = labels_from_text(rows.labels, rows.place, notes, request)
        images = ImageFiles(root, rows.paths, labels, reading)
        parts.append(Part(images, classes, f"the {split} split of {where}" if split else where, rows.label_source))
    return join_listed(parts, where, notes, request)


def table_images(file: Path, reading: Reading, request: Request = AS_FOUND) -> ImageFiles:
    table = Table(file, request)
    return ImageFiles(str(table.base), (path for _, path, _ in table.rows()), None, reading)


def _share_a_root(tables: list[Table]) -> bool:
    return len({table.base.is_absolute() for table in tables}) == 1


def _refuse_leak(message: str, faults: list[str], request: Request) -> None:
    if not request.options.lenient_data:
        raise UsageError(message)
    if not faults:
        faults.append(message)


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


def _read(
    table: Table, label_column: int | None, by_name: bool, faults: list[str], notes: list[str]
) -> Iterator[tuple[int, str, str, str | None]]:
    """Each row's line, path, label and split. A row whose cells have shifted adds to `faults`."""
    if table.encoding == "cp1252" and not table.request.options.encoding:
        notes.append(f"{table.file} is read as Windows-1252. If its names come out wrong, give --encoding")
    if table.base not in (table.file.parent, Path()):
        notes.append(f"the images of {table.file} are taken from {table.base}")
    split_column, split_in_cell = table.columns.split(table.request), cache(split_named)
    split = split_of(table.file) if by_name else None
    width = table.columns.width

    @cache
    def whole_rows_labels() -> set[str]:
        labels = {cells[label_column or 0] for _, _, cells in table.rows() if len(cells) >= width}
        return labels or {cell_at(cells, label_column or 0) for _, _, cells in table.rows()}

    for line, path, cells in table.rows():
        if len(cells) != width and label_column is not None and not faults:
            # A row may leave out its last cells, but then its label must be one that whole rows have too.
            is_short = label_column < len(cells) < width and cells[label_column] not in whole_rows_labels()
            if is_short or any(cells[width:]):
                way_out = "Add the rest" if is_short else f'Put a cell that holds "{table.delimiter[0]}" in quotes'
                count = f"{len(cells)} cells, where the table has {width} columns"
                faults.append(f"{table.sheet.place(line)} has {count}. {way_out}.")
        if split_column is not None and not (split := split_in_cell(name := cell_at(cells, split_column))):
            raise UsageError(f'{table.sheet.place(line)}: the split is "{name}". Use train, val or test.')
        yield line, path, "" if label_column is None else cell_at(cells, label_column), split
