"""Decodes an image file: into the picture that a viewer would show, or into its values at full precision."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_pipeline.decoding import photographs, rasters, tiff
from data_pipeline.decoding.dicom import read_dicom
from data_pipeline.decoding.rasters import Raster, WrongFrame
from data_pipeline.decoding.scenes import Scene, Window, open_image_scene
from util.errors import UsageError

MAX_PIXELS = rasters.MAX_PIXELS
MAX_PLAIN_PIXELS = 2**22  # larger JPEGs are better decoded at a reduced size
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".dcm", ".dicom"),
)

PathOrStream = str | os.PathLike[str] | IO[bytes]
Seen = Callable[[Raster | None], None]  # is shown what a file stores, or None for Pillow's 8 bits


class UnreadableImage(OSError):
    """The message names the file and the cause."""

    exit_status = 2


def read_image(
    file: PathOrStream,
    channels: int = 3,
    *,
    at_least: tuple[int, int] | None = None,
    ignore_exif: bool = False,
    frame: int = 0,
) -> Tensor:
    """One frame, upright, as uint8 [channels, height, width].

    Transparency is laid over white, unless `channels` is 4. A TIFF may have any number.
    With `at_least` (height, width), a JPEG may be decoded at a half, a quarter or an eighth of its size, as long
    as it stays that large.
    """
    return decode_image(file, channels, at_least, ignore_exif, frame).contiguous()


def decode_image(
    file: PathOrStream,
    channels: int,
    at_least: tuple[int, int] | None,
    ignore_exif: bool,
    frame: int | None = None,
    seen: Seen = lambda raster: None,
) -> Tensor:
    """As `read_image`, but laid out with its channels last, which spares a copy and resizes faster."""
    if channels < 1:
        raise ValueError(f"an image has at least one channel, not {channels}")
    with reading_stream(file) as stream:
        if not (raster := read_raster(stream, channels, frame, as_shown=True)):
            if plain := photographs.plain_jpeg(stream, channels, at_least):
                seen(None)
                return upright(plain[0], 1 if ignore_exif else plain[1])
            image, orientation = photographs.load(stream, at_least, ignore_exif, frame)
            if not (raster := photographs.high_bit_depth_raster(image, stream)):
                seen(None)
                return upright(pixels_of(image, channels), orientation)
            raster = replace(raster, orientation=orientation)
        seen(raster)
        return upright(_shown(raster, channels), raster.orientation)


def decode_values(
    file: PathOrStream,
    channels: int,
    at_least: tuple[int, int] | None,
    ignore_exif: bool,
    frame: int | None = None,
    seen: Seen = lambda raster: None,
) -> Tensor:
    """As `decode_image`, but float32: floats as stored, bytes divided by 255, and wider integers by 65,535.

    NaN stands where there is no data.
    """
    with reading_stream(file) as stream:
        raster = _stored(stream, channels, at_least, ignore_exif, frame)
        seen(raster)
        return upright(raster.floats(channels), raster.orientation)


def decode_window(scene: Scene, window: Window, channels: int, as_floats: bool, seen: Seen) -> Tensor:
    """As `decode_values` or `decode_image`."""
    with reading(scene.file):
        seen(raster := scene.raster(window))
        return upright(raster.floats(channels) if as_floats else _shown(raster, channels), 1)


def read_raster(stream: IO[bytes], channels: int | None, frame: int | None, as_shown: bool = False) -> Raster | None:
    """None for what Pillow decodes. `as_shown` asks for what a viewer shows, where that is not the stored values."""
    stream.seek(0)
    start = stream.read(132)
    stream.seek(0)
    if start[128:] == b"DICM":
        return read_dicom(stream, as_shown, frame)
    return tiff.read_tiff(stream, channels, frame) if start[:4] in tiff.SIGNATURES else None


def stored_raster(file: PathOrStream, channels: int | None, frame: int | None) -> Raster | None:
    """What a TIFF, a DICOM file or a deep image holds, or a sample of a scene. Other images are not decoded."""
    with reading_stream(file) as stream:
        if scene := open_image_scene(file):
            return scene.sample()
        if raster := read_raster(stream, channels, frame):
            return raster
        is_high_bit_depth = photographs.is_high_bit_depth_png(stream) or photographs.is_high_bit_depth_grey(
            photographs.open_header(stream)
        )
        return _stored(stream, channels or 3, None, True, frame) if is_high_bit_depth else None


def is_plain_jpeg(content: bytes, channels: int) -> bool:
    """Whether any decoder makes of this file what `read_image` does: it is whole, upright, and needs no conversion."""
    if not (content.startswith(b"\xff\xd8") and content.endswith(b"\xff\xd9")):
        return False
    try:
        with photographs.open_header(io.BytesIO(content)) as image:
            is_modest = image.width * image.height <= MAX_PLAIN_PIXELS
            return is_modest and image.mode == MODES[channels] and photographs.orientation_of(image) not in range(2, 9)
    except Exception:  # `read_image` reports it
        return False


def is_grey(file: PathOrStream) -> bool:
    """Whether it stores a single band."""
    with reading_stream(file) as stream:
        raster = read_raster(stream, None, frame=0)
        return raster.values.shape[2] == 1 if raster else len(photographs.open_header(stream).getbands()) == 1


def binary_stream(file: PathOrStream) -> AbstractContextManager[IO[bytes]]:
    return Path(file).open("rb") if isinstance(file, str | os.PathLike) else nullcontext(file)


@contextmanager
def reading_stream(file: PathOrStream) -> Iterator[IO[bytes]]:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", "the image")
    with reading(name), binary_stream(file) as stream:
        if not stream.seekable():
            stream = io.BytesIO(stream.read())
        stream.seek(0)
        yield stream


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Whatever fails inside it becomes an `UnreadableImage`."""
    try:
        yield
    except WrongFrame as error:
        raise UsageError(f"{name} {error}") from None
    except (MemoryError, UsageError):
        raise
    except Exception as error:  # decoders raise many kinds on damaged files
        raise UnreadableImage(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def _stored(
    stream: IO[bytes], channels: int, at_least: tuple[int, int] | None, ignore_exif: bool, frame: int | None
) -> Raster:
    if raster := read_raster(stream, channels, frame):
        return raster
    image, orientation = photographs.load(stream, at_least, ignore_exif, frame)
    if not (raster := photographs.high_bit_depth_raster(image, stream)):
        values = np.atleast_3d(pixels_of(image, channels))
        raster = Raster(values, 255, colours=min(values.shape[2], 3), has_alpha=channels == 4)
    return replace(raster, orientation=orientation)


def _shown(raster: Raster, channels: int) -> np.ndarray:
    pixels = raster.bytes(channels)
    if pixels.shape[2] == channels:
        return pixels
    return pixels_of(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), channels)


def pixels_of(image: Image.Image, channels: int) -> np.ndarray:
    if channels not in MODES:
        raise OSError(f"it is a plain picture, but {channels} bands are needed (by --in_chans or the checkpoint)")
    if channels != 4 and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == MODES[channels] else image.convert(MODES[channels]))


def upright(pixels: np.ndarray, orientation: int) -> Tensor:
    """[height, width] or [height, width, channels], to [channels, height, width]."""
    pixels = np.atleast_3d(pixels)
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return torch.from_numpy(pixels.copy() if orientation != 1 else np.ascontiguousarray(pixels)).permute(2, 0, 1)
