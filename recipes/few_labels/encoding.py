"""The networks whose features are tried, and their features of a set of images, which are cached in pieces."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

import models
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.loaders import EvalLoader
from data_pipeline.normalisation import normalise
from data_pipeline.views import CentreView, Size
from evaluation.feature_cache import digest_of, read_outputs, write_outputs
from evaluation.inference import Outputs, collect, evaluating
from models import ImageConfig, ModelError
from models.descriptors import DescriptorsConfig
from models.ensemble import Member
from models.first_layer import first_layer_in_fp32
from models.formats.weights import Weights
from models.layers import layer_widths
from models.transfer import transfer
from recipes.few_labels.options import FitOptions
from recipes.few_labels.pool import MAX_SIDE, Pool
from recipes.teacher import channel_map
from training.placement import seeded
from util import misc
from util.errors import UsageError

PIECE = 500  # images in a file of the cache
_BATCH = 64
_SIDES = (84, 112, 168, MAX_SIDE)  # below the first, public networks lose more than they save


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    member: Member
    widths: list[int]  # of each layer's features
    is_pretrained: bool = False  # elsewhere, and then its features are cached
    is_trained_here: bool = False  # without labels

    @classmethod
    def of(cls, name: str, network: Any, pool: Pool, is_pretrained: bool = False) -> "Candidate":
        """A network that has no `source` takes the pool's normalisation."""
        member = Member(network.cpu(), pool.size, pool.images.channels)
        if hasattr(network, "source"):
            scale, shift = channel_map(network, pool.card)
            member.scale.copy_(scale), member.shift.copy_(shift)
        if pool.card.full_precision:
            first_layer_in_fp32(network)
        return cls(name, member.eval(), layer_widths(network), is_pretrained)

    @cached_property
    def key(self) -> bytes:
        return digest_of(misc.backend().fetch(self.member.state_dict()), self.member.network.config)

    def __str__(self) -> str:
        if not self.is_pretrained:
            return self.name
        height, width = self.member.network.config.input_size
        return f"{self.name} at {height if height == width else f'{height}×{width}'} pixels"


def descriptors(pool: Pool) -> list[Candidate]:
    size = tuple(min(max(side, 16), 64) for side in pool.size)
    found = []
    for name in ("texture", "layout"):
        config = DescriptorsConfig(describes=name, input_size=(size[0], size[1]), in_chans=pool.images.channels)
        found.append(Candidate.of(f"{name} descriptors", models.build(config), pool))
    return found


def _sizes_for(network: Any) -> list[Size]:
    """In its own shape, in whole patches, and no larger than its own size."""
    size, embedding = network.config.input_size, getattr(network, "patch_embed", None)
    patch = int(np.max(getattr(embedding, "patch_size", getattr(network.config, "patch_size", 1))))  # timm's, or ours
    own, sizes = min(*size, MAX_SIDE), []
    for shorter in (*(side for side in _SIDES if side < 0.8 * own), own):
        height, width = (math.ceil(round(side * shorter / min(size)) / patch) * patch for side in size)
        sizes.append((height, width))
    return list(dict.fromkeys(sizes))


class Pretrained:
    """A network at each of the sizes that may be worth trying, the smallest first."""

    def __init__(self, source: str, pool: Pool) -> None:
        self._network: Any = models.load(source)
        self.name, self._pool, self._built = str(self._network.source), pool, dict[Size, Candidate]()
        if not isinstance(config := self._network.config, ImageConfig):
            raise UsageError(f"{source} is a BigGAN, which takes no images")
        self.sizes = _sizes_for(self._network)
        try:
            self.at(0)
        except ModelError:  # it takes only its own
            self.sizes = [config.input_size]

    def at(self, level: int) -> Candidate:
        if (size := self.size_at(level)) not in self._built:
            stored = self._network
            network: Any = stored
            if size != stored.config.input_size:
                with seeded(0):
                    built: Any = models.build(replace(stored.config, input_size=size))
                network = built
                transfer(
                    Weights(stored.config, misc.backend().fetch(stored.state_dict()), stored.card, self.name), network
                )
                network.card, network.source = stored.card, self.name
            self._built[size] = Candidate.of(self.name, network, self._pool, is_pretrained=True)
        return self._built[size]

    def size_at(self, level: int) -> Size:
        return self.sizes[min(level, len(self.sizes) - 1)]


