"""Ranks, synchronisation and meters, the same on CPU, CUDA and XLA.

Every rank must call a collective, in the same order. With one process, each is a plain function of its input.
"""

import hashlib
import statistics
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from models.secrets import without_secrets
from util.backends.eager import EagerBackend
from util.errors import RunError

T = TypeVar("T")
Number = TypeVar("Number", float, Tensor)

XLA_CFG: dict[str, Any] = {"is_xla": False, "logging_interval": 20}


def backend() -> EagerBackend:
    return _backend(bool(XLA_CFG["is_xla"]))


@cache
def _backend(is_xla: bool) -> EagerBackend:
    if not is_xla:
        return EagerBackend()
    from util.backends.xla import XlaBackend

    return XlaBackend()


def get_rank() -> int:
    return backend().rank


def get_world_size() -> int:
    return backend().world_size


def is_main_process() -> bool:
    return get_rank() == 0


def say(message: str) -> None:
    """Prints once for the whole job."""
    if is_main_process():
        print(without_secrets(message), flush=True)


def warn(message: str) -> None:
    if is_main_process():
        print(f"warning: {without_secrets(message)}", file=sys.stderr, flush=True)


def add_step_closure(closure: Callable[[], None]) -> None:
    """On XLA: calls it once the pending graph has run, when reading its tensors costs no compilation."""
    from util.backends import xla

    xla.add_step_closure(closure)


def derive_seed(*parts: object) -> int:
    """An unrelated 63-bit seed for each combination of parts, such as (seed, step, rank)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


# Synchronisation


def barrier(name: str, payload: Any = None) -> list[Any]:
    """Waits for all ranks and returns their payloads in rank order. Ranks at different barriers fail, by name."""
    arrivals = backend().gather(name, (name, payload))
    if any(theirs != name for theirs, _ in arrivals):
        places = ", ".join(f'rank {rank} at "{theirs}"' for rank, (theirs, _) in enumerate(arrivals))
        raise RunError(f"the ranks wait at different barriers: {places}")
    return [payload for _, payload in arrivals]


def wait_for_all(name: str, payload: Any = None) -> list[Any]:
    """A `barrier` that may take hours, for when one rank downloads, lists or uploads."""
    with backend().long_timeout():
        return barrier(name, payload)


def all_gather(value: T) -> list[T]:
    """Every rank's value: plain objects, or nested tensors of any length, which arrive on the CPU."""
    return barrier("all_gather", backend().fetch(value))


def all_gather_cat(tensors: T) -> T:
    """Nested tensors joined along their first axis, in rank order. Their lengths may differ."""
    return tree_map(lambda *parts: torch.cat(parts), *all_gather(tensors))


def broadcast(value: T) -> T:
    """The master's value: plain objects or nested tensors, which arrive on the CPU."""
    return backend().broadcast("broadcast", backend().fetch(value))


def all_reduce(value: Number, how: Literal["sum", "mean", "max"] = "sum") -> Number:
    """A float for a number, and a tensor on the same device for a tensor."""
    local = backend().fetch(value) if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    total = backend().reduce(how, local, maximum=how == "max")
    total = total / get_world_size() if how == "mean" else total
    return total.to(value.device) if isinstance(value, Tensor) else total.item()


def all_reduce_mean(value: Number) -> Number:
    return all_reduce(value, "mean")


def weighted_mean(mean: float, count: float) -> float:
    """The mean over all items, from each rank's mean over its `count` items. A rank may have none."""
    local = torch.tensor([mean * count if count else 0.0, count], dtype=torch.float64)
    total, items = backend().reduce("weighted_mean", local)
    return (total / items).item()


