"""WebDataset shards. Their members are indexed once, and each image is then read from its place in the tar file."""

import bz2
import gzip
import lzma
import os
import tarfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import pyarrow as pa

from data_pipeline import arrow
from data_pipeline.decoding.images import SUFFIXES
from data_pipeline.digests import digest
from data_pipeline.index_cache import Arrays, entry_for, remembered
from data_pipeline.labels.columns import group_name
from data_pipeline.manifest import Column, Listing, Manifest
from data_pipeline.names import LABEL_WORDS, is_litter, some
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Account
from data_pipeline.readers.inventory import SHARDS, has_suffix
from data_pipeline.readers.packed import manifests_of
from data_pipeline.readers.sheets import parse_json
from data_pipeline.streaming.transfers import RemoteFile, split_query
from util.errors import UsageError, explained_if_disk_full

_MAX_LABEL_BYTES = 8 << 20  # of a member that is read for a label
_FORMAT = 3  # raise it when the same shard would get another index
_OPENERS: dict[str, Callable[[Path], Any] | None] = {"tar": None, "gz": gzip.open, "tgz": gzip.open, "bz2": bz2.open}
_OPENERS |= {"xz": lzma.open, "zst": lambda file: pa.input_stream(str(file), "zstd")}


@dataclass(frozen=True)
class _Shard:
    file: Path
    places: np.ndarray
    members: pa.Array

    def ready(self) -> Path:
        return self.file


def label_keys(options: SourceOptions) -> tuple[str | None, ...]:
    """None stands for the usual ones."""
    asked = [key.strip() for key in (options.label_key or options.label_column or "").split(",") if key.strip()]
    return tuple(asked) or (None,)


def list_shards(files: list[Path], root: Path, options: SourceOptions, account: Account) -> list[Listing]:
    @cache
    def index(place: int, key: str | None) -> Arrays:
        file = files[place]
        entry = entry_for(file, (_FORMAT, SUFFIXES, key), options.cache_path)
        return remembered(file, entry, partial(_Indexer(str(file), key).index, file), account.note)

    indexes = [index(place, label_keys(options)[0]) for place in range(len(files))]
    shards = [_Shard(file, each["places"], members_of(each)) for file, each in zip(files, indexes, strict=True)]
    return listings_of(files, index, manifests_of(shards, root), group_key(indexes[0], options), root, options, account)


def listings_of(
    files: Sequence[object],
    index: Callable[[int, str | None], Arrays],
    manifests: list[Manifest],
    group: str | None,
    root: object,
    options: SourceOptions,
    account: Account,
) -> list[Listing]:
    """`index` takes a file's place and a key."""
    keys = label_keys(options)

    def values(place: int, key: str | None) -> pa.Array:
        if faults := _unpacked(index(place, key)["faults"]):
            raise UsageError(faults[0])
        if key and not place and not index(place, key)["labels"].any():
            raise UsageError(f'{files[0]} has nothing under "{key}": {choice}')
        return arrow.texts(text or None for text in _unpacked(index(place, key)["labels"]))

    known = some((f'"{name}"' for name in _unpacked(index(0, keys[0])["keys"])), limit=20)
    choice = f"--label_key can be {known}" if known else "its samples hold only an image"
    if known and not (keys[0] or index(0, None)["labels"].any()):
        account.note(f"{files[0]} is read as unlabelled: {choice}")
    source = f"{', '.join(filter(None, keys)) or 'the .cls or .json members'} in the shards of {root}"
    account.used_options |= {"label_key", "label_column"}
    return [
        Listing(
            manifest,
            str(files[place]),
            [Column(key, partial(values, place, key)) for key in [group] if key],
            [Column(key or "", partial(values, place, key)) for key in keys],
            source,
        )
        for place, manifest in enumerate(manifests)
    ]


def members_of(index: Arrays) -> pa.Array:
    return arrow.unpacked(index["names"].tobytes())


def group_key(index: Arrays, options: SourceOptions) -> str | None:
    return group_name(_unpacked(index["keys"]), options)


@dataclass(frozen=True)
class Unpacker:
    """For a shard that is fetched. Its index is that of the first key, with the others' labels by their places."""

    keys: tuple[str | None, ...]

    @property
    def settings(self) -> object:
        return _FORMAT, SUFFIXES, self.keys

    def is_plain(self, file: RemoteFile) -> bool:
        return has_suffix(split_query(file.url)[0], SHARDS)

    def __call__(self, download: Path, file: RemoteFile, write: Callable[[bytes], int] | None) -> Arrays:
        kept: dict[int, tuple[int, int]] = {}  # by an image's offset in the tar file

        def take(member: tarfile.TarInfo, content: bytes) -> None:
            kept[member.offset_data] = write(content) if write else member.offset_data, digest(content)

        opener = _OPENERS[split_query(file.url)[0].lower().rpartition(".")[2]]
        index = _Indexer(str(file), self.keys[0], take).index(download, opener)
        index["places"][:, 0], index["digests"] = np.array([kept[at] for at in index["places"][:, 0].tolist()]).T
        for place, key in enumerate(self.keys[1:], 1):
            other = _Indexer(str(file), key).index(download, opener)
            index |= {f"{name} {place}": other[name] for name in ("labels", "faults")}
        return index


