from dataclasses import dataclass
from itertools import chain, count

from torch import Tensor

from data_pipeline.draws import Draws
from models.architectures import AutoencoderConfig
from models.masking import draw_masks


@dataclass(frozen=True)
class WithMasks:
    """Makes a loader yield `(imgs, ids_keep, ids_restore)`. Drawn on the host, masks are the same on any device."""

    config: AutoencoderConfig

    def __call__(self, images: Tensor, labels: Tensor, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
        purposes = chain(["mask"], (f"mask {call}" for call in count(1)))
        return images, *draw_masks(self.config, lambda numbers: draws.uniform(next(purposes), numbers))
