"""Heads on a frozen encoder. The linear one is each classifier's own; the others take its place, on any network."""

import math
from dataclasses import replace
from functools import cache
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import ModelError
from .layers import layer_features
from .named_nets import head_name
from .vit import classifier_head

_MAX_QUERIES = 8
COMPARED_AT_ONCE = 16_384  # training images, so that no matrix of similarities grows with the set
_NO_VOTE = 1e-12  # keeps the logarithm finite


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
        return self.classifier.get_classifier()(inputs) if inputs.ndim < 4 else self.classifier(inputs)


class AttentiveHead(nn.Module):
    """A learned query attends to the tokens, and the linear probe's head takes the result."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        queries = math.gcd(width, _MAX_QUERIES)
        self.token_norm = nn.BatchNorm1d(width, affine=False, eps=1e-6)
        self.query = nn.Linear(width, queries, bias=False)  # a fixed query times the keys' projection is one matrix
        self.value = nn.Parameter(torch.eye(width))
        self.norm = nn.BatchNorm1d(width, affine=False, eps=1e-6)
        self.linear = nn.Linear(width, classes)
        nn.init.trunc_normal_(self.linear.weight, std=0.01)
        nn.init.zeros_(self.linear.bias)

    def pool(self, tokens: Tensor) -> Tensor:
        tokens = self.token_norm(tokens.flatten(0, 1)).view_as(tokens)
        mixed = self.query(tokens).softmax(dim=1).transpose(1, 2) @ tokens  # [batch, queries, width]
        # Projecting after the mixing gives the same values, for a fraction of the work.
        values = self.value.unflatten(0, (self.query.out_features, -1))
        return torch.einsum("bqw,qvw->bqv", mixed, values).flatten(1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.linear(self.norm(self.pool(tokens)))


class NeighbourHead(nn.Module):
    """The nearest training images by cosine vote for their classes, each with exp(cosine / temperature).

    It gives the logarithms of the classes' shares of the vote (Wu et al. 2018).
    """

    def __init__(self, classes: int, width: int, images: int, neighbours: int, temperature: float) -> None:
        super().__init__()
        if not (0 < neighbours <= images and temperature > 0):
            raise ModelError(f"{neighbours} of {images} images cannot vote at a temperature of {temperature}")
        self.classes, self.neighbours, self.temperature = classes, neighbours, temperature
        self.directions = nn.Buffer(torch.zeros(images, width))
        self.labels = nn.Buffer(torch.zeros(images, dtype=torch.int64))

    def remember(self, features: Tensor, labels: Tensor) -> None:
        """Takes over `features`, which are too large to copy."""
        self.directions, self.labels = nn.Buffer(F.normalize(features, dim=1, out=features)), nn.Buffer(labels)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):  # in 16 bits, near neighbours would tie
            cosines, labels = self._nearest(F.normalize(features.float(), dim=1))
            votes = (cosines / self.temperature).softmax(dim=1)
            shares = votes.new_zeros(votes.shape[0], self.classes).scatter_add(1, labels, votes)
            return shares.clamp(min=_NO_VOTE).log()

    def _nearest(self, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [batch, neighbours]."""
        cosines, labels = [], []
        for start in range(0, len(self.labels), COMPARED_AT_ONCE):
            part = self.directions[start : start + COMPARED_AT_ONCE]
            nearest = (directions @ part.T).topk(min(self.neighbours, len(part)), dim=1)
            cosines.append(nearest.values)
            labels.append(self.labels[start + nearest.indices])
        nearest = torch.cat(cosines, dim=1).topk(self.neighbours, dim=1)
        return nearest.values, torch.cat(labels, dim=1).gather(1, nearest.indices)


_HEADS: dict[str, Any] = {
    "attentive": AttentiveHead,
    "knn": NeighbourHead,
    "layers": lambda classes, width: classifier_head(width, classes, probe=True, deviation=0.01),
}


def probe_kind(config: object) -> str:
    return getattr(config, "probe_settings", {}).get("kind", "linear")


def set_probe(model: Any, kind: str, **settings: Any) -> Any:
    """Gives a classifier a new head of that kind, and a config from which `build` makes the same. Returns the head."""
    if kind not in _HEADS:
        raise ModelError(f'there is no probe named "{kind}": upgrade vision-recipes')
    model.config = replace(model.config, probe_settings={"kind": kind, **settings})
    model.set_submodule(head_name(model), _HEADS[kind](model.config.nb_classes, **settings))
    if kind == "attentive":
        model.__class__ = _attending(model.__class__)
    elif kind == "layers":
        model.__class__ = _reading_layers(model.__class__)
    return model.get_classifier()


@cache
def _attending(network: Any) -> type:
    """A subclass, since a wrapper would change the encoder's parameter names."""

    def forward(self: Any, imgs: Tensor, output: str = "logits") -> Tensor:
        tokens, head = network.forward(self, imgs, output="tokens"), self.get_classifier()
        return tokens if output == "tokens" else head.pool(tokens) if output == "features" else head(tokens)

    return type(network.__name__, (network,), {"forward": forward})


@cache
def _reading_layers(network: Any) -> type:
    def forward(self: Any, imgs: Tensor, output: str = "logits") -> Tensor:
        if output == "tokens":
            return network.forward(self, imgs, output="tokens")
        features = layer_features(self, imgs)
        return features if output == "features" else self.get_classifier()(features)

    return type(network.__name__, (network,), {"forward": forward})


def token_shape(model: Any) -> tuple[int, int]:
    """How many tokens an image has, and their width. It leaves the model in eval mode."""
    blank = torch.zeros(1, model.config.in_chans, *model.config.input_size)
    with torch.no_grad():
        tokens = model.eval()(blank, output="tokens")
    if tokens.ndim != 3:
        raise ModelError(
            f'{type(model).__name__} gives no tokens to attend to: its forward needs output="tokens", '
            "for [batch, tokens, width]. The linear and k-NN probes need none"
        )
    return tokens.shape[1], tokens.shape[2]
