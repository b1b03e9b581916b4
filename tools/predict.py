from collections.abc import Sequence
from dataclasses import dataclass

import torch

from data_pipeline.loaders import EvalLoader
from evaluation.inference import centre_view, collect, normalised_for
from tools.inputs import InferenceOptions
from util import misc
from util.config import parse_options
from util.errors import UsageError
from util.files import write_csv
from util.launch import launch

Prediction = tuple[str, str, float]


@dataclass(frozen=True)
class PredictOptions(InferenceOptions):
    """Classify images, into a CSV file with the columns path, label and probability."""

    suffix = ".csv"


def predict(options: PredictOptions) -> list[Prediction]:
    model, images = options.open()
    if not getattr(model.config, "nb_classes", 0):
        raise UsageError(f"{options.checkpoint} has no classification head: fine-tune it first, or use `embed`")
    outputs = collect(
        model,
        EvalLoader(images, centre_view(model), options, batch_size=options.batch_size),
        lambda batch: model(normalised_for(model, batch[0])),
        options.resolved_precision(),
        digest=lambda logits, _: torch.stack([logits.argmax(dim=1), logits.softmax(dim=1).amax(dim=1)], dim=1),
    )
    names = model.card.class_names or [str(label) for label in range(model.config.nb_classes)]
    rows = [
        (images.name(index), names[int(label)], round(probability, 6))
        for index, (label, probability) in zip(outputs.indices.tolist(), outputs.values.tolist(), strict=True)
    ]
    options.write(lambda file: write_csv(file, [("path", "label", "probability"), *rows]))
    misc.say(f"wrote {len(rows):,} predictions to {options.output}")
    return rows


def main(argv: Sequence[object] | None = None) -> list[Prediction]:
    return launch(predict, parse_options(PredictOptions, argv))
