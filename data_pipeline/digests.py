"""An image is known by 64 bits of a hash of its stored bytes, whatever its name, its row or its place."""

import copy
import hashlib
import os
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import feather
from torch.utils.data import ConcatDataset, Dataset, Subset
from tqdm import tqdm

from data_pipeline import arrow
from data_pipeline.index_cache import Arrays, entry_for, remembered
from data_pipeline.manifest import Manifest
from data_pipeline.stores.arrays import ArrayStore, has_channels_last
from data_pipeline.stores.dataset import DatasetStore
from data_pipeline.stores.dataset_items import as_array, image_in, item_of
from data_pipeline.stores.encoded import BandStore, FileStore, RangeStore
from data_pipeline.stores.store import Store
from data_pipeline.streaming.store import StreamedStore
from data_pipeline.workers import can_fork, in_order, useful_workers
from util import misc
from util.cluster import usable_cores
from util.files import replacing

_THREADS = 8  # reading and hashing let go of the GIL, and a network's disk needs several requests at once
_AT_ONCE, _STAMPED_AT_ONCE = 500, 25_000
_is_absolute = os.path.isabs if os.name == "nt" else methodcaller("startswith", b"/")  # which is much quicker
_SETTLED_NS = 2 * 10**9  # a file that changed within one tick of a coarse clock could change again unnoticed


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def mixed(values: np.ndarray, salt: Any) -> np.ndarray:
    """Unrelated numbers for each salt, which may be one for each value. It is SplitMix64's last step."""
    bits = (values ^ salt).view(np.uint64)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return (bits ^ (bits >> 31)).view(np.int64)


def image_digests(manifest: Manifest, entries: np.ndarray, cache: Path) -> np.ndarray:
    """One for each row of the manifest, and 0 for those that are not among `entries`, or whose shards are unread."""
    digests, stores, rows = np.zeros(len(manifest), np.int64), manifest.numbers("store"), manifest.numbers("row")
    for number in np.unique(stores[entries]).tolist():
        own = entries[stores[entries] == number]
        digests[own] = _of_store(manifest.stores[number], rows[own], cache)
    return digests


def _of_store(store: Store, rows: np.ndarray, cache: Path) -> np.ndarray:
    if isinstance(store, FileStore):
        return file_digests(store.root, store.names.take(rows), cache)
    if isinstance(store, BandStore):
        bands = np.arange(store.channels)
        each = _of_store(store.files, (rows[:, None] * store.channels + bands).ravel(), cache)
        return mixed(each.reshape(len(rows), -1), bands).sum(axis=1)
    if isinstance(store, RangeStore):
        return _of_ranges(store, rows, cache)
    if isinstance(store, StreamedStore):
        return store.digests(rows)
    if isinstance(store, ArrayStore):
        file, settings = store.stored.file, ("digests", store.stored.key, store.axes)
        read = partial(_hashed, map(_of_pixels, _progress(store.array)))
        return remembered(file, entry_for(file, settings, cache), read, misc.warn)["digests"][rows]
    if isinstance(store, DatasetStore):
        return _of_dataset(store, rows, cache)
    return np.fromiter((_of_pixels(store.read(row).numpy()) for row in rows.tolist()), np.int64)


def _hashed(digests: Iterable[int]) -> Arrays:
    return {"digests": np.fromiter(digests, np.int64)}


def _progress(items: Any, total: int | None = None, unit: str = "images") -> Any:
    """Shown only if it takes a while."""
    return tqdm(items, "identifying images", total, leave=False, unit=f" {unit}", delay=2, mininterval=2)


