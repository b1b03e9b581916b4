"""What makes a loader's batches ahead of need: its workers and, for shards that are fetched, its downloads."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from data_pipeline.augmentation.colour import ColourView
from data_pipeline.draws import Draws
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.batches import BatchMaker, Unreadable
from data_pipeline.loading.on_device import PackedFiles
from data_pipeline.options import ReadingOptions
from data_pipeline.streaming.read_ahead import Fetcher, Host, ReadAhead
from data_pipeline.workers import Workers, may_last, useful_workers
from util import misc
from util.cluster import usable_cores

_LARGE_BATCH = 1 << 26  # values. Each worker then holds one in shared memory, and not two


class Supply:
    def __init__(self, images: ImageSet, options: ReadingOptions, batches: int, packed: bool = False) -> None:
        """A whole pass has so many `batches`. With `packed`, they come as `PackedFiles` gives them."""
        self._options, self._batches, self._packed = options, batches, packed
        self._workers: Workers | None = None
        self._fetcher: Fetcher | None = None
        self._store = store = images.streamed
        self.host = Host.found(store.source) if store else None
        self.shard_of = store.shard_of(images.manifest.numbers("row")[images.entries]) if store else None
        self._met: dict[int, np.ndarray | None] = {}  # None once the other ranks know of it

    def batches(
        self, maker: BatchMaker, keys: list[Draws], batches_per_step: int = 1, upcoming: Sequence[int] | None = None
    ) -> Generator[tuple[Any, Unreadable], None, None]:
        """`upcoming` are the shards that begin the next pass, if that follows at once."""
        if not keys:
            return
        lasts = may_last(self)
        try:
            workers = self._workers_for(maker, len(keys[0].indices))
            if self._store:
                yield from self._streamed(workers, keys, batches_per_step, upcoming if lasts else None)
            else:
                yield from workers.in_order(keys)
        except Exception:
            lasts = False
            raise
        finally:
            if not lasts:
                self.close()
            elif upcoming is None:
                self._stop_fetching()

    def _workers_for(self, maker: BatchMaker, batch_size: int) -> Workers:
        items = PackedFiles(maker) if self._packed else maker
        if self._workers and self._workers.items == items:
            return self._workers
        if self._workers:
            self._workers.close()
        device, count = misc.backend().device, self._options.num_workers
        if count is None:
            is_cheap = maker.images.is_batched and not isinstance(maker.view, ColourView)
            # On a CPU, workers would only take cores from the model.
            shares_cores = device.type == "cpu" or (device.type == "xla" and not misc.backend().has_bf16())
            count = 0 if is_cheap or shares_cores else useful_workers()
        values = batch_size * maker.images.channels * (np.prod(maker.view.size) if maker.view else 1)
        pin_memory, ahead = self._options.pin_mem and device.type == "cuda", 1 if values > _LARGE_BATCH else 2
        self._workers = Workers(items, min(count, self._batches, usable_cores()), pin_memory, ahead)
        return self._workers

    def _streamed(
        self, workers: Workers, keys: list[Draws], batches_per_step: int, upcoming: Sequence[int] | None
    ) -> Iterator[tuple[Any, Unreadable]]:
        assert self._store and self.host and self.shard_of is not None
        self._fetcher = self._fetcher or Fetcher()
        needs = self.shard_of[np.stack([draws.indices for draws in keys])]
        ahead = ReadAhead(self._store.source, self._fetcher, self.host, needs, batches_per_step, upcoming or ())

        def once_fetched() -> Iterator[Draws]:
            for number, draws in enumerate(keys):
                ahead.wait_for(number)
                yield draws

        made = workers.in_order(once_fetched())
        for number in range(len(keys)):
            for shard, digests in ahead.before(number).items():
                self._met.setdefault(shard, digests)
            batch = next(made)
            if number == len(keys) - 1:  # the loop does not come back after its last batch
                ahead.finish()
            yield batch

    def newly_met(self) -> np.ndarray:
        """The digests of the images that any rank has come to since the last call, in shards that had been unread."""
        found = [np.zeros(0, np.int64)]
        if self._store and self._store.source.is_deferred:
            for met in misc.all_gather({shard: each for shard, each in self._met.items() if each is not None}):
                found += met.values()
                self._met |= dict.fromkeys(met)
            return np.setdiff1d(np.concatenate(found), self._store.source.withheld)
        return found[0]

    def _stop_fetching(self) -> None:
        if self._fetcher:
            self._fetcher.close()
        self._fetcher = None

    def close(self) -> None:
        self._stop_fetching()
        if self._workers:
            self._workers.close()
        self._workers = None
