"""Cross-validation, and the rule by which one candidate replaces another."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from recipes.few_labels.calibration import fit_temperature
from recipes.few_labels.labels import Labels, split_by_fold
from recipes.few_labels.learners import FeatureSpace, Learner, softened

_UNLABELLED_PER_FOLD = 500


@dataclass(frozen=True)
class Validation:
    labels: Labels
    scores: np.ndarray  # [labels, outputs], each from a head that never saw that label's group. NaN if it has none
    unlabelled: dict[int, np.ndarray]  # by fold: that head's scores for some unlabelled images of other groups

    @property
    def is_scored(self) -> np.ndarray:
        return ~np.isnan(self.scores[:, 0])

    def losses(self) -> np.ndarray:
        """Each label's squared error, which varies far less than right or wrong does. NaN where it is not scored."""
        scores, targets, which = self.scores, self.labels.targets, self.is_scored
        if self.labels.kind == "classes" and which.any():
            scores = softened(scores, fit_temperature(scores[which], targets[which]))
        return np.square((scores.clip(0, 1) if self.labels.kind == "sets" else scores) - targets).sum(axis=1)

    def updated(self, other: "Validation") -> "Validation":
        """With the folds that `other` has scored."""
        scores = np.where(other.is_scored[:, None], other.scores, self.scores)
        return replace(self, scores=scores, unlabelled=self.unlabelled | other.unlabelled)


def cross_validate(
    space: FeatureSpace,
    labels: Labels,
    learner: Learner,
    groups: np.ndarray | None = None,
    folds: Iterable[int] | None = None,
    queries: np.ndarray | None = None,
) -> Validation:
    """With each image's `groups`, unlabelled ones are scored too. `queries` stand in for the labelled images' basis."""
    scores, unlabelled = np.full_like(labels.targets, np.nan), {}
    for fold in np.unique(labels.folds[labels.is_scored]).tolist() if folds is None else folds:
        taught, is_held = split_by_fold(labels, fold)
        if not len(taught):
            continue
        head = learner(space, taught)
        scores[is_held] = head.scores[labels.rows[is_held]] if queries is None else queries[is_held] @ head.weights
        if groups is not None:
            new = np.setdiff1d(np.flatnonzero(~np.isin(groups, taught.groups)), labels.rows)
            new = new[new >= len(space) * 3 // 4]  # which played no part in the whitening
            unlabelled[fold] = head.scores[np.random.default_rng(fold).permutation(new)[:_UNLABELLED_PER_FOLD]]
    return Validation(labels, scores, unlabelled)


def change_in_loss(new: Validation, old: Validation) -> tuple[float, float]:
    """The mean over the labels that both have scored, and its standard error, for which a group counts as one."""
    changes = new.losses() - old.losses()
    which = ~np.isnan(changes)
    _, groups = np.unique(new.labels.groups[which], return_inverse=True)
    if not which.any() or not groups.max():
        return 0.0, np.inf
    mean, count = changes[which].mean(), groups.max() + 1
    squares = np.square(np.bincount(groups, changes[which] - mean)).sum()
    return float(mean), float(np.sqrt(squares * count / (count - 1)) / which.sum())


def is_better(new: Validation, old: Validation, standard_errors: float = 1.0) -> bool:
    """With few labels, most differences are chance. So what usually works best stays, unless it is clearly beaten."""
    change, error = change_in_loss(new, old)
    return bool(np.isfinite(error) and change < -standard_errors * error)
