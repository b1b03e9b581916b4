"""TIFF, read by tifffile."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from data_pipeline.decoding.rasters import Raster, check_size, chosen_frame, white_of

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
NO_DATA_TAG = 42113  # GDAL's
_FLOAT_LIMIT = 3.4028e38  # float32's ends mark no data, and programs round them in the tag or leave the tag out

# tifffile complains of each tag that it cannot convert, and `no_data_value` can.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


@dataclass(frozen=True)
class PageTags:
    """What says how to read a page's values."""

    no_data: float | None
    is_colour: bool
    extra: int  # what the band after the colours is said to be
    inverted_bits: int  # where 0 is white
    orientation: int

    @classmethod
    def of(cls, page: Any) -> "PageTags":
        no_data = no_data_value(page.tags.valueof(NO_DATA_TAG))
        if no_data is not None and page.dtype.kind == "f":
            with np.errstate(over="ignore"):
                no_data = page.dtype.type(no_data)
        is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags
        extra = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNSPECIFIED
        orientation = int(page.tags.valueof("Orientation", 1))
        return cls(no_data, page.photometric >= PHOTOMETRIC.RGB, extra, is_inverted and page.bitspersample, orientation)

    @property
    def has_marked_band(self) -> bool:
        return self.extra != EXTRASAMPLE.UNSPECIFIED


def read_tiff(stream: IO[bytes], channels: int | None, frame: int | None) -> Raster | None:
    """None for what Pillow decodes."""
    with tifffile.TiffFile(stream, name="image") as tiff:
        if not tiff.pages:
            raise OSError("it is truncated, or holds no image")
        page: Any = tiff.pages.first
        check_size(page.imagelength, page.imagewidth, page.samplesperpixel * page.imagedepth)
        check_size(page.tilelength, page.tilewidth, page.samplesperpixel * page.tiledepth)
        is_jpeg_map = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
        is_jpeg_map &= NO_DATA_TAG in page.tags
        if (page.photometric > PHOTOMETRIC.RGB and not is_jpeg_map) or np.min(page.bitspersample) < 8:
            chosen_frame(len(full_pages(tiff)), frame)
            return None  # a palette, CMYK, YCbCr or a fax
        tags = PageTags.of(page)
        if tags.no_data is not None and page.dtype.kind == "f":
            page.nodata = tags.no_data  # which tifffile gives to tiles that are left out
        return raster_of(_samples(tiff, channels, frame), tags)


def no_data_value(tag: object) -> float | None:
    with suppress(ValueError):
        return float(str(tag).strip("\0").replace(",", "."))
    return None


def has_no_data_tag(stream: IO[bytes]) -> bool:
    """Reads the header alone."""
    if stream.read(4) not in SIGNATURES:
        return False
    with tifffile.TiffFile(stream, name="image", offset=0) as tiff:
        return no_data_value(tiff.pages.first.tags.valueof(NO_DATA_TAG)) is not None


def raster_of(values: np.ndarray, tags: PageTags, has_alpha: bool | None = None) -> Raster:
    """Unless it is given, the values tell whether a marked band is alpha."""
    if values.dtype.kind not in "uif":
        raise OSError(f"its samples are {values.dtype}; save their magnitudes or parts as bands")
    white, colours = white_of(values.dtype), 3 if tags.is_colour else int(values.shape[2] - tags.has_marked_band == 1)
    is_premultiplied = colours > 0 and tags.extra == EXTRASAMPLE.ASSOCALPHA
    if has_alpha is None:
        has_alpha = is_premultiplied or (
            colours > 0 and tags.has_marked_band and _is_cut_out(values[..., colours], white)
        )
    missing = _missing(values, tags.no_data, has_alpha)
    if tags.inverted_bits:
        top = {"u": 2**tags.inverted_bits - 1, "i": -1, "f": 1}[values.dtype.kind]
        values[..., : colours or None] = top - values[..., : colours or None]
    if is_premultiplied:
        opacity = values[..., colours, None].astype(float)
        values[..., :colours] = (values[..., :colours] * float(white) / np.where(opacity, opacity, 1)).clip(0, white)
    return Raster(values, white, colours, has_alpha, tags.orientation, missing)


