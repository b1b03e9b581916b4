"""What many classes add to the peak memory of an evaluation: python -m benchmarks.many_classes"""

import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from data_pipeline.image_set import ImageSet
from engine_finetune import Evaluation
from evaluation.inference import centre_view
from main_finetune import FinetuneOptions
from models import ModelCard, ViTConfig
from models.vit import VisionTransformer
from training.plan import make_plan
from training.run import Run
from util.cli import exit_with
from util.config import parse_options
from util.launch import launch
from util.options import option


@dataclass(frozen=True)
class MemoryOptions:
    """Score a tiny ViT on random images on the CPU, in a fresh process for each number of classes."""

    classes: tuple[int, ...] = option((10, 1000, 21_841), "the first is what the others are compared with", low=2)
    images: int = option(50_000, "how many are scored", low=1)
    batch_size: int = option(512, "a batch's logits grow with it", low=1)


def measure(classes: int, images: int, batch_size: int) -> dict[str, float]:
    """In MB: this process's peak without the head's weights, and the files that the evaluation writes."""

    def score(options: FinetuneOptions) -> dict[str, float]:
        config = ViTConfig(input_size=(8, 8), patch_size=4, embed_dim=16, depth=1, num_heads=2, nb_classes=classes)
        model = VisionTransformer(config)
        model.card = ModelCard((0.5,) * 3, (0.5,) * 3, class_names=names)
        with Run(options, "finetune") as run:
            evaluation = Evaluation(model, data, centre_view(model), run, make_plan(options, sys.maxsize))
            run.track(evaluation.metrics, model=model)
            run.evaluate_only(evaluation)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        head = sum(weights.nbytes for weights in model.get_classifier().parameters())
        files = {name: (Path(folder) / name).stat().st_size for name in ("results.json", "confusion.png")}
        return {name: size / 1e6 for name, size in ({"peak": peak - head} | files).items()}

    torch.manual_seed(0)
    names = tuple(f"n{index:08}" for index in range(classes))
    pixels = torch.randint(256, (images, 3, 8, 8), dtype=torch.uint8)
    data = ImageSet.from_tensor(pixels, np.arange(images) % classes, "noise")
    with tempfile.TemporaryDirectory() as folder:
        return launch(score, FinetuneOptions(batch_size=batch_size, output_dir=folder, device="cpu", precision="fp32"))


def main(argv: Sequence[object] | None = None) -> dict[int, dict[str, float]]:
    options = parse_options(MemoryOptions, argv)
    found = {}
    for classes in options.classes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found[classes] = process.submit(measure, classes, options.images, options.batch_size).result()
    for classes, sizes in found.items():
        shown = ", ".join(f"{name} {size:.2f} MB" for name, size in sizes.items())
        print(f"{classes:,} classes: {sizes['peak'] - found[options.classes[0]]['peak']:+.0f} MB ({shown})")
    return found


if __name__ == "__main__":
    exit_with(main)
