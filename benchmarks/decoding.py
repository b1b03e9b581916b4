"""Where the time of loading a JPEG of ImageNet's size goes, on one core.

python -m benchmarks.decoding --photos flowers
"""

import io
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
import torch
from PIL import Image

from benchmarks import made_up, peers
from data_pipeline import read_image
from data_pipeline.draws import Draws
from data_pipeline.views import ResizedCropView
from util.cli import exit_with
from util.config import parse_options
from util.options import option

SIDE = 224


@dataclass(frozen=True)
class DecodingOptions:
    """Time the decoder and the crop alone, beside all that torchvision does for an image."""

    photos: str | None = option(None, "a folder with train/ and val/ of photographs; unset: made-up ones")
    rounds: int = option(15, "passes over the images, in turns", low=1)
    images: int = option(128, "JPEGs in a pass, at most", low=1)


def _at_an_eighth(jpeg: bytes) -> None:
    image = Image.open(io.BytesIO(jpeg))
    image.draft(None, (1, 1))
    image.load()


def _passes(files: list[Path]) -> dict[str, Callable[[], object]]:
    jpegs, decoded = [file.read_bytes() for file in files], [read_image(file) for file in files]
    theirs, view = peers.crop_and_normalise(SIDE), ResizedCropView((SIDE, SIDE))
    return {
        "torchvision, in all": lambda: [theirs(Image.open(io.BytesIO(jpeg)).convert("RGB")).shape for jpeg in jpegs],
        "libjpeg-turbo": lambda: [imagecodecs.jpeg8_decode(jpeg).shape for jpeg in jpegs],
        "libjpeg-turbo, at an eighth of the size": lambda: list(map(_at_an_eighth, jpegs)),
        "our crop": lambda: view.each(decoded, Draws(0, 0, np.arange(len(files)))),
    }


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(argv: Sequence[object] | None = None) -> None:
    options = parse_options(DecodingOptions, argv)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        photos = options.photos or made_up.write_jpegs(Path(scratch, "photos"), options.images, (240, 320))
        large = made_up.at_imagenets_size(Path(photos), Path(scratch, "large"))
        passes = _passes(files := sorted(large.glob("*/*/*"))[: options.images])
    rounds = np.array([list(map(_seconds, passes.values())) for _ in range(options.rounds)])
    for name, seconds, shares in zip(passes, rounds.T, (rounds / rounds[:, :1]).T, strict=True):
        print(f"{name}: {np.median(seconds) * 1000 / len(files):.2f} ms an image, {np.median(shares):.2f} of the first")


if __name__ == "__main__":
    exit_with(main)