def _is_cut_out(band: np.ndarray, white: int) -> bool:
    """GDAL and tifffile mark any fourth band as alpha, infrared too. Only a real one is just opaque or clear."""
    is_opaque = band == white
    return bool(is_opaque.any() and (is_opaque | (band == 0)).all())


def _missing(values: np.ndarray, no_data: float | None, has_alpha: bool) -> np.ndarray | None:
    missing = np.zeros(values.shape, bool) if no_data is None else values == no_data
    if values.dtype == np.float32 or values.dtype == np.float64:
        missing |= np.isfinite(values) & (np.abs(values) >= _FLOAT_LIMIT)
    elif values.dtype == np.uint8:  # a shadow or a glare reaches 0 or 255 in some bands, and is data
        missing[:] = missing[..., : values.shape[2] - has_alpha].all(axis=2, keepdims=True)
    return missing if missing.any() else None


def full_pages(tiff: Any) -> list[Any]:
    """Without overviews, thumbnails and masks."""
    first = tiff.pages.first
    return [first] + [p for p in tiff.pages[1:] if p.shape == first.shape and not (p.is_reduced or p.is_mask)]


def _samples(tiff: Any, channels: int | None, frame: int | None) -> np.ndarray:
    """[height, width, bands] of one frame."""
    first, pages = tiff.pages.first, full_pages(tiff)  # before `series`, which leaves pages without their tags
    series: Any = tiff.series[0] if tiff.pages.is_multipage or tiff.is_imagej else None
    is_stack = series is not None and series.size > first.size
    axes, shape = (series.axes, series.shape) if is_stack else ("", first.shape)
    is_bare = axes == "QYX" and frame in (None, 0)
    if is_bare and shape[2] < min(shape[:2]) and (shape[0] == shape[1] or shape[0] > 4 * shape[2]):
        check_size(*shape)  # tifffile, unless told otherwise, writes [height, width, bands] with a page for each row
        return series.asarray()

    is_one_block = is_stack and series.is_truncated  # as ImageJ stores large stacks
    count = series.size // first.size if is_one_block else len(pages) * first.imagedepth

    def plane(number: int) -> np.ndarray:
        if is_one_block:
            start = series.dataoffset + number * first.nbytes
            stored = tiff.filehandle.read_array(tiff.byteorder + first.dtype.char, first.size, start)
        else:
            stored = pages[number // first.imagedepth].asarray(maxworkers=1)
        planes = stored.reshape(first.shaped)[:, number % first.imagedepth]  # [planes, height, width, samples]
        return np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)

    axis = _band_axis(axes, shape, channels, frame) if first.samplesperpixel == 1 else None
    if axis is None:
        return plane(chosen_frame(count, frame))
    check_size(first.imagelength, first.imagewidth, shape[axis])
    numbers = np.moveaxis(np.arange(math.prod(shape[:-2])).reshape(shape[:-2]), axis, -1).reshape(-1, shape[axis])
    return np.dstack([plane(number) for number in numbers[chosen_frame(len(numbers), frame)].tolist()])


def _band_axis(axes: str, shape: tuple[int, ...], channels: int | None, frame: int | None) -> int | None:
    """Pages that are known as channels are bands. So are a bare array's, and any that are as many as were asked for."""
    if "C" in axes:
        return axes.index("C") if channels in (None, shape[axes.index("C")]) else None
    if axes not in ("QYX", "IYX"):
        return None
    if frame is not None:  # then three channels are those of a grey slice
        return 0 if channels == shape[0] != 3 else None
    return 0 if channels == shape[0] or (channels is None and axes == "QYX") else None
