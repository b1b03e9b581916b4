"""NumPy arrays, told apart by their shapes and names, whether those are keys of an .npz file or names of files."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_pipeline import arrow
from data_pipeline.labels.columns import group_name
from data_pipeline.labels.values import distinct_names
from data_pipeline.manifest import Column, Listing, Manifest
from data_pipeline.names import LABEL_WORDS, SPLIT_WORDS, some, split_mentioned, words
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Account
from data_pipeline.stores.arrays import ArrayStore, StoredArray, has_channels_last, stored_arrays
from util.errors import UsageError


def list_arrays(
    files: list[Path], root: Path, options: SourceOptions, labelled: bool, account: Account
) -> list[Listing]:
    stored = [array for file in files for array in stored_arrays(file)]
    splits = {array: split_mentioned(f"{array.file.relative_to(root)} {array.key}") for array in stored}
    if not (pictures := list(filter(_is_images, stored))):
        found = some(f"{a} is {'pickled objects' if a.dtype.hasobject else a.dtype} of shape {a.shape}" for a in stored)
        raise UsageError(f"{root} has no numeric array of shape N×H×W, N×H×W×C or N×C×H×W: {found or 'it is empty'}")
    names, listings = next(filter(_is_class_names, stored), None), []
    for images in pictures:
        store = ArrayStore(images, _axes(images, account), pictures)
        manifest = Manifest.of(store, arrow.numerals(0, store.shape[0]), split=splits[images])
        alike = [array for array in stored if labelled and splits[array] == splits[images] and array is not names]
        if len(rivals := list(filter(_is_images, alike))) > 1:
            raise UsageError(
                f"{root} has several arrays of images: {some(rivals)}."
                " Stack them into one, or name one for train and one for val."
            )
        others = [array for array in alike if array is not images]
        group = group_name((" ".join(_own_words(array)) for array in others), options)
        groups = [array for array in others if _is_called(array, group)]
        found_labels = _label_arrays([array for array in others if array not in groups], images, options, account)
        columns = [Column(group or "", partial(_column, array, len(manifest), 0, 1)) for array in groups]
        labels = _labels(found_labels, len(manifest), names)
        listings.append(Listing(manifest, str(images), columns, labels, f"the array {some(found_labels)}"))
    return listings


def with_label_file(file: Path) -> list[Path]:
    """An .npy file, and its labels where they lie beside it: x_train.npy and y_train.npy, a.npy and a_labels.npy."""

    def subject(path: Path) -> list[str]:
        parts = path.stem.casefold().replace("-", "_").split("_")
        return [part for part in parts if part not in (*LABEL_WORDS, "x", "images", "imgs", "data")]

    beside = sorted(file.parent.glob("*.npy")) if file.suffix.lower() == ".npy" else []
    labelled = (other for other in beside if other != file and set(words(other.stem)) & set(LABEL_WORDS))
    return [file, *(other for other in labelled if subject(other) == subject(file))]


def _is_images(array: StoredArray) -> bool:
    return len(array.shape) in (3, 4) and array.dtype.kind in "buif" and 0 not in array.shape


def _words(array: StoredArray) -> list[str]:
    return words(array.key or array.file.stem)


def _is_class_names(array: StoredArray) -> bool:
    return _words(array) in (["class", "names"], ["label", "names"], ["classes"])


def _own_words(array: StoredArray) -> list[str]:
    """Without its split's name."""
    return [word for word in _words(array) if word not in SPLIT_WORDS]


def _is_called(array: StoredArray, name: str | None) -> bool:
    return name is not None and _own_words(array) == words(name)


def _axes(array: StoredArray, account: Account) -> tuple[int, ...]:
    channels_first, channels_last = (0, 1, 2, 3), (0, 3, 1, 2)
    if len(array.shape) == 3:  # N×H×W, unless it is one colour image, H×W×C
        return channels_last if array.shape[2] in (1, 3) else (1, 0, 2, 3)
    _, first, _, last = array.shape
    if first == last and first > 1:
        raise UsageError(f"{array} has shape {array.shape}, in which the channels could be the second or the last axis")
    is_last = has_channels_last(array.shape[1:])
    if (channels := last if is_last else first) not in (1, 3):
        account.note(f"{array} is read as {'N×H×W×C' if is_last else 'N×C×H×W'}, with {channels} channels")
    return channels_last if is_last else channels_first


def _label_arrays(
    others: list[StoredArray], images: StoredArray, options: SourceOptions, account: Account
) -> list[StoredArray]:
    if found := [array for array in others if _is_called(array, options.label_column)]:
        account.used_options.add("label_column")
        return found
    found = [array for array in others if array.key == "arr_1" or set(_words(array)) & set(LABEL_WORDS)]
    if others and not found:
        account.note(f"{images} is read as unlabelled. If {some(others)} holds the labels, name it with --label_column")
    return found


def _labels(found: list[StoredArray], count: int, names: StoredArray | None) -> list[Column]:
    """Class names head the columns of an array that has as many, or else stand for its numbers."""
    if not found:
        return []
    array, classes = found[0], distinct_names(names.load().astype(str).tolist() if names else [])
    width = array.shape[1] if len(array.shape) == 2 and array.shape[1] else 1
    load = cache(array.load)

    def cells(number: int) -> pa.Array:
        if found[1:]:
            raise UsageError(f"there are several arrays of labels: {some(found)}. Name one with --label_column")
        if width > 1 and classes and len(classes) != width:
            raise UsageError(f"{array} has {width} columns, and {names} has {len(classes)} names")
        return _column(array, count, number, width, load())

    columns = [Column("", partial(cells, number)) for number in range(width)]
    if len(classes) == width:
        return [replace(column, heading=name) for column, name in zip(columns, classes, strict=True)]
    return [replace(columns[0], classes=classes, numbers_classes=array.dtype.kind in "iuf")] if width == 1 else columns


def _column(array: StoredArray, count: int, number: int, width: int, values: np.ndarray | None = None) -> pa.Array:
    values = array.load() if values is None else values
    if values.shape not in ((count,), (count, width)):
        raise UsageError(f"{array} has shape {values.shape}, not a row for each of {count:,} images")
    values = values.reshape(count, width)[:, number]
    if values.dtype.kind not in "biuf":
        return arrow.texts(values.astype(str).tolist())
    values = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
    # One column is text, as a table's is. Many would take too long that way.
    return pa.array(values) if width > 1 else pa.array(values).cast(arrow.TEXT)
