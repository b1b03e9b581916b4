"""Parquet files that hold the images themselves, as on the Hugging Face Hub: their splits, labels and class names."""

from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np

from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.sources.cells import PROBED_ROWS, as_text
from data_pipeline.sources.columns import Columns
from data_pipeline.sources.files import Reading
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
    label = columns.label(notes, request, stored_class_names(first))
    heading, source = (None, "") if label is None else (columns.header[label], columns.source(label))
    rows_of: dict[str | None, np.ndarray] = {}
    if set(found) == {None} and (split_column := columns.split(request)) is not None:
        rows_of = _rows_by_split(files, columns.header[split_column])
    parts: list[Part] = []
    for split in splits_to_open((rows_of or found).keys(), where, notes, request):
        chosen = found.get(split, files)
        images: ImageSet = ParquetImages(chosen, where, reading, notes, request)
        try:
            texts = [text for file in chosen for text in _labels(file, heading)] if heading else []
        except LabelFault as fault:
            request.give_up_labels(str(fault), notes)
            texts = []
        if rows_of:
            images, texts = images.subset(rows_of[split]), [texts[row] for row in rows_of[split] if texts]
        images.labels, classes = labels_from_text(texts, images.name, notes, request)
        if images.labels is not None and set(classes) <= set(names := _class_names(chosen[0], heading or "")):
            # Training keeps the classes that have no image, so that each keeps its stored number.
            order = sorted(classes, key=names.__getitem__) if parts or request.scoring else list(names)
            numbers = {name: number for number, name in enumerate(order)}
            images.labels, classes = np.array([numbers[name] for name in classes])[images.labels], tuple(order)
        parts.append(Part(images, classes, f"the {split} split of {where}" if split else str(where), source))
    return join_listed(parts, where, notes, request)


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
    if unknown := set(values) - set(by_number):
        raise LabelFault(f'column "{column}" of {file} has the label {unknown.pop()}, but {len(names):,} class names')
    return [by_number[value] for value in values]


def _class_names(file: Path, column: str) -> dict[str, int]:
    """The stored names and their numbers. Classes that share a name, as ImageNet's two cranes do, stay apart."""
    names = list(map(class_name, stored_class_names(file).get(column, [])))
    counts = Counter(names)
    return {f"{name} ({number})" if counts[name] > 1 else name: number for number, name in enumerate(names)}