class PoolEncoder:
    """Gives candidates the pool's images, or others that were read alike."""

    def __init__(self, pool: Pool, options: FitOptions) -> None:
        self.pool, self.options, self._precision = pool, options, options.resolved_precision()
        self.unreadable: dict[str, None] = {}  # why, in order

    def pieces(
        self, candidates: Sequence[Candidate], images: ImageSet, digests: np.ndarray | None
    ) -> Iterator[tuple[np.ndarray, list[Tensor]]]:
        """Which of the images could be read, and each candidate's features of those. `digests` allow caching."""
        for start in range(0, len(images), PIECE):
            rows = np.arange(start, min(start + PIECE, len(images)))
            cached = [each for each in candidates if each.is_pretrained]
            files = {each: self._file(each, digests[rows]) for each in cached if digests is not None}
            found = {each: outputs for each, file in files.items() if (outputs := read_outputs(file))}
            if missing := [each for each in candidates if each not in found]:
                found |= dict(zip(missing, self._computed(missing, images.subset(rows)), strict=True))
            for each in files.keys() & missing:
                if not found[each].left_out:  # it may be readable next time
                    write_outputs(files[each], found[each])
            indices = min((outputs.indices for outputs in found.values()), key=len)
            values = [found[each].values[torch.isin(found[each].indices, indices)] for each in candidates]
            yield rows[indices.numpy()], values

    def encode(
        self,
        candidates: Sequence[Candidate],
        images: ImageSet,
        digests: np.ndarray | None = None,
        condense: Callable[[list[Tensor]], list[Tensor]] = list,
        on_piece: Callable[[int], None] = lambda done: None,
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """As `pieces`, for all at once. `condense` may shrink each piece's features before they are kept."""
        rows, kept, count = np.empty(len(images), np.int64), list[np.ndarray](), 0
        for number, (readable, values) in enumerate(self.pieces(candidates, images, digests), 1):
            values = condense(values)
            kept = kept or [np.empty((len(images), each.shape[1]), np.float32) for each in values]
            for whole, piece in zip([rows, *kept], [readable, *values], strict=True):
                whole[count : count + len(readable)] = piece
            count += len(readable)
            on_piece(min(number * PIECE, len(images)))
        return rows[:count], [each[:count] for each in kept]

    def cached(self, candidates: Sequence[Candidate], digests: np.ndarray) -> int:
        """How many of the first of these images cost no time."""
        for start in range(0, len(digests), PIECE):
            if not all(self._file(each, digests[start : start + PIECE]).is_file() for each in candidates):
                return start
        return len(digests)

    def seconds_per_image(self, candidate: Candidate) -> float:
        """Without decoding."""
        device, count = misc.backend().device, 16 if misc.backend().device.type == "cpu" else _BATCH
        member, imgs = (
            self._placed(candidate),
            torch.zeros(count, self.pool.images.channels, *self.pool.size, device=device),
        )
        seconds: list[float] = []
        with evaluating(member, self._precision):
            while len(seconds) < 3 and (len(seconds) < 2 or sum(seconds) < 1):  # the first call warms up
                began = time.perf_counter()
                member(imgs).cpu()
                seconds.append(time.perf_counter() - began)
        return min(seconds) / count

    def seconds_to_decode(self) -> float:
        sample, began = self.pool.images.subset(np.arange(min(16, len(self.pool)))), time.perf_counter()
        for _ in EvalLoader(sample, CentreView(self.pool.size), self.options, batch_size=16):
            pass
        return (time.perf_counter() - began) / len(sample)

    def _placed(self, candidate: Candidate) -> Member:
        return candidate.member.to(misc.backend().device)

    def _file(self, candidate: Candidate, digests: np.ndarray) -> Any:
        card, options = self.pool.card, self.options
        how = (self.pool.size, card.mean, card.std, card.full_precision, options.ignore_exif, options.frame, card.bands)
        name = digest_of({"images": torch.from_numpy(digests)}, (candidate.key, how, self._precision)).hex()
        return options.cache_path / "layers" / f"{name}.pt"

    def _computed(self, candidates: Sequence[Candidate], images: ImageSet) -> list[Outputs]:
        """In one pass, so that each image is decoded once."""
        members, card = torch.nn.ModuleList(map(self._placed, candidates)), self.pool.card
        loader = EvalLoader(replace(images, labels=None), CentreView(self.pool.size), self.options, batch_size=_BATCH)
        widths = [sum(each.widths) for each in candidates]

        def compute(batch: tuple[Tensor, Tensor]) -> Tensor:
            imgs = normalise(batch[0], card.mean, card.std)
            return torch.cat([member(imgs) for member in members], dim=1)

        loader.reported = True  # the caller sums them up
        try:
            found = collect(members.eval(), loader, compute, self._precision)
        except UsageError:
            if len(loader.unreadable) < len(images):
                raise
            found = Outputs(torch.zeros(0, sum(widths)), torch.arange(0), list(loader.unreadable.values()))
        self.unreadable |= dict.fromkeys(found.left_out)
        return [replace(found, values=values.clone()) for values in found.values.split(widths, dim=1)]
