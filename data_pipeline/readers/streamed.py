"""Tar shards and Parquet files that are fetched whole: those at a URL, and compressed tars on a disk too."""

import posixpath
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from data_pipeline import arrow
from data_pipeline.decoding.images import SUFFIXES
from data_pipeline.index_cache import Arrays
from data_pipeline.labels.columns import group_columns, split_column
from data_pipeline.manifest import Listing, Manifest
from data_pipeline.names import HELD_OUT, is_litter, split_mentioned
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Account, Deferral, Purpose
from data_pipeline.readers import parquet, shards
from data_pipeline.readers.inventory import ARRAYS, COMPRESSED_SHARDS, PARQUET, SHARDS, TABLES, has_suffix
from data_pipeline.readers.packed import SHARD_THEM, one_of_each, used_names
from data_pipeline.readers.parquet_files import NamedFile
from data_pipeline.readers.patterns import expand_names
from data_pipeline.readers.published_counts import count_parquet, count_tars
from data_pipeline.streaming import transfers
from data_pipeline.streaming.cache import ShardCache
from data_pipeline.streaming.read_ahead import Fetcher
from data_pipeline.streaming.store import Shard, Shards, StreamedStore, first_shards
from data_pipeline.streaming.transfers import RemoteFile
from models.formats.remote import as_path
from models.secrets import without_secrets
from util import misc
from util.errors import UsageError

T = TypeVar("T")
PACKED = SHARDS + COMPRESSED_SHARDS + PARQUET
_MANY_LOOSE = 100  # images, after which a listing that has met no shard ends
_FEW_FILES = 64  # above it, one listing is quicker than a request for each
Found = dict[str, RemoteFile | None]  # by name. None has not been looked up yet


def list_url(url: str, options: SourceOptions, purpose: Purpose, account: Account) -> list[Listing]:
    as_path(url)  # which names a missing driver
    path, query = transfers.split_query(url)
    if has_suffix(path.rstrip("}"), (*SUFFIXES, *TABLES, *ARRAYS, ".zip", ".json")):
        raise _loose(url)
    if has_suffix(path.rstrip("}"), PACKED):
        if "*" in path:
            raise UsageError(
                f"{without_secrets(url)} has a *. Give its folder, or a range as in train-{{000..127}}.tar"
            )
        root, found = _named(path, query)
    else:
        root, found = path.rstrip("/"), _in_folder(path.rstrip("/") + query, account)
    names = used_names(list(found), without_secrets(root), purpose, account)
    files = transfers.in_parallel(lambda name: found[name] or transfers.look_up(f"{root}/{name}{query}"), names)
    return _listed(list(map(Shard, files, names)), without_secrets(root), options, purpose, account)


def list_compressed(
    files: Sequence[Path], root: Path, options: SourceOptions, purpose: Purpose, account: Account
) -> list[Listing]:
    found = [Shard(transfers.look_up(str(file.absolute())), file.relative_to(root).as_posix()) for file in files]
    return _listed(found, str(root), options, purpose, account)


def _loose(url: str) -> UsageError:
    return UsageError(
        f"{without_secrets(url)} has no tar shards or Parquet files of images, and only those are read from a URL. "
        + SHARD_THEM
    )


def _named(pattern: str, query: str) -> tuple[str, Found]:
    urls = expand_names(pattern)
    root = posixpath.dirname(posixpath.commonprefix(urls))
    found: Found = dict.fromkeys(url.removeprefix(f"{root}/") for url in urls)
    if len(found) > _FEW_FILES and not any("/" in name for name in found):
        with suppress(UsageError):  # a user may have the right to read, and not to list
            listed = next(transfers.walk(root + query))
            found = {name: listed.get(name) for name in found}
    return root, found


def _in_folder(url: str, account: Account) -> Found:
    found: Found = {}
    loose = 0
    for files in transfers.walk(url):
        files = {name: file for name, file in files.items() if not any(map(is_litter, name.split("/")))}
        found |= files
        loose += sum(has_suffix(name, SUFFIXES) for name in files)
        if loose > _MANY_LOOSE and not any(has_suffix(name, PACKED) for name in found):
            break
    if not found:
        raise UsageError(f"{without_secrets(url)} does not exist, or is empty")
    names = sorted(found, key=lambda name: (name.split("/")[:-1], name))  # as a folder on a disk is listed
    packed = one_of_each(names) or [name for name in names if has_suffix(name, PARQUET)]
    if not packed:
        raise _loose(url)
    account.leave_out("loose images, which are not read from a URL", loose)
    account.leave_out("files of another kind", len(names) - len(packed) - loose)
    return {name: found[name] for name in packed}


@dataclass(frozen=True)
class _Format:
    count: Callable[[Sequence[Shard]], None]
    members: Callable[[Arrays], pa.Array]
    listings: Callable[[list[Shard], list[Arrays], list[Manifest]], list[Listing]]
    spans_shards: bool  # whether groups or a column of splits tie rows of different shards together


