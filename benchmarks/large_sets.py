"""What a large array and a million cached files cost at a run's start: python -m benchmarks.large_sets"""

import io
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Literal
from unittest.mock import patch

import numpy as np
from PIL import Image

import main_pretrain
from data_pipeline.loading import decoded_cache
from util.cli import exit_with
from util.config import parse_options
from util.options import option

_ONE_STEP = "--model mae_vit_micro_patch4 --depth 1 --batch_size 64 --val_images 64 --max_steps 1 --device cpu"
_SHAPE = (32, 32, 3)


@dataclass(frozen=True)
class LargeSetOptions:
    """Pretrain for one step on a large set and on a small one, each time in a fresh process. It needs Linux."""

    case: Literal["both", "array", "cache"] = option("both", "what to measure")
    megabytes: int = option(1500, "the size of the .npy file", low=1)
    images: int = option(1_000_000, "how many files are cached", low=100)
    first_start: bool = option(False, "time the start that decodes them too, which takes minutes")
    folder: str | None = option(None, "where the sets are written, and then removed; in /dev/shm they count as memory")


def private_megabytes() -> float:
    """Pages of a mapped file do not count: processes share them, and the system drops them when it needs to."""
    lines = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if "Rss" in line)
    return sum(int(lines[name].split()[0]) for name in ("RssAnon", "RssShmem")) * 1024 / 1e6


def one_step(data: Path, flags: Sequence[object]) -> dict[str, float]:
    """The seconds after the imports, and the peak of private memory."""
    samples = [private_megabytes()]
    with tempfile.TemporaryDirectory() as output, ThreadPoolExecutor(1) as watcher:
        finished, start = threading.Event(), time.perf_counter()
        watcher.submit(watch, samples, finished)
        try:
            main_pretrain.main([*_ONE_STEP.split(), "--data_path", data, "--output_dir", output, *flags])
        finally:
            finished.set()
        return {"seconds": time.perf_counter() - start, "megabytes": max(samples)}


def watch(samples: list[float], finished: threading.Event) -> None:
    while not finished.wait(0.02):
        samples.append(private_megabytes())


def in_fresh_process(data: Path, *flags: object) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(one_step, data, flags).result()


def write_array(file: Path, count: int) -> Path:
    array = np.lib.format.open_memmap(file, "w+", np.uint8, (count, *_SHAPE))
    for start in range(0, count, 10_000):
        rows = array[start : start + 10_000]
        rows[:] = np.random.default_rng(start).integers(256, size=rows.shape, dtype=np.uint8)
    return file


def write_files(root: Path, count: int) -> Path:
    """Small JPEGs, a thousand to a folder. They differ only after the picture's end."""
    Image.effect_noise((16, 16), 40).convert("RGB").save(content := io.BytesIO(), "JPEG")
    for index in range(count):
        if index % 1000 == 0:
            (folder := root / f"n{index // 1000:04}").mkdir(parents=True)
        (folder / f"{index:07}.jpg").write_bytes(content.getvalue() + b"%d" % index)
    return root


def fill_cache(files: Path, flags: Sequence[object]) -> None:
    """As a first start does, but decodes only one of the files, which are all alike."""
    with patch.object(decoded_cache, "_decoded", lambda images, side: repeat(images.read(0), len(images))):
        one_step(files, flags)


def main(argv: Sequence[object] | None = None) -> dict[str, dict[str, float]]:
    options = parse_options(LargeSetOptions, argv)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name)
        found = {"100 images": in_fresh_process(write_array(folder / "small.npy", 100))}
        if options.case != "cache":
            array = write_array(folder / "large.npy", options.megabytes * 10**6 // int(np.prod(_SHAPE)))
            found[f"an array of {options.megabytes:,} MB"] = in_fresh_process(array)
        if options.case != "array":
            files = write_files(folder / "files", options.images)
            flags, case = ("--cache", "--cache_dir", folder / "cache"), f"{options.images:,} files with --cache"
            if options.first_start:
                found[f"{case}, first start"] = in_fresh_process(files, *flags)
            else:
                fill_cache(files, flags)
            found[f"{case}, second start"] = in_fresh_process(files, *flags)
    for case, metrics in found.items():
        print(f"{case}: {metrics['seconds']:.1f} s, {metrics['megabytes']:.0f} MB of private memory")
    return found


if __name__ == "__main__":
    exit_with(main)