def of_key(index: Arrays, place: int) -> Arrays:
    return index | {name: index[f"{name} {place}"] for name in ("labels", "faults") if place}


def _packed(texts: list[str]) -> np.ndarray:
    return np.frombuffer("".join(f"{text}\0" for text in texts).encode(errors="surrogateescape"), np.uint8)


def _unpacked(packed: np.ndarray) -> list[str]:
    return os.fsdecode(packed.tobytes()).split("\0")[:-1]


@dataclass
class _Sample:
    image: tarfile.TarInfo | None = None
    label: str = ""


class _Indexer:
    def __init__(
        self, shard: str, key: str | None, take: Callable[[tarfile.TarInfo, bytes], None] | None = None
    ) -> None:
        """`take` gets each image."""
        self.shard, self.key, self.take = shard, key, take
        self.samples: dict[str, _Sample] = {}  # a sample is the members whose names agree up to the first dot
        self.keys: dict[str, None] = {}  # what --label_key could be, by the first sample
        self.faults: list[str] = []

    def index(self, file: Path, opener: Callable[[Path], Any] | None = None) -> Arrays:
        """It only ever reads on, so `opener` may give a stream that decompresses."""
        try:
            with (
                opener(file) if opener else file.open("rb") as source,
                tarfile.open(fileobj=source, mode="r|" if opener else "r:", bufsize=1 << 16) as tar,
            ):
                for member in tar:
                    self._add(member, cast(IO[bytes], tar.fileobj))
                # tarfile takes a cut between members, or a damaged header, for the end.
                if tar.fileobj.tell() != tar.offset + tarfile.BLOCKSIZE:
                    raise tarfile.ReadError("no end-of-archive mark")
                while rest := tar.fileobj.read(1 << 16):
                    if rest.strip(b"\0"):
                        raise tarfile.ReadError("it goes on after a damaged header or an end-of-archive mark")
        except (OSError, EOFError, tarfile.TarError, lzma.LZMAError, zlib.error) as error:
            if explained_if_disk_full(error) is not error:
                raise
            raise UsageError(
                f"{self.shard} is truncated, or is not the kind of tar file that its name says ({error}). "
                "Copy it again. A compressed one has a name such as .tar.gz."
            ) from error
        if not (found := [(sample.image, sample.label) for sample in self.samples.values() if sample.image]):
            raise UsageError(f"{self.shard} holds no images. A sample needs a member such as 0001.jpg or 0001.png.")
        return {
            "places": np.array([(image.offset_data, image.size) for image, _ in found], np.int64),
            "names": _packed([image.name for image, _ in found]),
            "labels": _packed(
                [label.replace("\0", "\\0").encode(errors="backslashreplace").decode() for _, label in found]
            ),
            "keys": _packed(list(self.keys)),
            "faults": _packed(self.faults[:1]),
        }

    def _add(self, member: tarfile.TarInfo, stream: IO[bytes]) -> None:
        *folders, name = member.name.split("/")
        if not member.isfile() or any(is_litter(part) for part in (*folders, name) if part != "."):
            return
        stem, _, suffix = name.partition(".")
        sample = self.samples.setdefault("/".join([*folders, stem]), _Sample())
        if name.lower().endswith(SUFFIXES):
            if sample.image:
                raise UsageError(
                    f"{self.shard} has two images in one sample: {sample.image.name} and {member.name}."
                    " Keep one image for each name up to the first dot, or unpack the file into a folder."
                )
            sample.image = member
            if self.take:
                stream.seek(member.offset_data)
                self.take(member, stream.read(member.size))
        else:
            is_json = name.endswith(".json")
            if len(self.samples) == 1 and not is_json:
                self.keys[suffix] = None
            is_named = suffix == self.key.removeprefix(".") if self.key else name.endswith(".cls")
            if is_named or (is_json and not sample.label):
                sample.label = self._label(member, stream, is_json, None if is_named else self.key)

    def _label(self, member: tarfile.TarInfo, stream: IO[bytes], is_json: bool, key: str | None) -> str:
        where = f"{self.shard}:{member.name}"
        if member.size > _MAX_LABEL_BYTES:
            raise UsageError(f"{where} is larger than the limit of {_MAX_LABEL_BYTES >> 20} MiB for a label's member")
        stream.seek(member.offset_data)
        try:
            text = stream.read(member.size).decode("utf-8-sig").strip()
            value = parse_json(text) if is_json else text
        except UsageError as error:  # past a limit
            raise UsageError(f"cannot read {where}: {error}") from error
        except ValueError as error:
            self.faults.append(f"cannot read the label in {where}: {error}")
            return ""
        if isinstance(value, dict):
            if len(self.samples) == 1:
                self.keys.update(dict.fromkeys(value))
            value = _at_key(value, key)
        elif key:
            return ""
        return "" if value is None or isinstance(value, dict) else str(value)


def _at_key(record: dict[str, object], key: str | None) -> object:
    if key is None:  # a bare "y" in metadata is a coordinate
        return next((record[word] for word in LABEL_WORDS if word in record and word != "y"), None)
    outer, _, inner = key.partition(".")
    if key not in record and isinstance(nested := record.get(outer), dict):
        return _at_key(nested, inner)
    return record.get(key)
