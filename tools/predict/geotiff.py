"""A map of classes as a GeoTIFF that lies where its image does."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from data_pipeline.decoding.images import stored_raster
from data_pipeline.decoding.scenes import Window, open_image_scene
from data_pipeline.decoding.tiff import NO_DATA_TAG
from data_pipeline.stores.encoded import BandStore, FileStore
from data_pipeline.stores.store import Store

_PLACE_TAGS = (33922, 34264, 50844)  # tie points, a transformation, and a camera's rational polynomials
_GEO_TAGS = (*_PLACE_TAGS, 33550, 34735, 34736, 34737)  # with the pixels' size, and the coordinate system
_TILE, _AT_ONCE = 256, 32 * 256  # pixels across


def finest_file(store: Store, row: int) -> str | None:
    """The image's own, or that of its largest band."""
    if isinstance(store, BandStore):
        return max((store.files.name(row * store.channels + band) for band in range(store.channels)), key=_pixels)
    return store.name(row) if isinstance(store, FileStore) else None


def _pixels(file: str) -> int:
    with suppress(Exception), tifffile.TiffFile(file) as tiff:  # decoding reports a damaged file
        return tiff.pages.first.imagelength * tiff.pages.first.imagewidth
    return 0


def georeference(file: str | None) -> list[Any]:
    """Its tags, as tifffile writes them. An image that lies nowhere has none."""
    if file and file.lower().endswith((".tif", ".tiff")):
        with suppress(Exception), tifffile.TiffFile(file) as tiff:
            tags = tiff.pages.first.tags
            if any(code in tags for code in _PLACE_TAGS):
                return [_as_stored(tiff, tags[code]) for code in _GEO_TAGS if code in tags]
    return []


def _as_stored(tiff: Any, tag: Any) -> tuple[Any, ...]:
    """tifffile's own value of a text drops its spaces and its odd bytes, which the other tags' offsets count."""
    if tag.dtype != tifffile.DATATYPE.ASCII:
        return tag.code, tag.dtype, tag.count, tag.value, True
    tiff.filehandle.seek(tag.valueoffset)
    return tag.code, tag.dtype, tag.count, tiff.filehandle.read(tag.count), True


def gaps_of(file: str, frame: int | None) -> Callable[[Window], np.ndarray]:
    """Where no band of it has data, or where it is transparent."""
    if scene := open_image_scene(file):
        return lambda window: scene.raster(window).gaps()
    gaps = raster.gaps() if (raster := stored_raster(file, None, frame)) else None
    return lambda window: np.zeros([part.stop - part.start for part in window], bool) if gaps is None else gaps[window]


def write_map(
    file: Path, size: tuple[int, int], read: Callable[[Window], np.ndarray], colours: np.ndarray, tags: list[Any]
) -> None:
    """In compressed tiles. Its highest value marks no data, and a GIS shows the classes in `colours`."""
    dtype = read((slice(0, 1), slice(0, 1))).dtype
    palette = np.zeros((3, np.iinfo(dtype).max + 1), np.uint16)
    palette[:, : len(colours)] = 257 * colours.T.astype(np.uint16)

    def tiles() -> Iterator[np.ndarray]:
        for top in range(0, size[0], _TILE):
            for start in range(0, size[1], _AT_ONCE):
                row = read((slice(top, min(size[0], top + _TILE)), slice(start, min(size[1], start + _AT_ONCE))))
                yield from (row[:, left : left + _TILE] for left in range(0, row.shape[1], _TILE))

    tifffile.imwrite(
        file,
        tiles(),
        shape=size,
        dtype=dtype,
        tile=(_TILE, _TILE),
        compression="zlib",
        photometric="palette" if dtype == np.uint8 else "minisblack",
        colormap=palette if dtype == np.uint8 else None,
        bigtiff=size[0] * size[1] * dtype.itemsize > 2**31,
        extratags=[*tags, (NO_DATA_TAG, "s", 0, str(np.iinfo(dtype).max), True)],
        metadata=None,
        buffersize=2**24,
    )
