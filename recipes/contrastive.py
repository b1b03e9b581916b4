"""Contrastive learning (Chen et al. 2020): two views of an image must agree with each other, and with no other's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data_pipeline.draws import Draws
from data_pipeline.normalisation import normalise
from data_pipeline.views import Size, View
from models import ModelCard
from models.protocols import feature_width, features
from training.placement import seeded

TEMPERATURE, JITTER = 0.2, 0.15


def contrastive_head(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 64))


def contrastive_loss(outputs: Tensor, temperature: float = TEMPERATURE) -> Tensor:
    """InfoNCE: each view must pick out its image's other one, which is half a batch away."""
    directions, itself = F.normalize(outputs, dim=1), torch.eye(len(outputs), device=outputs.device)
    logits = directions @ directions.T / temperature
    partners = (directions * directions.roll(len(outputs) // 2, 0)).sum(dim=1) / temperature
    return (logits.masked_fill(itself > 0, -torch.inf).logsumexp(dim=1) - partners).mean()


class Contrastive(nn.Module):
    """A backbone under the projector that only training uses. A checkpoint keeps the two apart."""

    def __init__(self, backbone: Any, seed: int) -> None:
        super().__init__()
        self.backbone, self.config, self.card = backbone, backbone.config, backbone.card
        with seeded(seed):
            self.projector = contrastive_head(feature_width(backbone))

    def forward(self, imgs: Tensor, output: Literal["projections", "features"] = "projections") -> Tensor:
        own = features(self.backbone, imgs)
        return own if output == "features" else self.projector(own)


@dataclass(frozen=True)
class TwoViews(View):
    """Two draws of a view, as one image with twice the channels."""

    view: View

    @classmethod
    def of(cls, view: View) -> "TwoViews":
        return cls(view.size, view)

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        return torch.cat([self.view(images, own) for own in _two(draws)], dim=1)

    def each(self, images: Sequence[Tensor], draws: Draws) -> Tensor:
        return torch.cat([self.view.each(images, own) for own in _two(draws)], dim=1)

    def source_sizes(self, draws: Draws) -> list[Size | None]:
        pairs = zip(*map(self.view.source_sizes, _two(draws)), strict=True)
        return [max(first, second) if first and second else None for first, second in pairs]


@dataclass(frozen=True)
class WithJitter:
    """Collates both views with changes of their brightness and bands. Those are small: colour may be the label."""

    strength: float = JITTER

    def __call__(self, views: Tensor, labels: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        shares = torch.stack([own.uniform("jitter", 1 + views.shape[1] // 2) for own in _two(draws)], dim=1)
        return views, self.strength * (2 * shares.float() - 1)  # [batch, 2, 1 + bands]


def jittered_views(batch: tuple[Tensor, Tensor], card: ModelCard) -> Tensor:
    """Normalised, [2 × batch, bands, height, width]: all first views, and then all second ones."""
    views = normalise(torch.cat(batch[0].chunk(2, dim=1)), card.mean, card.std)
    changes = torch.cat(batch[1].unbind(1)).to(views.device)[..., None, None]
    return (
        (views + 2) * (1 + changes[:, :1]) - 2 + 0.7 * changes[:, 1:]
    )  # black lies about two deviations below the mean


def _two(draws: Draws) -> list[Draws]:
    return [replace(draws, seed=2 * draws.seed + number) for number in range(2)]
