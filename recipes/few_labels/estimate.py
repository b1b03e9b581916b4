"""How well a model will do on new images, from its cross-validation, with a 90% interval."""

from dataclasses import dataclass

import numpy as np
import torch

from evaluation.metric import wilson_interval
from recipes.few_labels.calibration import confidence, fit_sigmoids, fit_temperature, temperature_for
from recipes.few_labels.validation import Validation
from training.tasks import Task

_MIN_UNLABELLED = 100  # scores, from which the classes' sizes are judged
_UNTESTED_TEMPERATURE = 0.3
# The whole shift is too much, since holding out a chosen label also leaves its cluster without one. On held-out
# training images of three data sets, half of it had the least bias. The interval spans the other two.
_SHARES_OF_SHIFT = (0.15, 0.5, 0.85)
_LABELS_WORTH = 0.85  # the folds share most of their labels, so their mistakes are not quite independent


@dataclass(frozen=True)
class Estimate:
    metric: str
    value: float | None  # None if no label could be held out
    low: float | None
    high: float | None
    n: int  # labels that were held out
    slope: float = 1.0  # these two calibrate the head's scores
    offset: float = 0.0


def estimate(validation: Validation, task: Task, usual: Validation | None = None, resamples: int = 100) -> Estimate:
    """`usual` is of the model that no label has chosen. A lead over it is partly luck, and that part is taken off."""
    if validation.labels.kind == "classes":
        return _of_classes(validation, task, usual or validation)
    return _by_resampling(validation, task, usual or validation, resamples)


def _luck(lead: float, standard_error: float) -> float:
    """The best of a score of equal candidates leads by about two standard errors."""
    return float(np.clip(lead, 0, 2 * standard_error))


def _of_classes(validation: Validation, task: Task, usual: Validation) -> Estimate:
    """Labels are seldom a fair sample: people label each class alike, and `suggest` picks typical or doubtful images.

    So each class is weighed by its share of the unlabelled images too, and the accuracy is shifted where the model is
    more or less confident of those than of the held-out labelled ones.
    """
    from scipy.special import stdtrit

    labels = validation.labels.take(validation.is_scored)
    scores, classes, count = validation.scores[validation.is_scored], labels.classes, len(task.names)
    if not len(labels):
        return Estimate("acc1", None, None, None, 0, 1 / _UNTESTED_TEMPERATURE)
    unlabelled = np.concatenate([scores[:0], *validation.unlabelled.values()])
    is_sampled = len(unlabelled) >= max(_MIN_UNLABELLED, min(len(labels), 1000))
    sizes = np.bincount(validation.labels.classes, minlength=count).astype(float)
    sizes = _class_sizes(sizes, np.bincount(unlabelled.argmax(axis=1), minlength=count)) if is_sampled else sizes
    scored_by_class = np.bincount(classes, minlength=count)
    untested = sizes[scored_by_class == 0].sum() / sizes.sum()  # the share of classes that could not be held out
    weights = sizes[classes] / scored_by_class[classes]
    weights /= weights.sum()

    hits, temperature = scores.argmax(axis=1) == classes, fit_temperature(scores, labels.targets, weights)
    accuracy = float(weights @ hits)
    _, groups = np.unique(labels.groups, return_inverse=True)
    worth = _independent_labels(hits - accuracy, weights, groups)
    tested, shift = unlabelled[scored_by_class[unlabelled.argmax(axis=1)] > 0], 0.0
    if is_sampled and len(tested):
        shift = confidence(tested, temperature).mean() - weights @ confidence(scores, temperature)
    leads = hits.astype(float) - (usual.scores[validation.is_scored].argmax(axis=1) == classes)
    accuracy -= _luck(weights @ leads, np.linalg.norm(np.bincount(groups, weights * (leads - weights @ leads))).item())
    shifted = (worth * accuracy + 0.5) / (worth + 1) + np.array(_SHARES_OF_SHIFT) * shift
    least, middle, most = 100 * np.sort(shifted.clip(0, 1 - 0.5 / (worth + 1)))
    z, worth = stdtrit(max(1, groups.max()), 0.95), _LABELS_WORTH * worth
    low, high = wilson_interval(least, worth, z)[0], wilson_interval(most, worth, z)[1]
    value = float((1 - untested) * middle + untested * 50)
    if is_sampled:
        temperature = temperature_for(unlabelled, value / 100)
    low, high = (1 - untested) * low, (1 - untested) * high + untested * 100
    return Estimate("acc1", value, float(low), float(high), len(labels), 1 / temperature)


def _class_sizes(labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """From each class's count of both. Predictions hide rare classes in common ones, so the labels always have a say.

    They have the whole say where Pearson's χ² finds that they could be a fair sample.
    """
    expected = (predicted / predicted.sum() + 0.003) * labels.sum()
    chi_squared = (np.square(labels - expected) / ((labels + expected) / 2)).sum()
    trust = np.clip(1.5 * (len(labels) - 1) / (chi_squared + 1e-12), 0.4, 1)
    return trust * labels / labels.sum() + (1 - trust) * predicted / predicted.sum()


def _independent_labels(errors: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> float:
    """How many they are worth (Kish 1965): unequal weights count for less, and so do groups that err together."""
    alone, together = np.square(weights * errors).sum(), np.square(np.bincount(groups, weights * errors)).sum()
    if not alone:  # nothing shows how alike a group's images are
        return 1 / np.square(np.bincount(groups, weights)).sum()
    return 1 / np.square(weights).sum() / max(1, together / alone)


def _by_resampling(validation: Validation, task: Task, usual: Validation, resamples: int) -> Estimate:
    """The task's first metric, and its spread when the groups are drawn again."""
    labels, scores = validation.labels.take(validation.is_scored), validation.scores[validation.is_scored]
    metric, slope, offset = task.metrics[0], 1.0, 0.0
    if labels.kind == "sets":
        slope, offset = fit_sigmoids(scores, labels.targets)
    outputs, targets = torch.from_numpy(slope * scores + offset), task_targets(labels.targets, labels.kind)
    if not len(labels) or (value := task.figures(outputs, targets).get(metric)) is None:
        return Estimate(str(metric), None, None, None, 0, slope, offset)
    _, groups = np.unique(labels.groups, return_inverse=True)
    usuals = torch.from_numpy(slope * usual.scores[validation.is_scored] + offset)
    generator, found = np.random.default_rng(0), []
    resamples = min(resamples, max(50, 1000 // len(task.names)))  # each costs a pass for every class
    for number in range(1 + resamples):  # the first takes each group once
        times = np.bincount(generator.integers(groups.max() + 1, size=groups.max() + 1), minlength=groups.max() + 1)
        rows = np.repeat(np.arange(len(labels)), times[groups] if number else 1)
        found.append([task.figures(each[rows], targets[rows]).get(metric, np.nan) for each in (outputs, usuals)])
    (values, others), sign = np.array(found, float).T, 1 if metric.higher_is_better else -1
    luck = sign * _luck(sign * (values[0] - others[0]), float(np.nanstd(values - others)))
    value, (low, high) = float(value) - luck, (np.nanpercentile(values, [5, 95]) - luck).tolist()
    return Estimate(str(metric), value, min(low, value), max(high, value), len(labels), slope, offset)


def task_targets(targets: np.ndarray, kind: str) -> torch.Tensor:
    """As `Task.targets` gives them."""
    return torch.from_numpy(targets.argmax(axis=1) if kind == "classes" else targets > 0 if kind == "sets" else targets)
