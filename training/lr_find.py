"""The learning-rate range test (Smith 2017): raise the rate step by step, and see where the loss stops falling."""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from data_pipeline.loading.loaders import TrainLoader
from engine_pretrain import Monitor, train_steps
from evaluation.plots import plot_lr_range
from training.run import Run
from util import misc
from util.errors import RunError
from util.phase import Phase

LOWEST, HIGHEST, STEPS = 1e-6, 10.0, 100


class _RangeTest(Monitor):
    """Reads every step, since the test is meant to diverge and must stop when it does."""

    def __init__(self, run: Run, steps: int) -> None:
        super().__init__()
        self.run, self.steps = run, steps
        self.rates: list[float] = []
        self.losses: list[float] = []
        self.is_over = False

    def rate(self, epoch: float) -> float:
        return LOWEST * (HIGHEST / LOWEST) ** (len(self.rates) / max(self.steps - 1, 1))

    def start_step(self) -> None:
        misc.backend().seed(misc.derive_seed(self.run.options.seed, len(self.rates), misc.get_rank()))

    def end_step(self, metrics: list[Tensor], lr: float, images: int) -> bool:
        loss = misc.all_reduce_mean(misc.backend().fetch(metrics[0])[0].item())
        if math.isfinite(loss):
            self.rates.append(lr)
            self.losses.append(loss)
        self.is_over = not math.isfinite(loss) or loss > 4 * self.losses[0] or len(self.rates) == self.steps
        return self.is_over


def suggest_rate(rates: list[float], losses: list[float]) -> tuple[float, np.ndarray]:
    """A tenth of the rate at which the smoothed loss is lowest, and the smoothed loss."""
    smoothed = np.array([np.mean(losses[max(0, index - 2) : index + 3]) for index in range(len(losses))])
    return rates[int(smoothed.argmin())] / 10, smoothed


def find_learning_rate(run: Run, phase: Phase, loader: TrainLoader) -> dict[str, Any]:
    test = _RangeTest(run, run.options.max_steps or STEPS)
    phases = [replace(phase, schedule=test.rate)]
    for epoch in itertools.takewhile(lambda _: not test.is_over, itertools.count()):
        loader.set_epoch(epoch)
        train_steps(phases, loader, run.device, epoch, test, run.scaler, run.precision, run.options.compile)
    if not test.rates:
        raise RunError("the loss is not finite at step 1, before any update: check the data and the weights")
    suggestion, smoothed = suggest_rate(test.rates, test.losses)
    run.picture("lr_find", lambda: plot_lr_range(test.rates, smoothed.tolist(), suggestion))
    misc.say(f"suggested: --lr {suggestion:.2g} at this batch size. The curve is {run.folder / 'lr_find.png'}")
    return run.finish(suggested_lr=suggestion, lr_curve=list(zip(test.rates, test.losses, strict=True)))
