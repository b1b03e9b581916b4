"""Makes cosines between frozen features meaningful: a few directions of large variance would otherwise decide them."""

import numpy as np
import torch

from models.ensemble import Whitening

_FITTED_IMAGES = 4000


def fit_whitening(features: np.ndarray, components: int) -> Whitening:
    """Standardises, keeps the principal components, and divides each by the root of its singular value.

    The root goes half of the way to equal variances, and so spares the faint directions, which are mostly noise.
    The last quarter of the images takes no part, so that it shows how new ones will fare.
    """
    from sklearn.utils.extmath import randomized_svd

    sample = features[: min(_FITTED_IMAGES, max(200, len(features) * 3 // 4))]
    mean, deviation = sample.mean(axis=0), sample.std(axis=0)
    deviation += 0.01 * deviation.mean() + 1e-12  # a feature may be constant
    count = max(1, min(components, len(sample) - 1, sample.shape[1]))
    _, singular, directions = randomized_svd((sample - mean) / deviation, count, n_iter=3, random_state=0)
    matrix = directions.T / np.sqrt(singular + 1e-3 * singular[0] + 1e-12) / deviation[:, None]
    whitening = Whitening(*matrix.shape)
    whitening.mean.copy_(torch.from_numpy(mean))
    whitening.matrix.copy_(torch.from_numpy(matrix))
    return whitening
