"""Times variants in turns. Each has a process of its own, so that its memory and its threads are its own."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, TypeVar
from unittest.mock import patch

import torch

from util import misc
from util.backends import eager
from util.errors import RunError

Batch = TypeVar("Batch")
# Imported once for all variants, so that none is charged for another's libraries.
_PRELOADED = ["benchmarks.cases", "transformers.models.vit_mae.modeling_vit_mae", "torch.utils.tensorboard"]


@dataclass(frozen=True)
class Device:
    name: str | None  # as --device
    xla: bool
    precision: str

    def start(self, tunes_allocator: bool = True) -> torch.device:
        misc.XLA_CFG["is_xla"] = self.xla
        backend = misc.backend()
        with nullcontext() if tunes_allocator else patch.object(eager, "keep_freed_memory"):
            backend.start(self.name)
        backend.allow_tf32(self.precision != "fp32")
        return backend.device

    def wait(self) -> None:
        if self.xla:
            import torch_xla

            torch_xla.sync(wait=True)
            torch_xla.core.xla_model.wait_device_ops()
        elif misc.backend().device.type != "cpu":
            torch.accelerator.synchronize()


@dataclass(frozen=True)
class Variant:
    name: str
    work: Callable[["Pace"], object]  # takes its batches from `Pace.over`, for as long as it gets any
    warm_up: int = 2  # batches, which include any compilation
    tunes_allocator: bool = True  # as our recipes do on a CPU, and as a script does not by itself


@dataclass
class Timing:
    """In seconds and bytes."""

    set_up: float  # until the first batch is asked for
    warm_up: float
    rounds: list[float] = field(default_factory=list)
    waited: list[float] = field(default_factory=list)  # for data, in each round
    graphs: int = 0  # that XLA executed in all rounds
    memory: int = 0  # the peak on a GPU, and otherwise the process's peak beyond its imports

    def share_of(self, other: "Timing") -> float:
        """The median of the rounds' ratios."""
        return median(own / theirs for own, theirs in zip(self.rounds, other.rounds, strict=True))


class _Finished(BaseException):
    """Not an Exception, which a recipe would answer by saving."""


class Pace:
    """Stands between a variant and its batches, and holds it back while it is another's turn."""

    def __init__(self, parent: Connection, device: Device, tunes_allocator: bool) -> None:
        self.device, self.precision = device.start(tunes_allocator), device.precision
        self._parent, self._wait_for_device, self._xla = parent, device.wait, device.xla
        self._base_memory = misc.backend().memory_bytes()
        self._since, self._left, self._waited, self._graphs = time.perf_counter(), 0, 0.0, 0

    def over(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        iterator = iter(batches)
        while True:
            if not self._left:
                self._take_turn()
            asked = time.perf_counter()
            batch = next(iterator, None)
            self._waited += time.perf_counter() - asked
            if batch is None:
                return
            self._left -= 1
            yield batch

    def _take_turn(self) -> None:
        self._wait_for_device()
        seconds, memory = time.perf_counter() - self._since, misc.backend().memory_bytes() - self._base_memory
        self._parent.send((seconds, self._waited, self._executions() - self._graphs, memory))
        self._left = self._parent.recv()
        if not self._left:
            raise _Finished
        self._since, self._waited, self._graphs = time.perf_counter(), 0.0, self._executions()

    def _executions(self) -> int:
        if not self._xla:
            return 0
        from torch_xla.debug import metrics

        return (metrics.metric_data("ExecuteTime") or [0])[0]


def time_in_turns(
    variants: list[Variant], device: Device, batches: int, rounds: int, lead_in: int = 0, in_turns: bool = True
) -> list[Timing]:
    """A round times `batches` batches, after `lead_in` more, which use up what workers made ready during the pause.

    A TPU serves one process at a time, so there variants cannot run `in_turns`.
    """
    if not in_turns:
        return [time_in_turns([variant], device, batches, rounds, lead_in)[0] for variant in variants]
    children: list[Child] = []
    timings = []
    try:
        for variant in variants:
            children.append(Child(variant.name, _run_variant, variant, device))
            timings.append(Timing(children[-1].answer()[0], children[-1].ask(variant.warm_up)[0]))
        turns = list(zip(children, timings, strict=True))
        for number in range(rounds):
            for child, timing in turns[:: -1 if number % 2 else 1]:  # so that a drift in speed favours nobody
                if lead_in:
                    child.ask(lead_in)
                seconds, waited, graphs, timing.memory = child.ask(batches)
                timing.rounds.append(seconds)
                timing.waited.append(waited)
                timing.graphs += graphs
                time.sleep(min(0.3, seconds / 4))  # its loader's workers fill their queues, at nobody's cost
    finally:
        for child in children:
            child.end()
    return timings


def _run_variant(parent: Connection, variant: Variant, device: Device) -> None:
    variant.work(Pace(parent, device, variant.tunes_allocator))
    raise RunError("it ran out of batches")


class Child:
    """Runs `job(connection, *arguments)` in another process."""

    def __init__(self, name: str, job: Callable[..., None], *arguments: Any) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self.name, (self._connection, theirs) = name, context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, job, arguments, dict(os.environ)))
        self._process.start()
        theirs.close()

    def answer(self) -> Any:
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            message = RunError("its process died, as when memory runs out")
        if isinstance(message, RunError):
            raise RunError(f"{self.name} failed: {message}")
        return message

    def ask(self, batches: int) -> Any:
        self._connection.send(batches)
        return self.answer()

    def end(self, patience: float = 30) -> None:
        with suppress(OSError):
            self._connection.send(0)
        self._process.join(patience)
        self._process.kill()


def _serve(parent: Connection, job: Callable[..., None], arguments: tuple[Any, ...], environment: dict) -> None:
    os.environ.update(environment)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)  # as in a script
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the recipes' progress lines
    try:
        job(parent, *arguments)
    except _Finished:
        pass
    except Exception as error:
        parent.send(RunError(str(error) if hasattr(error, "exit_status") else traceback.format_exc()))
