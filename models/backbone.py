from typing import Literal

from torch import Tensor, nn

from .architectures import HeadConfig
from .card import ModelCard
from .errors import ModelError
from .vit import classifier_head


class Backbone(nn.Module):
    """A base for your own network: write `features`, and it has the head that fine-tuning or probing needs."""

    def __init__(self, config: HeadConfig, width: int) -> None:
        super().__init__()
        self.config, self.card = config, ModelCard()
        self.head = classifier_head(width, config.nb_classes, config.probe_head, deviation=0.01)

    def features(self, imgs: Tensor) -> Tensor:
        """[batch, width] of normalised images."""
        raise NotImplementedError(f"{type(self).__name__} needs a method features(imgs)")

    def tokens(self, imgs: Tensor) -> Tensor:
        """[batch, tokens, width], such as the places of a last feature map. Only the attentive probe asks."""
        raise ModelError(f"{type(self).__name__} gives no tokens to attend to: it needs a method tokens(imgs)")

    def forward(self, imgs: Tensor, output: Literal["logits", "features", "tokens"] = "logits") -> Tensor:
        if output == "tokens":
            return self.tokens(imgs)
        features = self.features(imgs)
        return features if output == "features" else self.head(features)

    def get_classifier(self) -> nn.Module:
        return self.head
