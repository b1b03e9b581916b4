"""Histograms of oriented gradients (Dalal and Triggs 2005), as a target of masked pretraining (Wei et al. 2022)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .architectures import Size
from .patches import patchify, unpatchify

_ORIENTATIONS = 6  # over half a turn
_BORDERS = [math.tan(math.pi / 2 - math.pi * k / _ORIENTATIONS) for k in range(1, _ORIENTATIONS)]  # as cotangents


def hog(imgs: Tensor, size: int) -> Tensor:
    """[batch, patches, cells × channels × orientations]. Each channel's histogram of each cell has length 1, or 0."""
    cell = _cell_side(size)
    down = F.pad(imgs[:, :, 2:] - imgs[:, :, :-2], (0, 0, 1, 1))
    right = F.pad(imgs[..., 2:] - imgs[..., :-2], (1, 1))
    strength = (down.square() + right.square()).sqrt()
    # Unlike an angle, the cotangent is exact for level and upright edges, which are common and lie on bins' borders.
    cotangent = (right / down).detach().nan_to_num(math.inf, math.inf, math.inf)
    # [batch, channels, orientations, rows, columns]
    histograms = (_scattered if imgs.is_cpu else _masked)(strength, cotangent, cell) / cell**2
    lengths = (histograms.square().sum(dim=2, keepdim=True) + 1e-10).sqrt()
    return patchify((histograms / lengths).flatten(1, 2), size // cell)


def _scattered(strength: Tensor, cotangent: Tensor, cell: int) -> Tensor:
    """Adds each pixel to its bin in one pass. An accelerator would add them in another order each time."""
    batch, channels, height, width = strength.shape
    rows, columns = height // cell, width // cell
    bins, is_beyond = torch.zeros_like(strength), torch.empty_like(strength)
    for border in _BORDERS:
        bins += torch.le(cotangent, border, out=is_beyond)  # as floats, which is several times as fast
    cells = (torch.arange(height) // cell * columns)[:, None] + torch.arange(width) // cell
    places = torch.add(cells, bins.long(), alpha=rows * columns).flatten(2)
    sums = strength.new_zeros(batch, channels, _ORIENTATIONS * rows * columns)
    return sums.scatter_add_(2, places, strength.flatten(2)).unflatten(2, (_ORIENTATIONS, rows, columns))


def _masked(strength: Tensor, cotangent: Tensor, cell: int) -> Tensor:
    beyond = [_cell_sums(strength * (cotangent <= border), cell) for border in _BORDERS]
    totals = torch.stack([_cell_sums(strength, cell), *beyond, torch.zeros_like(beyond[0])], dim=2)
    return totals[:, :, :-1] - totals[:, :, 1:]


def draw_hog(values: Tensor, size: int, image_size: Size) -> Tensor:
    """Each cell shows a stroke along each edge that it holds. Each orientation has a hue, which small cells keep."""
    cell = _cell_side(size)
    cells = unpatchify(values, size // cell, (image_size[0] // cell, image_size[1] // cell))
    weights = cells.unflatten(1, (-1, _ORIENTATIONS)).mean(dim=1).clamp(min=0).square()
    angles = (torch.arange(_ORIENTATIONS) + 0.5) * math.pi / _ORIENTATIONS
    offsets = torch.arange(cell) - (cell - 1) / 2
    distances = offsets[:, None, None] * angles.sin() + offsets[:, None] * angles.cos()
    strokes = (1.5 - distances.abs()).clamp(0, 1)
    hues = 0.5 + 0.5 * (2 * angles[:, None] - torch.arange(3) * 2 * math.pi / 3).cos()
    return torch.einsum("borc,yxo,ok->bkrycx", weights, strokes, hues).reshape(-1, 3, *image_size)


def _cell_side(size: int) -> int:
    """A patch is 2×2 cells, or one if it cannot be halved."""
    return size if size % 2 else size // 2


def _cell_sums(values: Tensor, cell: int) -> Tensor:
    rows = values.unflatten(2, (-1, cell)).sum(dim=3)
    return rows.transpose(2, 3).contiguous().unflatten(2, (-1, cell)).sum(dim=3).transpose(2, 3)
