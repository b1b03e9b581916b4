"""8-bit batches travel as uint8, a quarter of the bytes, and are normalised on the device.

Deeper images are normalised as they are read. So wherever a batch holds floats, they are normalised.
"""

from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.image_set import ImageSet
from util import misc
from util.errors import UsageError

Statistics = tuple[float, ...]
_GROSS_MISFIT = 20
MID_GREY, LEVELS_PER_DEVIATION = 127.5, 51.0  # shows 2.5 deviations on each side of the mean, about as photographs do


def normalise(images: Tensor, mean: Statistics, std: Statistics) -> Tensor:
    """Images that are already floating point are taken to be normalised."""
    if images.is_floating_point():
        return images
    scale, shift = _affine(mean, std, images.device)
    return images.float().mul_(scale).add_(shift)


def to_pixels(images: Tensor, mean: Statistics, std: Statistics) -> Tensor:
    scale, shift = _affine(mean, std, images.device)
    return ((images.float() - shift) / scale).round().clamp(0, 255).byte()


@lru_cache(maxsize=64)
def _affine(mean: Statistics, std: Statistics, device: torch.device) -> tuple[Tensor, Tensor]:
    centre, spread = torch.tensor(mean)[:, None, None], torch.tensor(std)[:, None, None]
    return (1 / (255 * spread)).to(device), (-centre / spread).to(device)


def normalised_if_float(images: ImageSet, mean: Statistics, std: Statistics) -> ImageSet:
    if not images.is_high_bit_depth:
        return images
    centre, spread = torch.tensor(mean)[:, None, None], torch.tensor(std)[:, None, None]
    return images.converted(partial(_standardised, centre=centre, spread=spread))


def _standardised(values: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    return (values - centre).div_(spread)


def viewable(images: Tensor) -> Tensor:
    """Normalised floats as uint8, for a picture. uint8 stays as it is."""
    if not images.is_floating_point():
        return images
    return (images * LEVELS_PER_DEVIATION + MID_GREY).round().clamp(0, 255).byte()


def stretched(image: Tensor) -> Tensor:
    """Floats on any scale as uint8, by their own mean and deviation. uint8 stays as it is."""
    if not image.is_floating_point():
        return image
    values = image.double()
    return viewable(((values - values.mean()) / values.std(correction=0)).nan_to_num())


def measure_statistics(images: ImageSet, limit: int = 2000) -> tuple[Statistics, Statistics]:
    """Each channel's mean and deviation, over evenly spaced images, which all count the same."""
    moments, errors = [], []
    for index in np.linspace(0, len(images) - 1, min(limit, len(images))).astype(int):
        try:
            pixels = images.read(int(index), at_least=(32, 32)).flatten(1).numpy()
        except UnreadableImage as error:  # the loader reports it
            errors.append(error)
            continue
        pixels = pixels.astype(float) if images.is_high_bit_depth else pixels / 255
        moments.append((pixels.mean(axis=1), pixels.var(axis=1)))
    if not moments:
        raise UsageError(f"none of {len(errors)} images tried can be read. The first: {errors[0]}")
    means, variances = np.array(moments).swapaxes(0, 1)
    mean, deviation = means.mean(axis=0), np.sqrt(variances.mean(axis=0) + means.var(axis=0))
    # A constant channel must not divide by zero.
    if not images.is_high_bit_depth:
        return tuple(mean.round(4).tolist()), tuple(deviation.clip(min=1e-3).round(4).tolist())
    deviation = np.where(deviation > 1e-9 * np.abs(mean), deviation, np.maximum(np.abs(mean), 1))
    return tuple(mean.tolist()), tuple(deviation.tolist())


def misfit(measured: tuple[Statistics, Statistics], mean: Statistics, std: Statistics) -> float:
    """About 1 for data that these statistics normalise, and the factor by which they miss for other data."""
    own_mean, own_std = np.array(measured)
    ratios = own_std / std
    return float(np.median(np.max([1 + np.abs(own_mean - mean) / std, ratios, 1 / ratios], axis=0)))


def warn_of_misfit(images: ImageSet, mean: Statistics, std: Statistics, source: str) -> None:
    measured = measure_statistics(images, limit=64)
    if misfit(measured, mean, std) > _GROSS_MISFIT:
        found, expected = (f"{np.mean(m):.3g} ± {np.mean(s):.3g}" for m, s in (measured, (mean, std)))
        misc.warn(
            f"the images' values are about {found}, but the statistics of {source} are for {expected}: they seem to be"
            " on another scale. Bytes count as 255ths, wider integers as 65,535ths, and floats as they are stored"
        )
