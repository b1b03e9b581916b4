"""The time that a run has taken, and when clocks and signals make it save or stop."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from training.options import RunOptions
from util import misc
from util.signals import request_stop, requested_stop


@dataclass(frozen=True)
class ClockVote:
    signal: int = 0
    out_of_time: bool = False
    save: bool = False


class Clock:
    """Clocks and signals differ between ranks, so what they ask for is put to a vote."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.started = self.last_save = time.monotonic()

    def vote(self) -> ClockVote:
        now, hours, minutes = time.monotonic(), self.options.max_hours, self.options.ckpt_minutes
        wishes = [
            requested_stop(),
            hours is not None and now - self.started >= hours * 3600,
            minutes is not None and now - self.last_save >= minutes * 60,
        ]
        signal, out_of_time, save = misc.backend().reduce("stop", torch.tensor(wishes), maximum=True).tolist()
        if signal:
            request_stop(signal)  # the master then waits less long for a bucket
        return ClockVote(signal, bool(out_of_time), bool(save))


class Stopwatch:
    """How fast a run trains, and how much time lies behind its weights."""

    def __init__(self) -> None:
        self.earlier: dict[str, float] | None = {}  # `spent` when the run resumed
        self._started, self._since = time.monotonic(), 0.0
        self._images, self._training_seconds = 0, 0.0

    def start(self) -> None:
        self._since = time.perf_counter()

    def pause(self, images: int) -> None:
        """After a step, so that evaluating and saving do not count toward the speed."""
        self._images += images
        self._training_seconds += time.perf_counter() - self._since

    def spent(self) -> dict[str, float] | None:
        """Seconds by hardware, over all starts. None if an earlier start kept no record."""
        if self.earlier is None:
            return None
        hardware = misc.backend().describe()
        return self.earlier | {hardware: round(self.earlier.get(hardware, 0) + time.monotonic() - self._started, 2)}

    def results(self) -> dict[str, Any]:
        return {
            "seconds": round(time.monotonic() - self._started, 1),
            "spent": self.spent(),
            "images_per_second": self._images / self._training_seconds if self._images else None,
        }
