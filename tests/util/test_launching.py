"""What schedulers, terminals and failing peers do to a job."""

import os
import pty
import signal
import socket
import subprocess
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from support import ROOT, Processes, at_step, checkpoint, in_processes, main, train

from data_pipeline.workers import useful_workers
from util import cluster, heartbeat, misc
from util.backends import eager, processes
from util.cli import exit_with
from util.errors import RunError, UsageError
from util.launch import DeviceOptions, launch

CPU = DeviceOptions(device="cpu")
SRUN = {"SLURM_STEP_NUM_TASKS": 16, "SLURM_STEP_NUM_NODES": 2}


@pytest.fixture
def environment(monkeypatch):
    def set_to(**values):
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in values.items()})

    return set_to


# Failing


def one_rank_fails(fault):
    def job(options):
        if misc.get_rank() == 1:
            {"error": lambda: 1 / 0, "death": lambda: os.kill(os.getpid(), signal.SIGKILL)}[fault]()
        threading.Event().wait()  # as for a GPU's collective

    heartbeat.GRACE_SECONDS = 2
    eager.EagerBackend.stop = lambda self: (print("leaving the group", flush=True), threading.Event().wait())
    launch(job, CPU)


@pytest.mark.processes
@pytest.mark.parametrize("fault", ["error", "death"])
def test_a_failed_rank_prints_first_and_ends_a_peer_that_waits_for_its_device(fault):
    waiting, failed = Processes(one_rank_fails, fault, ranks=2).wait(seconds=60)
    assert waiting.status == 1 and "another rank failed" in waiting.output
    if fault == "error":
        assert failed.status == 1 and failed.output.count("ZeroDivisionError") == 1
        assert failed.output.index("ZeroDivisionError") < failed.output.index("leaving the group")


def slow_master(options):
    processes._USUAL_WAIT, heartbeat.GRACE_SECONDS = timedelta(seconds=1), 0.5
    misc.wait_for_all("the short time-out holds from here")
    assert misc.on_master(lambda: (time.sleep(2.5), "uploaded")[1]) == "uploaded"
    print("waited for the upload", flush=True)
    heartbeat.GRACE_SECONDS = 20
    time.sleep(2.5 * misc.is_main_process())
    misc.barrier("a deadlock")


@pytest.mark.processes
def test_only_the_wait_for_the_masters_own_work_is_long():
    other = in_processes(launch, slow_master, CPU, ranks=2)[1]
    assert other.status == 1 and "Timed out" in other.output.partition("waited for the upload")[2]


def test_a_tool_that_runs_out_of_memory_says_so(capsys):
    with pytest.raises(RunError, match="out of memory"):
        launch(lambda options: torch.empty(1 << 60, dtype=torch.uint8), CPU)
    for allocate in (lambda: bytearray(1 << 60), lambda: torch.empty(1 << 60, dtype=torch.uint8)):
        with pytest.raises(SystemExit, match="1"):
            exit_with(allocate)
        assert capsys.readouterr().err.startswith("error: out of memory")


def test_an_absurd_nproc_is_refused_before_anything_starts():
    with pytest.raises(UsageError, match="--nproc 10000 is more than"):
        main("pretrain", "--nproc 10000")


# Terminals


def unread(kind, *run):
    reader, writer = os.pipe() if kind == "pipe" else pty.openpty()
    os.dup2(writer, 1), os.dup2(writer, 2)
    signal.signal(signal.SIGHUP, signal.SIG_IGN if kind == "nohup" else signal.SIG_DFL)

    def leave(run):
        os.close(reader)
        if kind != "pipe":
            os.kill(os.getpid(), signal.SIGHUP)

    at_step(2, leave)
    return train(*run)


@pytest.mark.processes
@pytest.mark.parametrize(("kind", "status", "step"), [("pipe", 0, 6), ("terminal", 129, 2), ("nohup", 0, 6)])
def test_a_run_whose_reader_leaves_goes_on_and_one_that_is_hung_up_on_saves(kind, status, step, photos):
    [ended] = in_processes(unread, kind, "pretrain", photos, "run", "--epochs 1 --log_interval 1")
    assert (ended.status, checkpoint("run")["step"]) == (status, step)


# Slurm


