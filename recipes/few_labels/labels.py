"""The labelled images, and the folds in which cross-validation takes them."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from data_pipeline.purpose import LabelKind
from data_pipeline.splits.selection import balanced_indices

NEVER_SCORED = -1
MANY_LABELS = 500


@dataclass(frozen=True)
class Labels:
    kind: LabelKind  # "classes", "sets" or "values"
    rows: np.ndarray  # which images have them
    targets: np.ndarray  # float32 [labels, outputs]: one-hot, many-hot or standardised numbers
    groups: np.ndarray  # a number for each. An image that has no group is one by itself
    folds: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, which: np.ndarray) -> "Labels":
        return Labels(self.kind, self.rows[which], self.targets[which], self.groups[which], self.folds[which])

    def among(self, rows: np.ndarray) -> "Labels":
        """Those of the images `rows`, which are sorted, and now numbered by their places there."""
        kept = self.take(np.isin(self.rows, rows))
        return replace(kept, rows=np.searchsorted(rows, kept.rows))

    def at_most(self, count: int) -> "Labels":
        """As many of each class as of any other, until it runs out."""
        if len(self) <= count:
            return self
        return self.take(balanced_indices(self.classes, count, seed=0))

    @property
    def classes(self) -> np.ndarray:
        return self.targets.argmax(axis=1) if self.kind == "classes" else np.zeros(len(self), np.int64)

    @property
    def is_scored(self) -> np.ndarray:
        return self.folds != NEVER_SCORED


def with_folds(labels: Labels, may_score: np.ndarray, seed: int) -> Labels:
    """No fold divides a group. A class that lies in one group is never scored, since nothing else could teach it."""
    from sklearn.model_selection import StratifiedGroupKFold

    classes, folds = labels.classes, np.full(len(labels), NEVER_SCORED)
    groups_by_class = np.bincount(np.unique(np.stack([classes, labels.groups]), axis=1)[0])
    always_trains = np.isin(labels.groups, labels.groups[~may_score])
    scored = np.flatnonzero((groups_by_class[classes] > 1) & ~always_trains)
    if len(scored):
        count = min(10 if len(labels) < MANY_LABELS else 5, np.bincount(classes[scored]).max())
        count = min(count, len(np.unique(labels.groups[scored])))
        folds[scored] = 0
        if count > 1:
            splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed % 2**32)
            with warnings.catch_warnings(action="ignore"):  # of a class with fewer labels than there are folds
                for fold, (_, held) in enumerate(splitter.split(scored, classes[scored], labels.groups[scored])):
                    folds[scored[held]] = fold
    return replace(labels, folds=folds)


def split_by_fold(labels: Labels, fold: int) -> tuple[Labels, np.ndarray]:
    """What is left to train on, and which labels are held out."""
    is_held = labels.folds == fold
    return labels.take(~np.isin(labels.groups, labels.groups[is_held])), is_held
