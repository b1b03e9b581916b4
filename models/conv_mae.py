"""Masked pretraining of a convolutional network. Hidden pixels are erased before its first layer, as in SimMIM."""

import math
from dataclasses import replace
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from .architectures import ConvMAEConfig, Size
from .card import ModelCard
from .errors import ModelError
from .masking import given_or_random_masks
from .named_nets import build_named_net
from .patches import count_groups
from .protocols import Losses, batch_means
from .smallnet import convolution
from .targets import measured_width, standardised, target_values

OWN_ENCODERS, TIMM_FAMILIES = ("smallnet", "resnet18_cifar"), ("resnet", "convnext")
LEAST_GRID, MOST_PATCH = 7, 32  # of a default patch: ConvNeXt V2's, at 224 pixels
TIMM_STRIDE = 32


def is_convolutional(name: str) -> bool:
    """Whether `ConvAutoencoder` takes the network of this name."""
    if name in OWN_ENCODERS:
        return True
    import timm

    return timm.models.is_model_in_modules(name, TIMM_FAMILIES)


def default_patch(size: Size) -> int:
    """The largest power of two, up to MOST_PATCH, that leaves LEAST_GRID patches along the shorter side."""
    return min(MOST_PATCH, 2 ** int(math.log2(max(1, min(size) // LEAST_GRID))))


class ConvAutoencoder(nn.Module):
    """Its checkpoint stands for `encoder`, and with `#model` after its name for the whole."""

    def __init__(self, config: ConvMAEConfig) -> None:
        super().__init__()
        values = config.target_width or measured_width(config)
        self.config, self.card = replace(config, target_width=values), ModelCard()
        encoder: Any = build_named_net(config.as_classifier())
        self.encoder = encoder
        self.accept_size(config.input_size)
        features, width = encoder.num_features, config.decoder_embed_dim
        # Each place of the last map becomes as many patches as it covers.
        spread = math.ceil(encoder.feature_info[-1]["reduction"] / config.patch_size)
        self.decoder_embed = nn.Sequential(nn.Conv2d(features, width * spread**2, 1), nn.PixelShuffle(spread))
        self.decoder_context = nn.Linear(features, width)
        blocks = (convolution(width, width) for _ in range(config.decoder_depth))
        self.decoder_blocks = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), *blocks)
        self.decoder_pred = nn.Linear(width, values)

    def forward(
        self,
        imgs: Tensor,
        ids_keep: Tensor | None = None,
        ids_restore: Tensor | None = None,
        mask_ratio: float | None = None,
        output: Literal["all", "losses", "features"] = "all",
    ) -> Any:
        """As `MaskedAutoencoder`'s."""
        if output == "features":
            return self.encoder(imgs, output="features")
        config = replace(self.config, input_size=(imgs.shape[2], imgs.shape[3]))
        (rows, columns), side = config.grid, config.patch_size
        ids_keep, ids_restore = given_or_random_masks(config, imgs, ids_keep, ids_restore, mask_ratio)
        hidden = ids_restore >= ids_keep.shape[1]
        hidden_pixels = hidden.view(-1, 1, rows, 1, columns, 1).expand(-1, 1, rows, side, columns, side)

        maps = self.encoder.forward_features(imgs.masked_fill(hidden_pixels.reshape(-1, 1, *config.input_size), 0))
        places = self.decoder_embed(maps)
        if places.shape[2:] != config.grid:
            places = F.interpolate(places, config.grid)
        # The mean of the map is what a classifier will read, so every prediction draws on it too.
        places = places + self.decoder_context(maps.mean(dim=(2, 3)))[:, :, None, None]
        pred = self.decoder_pred(self.decoder_blocks(places).flatten(2).transpose(1, 2))

        losses = self.losses(imgs, pred, hidden.float())
        return losses if output == "losses" else (batch_means(losses), pred, hidden.float())

    def losses(self, imgs: Tensor, pred: Tensor, mask: Tensor) -> Losses:
        """Each image's mean squared error on its hidden patches and, by `visible_weight`, on the others."""
        errors = (pred.float() - self.targets(target_values(self.config, imgs))).square().mean(dim=-1)
        weights = mask + self.config.visible_weight * (1 - mask)
        return (errors * weights).sum(dim=1) / weights.sum(dim=1)

    def targets(self, patches: Tensor) -> Tensor:
        return standardised(patches) if self.config.norm_pix_loss else patches

    def accept_size(self, size: Size) -> ConvMAEConfig:
        """The architecture at this size, if it can mask and reconstruct such images."""
        config = replace(self.config, input_size=size)
        count_groups(config.grid, config.mask_ratio, config.mask_downsampling)
        if "convnext" in config.model and min(size) < TIMM_STRIDE:
            raise ModelError(f"{config.model} needs images of {TIMM_STRIDE} pixels or more, not {size[0]}×{size[1]}")
        return config
