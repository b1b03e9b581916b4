"""Two real XLA replicas on XLA's CPU devices, a thread each as on a TPU v2 or v3, taking the TPU's branches.

    python tests/stand_ins/xla_replicas.py main_pretrain.py --xla --max_steps 4
    [ended] = in_processes(on_replicas, train, "pretrain", photos, "run", "--xla")

The launcher, the compiler and the collectives are torch_xla's own. It says nothing of a TPU's speed or precision.
When the replicas have not met for STAND_IN_SECONDS (90), it prints every thread's stack and ends with status 1.
"""

import ctypes
import faulthandler
import os
import runpy
import signal
import sys
import threading
from functools import partial
from pathlib import Path

REPLICAS = 2
_started = threading.Barrier(REPLICAS)


def on_replicas(function, *arguments):
    """`function(*arguments)`, in which `--xla` starts two replicas. The process must not have used XLA yet."""
    os.environ.update(
        PJRT_DEVICE="CPU",
        CPU_NUM_DEVICES=str(REPLICAS),
        PJRT_CPU_ASYNC_CLIENT="0",  # a collective that waits must not hold up a queue that the other replica is in
        XLA_THREAD_POOL_SIZE="8",  # nor take the last thread, on a machine with few cores
    )
    import torch_xla
    import torch_xla.core.xla_model as xm

    from util.backends import xla

    xla.on_cpu = lambda: False
    torch_xla.launch = partial(_launch, torch_xla.launch)
    torch_xla._XLAC._xla_step_marker = partial(_compile_in_turn, threading.Lock(), torch_xla._XLAC._xla_step_marker)
    xm.all_gather = partial(xm.all_gather, pin_layout=False)  # the pinned one traces another graph on each rank
    meeting = threading.Barrier(REPLICAS, action=_restart_watchdog)
    for name in ("xla_rendezvous", "all_reduce", "all_gather"):
        setattr(xm, name, partial(_together, meeting, getattr(xm, name)))
    memory = {"peak_bytes_used": 0, "bytes_used": 0, "bytes_limit": int(os.environ.get("STAND_IN_BYTES", 16e9))}
    xm.get_memory_info = lambda device=None: memory  # a CPU device keeps no such metrics
    return function(*arguments)


def _launch(real_launch, worker, arguments, **_):
    """Forks where a TPU host spawns, so that the replicas' process has these patches and those of a test."""
    real_launch(_replica, (worker, *arguments), start_method="fork")


def _replica(index, worker, *arguments):
    import fsspec.asyn
    import torch
    import torch_xla

    fsspec.asyn.reset_lock()  # a spawned process would have no dead event loop, which an old fsspec keeps
    _restart_watchdog()
    for number in (signal.SIGINT, signal.SIGTERM):  # libtpu, as it starts, sets handlers that end the process
        ctypes.CDLL(None).signal(number, None)
    anchor = torch.zeros(2).to(torch_xla.device())  # without a live tensor, a sync waits for device 0
    _started.wait()
    worker(index, *arguments)
    del anchor


def _compile_in_turn(compiling, step_marker, device, *arguments, **keywords):
    """The CPU runtime pairs collectives by their executable, so the second replica must find the first one's."""
    import torch_xla.core.xla_model as xm

    xm.wait_device_ops(xm.xla_real_devices([device]))
    with compiling:
        step_marker(device, *arguments, **keywords)


def _together(meeting, collective, *arguments, **keywords):
    """The CPU runtime aborts a collective that waits ten seconds, and the master often works alone for longer."""
    meeting.wait()
    return collective(*arguments, **keywords)


def _restart_watchdog():
    faulthandler.dump_traceback_later(float(os.environ.get("STAND_IN_SECONDS", 90)), exit=True, file=2)


if __name__ == "__main__":
    tests = Path(__file__).resolve().parents[1]
    del sys.argv[0]
    sys.path[:1] = [str(Path(sys.argv[0]).resolve().parent), str(tests.parent), str(tests)]
    from stand_ins import xla_replicas  # by name: `_replica` is pickled, and the script takes over `__main__`

    xla_replicas.on_replicas(runpy.run_path, sys.argv[0], None, "__main__")
