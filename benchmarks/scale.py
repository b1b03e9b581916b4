"""How long a run takes to open a large data set of each kind, at its first start and at its second.

    python -m benchmarks.scale --images 1000000

Each start is a fresh process that lists the images, reads their labels, identifies them and makes a held-out split,
as a classifier does; its imports are not timed. The images are of 100 bytes and in the system's file cache, and
the shards are hard links to one. A first start on real images also takes as long as reading them all once.
`benchmarks.large_sets` measures `--cache`.
"""

import argparse
import io
import json
import multiprocessing
import re
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from data_pipeline.loading.in_memory import SMALL_SIDE
from data_pipeline.loading.ready import ready_splits
from data_pipeline.purpose import Purpose
from models.record import Record
from training.data import open_identified, split_for_training
from training.identity import identify
from training.options import RunOptions

CLASSES = 100
SHARDS = 100


@cache
def _png() -> bytes:
    file = io.BytesIO()
    Image.new("L", (SMALL_SIDE + 1,) * 2).save(file, "PNG")  # smaller ones are all decoded at the start
    return file.getvalue()


def picture(number: int) -> bytes:
    """What follows a PNG's end makes it a file unlike the others."""
    return _png() + b"%d" % number


def filled(folder: Path, count: int, name: Callable[[int], str]) -> Path:
    if not folder.exists():
        for number in range(count):
            file = folder / name(number)
            if number < CLASSES:
                file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(picture(number))
    return folder


def folders(root: Path, count: int) -> Path:
    return filled(root / "classes", count, lambda number: f"{number % CLASSES}/{number}.png")


def listed(root: Path, count: int) -> Iterator[tuple[int, int]]:
    filled(root / "flat" / "images", count, "{}.png".format)
    return ((number, number % CLASSES) for number in range(count))


def written(file: Path, lines: list[str]) -> Path:
    file.write_text("\n".join(lines))
    return file


def table(root: Path, count: int) -> Path:
    rows = [f"images/{number}.png,{label}" for number, label in listed(root, count)]
    return written(root / "flat" / "paths.csv", ["path,label", *rows])


def ids(root: Path, count: int) -> Path:
    return written(root / "flat" / "ids.csv", ["id,label", *(f"{n},c{label}" for n, label in listed(root, count))])


def json_lines(root: Path, count: int) -> Path:
    rows = [json.dumps({"file_name": f"images/{n}.png", "label": label}) for n, label in listed(root, count)]
    return written(root / "flat" / "metadata.jsonl", rows)


def repeated(first: Path) -> Path:
    for number in range(1, SHARDS):
        first.with_stem(str(number)).hardlink_to(first)
    return first.parent


def shards(root: Path, count: int) -> Path:
    (root / "shards").mkdir()
    with tarfile.open(root / "shards" / "0.tar", "w") as tar:
        for number in range(count // SHARDS):
            for suffix, content in (("png", picture(number)), ("cls", b"%d" % (number % CLASSES))):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return repeated(root / "shards" / "0.tar")


def parquet(root: Path, count: int) -> Path:
    (root / "parquet").mkdir()
    labels = np.arange(count // SHARDS) % CLASSES
    rows = pa.table({"image": [{"bytes": picture(number)} for number in range(len(labels))], "label": labels})
    pq.write_table(rows, root / "parquet" / "0.parquet", row_group_size=100)
    return repeated(root / "parquet" / "0.parquet")


def array(root: Path, count: int) -> Path:
    pixels = np.lib.format.open_memmap(root / "x.npy", "w+", np.uint8, (count, 40, 40))
    pixels[:, 0, :8] = np.arange(count).view(np.uint8).reshape(count, 8)
    pixels.flush()
    np.save(root / "y.npy", np.arange(count) % CLASSES)
    return root / "x.npy"


SOURCES = {write.__name__: write for write in (folders, table, ids, json_lines, shards, parquet, array)}


def start(options: RunOptions) -> tuple[int, float, float]:
    """The images found, the seconds taken, and the process's peak memory in MB."""
    began = time.perf_counter()
    splits = open_identified(options, purpose := Purpose("classes"))
    identify(options, splits, has_labels=True)
    splits = ready_splits(split_for_training(splits, options, Record(), purpose), options, seed=0)
    seconds = time.perf_counter() - began
    # Not from getrusage, whose peak a process inherits from its parent.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return len(splits.train) + len(splits.held_out), seconds, int(peak) / 1024


def in_new_process(options: RunOptions) -> tuple[int, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(start, options).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--scratch", help="where the data is written, and then deleted")
    arguments = parser.parse_args()
    lines = ["| Source | Images | First start (s) | Second start (s) | Its peak (MB) |", "|---|---|---|---|---|"]
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        for name in arguments.sources:
            path = SOURCES[name](Path(scratch), arguments.images)
            options = RunOptions(data_path=str(path), cache_dir=f"{scratch}/cache-{name}")
            time.sleep(2)  # the digests of files that have just changed are not kept
            _, first, _ = in_new_process(options)
            count, seconds, memory = in_new_process(options)
            lines.append(f"| {name} | {count:,} | {first:.1f} | {seconds:.1f} | {memory:,.0f} |")
            print(lines[-1], flush=True)
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
