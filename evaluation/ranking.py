"""How well scores rank one class's images above the rest, in percent. Equal scores count as one threshold."""

import statistics
from collections.abc import Iterable

import torch
from torch import Tensor


def auroc(scores: Tensor, is_positive: Tensor) -> float | None:
    """The area under the ROC curve. None unless there are images of both kinds."""
    if is_positive.all() or not is_positive.any():
        return None
    hits, false_alarms = _counts_above(scores, is_positive)
    return 100 * (torch.trapezoid(hits, false_alarms) / (hits[-1] * false_alarms[-1])).item()


def average_precision(scores: Tensor, is_positive: Tensor) -> float | None:
    """Without interpolation. None if no image is of the class."""
    if not is_positive.any():
        return None
    hits, false_alarms = _counts_above(scores, is_positive)
    return 100 * ((hits.diff() * (hits / (hits + false_alarms))[1:]).sum() / hits[-1]).item()


def mean_of_defined(name: str, values: Iterable[float | None]) -> dict[str, float]:
    """The figure, or no entry if nothing defines it."""
    defined = [value for value in values if value is not None]
    return {name: statistics.fmean(defined)} if defined else {}


def _counts_above(scores: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor]:
    """The positive and the negative images that pass each threshold, from one that none passes to one that all do."""
    ordered, order = scores.sort(descending=True)
    zero = torch.zeros(1, dtype=torch.long)
    passing = torch.cat([zero, ordered.unique_consecutive(return_counts=True)[1].cumsum(0)])
    hits = torch.cat([zero, is_positive[order].cumsum(0)])[passing]
    return hits.double(), (passing - hits).double()