def file_digests(root: str, names: pa.Array, cache: Path) -> np.ndarray:
    """Each file is read once, and again only if its size or one of its times has changed."""
    folder = os.fsencode(os.path.join(os.path.abspath(root), ""))  # noqa: PTH100, PTH118
    stored, began = entry_for(Path(root), "file digests", cache).with_suffix(".arrow"), time.time_ns()
    stamps = _stamps(folder, names)
    table = pa.table({"name": names, "stamp": mixed(mixed(stamps[:, 0], stamps[:, 1]), stamps[:, 2])})
    known, digests, is_new = None, np.zeros(len(names), np.int64), np.ones(len(names), bool)
    with suppress(OSError, pa.ArrowException, KeyError, IndexError):
        found = feather.read_table(stored, memory_map=False).combine_chunks()
        listed = found["name"].chunk(0)
        places = np.arange(len(names)) if names.equals(listed) else arrow.positions(names, listed)
        digests = found["digest"].to_numpy()[places]
        known, is_new = found, (places < 0) | (found["stamp"].to_numpy()[places] != table["stamp"].to_numpy())
    if not is_new.any():
        return digests
    digests[is_new] = _read_files(folder, names.filter(is_new))
    table = table.append_column("digest", [digests]).filter((stamps[:, 0] > 0) & (stamps[:, 2] < began - _SETTLED_NS))
    others = [] if known is None else [known.filter(arrow.positions(known["name"].chunk(0), names) < 0)]
    try:
        if len(table):
            with replacing(stored) as file:
                feather.write_feather(pa.concat_tables([table, *others]), file, compression="uncompressed")
    except OSError as error:
        misc.warn(f"cannot keep the images' digests in {stored.parent} ({error}), so every start is slow")
    return digests


def _paths(folder: bytes, names: pa.Array) -> Iterator[bytes]:
    for part in arrow.in_parts(names):
        yield from (name if _is_absolute(name) else folder + name for name in part.to_pylist())


def _stamps(folder: bytes, names: pa.Array) -> np.ndarray:
    """[files, 3]: each one's size, when it was written, and when it last changed in any way."""
    starts = range(0, len(names), _STAMPED_AT_ONCE)
    workers = min(usable_cores(), _THREADS) if len(starts) > 4 and can_fork() else 0
    parts = _progress(in_order(_Stamps(folder, names), starts, workers), len(starts), "parts")
    stamps = np.concatenate([np.zeros((0, 3), np.int64), *parts])
    stamps[:, 2] = stamps[:, 1:].max(axis=1)
    return stamps


@dataclass(frozen=True)
class _Stamps(Dataset):
    folder: bytes
    names: pa.Array

    def __getitem__(self, start: int) -> np.ndarray:
        found: list[int] = []
        for path in _paths(self.folder, self.names[start : start + _STAMPED_AT_ONCE]):
            try:
                status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
                found += status.st_size, status.st_mtime_ns, status.st_ctime_ns
            except (OSError, ValueError):
                found += 0, 0, 0
        return np.array(found, np.int64).reshape(-1, 3)


def _read_files(folder: bytes, names: pa.Array) -> np.ndarray:
    def read(start: int) -> list[int]:
        return list(map(_of_file, _paths(folder, names[start : start + _AT_ONCE])))

    pool = ThreadPoolExecutor(_THREADS)
    try:
        parts = pool.map(read, range(0, len(names), _AT_ONCE))
        return np.fromiter(_progress((each for part in parts for each in part), len(names)), np.int64)
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest


def _of_file(path: bytes) -> int:
    """An empty or missing file is like no other."""
    hashed = hashlib.sha256()
    with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while part := file.read(2**16):
            hashed.update(part)
        if file.tell():
            return int.from_bytes(hashed.digest()[:8], "little", signed=True)
    return digest(path.rpartition(b"/")[2])


def _of_ranges(store: RangeStore, rows: np.ndarray, cache: Path) -> np.ndarray:
    def members(file: Path, places: np.ndarray) -> Iterator[int]:
        with file.open("rb") as stream:
            for offset, size in places.tolist():
                stream.seek(offset)
                yield digest(stream.read(size))

    digests = np.zeros(store.starts[-1], np.int64)
    for number in _progress(np.unique(np.searchsorted(store.starts, rows, side="right") - 1), unit="files"):
        each = store.containers[number]
        entry = entry_for(each.file, ("digests", digest(each.places.tobytes())), cache)
        found = remembered(each.file, entry, partial(_hashed, members(each.ready(), each.places)), misc.warn)
        digests[store.starts[number] : store.starts[number + 1]] = found["digests"]
    return digests[rows]


