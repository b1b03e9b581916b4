"""Views turn stored images into images of the model's size: a whole batch at once, or a list of any sizes.

uint8 stays uint8. Floats, which are normalised already, are neither rounded nor clipped.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from data_pipeline.draws import Draws
from data_pipeline.resampling import KERNELS, resampled, resampled_each, spans
from util.errors import UsageError

Size = tuple[int, int]
MAX_ASPECT = 4 / 3
CROP_ATTEMPTS = 10
MAX_BATCHED_PIXELS = 128 * 128  # above it, resizing as a matrix product costs more than a call for each image


@dataclass(frozen=True)
class View(ABC):
    size: Size
    slices_scenes: ClassVar[bool] = False  # `each` then also takes images that are read only where they are sliced

    @abstractmethod
    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        """[batch, channels, height, width] to [batch, channels, *size]."""

    def each(self, images: Sequence[Tensor], draws: Draws) -> Tensor:
        """The same for images [channels, height, width] whose sizes differ."""
        singles = [replace(draws, indices=index[None]) for index in draws.indices]
        return torch.cat([self(image[None], single) for image, single in zip(images, singles, strict=True)])

    def source_sizes(self, draws: Draws) -> Sequence[Size | None]:
        """How small each image may be decoded, without losing detail that this view would show."""
        return [None] * len(draws.indices)


@dataclass(frozen=True)
class CentreView(View):
    """Resizes until the image covers `size / crop_pct`, and crops the centre."""

    crop_pct: float = 1.0
    interpolation: str = "bicubic"
    squash: bool = False  # resizes each side by itself, whatever that does to the aspect
    rounding: str = "torchvision"  # as in a `ModelCard`

    def __call__(self, images: Tensor, draws: Draws | None = None) -> Tensor:
        resized = self._resized_size(*images.shape[2:])
        if resized != images.shape[2:]:
            if self._stays_on_device(images):
                return resampled(images, *self._spans([images.shape[2:]]), self.size, self.interpolation)
            images = _resized_by_pillow(images, resized, self.interpolation)
        if self.crop_pct > 1:  # all three libraries then pad with black
            down, across = (max(0, want - have) for have, want in zip(resized, self.size, strict=True))
            images = F.pad(images, (across // 2, across - across // 2, down // 2, down - down // 2))
        top, left = map(self._margin, images.shape[2:], self.size)
        return images[:, :, top : top + self.size[0], left : left + self.size[1]]

    def each(self, images: Sequence[Tensor], draws: Draws) -> Tensor:
        if not self._stays_on_device(images[0]):
            return super().each(images, draws)
        sizes = [image.shape[1:] for image in images]
        return resampled_each(images, *self._spans(sizes), self.size, self.interpolation)

    def _stays_on_device(self, images: Tensor) -> bool:
        return not images.is_cpu and self.interpolation in KERNELS

    def _margin(self, have: int, want: int) -> int:
        if have < want:
            return -((want - have) // 2)
        return (math.floor if self.rounding in ("transformers", "floats") else round)((have - want) / 2)

    def _spans(self, sizes: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        axes = zip(
            zip(*sizes, strict=True), zip(*starmap(self._resized_size, sizes), strict=True), self.size, strict=True
        )
        down, across = (spans(0, own, new, [self._margin(side, want) for side in new]) for own, new, want in axes)
        return down, across

    def _resized_size(self, height: int, width: int) -> Size:
        least_height, least_width = (int(side / self.crop_pct) for side in self.size)
        if self.squash:
            return least_height, least_width
        if self.rounding == "timm" and least_height != least_width:  # it leaves squares to torchvision
            ratio = min(height / least_height, width / least_width)
            return round(height / ratio), round(width / ratio)
        if least_height * width >= least_width * height:
            return least_height, int(least_height * width / height)
        return int(least_width * height / width), least_width


def _resized_by_pillow(images: Tensor, size: Size, interpolation: str) -> Tensor:
    kernel = Image.Resampling[interpolation.upper()]
    planes = [Image.fromarray(plane).resize(size[::-1], kernel) for plane in images.flatten(0, 1).cpu().numpy()]
    stacked = torch.from_numpy(np.stack([np.asarray(plane) for plane in planes]))
    return stacked.unflatten(0, images.shape[:2]).to(images.device)


@dataclass(frozen=True)
class ResizedCropView(View):
    """A random share of the area, in about the output's shape, resized bicubically and mirrored half of the time."""

    min_area: float = 0.2
    max_area: float = 1.0
    byol: bool = False  # one draw, clamped to the image, in place of drawing until the box fits
    flip: bool = True

    def __post_init__(self) -> None:
        if self.min_area > self.max_area:
            raise UsageError(f"--min_crop {self.min_area} is above --max_crop {self.max_area}")

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        if images[0, 0].numel() > MAX_BATCHED_PIXELS:
            return self.each(images.unbind(), draws)
        return resampled(images, *self.spans(images.shape[2], images.shape[3], draws), self.size)

    def each(self, images: Sequence[Tensor], draws: Draws) -> Tensor:
        heights, widths = torch.tensor([image.shape[1:] for image in images]).unbind(1)
        if not images[0].is_cpu:
            return resampled_each(images, *self.spans(heights, widths, draws), self.size)
        boxes = torch.stack([*self.boxes(heights, widths, draws), self._mirrored(draws)], dim=1).tolist()
        crops = images[0].new_empty(len(images), len(images[0]), *self.size)
        for crop, image, (top, left, height, width, mirrored) in zip(crops, images, boxes, strict=True):
            box = image[None, :, top : top + height, left : left + width]
            resized = F.interpolate(box, self.size, mode="bicubic", antialias=True)[0]
            crop.copy_(resized.flip(2) if mirrored else resized)
        return crops

    def spans(self, height: int | Tensor, width: int | Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        top, left, tall, wide = self.boxes(height, width, draws)
        return spans(top, tall, self.size[0]), spans(left, wide, self.size[1], mirrored=self._mirrored(draws))

    def boxes(self, height: int | Tensor, width: int | Tensor, draws: Draws) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Top, left, height and width of each sample's crop."""
        height, width = (torch.as_tensor(side, dtype=torch.float64).reshape(-1) for side in (height, width))
        shape = self.size[1] / self.size[0]
        areas = (height * width)[:, None] * self._area_shares(draws)  # [samples, attempts]
        aspects = shape * MAX_ASPECT ** (2 * draws.uniform("aspect", CROP_ATTEMPTS) - 1)
        heights, widths = (areas / aspects).sqrt().round().clamp(min=1), (areas * aspects).sqrt().round().clamp(min=1)
        corner = draws.uniform("corner", 2)
        if self.byol:
            tall, wide = heights[:, 0].minimum(height), widths[:, 0].minimum(width)
        else:
            fits = (heights <= height[:, None]) & (widths <= width[:, None])
            first, found = fits.byte().argmax(dim=1, keepdim=True), fits.any(dim=1)
            # Where no attempt fits: the largest centred box of an allowed shape.
            tall = heights.gather(1, first)[:, 0].where(found, height.minimum((width / shape * MAX_ASPECT).round()))
            wide = widths.gather(1, first)[:, 0].where(found, width.minimum((height * shape * MAX_ASPECT).round()))
            corner = torch.where(found[:, None], corner, 0.5 - 1e-9)
        top, left = corner[:, 0] * (height - tall + 1), corner[:, 1] * (width - wide + 1)
        return top.long(), left.long(), tall.long(), wide.long()

    def source_sizes(self, draws: Draws) -> list[Size]:
        # Enough for the attempt that zooms most, since which one fits depends on the size of the file.
        zooms = (MAX_ASPECT / self._area_shares(draws)[:, : 1 if self.byol else None].amin(dim=1)).sqrt().tolist()
        return [(math.ceil(self.size[0] * zoom), math.ceil(self.size[1] * zoom)) for zoom in zooms]

    def _mirrored(self, draws: Draws) -> Tensor:
        return (draws.uniform("flip")[:, 0] < 0.5) & self.flip

    def _area_shares(self, draws: Draws) -> Tensor:
        return self.min_area + (self.max_area - self.min_area) * draws.uniform("area", CROP_ATTEMPTS)


@dataclass(frozen=True)
class ShiftView(View):
    """CIFAR's augmentation: pad, crop back to size at a random place, and mirror."""

    shift: int = 4
    padding: str = "zeros"  # or "reflect"
    flip: str = "random"  # "alternating" mirrors each image in every second epoch; "none" never does

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        images = CentreView(self.size)(images)
        if self.shift:
            padded = F.pad(images, (self.shift,) * 4, mode="constant" if self.padding == "zeros" else self.padding)
            windows = padded.unfold(2, self.size[0], 1).unfold(3, self.size[1], 1)  # a view of every possible crop
            corners = (draws.uniform("shift", 2) * (2 * self.shift + 1)).long()
            top, left = corners.to(images.device, non_blocking=True).T
            if windows.is_cpu:  # NumPy copies whole rows, where PyTorch's CPU kernel looks up every pixel
                images = torch.from_numpy(windows.numpy()[np.arange(len(images)), :, top.numpy(), left.numpy()])
            else:
                images = windows[torch.arange(len(images), device=images.device), :, top, left]
        if self.flip == "none":
            return images
        if self.flip == "alternating":
            mirrored = (replace(draws, epoch=0).uniform("flip")[:, 0] < 0.5) ^ bool(draws.epoch % 2)
        else:
            mirrored = draws.uniform("flip")[:, 0] < 0.5
        chosen = mirrored.nonzero()[:, 0].to(images.device, non_blocking=True)
        return images.index_copy(0, chosen, images.index_select(0, chosen).flip(3))

    def each(self, images: Sequence[Tensor], draws: Draws) -> Tensor:
        return self(CentreView(self.size).each(images, draws), draws)
