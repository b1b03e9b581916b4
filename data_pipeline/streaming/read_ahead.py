"""Fetches shards before their batches are wanted, and ends all ranks at one step if one cannot be had."""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_pipeline.streaming.cache import GB
from data_pipeline.streaming.store import Shard, Shards
from data_pipeline.workers import Helpers
from util import misc
from util.errors import RunError, UsageError
from util.signals import requested_stop

_AT_ONCE = 4  # downloads for each rank
_PATIENCE_SECONDS = 5  # for a shard, once the run has been asked to stop


class ShardFailure(RunError):
    """All ranks raise it together, between two steps, and so can still save."""


class Fetcher:
    """Threads download. Other processes unpack, since reading a tar file's headers would hold up the training loop."""

    def __init__(self) -> None:
        self._helpers, self._stop = Helpers(2), threading.Event()
        self._threads = ThreadPoolExecutor(_AT_ONCE, "fetch")

    def submit(self, work: Callable[..., Any], shard: Shard) -> Future[Any]:
        """`work` is `Shards.fetch` or `Shards.index`."""
        return self._threads.submit(work, shard, self._stop, self._helpers.run)

    def close(self) -> None:
        self._stop.set()
        self._threads.shutdown(cancel_futures=True)
        self._helpers.close()


@dataclass(frozen=True)
class Host:
    """The ranks that share this one's cache."""

    place: int  # of this rank, when all stand host by host
    ranks: int
    bound: int  # the least of all hosts, so that all decide alike

    @classmethod
    def found(cls, source: Shards) -> "Host":
        own = (socket.gethostname(), str(source.cache.home.absolute())), source.cache.bound()
        places, bounds = zip(*misc.all_gather(own), strict=True)
        by_host = sorted(range(len(places)), key=lambda rank: places.index(places[rank]))
        return cls(by_host.index(misc.get_rank()), max(map(places.count, places)), min(bounds))


