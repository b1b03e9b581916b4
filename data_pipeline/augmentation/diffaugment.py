"""Differentiable augmentation for GANs (Zhao et al. 2020): colour, translation and cutout.

Every image gets its own random numbers, from its device's default generator. No shape depends on them.
"""

from collections.abc import Collection

import torch
from torch import Tensor

POLICY = ("color", "translation", "cutout")


def diff_augment(images: Tensor, policy: Collection[str] = POLICY, interleaved: bool = False) -> Tensor:
    """[batch, channels, height, width] in about [-1, 1] → the same shape. Apply it to real and fake images alike.

    In an `interleaved` batch of two halves, each image gets the numbers that it would with the halves joined.
    """
    for name, change in zip(POLICY, (jitter_color, translate, cutout), strict=True):
        if name in policy:
            images = change(images, interleaved)
    return images


def _dealt(draws: Tensor, interleaved: bool) -> Tensor:
    if not interleaved:
        return draws
    place = torch.arange(len(draws), device=draws.device)  # by index, since SPMD would pass slices between devices
    return draws.index_select(0, place % 2 * (len(draws) // 2) + place // 2)


def jitter_color(images: Tensor, interleaved: bool = False) -> Tensor:
    """Shift brightness by up to ±0.5, then scale saturation by 0 to 2 and contrast by 0.5 to 1.5."""
    draws = torch.rand(3, len(images), 1, 1, 1, device=images.device).to(images.dtype)
    brightness, saturation, contrast = (_dealt(row, interleaved) for row in draws)
    images = images + (brightness - 0.5)
    grey = images.mean(1, keepdim=True)
    images = grey + (images - grey) * (2 * saturation)
    mean = grey.mean((2, 3), keepdim=True)
    return mean + (images - mean) * (contrast + 0.5)


def translate(images: Tensor, interleaved: bool = False) -> Tensor:
    """Move by whole pixels, up to an eighth of each side, and fill with zeros."""

    def shift_matrix(side: int) -> Tensor:  # [batch, 1, side, side]: ones on one diagonal
        reach = int(side / 8 + 0.5)
        shift = _dealt(torch.randint(-reach, reach + 1, (len(images), 1, 1, 1), device=images.device), interleaved)
        position = torch.arange(side, device=images.device)
        return (position[:, None] + shift == position).to(images.dtype)

    # The backward pass of a product is a product; that of indexing is a scatter, slow on TPUs and unordered on GPUs.
    return shift_matrix(images.shape[2]) @ images @ shift_matrix(images.shape[3])


def cutout(images: Tensor, interleaved: bool = False) -> Tensor:
    """Zero a box of half the height and width. Its centre is anywhere in the image, so it may overhang."""

    def covered(side: int) -> Tensor:  # [batch, 1, side]
        length = int(side / 2 + 0.5)
        centre = torch.randint(side + 1 - length % 2, (len(images), 1, 1), device=images.device)
        start = _dealt(centre, interleaved) - length // 2
        position = torch.arange(side, device=images.device)
        return (position >= start) & (position < start + length)

    return images.masked_fill(covered(images.shape[2])[..., :, None] & covered(images.shape[3])[..., None, :], 0)
