"""What Slurm, Open MPI or torchrun has given this process: its rank, its GPU, its cores and its network."""

import ipaddress
import math
import os
import re
import socket
import struct
import sys
from contextlib import suppress

import torch

from util.errors import UsageError


def adopt_scheduler_ranks(from_open_mpi: bool) -> None:
    """Translates `srun`'s or Open MPI's variables into torchrun's."""
    env = os.environ
    if "RANK" in env:
        return
    if from_open_mpi:
        names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
        if not all(name in env for name in names):
            raise UsageError(f"--dist_on_itp needs mpirun's variables: {', '.join(names)}")
        env.setdefault("LOCAL_WORLD_SIZE", env.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1"))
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


def _is_a_slurm_task() -> bool:
    """Whether `srun` started this rank itself, with no torchrun in between."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "LOCAL_WORLD_SIZE" not in os.environ


def own_device(asked: str | None) -> str | None:
    """Under `--gpus-per-task=1`, every task sees its own GPU as number 0, whatever its local rank."""
    if asked in (None, "cuda") and _is_a_slurm_task() and torch.cuda.device_count() == 1:
        return "cuda:0"
    return asked


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def own_cores() -> int:
    """This rank's share of the host. Slurm may or may not have bound the task to its cores."""
    env, cores = os.environ, usable_cores()
    if "SLURM_CPUS_PER_TASK" in env:
        cores = min(cores, int(env["SLURM_CPUS_PER_TASK"]))
    elif _is_a_slurm_task():
        tasks = math.ceil(int(env["SLURM_STEP_NUM_TASKS"]) / int(env.get("SLURM_STEP_NUM_NODES", 1)))
        cores = min(cores, int(env.get("SLURM_CPUS_ON_NODE") or cores) // tasks)
    return max(1, cores // int(env.get("LOCAL_WORLD_SIZE", 1)))


def choose_gloo_interface() -> None:
    """gloo listens where the host's own name points, often at loopback. The way to the master is a better guess."""
    env = os.environ
    hosts = int(env.get("GROUP_WORLD_SIZE") or env.get("SLURM_STEP_NUM_NODES") or 1)
    if hosts == 1 or "GLOO_SOCKET_IFNAME" in env or "MASTER_ADDR" not in env or sys.platform != "linux":
        return
    with suppress(OSError, KeyError, StopIteration):  # as on a network with IPv6 alone: gloo then chooses
        address, interfaces = _address_towards(env["MASTER_ADDR"]), _interfaces_by_address()
        if ipaddress.ip_address(address).is_loopback:  # this is the master, and the others cannot reach it there
            address = next(other for other in interfaces if not ipaddress.ip_address(other).is_loopback)
        env["GLOO_SOCKET_IFNAME"] = interfaces[address]


def _address_towards(host: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # chooses a route, and sends nothing
        return probe.getsockname()[0]


def _interfaces_by_address() -> dict[str, str]:
    import fcntl

    get_address, found = 0x8915, {}  # SIOCGIFADDR
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                answer = fcntl.ioctl(probe, get_address, struct.pack("40s", name.encode()))
                found[socket.inet_ntoa(answer[20:24])] = name
    return found
