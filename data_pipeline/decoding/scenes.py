"""A scene is a TIFF that is too large to decode whole. A window of it decodes only the tiles or strips under it."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from data_pipeline.decoding import tiff
from data_pipeline.decoding.rasters import Raster

Window = tuple[slice, slice]  # rows and columns, each with a start and a stop inside the image
LEAST_PIXELS = 2**22
MAX_SIDE = 2**17
_MAX_SEGMENT_VALUES = 2**24  # in a compressed tile or strip
_STRIP_PIXELS = 2**21
_SAMPLES, _SAMPLE_SIDE = 6, 64  # along each side, and their pixels


class Scene:
    def __init__(self, file: str, page: Any) -> None:
        """Whatever tifffile reads lazily is read now, while its file is open."""
        self.file, self._page, self.size = file, page, (page.imagelength, page.imagewidth)
        self._decode, self._tags = page.decode, tiff.PageTags.of(page)
        self.no_data, self.is_plain = self._tags.no_data, page.photometric != PHOTOMETRIC.PALETTE and page.dtype != bool
        self.palette = page.colormap if page.photometric == PHOTOMETRIC.PALETTE else None
        self.is_inverted = bool(self._tags.inverted_bits)
        self._dtype = np.dtype(page.parent.byteorder + page.dtype.char)

    def values(self, window: Window) -> np.ndarray:
        """[height, width, bands], as they are stored."""
        page, (rows, columns) = self._page, window
        planes, _, _, _, samples = page.shaped
        shape = rows.stop - rows.start, columns.stop - columns.start, planes * samples
        values = np.full(
            shape, self.no_data if self.no_data is not None and _holds(page.dtype, self.no_data) else 0, page.dtype
        )
        tall, wide = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)
        down, across = math.ceil(self.size[0] / tall), math.ceil(self.size[1] / wide)
        with Path(self.file).open("rb") as stream:
            for plane in range(planes):
                for row, from_rows, to_rows in _overlaps(rows, tall):
                    for column, from_columns, to_columns in _overlaps(columns, wide):
                        part = self._part(stream, (plane * down + row) * across + column, from_rows, wide)
                        if part is not None:  # a sparse file leaves out what has no data
                            values[to_rows, to_columns, plane * samples : (plane + 1) * samples] = part[:, from_columns]
        return values

    def _part(self, stream: IO[bytes], index: int, rows: slice, width: int) -> np.ndarray | None:
        """[rows, width, samples] of one tile or strip."""
        page = self._page
        offset, count = page.dataoffsets[index], page.databytecounts[index]
        if not (offset and count):
            return None
        if _is_raw(page):
            row_bytes = width * page.shaped[4] * self._dtype.itemsize
            stream.seek(offset + rows.start * row_bytes)
            stored = np.frombuffer(stream.read((rows.stop - rows.start) * row_bytes), self._dtype)
            return stored.reshape(rows.stop - rows.start, width, page.shaped[4])
        stream.seek(offset)
        return self._decode(stream.read(count), index, jpegtables=page.jpegtables)[0][0, rows]

    def raster(self, window: Window) -> Raster:
        return tiff.raster_of(self.values(window), self._tags, self._has_alpha)

    def sample(self) -> Raster:
        return tiff.raster_of(sample_of(self.size, self.values), self._tags)

    @cached_property
    def _has_alpha(self) -> bool:
        """Decided once, so that all windows agree."""
        return self._tags.has_marked_band and self.sample().has_alpha


def _holds(dtype: np.dtype, value: float) -> bool:
    return dtype.kind == "f" or (dtype.kind in "iu" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max)


def _is_raw(page: Any) -> bool:
    is_unchanged = page.compression == COMPRESSION.NONE and page.predictor == 1 and page.fillorder == 1
    return is_unchanged and page.bitspersample == 8 * page.dtype.itemsize


def _overlaps(wanted: slice, step: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one side: each segment's number, the part of it that is wanted, and where that goes."""
    for number in range(wanted.start // step, (wanted.stop - 1) // step + 1):
        first, last = max(wanted.start, number * step), min(wanted.stop, (number + 1) * step)
        yield (
            number,
            slice(first - number * step, last - number * step),
            slice(first - wanted.start, last - wanted.start),
        )


def open_scene(file: object) -> Scene | None:
    """None for any other image, and for a damaged file, which decoding it whole then reports."""
    if isinstance(file, str) and file.lower().endswith((".tif", ".tiff")):
        with suppress(Exception):  # tifffile raises many kinds
            status = os.stat(file)  # noqa: PTH116 (a Path costs more than the call)
            return _opened(file, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns), LEAST_PIXELS)
    return None


def open_image_scene(file: object) -> Scene | None:
    """Only masks are read by windows if they have a palette, or one bit."""
    return scene if (scene := open_scene(file)) and scene.is_plain else None


@lru_cache(maxsize=256)
def _opened(file: str, version: object, least_pixels: int) -> Scene | None:
    with tifffile.TiffFile(file) as opened:
        page: Any = opened.pages.first
        if page.imagelength * page.imagewidth <= least_pixels or max(page.imagelength, page.imagewidth) > MAX_SIDE:
            return None
        is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
        is_one_upright_image = page.imagedepth == 1 and page.tags.valueof("Orientation", 1) == 1
        is_one_upright_image &= len(tiff.full_pages(opened)) == 1 and opened.series[0].size == page.size
        has_small_parts = _is_raw(page) or math.prod(page.chunks) <= _MAX_SEGMENT_VALUES
        has_known_colours = is_jpeg or page.photometric <= PHOTOMETRIC.PALETTE
        return Scene(file, page) if is_one_upright_image and has_small_parts and has_known_colours else None


def strips(size: tuple[int, ...]) -> Iterator[Window]:
    """Windows that cover an image once, and are each small enough to hold. Few of them cut a tile."""
    tall = min(size[0], max(512, _STRIP_PIXELS // size[1]))
    wide = min(size[1], _STRIP_PIXELS // tall)
    for top in range(0, size[0], tall):
        for left in range(0, size[1], wide):
            yield slice(top, min(size[0], top + tall)), slice(left, min(size[1], left + wide))


def sample_of(size: tuple[int, ...], read: Callable[[Window], np.ndarray]) -> np.ndarray:
    """Evenly spread windows, side by side. `read` gives [height, width, bands]."""
    rows, columns = (spread_windows(side, _SAMPLE_SIDE, _SAMPLES) for side in size)
    return np.vstack([np.hstack([read((row, column)) for column in columns]) for row in rows])


def spread_windows(length: int, window: int, most: int) -> list[slice]:
    """Along one side, from edge to edge."""
    starts = np.linspace(0, max(0, length - window), max(1, min(most, length // window))).astype(int)
    return [slice(start, min(length, start + window)) for start in starts.tolist()]
