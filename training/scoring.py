"""A run's evaluations: the latest figures, and whether they are the best so far."""

from collections.abc import Callable
from typing import Any

from training.resuming import Progress
from training.state import TrainingState
from training.stopping import Best
from util import misc

Figures = dict[str, Any]


class Scoreboard:
    best: Best
    evaluation: Callable[[], Figures]

    def __init__(self) -> None:
        self.figures: Figures = {}
        self.counted_at = -1  # the latest step whose figures counted toward the best
        self.has_unsaved_best = False

    @property
    def scalars(self) -> dict[str, float]:
        return {name: value for name, value in self.figures.items() if isinstance(value, float)}

    @property
    def belongs_in_best_file(self) -> bool:
        """Figures from out of turn stand in until there are some that count."""
        return self.has_unsaved_best or (self.best.value is None and self.best.metric in self.figures)

    def score(self, state: TrainingState) -> None:
        state.adopt_masters_statistics()
        self.figures = misc.broadcast(self.evaluation())

    def count(self, step: int, epoch: int) -> None:
        self.counted_at = step
        self.has_unsaved_best |= self.best.improves(self.figures, epoch)

    def restore(self, progress: Progress) -> None:
        self.figures, self.counted_at = progress.figures, progress.evaluated_at
        self.best.load_state_dict(progress.best)

    def results(self) -> Figures:
        return {"best": self.best.state_dict() if self.best.value is not None else None, **self.figures}
