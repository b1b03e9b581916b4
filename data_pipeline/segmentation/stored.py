"""A mask as it is stored, before anything says which class a value is."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from data_pipeline.decoding import photographs
from data_pipeline.decoding.images import read_raster, reading, reading_stream
from data_pipeline.decoding.rasters import Raster
from data_pipeline.decoding.scenes import Scene, Window, open_scene, sample_of
from data_pipeline.decoding.tiff import NO_DATA_TAG, no_data_value

MAX_CLASSES = 4096
UNLABELLED = -1
Colour = tuple[int, int, int]
WHITE = (255, 255, 255)
_NOISE = 48  # how far compression moves a level
_FEW_VALUES = 16


class Shade(NamedTuple):
    """One of a mask's values. A grey level and a palette's entry are each both a number and a colour."""

    number: int | None
    colour: Colour | None
    is_index: bool = False

    def __str__(self) -> str:
        return " ".join(map(str, self.colour or ())) if self.number is None else str(self.number)


@dataclass(frozen=True)
class StoredMask:
    """Making one, and `counts`, raise `OSError` for what cannot be a mask."""

    values: np.ndarray  # [height, width]; a colour is 0xRRGGBB
    kind: Literal["grey", "bit", "palette", "colour"] = "grey"
    palette: list[int] = field(default_factory=list)
    orientation: int = 1  # as in EXIF
    missing: np.ndarray | None = None  # [height, width]: where it or its image has no data, and so no value
    no_data: float | None = None  # the value that its own tag leaves out, if it holds that

    def without(self, missing: np.ndarray) -> "StoredMask":
        if not missing.any():
            return self
        return replace(self, missing=missing if self.missing is None else missing | self.missing)

    @cached_property
    def _runs(self) -> tuple[list[Shade], np.ndarray, np.ndarray]:
        """The shades, and each run's shade and length. A mask has far fewer runs than pixels."""
        flat = self.values.ravel() if self.missing is None else self.values[~self.missing]
        starts = np.flatnonzero(np.r_[len(flat) > 0, flat[1:] != flat[:-1]])
        distinct, which = np.unique(flat[starts], return_inverse=True)
        if len(distinct) > MAX_CLASSES + 1:
            raise OSError(f"it has {len(distinct):,} different values, and the limit is {MAX_CLASSES:,} classes")
        return list(map(self._shade, distinct.tolist())), which, np.diff(starts, append=len(flat))

    def _shade(self, value: int) -> Shade:
        if self.kind == "palette":
            red, green, blue = self.palette[3 * value : 3 * value + 3] or (0, 0, 0)
            return Shade(value, (red, green, blue), is_index=True)
        if self.kind == "colour":
            red, green, blue = value.to_bytes(3)
            return Shade(red if red == green == blue else None, (red, green, blue))
        if self.kind == "bit" and value:
            return Shade(1, WHITE)
        return Shade(value, (value, value, value) if 0 <= value <= 255 else None)

    def counts(self) -> dict[Shade, int]:
        shades, which, lengths = self._runs
        return dict(zip(shades, np.bincount(which, lengths).astype(np.int64).tolist(), strict=True))

    def translated(self, number_of: Callable[[Shade], int]) -> np.ndarray:
        shades, which, lengths = self._runs
        known = np.array(list(map(number_of, shades)), np.int16)[which].repeat(lengths)
        if self.missing is None:
            return known.reshape(self.values.shape)
        numbers = np.full(self.values.shape, UNLABELLED, np.int16)
        numbers[~self.missing] = known
        return numbers


def read_mask(file: str, ignore_exif: bool, frame: int | None = None) -> StoredMask:
    with reading_stream(file) as stream:
        if not (raster := read_raster(stream, None, frame)):
            image, orientation = photographs.load(stream, None, ignore_exif, frame)
            if _is_lossy(image, file):
                return StoredMask(_black_and_white(image), "bit", orientation=orientation)
            if photographs.is_high_bit_depth_grey(image) or not (
                raster := photographs.high_bit_depth_raster(image, stream)
            ):
                mask = replace(mask_from(image), orientation=orientation)
                no_data = no_data_value(getattr(image, "tag_v2", {}).get(NO_DATA_TAG))  # of a TIFF with a palette
                return mask if no_data is None else mask.without(mask.values == no_data)
            raster = replace(raster, orientation=orientation)
        return _of_raster(raster)


def read_mask_window(scene: Scene, window: Window) -> StoredMask:
    with reading(scene.file):
        if scene.is_plain:
            return _of_raster(scene.raster(window))
        values = scene.values(window)[..., 0]
        if scene.palette is None:
            return mask_from(values != scene.is_inverted)
        mask = StoredMask(values, "palette", (scene.palette.T >> 8).ravel().tolist())
        return mask if scene.no_data is None else mask.without(values == scene.no_data)


