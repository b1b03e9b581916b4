"""The labels that come with an array of images."""

import numpy as np

from data_pipeline.sources.labels import LABEL_WORDS, number_classes, some, words
from data_pipeline.sources.request import LabelFault
from data_pipeline.sources.stored_arrays import StoredArray
from util.errors import UsageError


def labels_among(
    others: list[StoredArray], images: StoredArray, count: int, names: list[str] | None, notes: list[str]
) -> tuple[np.ndarray | None, tuple[str, ...], str]:
    """The labels of `count` images, their classes, and where they came from. `others` hold no images."""
    found = [a for a in others if a.key == "arr_1" or set(words(a.key or a.file.stem)) & set(LABEL_WORDS)]
    if len(found) > 1:
        raise LabelFault(f"there are several arrays of labels for {images}: {some(found)}. Keep one of them.")
    if not found:
        if others:
            notes.append(f'{images} is read as unlabelled. If {some(others)} holds the labels, name it "labels"')
        return None, (), ""
    try:
        values, source = np.asarray(found[0].load()), f"the array {found[0]}"
    except UsageError as error:
        raise LabelFault(str(error)) from error
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all():
        if (values.sum(1) != 1).any():
            raise LabelFault(f"{found[0]} has several labels for an image, or none. A classifier takes exactly one.")
        values = values.argmax(1)
    if values.shape != (count,):
        raise LabelFault(f"{found[0]} has shape {values.shape}, not one label for each of {count:,} images")
    if values.dtype.kind == "f" and not (values == np.round(values)).all():
        raise LabelFault(
            f"{found[0]} holds fractions or NaN, which looks like regression. Labels are whole numbers or names."
        )
    labels, classes = number_classes(values.astype(str if values.dtype.kind in "SUO" else np.int64).tolist())
    if names is None or values.dtype.kind in "SUO":
        return labels, classes, source
    if not 0 <= int(classes[0]) <= int(classes[-1]) < len(names):
        raise LabelFault(f"{found[0]} has labels {classes[0]} to {classes[-1]}, but there are {len(names)} class names")
    return labels, tuple(names[int(number)] for number in classes), source
