"""Where the time of loading a JPEG of ImageNet's size goes, on one core.

python -m benchmarks.decoding --photos flowers
"""

import io
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from pathlib import Path
from statistics import median

import imagecodecs
import numpy as np
import torch
from PIL import Image

from benchmarks import made_up, peers
from benchmarks.timing import Device, Pace, Variant, time_in_turns
from data_pipeline import read_image
from data_pipeline.draws import Draws
from data_pipeline.views import ResizedCropView
from util.cli import exit_with
from util.config import parse_options
from util.options import option

SIDE = 224
PARTS = ("torchvision, in all", "libjpeg-turbo", "libjpeg-turbo, at an eighth of the size", "our crop")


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


def _time_part(files: list[Path], part: str, pace: Pace) -> None:
    torch.set_num_threads(1)
    jpegs, decoded = [file.read_bytes() for file in files], [read_image(file) for file in files]
    theirs, view = peers.crop_and_normalise(SIDE), ResizedCropView((SIDE, SIDE))
    works: list[Callable[[], object]] = [
        lambda: [theirs(Image.open(io.BytesIO(jpeg)).convert("RGB")).shape for jpeg in jpegs],
        lambda: [imagecodecs.jpeg8_decode(jpeg).shape for jpeg in jpegs],
        lambda: list(map(_at_an_eighth, jpegs)),
        lambda: view.each(decoded, Draws(0, 0, np.arange(len(files)))),
    ]
    for work in pace.over(repeat(works[PARTS.index(part)])):
        work()


def main(argv: Sequence[object] | None = None) -> None:
    options = parse_options(DecodingOptions, argv)
    with tempfile.TemporaryDirectory() as scratch:
        photos = options.photos or made_up.write_jpegs(Path(scratch, "photos"), options.images, (240, 320))
        large = made_up.at_imagenets_size(Path(photos), Path(scratch, "large"))
        files = sorted(large.glob("*/*/*"))[: options.images]
        variants = [Variant(part, partial(_time_part, files, part)) for part in PARTS]
        timings = time_in_turns(variants, Device("cpu", False, "fp32"), 1, options.rounds)
    for part, timing in zip(PARTS, timings, strict=True):
        ms = 1000 * median(timing.rounds) / len(files)
        print(f"{part}: {ms:.2f} ms an image, {timing.share_of(timings[0]):.2f} of the first")


if __name__ == "__main__":
    exit_with(main)
