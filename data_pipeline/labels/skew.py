"""Whether parts of a data set, such as its shards, have other classes than the whole."""

import numpy as np

from data_pipeline.labels.values import NO_CLASS

_HARMLESS = 0.05  # nats


def is_sorted_by_class(labels: np.ndarray | None, parts: np.ndarray, mixed: int = 1) -> bool:
    """Whether `mixed` parts at a time fail to stand for the whole. A part of -1 counts only towards the whole.

    By the G-test's divergence of the parts from the whole, less twice what chance would give.
    """
    if labels is None or labels.ndim > 1 or labels.dtype.kind not in "iu" or (labels == NO_CLASS).all():
        return False
    shares = np.bincount(labels[labels != NO_CLASS]) / np.count_nonzero(labels != NO_CLASS)
    counted = (labels != NO_CLASS) & (parts >= 0)
    pairs, counts = np.unique(parts[counted].astype(np.int64) * len(shares) + labels[counted], return_counts=True)
    sizes = np.bincount(parts[counted])
    statistic = 2 * (counts * np.log(counts / (sizes[pairs // len(shares)] * shares[pairs % len(shares)]))).sum()
    chance = 2 * np.count_nonzero(sizes) * (np.count_nonzero(shares) - 1) + 20
    return bool(statistic - chance > 2 * counted.sum() * _HARMLESS * mixed)
