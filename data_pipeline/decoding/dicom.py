"""DICOM, read by pydicom. Its own decoders for most kinds of JPEG are under the GPL, so imagecodecs is plugged in."""

import threading
from typing import IO, Any

import imagecodecs
import numpy as np

from data_pipeline.decoding.rasters import Raster, check_size, chosen_frame, white_of
from util.errors import UsageError

_PLUGIN = "vision_recipes"
_PLUGGING_IN = threading.Lock()


def read_dicom(stream: IO[bytes], as_shown: bool, frame: int | None) -> Raster:
    try:
        import pydicom
        from pydicom import pixels
    except ImportError:
        raise UsageError("DICOM files need the `dicom` extra: pip install pydicom") from None
    header = pydicom.dcmread(stream)
    if "Rows" not in header:
        raise OSError("it is a DICOM file without an image")
    check_size(header.Rows, header.Columns, header.SamplesPerPixel)
    index = chosen_frame(int(header.get("NumberOfFrames") or 1), frame)
    values = pixels.pixel_array(header, index=index, decoding_plugin=_plugin_for(header))
    kind = header.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)[..., :3]
    if values.ndim == 3:
        return Raster(values, white_of(values.dtype), colours=3)

    white, stored_range = white_of(values.dtype), np.array([0, 1])
    if values.dtype.kind != "f":
        lowest = -header.PixelRepresentation * 2 ** (header.BitsStored - 1)
        stored_range = lowest + stored_range * (2**header.BitsStored - 1)
    low, high = np.sort(pixels.apply_modality_lut(stored_range, header)).astype(float)
    values = pixels.apply_modality_lut(values, header)  # Hounsfield units, for CT
    if as_shown:
        if header.get("WindowCenter") is not None and header.get("WindowWidth"):
            centre, width = (float(np.ravel(header[name].value)[0]) for name in ("WindowCenter", "WindowWidth"))
            low, high = centre - width / 2, centre + max(width, 2) / 2 - 1
        values, low, high = ((values - low) / (high - low)).clip(0, 1) * white, 0, white
    if kind == "MONOCHROME1":
        values = low + high - values
    return Raster(values[..., None], white, colours=1)


def _plugin_for(header: Any) -> str:
    """Empty where pydicom needs no help."""
    from pydicom import pixels, uid

    syntax = header.file_meta.get("TransferSyntaxUID")
    is_12_bit = syntax == uid.JPEGExtended12Bit and header.BitsStored > 8
    if not (is_12_bit or syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes)):
        return ""
    decoder = pixels.get_decoder(syntax)
    with _PLUGGING_IN:
        if _PLUGIN not in decoder.available_plugins:
            decoder.add_plugin(_PLUGIN, (__name__, decode_frame.__name__))
    return _PLUGIN


def is_available(syntax: str) -> bool:
    """pydicom asks the module of each plugin."""
    return True


def decode_frame(content: bytes, runner: Any) -> bytes:
    """What pydicom calls for each frame."""
    from pydicom import uid

    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(content)
    elif runner.transfer_syntax == uid.JPEGExtended12Bit and runner.photometric_interpretation.startswith("YBR"):
        values = imagecodecs.jpeg8_decode(
            content, colorspace="YCbCr", outcolorspace="RGB"
        )  # pydicom converts only bytes
        runner.set_option("photometric_interpretation", "RGB")
    else:
        space = "GRAYSCALE" if runner.samples_per_pixel == 1 else "RGB"  # the same on both sides converts nothing
        values = imagecodecs.jpeg8_decode(content, colorspace=space, outcolorspace=space)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    if runner.samples_per_pixel > 1:
        runner.set_option("planar_configuration", int(values.shape[:2] != (runner.rows, runner.columns)))
    return values.tobytes()
