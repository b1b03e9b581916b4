"""One number for each image, or several. The model learns them standardised, and users see their own units."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_pipeline.labels.raw import RawLabels
from data_pipeline.labels.values import is_number
from evaluation.metric import Metric
from evaluation.plots import plot_scatter
from evaluation.ranking import mean_of_defined
from models.protocols import Losses
from training.tasks.task import Columns, Pictures, Task
from util import misc
from util.errors import UsageError

_DIGITS = 7  # of the deviation, in a written value: float32 outputs hold no more


class Regression(Task):
    metrics = (Metric("mae", False), Metric("rmse", False), Metric("r2", True), Metric("loss", False))

    def fit(self, labels: RawLabels) -> None:
        is_text = labels.cells.shape[1] == 1 and labels.cells.dtype == object
        if is_text and not any(is_number(item) for items in labels.lists() for item in items):
            task = "multilabel" if any(len(items) > 1 for items in labels.lists()) else "single"
            raise UsageError(
                f'the labels in {labels.source} are no numbers, such as "{max(labels.texts())[:60]}". '
                f"If they are classes, give --task {task}"
            )
        values = (labels := labels.spread()).numbers()
        width = values.shape[1]
        self.names = labels.headings or (tuple(map(str, range(width))) if width > 1 else ("value",))
        if constant := [name for name, column in zip(self.names, values.T, strict=True) if np.ptp(column) == 0]:
            raise UsageError(f'"{constant[0]}" is the same for every training image, in {labels.source}: leave it out')
        if np.isin(values, (0, 1)).all():
            task = "multilabel" if width > 1 else "single"
            misc.warn(f"the labels in {labels.source} are all 0 or 1. If they are classes, give --task {task}")
        self.fitted = {"mean": values.mean(axis=0).tolist(), "std": values.std(axis=0).tolist()}

    @property
    def _scale(self) -> tuple[Tensor, Tensor]:
        """Nothing is fitted in an export, whose head gives the labels' own units."""
        count = len(self.names)
        scale = [self.fitted.get("mean", [0] * count), self.fitted.get("std", [1] * count)]
        mean, std = torch.tensor(scale, dtype=torch.float64)
        return mean, std

    def targets(self, labels: RawLabels) -> np.ndarray:
        mean, std = self._scale
        return (labels.spread().in_order(self.names).numbers() - mean.numpy()) / std.numpy()

    def loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        return F.mse_loss(outputs, targets)

    def figures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        """Of several numbers, the mean of each one's metric."""
        per_target = {}
        for name, errors, truth, std in zip(self.names, (outputs - targets).T, targets.T, self._scale[1], strict=True):
            squared = errors.square().mean()
            per_target[name] = {
                "mae": (errors.abs().mean() * std).item(),
                "rmse": (squared.sqrt() * std).item(),
                "r2": 1 - (squared / truth.var(correction=0)).item() if truth.max() > truth.min() else None,
            }
        metrics: dict[str, Any] = {}
        for metric in ("mae", "rmse", "r2"):
            metrics |= mean_of_defined(metric, (entry[metric] for entry in per_target.values()))
        return metrics | {"loss": self.loss(outputs.double(), targets), "per_target": per_target}

    def pictures(self, outputs: Tensor, targets: Tensor) -> Pictures:
        return {"scatter": lambda: plot_scatter(self._in_units(targets), self._in_units(outputs), self.names)}

    def predict(self, outputs: Tensor) -> Columns:
        return self._columns("predicted", outputs)

    def truth(self, targets: Tensor) -> Columns:
        return self._columns("truth", targets)

    def mistakes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).abs().amax(dim=1)

    def caption(self, output: Tensor, target: Tensor) -> list[str]:
        worst = int((output - target).abs().argmax())
        truth, predicted = (self._in_units(values)[worst] for values in (target, output))
        return [self.names[worst], f"truth: {truth:.6g}", f"predicted: {predicted:.6g}"]

    def warn_if_guessing(self, metrics: dict[str, Any], targets: Tensor) -> None:
        if metrics.get("r2", 1) <= 0:
            misc.warn(f"r2 {metrics['r2']:.4g} is no better than always guessing the mean (0)")

    def _in_units(self, standardised: Tensor) -> Tensor:
        mean, std = self._scale
        return standardised.double() * std + mean

    def _columns(self, kind: str, standardised: Tensor) -> Columns:
        columns = {}
        for name, values, std in zip(self.names, self._in_units(standardised).T, self._scale[1], strict=True):
            decimals = _DIGITS - math.floor(math.log10(std))
            columns[f"{kind}_{name}"] = [round(value, decimals) for value in values.tolist()]
        return columns