def _of_pixels(values: np.ndarray) -> int:
    """[channels, height, width]. Bytes are the same in any type, and after `ToTensor`."""
    if values.dtype != np.uint8:
        levels = values * 255.0 if values.dtype.kind == "f" and values.max() <= 1 else values
        if levels.min() >= 0 and levels.max() <= 255 and np.abs(levels - np.rint(levels)).max() < 1e-3:
            values = np.rint(levels).astype(np.uint8)
    return digest(repr(values.shape).encode() + values.tobytes())


def _of_dataset(store: DatasetStore, rows: np.ndarray, cache: Path) -> np.ndarray:
    """By what it stores, where that can be told, so that another transform changes nothing."""
    sources = [_source(store.dataset, row) for row in rows.tolist()]
    if all(_lists_files(dataset) for dataset, _ in sources):
        return file_digests("", arrow.paths(str(dataset.samples[row][0]) for dataset, row in sources), cache)
    bare = {id(dataset): dataset for dataset, _ in sources}
    bare = {key: _without_transform(dataset) for key, dataset in bare.items()}
    if not store.is_repeatable and any(bare[id(dataset)] is dataset for dataset, _ in sources):
        return mixed(rows.astype(np.int64), digest(store.description.encode()))
    items = _Items([(bare[id(dataset)], row) for dataset, row in sources], store.column)
    chunks = [range(start, min(start + 4 * _AT_ONCE, len(rows))) for start in range(0, len(rows), 4 * _AT_ONCE)]
    parts = in_order(items, chunks, useful_workers() if chunks[4:] else 0)
    return np.fromiter(_progress((each for part in parts for each in part), len(rows)), np.int64)


def _source(dataset: Any, index: int) -> tuple[Any, int]:
    if type(dataset) is Subset:
        return _source(dataset.dataset, int(dataset.indices[index]))
    if type(dataset) is ConcatDataset:
        part = bisect_right(dataset.cumulative_sizes, index)
        return _source(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    return dataset, index


def _lists_files(dataset: Any) -> bool:
    """As torchvision's ImageFolder does."""
    return hasattr(dataset, "class_to_idx") and len(getattr(dataset, "samples", ())) == len(dataset)


def _without_transform(dataset: Any) -> Any:
    if hasattr(dataset, "cast_column"):  # Hugging Face's, whose images are then their files' bytes
        images = [name for name, feature in dataset.features.items() if type(feature).__name__ == "Image"]
        if len(images) == 1:
            undecoded = type(dataset.features[images[0]])(decode=False)
            return dataset.with_format(None).select_columns(images).cast_column(images[0], undecoded)
    if type(dataset).__module__.startswith("torchvision."):
        dataset = copy.copy(dataset)
        dataset.transform = dataset.transforms = None
    return dataset


@dataclass(frozen=True)
class _Items(Dataset):
    sources: Sequence[tuple[Any, int]]
    column: str | None

    def __getitem__(self, places: range) -> list[int]:
        return [self._digest(*self.sources[place]) for place in places]

    def _digest(self, dataset: Any, index: int) -> int:
        try:
            item = item_of(dataset, index)
            if isinstance(item, dict) and len(item) == 1 and isinstance(file := next(iter(item.values())), dict):
                return digest(file["bytes"]) if file["bytes"] else _of_file(os.fsencode(file["path"]))
            values = np.atleast_3d(as_array(image_in(item, self.column)))
        except OSError:  # the loader reports it
            return digest(b"%d" % index)
        return _of_pixels(values.transpose(2, 0, 1) if has_channels_last(values.shape) else values)
