"""The model that `fit` makes: several frozen networks, their whitened features side by side, and a kernel head.

images ─▶ each member's layers ─▶ each view's whitening ─▶ joint features ─▶ head
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architectures import HeadConfig, Size
from .backbone import Backbone
from .errors import ModelError
from .layers import layer_features
from .patches import resizing_matrix

SHARPNESS = 4.0  # of the kernel exp(SHARPNESS × (cosine - 1)). Stored heads depend on it


@dataclass(frozen=True, kw_only=True)
class EnsembleConfig(HeadConfig):
    members: tuple[dict[str, Any], ...] = field(hash=False)  # each one's kind, and the fields of its config
    views: tuple[tuple[int, int, int], ...]  # a member's number, how many of its last features, and their components
    anchors: int


class Member(nn.Module):
    """Shows a network images that were prepared for the ensemble: at its own size, channels and normalisation."""

    def __init__(self, network: Any, size: Size, channels: int) -> None:
        super().__init__()
        self.network, own = network, network.config
        self.scale = nn.Buffer(torch.eye(own.in_chans, channels))
        self.shift = nn.Buffer(torch.zeros(own.in_chans))
        self._resizes = own.input_size != size
        self.to_rows, self.to_columns = (
            nn.Buffer(resizing_matrix(old, new, antialias=True), persistent=False)
            for old, new in zip(size, own.input_size, strict=True)
        )

    def forward(self, imgs: Tensor) -> Tensor:
        return layer_features(self.network, self.prepared(imgs)).float()

    def prepared(self, imgs: Tensor) -> Tensor:
        with torch.autocast(imgs.device.type, enabled=False):
            imgs = self.to_rows @ imgs @ self.to_columns.T if self._resizes else imgs
            return (imgs.permute(0, 2, 3, 1) @ self.scale.T + self.shift).permute(0, 3, 1, 2)


class Whitening(nn.Module):
    """Projects a member's last `width` features, and gives each row the length `weight`."""

    def __init__(self, width: int, components: int) -> None:
        super().__init__()
        self.mean, self.matrix = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.zeros(width, components))
        self.weight = nn.Buffer(torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        return self.weight * F.normalize((features[:, -len(self.mean) :] - self.mean) @ self.matrix, dim=1)


def kernel_basis(features: Tensor, anchors: Tensor) -> Tensor:
    """[batch, width + anchors]: rows of length 1, and their likeness to each anchor."""
    return torch.cat([features, (SHARPNESS * (features @ anchors.T - 1)).exp()], dim=1)


class KernelHead(nn.Module):
    def __init__(self, width: int, anchors: int, outputs: int) -> None:
        super().__init__()
        self.anchors = nn.Buffer(torch.zeros(anchors, width))
        self.linear = nn.Linear(width + anchors, outputs)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):  # large weights of both signs cancel
            return self.linear(kernel_basis(features.float(), self.anchors))


class Ensemble(Backbone):
    config: EnsembleConfig

    def __init__(self, config: EnsembleConfig, networks: Sequence[nn.Module]) -> None:
        width = sum(components for _, _, components in config.views)
        super().__init__(config, width)
        if {member for member, _, _ in config.views} != set(range(len(networks))):
            raise ModelError("the views of this ensemble do not match its members")
        self.members = nn.ModuleList(Member(network, config.input_size, config.in_chans) for network in networks)
        self.views = nn.ModuleList(Whitening(*sizes) for _, *sizes in config.views)
        head = self._modules.pop("head")  # last, as Muon and layer decay expect
        is_plain = config.probe_head or not config.nb_classes
        self.add_module("head", head if is_plain else KernelHead(width, config.anchors, config.nb_classes))

    def features(self, imgs: Tensor) -> Tensor:
        found = [member(imgs) for member in self.members]
        with torch.autocast(imgs.device.type, enabled=False):
            views = zip(self.views, self.config.views, strict=True)
            return torch.cat([view(found[member]) for view, (member, _, _) in views], dim=1)
