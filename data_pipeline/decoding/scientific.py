"""TIFF, read by tifffile, and DICOM, read by pydicom."""

import math
from typing import IO, Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from data_pipeline.decoding.rasters import Raster, check_size, white_of
from util.errors import UsageError


def read_raster(stream: IO[bytes], channels: int | None, as_shown: bool) -> Raster | None:
    """None for what Pillow decodes. `as_shown` asks for what a viewer shows, where that is not the stored values."""
    stream.seek(0)
    start = stream.read(132)
    stream.seek(0)
    if start[128:] == b"DICM":
        return _dicom(stream, as_shown)
    if start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        with tifffile.TiffFile(stream, name="image") as tiff:
            return _tiff(tiff, channels, as_shown)
    return None


def _tiff(tiff: Any, channels: int | None, as_shown: bool) -> Raster | None:
    if not tiff.pages:
        raise OSError("it is truncated, or holds no image")
    page = tiff.pages.first
    is_rgb, is_inverted = page.photometric == PHOTOMETRIC.RGB, page.photometric == PHOTOMETRIC.MINISWHITE
    is_inverted &= "PhotometricInterpretation" in page.tags
    check_size(page.imagelength, page.imagewidth, page.samplesperpixel * page.imagedepth)
    check_size(page.tilelength, page.tilewidth, page.samplesperpixel * page.tiledepth)
    if page.photometric > PHOTOMETRIC.RGB or np.min(page.bitspersample) < 8:
        return None  # a palette, CMYK, YCbCr or a fax

    values = _stacked_bands(tiff, channels, as_shown)
    if values is None:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, height, width, samples]
        values = np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)
    if values.dtype.kind not in "uif":
        raise OSError(f"its samples are {values.dtype}; save their magnitudes or parts as bands")
    if values.dtype.kind == "f" and page.nodata:
        values = np.where(values == page.nodata, np.nan, values)

    has_alpha = bool(page.extrasamples) and page.extrasamples[0] != EXTRASAMPLE.UNSPECIFIED
    colours = 3 if is_rgb else int(values.shape[2] - has_alpha == 1)
    if is_inverted:
        top = {"u": 2**page.bitspersample - 1, "i": -1, "f": 1}[values.dtype.kind]
        values[..., : colours or None] = top - values[..., : colours or None]
    white = white_of(values.dtype)
    if has_alpha and colours and page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA:  # stored multiplied by their opacity
        opacity = values[..., colours, None].astype(float)
        values[..., :colours] = (values[..., :colours] * float(white) / np.where(opacity, opacity, 1)).clip(0, white)
    return Raster(values, white, colours, has_alpha and colours > 0, int(page.tags.valueof("Orientation", 1)))


def _stacked_bands(tiff: Any, channels: int | None, as_shown: bool) -> np.ndarray | None:
    """[height, width, bands], where the file's pages are one image. None where they are its frames."""
    if tiff.pages.first.samplesperpixel > 1 or not tiff.pages.is_multipage:
        return None
    series = tiff.series[0]
    axes, shape = series.axes, series.shape
    if axes == "QYX" and shape[2] < min(shape[:2]) and (shape[0] == shape[1] or shape[0] > 4 * shape[2]):
        check_size(*shape)  # tifffile, unless told otherwise, writes [height, width, bands] with a page for each row
        return series.asarray()
    # Pages that are known as channels, or as a bare array, are bands. So are any that are as many as were asked for.
    if "C" not in axes and axes != "QYX" and not (axes == "IYX" and channels):
        return None
    axis = max(axes.find("C"), 0)
    if channels not in (None, shape[axis]) or (as_shown and channels == 3):  # a viewer shows the first of three too
        return None
    check_size(shape[-2], shape[-1], shape[axis])
    stride = math.prod(shape[axis + 1 : -2])
    return np.dstack([series[band * stride].asarray() for band in range(shape[axis])])


def _dicom(stream: IO[bytes], as_shown: bool) -> Raster:
    try:
        import pydicom
        from pydicom import pixels
    except ImportError:
        raise UsageError("DICOM files need the `dicom` extra: pip install pydicom") from None
    header = pydicom.dcmread(stream)
    if "Rows" not in header:
        raise OSError("it is a DICOM file without an image")
    check_size(header.Rows, header.Columns, header.SamplesPerPixel)
    values, kind = pixels.pixel_array(header, index=0), header.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)[..., :3]
    if values.ndim == 3:
        return Raster(values, white_of(values.dtype), colours=3)

    white, stored_range = white_of(values.dtype), np.array([0, 1])
    if values.dtype.kind != "f":
        stored_range = stored_range * (2**header.BitsStored - 1) - header.PixelRepresentation * 2 ** (
            header.BitsStored - 1
        )
    low, high = np.sort(pixels.apply_modality_lut(stored_range, header)).astype(float)
    values = pixels.apply_modality_lut(values, header)  # Hounsfield units, for CT
    if as_shown:
        if header.get("WindowCenter") is not None and header.get("WindowWidth"):
            centre, width = (float(np.ravel(header[name].value)[0]) for name in ("WindowCenter", "WindowWidth"))
            low, high = centre - width / 2, centre + max(width, 2) / 2 - 1
        values, low, high, white = ((values - low) / (high - low)).clip(0, 1), 0, 1, 1
    if kind == "MONOCHROME1":
        values = low + high - values
    return Raster(values[..., None], white, colours=1)
