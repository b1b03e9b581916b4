"""timm's augmentations for float [height, width, channels], since Pillow's own take only bytes.

Values are in Pillow's units, with black at 0 and white at 255, but are neither rounded nor clipped to that range.
"""

import copy
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from data_pipeline.decoding.rasters import LUMA
from data_pipeline.normalisation import MID_GREY

_GEOMETRIC = ("Rotate", "Shear", "Translate")


def on_floats(policy: Any) -> Callable[[np.ndarray], np.ndarray]:
    """One of timm's policies, which draws its operations and their strengths as ever."""
    policy = copy.deepcopy(policy)
    for operation in policy.ops if hasattr(policy, "ops") else [op for pair in policy.policy for op in pair]:
        if operation.name.startswith(_GEOMETRIC):
            operation.aug_fn = partial(_plane_by_plane, operation.aug_fn)
            operation.kwargs["fillcolor"] = MID_GREY
        else:
            operation.aug_fn, operation.kwargs = _OPERATIONS[operation.aug_fn.__name__], {}
    return partial(_augmix, policy) if hasattr(policy, "width") else policy


def brightness(image: np.ndarray, factor: float) -> np.ndarray:
    return image * factor


def contrast(image: np.ndarray, factor: float) -> np.ndarray:
    return _blend(_grey(image).mean(axis=(0, 1)), image, factor)


def color(image: np.ndarray, factor: float) -> np.ndarray:
    return _blend(_grey(image), image, factor)


def _sharpness(image: np.ndarray, factor: float) -> np.ndarray:
    smooth, (height, width) = image.copy(), image.shape[:2]
    around = sum(image[row : height - 2 + row, column : width - 2 + column] for row, column in np.ndindex(3, 3))
    smooth[1:-1, 1:-1] = (around + 4 * image[1:-1, 1:-1]) / 13  # Pillow's SMOOTH filter
    return _blend(smooth, image, factor)


def _auto_contrast(image: np.ndarray) -> np.ndarray:
    low, span = image.min(axis=(0, 1)), np.ptp(image, axis=(0, 1))
    return np.where(span > 0, (image - low) * 255 / np.where(span > 0, span, 1), image)


def _equalize(image: np.ndarray) -> np.ndarray:
    def by_rank(plane: np.ndarray) -> np.ndarray:
        darker = np.searchsorted(np.sort(plane, axis=None), plane)
        return darker * 255 / darker.max() if darker.any() else plane

    return np.dstack([by_rank(plane) for plane in np.moveaxis(image, 2, 0)])


def _posterize(image: np.ndarray, bits: int) -> np.ndarray:
    return image if bits >= 8 else image - image % 2 ** (8 - bits)


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    reach = min(int(3 * sigma) + 1, min(image.shape[:2]) - 1)
    planes = torch.from_numpy(image).permute(2, 0, 1)
    return functional.gaussian_blur(planes, [2 * reach + 1] * 2, [sigma] * 2).permute(1, 2, 0).numpy()


_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "brightness": brightness,
    "contrast": contrast,
    "color": color,
    "sharpness": _sharpness,
    "auto_contrast": _auto_contrast,
    "equalize": _equalize,
    "posterize": _posterize,
    "invert": lambda image: 255 - image,
    "solarize": lambda image, threshold: np.where(image < threshold, image, 255 - image),
    "solarize_add": lambda image, amount: np.where(image < 128, image + amount, image),
    "desaturate": lambda image, factor: color(image, min(max(1 - factor, 0), 1)),
    "gaussian_blur": _blur,
    "gaussian_blur_rand": lambda image, factor: _blur(image, random.uniform(0.1, 2 * factor)),
}


def _plane_by_plane(move: Callable[..., Image.Image], image: np.ndarray, amount: float, **settings: Any) -> np.ndarray:
    planes = np.moveaxis(image, 2, 0).astype(np.float32)
    return np.dstack([np.asarray(move(Image.fromarray(plane), amount, **settings)) for plane in planes])


def _augmix(policy: Any, image: np.ndarray) -> np.ndarray:
    """A few chains of operations, averaged and then blended with the original (Hendrycks et al. 2020)."""
    weights, share = np.random.dirichlet([policy.alpha] * policy.width), np.random.beta(policy.alpha, policy.alpha)
    chains = []
    for _ in weights:
        chain = image
        for operation in np.random.choice(policy.ops, policy.depth if policy.depth > 0 else np.random.randint(1, 4)):
            chain = operation(chain)
        chains.append(chain)
    return _blend(image, np.tensordot(weights, chains, axes=1), share)


def _grey(image: np.ndarray) -> np.ndarray:
    """Bands that are not RGB count as grey planes."""
    return (image @ LUMA)[..., None] if image.shape[2] == 3 else image


def _blend(start: np.ndarray, end: np.ndarray, share: float) -> np.ndarray:
    return start + (end - start) * share
