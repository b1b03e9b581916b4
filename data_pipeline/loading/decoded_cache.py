"""`--cache`: image files are decoded once into one file, which every later epoch and run maps into memory.

The file holds each image's pixels as [height, width, channels], in uint8 or float32, and then an int64
(offset in values, height, width) for each.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.image_set import ImageSet
from data_pipeline.stores.store import Store, resized
from util import misc
from util.cluster import usable_cores
from util.errors import UsageError
from util.files import PARTIAL_PREFIX, replacing

_READER_VERSION = 3  # goes up whenever some file comes to be decoded to other pixels
_ROW_BYTES = 3 * 8
_DECODED_AT_ONCE = 256


class _CacheStore(Store):
    def __init__(self, source: ImageSet, file: Path, side: int) -> None:
        self.source, self.file, self.side = source, file, side
        self.channels, self.is_high_bit_depth = source.channels, source.is_high_bit_depth
        self.depth = source.store.depth

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mapped"}  # a copy would be of it all

    def stamps(self, rows: np.ndarray) -> Iterable[bytes]:
        """The file is named after all of its source's stamps, which are slow to take again."""
        return self.file.name.encode(), rows.tobytes()

    @cached_property
    def mapped_size(self) -> tuple[int, int] | None:
        sizes = self._mapped[1][:, 1:]
        return (int(sizes[0, 0]), int(sizes[0, 1])) if sizes[0, 0] and (sizes == sizes[0]).all() else None

    def batch(self, rows: np.ndarray) -> Tensor:
        if self.mapped_size is None:
            return super().batch(rows)
        pixels = self._mapped[0].reshape(len(self.source), *self.mapped_size, self.channels)[rows]
        return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()

    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        content, table = self._mapped
        offset, height, width = table[row].tolist()
        if not height:  # it could not be read then: the source says why, or has recovered
            return _reduced(self.source, self.side, row)
        pixels = content[offset : offset + height * width * self.channels].copy()  # the map is read-only
        return torch.from_numpy(pixels).view(height, width, self.channels).permute(2, 0, 1)

    @cached_property
    def _mapped(self) -> tuple[np.ndarray, np.ndarray]:
        content = np.asarray(np.memmap(self.file, np.uint8, "r"))
        table_starts = len(content) - _ROW_BYTES * len(self.source)
        pixels = content[:table_starts].view(np.float32 if self.is_high_bit_depth else np.uint8)
        return pixels, content[table_starts:].view(np.int64).reshape(len(self.source), 3)

    def is_whole(self) -> bool:
        try:
            content, table = self._mapped
        except (OSError, ValueError):
            return False
        ends = np.cumsum(table[:, 1] * table[:, 2] * self.channels)
        return bool((ends[:-1] == table[1:, 0]).all() and ends[-1] == len(content))


def cached(images: ImageSet, folder: Path, side: int) -> ImageSet:
    """`images`, each with its shorter side reduced to at most `side`. Sets that need no decoding stay as they are."""
    if not images.store.is_encoded:
        return images
    settings = _READER_VERSION, side, images.channels, images.dtype
    file = folder / f"images-{misc.on_master(lambda: images.fingerprint(settings))}.bin"
    with misc.master_first():
        found = _CacheStore(images, file, side)
        if found.is_whole():
            misc.say(f"cache: reusing {file}")
            return images.read_from(found)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{file}.lock"):  # another run or host may be writing the same file
                if not _CacheStore(images, file, side).is_whole():
                    misc.say(f"cache: decoding {len(images):,} images into {file}")
                    _write(images, file, side)
        except OSError as error:
            raise UsageError(
                f"--cache cannot write {file}: {error.strerror or error}. Change --cache_dir, or lower --cache_side"
            ) from None
    return images.read_from(_CacheStore(images, file, side))


def _write(images: ImageSet, file: Path, side: int) -> None:
    for abandoned in file.parent.glob(f"{PARTIAL_PREFIX}*-{file.name}"):  # by a run that was killed
        abandoned.unlink()
    table = np.zeros((len(images), 3), np.int64)
    with replacing(file) as unfinished, unfinished.open("wb") as stream:
        for index, image in enumerate(_decoded(images, side)):
            table[index] = stream.tell() // images.dtype.itemsize, *image.shape[1:]
            stream.write(image.permute(1, 2, 0).numpy().tobytes())
        stream.write(table.tobytes())


def _decoded(images: ImageSet, side: int) -> Iterator[Tensor]:
    """In order, with an empty image for an unreadable one. Pillow lets other threads run while it decodes."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        for start in range(0, len(images), _DECODED_AT_ONCE):
            indices = range(start, min(start + _DECODED_AT_ONCE, len(images)))
            yield from pool.map(partial(_reduced_or_empty, images, side), indices)


def _reduced_or_empty(images: ImageSet, side: int, index: int) -> Tensor:
    try:
        return _reduced(images, side, index)
    except UnreadableImage:
        return torch.zeros(images.channels, 0, 0, dtype=images.dtype)


def _reduced(images: ImageSet, side: int, index: int) -> Tensor:
    image = images.read(index, at_least=(side, side))
    shorter = min(image.shape[1:])
    if shorter <= side:
        return image
    size = [round(length * side / shorter) for length in image.shape[1:]]
    return resized(image, size, "bicubic")