class ReadAhead:
    """For one pass. `needs` is [batches, images], and holds each image's shard. `upcoming` begin the next pass."""

    def __init__(
        self,
        source: Shards,
        fetcher: Fetcher,
        host: Host,
        needs: np.ndarray,
        batches_per_step: int = 1,
        upcoming: Sequence[int] = (),
    ) -> None:
        self._source, self._fetcher, self._host, self._needs = source, fetcher, host, needs
        numbers, firsts = np.unique(needs, return_index=True)
        lasts = needs.size - 1 - np.unique(needs.ravel()[::-1], return_index=True)[1]
        self._uses = np.column_stack([firsts // needs.shape[1], lasts // needs.shape[1], numbers])[np.argsort(firsts)]
        self._queue = deque([*self._uses.tolist(), *([len(needs), len(needs), number] for number in upcoming)])
        self._held: dict[int, tuple[int, int, Future[np.ndarray]]] = {}  # with their first and last batches
        self._sizes = np.array([shard.file.size for shard in source.shards])
        self._fits = self._sizes.sum() <= host.bound
        self._budget = host.bound if self._fits else host.bound // host.ranks
        self._interval = batches_per_step * self._steps_between_votes(batches_per_step * needs.shape[1])
        self._failure: BaseException | None = None

    def _steps_between_votes(self, images_per_step: int) -> int:
        """A vote waits for a TPU. But the shards of all steps up to the next one must be in the cache."""
        if misc.backend().votes_are_cheap:
            return 1
        step_bytes = images_per_step * self._sizes.sum() / sum(shard.count or 0 for shard in self._source.shards)
        return int(np.clip(self._budget / 4 // step_bytes, 1, misc.XLA_CFG["logging_interval"]))

    def before(self, batch: int) -> dict[int, np.ndarray]:
        """Every rank calls it before each batch. Returns the digests in the unread shards that this one opens."""
        self._release(batch)
        if batch == 0:
            self._refuse_a_small_cache()
        until = min(batch - batch % self._interval + self._interval, len(self._needs))
        self._request(until)
        if batch % self._interval == 0:
            self._secure(until)
            if misc.vote(self._failure is not None):
                cause = next(filter(None, misc.all_gather(self._failure)))
                failure = ShardFailure(str(cause))
                failure.exit_status = getattr(cause, "exit_status", 1)
                raise failure
        opened = {number: fetched for number, (first, _, fetched) in self._held.items() if first == batch}
        return {number: each.result() for number, each in opened.items() if self._source.shards[number].digests is None}

    def finish(self) -> None:
        self._release(len(self._needs))
        self._request(len(self._needs))

    def _release(self, batch: int) -> None:
        for number in [number for number, (_, last, _) in self._held.items() if last < batch]:
            self._source.cache.release(self._key(number))
            del self._held[number]

    def wait_for(self, batch: int) -> None:
        """For the shards of a batch that a worker is about to make, if they are on their way."""
        for number in np.unique(self._needs[batch]).tolist():
            if number in self._held:
                self._wait(number)

    def _request(self, until: int) -> None:
        """What the batches up to `until` need and, if there is room, a successor for each shard that is in use."""
        while self._queue:
            first, last, number = self._queue[0]
            if first >= until:
                ahead = sum(first >= until for first, _, _ in self._held.values())
                is_early = first >= until + self._interval and ahead >= max(2, len(self._held) - ahead)
                taken = sum(self._room(each, fetched.done()) for each, (_, _, fetched) in self._held.items())
                if is_early or taken + self._room(number, False) > self._budget or number in self._held:
                    return
            self._queue.popleft()
            self._held[number] = first, last, self._fetch(number)

    def _secure(self, until: int) -> None:
        for number, (first, last, fetched) in reversed(list(self._held.items())):  # the soonest is then deleted last
            is_lost = fetched.done() and (fetched.exception() or not self._source.cache.hold(self._key(number)))
            if is_lost and first < until:  # the server may be back by now
                self._held[number] = first, last, self._fetch(number)
        for number, (first, _, fetched) in self._held.items():
            if first < until and self._wait(number) and (error := fetched.exception()):
                is_ours = hasattr(error, "exit_status")
                self._failure = error if is_ours else RunError(f"cannot fetch {self._name(number)}: {error!r}")

    def _wait(self, number: int) -> bool:
        """Whether its fetch has ended."""
        deadline = None
        while not self._failure and not wait([self._held[number][2]], 0.1).done:
            deadline = deadline or (requested_stop() and time.monotonic() + _PATIENCE_SECONDS)
            if deadline and time.monotonic() > deadline:
                self._failure = RunError(f"{self._name(number)} has not arrived")
        return not self._failure

    def _refuse_a_small_cache(self) -> None:
        """One that would fetch the same shards again for every batch."""
        firsts, lasts, numbers = self._uses.T
        changes = np.bincount(firsts, self._sizes[numbers], len(self._needs))
        kept = np.median(np.cumsum(changes - np.bincount(lasts, self._sizes[numbers], len(self._needs))))
        if (needed := min(misc.all_reduce(kept, "max") * self._host.ranks, self._sizes.sum())) > self._host.bound:
            raise UsageError(
                f"the shards that are read at one time take {needed / GB:.3g} GB, and the cache may hold "
                f"{self._host.bound / GB:.3g}. Raise --max_cache_gb, or mix fewer with --shuffle_shards. "
                "Shards that are sorted by class are all mixed at once: write them in a random order"
            )

    def _fetch(self, number: int) -> Future[np.ndarray]:
        return self._fetcher.submit(self._source.fetch, self._source.shards[number])

    def _room(self, number: int, has_arrived: bool) -> int:
        return self._sizes[number] if has_arrived else self._source.room_for(self._source.shards[number])

    def _key(self, number: int) -> str:
        return self._source.key(self._source.shards[number])

    def _name(self, number: int) -> str:
        return str(self._source.shards[number].file)
