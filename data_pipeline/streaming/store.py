"""Images in shards that are fetched when they are wanted.

Whatever its format, a shard's cached copy holds its images, then an int64 (offset, size, digest) for each, and then
their count. So a loader worker needs nothing else to read it.
"""

import hashlib
import io
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import pyarrow as pa

from data_pipeline import arrow
from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.index_cache import Arrays, keep, kept
from data_pipeline.labels.skew import is_sorted_by_class
from data_pipeline.stores.encoded import EncodedStore
from data_pipeline.stores.store import Note, Reading
from data_pipeline.streaming import transfers
from data_pipeline.streaming.cache import ShardCache
from data_pipeline.streaming.transfers import RemoteFile
from data_pipeline.workers import leave_to_the_parent
from util import misc
from util.errors import UsageError
from util.files import needing_room

_ROW = 3 * 8  # bytes
LEAST_SHARDS = 2  # that a sample is drawn from
Runner = Callable[..., Any]  # calls a function with its arguments, here or in another process


class Unpacker(Protocol):
    """Knows a format. It travels to other processes."""

    @property
    def settings(self) -> object:
        """Whatever, beside the file, decides its index."""

    def is_plain(self, file: RemoteFile) -> bool:
        """Whether its images can be read where they lie."""

    def __call__(self, download: Path, file: RemoteFile, write: Callable[[bytes], int] | None) -> Arrays:
        """Its index, with `places` and `digests`. Unless it is plain, `write` takes an image and gives its offset."""


@dataclass(eq=False)
class Shard:
    file: RemoteFile
    name: str  # from the data's folder
    count: int | None = None  # of its images
    counted_by: str = ""
    # Known only if it was read before the first step.
    members: pa.Array | None = None
    digests: np.ndarray | None = None

    @property
    def turn(self) -> int:
        """Samples come from the shards with the lowest."""
        return misc.derive_seed(self.name)


