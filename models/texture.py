"""A target that says what a patch is like, whichever way it is turned: its colour, roughness and streakiness."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .architectures import Size
from .patches import patchify, unpatchify

SCALES = (1, 2, 4)  # the pixels that are averaged, along each side, before gradients are taken
WINDOW = 4  # the gradients, along each side, that make one structure tensor
_FLAT = 1e-3  # an energy below this is noise
_TINT_GAIN, _ENERGY_GAIN, _COHERENCE_GAIN = 3, 0.5, 6  # give each kind of value a spread of about 1


def texture(imgs: Tensor, size: int) -> Tensor:
    """[batch, patches, values]: each plane's mean and, at each scale, its structure tensor's energy and coherence.

    The planes are the mean of the channels and, if there are several, each one's difference from that.
    """
    (height, width), grey = imgs.shape[2:], imgs.mean(dim=1, keepdim=True)
    planes = torch.cat([grey, _TINT_GAIN * (imgs - grey)], dim=1).contiguous() if imgs.shape[1] > 1 else grey
    grid = height // size, width // size
    values = [averaged(planes, grid)]
    for scale in SCALES:
        coarse = averaged(planes, (max(3, height // scale), max(3, width // scale)))
        down = F.pad(coarse[:, :, 2:] - coarse[:, :, :-2], (0, 0, 1, 1))
        right = F.pad(coarse[..., 2:] - coarse[..., :-2], (1, 1))
        windows = max(1, coarse.shape[2] // WINDOW), max(1, coarse.shape[3] // WINDOW)
        yy, xx, xy = (averaged(product, windows) for product in (down * down, right * right, down * right))
        energy = yy + xx + _FLAT  # the sum of its eigenvalues
        coherence = ((yy - xx).square() + 4 * xy.square()).sqrt() / energy  # and their difference, as a share
        values += [
            averaged(_ENERGY_GAIN * (energy.log() + 2), grid),
            averaged(_COHERENCE_GAIN * (coherence - 0.5), grid),
        ]
    return patchify(torch.cat(values, dim=1), 1)


def draw_texture(values: Tensor, size: int, image_size: Size) -> Tensor:
    """Red is a patch's brightness, green its energy and blue its coherence, as means over the scales."""
    grey = values.unflatten(2, (1 + 2 * len(SCALES), -1))[..., 0]
    colours = torch.stack([grey[..., 0], grey[..., 1::2].mean(dim=2), grey[..., 2::2].mean(dim=2)], dim=2)
    return unpatchify(colours.repeat(1, 1, size * size), size, image_size)


def averaged(maps: Tensor, size: Size) -> Tensor:
    """Resized by area. As products of matrices, this runs on any device at any ratio."""
    if maps.shape[2:] == size:
        return maps
    rows, columns = (_overlaps(new, old, maps) for new, old in zip(size, maps.shape[2:], strict=True))
    return ((maps @ columns.T).mT @ rows.T).mT


def _overlaps(new: int, old: int, like: Tensor) -> Tensor:
    """[new, old]: the share of each new place that each old one covers."""
    starts, places = torch.arange(new, device=like.device)[:, None] * old, torch.arange(old, device=like.device) * new
    shared = torch.minimum(starts + old, places + new) - torch.maximum(starts, places)
    return shared.clamp(min=0).to(like.dtype) / old
