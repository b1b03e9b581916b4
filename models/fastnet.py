"""A small network that learns CIFAR in a few epochs, after the ideas of cifar10-airbench (Jordan 2024)."""

from itertools import accumulate, pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architectures import NamedNetConfig
from .card import ModelCard
from .errors import ModelError
from .vit import classifier_head

DEFAULT_WIDTHS = (64, 256, 256)


class FastNet(nn.Module):
    def __init__(self, config: NamedNetConfig) -> None:
        super().__init__()
        self.config, self.card = config, ModelCard()
        widths = (8 * config.in_chans, *(config.widths or DEFAULT_WIDTHS))
        if min(config.input_size) <= 2 ** (len(widths) - 1):
            raise ModelError(f"fastnet halves the image {len(widths) - 1} times: {config.input_size} is too small")
        self.whiten = nn.Conv2d(config.in_chans, widths[0], kernel_size=2)
        self.whiten.weight.requires_grad_(False)
        self.stages = nn.Sequential(*(_stage(*pair) for pair in pairwise(widths)))
        if config.probe_head or not config.nb_classes:
            self.head = classifier_head(widths[-1], config.nb_classes, probe=True, deviation=0.01)
        else:
            self.head = nn.Linear(widths[-1], config.nb_classes, bias=False)
            nn.init.uniform_(self.head.weight, -(3**0.5), 3**0.5)  # unit variance: `forward` divides by the width

    @torch.no_grad()
    def fit_whitening(self, images: Tensor) -> None:
        """Makes the first layer decorrelate the 2×2 patches of these normalised images, with both signs."""
        patches = F.unfold(images, kernel_size=2).transpose(1, 2).flatten(0, 1)
        variances, directions = torch.linalg.eigh((patches.T @ patches).double() / len(patches))
        filters = (directions / (variances + 5e-4).sqrt()).T.float()
        self.whiten.weight.copy_(torch.cat([filters, -filters]).view_as(self.whiten.weight))

    def forward(self, imgs: Tensor, output: Literal["logits", "features", "tokens"] = "logits") -> Tensor:
        x = self.stages(F.gelu(self.whiten(imgs)))
        if output == "tokens":
            return x.flatten(2).transpose(1, 2)
        features = F.max_pool2d(x, x.shape[2:]).flatten(1)
        if output == "features" or not self.config.nb_classes:
            return features
        return self.head(features) if self.config.probe_head else self.head(features) / features.shape[1]

    def forward_intermediates(self, imgs: Tensor, intermediates_only: Literal[True]) -> list[Tensor]:
        """Each stage's map, as timm's networks give them."""
        return list(accumulate(self.stages, lambda maps, stage: stage(maps), initial=F.gelu(self.whiten(imgs))))[1:]

    def get_classifier(self) -> nn.Module:
        return self.head


def _stage(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        _identity_convolution(inputs, width),
        nn.MaxPool2d(2),
        _norm(width),
        nn.GELU(),
        _identity_convolution(width, width),
        _norm(width),
        nn.GELU(),
    )


def _identity_convolution(inputs: int, width: int) -> nn.Conv2d:
    """Starts by passing its input through, on as many channels as it can."""
    convolution = nn.Conv2d(inputs, width, kernel_size=3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight.detach()[:inputs])
    return convolution


def _norm(width: int) -> nn.BatchNorm2d:
    norm = nn.BatchNorm2d(width, eps=1e-12, momentum=0.4)
    norm.weight.requires_grad_(False)
    return norm
