from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evaluation.inference import features_of
from tools.inputs import InferenceOptions
from util.config import parse_options
from util.files import write_arrays
from util.launch import launch


@dataclass(frozen=True)
class EmbedOptions(InferenceOptions):
    """Write each image's features, with nothing masked, into an .npz file with `paths` and `features`."""

    suffix = ".npz"


def embed(options: EmbedOptions) -> dict[str, np.ndarray]:
    model, images = options.open()
    outputs = features_of(model, images, options, options.batch_size, options.resolved_precision())
    paths = np.array([images.name(index) for index in outputs.indices.tolist()])
    arrays = {"paths": paths, "features": outputs.values.numpy()}
    options.write(lambda file: write_arrays(file, arrays), f"{len(paths):,} × {outputs.values.shape[1]} features")
    return arrays


def main(argv: Sequence[object] | None = None) -> dict[str, np.ndarray]:
    return launch(embed, parse_options(EmbedOptions, argv))
