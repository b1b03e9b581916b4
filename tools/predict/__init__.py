"""The `predict` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from data_pipeline.loading.loaders import EvalLoader
from evaluation.inference import centre_view, collect, normalised_for
from models.segmenter import SegmenterConfig
from tools.inputs import InferenceOptions
from tools.predict.masks import predict_masks
from training.tasks import task_of
from util.config import parse_options
from util.errors import UsageError
from util.files import write_csv
from util.launch import launch
from util.options import option

Prediction = tuple[Any, ...]  # the path, and then the task's columns: of a class, its label and probability


@dataclass(frozen=True)
class PredictOptions(InferenceOptions):
    """Label images, into a CSV file with the columns of the checkpoint's task or, by a segmenter, into masks."""

    suffix, _writes_masks = ".csv", True

    overlays: bool = option(False, "a segmenter also draws each mask over its image, in overlays/")


def predict(options: PredictOptions) -> list[Prediction]:
    model, images = options.open()
    if isinstance(model.config, SegmenterConfig):
        return predict_masks(model, images, options, options.overlays)
    if options.overlays:
        raise UsageError(f"--overlays shows masks, and {options.checkpoint} is no run of main_segment.py")
    if not getattr(model.config, "nb_classes", 0):
        raise UsageError(f"{options.checkpoint} has no classification head: fine-tune it first, or use `embed`")
    task = task_of(model, options.checkpoint)
    outputs = collect(
        model,
        EvalLoader(images, centre_view(model), options, batch_size=options.batch_size),
        lambda batch: model(normalised_for(model, batch[0])),
        options.resolved_precision(),
        digest=lambda rows, _: task.condense(rows, None),
    )
    columns = task.predict(outputs.values)
    rows = list(zip(map(images.name, outputs.indices.tolist()), *columns.values(), strict=True))
    options.write(lambda file: write_csv(file, [("path", *columns), *rows]), f"{len(rows):,} predictions")
    return rows


def main(argv: Sequence[object] | None = None) -> list[Prediction]:
    return launch(predict, parse_options(PredictOptions, argv))
