"""An image and its mask travel as one tensor, so that nothing can crop or turn one without the other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from data_pipeline.decoding.scenes import Window
from data_pipeline.draws import Draws
from data_pipeline.image_set import ImageSet
from data_pipeline.segmentation.coding import UNLABELLED
from data_pipeline.segmentation.masks import Masks
from data_pipeline.stores.store import Store
from data_pipeline.stores.windowed import Image
from data_pipeline.views import View
from util.errors import UsageError

_MASK_PLANES = 2  # the bytes of an int16, so that an image of bytes need not be widened


class _WithMaskPlane(Store):
    def __init__(self, images: ImageSet, masks: Masks) -> None:
        self._images, self._masks = images, masks
        self.is_high_bit_depth, self.is_random = images.is_high_bit_depth, images.store.is_random
        self.channels = images.channels + _MASK_PLANES

    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        return self._joined(row, self._images.read(row), self._masks.read(int(self._images.entries[row])))

    def scene_size(self, row: int) -> tuple[int, int] | None:
        """Where the mask can be read by windows too."""
        size = self._images.scene_size(row)
        return size if size and self._masks.reader.scene(int(self._images.entries[row])) else None

    def window(self, row: int, window: Window) -> Tensor:
        image = self._images.windowed(row)[:, *window]
        return self._joined(row, image, self._masks.read(int(self._images.entries[row]), window))

    def _joined(self, row: int, image: Tensor, mask: Tensor) -> Tensor:
        if image.shape[1:] != mask.shape:
            raise UsageError(f"{self._images.name(row)} and its mask no longer have one size")
        planes = image.new_empty(self.channels, *mask.shape)
        planes[:-_MASK_PLANES] = image
        planes[-_MASK_PLANES:] = (mask - UNLABELLED)[..., None].view(torch.uint8).permute(2, 0, 1)
        return planes

    def drawn(self, seed: int) -> "_WithMaskPlane":
        return _WithMaskPlane(self._images.drawn(seed), self._masks.drawn(seed))


def with_mask_plane(images: ImageSet, masks: Masks) -> ImageSet:
    """Each image with its mask as its last planes, in which 0 is unlabelled, as padding is."""
    return images.read_from(_WithMaskPlane(images, masks))


def image_and_mask(planes: Tensor) -> tuple[Tensor, Tensor]:
    """Of one image or of a batch. The mask is int16."""
    image, mask = planes.split([planes.shape[-3] - _MASK_PLANES, _MASK_PLANES], dim=-3)
    mask = mask.movedim(-3, -1).to(torch.uint8, copy=True, memory_format=torch.contiguous_format)
    return image, mask.view(torch.int16)[..., 0].add_(UNLABELLED)


def images_and_masks(planes: Tensor, labels: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    images, masks = image_and_mask(planes)
    return images.contiguous(), masks.long()


@dataclass(frozen=True)
class WholeView(View):
    """For batches of one image."""

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        return images

    def each(self, images: Sequence[Tensor], draws: Draws) -> Tensor:
        [image] = images
        return image[None]


@dataclass(frozen=True)
class ScaledCropView(View):
    """A window at a random scale and place, mirrored half of the time. Each pixel of the mask is the nearest one's."""

    slices_scenes = True
    min_scale: float = 0.5
    max_scale: float = 2.0
    flip: bool = True
    jitter: float = 0.0  # of contrast, as a share, and of brightness, in deviations

    def __post_init__(self) -> None:
        if self.min_scale > self.max_scale:
            raise UsageError(f"--min_scale {self.min_scale} is above --max_scale {self.max_scale}")

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        return self.each(images.unbind(), draws)

    def each(self, images: Sequence[Image], draws: Draws) -> Tensor:
        device = images[0].device if isinstance(images[0], Tensor) else None
        windows = torch.zeros(len(images), images[0].shape[0], *self.size, dtype=images[0].dtype, device=device)
        for planes, window, drawn in zip(images, windows, draws.uniform("window", 6).tolist(), strict=True):
            zoom, down, across, mirror, contrast, brightness = drawn
            scale = self.min_scale * (self.max_scale / self.min_scale) ** zoom
            rows, to_rows = _stretch(planes.shape[1], self.size[0], scale, down)
            columns, to_columns = _stretch(planes.shape[2], self.size[1], scale, across)
            crop, target = planes[:, rows, columns][None].float(), window[:, to_rows, to_columns]
            image = F.interpolate(crop[:, :-_MASK_PLANES], target.shape[1:], mode="bilinear", antialias=True)
            if self.jitter:
                shift = self.jitter * (2 * brightness - 1) * image.std(correction=0)
                image = image + shift + self.jitter * (2 * contrast - 1) * (image - image.mean())
            image = image if planes.dtype.is_floating_point else image.round_().clamp_(0, 255)
            mask = F.interpolate(crop[:, -_MASK_PLANES:], target.shape[1:], mode="nearest-exact")
            both = torch.cat([image, mask], dim=1)[0]
            target.copy_(both.flip(2) if self.flip and mirror < 0.5 else both)
        return windows


def _stretch(source: int, window: int, scale: float, place: float) -> tuple[slice, slice]:
    """Along one side: which of the image's pixels fill which of the window's."""
    taken = min(source, math.ceil(window / scale))
    filled = max(1, min(window, round(taken * scale)))
    start, offset = int(place * (source - taken + 1)), int(place * (window - filled + 1))
    return slice(start, start + taken), slice(offset, offset + filled)
