"""Seeded choices of images that respect the classes."""

import numpy as np

from data_pipeline.image_set import ImageSet
from util.errors import UsageError


def hold_out(images: ImageSet, share: float, seed: int) -> tuple[ImageSet, ImageSet]:
    """Splits into (train, val), taking `share` of each class to within one image.

    Every class keeps a training image, and at least one image is held out if there are two. Only where each class
    has a single image can these not both hold; one of them is then held out.
    """
    held = held_out_indices(images, share, seed)
    return images.subset(np.setdiff1d(np.arange(len(images)), held)), images.subset(held)


def held_out_indices(images: ImageSet, share: float, seed: int) -> np.ndarray:
    if not 0 < share < 1:
        raise UsageError(f"--val_share must lie between 0 and 1, not {share}")
    labels = np.zeros(len(images), np.int64) if images.labels is None else images.labels
    order, rank, size = _shuffle_within_classes(labels, seed)
    spare = rank < size - 1
    count = min(max(round(share * len(images)), 1), max(int(spare.sum()), 1), max(len(images) - 1, 0))
    # First each class's whole images, then its last fraction of one, the largest fractions first.
    surplus = np.where(spare, rank - share * size, np.inf)
    return np.sort(order[np.argsort(surplus, kind="stable")[:count]])


def sample_indices(size: int, count: int) -> np.ndarray:
    """A fixed sample, in order. The first `count` of a folder would all be of its first classes."""
    return np.sort(np.random.default_rng(0).permutation(size)[:count])


def balanced_indices(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` sorted indices, as many of each class as of any other until a class runs out."""
    if not 0 <= count <= len(labels):
        raise UsageError(f"cannot take {count:,} images from a set of {len(labels):,}")
    order, rank, _ = _shuffle_within_classes(labels, seed)
    return np.sort(order[np.argsort(rank, kind="stable")[:count]])


def drawn_by_share(shares: np.ndarray, seed: int) -> np.ndarray:
    """As many indices as there are shares. Each comes as often as its share says, rounded up or down by chance."""
    generator = np.random.default_rng(seed)
    order = np.lexsort((generator.random(len(shares)), shares))  # a class together, so that its total is as exact
    ends = np.cumsum(shares[order]) * (len(shares) / shares.sum())
    return order[np.searchsorted(ends, np.arange(len(shares)) + generator.random()).clip(max=len(shares) - 1)]


def _shuffle_within_classes(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A random order of the images and, in that order, each one's rank within its class and that class's size."""
    order = np.random.default_rng(seed).permutation(len(labels))
    _, classes, sizes = np.unique(labels[order], return_inverse=True, return_counts=True)
    rank = np.empty(len(labels), np.int64)
    rank[np.argsort(classes, kind="stable")] = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return order, rank, sizes[classes]
