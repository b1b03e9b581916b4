"""What each shortcut of the autoencoder's step saves: python -m benchmarks.lean_step"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from unittest.mock import patch

import torch

from benchmarks.timing import Device, Pace, Variant, time_in_turns
from models import MAE_SIZES, MAEConfig, MaskedAutoencoder
from models.decoders import SelfAttentionDecoder
from models.patches import masks_from_noise
from util import misc
from util.cli import exit_with
from util.config import parse_options
from util.errors import UsageError, did_you_mean
from util.options import option

PATHS = ("every patch predicted", "hidden patches alone", "and mask tokens projected once")


@dataclass(frozen=True)
class LeanOptions:
    """Time the forward and backward pass with each shortcut added in turn."""

    model: str = option("mae_vit_micro_patch4", "a named autoencoder")
    input_size: int = option(32, "the side of an image", low=1)
    batch_size: int = option(64, "images in a step", low=1)
    steps: int = option(4, "in a round", low=1)
    rounds: int = option(15, "for each path, in turns", low=1)
    device: str | None = option(None, "as in the recipes")


def _steps(options: LeanOptions, path: str, pace: Pace) -> None:
    config = MAEConfig(**MAE_SIZES[options.model], input_size=(options.input_size,) * 2)  # type: ignore[arg-type]
    model, noise = MaskedAutoencoder(config).to(pace.device), torch.rand(options.batch_size, *config.grid).flatten(1)
    batch = torch.randn(options.batch_size, *model.image_shape), *masks_from_noise(noise, config.grid, 0.75)
    with patch.object(SelfAttentionDecoder, "_shares_mask_tokens", lambda *_: path == PATHS[2]):
        for inputs in pace.over(repeat([tensor.to(pace.device) for tensor in batch])):
            with misc.backend().autocast(pace.device, pace.precision):
                loss = model(*inputs)[0] if path == PATHS[0] else model(*inputs, output="losses").mean()
            loss.backward()


def main(argv: Sequence[object] | None = None) -> dict[str, float]:
    """Each path's time as a share of the first's: the median of the rounds' ratios."""
    options, shares = parse_options(LeanOptions, argv), {}
    if options.model not in MAE_SIZES:
        raise UsageError(f'there is no autoencoder named "{options.model}".{did_you_mean(options.model, MAE_SIZES)}')
    variants = [Variant(path, partial(_steps, options, path)) for path in PATHS]
    timings = time_in_turns(variants, Device(options.device, False, "fp32"), options.steps, options.rounds)
    for path, timing in zip(PATHS, timings, strict=True):
        shares[path] = timing.share_of(timings[0])
        print(
            f"{path}: {1000 * statistics.median(timing.rounds) / options.steps:.1f} ms, {shares[path]:.3f} of the first"
        )
    return shares


if __name__ == "__main__":
    exit_with(main)
