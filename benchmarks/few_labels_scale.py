"""Times what `fit` and `suggest` do after encoding, on synthetic features as wide as those of the default networks.

python -m benchmarks.few_labels_scale --images 100000
"""

import resource
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recipes.few_labels.estimate import estimate
from recipes.few_labels.labels import Labels, with_folds
from recipes.few_labels.learners import FeatureSpace, Propagation
from recipes.few_labels.sizes import MAX_SEARCHED
from recipes.few_labels.suggestion import most_worth_labelling
from recipes.few_labels.validation import cross_validate
from training.tasks import Single
from util.cli import exit_with
from util.config import parse_options
from util.options import option

_CLASSES, _LABELS, _VIEWS, _COMPONENTS = 10, 100, 5, 128


@dataclass(frozen=True)
class ScaleOptions:
    """Cross-validate on the first images, as fit does, and then propagate over all and suggest more. For Linux."""

    images: int = option(100_000, "how many", low=2 * _LABELS)


def main(argv: Sequence[object] | None = None) -> dict[str, float]:
    count, generator = parse_options(ScaleOptions, argv).images, np.random.default_rng(0)
    classes, rows, parts = generator.integers(_CLASSES, size=count), np.arange(_LABELS), []
    for _ in range(_VIEWS):
        part = generator.standard_normal((_CLASSES, _COMPONENTS), np.float32)[classes]
        part += 3 * generator.standard_normal(part.shape, np.float32)
        parts.append(part / np.linalg.norm(part, axis=1, keepdims=True))
    one_hot = np.eye(_CLASSES, dtype=np.float32)[classes[rows]]
    labels, times = with_folds(Labels("classes", rows, one_hot, rows, rows), rows >= 0, seed=0), [time.perf_counter()]

    space = FeatureSpace([part[:MAX_SEARCHED] for part in parts], [1.0] * _VIEWS)
    estimate(
        cross_validate(space, labels, Propagation(), np.arange(len(space))), Single(list(map(str, range(_CLASSES))))
    )
    times.append(time.perf_counter())
    space = FeatureSpace(parts, [1.0] * _VIEWS) if count > len(space) else space
    accuracy = 100 * (Propagation()(space, labels).scores.argmax(axis=1) == classes).mean()
    times.append(time.perf_counter())
    found = {"peak MB of fit": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
    most_worth_labelling(space, labels, _LABELS, seed=0)
    times.append(time.perf_counter())
    found |= {"peak MB with suggest": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, "accuracy": accuracy}
    found |= dict(zip(("validating (s)", "propagating (s)", "suggesting (s)"), np.diff(times).tolist(), strict=True))
    print(", ".join(f"{name}: {value:,.0f}" for name, value in found.items()))
    return found


if __name__ == "__main__":
    exit_with(main)
