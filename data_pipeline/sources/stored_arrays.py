"""Where the arrays of .npy and .npz files lie, so that they can be mapped into memory."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal

import numpy as np

from util.errors import UsageError

_CHUNK_VALUES = 2**24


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

    def chunks(self) -> Iterator[np.ndarray]:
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