def vote(yes: bool, rule: Literal["any", "all", "majority"] = "any") -> bool:
    needed = {"any": 1, "all": get_world_size(), "majority": get_world_size() // 2 + 1}[rule]
    return all_reduce(float(yes)) >= needed


def broadcast_weights(model: nn.Module) -> None:
    """Gives every rank the master's parameters and buffers."""
    backend().copy_from_master([*model.parameters(), *model.buffers()])


@contextmanager
def master_first(per_host: bool = True) -> Iterator[None]:
    """The master of each host (or of the job) runs the block while the others wait; then they run it.

    If the block fails on any rank, all ranks raise that error.
    """
    leads = (backend().local_rank if per_host else get_rank()) == 0
    if not leads:
        _share_failure("master_first", None)
    try:
        yield
    except Exception as error:
        _share_failure("master_first" if leads else "master_first: the others", error)
    if leads:
        _share_failure("master_first", None)
    _share_failure("master_first: the others", None)


def on_master(action: Callable[[], T]) -> T:
    """Runs `action` on the master alone. Every rank gets its result, or its error."""
    result: Any = None
    with master_first(per_host=False):
        if is_main_process():
            result = action()
    return backend().broadcast("on_master", result)


def _share_failure(name: str, error: Exception | None) -> None:
    portable = error if error is None or hasattr(error, "exit_status") else RunError(f"rank {get_rank()}: {error!r}")
    failures = [failure for failure in wait_for_all(name, portable) if failure is not None]
    if failures:
        raise error or failures[0]


# Meters


class SmoothedValue:
    """A series of numbers, seen through a window of the latest ones and as a whole."""

    def __init__(self, window_size: int = 20, fmt: str | None = None) -> None:
        self.window: deque[float] = deque(maxlen=window_size)
        self.total = self.count = 0.0
        self.fmt = fmt or "{median:.4f} ({global_avg:.4f})"

    def update(self, value: float | Tensor, n: int = 1) -> None:
        self.window.append(float(value))
        self.total += self.window[-1] * n
        self.count += n

    def synchronize_between_processes(self) -> None:
        """Makes `global_avg` that of all ranks. The window stays local."""
        self.total, self.count = all_reduce(torch.tensor([self.total, self.count], dtype=torch.float64)).tolist()

    @property
    def value(self) -> float:
        return self.window[-1]

    @property
    def median(self) -> float:
        return statistics.median_low(self.window)

    @property
    def avg(self) -> float:
        return statistics.fmean(self.window)

    @property
    def max(self) -> float:
        return max(self.window)

    @property
    def global_avg(self) -> float:
        return self.total / self.count

    def __str__(self) -> str:
        if not self.window:
            return "-"
        return self.fmt.format(
            **{name: getattr(self, name) for name in ("value", "median", "avg", "max", "global_avg")}
        )


class MetricLogger:
    """Named meters: after `update(loss=0.3)`, `logger.loss` is a `SmoothedValue`."""

    def __init__(self, delimiter: str = "  ") -> None:
        self.meters: dict[str, SmoothedValue] = defaultdict(SmoothedValue)
        self.delimiter = delimiter

    def update(self, **values: float | Tensor | None) -> None:
        for name, value in values.items():
            if value is not None:
                self.meters[name].update(value)

    def add_meter(self, name: str, meter: SmoothedValue) -> None:
        self.meters[name] = meter

    def synchronize_between_processes(self) -> None:
        """Makes each `global_avg` that of all ranks, in one collective. A rank may lack some meters, or all."""
        ranks = all_gather({name: (meter.total, meter.count) for name, meter in self.meters.items()})
        for name in dict.fromkeys(name for sums in ranks for name in sums):
            totals, counts = zip(*(sums[name] for sums in ranks if name in sums), strict=True)
            self.meters[name].total, self.meters[name].count = sum(totals), sum(counts)

    def log_every(self, items: Iterable[T], print_freq: int, header: str = "") -> Iterator[T]:
        started = time.perf_counter()
        length = len(items) if isinstance(items, Sized) else "?"
        for done, item in enumerate(items, 1):
            yield item
            if done % print_freq == 0 or done == length:
                pace = f"{(time.perf_counter() - started) / done:.3f} s each"
                say(self.delimiter.join([header, f"[{done}/{length}]", str(self), pace]))

    def __getattr__(self, name: str) -> SmoothedValue:
        if name not in self.__dict__.get("meters", ()):
            raise AttributeError(f"no meter is named {name}")
        return self.meters[name]

    def __str__(self) -> str:
        return self.delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items())