@dataclass(eq=False)
class Shards:
    """All stores of one data set share it."""

    shards: list[Shard]
    unpacker: Unpacker
    cache: ShardCache
    column: str | None = None  # of the images, where the user chooses among several
    is_deferred: bool = False  # whether some may be known by their counts alone
    withheld: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # sorted digests that may not train

    def key(self, shard: Shard, settings: object = None) -> str:
        identity = str(shard.file), shard.file.size, shard.file.version, self.column, settings
        return hashlib.blake2b(repr(identity).encode(), digest_size=16).hexdigest()

    def room_for(self, shard: Shard) -> int:
        """While it is fetched."""
        return shard.file.size * (1 if self.unpacker.is_plain(shard.file) else 2) + 8 + _ROW * (shard.count or 0)

    def kept_index(self, shard: Shard) -> Arrays | None:
        return kept(self._index_file(shard))

    def _index_file(self, shard: Shard) -> Path:
        return self.cache.home / "indexes" / self.key(shard, self.unpacker.settings)

    def index(self, shard: Shard, stop: threading.Event, run: Runner) -> Arrays:
        with self.cache.fetching(key := self.key(shard), stop):
            if (index := self.kept_index(shard)) is None:
                index = self._download(shard, stop, run)
                self.cache.release(key)
        return index

    def fetch(self, shard: Shard, stop: threading.Event, run: Runner) -> np.ndarray:
        """Brings it into the cache, unless it is there. Returns its images' digests."""
        with self.cache.fetching(key := self.key(shard), stop):
            digests = None
            with suppress(OSError, ValueError), (self.cache.folder / key).open("rb") as stream:
                digests = _table(stream)[:, 2].copy()
                self.cache.hold(key)
            if digests is None:
                digests = self._download(shard, stop, run)["digests"]
        if len(digests) != shard.count:
            raise UsageError(
                f"{shard.file} holds {len(digests):,} images, and {shard.counted_by} says {shard.count:,}. "
                "Correct that count, or give --index_first"
            )
        if shard.digests is not None and not np.array_equal(digests, shard.digests):
            raise UsageError(f"{shard.file} has changed since it was indexed. Put it back, or start a new run")
        return digests

    def _download(self, shard: Shard, stop: threading.Event, run: Runner) -> Arrays:
        key = self.key(shard)
        (self.cache.folder / key).unlink(missing_ok=True)
        self.cache.claim(key, self.room_for(shard), shard.file, stop)
        transfers.download(shard.file, self.cache.scratch(key, "download"), stop)
        alone = Shards([], self.unpacker, self.cache, self.column)  # which is little to send
        return run(alone._unpack, Shard(shard.file, shard.name, shard.count))

    def _unpack(self, shard: Shard) -> Arrays:
        key, is_plain, claimed = self.key(shard), self.unpacker.is_plain(shard.file), self.room_for(shard)
        download = self.cache.scratch(key, "download")
        copy = download if is_plain else self.cache.scratch(key, "images")

        def write(content: bytes) -> int:
            nonlocal claimed
            if (size := stream.tell() + len(content) + (0 if is_plain else shard.file.size)) > claimed:
                claimed = max(size, min(size + size // 8, self.cache.bound())) if not is_plain else size
                self.cache.claim(key, claimed, shard.file)
            return stream.tell() + stream.write(content) - len(content)

        with needing_room(copy), copy.open("ab") as stream:
            index = self.kept_index(shard) if is_plain and shard.file.version else None
            if index is None:
                index = self.unpacker(download, shard.file, None if is_plain else write)
                keep(self._index_file(shard), index, misc.warn)
            write(np.append(np.column_stack([index["places"], index["digests"]]), len(index["digests"])).tobytes())
        self.cache.publish(key, copy)
        return index

    def read(self, shard: Shard, inner: int) -> tuple[bytes, int]:
        """An image, and its digest. The copy is open only for this, so that deleting it frees its room."""
        assert shard.count
        while True:
            with suppress(FileNotFoundError), (self.cache.folder / self.key(shard)).open("rb", buffering=0) as stream:
                end = stream.seek(max(0, os.fstat(stream.fileno()).st_size - 8))
                if int.from_bytes(stream.read(8), "little") == shard.count:
                    stream.seek(end - _ROW * (shard.count - inner))
                    offset, size, digest = np.frombuffer(stream.read(_ROW), np.int64).tolist()
                    stream.seek(offset)
                    return stream.read(size), digest
            leave_to_the_parent()  # a forked process must not use the network's clients
            self.fetch(shard, threading.Event(), lambda function, *arguments: function(*arguments))

    def table(self) -> dict[str, list[Any]]:
        """For a checkpoint, by name: size, version, count, and whether it was read before the first step."""
        return {
            each.name: [each.file.size, each.file.version, each.count, each.digests is not None] for each in self.shards
        }


def _table(stream: IO[bytes]) -> np.ndarray:
    """Raises if the file has been cut."""
    end = stream.seek(-8, os.SEEK_END)
    count = int.from_bytes(stream.read(8), "little")
    if not 0 < count * _ROW <= end:
        raise ValueError(count)
    stream.seek(end - count * _ROW)
    table = np.frombuffer(stream.read(count * _ROW), np.int64).reshape(count, 3)
    if table[:, :2].min() < 0 or table[:, :2].sum(axis=1).max() > end - count * _ROW or not table[:, 2].any():
        raise ValueError(count)
    return table


class StreamedStore(EncodedStore):
    def __init__(self, source: Shards) -> None:
        self.source = source
        self.starts = np.cumsum([0, *(shard.count for shard in source.shards)])

    def shard_of(self, rows: Any) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def _locate(self, row: int) -> tuple[Shard, int]:
        number = int(self.shard_of(row))
        return self.source.shards[number], row - int(self.starts[number])

    def name(self, row: int) -> str:
        shard, inner = self._locate(row)
        return f"{shard.file}:{f'image {inner + 1}' if shard.members is None else arrow.path_at(shard.members, inner)}"

    def prepared(self, reading: Reading, rows: np.ndarray, note: Note) -> EncodedStore:
        return super().prepared(reading, rows[self.in_few_shards(rows, None, 0)], note)

    def file(self, row: int) -> io.BytesIO:
        shard, inner = self._locate(row)
        content, digest = self.source.read(shard, inner)
        member = io.BytesIO(content)
        member.name, withheld = self.name(row), self.source.withheld
        if shard.digests is None and digest in withheld[np.searchsorted(withheld, digest) :][:1]:
            raise UnreadableImage(f"{member.name} is a copy of a held-out image, which --index_first would leave out")
        return member

    def digests(self, rows: np.ndarray) -> np.ndarray:
        """0 where a shard has not been read."""
        shards = self.source.shards
        known = [np.zeros(each.count or 0, np.int64) if each.digests is None else each.digests for each in shards]
        return np.concatenate(known)[rows]

    def in_few_shards(self, rows: np.ndarray, labels: np.ndarray | None, count: int) -> np.ndarray:
        """Which of `rows` lie in the first shards that hold `count` of them. Those have been read already.

        A few shards do not stand for data that is sorted by class.
        """
        shards, numbers = self.source.shards, self.shard_of(rows)
        sizes = np.bincount(numbers, minlength=len(shards))
        known = [number for number in np.flatnonzero(sizes).tolist() if shards[number].digests is not None]
        if not is_sorted_by_class(labels, numbers):
            known = first_shards(sorted(known, key=lambda number: shards[number].turn), sizes, count)
        return np.isin(numbers, known or numbers[:1])

    def stamps(self, rows: np.ndarray) -> Iterator[bytes]:
        yield repr(self._settings).encode() + rows.tobytes() + self.source.withheld.tobytes()
        yield from (self.source.key(shard).encode() for shard in self.source.shards)


def first_shards(numbers: Sequence[int], sizes: np.ndarray, count: int) -> list[int]:
    """As few from the start as hold `count` images."""
    enough = int(np.searchsorted(np.cumsum(sizes[list(numbers)]), count)) + 1
    return list(numbers[: max(enough, LEAST_SHARDS)])
