from dataclasses import dataclass

from torch import Tensor

from data_pipeline.draws import Draws
from models import MAEConfig
from models.patches import count_groups, masks_from_noise


@dataclass(frozen=True)
class WithMasks:
    """Makes a loader yield `(imgs, ids_keep, ids_restore)`. Drawn on the host, masks are the same on any device."""

    config: MAEConfig

    def __call__(self, images: Tensor, labels: Tensor, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
        layout = self.config.grid, self.config.mask_ratio, self.config.mask_downsampling
        return images, *masks_from_noise(draws.uniform("mask", count_groups(*layout)[0]), *layout)