def _of_raster(raster: Raster) -> StoredMask:
    if raster.missing is None:
        return replace(mask_from(raster.values), orientation=raster.orientation)
    missing = np.asarray(raster.missing.all(axis=2))
    mask = mask_from(np.where(missing[..., None], 0, raster.values))
    no_data = float(raster.values[missing].flat[0]) if missing.any() else None
    return replace(mask, orientation=raster.orientation, no_data=no_data).without(missing)


def _is_lossy(image: Image.Image, file: str) -> bool:
    return image.format in ("JPEG", "MPO") or (image.format == "WEBP" and b"VP8L" not in Path(file).read_bytes()[:4096])


def _black_and_white(image: Image.Image) -> np.ndarray:
    """Compression leaves those two far apart, with other greys only along the edges."""
    colour, grey = np.asarray(image.convert("RGB")), np.asarray(image.convert("L"))
    is_between = Image.fromarray((grey >= _NOISE) & (grey <= 255 - _NOISE)).convert("L")
    has_grey_area = is_between.filter(ImageFilter.MinFilter(5)).getbbox() is not None
    if has_grey_area or np.ptp(colour, axis=2).max() >= _NOISE or 0 < grey.max() < 128:
        raise OSError(f"it is a lossy {image.format}, which changes all but black and white. Save masks as PNG")
    return (grey >= 128).astype(np.uint8)


def looks_like_a_mask(file: Path) -> bool:
    try:
        if scene := open_scene(str(file)):
            with reading(file):
                return len(np.unique(sample_of(scene.size, scene.values))) <= 3 * _FEW_VALUES
        return 1 < len(read_mask(str(file), ignore_exif=True, frame=0).counts()) <= _FEW_VALUES
    except OSError:
        return False


def mask_from(mask: Image.Image | np.ndarray) -> StoredMask:
    if isinstance(mask, Image.Image) and mask.mode == "P":
        return StoredMask(np.asarray(mask), "palette", mask.getpalette() or [])
    if isinstance(mask, Image.Image) and mask.mode in ("CMYK", "YCbCr", "LAB", "HSV", "PA"):
        raise OSError(f"its pixels are {mask.mode}. Save masks as grey, palette or RGB")
    values = np.atleast_3d(np.asarray(mask))
    if values.dtype == bool and values.shape[2] == 1:
        return StoredMask((values[..., 0] != 0).astype(np.uint8), "bit")
    if values.dtype.kind == "f" and (missing := np.isnan(values).any(axis=2)).any():
        return mask_from(np.where(missing[..., None], 0, values)).without(missing)
    if values.dtype.kind == "f" and not ((np.abs(values) < 2**31) & (values == np.rint(values))).all():
        raise OSError("its values are not whole numbers: a mask is never scaled or interpolated")
    if values.shape[2] > 4:
        raise OSError(f"it has {values.shape[2]} bands, and a mask has one class number for each pixel")
    bands, alpha = np.split(values, [1 if values.shape[2] < 3 else 3], axis=2)
    if (bands == bands[..., :1]).all():
        stored = StoredMask(bands[..., 0].astype(np.int64) if values.dtype.kind == "f" else bands[..., 0])
    elif values.dtype == np.uint8:
        stored = StoredMask(bands.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32), "colour")
    else:
        raise OSError(f"its colours are {values.dtype}. Save colour masks with 8 bits")
    if alpha.size and np.intersect1d(*(stored.values[side] for side in _opaque_and_not(alpha[..., 0]))).size:
        raise OSError("only transparency tells some of its pixels apart. Give each class a value or a colour")
    return stored


def _opaque_and_not(alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return alpha == alpha.max(), alpha != alpha.max()


def stored_layout(file: str, ignore_exif: bool) -> tuple[tuple[int, int], int]:
    """An image's height and width as it is stored, and the turn that reading gives it."""
    if scene := open_scene(file):
        return scene.size, 1
    with reading_stream(file) as stream:
        if raster := read_raster(stream, None, frame=0):
            return (raster.values.shape[0], raster.values.shape[1]), raster.orientation
        image: Image.Image = photographs.open_header(stream)
        if image.format in ("JPEG", "MPO"):  # the others may keep their metadata after their pixels
            return (image.height, image.width), 1 if ignore_exif else photographs.orientation_of(image)
        image, orientation = photographs.load(stream, None, ignore_exif)
        return (image.height, image.width), orientation
