"""Weights that were made for one number of bands, on images that have another."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .card import ModelCard
from .protocols import features

OTHER_BANDS = "{} is for {} bands, and the images have {}: its first layer is made to fit. Or choose with --bands"


def band_mixing(old: ModelCard, new: ModelCard) -> Tensor:
    """[old bands, new bands], scaled to keep the size of their sum.

    Bands that were chosen among those that the weights know keep their filters. Others take them in turn, as in timm.
    """
    count, wanted = len(old.mean), len(new.mean)
    known = old.bands or range(count)
    if new.stored_bands == (old.stored_bands or count) and set(new.bands) <= set(known):
        return torch.eye(count)[:, list(map(known.index, new.bands))] * (count / wanted)
    return torch.ones(count, 1) if wanted == 1 else torch.eye(count)[:, torch.arange(wanted) % count] * (count / wanted)


def first_layer_for(filters: Tensor, mixing: Tensor) -> Tensor:
    return torch.einsum("ochw,cb->obhw", filters.float(), mixing)


class ForOtherBands(nn.Module):
    """A frozen network's features. Mixing the images' bands is the same as mixing its first layer's filters."""

    def __init__(self, network: Any, card: ModelCard) -> None:
        super().__init__()
        self.network, self.config, self.card = network, replace(network.config, in_chans=len(card.mean)), card
        self.mixing = nn.Buffer(band_mixing(network.card, card))

    def forward(self, imgs: Tensor, output: str = "features") -> Tensor:
        return features(self.network, (imgs[:, None] * self.mixing[:, :, None, None]).sum(dim=2))
