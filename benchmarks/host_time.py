"""The host's work beside an accelerator, as far as a CPU shows it. See docs/performance.md.

python -m benchmarks.host_time --photos flowers
"""

import io
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import main_pretrain
from benchmarks import made_up
from data_pipeline import read_image, workers
from data_pipeline.draws import Draws
from data_pipeline.resampling import resampled_each
from data_pipeline.views import ResizedCropView
from training import run
from util.cli import exit_with
from util.config import parse_options
from util.options import option

# ViT-B's twelve blocks and its decoder's eight, so narrow and short that little but their launches is left.
TRIVIAL = "--config imagenet_base --embed_dim 8 --num_heads 1 --decoder_embed_dim 8 --decoder_num_heads 1"
TRIVIAL += " --input_size 8 --patch_size 4 --val_images 16 --device cpu --precision fp32"
CASES = list(product((64, 512, 1024), (True, False)))


@dataclass(frozen=True)
class HostOptions:
    """Time launches and the start of workers, and compare the device's crops with the host's."""

    photos: str | None = option(None, "a folder with train/ and val/ of photographs; unset: made-up ones")
    rounds: int = option(5, "runs at each batch, in turns", low=1)


def _pretrain(flags: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        return main_pretrain.main([*flags.split(), "--output_dir", folder])


def _summed(query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
    return query + (key + value)[..., : query.shape[-2], :]


def ms_an_image(batch: int, attends: bool, steps: int = 4, effective: int = 4096) -> float:
    """Of the real recipe, with its loading and its optimizer. A CPU's attention kernel is slow at any width."""
    with nullcontext() if attends else patch.object(F, "scaled_dot_product_attention", _summed):
        results = _pretrain(f"{TRIVIAL} --batch_size {batch} --effective_batch_size {effective} --max_steps {steps}")
    return 1000 / results["images_per_second"]


def seconds_an_epoch(photos: Path, lasting: bool) -> float:
    """After the first, with two workers that are spawned."""
    ends, end_epoch = list[float](), run.Run.end_epoch

    def timed(*arguments: Any) -> None:
        end_epoch(*arguments)
        ends.append(time.perf_counter())

    with (
        patch.object(workers, "START_METHOD", "spawn"),
        patch.object(run.Run, "end_epoch", timed),
        patch.object(run, "lasting_workers", workers.lasting_workers if lasting else nullcontext),
    ):
        _pretrain(f"--config quickstart --data_path {photos} --depth 1 --epochs 4 --num_workers 2 --device cpu")
    return float(np.median(np.diff(ends)))


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not operator.is_view
        return operator(*args, **(kwargs or {}))


def compare_crops(photos: Path, side: int, count: int = 64) -> str:
    """The host may decode at a reduced size, and the device never does."""
    files, view = sorted(photos.glob("*/*/*"))[:count], ResizedCropView((side, side))
    draws, whole = Draws(0, 0, np.arange(len(files))), [read_image(file) for file in files]
    reduced = [read_image(file, at_least=size) for file, size in zip(files, view.source_sizes(draws), strict=True)]
    heights, widths = torch.tensor([each.shape[1:] for each in whole]).T
    down, across = view.spans(heights, widths, draws)
    with _Counter() as counter:
        device = resampled_each(whole, down, across, view.size)
    words = [f"{counter.count} operators"]
    for name, images in {"decoded whole": whole, "as the host decodes": reduced}.items():
        levels = (device.float() - view.each(images, draws)).abs()
        words.append(f"{name}, {levels.mean():.2f} levels apart and at most {levels.max():.0f}")
    return "; ".join(words)


def main(argv: Sequence[object] | None = None) -> None:
    options = parse_options(HostOptions, argv)
    torch.set_num_threads(1)
    rounds = np.array([[ms_an_image(*case) for case in CASES] for _ in range(options.rounds)])
    for (batch, attends), times in zip(CASES, rounds.T, strict=True):
        name = f"batch {batch}{'' if attends else ', with a sum for attention'}"
        print(f"{name}: {median(times):.3f} ms an image ({times.min():.3f} to {times.max():.3f})", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        photos = (
            Path(options.photos) if options.photos else made_up.write_jpegs(Path(scratch, "photos"), 300, (240, 320))
        )
        for lasting in (False, True):
            print(f"workers {'lasting' if lasting else 'anew'}: {seconds_an_epoch(photos, lasting):.2f} s an epoch")
        large = made_up.at_imagenets_size(photos, Path(scratch, "large"))
        for side in (224, 32):
            print(f"the device's crops at {side} pixels: {compare_crops(large, side)}")


if __name__ == "__main__":
    exit_with(main)
