from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evaluation.inference import features_of
from tools.inputs import EveryImageOptions
from util.config import parse_options
from util.files import write_arrays
from util.launch import launch


@dataclass(frozen=True)
class EmbedOptions(EveryImageOptions):
    """Write each image's features, with nothing masked, into an .npz file with `paths` and `features`."""

    example = "embed --input photos --checkpoint model --output features.npz"
    main_options = "input checkpoint output input_size batch_size overwrite"
    command, suffix = "embed", ".npz"
    _fits_weights = True


def embed(options: EmbedOptions) -> dict[str, np.ndarray]:
    model, images = options.open()
    outputs = features_of(model, images, options, options.batch_size, options.resolved_precision())
    options.check_unreadable(outputs.left_out, len(images), options.input)
    paths, features = np.array(list(map(images.name, range(len(images))))), outputs.values.numpy()
    if outputs.left_out:  # each keeps its row, or the later rows would pass for their neighbours'
        features = np.full((len(images), *features.shape[1:]), np.nan, features.dtype)
        features[outputs.indices.numpy()] = outputs.values.numpy()
    arrays = {"paths": paths, "features": features}
    options.write(lambda file: write_arrays(file, arrays), f"{len(paths):,} × {features.shape[1]} features")
    return arrays


def main(argv: Sequence[object] | None = None) -> dict[str, np.ndarray]:
    return launch(embed, parse_options(EmbedOptions, argv))
