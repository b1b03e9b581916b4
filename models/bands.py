"""Weights that were made for one number of bands, on images that have another."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .protocols import features

OTHER_BANDS = "{} is for {} bands, and the images have {}: its first layer is made to fit. Or choose with --bands"


def band_mixing(old: int, new: int) -> Tensor:
    """[old, new], as in timm: a first layer's filters take the new bands in turn, and keep the size of their sum."""
    if new == 1:
        return torch.ones(old, 1)
    return torch.eye(old)[:, torch.arange(new) % old] * (old / new)


def first_layer_for(filters: Tensor, bands: int) -> Tensor:
    return torch.einsum("ochw,cb->obhw", filters.float(), band_mixing(filters.shape[1], bands))


class ForOtherBands(nn.Module):
    """A frozen network's features. Mixing the images' bands is the same as mixing its first layer's filters."""

    def __init__(self, network: Any, bands: int) -> None:
        super().__init__()
        self.network, self.config, self.card = network, replace(network.config, in_chans=bands), network.card
        self.mixing = nn.Buffer(band_mixing(network.config.in_chans, bands))

    def forward(self, imgs: Tensor, output: str = "features") -> Tensor:
        return features(self.network, (imgs[:, None] * self.mixing[:, :, None, None]).sum(dim=2))