@pytest.mark.parametrize(
    ("variables", "affinity", "devices", "workers"),
    [
        (SRUN | {"SLURM_CPUS_PER_TASK": 12}, 12, 1, 11),
        (SRUN | {"SLURM_CPUS_PER_TASK": 12}, 96, 1, 11),  # a cluster that does not bind tasks
        (SRUN | {"SLURM_CPUS_ON_NODE": 96}, 96, 1, 11),
        ({"SLURM_STEP_NUM_TASKS": 2, "SLURM_CPUS_PER_TASK": 96, "LOCAL_WORLD_SIZE": 8}, 96, 1, 11),  # srun torchrun
        ({"LOCAL_WORLD_SIZE": 8}, 224, 1, 24),
        ({"LOCAL_WORLD_SIZE": 8}, 4, 1, 1),
        ({}, 96, 1, 24),
        ({}, 48, 8, 47),  # SPMD
    ],
)
def test_a_rank_has_workers_for_its_own_cores_and_devices(
    variables, affinity, devices, workers, environment, monkeypatch
):
    environment(**variables)
    monkeypatch.setattr(cluster, "usable_cores", lambda: affinity)
    monkeypatch.setattr(eager.EagerBackend, "device_count", devices)
    assert useful_workers() == workers


@pytest.mark.parametrize(("visible", "index"), [(1, 0), (8, 3)])
def test_a_slurm_task_takes_the_only_gpu_that_it_sees_or_else_that_of_its_local_rank(
    visible, index, environment, monkeypatch
):
    environment(**SRUN, SLURM_PROCID=11, SLURM_LOCALID=3, SLURM_JOB_ID=7, SLURM_STEP_NODELIST="gpu[1-2]")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    cluster.adopt_scheduler_ranks(from_open_mpi=False)
    assert eager.EagerBackend()._choose_device(cluster.own_device("cuda")) == torch.device("cuda", index)


@pytest.mark.parametrize(
    ("variables", "route", "chosen"),
    [
        (SRUN, "10.1.0.7", "ib0"),
        ({"GROUP_WORLD_SIZE": 2}, "127.0.0.1", "eth0"),
        (SRUN | {"GLOO_SOCKET_IFNAME": "mine"}, "10.1.0.7", "mine"),
        ({"GROUP_WORLD_SIZE": 1}, "127.0.0.1", None),
    ],
)
def test_between_hosts_gloo_takes_the_interface_that_leads_to_the_master(
    variables, route, chosen, environment, monkeypatch
):
    assert cluster._interfaces_by_address()[cluster._address_towards("127.0.0.1")] == "lo"
    environment(**variables, MASTER_ADDR="gpu1")
    monkeypatch.setattr(cluster, "_address_towards", lambda host: route)
    monkeypatch.setattr(
        cluster, "_interfaces_by_address", lambda: {"127.0.0.1": "lo", "10.0.0.7": "eth0", "10.1.0.7": "ib0"}
    )
    cluster.choose_gloo_interface()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen


@pytest.mark.parametrize(
    ("srun", "status", "events"),
    [
        ("exit 0", 0, []),
        ("exit 1", 1, []),
        ("kill -USR1 $PPID; until [ -e events ]; do sleep 0.05; done; sleep 0.2; echo saved >> events; exit 143", 143,
         ["scancel --signal=TERM 7", "saved", "scontrol requeue 7"]),
        ("kill -USR1 $PPID; until [ -e events ]; do sleep 0.05; done; exit 0", 0, ["scancel --signal=TERM 7"]),
    ],
    ids=["finished", "failed", "out of time", "finished just in time"],
)  # fmt: skip
def test_the_batch_file_requeues_only_a_run_that_it_stopped_and_only_after_the_save(srun, status, events):
    noted = 'echo "$(basename "$0") $*" >> events'
    for name, body in {"srun": f"sleep 0.2; {srun}", "scancel": noted, "scontrol": noted}.items():
        Path(name).write_text(f"#!/bin/bash\n{body}\n")
        Path(name).chmod(0o755)
    variables = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "DATA": "images", "SLURM_JOB_ID": "7"}
    assert subprocess.run(["bash", ROOT / "docs/pretrain.sbatch"], env=variables, timeout=30).returncode == status
    Path("events").touch()
    assert Path("events").read_text().splitlines() == events


def launch_three_times():
    return [launch(lambda _: misc.all_gather(misc.get_rank()), CPU) for _ in range(3)]


@pytest.mark.processes
@pytest.mark.parametrize("meeting", ["file", "port"])
def test_a_launchers_ranks_launch_one_job_after_another(meeting):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = {"VISION_RECIPES_MEETING_PLACE": "env://", "MASTER_ADDR": "127.0.0.1"}
        port["MASTER_PORT"] = free.getsockname()[1]
    ranks = Processes(launch_three_times, ranks=2, env=port if meeting == "port" else None)
    assert [ended.value for ended in ranks.wait(120)] == [[[0, 1]] * 3] * 2
