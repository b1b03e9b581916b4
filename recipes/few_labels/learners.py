"""From frozen features and a few labels to the weights of a head: by the labels alone, or by propagating them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from models.ensemble import kernel_basis
from recipes.few_labels.labels import Labels
from recipes.few_labels.propagation import Graph, class_shares, neighbour_graph, smoothed, without_chance_differences

ANCHORS = 768
_BLOCK = 4096  # images
_SELF_TRAINING_ROUNDS = 5


@dataclass(frozen=True)
class Head:
    weights: np.ndarray  # `space.basis @ weights` are scores on the scale of the targets
    scores: np.ndarray  # of each image that has no label, as if it were a new one


class FeatureSpace:
    """The joint features of some images, which are in a random order, and all that is computed of them only once."""

    def __init__(self, parts: list[np.ndarray], weights: list[float], anchors: int = ANCHORS) -> None:
        """Each part's rows have length 1, and so have the joint features'."""
        count, self.width = len(parts[0]), sum(part.shape[1] for part in parts)
        scales, anchors = np.sqrt(np.array(weights, np.float32) / sum(weights)), min(anchors, count)

        def joined(rows: slice) -> torch.Tensor:
            return torch.from_numpy(np.hstack([part[rows] * scale for part, scale in zip(parts, scales, strict=True)]))

        self.anchors = joined(slice(anchors))
        self.basis = np.ones((count, self.width + anchors + 1), np.float32)  # the last column is for the bias
        for start in range(0, count, _BLOCK):
            self.basis[start : start + _BLOCK, :-1] = kernel_basis(joined(slice(start, start + _BLOCK)), self.anchors)

    def __len__(self) -> int:
        return len(self.basis)

    @property
    def features(self) -> np.ndarray:
        return self.basis[:, : self.width]

    @cached_property
    def graph(self) -> Graph:
        return neighbour_graph(self.features)

    @cached_property
    def _inverse(self) -> np.ndarray:
        blocks = (self.basis[start : start + _BLOCK] for start in range(0, len(self), _BLOCK))
        gram = sum((block.T @ block).astype(np.float64) for block in blocks)
        return np.linalg.inv(gram + 1e-4 * len(self) * np.eye(self.basis.shape[1]))

    @cached_property
    def _leverages(self) -> np.ndarray:
        """[images, 1]: how much of an image's own target comes back in its score."""
        inverse, starts = self._inverse.astype(np.float32), range(0, len(self), _BLOCK)
        blocks = (self.basis[start : start + _BLOCK] for start in starts)
        return np.concatenate([(block @ inverse * block).sum(axis=1, keepdims=True) for block in blocks]).clip(0, 0.999)

    def head_for(self, targets: np.ndarray) -> Head:
        """Ridge regression on a target for every image, with the closed form of its leave-one-out scores."""
        weights = (self._inverse @ (targets.T @ self.basis).T).astype(np.float32)
        return Head(weights, (self.basis @ weights - self._leverages * targets) / (1 - self._leverages))


Learner = Callable[[FeatureSpace, Labels], Head]


@dataclass(frozen=True)
class Probe:
    """Ridge regression on the labelled images."""

    penalty: float = 0.1
    is_linear: bool = True

    def __call__(self, space: FeatureSpace, labels: Labels) -> Head:
        from sklearn.linear_model import Ridge

        width = space.width if self.is_linear else space.basis.shape[1] - 1
        ridge = Ridge(self.penalty).fit(space.basis[labels.rows, :width], labels.targets)
        weights = np.zeros((space.basis.shape[1], labels.targets.shape[1]), np.float32)
        weights[:width], weights[-1] = ridge.coef_.reshape(-1, width).T, ridge.intercept_
        return Head(weights, space.basis @ weights)

    def __str__(self) -> str:
        return f"a {'linear' if self.is_linear else 'kernel'} probe with a penalty of {self.penalty:g}"


@dataclass(frozen=True)
class Propagation:
    """Labels every image through the graph, and fits the head to them all. For classes, head and graph take turns."""

    def __call__(self, space: FeatureSpace, labels: Labels) -> Head:
        scores = Probe()(space, labels).scores
        if labels.kind != "classes":
            scores = smoothed(space.graph, scores, reach=0.8, steps=10)
            scores[labels.rows] = labels.targets
            return space.head_for(scores)
        # The probe reaches clusters that hold no label, and the graph follows those that do.
        shares = smoothed(space.graph, softened(scores, 0.1), reach=0.8, steps=10)
        shares = (shares + class_shares(space.graph, labels.rows, labels.targets)) / 2
        for _ in range(_SELF_TRAINING_ROUNDS):
            scores = _head_for_likeliest(space, shares, labels).scores
            scores[labels.rows] = labels.targets
            shares = smoothed(space.graph, softened(scores), reach=0.5, steps=5)
        return _head_for_likeliest(space, shares, labels)

    def __str__(self) -> str:
        return "label propagation"


def _head_for_likeliest(space: FeatureSpace, shares: np.ndarray, labels: Labels) -> Head:
    likeliest = without_chance_differences(shares, labels.targets.sum(axis=0)).argmax(axis=1)
    targets = np.zeros_like(shares)
    targets[np.arange(len(shares)), likeliest] = 1
    targets[labels.rows] = labels.targets
    return space.head_for(targets)


def softened(scores: np.ndarray, temperature: float = 0.15) -> np.ndarray:
    return torch.from_numpy(scores / temperature).softmax(dim=1).numpy()
