"""A frozen model's outputs, kept under a name that changes with its weights, its settings and the images."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from data_pipeline.image_set import ImageSet
from evaluation.inference import Outputs
from models.errors import ModelError
from models.formats.files import read_file
from util import misc
from util.files import replacing


def digest_of(weights: dict[str, Tensor], settings: object = None) -> bytes:
    """`weights` are whole, and on the CPU."""
    digest = hashlib.blake2b(repr(settings).encode(), digest_size=16)
    for key, value in weights.items():
        digest.update(key.encode() + value.numpy().tobytes())
    return digest.digest()


def cached_outputs(compute: Callable[[], Outputs], images: ImageSet, key: object, folder: Path, kind: str) -> Outputs:
    """The ranks compute them together, once. `key` holds all that they depend on, but for the images."""
    file = folder / f"{kind}-{misc.on_master(lambda: images.fingerprint(key))}.pt"
    outputs = read_outputs(file)
    if misc.vote(outputs is not None, "all") and outputs is not None:
        misc.say(f"features: reusing {file}")
        return outputs
    misc.say(f"features: computing those of {len(images):,} images")
    outputs = compute()
    write_outputs(file, outputs)
    return outputs


def read_outputs(file: Path) -> Outputs | None:
    try:
        return Outputs(**read_file(file))
    except (OSError, ModelError):  # missing or damaged
        return None


def write_outputs(file: Path, outputs: Outputs) -> None:
    if misc.backend().local_rank == 0:
        try:
            with replacing(file) as partial:
                torch.save(vars(outputs), partial)
        except (OSError, RuntimeError) as error:
            misc.warn(f"the features cannot be kept in {file.parent}: {error}")
