"""What `fit` does, in order: features, their weights, a learner, trained networks, more images, and all labels."""

from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np

from recipes.few_labels.encoding import PIECE, PoolEncoder
from recipes.few_labels.estimate import Estimate, estimate
from recipes.few_labels.features import Features
from recipes.few_labels.labels import MANY_LABELS
from recipes.few_labels.learners import FeatureSpace, Learner, Probe, Propagation
from recipes.few_labels.progress import Progress
from recipes.few_labels.starting import safe_mirrors, starting_features
from recipes.few_labels.trained import FineTuned, Student, Trained
from recipes.few_labels.validation import Validation, change_in_loss, cross_validate, is_better

ENCODING_SHARE = 0.4  # of the time
MIN_UNLABELLED = 50  # for propagation
MIN_STUDENT_IMAGES = 500
_MIN_TRAINING_SECONDS = 20  # for a stage
_PROBES = (Probe(0.1), Probe(1.0), Probe(0.01), Probe(0.1, is_linear=False), Probe(1.0, is_linear=False))


@dataclass
class Search:
    encoder: PoolEncoder
    progress: Progress
    tried: list[dict[str, Any]] = field(default_factory=list)  # each with its cross-validated score

    def run(self) -> tuple[Any, Estimate]:
        """The model, calibrated, and what to expect of it."""
        features = starting_features(self.encoder, self.progress, ENCODING_SHARE)
        self.features, self.space = features, features.space()
        usual_learner = Propagation() if self._usually_propagates() else _PROBES[0]
        usual = self._validate(self.space, usual_learner)
        if (weighed := self._weigh(features)) is not features:
            self.features, self.space = weighed, weighed.space()
        self.learner, self.validation = self._choose_learner({usual_learner: usual} if weighed is features else {})
        self._try_training()
        expected, self.validated_rows = estimate(self.validation, self.encoder.pool.task, usual), self.features.rows
        if len(more := further_rows(self.features, self.progress, isinstance(self.learner, Propagation))):
            del self.space  # before a larger one is made
            self.features = self.features.extended(more, self.progress)
            self.space = self.features.space()
        self.progress.say(f"{self.learner}, on all {len(self.features.labels):,} labels and {len(self.space):,} images")
        self.weights = expected.slope * self.learner(self.space, self.features.labels).weights
        self.weights[-1] += expected.offset
        return self.features.as_model(self.space, self.weights), expected

    def _weigh(self, features: Features) -> Features:
        if not features.labels.is_scored.any():
            return features
        for view in features.views:
            alone = Features(self.encoder, features.rows, (view,)).with_weight(0, 1.0)
            self._record(f"a probe of {view.name}", alone.probed())
        return features.reweighted()

    def _may_propagate(self) -> bool:
        unlabelled = len(self.space) - len(self.features.labels)
        return "propagation" in self.encoder.options.methods and unlabelled >= MIN_UNLABELLED

    def _usually_propagates(self) -> bool:
        labels = self.features.labels
        return self._may_propagate() and labels.kind == "classes" and len(self.space) > 2 * len(labels)

    def _choose_learner(self, known: dict[Learner, Validation]) -> tuple[Learner, Validation]:
        """The usual one, unless another clearly beats it."""
        learners: list[Learner] = [*_PROBES, *[Propagation()] * self._may_propagate()]
        scored = {each: known.get(each) or self._validate(self.space, each) for each in learners}
        probe = reduce(
            lambda best, each: each if is_better(scored[each], scored[best]) else best, learners[: len(_PROBES)]
        )
        self._record(f"{probe}, on the joint features", scored[probe])
        if not self._may_propagate():
            return probe, scored[probe]
        self._record(str(Propagation()), scored[Propagation()])
        usual, other = (learners[-1], probe) if self._usually_propagates() else (probe, learners[-1])
        best = other if is_better(scored[other], scored[usual]) else usual
        return best, scored[best]

    def _validate(self, space: FeatureSpace, learner: Learner, folds: list[int] | None = None) -> Validation:
        return cross_validate(space, self.features.labels, learner, self.features.groups, folds)

    def _record(self, name: str, validation: Validation) -> None:
        if (found := estimate(validation, self.encoder.pool.task, resamples=0)).value is not None:
            self.tried.append({"name": name, found.metric: found.value, "n": found.n})
            self.progress.say(f"  {found.metric} {found.value:.3g}  {name}")

    # Trained networks

    def _try_training(self) -> None:
        labels, methods, progress = self.features.labels, self.encoder.options.methods, self.progress
        if len(np.unique(labels.folds[labels.is_scored])) < 2:
            return
        may_tune = "finetune" in methods and len(labels) >= MANY_LABELS
        may_teach = "student" in methods and len(self.space) - len(labels) >= max(MIN_STUDENT_IMAGES, len(labels))
        if not (may_tune or may_teach):
            return
        if progress.decide("no time to train", lambda: self._spare_seconds() < 3 * _MIN_TRAINING_SECONDS):
            progress.note("there was no time to train a network: more --minutes may help")
            return
        mirrors = safe_mirrors(self.features, progress)
        if may_tune:
            self._try_fine_tuning(mirrors, share=0.6 if may_teach else 1.0)
        if may_teach:
            seconds = progress.decide("student", lambda: self._spare_seconds() / 2)
            if seconds >= _MIN_TRAINING_SECONDS:
                self._try(Student(self.features, mirrors, progress), seconds, weights=(0.5,))

    def _spare_seconds(self) -> float:
        """What is not needed for judging a trained network, and for the images that are still to be encoded."""
        pool = self.encoder.pool
        others = len(pool.splits.val or ()) + len(pool.labels) - len(self.features.labels)
        decoding = 3 * self.encoder.seconds_to_decode()
        each = sum(map(self.encoder.seconds_per_image, self.features.candidates)) + decoding
        return self.progress.left - others * each - len(self.space) * decoding - 5 - len(self.space) / 150

    def _try_fine_tuning(self, mirrors: list[str], share: float) -> None:
        """Of the networks that there is time for, the one that weighs most."""
        views = sorted((view for view in self.features.used if view.candidate.is_pretrained), key=lambda v: -v.weight)
        encoded = 2 * len(self.space) + len(self.encoder.pool.splits.val or ())
        for start in dict.fromkeys(view.candidate for view in views):
            each = self.progress.decide(f"speed of {start}", partial(self.encoder.seconds_per_image, start))
            spare = self.progress.decide("time for fine-tuning", self._spare_seconds)
            seconds = (share * spare - encoded * each) / 2
            if seconds >= 3 * (4 * each * len(self.features.labels)):  # three epochs, of about four passes' work
                self._try(FineTuned(self.features, mirrors, self.progress, start), seconds, weights=(1.0, 4.0))
                return
        if views:
            self.progress.note("there was no time for fine-tuning: more --minutes, or a GPU, may help")

    def _try(self, trained: Trained, seconds: float, weights: tuple[float, ...]) -> None:
        """`seconds` are the mean of its two stages'. `weights` are multiples of all the other views' together."""
        labels, total = self.features.labels, sum(view.weight for view in self.features.used)
        folds = np.unique(labels.folds[labels.is_scored]).tolist()
        judged = folds[::2] if len(labels) < MANY_LABELS else folds[:1]
        unseen = np.isin(labels.groups, labels.groups[np.isin(labels.folds, judged)])
        trained.learn(self.space, labels.take(~unseen), self.learner, is_trial=True, seconds=4 / 3 * seconds)
        joined, trials = self.features.with_trained(trained.candidate, total, self.progress), {}
        for weight in weights:
            space = joined.with_weight(len(joined.views) - 1, weight * total).space()
            trials[weight] = self._validate(space, self.learner, judged)
        best = min(weights, key=lambda weight: change_in_loss(trials[weight], self.validation)[0])
        change, error = change_in_loss(trials[best], self.validation)
        self._record(f"{self.learner}, with {trained.candidate}", self.validation.updated(trials[best]))
        if change > error / 2:  # a draw is a win, since all labels and more training are still to come
            self.progress.say(f"{trained.candidate} does not help, and is left out")
            return
        trained.learn(self.space, labels, self.learner, is_trial=False, seconds=2 / 3 * seconds)
        self.validation = self.validation.updated(trials[best])
        self.features = self.features.with_trained(trained.candidate, best * total, self.progress)
        self.space = self.features.space()


def further_rows(features: Features, progress: Progress, wants_unlabelled: bool) -> np.ndarray:
    """Every labelled image that is not yet in use, and as many others as there is time for."""
    encoder, pool = features.encoder, features.encoder.pool
    labelled = np.setdiff1d(pool.labels.rows, features.rows)
    # Whole pieces in the pool's order, whatever is labelled, are found in the cache again.
    first = int(np.setdiff1d(np.arange(len(pool) + 1), features.rows)[0]) // PIECE * PIECE
    has_others = wants_unlabelled and len(features.rows) + len(encoder.unreadable) + len(labelled) < pool.capacity
    others = np.arange(first, pool.capacity if has_others else first)

    def affordable() -> int:
        each = sum(map(encoder.seconds_per_image, features.candidates)) + encoder.seconds_to_decode()
        seconds = progress.left - each * (len(labelled) + len(pool.splits.val or ()))
        return int(max(0, seconds) / (1.2 * each + 2e-3))  # the graph and the propagation take the rest

    count = progress.decide("further images", affordable) if len(others) else 0
    count -= count % PIECE if PIECE < count < len(others) else 0
    return np.union1d(labelled, others[:count])
