"""Which ways of mirroring an image keep its label. That is tested, since left and right may be the very classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data_pipeline.draws import Draws
from data_pipeline.views import ResizedCropView
from recipes.few_labels.validation import Validation, change_in_loss

MIRRORS = ("left to right", "top to bottom", "along the diagonal")  # together, they also make every quarter turn


def mirrored(images: Tensor, mirror: str) -> Tensor:
    return images.transpose(-1, -2) if mirror == MIRRORS[2] else images.flip(-1 if mirror == MIRRORS[0] else -2)


def keeps_labels(of_mirrored: Validation, of_originals: Validation) -> bool:
    """Both are of heads that learnt from the originals. A mirror must show no harm, and rule out much."""
    change, error = change_in_loss(of_mirrored, of_originals)
    if not np.isfinite(error):
        return False
    targets = of_originals.labels.targets[of_originals.is_scored]
    skill = np.square(targets - targets.mean(axis=0)).sum(axis=1).mean() - np.nanmean(of_originals.losses())
    return bool(change <= max(2.5 * error, 0.02 * skill) and change + error < 0.25 * skill)


@dataclass(frozen=True)
class MirroredCropView(ResizedCropView):
    flip: bool = False
    mirrors: Sequence[str] = ()

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        return self._mirrored_at_random(ResizedCropView(self.size, self.min_area, flip=False)(images, draws), draws)

    def each(self, images: Sequence[Tensor], draws: Draws) -> Tensor:
        return self._mirrored_at_random(
            ResizedCropView(self.size, self.min_area, flip=False).each(images, draws), draws
        )

    def _mirrored_at_random(self, crops: Tensor, draws: Draws) -> Tensor:
        for mirror in self.mirrors:
            chosen = torch.from_numpy(np.flatnonzero(draws.uniform(mirror)[:, 0] < 0.5))
            crops = crops.index_copy(0, chosen, mirrored(crops[chosen], mirror))
        return crops
