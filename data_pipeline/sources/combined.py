"""Sets made from other sets."""

import numpy as np
import torch
from torch import Tensor

from data_pipeline.image_set import Converted, ImageSet, TensorImages
from data_pipeline.rasters import LUMA
from util.errors import UsageError


class Chained(ImageSet):
    """Several sets end to end, without labels."""

    def __init__(self, sets: list[ImageSet]) -> None:
        self.sets, self.channels, self.labels = sets, sets[0].channels, None
        self.starts = np.cumsum([0, *map(len, sets)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def name(self, index: int) -> str:
        images, index = self._locate(index)
        return images.name(index)

    def read(self, index: int, at_least: tuple[int, int] | None = None) -> Tensor:
        images, index = self._locate(index)
        return images.read(index, at_least)

    def stamp(self, index: int) -> bytes:
        images, index = self._locate(index)
        return images.stamp(index)

    def _locate(self, index: int) -> tuple[ImageSet, int]:
        index = range(len(self))[index]
        which = int(np.searchsorted(self.starts, index, side="right")) - 1
        return self.sets[which], index - int(self.starts[which])


class Recoloured(Converted):
    """Grey images as colour, or colour as grey."""

    def __init__(self, images: ImageSet, channels: int) -> None:
        super().__init__(images, _recolour, channels)
        self.images = images


def with_channels(images: ImageSet, channels: int | None, where: object) -> ImageSet:
    if channels is None or channels == images.channels:
        return images
    if {channels, images.channels} != {1, 3}:
        raise UsageError(
            f"{where} has {images.channels} channel(s), but {channels} are needed (by --in_chans or the checkpoint)."
            " Only 1 and 3 channels convert into each other."
        )
    if isinstance(images, TensorImages):
        pixels = torch.cat([_recolour(chunk) for chunk in images.pixels.split(1024)])
        return TensorImages(pixels, images.labels, images.names, images.keys)
    return Recoloured(images, channels)


def _recolour(pixels: Tensor) -> Tensor:
    """[..., 1, height, width] to [..., 3, height, width], or back."""
    if pixels.shape[-3] == 1:
        return torch.cat([pixels] * 3, dim=-3)
    if pixels.is_floating_point():
        return (pixels * torch.from_numpy(LUMA)[:, None, None]).sum(dim=-3, keepdim=True)
    red, green, blue = pixels.int().split(1, dim=-3)
    # Pillow's own integer arithmetic, so that an array and its image files give the same grey.
    return ((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16).to(torch.uint8)
