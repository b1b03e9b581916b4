"""Which images are most worth a label."""

import numpy as np

from recipes.few_labels.labels import Labels
from recipes.few_labels.learners import FeatureSpace, Probe, softened
from recipes.few_labels.propagation import smoothed

_CANDIDATES = 6  # for each image that is wanted, once there are labels
_MAX_CLUSTERS, _MAX_CLUSTERED = 5000, 20_000


def most_worth_labelling(space: FeatureSpace, labels: Labels, count: int, seed: int) -> np.ndarray:
    """The rows of `count` unlabelled images, the most useful first."""
    unlabelled = np.setdiff1d(np.arange(len(space)), labels.rows)
    unlabelled = unlabelled[: max(_MAX_CLUSTERED, 10 * count)]  # a random sample, as every first part of a pool is
    features = _smoothed(space, unlabelled)
    if not len(labels):
        return unlabelled[typical(features, count, seed)]
    clusters = min(len(unlabelled), max(count, min(_MAX_CLUSTERS, _CANDIDATES * count + len(labels))))
    places = typical(features, clusters, seed)
    return unlabelled[places[_least_like_the_labels(space, features[places], unlabelled[places], labels, count)]]


def _smoothed(space: FeatureSpace, rows: np.ndarray) -> np.ndarray:
    """Smoothing draws each cluster together. The rows have length 1."""
    features = np.empty((len(rows), space.width), np.float32)
    for start in range(0, space.width, 16):
        columns = slice(start, start + 16)
        features[:, columns] = smoothed(space.graph, space.features[:, columns], 0.5, steps=2)[rows]
    features /= np.sqrt(np.einsum("ij,ij->i", features, features))[:, None] + 1e-12
    return features


def typical(features: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The image nearest to the centre of each of `count` clusters, the largest cluster first."""
    from sklearn.cluster import KMeans, MiniBatchKMeans

    if count >= len(features):
        return np.arange(len(features))
    method = KMeans if count * len(features) < 5e6 else MiniBatchKMeans
    clusters = method(count, n_init=1, max_iter=30, random_state=seed % 2**32).fit(features)
    is_free, chosen = np.ones(len(features), bool), []
    for cluster in np.argsort(-np.bincount(clusters.labels_, minlength=count), kind="stable"):
        members = np.flatnonzero((clusters.labels_ == cluster) & is_free)
        members = members if len(members) else np.flatnonzero(is_free)
        chosen.append(members[(features[members] @ clusters.cluster_centers_[cluster]).argmax()])
        is_free[chosen[-1]] = False
    return np.array(chosen)


def _least_like_the_labels(
    space: FeatureSpace, own: np.ndarray, candidates: np.ndarray, labels: Labels, count: int
) -> np.ndarray:
    """One at a time. A missing class lies far from every label, and a rare one has few labels or is in doubt."""
    blocks = np.array_split(_smoothed(space, labels.rows), -(-len(labels) // 4096))
    distances = 1 - np.max([(own @ block.T).max(axis=1) for block in blocks], axis=0)
    doubt, likeliest, counts = np.ones(len(own)), np.zeros(len(own), np.int64), np.ones(1)
    if labels.kind == "classes":
        shares = softened(Probe()(space, labels).scores[candidates])
        doubt, likeliest, counts = 1.25 - shares.max(axis=1), shares.argmax(axis=1), labels.targets.sum(axis=0) + 1
    chosen: list[int] = []
    for _ in range(count):
        usefulness = distances * doubt / np.sqrt(counts[likeliest])
        usefulness[chosen] = -np.inf
        chosen.append(best := int(usefulness.argmax()))
        counts[likeliest[best]] += 1
        distances = np.minimum(distances, 1 - own @ own[best])
    return np.array(chosen)
