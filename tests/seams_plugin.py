"""A user's plugin: one of each thing that `models` registers."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from vision_recipes.models import (
    Backbone,
    EncoderConfig,
    HeadConfig,
    MAEConfig,
    MaskedAutoencoder,
    VisionTransformer,
    register_masking,
    register_model,
    register_target,
)


@register_masking("rows")
def rows(draw, grid, count):
    return draw(grid[0])[:, :, None].expand(-1, *grid)


def as_colours(values, size, image_size):
    grid = values.transpose(1, 2).unflatten(2, (image_size[0] // size, -1))
    return F.interpolate(grid, image_size)


@register_target("colour", draw=as_colours)
def mean_colour(imgs, size):
    return F.avg_pool2d(imgs, size).flatten(2).transpose(1, 2)


@dataclass(frozen=True, kw_only=True)
class StemConfig(HeadConfig):
    sizes: tuple[int, ...] = (8, 3)
    momentum: float = 0.25  # the CIFAR recipe has an option of this name


@register_model("stem")
class Stem(Backbone):
    def __init__(self, config: StemConfig):
        width, kernel = config.sizes
        super().__init__(config, width)
        self.stem = nn.Conv2d(config.in_chans, width, kernel)
        self.norm = nn.BatchNorm2d(width, momentum=torch.tensor(config.momentum).item())  # not on the meta device

    def features(self, imgs):
        return self.norm(self.stem(imgs)).relu().mean(dim=(2, 3))


@dataclass(frozen=True, kw_only=True)
class PowerConfig(MAEConfig):
    power: float = 1.0


@register_model("power_mae", patch_size=4, decoder_depth=1)
class PowerMAE(MaskedAutoencoder):
    def __init__(self, config: PowerConfig):
        super().__init__(config)

    def errors(self, pred, targets):
        return (pred.float() - targets).abs() ** self.config.power


@register_model("doubled_mae", patch_size=4, decoder_depth=1)
class DoubledMAE(MaskedAutoencoder):
    def forward(self, imgs, ids_keep, ids_restore):
        loss, pred, mask = super().forward(imgs, ids_keep, ids_restore)
        return {"loss": 2 * loss, "plain": loss}, pred, mask


@dataclass(frozen=True, kw_only=True)
class PairConfig(EncoderConfig):
    decay: float = 0.9


@register_model("pair", encoder="teacher")
class Pair(nn.Module):
    def __init__(self, config: PairConfig):
        super().__init__()
        self.student = VisionTransformer(config.as_classifier())
        self.teacher = copy.deepcopy(self.student)
