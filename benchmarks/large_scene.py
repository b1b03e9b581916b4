"""The memory and time of `segment` and `predict` on a synthetic GeoTIFF of 13 bands. For Linux.

python -m benchmarks.large_scene --side 20000
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile

from util.cli import exit_with
from util.config import parse_options
from util.errors import RunError
from util.options import option

_TILE, _BANDS, _CLASSES, _FIELD = 256, 13, 8, 64
_PLACE = [(33550, "d", 3, (10, 10, 0), True), (33922, "d", 6, (0, 0, 0, 4e5, 58e5, 0), True)]


@dataclass(frozen=True)
class SceneOptions:
    """Train a small network for some steps on the scene, and then map all of it."""

    side: int = option(20_000, "of the scene, in pixels", low=2 * _TILE)
    steps: int = option(100, "of training", low=1)


def write_scene(folder: Path, side: int, seed: int) -> None:
    """Square fields, each with its class's spectrum."""
    spectra = np.random.default_rng(0).integers(500, 5000, (_CLASSES, _BANDS), np.uint16)
    fields = np.random.default_rng(seed).integers(_CLASSES, size=(-(-side // _TILE), -(-side // _TILE), 4, 4))
    for part, values in (("images", spectra), ("masks", np.arange(_CLASSES, dtype=np.uint8))):
        (folder / part).mkdir(parents=True)
        tiles = (values[tile].repeat(_FIELD, 0).repeat(_FIELD, 1) for row in fields for tile in row)
        tifffile.imwrite(
            folder / part / "scene.tif",
            tiles,
            shape=(side, side, *values.shape[1:]),
            dtype=values.dtype,
            tile=(_TILE, _TILE),
            photometric="minisblack",
            planarconfig="contig" if part == "images" else None,
            compression="zstd",
            extratags=_PLACE,
        )


def measured(*words: object) -> str:
    began = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "vision_recipes", *map(str, words)]).pid, 0)
    if status:
        raise RunError(f"{words[0]} failed")
    return f"{words[0]}: {time.monotonic() - began:.0f} s, and {usage.ru_maxrss / 1024:,.0f} MiB at its peak"


def main(argv: Sequence[object] | None = None) -> None:
    options = parse_options(SceneOptions, argv)
    with tempfile.TemporaryDirectory() as scratch:
        data, run, maps = (Path(scratch, name) for name in ("data", "run", "maps"))
        write_scene(data / "train", options.side, seed=1)
        write_scene(data / "val", 2 * _TILE, seed=2)
        small = ["--model", "smallnet", "--model_fields", "widths=8,8", "--head", "linear", "--input_size", _TILE]
        schedule = ["--max_steps", options.steps, "--batch_size", 2, "--warmup_epochs", 0, "--lr", 0.01]
        lines = [measured("segment", "--data_path", data, "--output_dir", run, *small, *schedule)]
        lines.append(
            measured("predict", "--checkpoint", run, "--input", data / "train/images", "--output", maps, "--overlays")
        )
        right = (tifffile.imread(maps / "scene.tif") == tifffile.imread(data / "train/masks/scene.tif")).mean()
    print(*lines, f"{right:.1%} of the map is right", sep="\n")


if __name__ == "__main__":
    exit_with(main)
