"""Parquet files that hold the images themselves, as on the Hugging Face Hub: their splits, labels and class names."""

from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np

from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.sources.cells import PROBED_ROWS, as_text
from data_pipeline.sources.columns import Columns
from data_pipeline.sources.files import Reading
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
from data_pipeline.sources.packed import by_split
from data_pipeline.sources.parquet_files import (
    column_values,
    columns_of,
    content_of,
    parquet_records,
    row_count,
    stored_class_names,
)
from data_pipeline.sources.parquet_images import ParquetImages, image_column
from data_pipeline.sources.raw import join_parts, packed_labels
from data_pipeline.sources.request import LabelFault, Request
from util.errors import UsageError

_A_FILE = "mask.png"  # stands for the content of a second column of files, which is not read


def holds_images(file: Path) -> bool:
    """As against a table of paths, or of something else."""
    if not (binary := columns_of(file)[1]):
        return False
    first = next(parquet_records(file, binary, batch=1), None)
    return first is None or any(map(content_of, first.values()))


def open_parquet(files: list[Path], where: Path, reading: Reading, notes: list[str], request: Request) -> Splits:
    folders = {file.relative_to(where).parts[0] for file in files if file.parent != where}
    if len(sets := sorted(name for name in folders if not split_mentioned(name) and "=" not in name)) > 1:
        raise UsageError(
            f"{where} holds several data sets: {some(sets)}. Choose one, as in --data_path {where / sets[0]}"
        )
    found = by_split(files, where)
    if "train" in found and None in found:
        notes.append(f"ignored files that are not of train, val or test: {some(found.pop(None))}")
    first = next(found[split] for split in ("train", None, "val", "test") if split in found)[0]
    columns = _first_rows(first, request)
    if request.labels == "raw":
        labelling = columns.raw_labels(notes, request)
    else:
        labelling = [] if (label := columns.label(notes, request, stored_class_names(first))) is None else [label]
    headings, source = [columns.header[column] for column in labelling], columns.source(*labelling) if labelling else ""
    group = columns.group(request)
    rows_of: dict[str | None, np.ndarray] = {}
    if set(found) == {None} and (split_column := columns.split(request)) is not None:
        rows_of = _rows_by_split(files, columns.header[split_column])
    parts: list[Part] = []
    for split in splits_to_open((rows_of or found).keys(), where, notes, request):
        chosen = found.get(split, files)
        images: ImageSet = ParquetImages(chosen, where, reading, notes, request)
        rows = rows_of.get(split)
        images = images if rows is None else images.subset(rows)
        try:
            cells = [_cells(chosen, heading, rows) for heading in headings]
        except LabelFault as fault:
            request.give_up_labels(str(fault), notes)
            cells = []
        part = Part(images, (), f"the {split} split of {where}" if split else str(where), source)
        if request.labels == "raw":
            part.raw = packed_labels(headings, cells, images, source, request)
        elif cells:
            images.labels, part.classes = labels_from_text(cells[0], images.name, notes, request)
            _number_as_stored(part, _class_names(chosen[0], headings[0]), keeps_all=not parts and not request.scoring)
        if group is not None:
            part.groups = groups_from_text(_cells(chosen, columns.header[group], rows), images.name)
        parts.append(part)
    return join_parts(parts, where, notes, request)


def _number_as_stored(part: Part, names: dict[str, int], keeps_all: bool) -> None:
    """Training keeps the classes that have no image, so that each keeps its stored number."""
    if part.images.labels is not None and set(part.classes) <= set(names):
        order = list(names) if keeps_all else sorted(part.classes, key=names.__getitem__)
        numbers = {name: number for number, name in enumerate(order)}
        part.images.labels = np.array([numbers[name] for name in part.classes])[part.images.labels]
        part.classes = tuple(order)


def _cells(files: list[Path], column: str, rows: np.ndarray | None) -> list[str]:
    texts = [text for file in files for text in _labels(file, column)]
    return texts if rows is None else [texts[row] for row in rows]


def _first_rows(file: Path, request: Request) -> Columns:
    header, binary = columns_of(file)
    records = islice(parquet_records(file, [name for name in header if name not in binary]), PROBED_ROWS)
    rows = [[_A_FILE if name in binary else as_text(record[name]) for name in header] for record in records]
    return Columns(file, header, rows, header.index(image_column(file, request)))


def _rows_by_split(files: list[Path], column: str) -> dict[str | None, np.ndarray]:
    names = np.array([name for file in files for name in _labels(file, column)])
    splits = {name: split_named(name) for name in np.unique(names).tolist()}
    if unknown := [name for name, split in splits.items() if not split]:
        raise UsageError(f'{some(files)} has the split "{unknown[0]}" in column "{column}". Use train, val or test.')
    spellings = {split: [name for name in splits if splits[name] == split] for split in splits.values()}
    return {split: np.flatnonzero(np.isin(names, alike)) for split, alike in spellings.items()}


def _labels(file: Path, column: str) -> list[str]:
    header, binary = columns_of(file)
    if column in binary:
        return [_A_FILE] * row_count(file)
    if column not in header:
        return [""] * row_count(file)
    values, names = column_values(file, column), list(_class_names(file, column))
    if not names:
        return list(map(as_text, values))
    by_number = dict[int | None, str](
        [(None, ""), (-1, ""), *enumerate(names)]
    )  # the Hub marks a withheld label with -1
    numbers = {number for value in values for number in (value if isinstance(value, list) else [value])}
    if unknown := numbers - set(by_number):
        raise LabelFault(f'column "{column}" of {file} has the label {unknown.pop()}, but {len(names):,} class names')
    return [str([by_number[n] for n in value]) if isinstance(value, list) else by_number[value] for value in values]


def _class_names(file: Path, column: str) -> dict[str, int]:
    """The stored names and their numbers. Classes that share a name, as ImageNet's two cranes do, stay apart."""
    names = list(map(class_name, stored_class_names(file).get(column, [])))
    counts = Counter(names)
    return {f"{name} ({number})" if counts[name] > 1 else name: number for number, name in enumerate(names)}
