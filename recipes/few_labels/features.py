"""The whitened features of the images that are in use, view by view, and how much each view weighs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.image_set import ImageSet
from data_pipeline.loading.loaders import check_unreadable
from models.build import architecture_of, build
from models.ensemble import EnsembleConfig, Whitening
from recipes.few_labels.encoding import Candidate, PoolEncoder
from recipes.few_labels.labels import Labels
from recipes.few_labels.learners import ANCHORS, FeatureSpace, Probe
from recipes.few_labels.progress import Progress
from recipes.few_labels.validation import Validation, cross_validate, is_better
from recipes.few_labels.whitening import fit_whitening
from training.placement import seeded

LAST_LAYER = "the last layer of "
_WEIGHTS = (0.0, 0.3, 1.0, 3.0)
_LAST_LAYER_WEIGHT = 0.3
_WEIGHING_LABELS = 1000


@dataclass(frozen=True, eq=False)
class FeatureView:
    name: str
    candidate: Candidate
    whitening: Whitening
    values: np.ndarray  # [images, components]
    weight: float


@dataclass(frozen=True)
class Features:
    encoder: PoolEncoder
    rows: np.ndarray  # of the pool, ascending
    views: tuple[FeatureView, ...]

    @classmethod
    def of(
        cls, candidates: Sequence[Candidate], rows: np.ndarray, encoder: PoolEncoder, progress: Progress
    ) -> "Features":
        """A pretrained network has a second view, of its last layer alone. Descriptors weigh nothing beside one."""
        pool = encoder.pool
        readable, found = encoder.encode(
            candidates, pool.images.subset(rows), pool.digests[rows], on_piece=progress.counter("encoding", len(rows))
        )
        check_unreadable(list(encoder.unreadable), len(rows), encoder.options.max_unreadable)
        components = int(np.clip(max(len(pool.labels) // 8, 2 * len(pool.task.names)), 128, 256))
        has_pretrained, views = any(each.is_pretrained for each in candidates), []
        for each in candidates:
            features = found.pop(0)
            ways = [(str(each), features, float(each.is_pretrained or not has_pretrained))]
            if each.is_pretrained and each.widths[1:]:
                ways.append((f"{LAST_LAYER}{each}", features[:, -each.widths[-1] :], _LAST_LAYER_WEIGHT))
            for name, own, weight in ways:
                whitening = fit_whitening(own, components)
                views.append(FeatureView(name, each, whitening, whitening(torch.from_numpy(own)).numpy(), weight))
        return cls(encoder, rows[readable], tuple(views))

    @property
    def labels(self) -> Labels:
        return self.encoder.pool.labels.among(self.rows)

    @property
    def groups(self) -> np.ndarray:
        return self.encoder.pool.groups[self.rows]

    @property
    def used(self) -> list[FeatureView]:
        return [view for view in self.views if view.weight]

    @property
    def candidates(self) -> list[Candidate]:
        return list(dict.fromkeys(view.candidate for view in self.used))

    def space(self, rows: Any = slice(None), anchors: int = ANCHORS) -> FeatureSpace:
        return FeatureSpace([view.values[rows] for view in self.used], [view.weight for view in self.used], anchors)

    def with_weight(self, number: int, weight: float) -> "Features":
        return replace(
            self, views=tuple(replace(v, weight=weight) if n == number else v for n, v in enumerate(self.views))
        )

    def with_trained(self, candidate: Candidate, weight: float, progress: Progress) -> "Features":
        added = Features.of([candidate], self.rows, self.encoder, progress)
        return replace(self, views=(*self.views, replace(added.views[0], weight=weight)))

    def probed(
        self, queries: Callable[[np.ndarray], np.ndarray] | None = None, most: int = _WEIGHING_LABELS
    ) -> Validation:
        """A quick cross-validation. `queries` gives other joint features to score in place of some rows' own."""
        labels = self.labels.at_most(most)
        space, own = self.space(labels.rows, anchors=0), replace(labels, rows=np.arange(len(labels)))
        other = queries and np.pad(queries(labels.rows), ((0, 0), (0, 1)), constant_values=1)
        return cross_validate(space, own, Probe(), queries=other)

    def reweighted(self) -> "Features":
        """One view at a time, for as long as cross-validation clearly gains."""
        best, score = self, self.probed()
        for _ in range(2):
            before = best
            for number in range(len(self.views)):
                trials = [best.with_weight(number, w) for w in _WEIGHTS if w != best.views[number].weight]
                scored = [(trial, trial.probed()) for trial in trials if trial.used]
                if gains := [pair for pair in scored if is_better(pair[1], score)]:
                    best, score = min(gains, key=lambda pair: np.nanmean(pair[1].losses()))
            if best is before:
                break
        return best

    def of_others(
        self, images: ImageSet, digests: np.ndarray | None, on_piece: Callable[[int], None] = lambda done: None
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Which of these images could be read, and each used view of them."""
        return self.encoder.encode(self.candidates, images, digests, partial(_whitened, self), on_piece)

    def extended(self, rows: np.ndarray, progress: Progress) -> "Features":
        """With further rows of the pool, of which some may be there already, and only the views that are used."""
        pool, counter = self.encoder.pool, progress.counter("encoding more", len(rows))
        readable, found = self.of_others(pool.images.subset(rows), pool.digests[rows], counter)
        joined, order = np.unique(np.r_[self.rows, rows[readable]], return_index=True)
        check_unreadable(list(self.encoder.unreadable), len(self.rows) + len(rows), self.encoder.options.max_unreadable)
        views = tuple(replace(view, values=np.r_[view.values, found.pop(0)][order]) for view in self.used)
        return Features(self.encoder, joined, views)

    def as_model(self, space: FeatureSpace, weights: np.ndarray) -> Any:
        """The `Ensemble` that gives `space.basis @ weights` for these images, and the like for new ones."""
        pool, members = self.encoder.pool, [each.member.cpu() for each in self.candidates]
        config = EnsembleConfig(
            input_size=pool.size,
            in_chans=pool.images.channels,
            nb_classes=weights.shape[1],
            members=tuple(architecture_of(member.network) for member in members),
            views=tuple((self.candidates.index(v.candidate), *v.whitening.matrix.shape) for v in self.used),  # type: ignore[misc]
            anchors=len(space.anchors),
        )
        with seeded(0):
            model: Any = build(config)
        model.card, total = pool.card, sum(view.weight for view in self.used)
        for own, member in zip(model.members, members, strict=True):
            own.load_state_dict(member.state_dict())
        for own, view in zip(model.views, self.used, strict=True):
            own.load_state_dict(view.whitening.state_dict() | {"weight": torch.tensor(view.weight / total).sqrt()})
        head = {"anchors": space.anchors, "linear.weight": weights[:-1].T, "linear.bias": weights[-1]}
        model.head.load_state_dict({name: torch.as_tensor(values) for name, values in head.items()})
        return model.eval()


def _whitened(features: Features, found: list[Tensor]) -> list[Tensor]:
    return [view.whitening(found[features.candidates.index(view.candidate)]) for view in features.used]
