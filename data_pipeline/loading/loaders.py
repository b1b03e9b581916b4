"""Batches for training and evaluation. All of them have one shape, and all ranks get the same number of them."""

import math
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from data_pipeline.augmentation.colour import ColourView
from data_pipeline.draws import Draws
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.batches import BatchMaker, Collate, Unreadable, images_and_labels
from data_pipeline.loading.on_device import unpacked
from data_pipeline.loading.supply import Supply
from data_pipeline.options import ReadingOptions
from data_pipeline.splits.selection import drawn_by_share
from data_pipeline.streaming.order import count_lanes, in_lanes, share_of
from data_pipeline.views import View
from util import misc
from util.errors import UsageError


def check_unreadable(errors: list[str], total: int, allowed_share: float) -> None:
    count = len(errors)
    if count > math.ceil(allowed_share * total) or count >= total:
        raise UsageError(
            f"{count} of {total} images cannot be read, which is more than --max_unreadable "
            f"{allowed_share}. One of them: {errors[0]}. `check-data` lists them all"
        )


class TrainLoader:
    """An epoch is a new permutation of all images, topped up from its own start to a whole number of steps.

    A step then holds the same images however it is split over ranks and accumulation, and none is left out.
    Shards that are fetched have an order of their own: see `streaming.order`.
    """

    def __init__(
        self,
        images: ImageSet,
        view: View | None,
        collate: Collate,
        options: ReadingOptions,
        *,
        batch_size: int,
        batches_per_step: int = 1,
        seed: int = 0,
        max_unreadable: float = 0.0,
        device_augment: bool = False,
        shuffle_shards: int | None = None,
    ) -> None:
        if device_augment and isinstance(view, ColourView):
            raise UsageError("--device_augment cannot run --aa or --color_jitter, which need Pillow: add --aa none")
        self.device_augment = device_augment
        self.images, self.options, self.seed, self.max_unreadable = images, options, seed, max_unreadable
        self.batch_size, self.batches_per_step = batch_size, batches_per_step
        self.images_per_step = batch_size * batches_per_step * misc.get_world_size()
        self.steps_per_epoch = math.ceil(len(images) / self.images_per_step)
        self.unreadable: Unreadable = {}
        self.shares: np.ndarray | None = None  # how often to draw each image, if not once in an epoch
        self._batches = BatchMaker(images, view, collate, substitute=True)
        self._epoch = self._first_step = 0
        self._is_last = True
        self.supply = Supply(images, options, len(self), packed=device_augment)
        shard_of = self.supply.shard_of
        self._lanes = None if shard_of is None else count_lanes(shard_of, images.labels, shuffle_shards)

        indices: Any = range(len(images))
        self.sampler: DistributedSampler = DistributedSampler(
            indices, misc.get_world_size(), misc.get_rank(), seed=misc.derive_seed(seed, "order") >> 1
        )
        self.sampler.total_size = self.steps_per_epoch * self.images_per_step
        self.sampler.num_samples = self.sampler.total_size // misc.get_world_size()

    def set_epoch(self, epoch: int, first_step: int = 0, is_last: bool = False) -> None:
        self._epoch, self._first_step, self._is_last = epoch, first_step, is_last
        self.sampler.set_epoch(epoch)

    def set_view(self, view: View, collate: Collate) -> None:
        """For the epochs from now on."""
        self._batches = replace(self._batches, view=view, collate=collate)

    def __len__(self) -> int:
        return self.steps_per_epoch * self.batches_per_step

    def __iter__(self) -> Iterator[Any]:
        order = self._order(self._epoch).reshape(-1, self.batch_size)
        if self.shares is None:
            keys = [Draws(self.seed, self._epoch, row) for row in order]
        else:  # each step has a seed of its own, or an image's repeats would all be augmented alike
            seeds = (misc.derive_seed(self.seed, number // self.batches_per_step) for number in range(len(order)))
            keys = [Draws(seed, self._epoch, row) for seed, row in zip(seeds, order, strict=True)]
        for batch, unreadable in self._load(keys[self._first_step * self.batches_per_step :]):
            for index in unreadable.keys() - self.unreadable.keys():
                print(f"warning: {unreadable[index]}. Another image takes its place", file=sys.stderr, flush=True)
            self._note(unreadable)
            yield batch

    def _order(self, epoch: int) -> np.ndarray:
        """This rank's images."""
        chosen = np.arange(len(self.images))
        if self.shares is not None:
            chosen = drawn_by_share(self.shares, misc.derive_seed(self.seed, epoch, "balance"))
        if not self._lanes:
            return chosen[np.fromiter(self.sampler, dtype=np.int64)]
        assert self.supply.host and self.supply.shard_of is not None
        order = in_lanes(self.supply.shard_of[chosen], self._lanes, self.seed, epoch)
        return chosen[share_of(order, self._lanes, self.images_per_step, self.supply.host.place, misc.get_world_size())]

    def _upcoming(self) -> list[int] | None:
        """The shards of the next epoch's first step."""
        if self._is_last or not self._lanes or self.supply.shard_of is None:
            return None
        first_step = self._order(self._epoch + 1)[: self.batch_size * self.batches_per_step]
        return list(dict.fromkeys(self.supply.shard_of[first_step].tolist()))

    def _load(self, keys: list[Draws]) -> Iterator[tuple[Any, Unreadable]]:
        if self.device_augment and self.images.is_batched:
            yield from ((self._batches.from_memory(self._pixels_on_device, draws), {}) for draws in keys)
            return
        with closing(self.supply.batches(self._batches, keys, self.batches_per_step, self._upcoming())) as made:
            for draws, read in zip(keys, made, strict=True):
                yield unpacked(self._batches, *read, draws, misc.backend().device) if self.device_augment else read

    @cached_property
    def _pixels_on_device(self) -> Tensor:
        return self.images.pixels.to(misc.backend().device)

    def pool_unreadable(self) -> None:
        """Holds what all ranks have found against the limit."""
        if not self.images.is_batched:
            for found in misc.all_gather(self.unreadable):
                self._note(found)

    def _note(self, unreadable: Unreadable) -> None:
        if unreadable:
            self.unreadable |= unreadable
            check_unreadable(list(self.unreadable.values()), len(self.images), self.max_unreadable)


class EvalLoader:
    """Yields `(batch, indices)`. An index of -1 marks a row that is padding, or whose file cannot be read."""

    def __init__(
        self,
        images: ImageSet,
        view: View | None,
        options: ReadingOptions,
        *,
        batch_size: int,
        collate: Collate = images_and_labels,
        in_turns: bool = False,
    ) -> None:
        """Ranks take batches in turns. Of shards that are fetched each takes its own run, unless `in_turns`."""
        self.images, self.options = images, options
        self.unreadable: Unreadable = {}
        self.reported = False  # whether the user has been told of the unreadable files
        self._batches = BatchMaker(images, view, collate, substitute=False)
        ranks, devices = misc.get_world_size(), misc.backend().device_count // misc.get_world_size()
        batch_size = min(batch_size, math.ceil(len(images) / ranks / devices) * devices)
        slots = np.arange(math.ceil(len(images) / (ranks * batch_size)) * ranks * batch_size)
        self._slots = slots.reshape(-1, ranks, batch_size)[:, misc.get_rank()]
        if images.streamed and not in_turns:
            self._slots = slots.reshape(ranks, -1, batch_size)[misc.get_rank()]
        self._supply = Supply(images, options, len(self))

    def __len__(self) -> int:
        return len(self._slots)

    def __iter__(self) -> Iterator[tuple[Any, Tensor]]:
        # Seed and epoch are fixed, so held-out masks are the same in every epoch and every run.
        shown = self._slots.clip(max=len(self.images) - 1) if self.images.streamed else self._slots % len(self.images)
        keys = [Draws(0, 0, indices) for indices in shown]
        for slots, (batch, unreadable) in zip(self._slots, self._supply.batches(self._batches, keys), strict=True):
            self.unreadable |= unreadable
            counts = (slots < len(self.images)) & ~np.isin(slots, list(unreadable))
            yield batch, torch.from_numpy(np.where(counts, slots, -1))
