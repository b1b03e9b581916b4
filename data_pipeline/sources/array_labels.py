"""The labels that come with an array of images."""

from functools import partial

import numpy as np

from data_pipeline.raw_labels import RawLabels
from data_pipeline.sources.groups import groups_from_text
from data_pipeline.sources.labels import LABEL_WORDS, SPLIT_WORDS, number_classes, some, words
from data_pipeline.sources.request import LabelFault
from data_pipeline.sources.stored_arrays import StoredArray
from util.errors import UsageError


def labels_among(
    others: list[StoredArray], images: StoredArray, count: int, names: list[str] | None, notes: list[str]
) -> tuple[np.ndarray | None, tuple[str, ...], str]:
    """The labels of `count` images, their classes, and where they came from. `others` hold no images."""
    if (found := _label_array(others, images, notes)) is None:
        return None, (), ""
    values, source = _loaded(found), f"the array {found}"
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all():
        if (values.sum(1) != 1).any():
            raise LabelFault(f"{found} has several labels for an image, or none. That is --task multilabel")
        values = values.argmax(1)
    if values.shape != (count,):
        hint = ". Several numbers for an image are --task regression" if values.shape[:-1] == (count,) else ""
        raise LabelFault(f"{found} has shape {values.shape}, not one label for each of {count:,} images{hint}")
    if values.dtype.kind == "f" and not (values == np.round(values)).all():
        raise LabelFault(f"{found} holds fractions or NaN, which looks like regression. That is --task regression")
    labels, classes = number_classes(values.astype(str if values.dtype.kind in "SUO" else np.int64).tolist())
    if names is None or values.dtype.kind in "SUO":
        return labels, classes, source
    if not 0 <= int(classes[0]) <= int(classes[-1]) < len(names):
        raise LabelFault(f"{found} has labels {classes[0]} to {classes[-1]}, but there are {len(names)} class names")
    return labels, tuple(names[int(number)] for number in classes), source


def raw_labels_among(
    others: list[StoredArray], images: StoredArray, count: int, names: list[str] | None, notes: list[str], lenient: bool
) -> RawLabels | None:
    if (found := _label_array(others, images, notes)) is None:
        return None
    values = _loaded(found)
    if values.ndim not in (1, 2) or len(values) != count or not values.size:
        raise LabelFault(f"{found} has shape {values.shape}, not a row of labels for each of {count:,} images")
    cells = values.reshape(count, -1)
    if names and len(names) != cells.shape[1]:
        raise LabelFault(
            f"{found} has {cells.shape[1]} column(s) for {len(names)} names. If it numbers classes, give --task single"
        )
    cells = cells if cells.dtype.kind in "biuf" else cells.astype(str).astype(object)
    return RawLabels(
        tuple(names or ()), cells, [f"{found}[{row}]" for row in range(count)], f"the array {found}", lenient
    )


def groups_among(others: list[StoredArray], name: str, count: int) -> np.ndarray | None:
    """From the array that has the name, with or without its split's."""
    for array in others:
        if [word for word in words(array.key or array.file.stem) if word not in SPLIT_WORDS] == words(name):
            if (values := _loaded(array)).shape != (count,):
                raise UsageError(f"{array} has shape {values.shape}, not a group for each of {count:,} images")
            return groups_from_text(values.astype(str).tolist(), partial("{}[{}]".format, array))
    return None


def _label_array(others: list[StoredArray], images: StoredArray, notes: list[str]) -> StoredArray | None:
    found = [a for a in others if a.key == "arr_1" or set(words(a.key or a.file.stem)) & set(LABEL_WORDS)]
    if len(found) > 1:
        raise LabelFault(f"there are several arrays of labels for {images}: {some(found)}. Keep one of them.")
    if others and not found:
        notes.append(f'{images} is read as unlabelled. If {some(others)} holds the labels, name it "labels"')
    return found[0] if found else None


def _loaded(array: StoredArray) -> np.ndarray:
    try:
        return np.array(array.load())
    except UsageError as error:
        raise LabelFault(str(error)) from error
