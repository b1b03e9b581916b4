"""Random numbers that depend on (seed, epoch, sample index) alone, and so not on batches, workers or ranks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from util.misc import derive_seed

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function (Steele et al. 2014)."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@dataclass(frozen=True)
class Draws:
    """The randomness of one batch. Each `purpose` is a stream of its own."""

    seed: int
    epoch: int
    indices: np.ndarray

    def bits(self, purpose: str, count: int = 1) -> np.ndarray:
        """uint64 [samples, count]."""
        key = np.uint64(derive_seed(self.seed, self.epoch, purpose))
        streams = _scramble(key + self.indices.astype(np.uint64) * _GOLDEN)
        return _scramble(streams[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)

    def uniform(self, purpose: str, count: int = 1) -> Tensor:
        """float64 [samples, count], in [0, 1)."""
        return torch.from_numpy((self.bits(purpose, count) >> np.uint64(11)) * 2.0**-53)

    def generator(self, purpose: str) -> np.random.Generator:
        """For what is drawn once for the whole batch."""
        return np.random.default_rng(self.bits(purpose)[0])
