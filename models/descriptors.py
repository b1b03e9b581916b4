"""Features that need no weights. They see what pretrained networks were taught to ignore, such as left and right."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architectures import ImageConfig
from .card import ModelCard
from .errors import ModelError
from .texture import averaged, texture

_THUMBNAIL, _CELLS, _DIRECTIONS = 8, 6, 8  # the first two are along each side


@dataclass(frozen=True, kw_only=True)
class DescriptorsConfig(ImageConfig):
    describes: str  # "layout" or "texture"


class Descriptors(nn.Module):
    def __init__(self, config: DescriptorsConfig) -> None:
        super().__init__()
        if config.describes not in _DESCRIPTORS:
            raise ModelError(f'there are no descriptors of "{config.describes}": upgrade vision-recipes')
        self.config, self.card = config, ModelCard()

    def features(self, imgs: Tensor) -> Tensor:
        return _DESCRIPTORS[self.config.describes](imgs)


def layout(imgs: Tensor) -> Tensor:
    """A thumbnail, and the strength of the gradients in each direction, cell by cell."""
    grey = imgs.mean(dim=1, keepdim=True)
    down = F.pad(grey[:, :, 2:] - grey[:, :, :-2], (0, 0, 1, 1))
    right = F.pad(grey[..., 2:] - grey[..., :-2], (1, 1))
    angles = [2 * math.pi * turn / _DIRECTIONS for turn in range(_DIRECTIONS)]
    along = torch.cat([math.sin(angle) * down + math.cos(angle) * right for angle in angles], dim=1)
    edges = (averaged(along.relu().square(), (_CELLS, _CELLS)) + 1e-3) ** 0.25
    return torch.cat([averaged(imgs, (_THUMBNAIL, _THUMBNAIL)).flatten(1), edges.flatten(1)], dim=1)


def texture_statistics(imgs: Tensor) -> Tensor:
    """The mean and deviation, over 4×4 places, of colour, roughness and streakiness."""
    values = texture(imgs, max(1, min(imgs.shape[2:]) // 4))  # [batch, places, values]
    return torch.cat([values.mean(dim=1), (values.var(dim=1, correction=0) + 1e-4).sqrt()], dim=1)


_DESCRIPTORS = {"layout": layout, "texture": texture_statistics}
