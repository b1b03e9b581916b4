"""Images in NumPy arrays, with any number of channels. The arrays are mapped into memory."""

import copy
import math
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_pipeline.decoding.rasters import BYTES, DEPTHS, WORDS, filled, white_of
from data_pipeline.names import some
from data_pipeline.stores.encoded import depth_warning
from data_pipeline.stores.store import Note, Reading, Store, TensorStore
from util.errors import UsageError

IN_MEMORY_BYTES = 2**28  # as images; larger arrays stay on disk
_CHUNK_VALUES = 2**22


class Extent(NamedTuple):
    """Of the values that are not NaN, which means no data."""

    low: float
    high: float
    has_nan: bool

    @classmethod
    def of(cls, chunks: Iterable[np.ndarray], where: str) -> "Extent":
        ends = np.array([(np.fmin.reduce(c, None), np.fmax.reduce(c, None), c.min()) for c in chunks], float)
        if (np.abs(ends) > np.finfo(np.float32).max).any():
            raise UsageError(f"{where} holds infinity. Replace it with NaN, which means no data")
        low, high = np.nan_to_num([np.fmin.reduce(ends[:, 0]), np.fmax.reduce(ends[:, 1])])
        return cls(low, high, bool(np.isnan(ends).any()))


@dataclass(frozen=True)
class StoredArray:
    """Where an array is on disk. This is what gets pickled, not its content."""

    file: Path
    key: str  # its name in an .npz file
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"] = "C"
    offset: int | None = 0  # None if it is compressed

    def __str__(self) -> str:
        return f"{self.file}:{self.key}" if self.key else str(self.file)

    def load(self) -> np.ndarray:
        if self.dtype.hasobject:
            raise UsageError(f"{self} holds pickled objects, which could run code. Save it as numbers or strings.")
        try:
            if self.offset is not None:
                return np.memmap(self.file, self.dtype, "r", self.offset, self.shape, self.order)
            with np.load(self.file, allow_pickle=False) as archive:
                return archive[self.key]
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"{self} is truncated or damaged ({error}). Save it again.") from error

    @cached_property
    def extent(self) -> "Extent":
        return Extent(0, 255, False) if self.dtype == np.uint8 else Extent.of(self._chunks(), str(self))

    def _chunks(self) -> Iterator[np.ndarray]:
        """All values, in any order. Each chunk has a map of its own, so that a pass leaves nothing resident."""
        if self.offset is None:
            yield self.load()
            return
        for start in range(0, math.prod(self.shape), _CHUNK_VALUES):
            yield self.load().ravel(self.order)[start : start + _CHUNK_VALUES]


def stored_arrays(file: Path) -> list[StoredArray]:
    """Reads headers only."""
    try:
        with file.open("rb") as stream:
            if file.suffix.lower() == ".npy":
                return [_header(stream, file, "", start=0)]
            with zipfile.ZipFile(file) as archive:
                arrays = []
                for member in archive.infolist():
                    # NumPy does not map an .npz file, but an uncompressed member is a plain .npy file inside it.
                    stream.seek(member.header_offset + 26)
                    start = member.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
                    with archive.open(member) as content:
                        array = _header(content, file, member.filename.removesuffix(".npy"), start)
                    arrays.append(array if member.compress_type == zipfile.ZIP_STORED else replace(array, offset=None))
                return arrays
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{file} is truncated, or is not a NumPy file ({error})") from error


def _header(stream: IO[bytes], file: Path, key: str, start: int) -> StoredArray:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    return StoredArray(file, key, shape, dtype, "F" if fortran else "C", start + stream.tell())


class ArrayStore(Store):
    """`axes` are (image, channel, row, column).

    An array and its `siblings` of one type share a value range, so that a dark split is scaled as a bright one is.
    """

    def __init__(self, stored: StoredArray, axes: tuple[int, ...], siblings: Sequence[StoredArray] = ()) -> None:
        self.stored, self.axes, self.siblings, self.range = stored, axes, siblings or [stored], (0, 255)
        self._four_axes = stored.shape if len(stored.shape) == 4 else (1, *stored.shape)
        self.shape = tuple(self._four_axes[axis] for axis in axes)
        self.channels = self.shape[1]

    def prepared(self, reading: Reading, rows: np.ndarray, note: Note) -> Store:
        store, dtype = copy.copy(self), self.stored.dtype
        wanted = reading.full_precision
        store.is_high_bit_depth = any(map(_is_wide, self.siblings)) if wanted is None else wanted
        alike = [array for array in self.siblings if array.dtype == dtype]
        low, high = min(array.extent.low for array in alike), max(array.extent.high for array in alike)
        if store.is_high_bit_depth:
            store.range, store.depth = (0, white_of(dtype)), DEPTHS[white_of(dtype)]
        else:
            store.range = value_range(dtype, some(alike), low, high, note)
            store.depth = WORDS if store.range[1] == 65535 else BYTES
            store.is_high_bit_depth = self.stored.extent.has_nan and reading.allows_floats
        reading.check_depth(str(self.stored), store.depth)
        return store._in_memory_if_small()

    def _in_memory_if_small(self) -> Store:
        if math.prod(self.shape) * self.dtype.itemsize > IN_MEMORY_BYTES:
            return self
        pixels, step = torch.empty(self.shape, dtype=self.dtype), max(_CHUNK_VALUES // math.prod(self.shape[1:]), 1)
        for start in range(0, len(pixels), step):
            pixels[start : start + step] = self._pixels(self.array[start : start + step])
        return TensorStore(pixels, depth=self.depth)

    @cached_property
    def array(self) -> np.ndarray:
        return np.asarray(self.stored.load()).reshape(self._four_axes).transpose(self.axes)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "array"}

    def name(self, row: int) -> str:
        return f"{self.stored}[{row}]"

    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        return self._pixels(self.array[row])

    def batch(self, rows: np.ndarray) -> Tensor:
        return self._pixels(self.array[rows])

    @property
    def mapped_size(self) -> tuple[int, int]:
        return self.shape[2], self.shape[3]

    def _pixels(self, values: np.ndarray) -> Tensor:
        black, white = self.range
        if self.is_high_bit_depth:
            return torch.from_numpy(np.array(values, np.float32, order="C")).sub_(black).div_(white - black)
        if values.dtype != np.uint8:
            values = filled(values, np.isnan(values), axes=(-2, -1))
            values = np.rint((values.astype(np.float32) - black) * (255 / (white - black))).clip(0, 255)
        return torch.from_numpy(np.array(values, np.uint8, order="C"))


def _is_wide(array: StoredArray) -> bool:
    """Wide integers that hold only bytes lose nothing as bytes."""
    low, high, _ = array.extent
    return array.dtype.kind == "f" or array.dtype.name == "uint16" or low < 0 or high > 255


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """An image's channels are its shorter end, unless both ends are long and the other two axes make a square."""
    first, middle, last = shape
    return first == middle if min(first, last) > 4 and middle in (first, last) else last < first


def value_range(dtype: np.dtype, where: str, low: float, high: float, note: Note) -> tuple[int, int]:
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
            note(f"{where}: {dtype} values are read at 8 bits, with {black} as black and {white} as white")
            if white == 65535 and (warning := depth_warning(high, f"the images of {where}")):
                note(warning)
            return black, white
    raise UsageError(
        f"{where} has values from {low:g} to {high:g}, which 8 bits cannot show."
        " Rescale them to 0..1, or to uint8, and leave out any Normalize."
        " Autoencoders and classifiers can also read them with --full_precision."
    )
