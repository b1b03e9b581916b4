"""A backend's ranks and their collectives, over torch.distributed."""

import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from util.errors import RunError

_LONG_WAIT = timedelta(hours=6)  # for a master that downloads, lists or uploads while the others wait
_USUAL_WAIT = timedelta(minutes=30)  # only a deadlock takes this long: `util.heartbeat` notices a rank that fails
if not hasattr(getattr(dist, "ProcessGroup", None), "set_timeout"):  # torch 2.8 keeps a group's first time-out
    _USUAL_WAIT = _LONG_WAIT


class Processes:
    def __init__(self) -> None:
        self._host_group: dist.ProcessGroup | None = None  # gloo beside NCCL, so that votes never wait for a GPU
        self._owns_group = False

    @property
    def rank(self) -> int:
        return dist.get_rank() if _grouped() else 0

    @property
    def world_size(self) -> int:
        return dist.get_world_size() if _grouped() else 1

    @property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self.rank))

    @property
    def device_count(self) -> int:
        return self.world_size

    @property
    def votes_are_cheap(self) -> bool:
        """Whether the ranks can agree on something at every step without stalling their devices."""
        return True

    def _join_group(self, kind: str, dist_url: str) -> None:
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        if world_size == 1 or _grouped():
            return
        rank = int(os.environ["RANK"])
        store = _fresh_store(dist_url, rank, world_size)
        dist.init_process_group(kind, store=store, rank=rank, world_size=world_size, timeout=_USUAL_WAIT)
        self._owns_group = True
        if kind != "gloo":
            self._host_group = dist.new_group(backend="gloo", timeout=_USUAL_WAIT)

    def stop(self) -> None:
        if self._owns_group:
            dist.destroy_process_group()
        self._host_group, self._owns_group = None, False

    @contextmanager
    def long_timeout(self) -> Iterator[None]:
        """Collectives on the host may wait for hours in this block. A user's own group keeps its time-out."""
        if not self._owns_group or _USUAL_WAIT == _LONG_WAIT:
            yield
            return
        group: Any = self._host_group or dist.group.WORLD
        group.set_timeout(_LONG_WAIT)
        try:
            yield
        finally:
            group.set_timeout(_USUAL_WAIT)

    def gather(self, name: str, value: Any) -> list[Any]:
        """Every rank's `value` (plain objects and CPU tensors), in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def broadcast(self, name: str, value: Any) -> Any:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0, group=self._host_group)
        return box[0]

    def reduce(self, name: str, values: Tensor, maximum: bool = False) -> Tensor:
        """The sum, or maximum, of a CPU tensor over the ranks."""
        if self.world_size == 1:
            return values
        on_host = self._host_group is not None or dist.get_backend() != "nccl"
        values = values.clone() if on_host else values.cuda()
        dist.all_reduce(values, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM, group=self._host_group)
        return values.cpu()

    def sum_on_device(self, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @torch.no_grad()
    def copy_from_master(self, tensors: Iterable[Tensor]) -> None:
        if self.world_size > 1:
            for tensor in tensors:
                dense = tensor.detach().contiguous()
                dist.broadcast(dense, src=0)
                tensor.copy_(dense)

    def lost_a_peer(self, error: BaseException) -> bool:
        signs = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
        return self.world_size > 1 and isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def _fresh_store(url: str, rank: int, world_size: int) -> dist.Store:
    """Each launch gets keys of its own, or it would read the last one's addresses.

    The store outlives a launch, and a restart by torchrun, whose count of restarts may differ between hosts.
    So the master names the launch, and each other rank asks for the name under a number that was never used.
    """
    store = _meeting(url, rank, world_size, os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"))
    if rank == 0:
        launch = _name_launch(store, world_size)
    else:
        launch = store.get(f"answer-{store.add('questions', 1)}").decode()
        store.add(f"joined-{launch}", 1)
    return dist.PrefixStore(launch, store)


def _name_launch(store: dist.Store, world_size: int) -> str:
    """Answers every question, since some may be from ranks that have died."""
    launch, answered, deadline = uuid.uuid4().hex, 0, time.monotonic() + _USUAL_WAIT.total_seconds()
    while (joined := 1 + store.add(f"joined-{launch}", 0)) < world_size:
        if time.monotonic() > deadline:
            raise RunError(f"only {joined} of {world_size} ranks have started: see the other hosts' output")
        while answered < store.add("questions", 0):
            answered += 1
            store.set(f"answer-{answered}", launch)
        time.sleep(0.01)
    return launch


@cache
def _meeting(url: str, rank: int, world_size: int, *address: str | None) -> dist.Store:
    store, _, _ = next(dist.rendezvous(url, rank, world_size, timeout=_USUAL_WAIT))
    store.set_timeout(_USUAL_WAIT)
    return dist.PrefixStore("vision-recipes", store)


def _grouped() -> bool:
    return dist.is_available() and dist.is_initialized()
