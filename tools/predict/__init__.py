"""The `predict` command."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data_pipeline.image_set import ImageSet
from data_pipeline.loading.loaders import EvalLoader
from evaluation.inference import centre_view, collect, normalised_for
from models.formats.remote import as_path
from models.segmenter import SegmenterConfig
from tools.inputs import EveryImageOptions
from tools.predict.masks import predict_masks
from training.tasks import Single, Task, task_of
from training.tasks.task import Columns
from util import misc
from util.config import parse_options
from util.errors import UsageError
from util.files import writing_csv
from util.launch import launch
from util.options import option

Prediction = tuple[Any, ...]  # the path, and then the task's columns: of a class, its label and probability
AddRows = Callable[[Iterable[Prediction]], object]


@dataclass(frozen=True)
class PredictOptions(EveryImageOptions):
    """Label images, into a CSV file with the columns of the checkpoint's task or, by a segmenter, into masks."""

    example = "predict --input new_photos --checkpoint model --output answers.csv"
    main_options = "input checkpoint output probabilities overlays batch_size overwrite"
    command, suffix, _writes_masks = "predict", ".csv", True

    probabilities: bool = option(False, "also write each class's probability, where an image has one class")
    overlays: bool = option(False, "a segmenter also draws each mask over its image, in overlays/")


class _EveryClass(Single):
    def condense(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        return torch.cat([super().condense(outputs, None), outputs.softmax(dim=1)], dim=1)

    def predict(self, outputs: Tensor) -> Columns:
        each = outputs[:, -len(self.names) :].double().round(decimals=6).T.tolist()
        return super().predict(outputs) | {f"probability_{name}": p for name, p in zip(self.names, each, strict=True)}


class _Table:
    """Passes rows on in the images' order. An image that cannot be read keeps its row, with None in each column."""

    def __init__(self, images: ImageSet, task: Task, kept: list[Prediction] | None, write: AddRows | None) -> None:
        self._images, self._task, self._kept, self._write = images, task, kept, write
        self._done, self._blank = 0, tuple[None, ...]()

    def add(self, outputs: Tensor, indices: Tensor) -> None:
        columns = self._task.predict(outputs)
        if self._write and not self._done:
            self._write([("path", *columns)])
        self._blank = (None,) * len(columns)
        cells = dict(zip(indices.tolist(), zip(*columns.values(), strict=True), strict=True))
        self.fill(max(cells) + 1, cells)

    def fill(self, end: int, cells: dict[int, Prediction]) -> None:
        rows = [(self._images.name(index), *cells.get(index, self._blank)) for index in range(self._done, end)]
        self._done = end
        if self._write:
            self._write(rows)
        if self._kept is not None:
            self._kept += rows


def predict(options: PredictOptions, returns_rows: bool = True) -> list[Prediction]:
    """Without `returns_rows`, no more than a batch of them is ever in memory."""
    model, images = options.open()
    if isinstance(model.config, SegmenterConfig):
        return predict_masks(model, images, options, options.overlays)
    if options.overlays:
        raise UsageError(f"--overlays shows masks, and {options.checkpoint} is no run of main_segment.py")
    if not getattr(model.config, "nb_classes", 0):
        raise UsageError(f"{options.checkpoint} has no classification head: fine-tune it first, or use `embed`")
    task, rows = task_of(model, options.checkpoint), list[Prediction]()
    if options.probabilities and model.card.task != "multilabel":  # which writes them anyway
        if not isinstance(task, Single):
            raise UsageError(f"--probabilities is for classes, and the task of {options.checkpoint} has none")
        task = _EveryClass(task.names)

    def label(write: AddRows | None) -> None:
        _label(model, images, task, options, _Table(images, task, rows if returns_rows else None, write))

    def label_into(file: Path) -> None:
        with writing_csv(file) as write:
            label(write)

    if options.output and misc.is_main_process():
        options.output_files().write(as_path(options.output), label_into)
        misc.say(f"wrote {len(images):,} predictions to {options.output}")
    else:
        label(None)
    return rows


def _label(model: Any, images: ImageSet, task: Task, options: PredictOptions, table: _Table) -> None:
    def pass_on(outputs: Tensor, indices: Tensor) -> Tensor:
        """The ranks' batches of one step are consecutive images. `collect` keeps only whether each is finite."""
        condensed = task.condense(outputs, None)
        step_outputs, step_indices = misc.all_gather_cat((condensed, indices))
        if len(step_indices) and step_outputs.isfinite().all():
            table.add(step_outputs, step_indices)
        return torch.where(condensed[:, None].flatten(1).isfinite().all(dim=1), 0.0, torch.nan)

    loader = EvalLoader(images, centre_view(model), options, batch_size=options.batch_size, in_turns=True)
    precision = options.resolved_precision()
    found = collect(model, loader, lambda batch: model(normalised_for(model, batch[0])), precision, pass_on)
    options.check_unreadable(found.left_out, len(images), options.input)
    table.fill(len(images), {})


def main(argv: Sequence[object] | None = None) -> list[Prediction]:
    """Without `argv` it is the command line's, where nobody takes the rows."""
    return launch(partial(predict, returns_rows=argv is not None), parse_options(PredictOptions, argv))