def _listed(
    found: list[Shard], where: str, options: SourceOptions, purpose: Purpose, account: Account
) -> list[Listing]:
    cache, is_parquet = ShardCache(options.cache_path, options.max_cache_gb), has_suffix(found[0].name, PARQUET)
    unpacker = parquet.Unpacker(options.path_column) if is_parquet else shards.Unpacker(shards.label_keys(options))
    source = Shards(found, unpacker, cache, options.path_column if is_parquet else None)
    with closing(Fetcher()) as fetcher:
        reader = _Reader(source, fetcher)
        kind = (_parquet if is_parquet else _tars)(reader, where, options, account)
        source.is_deferred = purpose.deferral is not None and not (purpose.scoring or kind.spans_shards)
        known = found
        if source.is_deferred:
            assert purpose.deferral
            reader.count(kind.count, purpose.deferral)
            known = _read_first(found, purpose.deferral)
        indexes = reader.indexes(known)
    for shard, index in zip(known, indexes, strict=True):
        shard.count, shard.digests, shard.members = len(index["digests"]), index["digests"], kind.members(index)
    source.shards = [shard for shard in found if shard.count]
    if not source.shards:
        raise UsageError(f"the Parquet files of {where} have no rows")
    store = StreamedStore(source)
    rows = {shard: np.arange(*store.starts[number : number + 2]) for number, shard in enumerate(source.shards)}
    known, indexes = [shard for shard in known if shard.count], [index for index in indexes if len(index["digests"])]
    manifests = [
        Manifest.of(store, arrow.joined(f"{shard.name}:", shard.members), rows[shard], split_mentioned(shard.name))
        for shard in known
    ]
    listings = kind.listings(known, indexes, manifests)
    account.used_options |= {"shuffle_shards", "index_first"}
    if others := [shard for shard in source.shards if shard.digests is None]:
        unread = np.concatenate([rows[shard] for shard in others])
        nameless = pa.repeat(pa.scalar(b"", arrow.PATH), len(unread))
        listings.append(
            Listing(Manifest.of(store, nameless, unread, split_mentioned(others[0].name)), where, labels=())
        )
    return listings


class _Reader:
    def __init__(self, source: Shards, fetcher: Fetcher) -> None:
        self.source, self._fetcher = source, fetcher

    @property
    def first(self) -> Shard:
        """Of those that are read in any case."""
        return min(_training(self.source.shards), key=lambda shard: shard.turn)

    def indexes(self, some: Sequence[Shard]) -> list[Arrays]:
        return self._each(some, lambda index: index)

    def _each(self, some: Sequence[Shard], take: Callable[[Arrays], T]) -> list[T]:
        fetches = [self._fetcher.submit(lambda *more: take(self.source.index(*more)), shard) for shard in some]
        shown = tqdm(fetches, "reading shards", leave=False, unit=" shards", delay=2, mininterval=2)
        return [fetch.result() for fetch in shown]

    def count(self, by_publisher: Callable[[Sequence[Shard]], None], deferral: Deferral) -> None:
        """By an index that this host has kept, by the publisher, by the run that is resumed, or else by reading."""

        def uncounted() -> list[Shard]:
            return [shard for shard in self.source.shards if shard.count is None]

        for shard in uncounted():
            if index := self.source.kept_index(shard):
                shard.count, shard.counted_by = len(index["digests"]), "its index"
        by_publisher(uncounted())
        for shard in uncounted():
            size, version, count, _ = deferral.earlier.get(shard.name, [None] * 4)
            if (size, version) == (shard.file.size, shard.file.version):
                shard.count, shard.counted_by = count, "the checkpoint"
        if left := uncounted():
            misc.say(f"counting the images of {len(left):,} shard(s), once. A sizes.json beside them would spare that")
            for shard, count in zip(left, self._each(left, lambda index: len(index["digests"])), strict=True):
                shard.count, shard.counted_by = count, "its index"


def _training(found: list[Shard]) -> list[Shard]:
    return [shard for shard in found if split_mentioned(shard.name) not in HELD_OUT] or found


def _read_first(found: list[Shard], deferral: Deferral) -> list[Shard]:
    """All held-out shards, and enough of the others to draw a split and samples from."""
    training = sorted(_training(found), key=lambda shard: shard.turn)
    sizes = np.array([shard.count for shard in training])
    chosen = [shard for shard in training if deferral.earlier.get(shard.name, [False])[-1]]
    chosen = chosen or [
        training[place] for place in first_shards(range(len(sizes)), sizes, deferral.sample(sizes.sum()))
    ]
    unread = set(training) - set(chosen)
    if len({split_mentioned(shard.name) for shard in unread}) > 1:
        return found
    return [shard for shard in found if shard not in unread]


def _tars(reader: _Reader, where: str, options: SourceOptions, account: Account) -> _Format:
    keys = shards.label_keys(options)
    if group := shards.group_key(reader.indexes([reader.first])[0], options):
        reader.source.unpacker = shards.Unpacker((*keys, group))

    def listings(known: list[Shard], indexes: list[Arrays], manifests: list[Manifest]) -> list[Listing]:
        def index(place: int, key: str | None) -> Arrays:
            return shards.of_key(indexes[place], (*keys, group).index(key))

        files = [shard.file for shard in known]
        return shards.listings_of(files, index, manifests, group, where, options, account)

    return _Format(count_tars, shards.members_of, listings, spans_shards=bool(group))


def _parquet(reader: _Reader, where: str, options: SourceOptions, account: Account) -> _Format:
    def table(shard: Shard, index: Arrays) -> NamedFile:
        return NamedFile(str(shard.file), index["table"].tobytes())

    def listings(known: list[Shard], indexes: list[Arrays], manifests: list[Manifest]) -> list[Listing]:
        files = list(map(table, known, indexes))
        others = [parquet.columns_in(file, options.path_column)[1] for file in files]
        return parquet.listings_of(files, others, manifests, options, account)

    _, columns = parquet.columns_in(table(reader.first, *reader.indexes([reader.first])), options.path_column)
    spans_shards = bool(group_columns(columns, options) or split_column(columns, options.label_column))
    return _Format(count_parquet, lambda index: parquet.row_names(len(index["digests"])), listings, spans_shards)
