"""Any number of classes for each image."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from data_pipeline.labels.classes import MIN_IMAGES_TO_JUDGE
from data_pipeline.labels.raw import RawLabels
from data_pipeline.labels.values import class_name, in_order, is_number, other_spellings
from data_pipeline.names import some
from evaluation.metric import Metric
from evaluation.plots import plot_by_class
from evaluation.ranking import auroc, average_precision, mean_of_defined
from models.protocols import Losses
from training.tasks.task import Columns, Pictures, Task
from util import misc
from util.errors import UsageError, did_you_mean


class Multilabel(Task):
    label_kind = "sets"
    metrics = (Metric("map", True), Metric("auroc", True), Metric("f1", True), Metric("loss", False))

    def fit(self, labels: RawLabels) -> None:
        if (columns := labels.flag_columns()) is not None:
            self.names = columns.headings or tuple(map(str, range(columns.cells.shape[1])))
            if len(self.names) > 1 and (columns.flags().sum(axis=1) == 1).all():
                misc.warn(f"{labels.source} give each image one class. --task single may suit them")
            return
        lists = labels.lists()
        self.names = in_order(map(class_name, {name for names in lists for name in names}))
        if not self.names:
            raise UsageError(f"no training image has a label in {labels.source}")
        if all(map(is_number, labels.texts())) and not all(name.isdigit() for name in self.names):
            labels.doubt("are numbers. That looks like regression: give --task regression")
        elif all(len(names) == 1 for names in lists):
            misc.warn(f"the labels in {labels.source} are one for each image. --task single may suit them")
        elif any(is_number(name) and "." in name for name in self.names):
            labels.doubt("are lists of numbers. That looks like regression: give --task regression")
        elif len(lists) >= MIN_IMAGES_TO_JUDGE and len(self.names) > len(lists):
            labels.doubt(f"have {len(self.names):,} names for {len(lists):,} images. That looks like captions")
        if twins := other_spellings(self.names):
            labels.doubt(twins)

    def targets(self, labels: RawLabels) -> np.ndarray:
        if (columns := labels.flag_columns()) is not None:
            flags = (columns := columns.in_order(self.names)).flags()
            way_out = "Correct it, or leave it blank if it is not known. For measurements, give --task regression."
            columns.require(flags >= 0, "0 or 1", way_out)
            return flags == 1
        index = {class_name(name): place for place, name in enumerate(self.names)}
        many_hot, unknown = np.zeros((len(labels), len(self.names)), bool), set[str]()
        for row, items in enumerate(labels.lists()):
            names = set(map(class_name, items))
            many_hot[row, [index[name] for name in names if name in index]] = True
            unknown |= names - index.keys()
        if unknown:
            listed, hint = some(f'"{name}"' for name in sorted(unknown)), did_you_mean(min(unknown), index)
            misc.warn(f"the model has no class for {listed} of {labels.source}, which is left out.{hint}")
        return many_hot

    def soften(self, targets: Tensor, smoothing: float) -> Tensor:
        return targets.float() * (1 - smoothing) + smoothing / max(len(self.names), 2)

    def loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        return F.binary_cross_entropy_with_logits(outputs, targets)

    def figures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        """Each mean covers the classes that define it: one with no held-out image has no precision to average."""
        per_class = {}
        for name, scores, is_positive in zip(self.names, outputs.T, targets.T, strict=True):
            images, claimed = int(is_positive.sum()), int((scores > 0).sum())
            per_class[name] = {
                "n": images,
                "map": average_precision(scores, is_positive),
                "auroc": auroc(scores, is_positive),
                "f1": 200 * int((is_positive & (scores > 0)).sum()) / (images + claimed) if images + claimed else None,
            }
        metrics: dict[str, Any] = {}
        for metric in ("map", "auroc", "f1"):
            metrics |= mean_of_defined(metric, (entry[metric] for entry in per_class.values()))
        return metrics | {"loss": self.loss(outputs, targets.float()), "per_class": per_class}

    def pictures(self, outputs: Tensor, targets: Tensor) -> Pictures:
        each = list(map(average_precision, outputs.T, targets.T))
        return {"average_precision": lambda: plot_by_class(each, (100 * targets.float().mean(0)).tolist(), self.names)}

    def predict(self, outputs: Tensor) -> Columns:
        probabilities = outputs.double().sigmoid().round(decimals=6).T.tolist()
        by_class = {f"probability_{name}": column for name, column in zip(self.names, probabilities, strict=True)}
        return {"label": self._joined(outputs > 0), **by_class}

    def truth(self, targets: Tensor) -> Columns:
        return {"truth": self._joined(targets)}

    def mistakes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.abs() * ((outputs > 0) != targets)).amax(dim=1)

    def caption(self, output: Tensor, target: Tensor) -> list[str]:
        worst = int((output.abs() * ((output > 0) != target)).argmax())
        fault = f"{'missed' if target[worst] else 'not'} {self.names[worst]}: {output[worst].sigmoid():.3f}"
        return [*super().caption(output, target)[:2], fault]

    def shares(self, targets: np.ndarray) -> np.ndarray:
        """Each class, and "none", deals the same amount among its images."""
        classes = [*targets.T, ~targets.any(axis=1)]
        return np.asarray(sum(members / members.sum() for members in classes if members.any()))

    def warn_if_guessing(self, metrics: dict[str, Any], targets: Tensor) -> None:
        if metrics.get("auroc", 100) <= 50:
            misc.warn(f"auroc {metrics['auroc']:.4g} is no better than guessing (50)")

    def _joined(self, many_hot: Tensor) -> list[str]:
        return ["|".join(self.names[place] for place in np.flatnonzero(row)) for row in many_hot.numpy()]
