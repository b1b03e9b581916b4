"""A linear probe in closed form, which pretraining and distillation can afford every few epochs."""

from dataclasses import dataclass
from typing import Any

from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.labels.values import NO_CLASS
from data_pipeline.loading.loaders import EvalLoader
from data_pipeline.loading.ready import at_most
from evaluation.inference import Outputs, centre_view, features_from
from evaluation.metric import Metric
from evaluation.probes import labels_of, ridge_accuracy
from training.plan import Plan
from training.run import Run
from util.errors import UsageError
from util.options import option


@dataclass(frozen=True)
class QuickProbeOptions:
    probe_interval: int | None = option(None, "fit a quick linear probe every N epochs", low=1)
    probe_images: int = option(2000, "on at most this many training images", low=2)


class QuickProbe:
    """Fitted on some training images, and scored on `val`. Without `--probe_interval` it is never due."""

    def __init__(self, splits: Splits, val: ImageSet, run: Run, plan: Plan[Any]) -> None:
        self.train = at_most(splits.only_labelled().train, plan.options.probe_images)
        self._val, self._run, self._plan = val, run, plan
        self.count = 0 if val.labels is None else int((val.labels != NO_CLASS).sum())
        self.metrics: list[Metric] = []
        self._loaders: list[EvalLoader] = []
        if plan.options.probe_interval:
            if not self.count:
                raise UsageError(
                    f"--probe_interval needs labels, and {splits.description} has none for the held-out images, "
                    "or only such as the weights or the teacher have learnt"
                )
            self.metrics.append(Metric("probe_acc1", higher_is_better=True))
            run.also_evaluate_every.append(plan.options.probe_interval)

    @property
    def is_due(self) -> bool:
        options, done = self._plan.options, self._run.epoch + 1
        interval = options.probe_interval
        return bool(interval) and (done % interval == 0 or done == options.epochs or options.eval)

    def accuracy_of(self, model: Any) -> float:
        plan = self._plan
        self._loaders = self._loaders or [
            plan.eval_loader(each, centre_view(model)) for each in (self.train, self._val)
        ]
        return self.accuracy(*(features_from(model, loader, plan.precision) for loader in self._loaders))

    def accuracy(self, train: Outputs, val: Outputs) -> float:
        """Top-1 percent, from the features of the two sets."""
        train_labels, val_labels = labels_of(self.train, train.indices), labels_of(self._val, val.indices)
        has_class = val_labels != NO_CLASS
        return ridge_accuracy(train.values, train_labels, val.values[has_class], val_labels[has_class])
