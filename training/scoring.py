"""A run's evaluations: the latest metrics, and whether they are the best so far."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from evaluation.metric import Metric, wilson_interval
from training.options import RunOptions
from training.resuming import Progress
from training.state import TrainingState
from util import misc
from util.errors import UsageError, did_you_mean

Metrics = dict[str, Any]
_ACCURACY = re.compile(r"(ema_|(teacher_|start_)?probe_)?acc[15](_flips)?")


class Best:
    """The best value of one metric so far, and the evaluations since. `metrics[0]` is the recipe's own choice."""

    def __init__(self, options: RunOptions, metrics: Sequence[Metric], may_choose: bool) -> None:
        self.may_choose = may_choose  # or else the latest counts as the best
        self.metric, self.patience = str(options.best_metric or metrics[0]), options.patience
        if self.metric not in metrics:
            hint = did_you_mean(self.metric, metrics)
            raise UsageError(
                f"--best_metric {self.metric} is not among this run's metrics ({', '.join(metrics)}).{hint}"
            )
        declared = metrics[metrics.index(self.metric)]
        if not isinstance(declared, Metric):
            raise UsageError(
                f'`run.track` must know which way is better: give Metric("{declared}", higher_is_better=…)'
            )
        self._sign = 1 if declared.higher_is_better else -1
        self.value: float | None = None
        self.epoch: int | None = None
        self.since = 0

    def improves(self, metrics: dict[str, Any], epoch: int) -> bool:
        if self.metric not in metrics:
            return False
        value, sign = metrics[self.metric], self._sign
        if self.may_choose and self.value is not None and not sign * value > sign * self.value:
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
        if state["metric"] == self.metric and self.may_choose:
            self.value, self.epoch, self.since = state["value"], state["epoch"], state["since"]


class Evaluations:
    best: Best
    evaluation: Callable[[], Metrics]

    def __init__(self) -> None:
        self.metrics: Metrics = {}
        self.evaluated_at = -1  # the step of the latest scheduled evaluation
        self.has_unsaved_best = False

    @property
    def scalars(self) -> dict[str, float]:
        return {name: value for name, value in self.metrics.items() if isinstance(value, float)}

    def line(self) -> str:
        """The metrics with their count, and each accuracy's interval."""
        parts = [f"{name} {value:.4g}{self._interval_text(name)}" for name, value in self.scalars.items()]
        return "  ".join(
            parts + [f"{name} {self.metrics[name]:,}" for name in ("n", "probe_n") if name in self.metrics]
        )

    def _interval(self, name: str) -> tuple[float, float] | None:
        count = self.metrics.get("probe_n" if "probe" in name else "n")
        return wilson_interval(self.metrics[name], count) if count and _ACCURACY.fullmatch(name) else None

    def _interval_text(self, name: str) -> str:
        return " (95%: {:.1f} to {:.1f})".format(*found) if (found := self._interval(name)) else ""

    def belongs_in_best_file(self, is_ending: bool) -> bool:
        """An unscheduled evaluation is the best only until the first scheduled one."""
        if not self.best.may_choose:
            return is_ending
        return self.has_unsaved_best or (self.best.value is None and self.best.metric in self.metrics)

    def score(self, state: TrainingState) -> None:
        state.broadcast_buffers()
        self.metrics = misc.broadcast(self.evaluation())

    def count(self, step: int, epoch: int) -> None:
        self.evaluated_at = step
        self.has_unsaved_best |= self.best.improves(self.metrics, epoch) and self.best.may_choose

    def restore(self, progress: Progress) -> None:
        self.metrics, self.evaluated_at = progress.metrics, progress.evaluated_at
        self.best.load_state_dict(progress.best)

    def results(self) -> Metrics:
        intervals = {f"{name}_interval": list(found) for name in self.scalars if (found := self._interval(name))}
        best = self.best.state_dict() if self.best.value is not None else None
        return {"best": best, **self.metrics, **intervals}
