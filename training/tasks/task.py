"""What a kind of label has to say. Only `loss` and `soften` run on the device, and they must not wait for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from data_pipeline.labels.raw import RawLabels
from data_pipeline.purpose import LabelKind
from evaluation.metric import Metric
from evaluation.mistakes import SHOWN
from models.protocols import Losses
from util.errors import UsageError

Columns = dict[str, list[Any]]  # of a CSV file, by heading
Pictures = dict[str, Callable[[], Image.Image]]  # how to draw each, by its file's stem
_CAPTION_LINES = 6
_IN_CAPTIONS = {"label": "predicted"}  # beside the truth, "label" could be taken for that


class Task(ABC):
    """`outputs` are the head's, as float32 [images, len(names)]. `targets` are rows of what `targets` returned."""

    metrics: Sequence[Metric]  # the metrics that may pick the best checkpoint, the default first
    label_kind: LabelKind = "values"  # with "classes", their numbers are the targets, with no `fit` or `targets`

    def __init__(self, names: Sequence[str] = (), fitted: dict[str, Any] | None = None) -> None:
        """A checkpoint keeps both, so `fitted` holds only numbers, text, lists and dicts."""
        self.names, self.fitted = tuple(names), dict(fitted or {})

    def fit(self, labels: RawLabels) -> None:
        """Sets `names`, one for each output, and `fitted`, from the training images' labels. Once for a run."""
        raise NotImplementedError(f"{type(self).__name__} needs a `fit` that sets `names`")

    def targets(self, labels: RawLabels) -> np.ndarray:
        """A row for each image."""
        raise NotImplementedError(f"{type(self).__name__} needs `targets`")

    def soften(self, targets: Tensor, smoothing: float) -> Tensor:
        """A batch's targets as `loss` takes them. Mixup and CutMix then blend the rows."""
        return targets.float()

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        """The batch's mean, alone or as "loss" among named scalars."""

    def condense(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        """What to keep of a batch. The methods below get that as their `outputs`, for all images at once."""
        return outputs

    @abstractmethod
    def figures(self, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
        """A float for each of `metrics` that these images define, and whatever else results.json should hold."""

    def pictures(self, outputs: Tensor, targets: Tensor) -> Pictures:
        return {}

    def predict(self, outputs: Tensor) -> Columns:
        """What `predict` and predictions.csv say of each image."""
        return dict(zip(self.names, outputs.T.tolist(), strict=True))

    def truth(self, targets: Tensor) -> Columns:
        """What predictions.csv says before that."""
        return {}

    def mistakes(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        """For mistakes.png: how bad each image's mistake is, and 0 where it has none."""
        return None

    def caption(self, output: Tensor, target: Tensor) -> list[str]:
        """The lines under one image of mistakes.png."""
        columns = [*self.truth(target[None]).items(), *self.predict(output[None]).items()]
        return [f"{_IN_CAPTIONS.get(heading, heading)}: {values[0]}" for heading, values in columns[:_CAPTION_LINES]]

    def table(self, paths: Sequence[str], outputs: Tensor, targets: Tensor) -> list[Sequence[Any]]:
        """The rows of predictions.csv."""
        headings, columns = zip(*self.truth(targets).items(), *self.predict(outputs).items(), strict=True)
        return [("path", *headings), *zip(paths, *columns, strict=True)]

    def worst(self, outputs: Tensor, targets: Tensor) -> dict[int, list[str]] | None:
        """The rows that mistakes.png shows, with their captions."""
        if (badness := self.mistakes(outputs, targets)) is None:
            return None
        rows = badness.argsort(descending=True, stable=True)[: min(SHOWN, int((badness > 0).sum()))]
        return {row: self.caption(outputs[row], targets[row]) for row in rows.tolist()}

    def shares(self, targets: np.ndarray) -> np.ndarray:
        """For `--balance`: how often to draw each training image, on any scale."""
        raise UsageError("--balance evens out classes, and this --task has none: leave it out")

    def warn_if_guessing(self, metrics: dict[str, Any], targets: Tensor) -> None:  # noqa: B027  (it is optional)
        """Called once, with the run's last metrics."""
