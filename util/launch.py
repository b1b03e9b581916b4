"""Starts a recipe or tool on its devices: in this process, in local processes, under torchrun or Slurm, or on XLA."""

import multiprocessing
import os
import pickle
import re
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from util import misc
from util.errors import RunError, UsageError
from util.files import replacing
from util.options import option
from util.signals import ListenOnArrival, handling_stop_signals

Result = TypeVar("Result")
Options = TypeVar("Options", bound="DeviceOptions")
MEETING_PLACE = "VISION_RECIPES_MEETING_PLACE"
GRACE_SECONDS = 20  # for the other ranks to notice a failure and finish writing, before they are killed


class LostPeer(RunError):
    """This rank failed only because another one did."""


@dataclass(frozen=True)
class DeviceOptions:
    device: str | None = option(None, "cpu, cuda or mps; unset: a GPU if there is one", runtime=True)
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = option(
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
        if self.precision == "tf32" and misc.backend().device.type != "cuda":
            return "fp32"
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
    if options.nproc > 1 or (options.xla and not options.spmd):
        with tempfile.TemporaryDirectory(prefix="vision-recipes-") as folder:
            outcomes = Path(folder)
            (_start_processes if options.nproc > 1 else _start_xla_replicas)(job, options, outcomes)
            if errors := sorted(outcomes.glob("error-*")):
                raise pickle.loads(errors[0].read_bytes())
            return pickle.loads(min(outcomes.glob("result-*")).read_bytes())
    return _run_here(job, options)


def _run_here(job: Callable[[Options], Result], options: Options) -> Result:
    was_xla, misc.XLA_CFG["is_xla"] = misc.XLA_CFG["is_xla"], options.xla
    try:
        backend: Any = misc.backend()
        if options.spmd:
            backend.use_spmd(options.tensor_parallel)
        backend.start(options.device, os.environ.get(MEETING_PLACE, options.dist_url))
        try:
            backend.allow_tf32(options.resolved_precision() != "fp32")
            result = job(options)
            misc.barrier("finished")
        except Exception as error:
            if backend.lost_a_peer(error):
                raise LostPeer("another rank failed or was killed, so this one stops too") from None
            raise
        finally:
            backend.stop()
        return result
    finally:
        if threading.current_thread() is threading.main_thread():  # replicas that are threads share the switch
            misc.XLA_CFG["is_xla"] = was_xla


def _worker(index: int, job: Callable[[Options], object], options: Options, outcomes: Path, _: object = None) -> None:
    """One rank, which leaves its result or its error in `outcomes` for the process that started it."""
    try:
        name, outcome = f"result-{index:05}", _run_here(job, options)
    except Exception as error:
        name, outcome = f"error-{isinstance(error, LostPeer):d}-{time.time_ns()}", error  # causes sort first
        if not hasattr(error, "exit_status"):
            traceback.print_exc()
            outcome = RunError(f"rank {os.environ.get('RANK', index)} failed: {error!r}")
    with replacing(outcomes / name) as partial:
        partial.write_bytes(pickle.dumps(outcome))


def _start_xla_replicas(job: Callable[[Options], object], options: Options, outcomes: Path) -> None:
    from util.backends import xla

    arguments = (job, options, outcomes, ListenOnArrival())
    if xla.on_cpu() or "TORCHELASTIC_RUN_ID" in os.environ:  # the one replica is this process
        xla.launch(_worker, arguments)
        return
    strangers = set(multiprocessing.active_children())
    with ThreadPool(1) as pool:
        launching = pool.apply_async(xla.launch, (_worker, arguments))
        _supervise(lambda: set(multiprocessing.active_children()) - strangers, launching.ready, outcomes)
    if not any(outcomes.glob("error-*")):
        launching.get()


def _start_processes(job: Callable[[Options], object], options: Options, outcomes: Path) -> None:
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=_local_rank, args=(rank, job, options, outcomes)) for rank in range(options.nproc)]
    for process in ranks:
        process.start()
    _supervise(lambda: ranks, lambda: not any(process.is_alive() for process in ranks), outcomes)


def _local_rank(rank: int, job: Callable[[Options], object], options: Options, outcomes: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(options.nproc))
    os.environ[MEETING_PLACE] = (outcomes / "meeting").as_uri()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, usable_cores() // options.nproc))
    threading.Thread(target=_die_with_parent, daemon=True).start()
    _worker(rank, job, options, outcomes)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _supervise(current: Callable[[], Iterable[BaseProcess]], finished: Callable[[], bool], outcomes: Path) -> None:
    """Waits for the ranks, passes stop signals on, and ends them all if one fails or dies."""
    ranks: dict[BaseProcess, None] = {}

    def pass_on(number: int, frame: object) -> None:
        for process in ranks:
            process.terminate()

    with handling_stop_signals(pass_on):
        while True:
            ranks |= dict.fromkeys(current())
            if finished() or any(process.exitcode for process in ranks) or any(outcomes.glob("error-*")):
                break
            time.sleep(0.1)
    deaths = [(rank, process.exitcode) for rank, process in enumerate(ranks) if process.exitcode]
    deadline = time.monotonic() + GRACE_SECONDS
    while not finished() and time.monotonic() < deadline:
        time.sleep(0.1)
    deaths += [(rank, process.exitcode) for rank, process in enumerate(ranks) if process.exitcode]
    for process in ranks:
        process.kill()
    if deaths and not any(outcomes.glob("error-0-*")):
        rank, status = deaths[0]
        if status > 0:
            raise RunError(f"rank {rank} ended with exit status {status}")
        name = signal.Signals(-status).name
        raise RunError(f"rank {rank} was killed by {name}" + ", as when memory runs out" * (name == "SIGKILL"))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
