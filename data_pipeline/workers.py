"""Loader processes."""

import multiprocessing
import signal
import sys
import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from util import cluster, misc
from util.errors import UsageError
from util.process_state import GLOBAL_GENERATORS
from util.signals import STOP_SIGNALS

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


def in_order(items: Dataset, keys: Sequence[Any], workers: int, pin_memory: bool = False) -> Generator[Any, None, None]:
    """`items[key]` for each key, computed ahead by `workers` processes, or else here."""
    loader = DataLoader(
        _Refusing(items),
        batch_size=None,
        sampler=keys,
        collate_fn=_unchanged,
        num_workers=workers,
        # Forked workers start at once and share the file list. A rank that was itself spawned would spawn them too.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        pin_memory=pin_memory,
        worker_init_fn=_leave_signals_to_the_parent,
        generator=torch.Generator(),  # or each epoch would draw a seed from the global stream
    )
    with _FORKING, GLOBAL_GENERATORS:  # nor a lock that another thread holds
        iterator = iter(loader)
    try:
        for item in iterator:
            if isinstance(item, UsageError):
                raise item
            yield item
    finally:
        getattr(iterator, "_shutdown_workers", lambda: None)()  # they ignore the signal that would end them at exit


@dataclass(frozen=True)
class _Refusing(Dataset):
    """Returns a refusal, whose message PyTorch would replace with a worker's traceback."""

    items: Dataset

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.items[key]
        except UsageError as error:
            return error


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_parent(worker: int) -> None:
    """Ctrl-C and Slurm signal every process, and the parent needs its workers until it has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
