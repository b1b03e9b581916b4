"""Starts a recipe or tool on its devices: in this process, in local processes, under torchrun or Slurm, or on XLA."""

import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from util import cluster, misc, ranks
from util.cli import ignoring_closed_output, report
from util.errors import Interrupted, RunError, UsageError
from util.heartbeat import Heartbeat, LostPeer
from util.options import PythonCall, option
from util.plugins import PluginOptions, load_plugins
from util.signals import HandlersSetOnUnpickling, reclaim_stop_signals

Result = TypeVar("Result")
Options = TypeVar("Options", bound="DeviceOptions")
Work = Callable[[Callable[[Exception], None]], object]  # a rank's job, which takes `on_failure`
MEETING_PLACE = "VISION_RECIPES_MEETING_PLACE"


@dataclass(frozen=True)
class DeviceOptions(PluginOptions):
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
    cluster.adopt_scheduler_ranks(options.dist_on_itp)
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if options.nproc > (most := max(16, cluster.usable_cores())):
        raise UsageError(
            f"--nproc {options.nproc} is more than the {most} that this host allows: give one for each GPU"
        )
    if options.nproc > 1 and launched:
        raise UsageError("--nproc starts processes itself: leave it out under torchrun or srun")
    if options.spmd and (launched or options.nproc > 1):
        raise UsageError("--spmd is one process over all devices: start it without torchrun or --nproc")
    if options.xla:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # or SPMD repeats a deprecation notice at every compilation
    call = options.python_call
    if options.xla and not options.spmd and _has_xla_replicas(options):
        start: Callable[[Work, Path, PythonCall | None], None] = _start_xla_replicas
    elif options.nproc > 1 or (options.xla and call and not launched):
        # A process cannot leave SPMD again, and autograd knows only the devices that were there at its first use.
        start = partial(_start_processes, options.nproc)
    else:
        return _run_here(job, options, on_failure=report if launched else lambda error: None)
    with tempfile.TemporaryDirectory(prefix="vision-recipes-") as folder:
        outcomes = Path(folder)
        work: Work = partial(_run_here, job, options)
        if call:
            relay = PythonCall(call.on_epoch and partial(ranks.write_epoch_line, outcomes))
            work = ranks.pickled(partial(_run_here, job, replace(options, python_call=relay)), outcomes / "call")
        start(work, outcomes, call)
        return ranks.outcome(outcomes)


def _run_here(job: Callable[[Options], Result], options: Options, on_failure: Callable[[Exception], None]) -> Result:
    """`on_failure` comes before leaving the group, which may hang, and at which a launcher kills this process."""
    with ExitStack() as stack:
        stack.enter_context(ignoring_closed_output())
        if threading.current_thread() is threading.main_thread():  # replicas that are threads share the switch
            stack.callback(misc.XLA_CFG.update, is_xla=misc.XLA_CFG["is_xla"])
        misc.XLA_CFG["is_xla"] = options.xla
        backend, users_own_group = misc.backend(), dist.is_initialized()
        _start_backend(backend, options)
        if dist.is_initialized() and not users_own_group:
            stack.enter_context(Heartbeat(leave=backend.stop))
        else:
            stack.callback(backend.stop)
        try:
            return _finish_together(job, options)
        except Exception as error:
            failure = _explained(error, options)
            on_failure(failure)
            if failure is error:
                raise
            raise failure from None


def _start_backend(backend: Any, options: DeviceOptions) -> None:
    if options.spmd:
        backend.use_spmd(options.tensor_parallel)
    cluster.choose_gloo_interface()
    try:
        backend.start(cluster.own_device(options.device), os.environ.get(MEETING_PLACE, options.dist_url))
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        advice = "Set GLOO_SOCKET_IFNAME to the network interface that joins the hosts"
        raise RunError(f"the ranks cannot reach one another ({error}). {advice}") from None
    backend.allow_tf32(options.resolved_precision() != "fp32")
    if options.xla:
        backend.enable_compilation_cache()


def _finish_together(job: Callable[[Options], Result], options: Options) -> Result:
    """A launcher ends all ranks when the first one leaves, and the master may still be uploading."""
    load_plugins(options.plugin)
    try:
        result = job(options)
    except Interrupted:  # the ranks voted for it
        misc.wait_for_all("interrupted")
        raise
    misc.wait_for_all("finished")
    return result


def _explained(error: Exception, options: DeviceOptions) -> Exception:
    if hasattr(error, "exit_status"):
        return error
    if misc.backend().lost_a_peer(error):
        return LostPeer()
    if misc.backend().is_out_of_memory(error):
        remedy = "lower --batch_size" if hasattr(options, "batch_size") else "use fewer or smaller images"
        return RunError(f"out of memory: {remedy}, or use a device with more")
    return error


def _worker(index: int, work: Work, outcomes: Path, _: object = None) -> None:
    """One rank, which writes its result or its error to `outcomes` for the process that started it."""
    reclaim_stop_signals()
    ranks.run_as_child(index, work, outcomes)


def _has_xla_replicas(options: DeviceOptions) -> bool:
    """Whether torch_xla starts the ranks, as on a TPU. XLA's CPU device is one for each process."""
    from util.backends import xla

    if xla.on_cpu():
        xla.require_one_cpu_device()
        return False
    if options.nproc > 1 or dist.is_torchelastic_launched() or int(os.environ.get("LOCAL_RANK", 0)):
        raise UsageError(
            "on a TPU, --xla itself starts a replica for each core, and processes from another launcher would train "
            "apart. Leave out torchrun and --nproc, and start the command once on each host"
        )
    return True


def _start_xla_replicas(work: Work, outcomes: Path, call: PythonCall | None) -> None:
    from util.backends import xla

    earlier_children = set(multiprocessing.active_children())
    with ranks.main_module_hidden() if call else nullcontext(), ThreadPool(1) as pool:
        launching = pool.apply_async(xla.launch, (_worker, (work, outcomes, HandlersSetOnUnpickling())))
        ranks.supervise(
            lambda: set(multiprocessing.active_children()) - earlier_children, launching.ready, outcomes, call
        )
    if not ranks.any_failed(outcomes):
        launching.get()


def _start_processes(count: int, work: Work, outcomes: Path, call: PythonCall | None) -> None:
    """Not torch.distributed.elastic's: it takes over SIGTERM and SIGINT, at which the ranks must vote and save."""
    context = multiprocessing.get_context("spawn")
    local = [context.Process(target=_local_rank, args=(rank, count, work, outcomes)) for rank in range(count)]
    with ranks.main_module_hidden() if call else nullcontext():
        for process in local:
            process.start()
    ranks.supervise(lambda: local, lambda: not any(process.is_alive() for process in local), outcomes, call)


def _local_rank(rank: int, count: int, work: Work, outcomes: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ[MEETING_PLACE] = (outcomes / "meeting").as_uri()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(cluster.own_cores())
    _worker(rank, work, outcomes)
