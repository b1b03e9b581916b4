"""Cropping and resizing as Pillow does them, by two matrix products for a whole batch.

On CUDA, torch's own antialiased resize takes one size at a time, and fails when it shrinks 47 times or more.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from util import misc

KERNELS = ("bicubic", "bilinear")
_AT_ONCE = 1 << 26  # values of the crops that are resized together, once they are padded to one size


def spans(start: object, length: object, resized: object, first: object = 0, mirrored: object = False) -> Tensor:
    """[samples, 5]. Along one axis, `length` pixels from `start` become `resized`, and are shown from `first` on."""
    columns = (torch.as_tensor(each).long().reshape(-1) for each in (start, length, resized, first, mirrored))
    return torch.stack(torch.broadcast_tensors(*columns), dim=1)


def resampled(images: Tensor, down: Tensor, across: Tensor, size: tuple[int, int], kernel: str = "bicubic") -> Tensor:
    """`images` are [batch, channels, height, width]. `down` and `across` are the `spans` of each, or one for all."""
    down, across = (each.to(images.device, non_blocking=True) for each in (down, across))
    rows, columns = _weights(down, images.shape[2], size[0], kernel), _weights(across, images.shape[3], size[1], kernel)
    are_floats = images.is_floating_point()
    with misc.backend().full_fp32() if are_floats and images.is_cuda else nullcontext():  # TF32 holds any byte
        wide = (images.flatten(1, 2).float() @ columns.mT).unflatten(1, images.shape[1:3])
        if are_floats:
            return rows[:, None] @ wide
        return (rows[:, None] @ wide.clamp_(0, 255)).round_().clamp_(0, 255).byte()


def resampled_each(
    images: Sequence[Tensor], down: Tensor, across: Tensor, size: tuple[int, int], kernel: str = "bicubic"
) -> Tensor:
    """The same for images [channels, height, width] whose sizes differ, in a few operators for each hundred."""
    device, channels = images[0].device, images[0].shape[0]
    heights, widths = torch.tensor([image.shape[1:] for image in images]).unbind(1)
    planes = heights * widths
    corners = channels * (planes.cumsum(0) - planes) + down[:, 0] * widths + across[:, 0]
    places = torch.stack([corners, planes, widths, down[:, 1] - 1], dim=1)
    values = torch.cat([*(image.reshape(-1) for image in images), images[0].new_zeros(int(across[:, 1].max()))])
    order, parts = torch.maximum(down[:, 1], across[:, 1]).argsort(stable=True), []
    for group, height, width in _groups(order, down[order, 1].tolist(), across[order, 1].tolist(), channels):
        corner, plane, line, last = places[group].to(device, non_blocking=True)[:, :, None, None].unbind(1)
        lines = torch.arange(height, device=device).minimum(last)
        starts = corner + plane * torch.arange(channels, device=device)[:, None] + line * lines
        crops = values.unfold(0, width, 1)[starts]  # what lies past a crop's end gets no weight
        own_down, own_across = (F.pad(each[group, 1:], (1, 0)) for each in (down, across))  # they now start at 0
        parts.append(resampled(crops, own_down, own_across, size, kernel))
    return torch.cat(parts).index_select(0, order.argsort().to(device, non_blocking=True))


def _groups(order: Tensor, heights: list[int], widths: list[int], channels: int) -> Iterator[tuple[Tensor, int, int]]:
    start = tallest = widest = 0
    for end, (height, width) in enumerate(zip(heights, widths, strict=True)):
        if end > start and (end + 1 - start) * channels * max(tallest, height) * max(widest, width) > _AT_ONCE:
            yield order[start:end], tallest, widest
            start, tallest, widest = end, 0, 0
        tallest, widest = max(tallest, height), max(widest, width)
    yield order[start:], tallest, widest


def _weights(along: Tensor, source: int, output: int, kernel: str) -> Tensor:
    """[samples, output, source]. What is shown beyond the resized image is black."""
    start, length, resized, first, mirrored = along.float()[:, :, None, None].unbind(1)
    steps, scale = torch.arange(output, device=along.device)[:, None], length / resized
    shown = first + torch.where(mirrored > 0, output - 1 - steps, steps)
    pixels = torch.arange(source, device=along.device) + 0.5
    distance = ((pixels - (start + (shown + 0.5) * scale)) / scale.clamp(min=1)).abs_()  # wider when shrinking
    if kernel == "bilinear":
        weights = (1 - distance).clamp_(min=0)
    else:
        near = (1.5 * distance.clamp_(max=2) - 2.5) * distance * distance + 1
        weights = torch.where(distance < 1, near, ((-0.5 * distance + 2.5) * distance - 4) * distance + 2)
    weights = weights * ((pixels > start) & (pixels < start + length))
    return weights / weights.sum(dim=2, keepdim=True).where((shown >= 0) & (shown < resized), torch.inf)
