"""Starts a recipe or tool on its devices: in this process, in local processes, under torchrun or Slurm, or on XLA."""

import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Literal, TypeVar

from util import misc
from util.errors import RunError, UsageError
from util.options import option

Result = TypeVar("Result")
Options = TypeVar("Options", bound="DeviceOptions")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
GRACE_SECONDS = 20  # for the other ranks to notice a failure and finish writing, before they are killed


@dataclass(frozen=True)
class DeviceOptions:
    device: str | None = option(None, "cpu, cuda or mps; unset: a GPU if there is one", runtime=True)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "auto is bf16 where the hardware has it, and otherwise fp32", runtime=True
    )
    nproc: int = option(1, "start this many local processes, one for each device", low=1, runtime=True)
    xla: bool = option(False, "run on a TPU, or else on XLA's CPU device", aliases=("use_xla",), runtime=True)
    spmd: bool = option(False, "with --xla: one process over all devices", runtime=True)
    tensor_parallel: int = option(1, "with --spmd: split attention and MLP over this many devices", low=1, runtime=True)
    xla_debug: bool = option(False, "print compilations, fallbacks and XLA's metrics report", runtime=True)
    dist_url: str = option("env://", "where the ranks meet", runtime=True)
    dist_on_itp: bool = option(False, "take ranks from Open MPI's variables", runtime=True)
    world_size: int | None = option(None, "accepted for old command lines: the launcher sets it", runtime=True)
    local_rank: int | None = option(None, "accepted for old command lines: the launcher sets it", runtime=True)

    def __post_init__(self) -> None:
        if self.spmd and not self.xla:
            raise UsageError("--spmd needs --xla")
        if self.tensor_parallel > 1 and not self.spmd:
            raise UsageError("--tensor_parallel needs --xla --spmd")
        if self.xla and self.precision == "fp16":
            raise UsageError("XLA has no loss scaling for --precision fp16: use bf16")

    def resolved_precision(self) -> str:
        if self.precision != "auto":
            return self.precision
        return "bf16" if misc.backend().has_bf16() else "fp32"


def launch(job: Callable[[Options], Result], options: Options) -> Result:
    """Runs `job(options)` on every rank. Returns this rank's result, or the master's if the ranks were started here."""
    _adopt_scheduler_ranks(options)
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if options.nproc > 1 and launched:
        raise UsageError("--nproc starts processes itself: leave it out under torchrun or srun")
    if options.spmd and (launched or options.nproc > 1):
        raise UsageError("--spmd is one process over all devices: start it without torchrun or --nproc")
    if options.nproc == 1 and (options.spmd or not options.xla):
        return _run_here(job, options)
    with tempfile.TemporaryDirectory(prefix="vision-recipes-") as folder:
        outcomes = Path(folder)
        if options.nproc > 1:
            _run_processes(job, options, outcomes)
        else:
            from util.backends import xla

            with _forwarding_signals():
                xla.launch(_xla_replica, (job, options, outcomes))
        return pickle.loads(min(outcomes.glob("result-*")).read_bytes())


def _run_here(job: Callable[[Options], Result], options: Options, meet_at: str | None = None) -> Result:
    was_xla, misc.XLA_CFG["is_xla"] = misc.XLA_CFG["is_xla"], options.xla
    on_shared_thread = threading.current_thread() is not threading.main_thread()
    try:
        backend: Any = misc.backend()
        if options.spmd:
            backend.use_spmd(options.tensor_parallel)
        backend.start(options.device, meet_at or options.dist_url)
        try:
            result = job(options)
            misc.barrier("finished")
        except Exception as error:
            if lost_peer := backend.explain_lost_peer(error):
                raise lost_peer from None
            raise
        finally:
            backend.stop()
        return result
    finally:
        if not on_shared_thread:  # replicas that are threads share the switch, and may not all have finished
            misc.XLA_CFG["is_xla"] = was_xla


def _xla_replica(index: int, job: Callable[[Options], object], options: Options, outcomes: Path) -> None:
    (outcomes / f"result-{index:05}").write_bytes(pickle.dumps(_run_here(job, options)))


def _local_rank(rank: int, job: Callable[[Options], object], options: Options, outcomes: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(options.nproc))
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        result = _run_here(job, options, meet_at=(outcomes / "meeting").as_uri())
    except Exception as error:
        if not hasattr(error, "exit_status"):
            traceback.print_exc()
            error = RunError(f"rank {rank} failed: {error!r}")
        order = "later" if str(error).startswith("another rank") else "first"
        (outcomes / f"error-{order}-{time.time_ns()}").write_bytes(pickle.dumps(error))
        sys.exit(1)
    (outcomes / f"result-{rank:05}").write_bytes(pickle.dumps(result))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_processes(job: Callable[[Options], object], options: Options, outcomes: Path) -> None:
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=_local_rank, args=(rank, job, options, outcomes)) for rank in range(options.nproc)]
    with _environment(OMP_NUM_THREADS=str(max(1, usable_cores() // options.nproc))):
        for process in ranks:
            process.start()
    with _forwarding_signals():
        while (alive := [p for p in ranks if p.is_alive()]) and not any(p.exitcode for p in ranks):
            wait([process.sentinel for process in alive])
    killed = [(rank, -code) for rank, process in enumerate(ranks) if (code := process.exitcode or 0) < 0]
    deadline = time.monotonic() + GRACE_SECONDS
    for process in ranks:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
    if killed:
        rank, number = killed[0]
        hint = ", as happens when memory runs out" if number == signal.SIGKILL else ""
        raise RunError(f"rank {rank} was killed by {signal.Signals(number).name}{hint}")
    if errors := sorted(outcomes.glob("error-*")):
        raise pickle.loads(errors[0].read_bytes())
    if not any(outcomes.glob("result-*")):
        raise RunError(f"the ranks ended with the exit statuses {[process.exitcode for process in ranks]}")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _environment(**defaults: str) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextmanager
def handling_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only the main thread may set handlers
        yield
        return
    before = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def _forwarding_signals() -> Any:
    """Lets the ranks save and stop by themselves. Until there are any, a signal ends this process."""

    def forward(number: int, frame: object) -> None:
        children = multiprocessing.active_children()
        if not children:
            raise KeyboardInterrupt
        for child in children:
            child.terminate()

    return handling_stop_signals(forward)


def _adopt_scheduler_ranks(options: DeviceOptions) -> None:
    """Translates `srun`'s or Open MPI's variables into torchrun's."""
    env = os.environ
    if "RANK" in env:
        return
    if options.dist_on_itp:
        names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
        if not all(name in env for name in names):
            raise UsageError(f"--dist_on_itp needs mpirun's variables: {', '.join(names)}")
    elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
        env.setdefault("MASTER_ADDR", first_slurm_host(env["SLURM_STEP_NODELIST"]))
        env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))
    else:
        return
    env.update(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK"), (env[name] for name in names), strict=True))


def first_slurm_host(node_list: str) -> str:
    """`gpu[03-05,09],big1` gives `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]
