"""How long a run takes to open a large data set of each kind, once its indexes are made.

    python -m benchmarks.scale --images 1000000

Each start is a fresh process that lists the images, reads their labels and makes a held-out split, as a classifier
does; its imports are not timed. The images are hard links to one small file, and the shards to one shard, so the data
takes little room and is in the system's file cache. `benchmarks.large_sets` measures `--cache`.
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
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from data_pipeline.loading.in_memory import SMALL_SIDE
from data_pipeline.loading.ready import ready_splits
from data_pipeline.opening import open_splits
from data_pipeline.options import DataOptions
from data_pipeline.purpose import Purpose
from data_pipeline.readers.index_cache import Arrays
from data_pipeline.readers.shards import _Indexer
from data_pipeline.splits.held_out import make_split

CLASSES = 100
SHARDS = 100
LINKS_TO_A_FILE = 50_000  # ext4 allows 65,000


def picture() -> bytes:
    file = io.BytesIO()
    Image.new("L", (SMALL_SIDE + 1,) * 2).save(file, "PNG")  # smaller ones are all decoded at the start
    return file.getvalue()


def linked(folder: Path, count: int, name: Callable[[int], str]) -> Path:
    if not folder.exists():
        for number in range(count):
            file = folder / name(number)
            if number < CLASSES:
                file.parent.mkdir(parents=True, exist_ok=True)
            if number % LINKS_TO_A_FILE == 0:
                (original := file).write_bytes(picture())
            else:
                file.hardlink_to(original)
    return folder


def folders(root: Path, count: int) -> Path:
    return linked(root / "classes", count, lambda number: f"{number % CLASSES}/{number}.png")


def listed(root: Path, count: int) -> Iterator[tuple[int, int]]:
    linked(root / "flat" / "images", count, "{}.png".format)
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
    image = picture()
    with tarfile.open(root / "shards" / "0.tar", "w") as tar:
        for number in range(count // SHARDS):
            for suffix, content in (("png", image), ("cls", b"%d" % (number % CLASSES))):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return repeated(root / "shards" / "0.tar")


def parquet(root: Path, count: int) -> Path:
    (root / "parquet").mkdir()
    labels = np.arange(count // SHARDS) % CLASSES
    rows = pa.table({"image": [{"bytes": picture()}] * len(labels), "label": labels})
    pq.write_table(rows, root / "parquet" / "0.parquet", row_group_size=100)
    return repeated(root / "parquet" / "0.parquet")


def array(root: Path, count: int) -> Path:
    np.lib.format.open_memmap(root / "x.npy", "w+", np.uint8, (count, 40, 40)).flush()
    np.save(root / "y.npy", np.arange(count) % CLASSES)
    return root / "x.npy"


SOURCES = {write.__name__: write for write in (folders, table, ids, json_lines, shards, parquet, array)}
INDEXED = ("shards", "parquet")  # the others' first start is like their second


def make_indexes(options: DataOptions) -> None:
    """As a first start does, but reads only one of the tar shards, which are all alike."""
    read, known = _Indexer.index, list[Arrays]()

    def index(indexer: _Indexer) -> Arrays:
        known.append(known[0] if known else read(indexer))
        return known[0]

    with patch.object(_Indexer, "index", index):
        open_splits(options, Purpose("classes"))


def start(options: DataOptions) -> tuple[int, float, float]:
    """The images found, the seconds taken, and the process's peak memory in MB."""
    began = time.perf_counter()
    splits = open_splits(options, Purpose("classes"))
    made = make_split(splits, options, None, None)
    splits = ready_splits(replace(splits, train=made.train, val=made.val), options, seed=0)
    seconds = time.perf_counter() - began
    # Not from getrusage, whose peak a process inherits from its parent.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return len(splits.train) + len(splits.held_out), seconds, int(peak) / 1024


def in_new_process(options: DataOptions) -> tuple[int, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(start, options).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--scratch", help="where the data is written, and then deleted")
    arguments = parser.parse_args()
    lines = ["| Source | Images | Second start (s) | Peak memory (MB) |", "|---|---|---|---|"]
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        for name in arguments.sources:
            path = SOURCES[name](Path(scratch), arguments.images)
            options = DataOptions(data_path=str(path), cache_dir=f"{scratch}/cache")
            if name in INDEXED:
                make_indexes(options)
            count, seconds, memory = in_new_process(options)
            lines.append(f"| {name} | {count:,} | {seconds:.1f} | {memory:,.0f} |")
            print(lines[-1], flush=True)
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
