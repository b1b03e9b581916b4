import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from upath import UPath

from evaluation.generation import generate_on_all_ranks, noise
from evaluation.pictures import LEAST_SIDE, sheet
from models.biggan import BigGANConfig, Generator, interpolate, standing_statistics
from models.formats.remote import as_path
from recipes.gan.flags import Z_VAR_NOTE
from tools.inputs import CheckpointOptions
from util import misc
from util.config import parse_options
from util.errors import UsageError, did_you_mean
from util.files import write_arrays, write_picture
from util.launch import DeviceOptions, launch
from util.options import option, redefault
from util.outputs import OutputFiles
from util.storage import is_file, names_in, writing

_MOST_BYTES, _MOST_SHEET_PIXELS = 2**34, 2**28  # 50,000 images of 256×256 are 2**33.2 bytes


@dataclass(frozen=True)
class SampleOptions(CheckpointOptions, DeviceOptions):
    """Draw images from a BigGAN, into an .npz file, one .png sheet, or a folder with a .png for each."""

    example = "sample --checkpoint gan --num 100 --output samples.png"
    main_options = "checkpoint output num classes layout truncation seed"
    command = "sample"

    num: int = option(100, "images in all", low=1, high=1_000_000)
    classes: tuple[str, ...] = option((), "names or numbers; unset: every class in turn")
    layout: Literal["mixed", "sheet", "interpolation"] = option(
        "mixed", "sheet: a row for each class, from the same noise; interpolation: rows that walk between two noises"
    )
    columns: int | None = option(None, "images in a row; unset: what suits the layout", low=1, high=100_000)
    truncation: float | None = option(None, "redraw noise beyond this size: better images, less variety", above=0)
    z_var: float | None = option(None, "the variance of the noise; unset: the one that it was trained with", above=0)
    standing_stats: int = option(
        0, "recompute batch norm's statistics from this many batches", low=0, high=10_000, bare="16"
    )
    batch_size: int = option(64, "images on each device at a time", low=1, high=4096)
    seed: int = option(0, "decides the noise", low=0, below=2**64)
    precision: Any = redefault(DeviceOptions, "precision", "fp32")


def chosen_classes(G: Any, wanted: Sequence[str]) -> Tensor:
    names, count = G.card.class_names, G.config.n_classes
    labels = []
    for word in (part for text in wanted for part in ([text] if text in names else text.split(","))):
        if word not in names and not (word.isdecimal() and len(word) < 20 and int(word) < count):
            raise UsageError(f'there is no class "{word}": they run from 0 to {count - 1}.{did_you_mean(word, names)}')
        labels.append(names.index(word) if word in names else int(word))
    return torch.tensor(labels or range(count))


def plan(G: Any, options: SampleOptions) -> tuple[Tensor, Tensor, int]:
    """Noise, labels, and the length of a row."""
    classes, num = chosen_classes(G, options.classes), options.num

    def draw(count: int) -> Tensor:
        return noise(count, G.dim_z, options.seed, options.truncation)

    if options.layout == "mixed":
        return draw(num), classes[torch.arange(num) % len(classes)], options.columns or math.ceil(math.sqrt(num))
    columns = options.columns or (math.ceil(num / len(classes)) if options.layout == "sheet" else min(num, 10))
    rows = math.ceil(num / columns)
    if options.layout == "sheet":
        z = draw(columns * math.ceil(rows / len(classes))).unflatten(0, (-1, columns))[
            torch.arange(rows) // len(classes)
        ]
    else:
        ends = draw(2 * rows)
        z = interpolate(ends[0::2], ends[1::2], columns)
    labels = classes[torch.arange(rows) % len(classes)].repeat_interleave(columns)
    return z.flatten(0, 1)[:num], labels[:num], columns


def _checked_files(output: UPath, labels: Tensor, channels: int, outputs: OutputFiles) -> list[UPath]:
    if output.suffix.lower() in (".npz", ".png"):
        outputs.check([output])
        return [output]
    if channels not in (1, 3, 4):
        raise UsageError(f"a PNG file cannot hold {channels} channels: write an .npz file")
    names = [f"{index:06}-class{label}.png" for index, label in enumerate(labels.tolist())]
    outputs.check(files := [output / name for name in names])
    with writing(output):
        if is_file(output) or set(names_in(output)) - set(names):  # other images would be scored with these
            raise UsageError(f"{output} is not an empty folder, and does not end in .npz or .png")
    return files


def _check_size(config: BigGANConfig, num: int, output: UPath) -> None:
    most = _MOST_BYTES // (config.channels * config.resolution**2)
    if num > most:
        raise UsageError(
            f"--num {num} is over 16 GiB of pixels: draw at most {most} at a time, with other --seed values"
        )
    most = _MOST_SHEET_PIXELS // max(config.resolution, LEAST_SIDE) ** 2
    if num > most and output.suffix.lower() == ".png":
        raise UsageError(f"one sheet holds at most {most} of these images, not {num}: write an .npz file or a folder")


def sample(options: SampleOptions) -> dict[str, np.ndarray]:
    G, output = options.load_model(), as_path(options.output)
    if not isinstance(G, Generator):
        raise UsageError(f"{options.checkpoint} holds no BigGAN generator")
    _check_size(G.config, options.num, output)
    z, labels, columns = plan(G, options)
    outputs, files = options.output_files(), list[UPath]()
    if options.output:  # a call from Python needs none
        misc.on_master(lambda: files.extend(_checked_files(output, labels, G.config.channels, outputs)))
    card: Any = G.card
    if options.z_var not in (None, 1):
        misc.warn(Z_VAR_NOTE)
    deviation = (options.z_var or card.z_var) ** 0.5
    G.to(misc.backend().device)
    if options.standing_stats:
        standing_statistics(G, options.standing_stats, 64, torch.Generator().manual_seed(0), deviation)
    images = generate_on_all_ranks(G, z * deviation, labels, options.batch_size, options.resolved_precision())
    arrays = {"images": images.permute(0, 2, 3, 1).numpy(), "labels": labels.numpy()}
    named = card.class_names and options.layout != "mixed"
    row_names = [card.class_names[label][:20] for label in labels[::columns]] if named else []

    def write() -> None:
        if output.suffix.lower() == ".npz":
            outputs.write(output, partial(write_arrays, arrays=arrays))
        elif output.suffix.lower() == ".png":
            outputs.write(output, partial(write_picture, picture=sheet(images, columns, row_names)))
        else:
            for file, image in zip(files, arrays["images"], strict=True):
                pixels = image[..., 0] if image.shape[2] == 1 else image
                outputs.write(file, partial(write_picture, picture=Image.fromarray(pixels)))

    if options.output:
        misc.on_master(write)
        misc.say(f"wrote {len(images):,} images to {output}")
    return arrays


def main(argv: Sequence[object] | None = None) -> dict[str, np.ndarray]:
    return launch(sample, parse_options(SampleOptions, argv))
