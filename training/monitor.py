"""Watches the steps of an epoch without waiting for them."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from training.progress import ProgressBar
from util import misc
from util.errors import RunError


@dataclass(frozen=True)
class _Step:
    number: int
    epoch: float  # fractional, at the step's end
    lr: float
    images: int
    figures: list[Tensor]  # each phase's [loss, gradient norm, *those that are only logged], still on the device


class Monitor:
    """Each step leaves a few numbers a phase on the device. They are read together at log steps, and before a save.

    So every step is checked and counted, the first bad one is known exactly, and XLA sees one graph.
    """

    _returns_norms = False  # a user's own loop gets the means that it has always got

    def __init__(self, writer: Any = None) -> None:
        self.writer = writer
        self.log_interval: int = misc.XLA_CFG["logging_interval"]
        self.max_skipped: int | None = None  # None: the first step that is not finite ends the run
        self.step = self.epoch = self.epoch_step = self.epoch_steps = self.skipped = 0
        self.sums: dict[str, list[float]] = {}  # name: [total, count], over the epoch so far
        self.logged_names: list[list[str]] = []  # for each phase, of its figures after the first two
        self._unread: list[_Step] = []
        self._phases: list[str] = []
        self._bar: ProgressBar | None = None

    @property
    def skips_bad_steps(self) -> bool:
        return self.max_skipped is not None

    def start_epoch(self, epoch: int, steps: int, phases: list[str]) -> int:
        """Returns the number of this epoch's steps that are already done."""
        self._locate(epoch, steps)
        self.epoch_steps, self._phases = steps, phases
        self._bar = self._progress_bar()
        return self.epoch_step

    def _locate(self, epoch: int, steps: int) -> None:
        self.epoch, self.epoch_step, self.step, self.sums = epoch, 0, epoch * steps, {}

    def _progress_bar(self) -> ProgressBar:
        return ProgressBar(f"epoch {self.epoch}", self.epoch_step, self.epoch_steps, self.epoch_steps)

    def start_step(self) -> None:
        """A user's own script keeps its own random stream."""

    def end_step(self, figures: list[Tensor], lr: float, images: int) -> bool:
        """Returns whether to stop."""
        self.step += 1
        self.epoch_step += 1
        self._unread.append(_Step(self.step, self.epoch + self.epoch_step / self.epoch_steps, lr, images, figures))
        if self.is_log_step:
            self.catch_up()
        else:
            misc.backend().run_pending()
        return False

    @property
    def is_log_step(self) -> bool:
        return self.step % self.log_interval == 0 or self.epoch_step == self.epoch_steps

    def catch_up(self) -> None:
        """Reads all steps so far. Raises on every rank if any of them, on any rank, was not finite."""
        steps, self._unread = self._unread, []
        if steps:
            tensors = [figures for step in steps for figures in step.figures]
            misc.backend().when_computed(tensors, partial(self._read, steps))
        misc.backend().run_pending()

    def epoch_means(self) -> dict[str, float]:
        self.catch_up()
        self.close_bar()
        means = {name: total / count for name, (total, count) in self.sums.items()}
        return {name: mean for name, mean in means.items() if self._returns_norms or not name.endswith("grad_norm")}

    def close_bar(self) -> None:
        if self._bar:
            self._bar.close()

    def _read(self, steps: list[_Step], values: Tensor) -> None:
        means = misc.all_reduce_mean(values.to(torch.float64)).view(len(steps), len(self._phases), -1)
        recent = defaultdict(list)
        for step, rows in zip(steps, means.tolist(), strict=True):
            if self._is_bad(step, rows):
                continue
            for name, value in self._named(step, rows).items():
                total = self.sums.setdefault(name, [0.0, 0])
                total[0] += value
                total[1] += 1
                recent[name].append(value)
        self._show(steps, recent)

    def _named(self, step: _Step, rows: list[list[float]]) -> dict[str, float]:
        """Means over a phase's updates. Where there are several phases, each has its loss and norm beside the total."""
        values = defaultdict(list)
        for phase, row, names in zip(self._phases, rows, self.logged_names or repeat(()), strict=False):
            for name, value in zip(["loss", *names], [row[0], *row[2:]], strict=False):
                if math.isfinite(value):  # fp16's norm overflows now and then
                    values[f"{phase}_{name}" if name in ("loss", "grad_norm") else name].append(value)
        means = {name: sum(found) / len(found) for name, found in values.items()}
        phases = list(dict.fromkeys(self._phases))
        take = means.pop if len(phases) == 1 else means.get
        named = {"loss": sum(take(f"{phase}_loss", 0.0) for phase in phases)}
        if all(f"{phase}_grad_norm" in means for phase in phases):
            named["grad_norm"] = math.hypot(*(take(f"{phase}_grad_norm", 0.0) for phase in phases))
        return named | means | {"lr": step.lr}

    def _is_bad(self, step: _Step, rows: list[list[float]]) -> bool:
        owners = [f"{phase}'s" if phase else "the" for phase in self._phases]
        faults = [
            f"{owner} {what} is not finite ({value}) at step {step.number}"
            for owner, row in zip(owners, rows, strict=True)
            for what, value in zip(("loss", "gradient"), row, strict=False)
            if not math.isfinite(value)
        ]
        if not faults:
            return False
        if self.max_skipped is None:
            raise self.failure(faults[0])
        self.skipped += 1
        if self.skipped > self.max_skipped:
            raise self.failure(f"{faults[0]}, after the {self.max_skipped} skipped steps that --max_skipped allows")
        misc.warn(f"{faults[0]}: skipped ({self.skipped} of at most {self.max_skipped})")
        return True

    def failure(self, fault: str) -> RunError:
        return RunError(fault)

    def _show(self, steps: list[_Step], recent: dict[str, list[float]]) -> None:
        assert self._bar is not None
        self._bar.advance(len(steps), sum(step.images for step in steps), recent)
        if self.writer is not None:
            for name, values in recent.items():
                tag, value = ("lr", values[-1]) if name == "lr" else (f"train_{name}", sum(values) / len(values))
                self.writer.add_scalar(tag, value, round(steps[-1].epoch * 1000))
