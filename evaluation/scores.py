"""Scores of generated images against real ones, each with a record of how it was measured."""

import hashlib
import math
import random
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resized_crop

from data_pipeline.image_set import ImageSet
from data_pipeline.images import UnreadableImage
from evaluation.distances import Gaussian, frechet_distance, inception_score, kernel_distance, precision_and_recall
from evaluation.extractors import load_extractor
from util.cache import cache_folder
from util.errors import RunError, UsageError

BATCH_BYTES = 2**26  # Inception takes images at full size, and a batch of photographs could fill the device


@dataclass(frozen=True)
class _Reference:
    features: Tensor  # [images, dimensions]
    gaussian: Gaussian
    left_out: list[str]


class Scorer:
    """Scores any number of generated sets against one real set, whose features are computed once and cached.

    `size` (height, width) first crops and resizes the real images to what the generator was trained on, and
    `max_real` takes a seeded subset of them. No global random state is changed.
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
    ) -> None:
        self.seed = seed % 2**32  # what NumPy accepts
        if max_real is not None and max_real < len(real):
            real = real.subset(np.sort(np.random.default_rng(self.seed).permutation(len(real))[: max(0, max_real)]))
        _check_scorable(real, "real")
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

    def score(self, fake: ImageSet) -> dict[str, Any]:
        """The scores and how they were measured, flat and ready for JSON."""
        _check_scorable(fake, "generated")
        with _random_state_kept():
            real, images = self._reference, _Reader(fake, "generated")
            outputs = self._extract(images)
            scores = self._compare(real, outputs)

        (real_samples, dimensions), fake_samples = real.features.shape, len(outputs["features"])
        cautions = [
            f"{samples} {kind} images are too few for {dimensions} feature dimensions: the Fréchet distance is "
            "biased upwards, so compare it only at equal sample counts"
            for kind, samples in (("real", real_samples), ("generated", fake_samples))
            if samples <= dimensions
        ]
        if left_out := real.left_out + images.left_out:
            cautions.append(f"unreadable images were left out: {len(left_out)}, the first being {left_out[0]}")
        for caution in cautions:
            warnings.warn(caution, stacklevel=2)
        return scores | {
            "extractor": self.extractor,
            "weights": self.network.source,
            "resizing": self.resizing,
            "real_samples": real_samples,
            "fake_samples": fake_samples,
            "real_split": self.real_split,
            "left_out": left_out,
            "warnings": cautions,
        }

    def _compare(self, real: _Reference, outputs: dict[str, Tensor]) -> dict[str, Any]:
        fake = outputs["features"]
        scores = {self.distance_key: frechet_distance(real.gaussian, Gaussian.fit(fake))}
        kid = kernel_distance(real.features, fake, seed=self.seed)
        if self.extractor == "inception":
            scores["kid"], scores["kid_std"] = kid
            scores["inception_score"], scores["inception_score_std"] = inception_score(
                outputs["logits"], seed=self.seed
            )
        else:
            scores["dinov2_kid"], scores["dinov2_kid_std"] = kid
            scores["dinov2_precision"], scores["dinov2_recall"] = precision_and_recall(real.features, fake)
        if broken := [name for name, value in scores.items() if not math.isfinite(value)]:
            raise RunError(f"{broken[0]} is not finite: check the extractor's weights, {self.network.source}")
        return scores

    @cached_property
    def _reference(self) -> _Reference:
        images = _Reader(self.real, "real", self.size)
        for _ in images:  # a first pass for the digest: reading costs little beside the network
            pass
        try:
            with self._cache_file(images).open("rb") as file:
                features = torch.from_numpy(np.load(file)["features"])
        except Exception:  # absent, or damaged in any way: the archive has a checksum
            features = self._extract(images)["features"]
            _save(self._cache_file(images), features)  # named after this pass, in case a file has just changed
        return _Reference(features, Gaussian.fit(features), images.left_out)

    def _cache_file(self, images: "_Reader") -> Path:
        key = hashlib.sha256(self._cache_key + images.digest).hexdigest()[:32]
        return (self.cache_dir or cache_folder() / "features") / f"{self.extractor}-{key}.npz"

    @torch.no_grad()
    def _extract(self, images: "_Reader") -> dict[str, Tensor]:
        parts = []
        for batch in _batches(map(self.network.prepare, images), self.batch_size):
            with torch.autocast(self.device.type, enabled=False):  # a score must not depend on training's precision
                part = {name: output.cpu() for name, output in self.network(batch.to(self.device)).items()}
            if not all(output.isfinite().all() for output in part.values()):
                raise RunError(
                    f"the features of the {images.kind} images are not finite: "
                    f"check the extractor's weights, {self.network.source}"
                )
            parts.append(part)
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class _Reader:
    """A set's readable images, in RGB. After a pass, `digest` covers their pixels and `left_out` names the rest."""

    def __init__(self, images: ImageSet, kind: str, size: tuple[int, int] | None = None) -> None:
        self.images, self.kind, self.size = images, kind, size

    def __iter__(self) -> Iterator[Tensor]:
        digest, left_out = hashlib.sha256(), []
        for index in range(len(self.images)):
            try:
                image = self.images.read(index, self.size).cpu()
            except UnreadableImage:
                left_out.append(self.images.name(index))
                continue
            if self.size:
                image = _centre_crop(image, self.size)
            digest.update(repr(tuple(image.shape)).encode() + image.numpy().tobytes())
            yield image.expand(3, -1, -1)
        if len(self.images) - len(left_out) < 2:
            raise UsageError(
                f"scoring needs at least 2 {self.kind} images, and {len(left_out)} of the {len(self.images)} "
                f"cannot be read, the first being {left_out[0]}"
            )
        self.digest, self.left_out = digest.digest(), left_out


def _check_scorable(images: ImageSet, kind: str) -> None:
    if len(images) < 2:
        raise UsageError(f"scoring needs at least 2 {kind} images, and got {len(images)}")
    if images.channels not in (1, 3):
        raise UsageError(
            f"the {kind} images have {images.channels} channels, as in {images.name(0)}; "
            "only grey (1) and RGB (3) images can be scored"
        )


def _centre_crop(image: Tensor, size: tuple[int, int]) -> Tensor:
    """The largest central box of the proportions of `size`, resized to it."""
    _, height, width = image.shape
    scale = min(height / size[0], width / size[1])
    rows, columns = (max(1, round(side * scale)) for side in size)
    top, left = (height - rows) // 2, (width - columns) // 2
    return resized_crop(image, top, left, rows, columns, list(size), InterpolationMode.BICUBIC, antialias=True)


def _batches(images: Iterable[Tensor], batch_size: int) -> Iterator[Tensor]:
    """Stacks runs of images that share a shape."""
    run: list[Tensor] = []
    for image in images:
        if run and (image.shape != run[0].shape or len(run) >= batch_size or len(run) * image.numel() >= BATCH_BYTES):
            yield torch.stack(run)
            run = []
        run.append(image)
    if run:
        yield torch.stack(run)


def _save(path: Path, features: Tensor) -> None:
    """All of the file or none of it. A cache that cannot be written only costs time."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                np.savez(file, features=features.numpy())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):  # nothing here draws on an accelerator
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
