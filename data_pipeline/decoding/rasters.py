"""Samples as a file stores them, with any depth and any number of bands."""

from dataclasses import dataclass

import numpy as np

from util.errors import UsageError

MAX_PIXELS = 2**28  # 16,384 × 16,384; a 200-megapixel phone camera fits
_MAX_SAMPLES = 4 * MAX_PIXELS  # of all bands together
_WAY_OUT = "cut it into tiles. To segment or adapt, a tiled TIFF of up to 131,072 pixels a side will do"
TOO_LARGE = f"it is over the limit of {MAX_PIXELS:,} pixels; scale it down or {_WAY_OUT}"
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
BYTES, WORDS, FLOATS = "8 bits", "16 bits or more", "floats"
DEPTHS = {255: BYTES, 65535: WORDS, 1: FLOATS}  # by the value that counts as 1


class WrongFrame(UsageError):
    """The message follows the file's name."""


@dataclass(frozen=True)
class Raster:
    values: np.ndarray  # [height, width, bands]
    white: int  # the value that counts as 1
    colours: int = 0  # the leading bands that make a picture: 1 for grey, 3 for RGB, 0 for bands of any other meaning
    has_alpha: bool = False  # in the band after those
    orientation: int = 1  # as in EXIF
    missing: np.ndarray | None = None  # like `values`: where a tag says that there is no data. NaN says so too

    def floats(self, channels: int) -> np.ndarray:
        """float32 [height, width, channels], with white at 1, and NaN where there is no data."""
        with np.errstate(over="ignore"):
            values = self.bands_for(channels).astype(np.float32) / np.float32(self.white)
        if self.missing is not None:
            values[self.missing[..., : values.shape[2]]] = np.nan
        if np.isinf(values).any():
            raise OSError("it holds infinity; save those pixels as NaN, which means no data")
        if values.shape[2] == channels:
            return values
        colour, alpha = np.split(values, [self.colours], axis=2)
        if channels == 4:
            opacity = alpha if self.has_alpha else np.ones_like(colour[..., :1])
            return np.dstack([np.broadcast_to(colour, (*colour.shape[:2], 3)), opacity])
        if self.has_alpha:
            colour = colour * alpha + (1 - alpha)
        if channels == self.colours:
            return colour
        return colour.repeat(3, axis=2) if channels == 3 else (colour @ LUMA)[..., None]

    def bytes(self, channels: int) -> np.ndarray:
        """The bands that `channels` are made from, as uint8 on a scale that is the same for every file."""
        values = self.bands_for(channels)
        if self.missing is not None or values.dtype.kind == "f":
            values = filled(values, np.isnan(values) if self.missing is None else self.missing | np.isnan(self.values))
        if values.dtype == np.uint8:
            return values
        if not 0 <= values.min() <= values.max() <= self.white:
            raise OSError(
                f"its values run from {values.min():g} to {values.max():g}, which 8 bits cannot show;"
                f" rescale them to 0..{self.white}, or read them with --full_precision"
            )
        if self.colours == 3 and self.white == 65535:  # Pillow keeps the high byte of 16-bit colour in other formats
            return (values >> 8).astype(np.uint8)
        return np.rint(values.astype(np.float32) * (255 / self.white)).astype(np.uint8)

    def gaps(self) -> np.ndarray:
        """[height, width]: where no band has data, or where it is wholly transparent."""
        missing = np.isnan(self.values) if self.missing is None else self.missing | np.isnan(self.values)
        return missing.all(axis=2) | (self.has_alpha and self.values[..., self.colours] == 0)

    def bands_for(self, channels: int) -> np.ndarray:
        bands = self.values.shape[2]
        if bands == channels:
            return self.values
        would_lose_a_band = channels == 4 and bands > self.colours + self.has_alpha
        if not self.colours or channels not in (1, 3, 4) or would_lose_a_band:
            raise OSError(f"it has {bands} band(s), but {channels} are needed (by --in_chans or the checkpoint)")
        return self.values[..., : self.colours + self.has_alpha]


def filled(values: np.ndarray, missing: np.ndarray, axes: tuple[int, int] = (0, 1)) -> np.ndarray:
    """With each band's own mean where it has no data. That is for bytes, which have no NaN to wait for the set's."""
    if not missing.any():
        return values
    missing = missing[..., : values.shape[-1]]
    means = np.ma.masked_array(values, missing).mean(axes, keepdims=True).filled(0)
    return np.where(missing, means if values.dtype.kind == "f" else np.rint(means), values).astype(values.dtype)


def chosen_frame(count: int, frame: int | None) -> int:
    if count == 1:
        return 0
    if frame is None or frame >= count:
        raise WrongFrame(
            f"is a volume of {count:,} frames. Choose one with --frame, from 0 to {count - 1}, or save each as a file"
        )
    return frame


def white_of(dtype: np.dtype) -> int:
    """Floats count as they are, and all wider integers share a scale, so that a cast changes nothing."""
    if dtype.kind in "fb":
        return 1
    return 255 if dtype.itemsize == 1 else 65535


def check_size(height: int, width: int, bands: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise OSError(TOO_LARGE)
    if height * width * bands > _MAX_SAMPLES:
        raise OSError(f"its {bands:,} bands are over the limit of {_MAX_SAMPLES:,} values; {_WAY_OUT}")
