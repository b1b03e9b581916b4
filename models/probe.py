from typing import Any, Self

from torch import Tensor, nn


class LinearProbe(nn.Module):
    """A classifier with everything but its head frozen, batch statistics included. It takes images, or features."""

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.classifier, self.config, self.card = classifier, classifier.config, classifier.card
        classifier.requires_grad_(False).get_classifier().requires_grad_(True)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.classifier.eval().get_classifier().train(mode)
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        return self.classifier.get_classifier()(inputs) if inputs.ndim == 2 else self.classifier(inputs)
