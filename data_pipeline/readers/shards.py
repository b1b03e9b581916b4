"""WebDataset shards. Their members are indexed once, and each image is then read from its place in the tar file."""

import os
import tarfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from data_pipeline import arrow
from data_pipeline.decoding.images import SUFFIXES
from data_pipeline.index_cache import Arrays, entry_for, remembered
from data_pipeline.labels.columns import group_name
from data_pipeline.manifest import Column, Listing
from data_pipeline.names import LABEL_WORDS, is_litter, some
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Account
from data_pipeline.readers.packed import manifests_of
from data_pipeline.readers.sheets import parse_json
from util.errors import UsageError

_MAX_LABEL_BYTES = 8 << 20  # of a member that is read for a label
_FORMAT = 2  # raise it when the same shard would get another index


@dataclass(frozen=True)
class _Shard:
    file: Path
    places: np.ndarray
    members: pa.Array

    def ready(self) -> Path:
        return self.file


def list_shards(files: list[Path], root: Path, options: SourceOptions, account: Account) -> list[Listing]:
    asked = [key.strip() for key in (options.label_key or options.label_column or "").split(",") if key.strip()]
    keys: list[str | None] = [*asked] or [None]  # which stands for the usual ones

    @cache
    def index(file: Path, key: str | None) -> Arrays:
        entry = entry_for(file, (_FORMAT, SUFFIXES, key), options.cache_path)
        return remembered(file, entry, _Indexer(file, key).index, account.note)

    def values(file: Path, key: str | None) -> pa.Array:
        if faults := _unpacked(index(file, key)["faults"]):
            raise UsageError(faults[0])
        if key and file == files[0] and not index(file, key)["labels"].any():
            raise UsageError(f'{file} has nothing under "{key}": {choice}')
        return arrow.texts(text or None for text in _unpacked(index(file, key)["labels"]))

    known = some((f'"{name}"' for name in _unpacked(index(files[0], keys[0])["keys"])), limit=20)
    choice = f"--label_key can be {known}" if known else "its samples hold only an image"
    if known and not (asked or index(files[0], None)["labels"].any()):
        account.note(f"{files[0]} is read as unlabelled: {choice}")
    group = group_name(_unpacked(index(files[0], keys[0])["keys"]), options)
    indexes = [index(file, keys[0]) for file in files]
    shards = [
        _Shard(file, each["places"], arrow.unpacked(each["names"].tobytes()))
        for file, each in zip(files, indexes, strict=True)
    ]
    source = f"{', '.join(asked) or 'the .cls or .json members'} in the shards of {root}"
    account.used_options |= {"label_key", "label_column"}
    return [
        Listing(
            manifest,
            str(file),
            [Column(key, partial(values, file, key)) for key in [group] if key],
            [Column(key or "", partial(values, file, key)) for key in keys],
            source,
        )
        for file, manifest in zip(files, manifests_of(shards, root), strict=True)
    ]


def _packed(texts: list[str]) -> np.ndarray:
    return np.frombuffer("".join(f"{text}\0" for text in texts).encode(errors="surrogateescape"), np.uint8)


def _unpacked(packed: np.ndarray) -> list[str]:
    return os.fsdecode(packed.tobytes()).split("\0")[:-1]


@dataclass
class _Sample:
    image: tarfile.TarInfo | None = None
    label: str = ""


class _Indexer:
    def __init__(self, shard: Path, key: str | None) -> None:
        self.shard, self.key = shard, key
        self.samples: dict[str, _Sample] = {}  # a sample is the members whose names agree up to the first dot
        self.keys: dict[str, None] = {}  # what --label_key could be, by the first sample
        self.faults: list[str] = []

    def index(self) -> Arrays:
        try:
            with self.shard.open("rb") as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
                for member in tar:
                    self._add(member, stream)
                # tarfile takes a cut between members, or a damaged header, for the end.
                stream.seek(tar.offset)
                if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError("no end-of-archive mark")
        except (OSError, tarfile.TarError) as error:
            raise UsageError(
                f"{self.shard} is truncated, compressed or not a tar file ({error}). Copy it again, or decompress it."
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
