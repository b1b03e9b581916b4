"""Samples as a file stores them, with any depth and any number of bands."""

from dataclasses import dataclass

import numpy as np

MAX_PIXELS = 2**28  # 16,384 × 16,384; a 200-megapixel phone camera fits
_MAX_SAMPLES = 4 * MAX_PIXELS  # of all bands together
TOO_LARGE = f"it is over the limit of {MAX_PIXELS:,} pixels; scale it down or cut it into tiles"
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Raster:
    values: np.ndarray  # [height, width, bands]
    white: int  # the value that counts as 1
    colours: int = 0  # the leading bands that make a picture: 1 for grey, 3 for RGB, 0 for bands of any other meaning
    has_alpha: bool = False  # in the band after those
    orientation: int = 1  # as in EXIF

    def floats(self, channels: int) -> np.ndarray:
        """float32 [height, width, channels], with white at 1."""
        values = self.bands_for(channels).astype(np.float32) / np.float32(self.white)
        if not np.isfinite(values).all():
            raise OSError("it holds NaN, infinity or a no-data value; fill those pixels in")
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

    def bands_for(self, channels: int) -> np.ndarray:
        bands = self.values.shape[2]
        if bands == channels:
            return self.values
        if not self.colours or channels not in (1, 3, 4):
            raise OSError(f"it has {bands} band(s), but {channels} are needed (by --in_chans or the checkpoint)")
        return self.values[..., : self.colours + self.has_alpha]


def white_of(dtype: np.dtype) -> int:
    """Floats count as they are, and all wider integers share a scale, so that a cast changes nothing."""
    if dtype.kind in "fb":
        return 1
    return 255 if dtype.itemsize == 1 else 65535


def check_size(height: int, width: int, bands: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise OSError(TOO_LARGE)
    if height * width * bands > _MAX_SAMPLES:
        raise OSError(f"its {bands:,} bands are over the limit of {_MAX_SAMPLES:,} values; cut it into tiles")
