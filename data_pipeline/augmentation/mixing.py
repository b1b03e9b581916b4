"""Erasing, Mixup and CutMix. The loader draws their parameters and the device applies them as masks.

Shapes and control flow never depend on what was drawn, so XLA compiles one graph.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from data_pipeline.draws import Draws
from data_pipeline.views import Size
from util.errors import UsageError
from util.options import option

ERASED_AREA, ERASED_ASPECT = (0.02, 1 / 3), 0.3


@dataclass(frozen=True)
class MixingOptions:
    smoothing: float = option(0.1, "label smoothing", low=0, below=1)
    reprob: float = option(0.25, "the chance that an image gets erased boxes", low=0, high=1)
    remode: Literal["pixel", "rand", "const"] = option("pixel", "fill boxes with noise, one random colour, or the mean")
    recount: int = option(1, "erased boxes in an image", low=1)
    resplit: bool = option(False, "accepted for old command lines: it had no effect without augmentation splits")
    mixup: float = option(0.0, "Mixup's alpha; 0 is off", low=0)
    cutmix: float = option(0.0, "CutMix's alpha; 0 is off", low=0)
    cutmix_minmax: tuple[float, ...] = option((), "CutMix's least and greatest side, in place of alpha", low=0, high=1)
    mixup_prob: float = option(1.0, "the chance of mixing at all", low=0, high=1)
    mixup_switch_prob: float = option(0.5, "the chance of CutMix, where both are on", low=0, high=1)
    mixup_mode: Literal["batch", "pair", "elem"] = option("batch", "draw for each batch, pair or image")


def smoothed_one_hot(labels: Tensor, classes: int, smoothing: float) -> Tensor:
    one_hot = (labels[:, None] == torch.arange(classes, device=labels.device)).float()
    return one_hot * (1 - smoothing) + smoothing / classes


@dataclass(frozen=True)
class Mixer:
    options: MixingOptions
    size: Size

    def __post_init__(self) -> None:
        sides = self.options.cutmix_minmax
        if sides and (len(sides) != 2 or sides[0] > sides[1]):
            raise UsageError("--cutmix_minmax takes two shares, the smaller first, such as 0.2 0.8")

    def __call__(self, images: Tensor, labels: Tensor, draws: Draws) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """As a loader's `collate`."""
        return images, labels, self.draw(draws)

    def draw(self, draws: Draws) -> dict[str, Tensor]:
        """Boxes are (top, bottom, left, right); an empty one does nothing."""
        options, plan = self.options, {}
        if options.reprob:
            plan["erase_boxes"] = self._erase_boxes(draws)
        if options.mixup or options.cutmix or options.cutmix_minmax:
            count, generator = len(draws.indices), draws.generator("mix")
            slots = np.arange(count)
            source = {"batch": slots * 0, "pair": np.minimum(slots, slots[::-1]), "elem": slots}[options.mixup_mode]
            drawn = np.array([self._mix(generator) for _ in range(source.max() + 1)], dtype=np.float32)[source]
            plan["own_share"], plan["cut_boxes"] = torch.tensor(drawn[:, 0]), torch.tensor(drawn[:, None, 1:])
        return plan

    def apply(self, images: Tensor, labels: Tensor, plan: dict[str, Tensor], classes: int) -> tuple[Tensor, Tensor]:
        """Normalised images and their labels, to augmented images and target probabilities."""
        return self.mix(images, smoothed_one_hot(labels, classes, self.options.smoothing), plan)

    def mix(self, images: Tensor, targets: Tensor, plan: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """An image's targets are blended as its pixels are."""
        if "erase_boxes" in plan:
            images = torch.where(self._inside(plan["erase_boxes"]), self._filling(images), images)
        if "own_share" in plan:  # each image is mixed with the one at the other end of the batch
            own = plan["own_share"][:, None, None, None] * ~self._inside(plan["cut_boxes"])
            images = own * images + (1 - own) * images.flip(0)
            share = own.mean(dim=(1, 2, 3)).view(-1, *[1] * (targets.ndim - 1))
            targets = share * targets + (1 - share) * targets.flip(0)
        return images, targets

    def _erase_boxes(self, draws: Draws) -> Tensor:
        count, (height, width) = self.options.recount, self.size
        share, aspect, row, column = draws.uniform("erase", 4 * count).unflatten(1, (4, count)).unbind(1)
        area = (ERASED_AREA[0] + (ERASED_AREA[1] - ERASED_AREA[0]) * share) * height * width / count
        aspect = ERASED_ASPECT ** (2 * aspect - 1)
        tall = (area * aspect).sqrt().round().clamp(max=height - 1)
        wide = (area / aspect).sqrt().round().clamp(max=width - 1)
        top, left = (row * (height - tall + 1)).floor(), (column * (width - wide + 1)).floor()
        chosen = draws.uniform("erase at all")[:, :, None] < self.options.reprob
        return (torch.stack([top, top + tall, left, left + wide], dim=2) * chosen).float()

    def _mix(self, generator: np.random.Generator) -> tuple[Any, ...]:
        """The share of an image that is its own outside the box, and the box."""
        options, (height, width) = self.options, self.size
        if generator.random() >= options.mixup_prob:
            return 1, 0, 0, 0, 0
        cuts = options.cutmix or options.cutmix_minmax
        if options.mixup and not (cuts and generator.random() < options.mixup_switch_prob):
            return generator.beta(options.mixup, options.mixup), 0, 0, 0, 0
        if options.cutmix_minmax:
            least, greatest = options.cutmix_minmax
            tall, wide = (int(side * generator.uniform(least, greatest)) for side in self.size)
            top, left = generator.integers(height - tall + 1), generator.integers(width - wide + 1)
            return 1, top, top + tall, left, left + wide
        side = math.sqrt(1 - generator.beta(options.cutmix, options.cutmix))
        row, column = generator.integers(height), generator.integers(width)
        up, across = int(height * side) // 2, int(width * side) // 2
        return 1, row - up, row + up, column - across, column + across

    def _inside(self, boxes: Tensor) -> Tensor:
        """[batch, boxes, 4] to a mask [batch, 1, height, width]."""
        top, bottom, left, right = boxes[..., None, None].unbind(2)
        rows, columns = (torch.arange(side, device=boxes.device) for side in self.size)
        inside = ((rows[:, None] >= top) & (rows[:, None] < bottom)) & ((columns >= left) & (columns < right))
        return inside.any(dim=1, keepdim=True)

    def _filling(self, images: Tensor) -> Tensor:
        if self.options.remode == "const":
            return torch.zeros_like(images)
        shape = images.shape if self.options.remode == "pixel" else (*images.shape[:2], 1, 1)
        return torch.randn(shape, device=images.device)
