"""Loader processes."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from util import cluster, misc
from util.backends.eager import keep_freed_memory
from util.errors import UsageError
from util.process_state import GLOBAL_GENERATORS
from util.signals import STOP_SIGNALS

# Forked workers start at once and share the file list. A rank that was itself spawned would spawn them too.
START_METHOD = "fork" if sys.platform == "linux" else None
_MOST_FOR_A_DEVICE, _MOST_FOR_A_PROCESS = 24, 64  # each worker holds two batches in shared memory
_FORKING = threading.Lock()  # XLA replicas can be threads, and a worker must not inherit another's half-made pipes


def useful_workers() -> int:
    """How many keep this process's devices fed. Under SPMD it feeds all of the host's."""
    devices = misc.backend().device_count // misc.get_world_size()
    spare_cores = max(1, cluster.own_cores() - 1)
    return min(spare_cores, _MOST_FOR_A_DEVICE * devices, _MOST_FOR_A_PROCESS)


def can_fork() -> bool:
    """Spawned workers take too long to start for a job of seconds."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


class Closable(Protocol):
    def close(self) -> None: ...


_LASTING: ContextVar["WeakSet[Closable] | None"] = ContextVar("lasting", default=None)


@contextmanager
def lasting_workers() -> Iterator[None]:
    """Inside it, a loader keeps its processes from one pass to the next. Spawning them takes seconds."""
    token = _LASTING.set(loaders := WeakSet[Closable]())
    try:
        yield
    finally:
        _LASTING.reset(token)
        for loader in list(loaders):
            loader.close()


def may_last(loader: Closable) -> bool:
    """If so, something else will close it."""
    if (loaders := _LASTING.get()) is not None:
        loaders.add(loader)
    return loaders is not None


def in_order(items: Dataset, keys: Sequence[Any], workers: int) -> Generator[Any, None, None]:
    """`items[key]` for each key, computed ahead by `workers` processes, or else here."""
    with closing(Workers(items, workers)) as pool:
        yield from pool.in_order(keys)


class Workers:
    """Processes that index `items`, for any number of passes."""

    def __init__(self, items: Dataset, count: int, pin_memory: bool = False, ahead: int = 2) -> None:
        """Each makes `ahead` items before they are wanted."""
        self.items, self._keys = items, _Keys()
        self._loader = DataLoader(
            _Refusing(items),
            batch_size=None,
            sampler=self._keys,
            collate_fn=_unchanged,
            num_workers=count,
            multiprocessing_context=START_METHOD if count else None,
            persistent_workers=count > 0,
            prefetch_factor=ahead if count else None,
            pin_memory=pin_memory,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # or each epoch would draw a seed from the global stream
        )
        with _FORKING, GLOBAL_GENERATORS:  # nor a lock that another thread holds
            self._processes = iter(self._loader)
        _STARTED.add(self)

    def in_order(self, keys: Iterable[Any]) -> Iterator[Any]:
        self._keys.current = keys
        for item in self._loader:
            if isinstance(item, UsageError):
                raise item
            yield self.items[item.key] if isinstance(item, _ForTheParent) else item

    def close(self) -> None:
        getattr(self._processes, "_shutdown_workers", lambda: None)()


_STARTED = WeakSet[Workers]()


@atexit.register
def _close_all() -> None:
    """Workers ignore the signal by which Python ends them at exit, so it would wait for ever after a pass was left."""
    for workers in list(_STARTED):
        workers.close()


class _Keys:
    current: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.current)


class _ForTheParent(Exception):
    key: Any = None


def leave_to_the_parent() -> None:
    """In a worker, this gives up the item, which the process that asked for it then makes."""
    if get_worker_info():
        raise _ForTheParent


@dataclass(frozen=True)
class _Refusing(Dataset):
    """Returns a refusal, whose message PyTorch would replace with a worker's traceback."""

    items: Dataset

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.items[key]
        except UsageError as error:
            return error
        except _ForTheParent as request:
            request.key = key
            return request


class Helpers:
    """Processes for work that would hold the GIL. Where none can be forked, the caller does it."""

    def __init__(self, count: int) -> None:
        self._pool = None
        if can_fork():
            self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_helper)
            with _FORKING, GLOBAL_GENERATORS:
                self._pool.submit(int)  # which forks them all

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._pool.submit(function, *arguments).result() if self._pool else function(*arguments)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_helper() -> None:
    _leave_signals_to_the_parent()
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()


def _die_with(parent: int) -> None:
    """Not by its pipe, which other forked processes may hold open."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _start_worker(worker: int) -> None:
    _leave_signals_to_the_parent()
    keep_freed_memory()  # or each decoded image would fault its pages in anew


def _leave_signals_to_the_parent() -> None:
    """Ctrl-C and Slurm signal every process, and the parent needs its workers until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
