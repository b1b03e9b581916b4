"""The ViT classifier that an autoencoder's weights are fine-tuned or probed in."""

from typing import Literal

from torch import Tensor, nn

from .architectures import ViTConfig
from .card import ModelCard
from .transformer import Encoder, LayerNorm


class VisionTransformer(Encoder):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__(config, learn_positions=True, drop_path=config.drop_path)
        self.config, self.card = config, ModelCard()
        norm = LayerNorm(config.embed_dim, eps=config.norm_eps)
        self.add_module("fc_norm" if config.global_pool else "norm", norm)
        self.initialise()
        self.head = classifier_head(config.embed_dim, config.nb_classes, config.probe_head, deviation=2e-5)

    def forward(
        self, imgs: Tensor, output: Literal["logits", "features", "tokens"] = "logits", ids_keep: Tensor | None = None
    ) -> Tensor:
        """`"tokens"` are the normed patches, [batch, patches, width]. With `ids_keep`, only those patches are seen."""
        patches, norm = self.patchify(imgs), self.get_submodule("fc_norm" if self.config.global_pool else "norm")
        if output == "tokens":
            return norm(self.encode(patches, ids_keep)[:, 1:])
        if self.config.global_pool:
            features = norm(self.encode(patches, ids_keep)[:, 1:].mean(dim=1))
        else:
            features = norm(self.encode(patches, ids_keep, wanted=slice(0, 1))[:, 0])
        return features if output == "features" else self.head(features)

    def get_classifier(self) -> nn.Module:
        return self.head


def classifier_head(width: int, classes: int, probe: bool, deviation: float) -> nn.Module:
    if not classes:
        return nn.Identity()
    linear = nn.Linear(width, classes)
    nn.init.trunc_normal_(linear.weight, std=0.01 if probe else deviation)
    nn.init.zeros_(linear.bias)
    return nn.Sequential(nn.BatchNorm1d(width, affine=False, eps=1e-6), linear) if probe else linear
