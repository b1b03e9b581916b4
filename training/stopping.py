"""When a run saves out of turn, and when it ends early. All ranks reach the same answers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from evaluation.metric import Metric
from training.options import RunOptions
from util import misc
from util.errors import UsageError, did_you_mean
from util.signals import requested_stop

_LOWER_IS_BETTER = {"loss", "fid", "kid", "distance"}  # for the first release's scripts, which give bare names


class Best:
    """The best value of one figure so far, and the evaluations since. `metrics[0]` is the recipe's own choice."""

    def __init__(self, options: RunOptions, metrics: Sequence[str]) -> None:
        self.metric, self.patience = str(options.best_metric or metrics[0]), options.patience
        if self.metric not in metrics:
            hint = did_you_mean(self.metric, metrics)
            raise UsageError(
                f"--best_metric {self.metric} is not among this run's figures ({', '.join(metrics)}).{hint}"
            )
        declared = metrics[metrics.index(self.metric)]
        if not isinstance(declared, Metric):
            declared = Metric(declared, higher_is_better=not _LOWER_IS_BETTER & set(declared.split("_")))
        self._sign = 1 if declared.higher_is_better else -1
        self.value: float | None = None
        self.epoch: int | None = None
        self.since = 0

    def improves(self, figures: dict[str, Any], epoch: int) -> bool:
        if self.metric not in figures:
            return False
        value, sign = figures[self.metric], self._sign
        if self.value is not None and not sign * value > sign * self.value:
            self.since += 1
            return False
        self.value, self.epoch, self.since = value, epoch, 0
        return True

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.since >= self.patience

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "value": self.value, "epoch": self.epoch, "since": self.since}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self.metric:
            self.value, self.epoch, self.since = state["value"], state["epoch"], state["since"]


@dataclass(frozen=True)
class Verdict:
    signal: int = 0
    out_of_time: bool = False
    save: bool = False


class Clock:
    """Clocks and signals differ between ranks, so what they ask for is put to a vote."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.started = self.last_save = time.monotonic()

    def ask_all_ranks(self) -> Verdict:
        now, hours, minutes = time.monotonic(), self.options.max_hours, self.options.ckpt_minutes
        wishes = [
            requested_stop(),
            hours is not None and now - self.started >= hours * 3600,
            minutes is not None and now - self.last_save >= minutes * 60,
        ]
        signal, out_of_time, save = misc.backend().reduce("stop", torch.tensor(wishes), maximum=True).tolist()
        return Verdict(signal, bool(out_of_time), bool(save))
