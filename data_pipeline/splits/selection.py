"""Seeded choices of images that respect the classes."""

import numpy as np

from util.errors import UsageError

_OTHER_GROUPS = "Name other groups with --group_column, or give --ignore_groups in its place"


def held_out_indices(labels: np.ndarray, share: float) -> np.ndarray:
    """The first `share` of each class, to within one image, of labels that are in a random order.

    Every class keeps a training image, and at least one image is held out if there are two. Only where each class
    has a single image can these not both hold; one of them is then held out.
    """
    rank, size = _ranks_within_classes(labels)
    spare = rank < size - 1
    count = min(max(round(share * len(labels)), 1), max(int(spare.sum()), 1), max(len(labels) - 1, 0))
    # First each class's whole images, then its last fraction of one, the largest fractions first.
    surplus = np.where(spare, rank - share * size, np.inf)
    return np.sort(np.argsort(surplus, kind="stable")[:count])


def held_out_groups(groups: np.ndarray, labels: np.ndarray, share: float) -> np.ndarray:
    """The indices of whole groups that come near `share` of each class. Every class keeps a training image.

    The groups are tried in the order of their numbers, which is a random one.
    """
    names, numbers = np.unique(groups, return_inverse=True)
    if len(names) < 2:
        raise UsageError(f"all the images are of one group, so none can be held out. {_OTHER_GROUPS}")
    members = np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])
    makeup = [np.unique(labels[images], return_counts=True) for images in members]
    sizes = np.bincount(labels)
    held, is_taken = np.zeros_like(sizes), np.zeros(len(names), bool)

    def harm(group: int) -> float:
        """How much further from their share the classes would be with this group."""
        classes, counts = makeup[group]
        if is_taken[group] or (held[classes] + counts == sizes[classes]).any():
            return np.inf
        excess = held[classes] - share * sizes[classes]
        return float((((excess + counts) ** 2 - excess**2) / sizes[classes]).sum())

    def take(group: int) -> None:
        is_taken[group] = True
        held[makeup[group][0]] += makeup[group][1]

    for group in range(len(names)):
        if harm(group) < 0:
            take(group)
    for label in np.flatnonzero((held == 0) & (sizes > 0)):  # a rare class is scored too, where a group can be spared
        best = min(np.unique(numbers[labels == label]).tolist(), key=harm)
        if not held[label] and harm(best) < np.inf and (not held.any() or share * sizes[label] >= 0.5):
            take(best)
    if not held.any():
        raise UsageError(f"no group can be held out, since each has all the images of a class. {_OTHER_GROUPS}")
    return np.flatnonzero(is_taken[numbers])


def sample_indices(size: int, count: int) -> np.ndarray:
    """A fixed sample, in order. The first `count` of a folder would all be of its first classes."""
    return np.sort(np.random.default_rng(0).permutation(size)[:count])


def balanced_indices(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` sorted indices, as many of each class as of any other until a class runs out."""
    if not 0 <= count <= len(labels):
        raise UsageError(f"cannot take {count:,} images from a set of {len(labels):,}")
    order = np.random.default_rng(seed).permutation(len(labels))
    rank, _ = _ranks_within_classes(labels[order])
    return np.sort(order[np.argsort(rank, kind="stable")[:count]])


def drawn_by_share(shares: np.ndarray, seed: int) -> np.ndarray:
    """As many indices as there are shares. Each comes as often as its share says, rounded up or down by chance."""
    generator = np.random.default_rng(seed)
    order = np.lexsort((generator.random(len(shares)), shares))  # a class together, so that its total is as exact
    ends = np.cumsum(shares[order]) * (len(shares) / shares.sum())
    return order[np.searchsorted(ends, np.arange(len(shares)) + generator.random()).clip(max=len(shares) - 1)]


def _ranks_within_classes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's rank within its class, and that class's size."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    rank = np.empty(len(labels), np.int64)
    rank[np.argsort(classes, kind="stable")] = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return rank, sizes[classes]
