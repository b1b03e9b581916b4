"""From a head's scores to probabilities that mean what they say."""

import numpy as np
import torch

_COLDEST, _WARMEST = 0.01, 10.0  # for scores of about 0 to 1


def fit_temperature(scores: np.ndarray, one_hot: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The likeliest one. As Platt (1999) has it, targets are doubted a little: no mistake in 40 is not certainty."""
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    doubt = 0.5 / (len(scores) + 1)
    targets = one_hot * (1 - doubt) + (1 - one_hot) * doubt / max(1, scores.shape[1] - 1)

    def loss(logarithm: float) -> float:
        return -np.average((targets * log_softmax(scores / np.exp(logarithm), axis=1)).sum(axis=1), weights=weights)

    bounds = np.log([_COLDEST, _WARMEST])
    return float(np.exp(minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 1e-3}).x))


def confidence(scores: np.ndarray, temperature: float) -> np.ndarray:
    return torch.from_numpy(scores / temperature).softmax(dim=1).amax(dim=1).numpy()


def temperature_for(scores: np.ndarray, accuracy: float) -> float:
    """The one at which the mean confidence is this share."""
    from scipy.optimize import brentq

    def excess(temperature: float) -> float:
        return float(confidence(scores, temperature).mean()) - accuracy

    if excess(_COLDEST) <= 0 or excess(_WARMEST) >= 0:
        return _COLDEST if excess(_COLDEST) <= 0 else _WARMEST
    return float(brentq(excess, _COLDEST, _WARMEST, xtol=1e-4))


def fit_sigmoids(scores: np.ndarray, many_hot: np.ndarray) -> tuple[float, float]:
    """The slope and the offset of Platt's scaling. All classes share them, since each has too few labels."""
    from sklearn.linear_model import LogisticRegression

    values, truth = np.r_[scores.ravel(), 0, 1], np.r_[many_hot.ravel(), 0, 1]  # both kinds must be there
    fitted = LogisticRegression(C=100).fit(values[:, None], truth)
    return float(fitted.coef_[0, 0]), float(fitted.intercept_[0])
