"""8-bit batches travel as uint8, a quarter of the bytes, and are normalised on the device.

Deeper images are normalised as they are read, and their pixels without data become the mean. So wherever a batch
holds floats, they are normalised.
"""

from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.image_set import ImageSet
from util.errors import UsageError

Statistics = tuple[float, ...]
GROSS_MISFIT = 20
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
    return (values - centre).div_(spread).nan_to_num_()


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
    known = values[~values.isnan()]
    return viewable(((values - known.mean()) / (known - known.mean()).square().mean().sqrt()).nan_to_num())


def _moments(images: ImageSet, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and deviation over evenly spaced images, which count by their share of pixels with data."""
    images, moments, errors = images.for_sampling(limit), [], []
    for index in np.linspace(0, len(images) - 1, min(limit, len(images))).astype(int):
        try:
            pixels = images.sample(int(index), at_least=(32, 32)).flatten(1).numpy()
        except UnreadableImage as error:  # the loader reports it
            errors.append(error)
            continue
        pixels = pixels.astype(float) if images.is_high_bit_depth else pixels / 255
        shares = 1 - np.isnan(pixels).mean(axis=1)
        pixels[shares == 0] = 0
        moments.append((shares, np.nanmean(pixels, axis=1), np.nanvar(pixels, axis=1)))
    if not moments:
        raise UsageError(f"none of {len(errors)} images tried can be read. The first: {errors[0]}")
    shares, means, variances = np.array(moments).swapaxes(0, 1)
    shares[:, ~shares.any(axis=0)] = 1  # a band with no data at all counts as zeros
    mean = np.average(means, 0, shares)
    return mean, np.sqrt(np.average(variances + (means - mean) ** 2, 0, shares))


def measure_statistics(images: ImageSet, limit: int = 2000) -> tuple[Statistics, Statistics]:
    """Each channel's mean and deviation."""
    mean, deviation = _moments(images, limit)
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


def check_scale(images: ImageSet, mean: Statistics, std: Statistics, source: str, limit: float = 100) -> None:
    """Refuses values in another unit. Their size is compared, since a calm or dark image has little deviation."""
    own_mean, own_std = _moments(images, limit=64)
    ratio = np.median(np.hypot(own_mean, own_std) / np.hypot(mean, std))
    if ratio and not 1 / limit < ratio < limit:
        found, expected = (f"{np.mean(m):.3g} ± {np.mean(s):.3g}" for m, s in ((own_mean, own_std), (mean, std)))
        raise UsageError(
            f"images such as {images.name(0)} have values of about {found}, on another scale than the {expected} of"
            f" {source}. Save them on that scale: bytes count as 255ths, wider integers as 65,535ths,"
            " and floats as they are stored"
        )
