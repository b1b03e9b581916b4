"""The networks that `fit` trains: a student of the propagated labels, a fine-tuned one, and one without labels."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import models
from data_pipeline.normalisation import normalise
from data_pipeline.views import Size
from models import ModelCard, NamedNetConfig
from models.ensemble import Member
from models.layers import each_layers_features
from training.placement import seeded

MAX_SIDE = 64


def new_student(size: Size, channels: int, seed: int) -> Any:
    """A `smallnet` of about 0.3 M parameters."""
    scale = min(1, MAX_SIDE / max(size))
    height, width = (max(1, round(side * scale)) for side in size)
    widths = (16, 32, 64, 128) if max(height, width) > 32 else (32, 64, 128)
    with seeded(seed):
        return models.build(
            NamedNetConfig(model="smallnet", widths=widths, in_chans=channels, input_size=(height, width))
        )


class Trainee(nn.Module):
    """A member's network under a head that is used only in training. It takes images of the network's own size."""

    def __init__(self, member: Member, card: ModelCard, head: nn.Module) -> None:
        super().__init__()
        self.member = Member(member.network, member.network.config.input_size, member.scale.shape[1])
        self.member.scale.copy_(member.scale), self.member.shift.copy_(member.shift)
        self.head, self._statistics = head, (card.mean, card.std)

    def forward(self, images: Tensor) -> Tensor:
        imgs = self.member.prepared(normalise(images, *self._statistics))
        return self.head(each_layers_features(self.member.network, imgs)[-1]).float()


def label_loss(outputs: Tensor, targets: Tensor, kind: str) -> Tensor:
    """The targets may be probabilities."""
    if kind == "classes":
        return F.cross_entropy(outputs, targets)
    return (F.binary_cross_entropy_with_logits if kind == "sets" else F.mse_loss)(outputs, targets)


def student_loss(outputs: Tensor, targets: Tensor, kind: str, count: int) -> Tensor:
    """After the `count` outputs for the labels come the teachers' joint features, whose rows have length 1.

    Those keep the student from merely repeating the mistakes in its labels.
    """
    predicted, features = outputs[:, count:], targets[:, count:]
    unexplained = (predicted / features.shape[1] ** 0.5 - features).square().sum(dim=1).mean()
    return label_loss(outputs[:, :count], targets[:, :count], kind) + unexplained
