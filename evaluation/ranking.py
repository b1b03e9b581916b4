"""How well scores rank one class's images above the rest, in percent."""

import statistics
from collections.abc import Iterable

from torch import Tensor


def auroc(scores: Tensor, is_positive: Tensor) -> float | None:
    """The area under the ROC curve. None unless there are images of both kinds."""
    from sklearn.metrics import roc_auc_score  # slow to import

    if is_positive.all() or not is_positive.any():
        return None
    return 100 * float(roc_auc_score(is_positive.numpy(), scores.double().numpy()))


def average_precision(scores: Tensor, is_positive: Tensor) -> float | None:
    """Without interpolation. None if no image is of the class."""
    from sklearn.metrics import average_precision_score

    if not is_positive.any():
        return None
    return 100 * float(average_precision_score(is_positive.numpy(), scores.double().numpy()))


def mean_of_defined(name: str, values: Iterable[float | None]) -> dict[str, float]:
    """The metric, or no entry if nothing defines it."""
    defined = [value for value in values if value is not None]
    return {name: statistics.fmean(defined)} if defined else {}
