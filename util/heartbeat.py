"""Ends every rank soon after one has failed, on whichever host, and whatever the others are waiting for.

A rank that waits for a GPU's collective learns nothing of a peer's end until the time-out. So a thread of each rank
keeps up a heartbeat with the others, which goes on while the master downloads or uploads.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from util.cli import report
from util.errors import RunError

GRACE_SECONDS = 20  # for the other ranks to notice a failure and finish writing, before they are killed
_BEAT_SECONDS = 1
_SILENCE = timedelta(minutes=5)  # of a host that has vanished without closing its sockets
_DONE, _RUNNING, _FAILED = range(3)  # the ranks agree on the greatest


class LostPeer(RunError):
    """This rank failed only because another one did."""

    def __init__(self, message: str = "another rank failed or was killed, so this one stops too") -> None:
        super().__init__(message)


class Heartbeat:
    """A context for the life of a process group, which `leave` destroys."""

    def __init__(self, leave: Callable[[], None]) -> None:
        self._leave, self._state, self._ended = leave, _RUNNING, threading.Event()
        self._group = dist.new_group(backend="gloo", timeout=_SILENCE)
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._state = _FAILED if error else _DONE
        self._ended.set()
        leaving = threading.Thread(target=self._close, daemon=True)
        leaving.start()
        leaving.join(GRACE_SECONDS if error else None)  # NCCL waits for collectives that may never end

    def _close(self) -> None:
        self._thread.join()
        del self._group  # its sockets close with the last reference
        self._leave()

    def _beat(self) -> None:
        with suppress(RuntimeError):  # a peer's sockets have closed, or it is silent
            while self._agreed_state() == _RUNNING:
                self._ended.wait(_BEAT_SECONDS)
        if not self._ended.wait(GRACE_SECONDS):
            report(LostPeer())
            os._exit(1)

    def _agreed_state(self) -> int:
        state = torch.tensor([self._state])
        dist.all_reduce(state, dist.ReduceOp.MAX, group=self._group)
        return int(state)
