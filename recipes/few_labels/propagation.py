"""Label propagation (Zhou et al. 2004): labels flow to unlabelled images along a graph of nearest neighbours."""

from typing import Any

import numpy as np
import torch

from util import misc

Graph = Any  # SciPy's sparse [images, images]
NEIGHBOURS = 10
_BLOCK_VALUES = 1 << 24  # cosines at a time, so that no N×N matrix is ever held
_SHARE_NOISE = 0.25  # by how much chance moves the logarithm of a class's share, at about ten labels for each
_MAX_TILT = 1.5


def neighbour_graph(features: np.ndarray) -> Graph:
    """Of rows of length 1. An edge weighs its cosine cubed, and the matrix is D^-½ (W + Wᵀ) D^-½."""
    from scipy import sparse

    count, neighbours = len(features), min(NEIGHBOURS, len(features) - 1)
    rows, step = torch.from_numpy(features).to(misc.backend().device), max(64, _BLOCK_VALUES // count)
    cosines, nearest = np.empty((count, neighbours), np.float32), np.empty((count, neighbours), np.int64)
    buffer = rows.new_empty(min(step, count), count)
    for start in range(0, count, step):
        block = torch.mm(rows[start : start + step], rows.T, out=buffer[: min(step, count - start)])
        block.diagonal(start).fill_(-2)  # no image is its own neighbour
        found = block.topk(neighbours, sorted=False)
        cosines[start : start + step], nearest[start : start + step] = found.values.cpu(), found.indices.cpu()
    edges = cosines.clip(min=1e-3).ravel() ** 3, nearest.ravel(), np.arange(count + 1) * neighbours
    weights = sparse.csr_array(edges, shape=(count, count))
    weights = weights + weights.T
    scale = sparse.diags_array(weights.sum(axis=1) ** -0.5)
    return (scale @ weights @ scale).tocsr()


def spread(graph: Graph, sources: np.ndarray, reach: float, steps: int) -> np.ndarray:
    """The first terms of (I - reach × graph)⁻¹ sources."""
    found = sources
    for _ in range(steps):
        found = reach * (graph @ found) + sources
    return found


def smoothed(graph: Graph, values: np.ndarray, reach: float, steps: int) -> np.ndarray:
    """Each row becomes a weighted mean of itself and the rows around it."""
    return spread(graph, values, reach, steps) / spread(graph, np.ones((len(values), 1), np.float32), reach, steps)


def class_shares(graph: Graph, rows: np.ndarray, one_hot: np.ndarray) -> np.ndarray:
    """[images, classes]: where each image's labels come from. An image that none reaches has zeros.

    Each class sends out the same amount, since the number of its labels says little about its size.
    """
    sources = np.zeros((graph.shape[0], one_hot.shape[1]), np.float32)
    sources[rows] = one_hot / one_hot.sum(axis=0).clip(min=1)
    arrived = spread(graph, sources, reach=0.9, steps=20)
    return arrived / (arrived.sum(axis=1, keepdims=True) + 1e-30)


def without_chance_differences(shares: np.ndarray, labels_by_class: np.ndarray) -> np.ndarray:
    """Tilts close calls toward classes of equal size, but only as far as chance can explain their differences.

    This is James and Stein's shrinkage. Classes of plainly different sizes keep them, and so does any clear case.
    """
    known = np.flatnonzero(labels_by_class)
    if len(known) < 4:
        return shares
    sizes = np.log(np.bincount(shares.argmax(axis=1), minlength=len(labels_by_class))[known] / len(shares) + 1e-4)
    noise = _SHARE_NOISE**2 * min(1, 10 / labels_by_class[known].mean())
    wanted = np.exp((sizes - sizes.mean()) * max(0, 1 - noise / (sizes.var() + 1e-12)))
    sharp, tilt = shares[:, known] ** 8, np.ones(len(labels_by_class), np.float32)  # a smooth stand-in for argmax
    for _ in range(15):
        weights = tilt[known] ** 8
        taken = weights * (1 / (sharp @ weights + 1e-30) @ sharp) / len(shares)
        tilt[known] = (tilt[known] * (wanted / wanted.sum() / (taken + 1e-4)) ** 0.15).clip(1 / _MAX_TILT, _MAX_TILT)
    return shares * tilt
