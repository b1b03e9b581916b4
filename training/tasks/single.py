"""One class for each image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.augmentation.mixing import smoothed_one_hot
from evaluation.classification import METRICS, confusion_to_draw, judge, largest_class_share, summarise
from evaluation.metric import Metric
from evaluation.plots import plot_confusion
from evaluation.ranking import auroc, mean_of_defined
from models.protocols import Losses
from training.tasks.task import Columns, Pictures, Task
from util import misc

_MAX_RANKED_CLASSES = 500  # `auroc` needs every image's score for every class at once
_CLASS, _PROBABILITY, _JUDGED, _LOGITS = 0, 1, slice(2, 5), slice(5, None)  # the columns that `condense` keeps


class Single(Task):
    label_kind = "classes"

    def __init__(self, names: Sequence[str] = (), fitted: dict[str, Any] | None = None) -> None:
        super().__init__(names, fitted)
        self._is_ranked = len(self.names) <= _MAX_RANKED_CLASSES
        metrics = [*METRICS, "balanced_accuracy", *(["auroc"] if self._is_ranked else [])]
        if not hasattr(self, "metrics"):  # a subclass may declare its own
            self.metrics = [Metric(name, higher_is_better=name != "loss") for name in metrics]

    def soften(self, targets: Tensor, smoothing: float) -> Tensor:
        return smoothed_one_hot(targets, len(self.names), smoothing)

    def loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        return -(targets * outputs.log_softmax(dim=1)).sum(dim=1).mean()

    def condense(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        kept = [outputs.argmax(dim=1, keepdim=True), outputs.softmax(dim=1).amax(dim=1, keepdim=True)]
        if targets is not None:
            kept += [judge(outputs, targets), *([outputs] if self._is_ranked else [])]
        return torch.cat(kept, dim=1)

    def figures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        metrics, _ = summarise(outputs[:, _JUDGED], targets, self.names)
        if self._is_ranked:
            scores = outputs[:, _LOGITS].double().log_softmax(dim=1)
            each = [auroc(column, targets == label) for label, column in enumerate(scores.T)]
            metrics |= mean_of_defined("auroc", each)
        return metrics

    def pictures(self, outputs: Tensor, targets: Tensor) -> Pictures:
        confusion = confusion_to_draw(targets, outputs[:, _CLASS], len(self.names))
        return {"confusion": lambda: plot_confusion(confusion, self.names)}

    def predict(self, outputs: Tensor) -> Columns:
        return {
            "label": [self.names[label] for label in outputs[:, _CLASS].long().tolist()],
            "probability": [round(probability, 6) for probability in outputs[:, _PROBABILITY].tolist()],
        }

    def truth(self, targets: Tensor) -> Columns:
        return {"truth": [self.names[label] for label in targets.tolist()]}

    def mistakes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs[:, _PROBABILITY] * (outputs[:, _CLASS] != targets)

    def shares(self, targets: np.ndarray) -> np.ndarray:
        return 1 / np.bincount(targets)[targets]

    def warn_if_guessing(self, metrics: dict[str, Any], targets: Tensor) -> None:
        accuracy, guessing = metrics.get("acc1", 100), largest_class_share(targets)
        if accuracy <= guessing + 1e-9 < 100:
            misc.warn(f"acc1 {accuracy:.4g} is no better than always guessing the largest class ({guessing:.4g})")
