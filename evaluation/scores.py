"""Scores of generated images against real ones, each with a record of how it was measured."""

import hashlib
import math
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from data_pipeline.image_set import ImageSet
from evaluation.distances import Gaussian, frechet_distance, inception_score, kernel_distance, precision_and_recall
from evaluation.extractors import load_extractor
from evaluation.features import Features, digest, extract
from evaluation.shares import shared_out
from util import misc
from util.cache import cache_folder
from util.errors import RunError, UsageError
from util.files import write_arrays

_T = TypeVar("_T")
_Subsets = Callable[[np.ndarray], ImageSet]  # the images at those indices


@dataclass(frozen=True)
class _Reference:
    features: Tensor  # [images, dimensions]
    gaussian: Gaussian
    left_out: list[str]


class Scorer:
    """Scores any number of generated sets against one real set, whose features are computed once and cached.

    `size` (height, width) first crops and resizes the real images to what the generator was trained on, and
    `max_real` takes a seeded subset of them. With `on_all_ranks` every rank must score, and each takes a share of the
    images. No global random state is changed.
    """

    def __init__(
        self,
        extractor: str,
        real: ImageSet,
        *,
        real_split: str,
        device: torch.device,
        weights: str | None = None,
        max_real: int | None = None,
        size: tuple[int, int] | None = None,
        cache_dir: Path | None = None,
        batch_size: int = 32,
        seed: int = 0,
        on_all_ranks: bool = False,
    ) -> None:
        self.seed = seed % 2**32  # what NumPy accepts
        if max_real is not None and max_real < len(real):
            real = real.subset(np.sort(np.random.default_rng(self.seed).permutation(len(real))[: max(0, max_real)]))
        _check_count(len(real), "real")
        _check_pixels(real, "real")
        self.extractor, self.real, self.real_split, self.size = extractor, real, real_split, size
        self.device, self.batch_size, self.cache_dir = device, batch_size, cache_dir
        self.distance_key = "fid" if extractor == "inception" else "dinov2_distance"
        with _random_state_kept():  # layers are initialised at random before their weights are loaded
            network = load_extractor(extractor, weights)
        self.resizing = network.resizing
        if size:
            self.resizing = f"real images centre-cropped and resized to {size[0]}×{size[1]}; all {network.resizing}"
        self._cache_key = network.fingerprint() + self.resizing.encode()
        self.network = network.to(device)
        self._on_all_ranks = on_all_ranks
        self._reference: _Reference | None = None  # only the master has it

    def score(self, fake: ImageSet) -> dict[str, Any]:
        """The scores and how they were measured, flat and ready for JSON."""
        record = self.record(len(fake), fake.subset)
        for caution in record["warnings"]:
            warnings.warn(caution, stacklevel=2)
        return record

    def record(self, count: int, fake: _Subsets) -> dict[str, Any]:
        """`score` of `count` images, where `fake(indices)` makes those that this rank needs. It raises no warning."""
        _check_count(count, "generated")
        with _random_state_kept():
            if self._on_master(lambda: self._reference is None):
                self._load_reference()
            found = self._pass(count, fake, "generated", self._extract)
            return self._on_master(lambda: self._compare(found))

    def _compare(self, found: Features) -> dict[str, Any]:
        real, fake = self._reference, found["features"]
        assert real is not None
        scores = {self.distance_key: frechet_distance(real.gaussian, Gaussian.fit(fake))}
        kid = kernel_distance(real.features, fake, seed=self.seed)
        if self.extractor == "inception":
            scores["kid"], scores["kid_std"] = kid
            scores["inception_score"], scores["inception_score_std"] = inception_score(found["logits"], seed=self.seed)
        else:
            scores["dinov2_kid"], scores["dinov2_kid_std"] = kid
            scores["dinov2_precision"], scores["dinov2_recall"] = precision_and_recall(real.features, fake)
        if broken := [name for name, value in scores.items() if not math.isfinite(value)]:
            raise RunError(f"{broken[0]} is not finite: check the extractor's weights, {self.network.source}")

        cautions = [
            f"{samples} {kind} images are too few for {dimensions} feature dimensions: the Fréchet distance is "
            "biased upwards, so compare it only at equal sample counts"
            for kind, (samples, dimensions) in (("real", real.features.shape), ("generated", fake.shape))
            if samples <= dimensions
        ]
        if left_out := real.left_out + found.left_out:
            cautions.append(f"unreadable images were left out: {len(left_out)}, the first being {left_out[0]}")
        return scores | {
            "extractor": self.extractor,
            "weights": self.network.source,
            "resizing": self.resizing,
            "real_samples": len(real.features),
            "fake_samples": len(fake),
            "real_split": self.real_split,
            "left_out": left_out,
            "warnings": cautions,
        }

    def _load_reference(self) -> None:
        def from_cache() -> bool:
            with suppress(Exception), self._cache_file(found).open("rb") as file:  # absent, or fails its checksum
                features = torch.from_numpy(np.load(file)["features"])
                self._reference = _Reference(features, Gaussian.fit(features), found.left_out)
            return self._reference is not None

        def to_cache() -> None:
            features = found["features"]
            with suppress(OSError):  # a cache that cannot be written only costs time
                # It is named after this pass, in case a file has just changed.
                write_arrays(self._cache_file(found), {"features": features.numpy()})
            self._reference = _Reference(features, Gaussian.fit(features), found.left_out)

        real = len(self.real), self.real.subset, "real"
        found = self._pass(*real, lambda images: digest(images, self.size))
        if not self._on_master(from_cache):
            found = self._pass(*real, lambda images: self._extract(images, self.size))
            self._on_master(to_cache)

    def _cache_file(self, found: Features) -> Path:
        key = hashlib.sha256(self._cache_key + b"".join(found.digests)).hexdigest()[:32]
        return (self.cache_dir or cache_folder() / "features") / f"{self.extractor}-{key}.npz"

    def _extract(self, images: ImageSet, size: tuple[int, int] | None = None) -> Features:
        return extract(images, size, self.network, self.device, self.batch_size)

    def _pass(self, count: int, subset: _Subsets, kind: str, read: Callable[[ImageSet], Features]) -> Features:
        def work(indices: np.ndarray) -> Features:
            images = subset(indices)
            _check_pixels(images, kind)
            return read(images)

        found = sum(shared_out(count, work), Features()) if self._on_all_ranks else work(np.arange(count))
        if len(found.digests) < 2:
            raise UsageError(
                f"scoring needs at least 2 {kind} images, and {len(found.left_out)} of the {count} "
                f"cannot be read, the first being {found.left_out[0]}"
            )
        if not all(output.isfinite().all() for batch in found.outputs for output in batch.values()):
            raise RunError(
                f"the features of the {kind} images are not finite: "
                f"check the extractor's weights, {self.network.source}"
            )
        return found

    def _on_master(self, action: Callable[[], _T]) -> _T:
        return misc.on_master(action) if self._on_all_ranks else action()


def _check_count(count: int, kind: str) -> None:
    if count < 2:
        raise UsageError(f"scoring needs at least 2 {kind} images, and got {count}")


def _check_pixels(images: ImageSet, kind: str) -> None:
    if images.is_high_bit_depth:
        raise UsageError(f"the {kind} images are open at full precision, and only 8-bit images can be scored")
    if images.channels not in (1, 3):
        raise UsageError(
            f"the {kind} images have {images.channels} channels, as in {images.name(0)}; "
            "only grey (1) and RGB (3) images can be scored"
        )


@contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):  # nothing here draws on an accelerator
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
