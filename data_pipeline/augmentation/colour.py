"""timm's RandAugment and colour jitter, seeded for each sample and applied to any number of channels."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from data_pipeline.augmentation import float_colour
from data_pipeline.draws import Draws
from data_pipeline.normalisation import LEVELS_PER_DEVIATION, MID_GREY
from data_pipeline.views import Size, View
from util.errors import UsageError
from util.process_state import GLOBAL_GENERATORS, random_state_kept


@dataclass(frozen=True)
class ColourView(View):
    """`crop`, and then the policy if there is one, or else the jitter, as in timm."""

    crop: View
    policy: str | None
    jitter: float | None
    mean: tuple[float, ...]

    def __post_init__(self) -> None:
        self._transform(0)  # a bad policy fails now, not in a worker

    def source_sizes(self, draws: Draws) -> Sequence[Size | None]:
        return self.crop.source_sizes(draws)

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        return self._coloured(self.crop(images, draws), draws)

    def each(self, images: Sequence[Tensor], draws: Draws) -> Tensor:
        return self._coloured(self.crop.each(images, draws), draws)

    def _coloured(self, crops: Tensor, draws: Draws) -> Tensor:
        pixels = crops.permute(0, 2, 3, 1).numpy()
        augment = self._augment_floats if crops.is_floating_point() else self._augment
        with GLOBAL_GENERATORS, random_state_kept():  # timm draws from Python's and NumPy's
            seeds = draws.bits("colour")[:, 0] % 2**32
            augmented = [augment(image, int(seed)) for image, seed in zip(pixels, seeds, strict=True)]
        return torch.from_numpy(np.stack(augmented)).permute(0, 3, 1, 2)

    def _augment(self, image: np.ndarray, seed: int) -> np.ndarray:
        # Other channel counts pass as grey planes under one seed, so that all of them move together.
        planes = [image] if image.shape[2] == 3 else list(np.moveaxis(image, 2, 0))
        results = []
        for channel, plane in enumerate(planes):
            random.seed(seed)
            np.random.seed(seed)
            results.append(np.asarray(self._transform(channel)(Image.fromarray(np.ascontiguousarray(plane)))))
        return np.dstack(results)

    def _augment_floats(self, image: np.ndarray, seed: int) -> np.ndarray:
        random.seed(seed)
        np.random.seed(seed)
        levels = image * LEVELS_PER_DEVIATION + MID_GREY
        if self.policy:
            levels = _float_policy(self.policy, min(self.size))(levels)
        else:
            for enhance in random.sample([float_colour.brightness, float_colour.contrast, float_colour.color], 3):
                levels = enhance(levels, self._jitter_factor())
        return ((levels - MID_GREY) / LEVELS_PER_DEVIATION).astype(np.float32)

    def _transform(self, channel: int) -> Callable[[Image.Image], Image.Image]:
        if not self.policy:
            return self._jittered
        fill = tuple(round(255 * value) for value in self.mean)
        return _policy(self.policy, min(self.size), fill if len(fill) == 3 else fill[channel])

    def _jittered(self, image: Image.Image) -> Image.Image:
        for kind in random.sample([ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color], 3):
            image = kind(image).enhance(self._jitter_factor())
        return image

    def _jitter_factor(self) -> float:
        strength = self.jitter or 0
        return random.uniform(max(0, 1 - strength), 1 + strength)


@cache
def _float_policy(name: str, side: int) -> Callable[[np.ndarray], np.ndarray]:
    return float_colour.on_floats(_policy(name, side, 0))


@cache
def _policy(name: str, side: int, fill: int | tuple[int, ...]) -> Callable[[Image.Image], Image.Image]:
    from timm.data import auto_augment

    settings = {"translate_const": int(side * 0.45), "img_mean": fill, "interpolation": Image.Resampling.BICUBIC}
    makers = {"rand": auto_augment.rand_augment_transform, "augmix": auto_augment.augment_and_mix_transform}
    try:
        return makers.get(name.split("-")[0], auto_augment.auto_augment_transform)(name, settings)
    except (AssertionError, ValueError, KeyError):
        raise UsageError(f'--aa "{name}" is not one of timm\'s policies, such as rand-m9-mstd0.5-inc1') from None
