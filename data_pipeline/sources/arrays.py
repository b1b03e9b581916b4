"""Images in NumPy arrays, with any number of channels."""

import math
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data_pipeline.image_set import ImageSet, Splits, TensorImages
from data_pipeline.rasters import white_of
from data_pipeline.sources.array_labels import groups_among, labels_among, raw_labels_among
from data_pipeline.sources.files import depth_warning
from data_pipeline.sources.labels import (
    LABEL_WORDS,
    Part,
    join,
    some,
    split_mentioned,
    splits_to_use,
    words,
)
from data_pipeline.sources.raw import join_parts
from data_pipeline.sources.request import AS_FOUND, Request
from data_pipeline.sources.stored_arrays import StoredArray, stored_arrays
from util.errors import UsageError

IN_MEMORY_BYTES = 2**28  # as images; larger arrays stay on disk
_CHUNK_VALUES = 2**22


class ArrayImages(ImageSet):
    """A memory-mapped array, whose `axes` are (image, channel, row, column), with `value_range` from black to white."""

    def __init__(
        self, stored: StoredArray, axes: tuple[int, ...], value_range: tuple[int, int] = (0, 255), is_deep: bool = False
    ) -> None:
        self.stored, self.axes, self.value_range, self.labels = stored, axes, value_range, None
        self.is_deep = is_deep
        self.shape = tuple(self._four_axes()[axis] for axis in axes)
        self.channels = self.shape[1]

    def _four_axes(self) -> tuple[int, ...]:
        shape = self.stored.shape
        return shape if len(shape) == 4 else (1, *shape)

    @cached_property
    def array(self) -> np.ndarray:
        return np.asarray(self.stored.load()).reshape(self._four_axes()).transpose(self.axes)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "array"}

    def __len__(self) -> int:
        return self.shape[0]

    def name(self, index: int) -> str:
        return f"{self.stored}[{index}]"

    def read(self, index: int, at_least: tuple[int, int] | None = None) -> Tensor:
        return self._pixels(self.array[index])

    def batch(self, indices: np.ndarray) -> Tensor:
        return self._pixels(self.array[indices])

    @property
    def mapped_size(self) -> tuple[int, int]:
        return self.shape[2], self.shape[3]

    def in_memory_if_small(self) -> ImageSet:
        if math.prod(self.shape) * self.dtype.itemsize > IN_MEMORY_BYTES:
            return self
        pixels, step = torch.empty(self.shape, dtype=self.dtype), max(_CHUNK_VALUES // math.prod(self.shape[1:]), 1)
        for start in range(0, len(self), step):
            pixels[start : start + step] = self._pixels(self.array[start : start + step])
        return TensorImages.numbered(pixels, self.labels, str(self.stored))

    def _pixels(self, values: np.ndarray) -> Tensor:
        if self.is_deep:
            return torch.from_numpy(np.array(values, np.float32, order="C")).div_(self.value_range[1])
        if values.dtype != np.uint8 or self.value_range != (0, 255):
            black, white = self.value_range
            values = np.rint((values.astype(np.float32) - black) * (255 / (white - black))).clip(0, 255)
        return torch.from_numpy(np.array(values, np.uint8, order="C"))


def open_arrays(
    files: list[Path],
    where: Path,
    notes: list[str],
    *,
    labelled: bool = True,
    full_precision: bool | None = False,
    request: Request = AS_FOUND,
) -> Splits:
    """Arrays are told apart by their shapes and names, whether those are keys of an .npz file or names of files."""
    by_split: dict[str | None, list[StoredArray]] = {}
    stored = [array for file in files for array in stored_arrays(file)]
    for array in stored:
        by_split.setdefault(split_mentioned(f"{array.file.relative_to(where)} {array.key}"), []).append(array)
    pictures = {split: found for split, arrays in by_split.items() if (found := [a for a in arrays if _is_images(a)])}
    if not pictures:
        raise _no_images(stored, where)
    splits = splits_to_use(pictures.keys(), where, notes)
    for split in splits:
        if len(pictures[split]) > 1:
            raise UsageError(
                f"{where} has several arrays of images: {some(pictures[split])}."
                " Stack them into one, or name one for train and one for val."
            )
    sets = _image_sets([pictures[split][0] for split in splits], notes, full_precision)
    if len({images.channels for images in sets}) > 1:
        raise UsageError(f"the splits differ in channels: {some(f'{s.stored} has {s.channels}' for s in sets)}")
    names = next((array.load().astype(str).tolist() for array in stored if labelled and _is_class_names(array)), None)
    parts = []
    for split, images in zip(splits, sets, strict=True):
        others = [
            array for array in by_split[split] if labelled and not _is_images(array) and not _is_class_names(array)
        ]
        part = Part(images.in_memory_if_small(), (), str(images.stored))
        given = (others, images.stored, len(images), names, notes)
        if request.labels == "raw":
            part.raw = raw_labels_among(*given, request.options.lenient_data)
        else:
            part.images.labels, part.classes, part.label_source = labels_among(*given)
        if request.options.group_column:
            part.groups = groups_among(by_split[split], request.options.group_column, len(images))
        parts.append(part)
    return join(parts, where, notes) if parts[0].raw is None else join_parts(parts, where, notes, request)


def array_images(files: list[Path], full_precision: bool | None = False) -> list[ImageSet]:
    stored = [array for file in files for array in stored_arrays(file)]
    if not any(map(_is_images, stored)):
        raise _no_images(stored, files[0])
    sets = _image_sets([array for array in stored if _is_images(array)], [], full_precision)
    return [images.in_memory_if_small() for images in sets]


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


def _is_class_names(array: StoredArray) -> bool:
    return words(array.key or array.file.stem) in (["class", "names"], ["label", "names"], ["classes"])


def _no_images(stored: list[StoredArray], where: Path) -> UsageError:
    found = some(f"{a} is {'pickled objects' if a.dtype.hasobject else a.dtype} of shape {a.shape}" for a in stored)
    return UsageError(f"{where} has no numeric array of shape N×H×W, N×H×W×C or N×C×H×W: {found or 'it is empty'}")


def _image_sets(arrays: list[StoredArray], notes: list[str], full_precision: bool | None) -> list[ArrayImages]:
    """Arrays of one type share a value range, so that a dark split is not scaled otherwise than a bright one."""
    groups = {array.dtype: [other for other in arrays if other.dtype == array.dtype] for array in arrays}
    extremes = {dtype: _extremes(group) for dtype, group in groups.items()}
    if full_precision is None:  # wide integers that hold only bytes lose nothing as bytes
        full_precision = any(
            dtype.kind == "f" or dtype.name == "uint16" or low < 0 or high > 255
            for dtype, (low, high) in extremes.items()
        )
    if full_precision:
        return [ArrayImages(array, _axes(array, notes), (0, white_of(array.dtype)), is_deep=True) for array in arrays]
    ranges = {dtype: value_range(dtype, some(group), *extremes[dtype], notes) for dtype, group in groups.items()}
    return [ArrayImages(array, _axes(array, notes), ranges[array.dtype]) for array in arrays]


def _axes(array: StoredArray, notes: list[str]) -> tuple[int, ...]:
    channels_first, channels_last = (0, 1, 2, 3), (0, 3, 1, 2)
    if len(array.shape) == 3:  # N×H×W, unless it is one colour image, H×W×C
        return channels_last if array.shape[2] in (1, 3) else (1, 0, 2, 3)
    _, first, _, last = array.shape
    if first == last and first > 1:
        raise UsageError(f"{array} has shape {array.shape}, in which the channels could be the second or the last axis")
    is_last = has_channels_last(array.shape[1:])
    if (channels := last if is_last else first) not in (1, 3):
        notes.append(f"{array} is read as {'N×H×W×C' if is_last else 'N×C×H×W'}, with {channels} channels")
    return channels_last if is_last else channels_first


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """An image's channels are its shorter end, unless both ends are long and the other two axes make a square."""
    first, middle, last = shape
    return first == middle if min(first, last) > 4 and middle in (first, last) else last < first


def _extremes(arrays: list[StoredArray]) -> tuple[float, float]:
    if arrays[0].dtype == np.uint8:
        return 0, 255
    extremes = np.array([(chunk.min(), chunk.max()) for array in arrays for chunk in array.chunks()], float)
    if not (np.abs(extremes) <= np.finfo(np.float32).max).all():
        raise UsageError(f"{some(arrays)} holds NaN or infinity. Replace them, for example with numpy.nan_to_num.")
    return extremes.min(), extremes.max()


def value_range(dtype: np.dtype, where: str, low: float, high: float, notes: list[str]) -> tuple[int, int]:
    """The values of black and white, for reading at 8 bits."""
    if dtype == np.uint8:
        return 0, 255
    if dtype.kind == "u" and dtype.itemsize == 2:
        candidates = [(0, 65535)]
    elif dtype.kind in "ui":
        candidates = [(0, 1), (0, 255), (0, 65535)]
    else:  # floats that reach only 2 or 10 are not dark bytes, but some other unit
        candidates = [(0, 1), (-1, 1), *([(0, 255)] if high > 32 else [])]
    for black, white in candidates:
        slack = 0.01 * (white - black) if dtype.kind == "f" else 0  # resizing overshoots a little
        if black - slack <= low and high <= white + slack:
            notes.append(f"{where}: {dtype} values are read at 8 bits, with {black} as black and {white} as white")
            notes.extend(depth_warning(high, f"the images of {where}") if white == 65535 else [])
            return black, white
    raise UsageError(
        f"{where} has values from {low:g} to {high:g}, which 8 bits cannot show."
        " Rescale them to 0..1, or to uint8, and leave out any Normalize."
        " Autoencoders and classifiers can also read them with --full_precision."
    )
