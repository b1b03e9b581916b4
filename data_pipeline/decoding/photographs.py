"""The formats that Pillow decodes, under the project's limits, with Pillow's own left as they are."""

import io
import os
import struct
from functools import cache
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageFile

from data_pipeline.decoding.rasters import TOO_LARGE, Raster, check_size

# The content decides the format, not the suffix. The list keeps out EPS, which Pillow would hand to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_PNG_SIGNATURE_BYTES = 8


@cache
def _decoders() -> list[Any]:
    Image.init()
    return [Image.OPEN[name] for name in _FORMATS if name in Image.OPEN]


def open_header(stream: IO[bytes]) -> ImageFile.ImageFile:
    """Reads the header alone, so that a refusal is quick. `Image.open` refuses photographs that people really take."""
    stream.seek(0)
    start = stream.read(16)
    for decoder, accepts in _decoders():
        if accepts(start) is True:  # text says that the library for this format is missing
            stream.seek(0)
            try:
                image = decoder(stream, "")
            except (SyntaxError, IndexError, TypeError, struct.error):  # Pillow's ways to say "not mine"
                continue
            except Image.DecompressionBombError:
                raise OSError(TOO_LARGE) from None
            check_size(image.height, image.width)
            return image
    raise OSError("it is truncated, or in no supported image format" if start else "the file is empty")


def plain_jpeg(stream: IO[bytes], channels: int, at_least: tuple[int, int] | None) -> tuple[np.ndarray, int] | None:
    """The pixels that `load` would give and their orientation, without its two copies. None for any other file."""
    stream.seek(0)
    if stream.read(2) != b"\xff\xd8":
        return None
    image = open_header(stream)
    is_reduced = at_least and _may_reduce(image, at_least)
    is_unusual = image.info.get("progressive") or image.info.get("adobe_transform", 1) != 1
    scan = stream.tell()
    if is_reduced or is_unusual or (image.mode, channels) not in (("RGB", 3), ("L", 1)):
        return None
    stream.seek(0)
    if not _ends_well(content := stream.read(), scan):  # libjpeg would fill in what a cut file lacks
        return None
    try:
        pixels = imagecodecs.jpeg8_decode(content)
    except (imagecodecs.Jpeg8Error, ValueError):
        return None
    return (pixels, orientation_of(image)) if pixels.dtype == np.uint8 else None


def _may_reduce(jpeg: Image.Image, at_least: tuple[int, int]) -> bool:
    """Whether half its size could be enough, whichever way it is turned."""
    return min(jpeg.size) >= 2 * max(1, min(at_least))


def _ends_well(jpeg: bytes, scan: int) -> bool:
    """Whether the first marker in its coded data, but for restarts, is the image's end."""
    coded = np.frombuffer(jpeg, np.uint8)[scan:]
    following = coded[1:][coded[:-1] == 0xFF]
    return following[(following != 0) & (following & 0xF8 != 0xD0)][:1].tolist() == [0xD9]


def load(
    stream: IO[bytes], at_least: tuple[int, int] | None, ignore_exif: bool, frame: int | None = None
) -> tuple[Image.Image, int]:
    """The picture as it is stored, and the orientation that is still to be applied.

    Only a TIFF has frames to choose from. An animation and a camera's MPO file are their first picture.
    """
    try:
        image = open_header(stream)
        if frame and image.format == "TIFF" and frame < getattr(image, "n_frames", 1):
            image.seek(frame)
            check_size(image.height, image.width)
        if at_least and image.format in ("JPEG", "MPO") and _may_reduce(image, at_least):
            height, width = max(at_least[0], 1), max(at_least[1], 1)
            sideways = not ignore_exif and orientation_of(image) >= 5
            image.draft(None, (height, width) if sideways else (width, height))
        image.load()
    except ValueError as error:
        if "MAX_TEXT" not in str(error):
            raise
        return load(_without_png_metadata(stream), at_least, ignore_exif)
    return image, 1 if ignore_exif else orientation_of(image)


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not spoil the picture
        return 1


def is_high_bit_depth_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def high_bit_depth_raster(image: Image.Image, stream: IO[bytes]) -> Raster | None:
    if is_high_bit_depth_grey(image):
        return _grey_raster(image)
    return _png_raster(stream) if image.format == "PNG" and is_high_bit_depth_png(stream) else None


def _grey_raster(image: Image.Image) -> Raster:
    """Pillow's own conversion of these modes clips at 255."""
    values, white = np.asarray(image)[..., None], 1 if image.mode == "F" else 65535
    if "transparency" not in image.info:
        return Raster(values, white, colours=1)
    return Raster(np.dstack([values, white * (values != image.info["transparency"])]), white, 1, has_alpha=True)


def is_high_bit_depth_png(stream: IO[bytes]) -> bool:
    stream.seek(0)
    start = stream.read(25)
    return start.startswith(b"\x89PNG") and start[24:] == bytes([16])


def _png_raster(stream: IO[bytes]) -> Raster:
    """Of 16-bit colour, Pillow keeps only the high bytes."""
    stream.seek(0)
    values = imagecodecs.png_decode(stream.read())
    return Raster(values, 65535, colours=1 if values.shape[2] < 3 else 3, has_alpha=values.shape[2] in (2, 4))


def _without_png_metadata(stream: IO[bytes]) -> IO[bytes]:
    """Pillow refuses a whole PNG over a large profile or comment, which plays no part in its pixels."""
    stream.seek(0)
    kept = [stream.read(_PNG_SIGNATURE_BYTES)]
    while len(head := stream.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if kind in (b"iCCP", b"tEXt", b"zTXt", b"iTXt"):
            stream.seek(length + 4, os.SEEK_CUR)
        else:
            kept += [head, stream.read(length + 4)]
    return io.BytesIO(b"".join(kept))
