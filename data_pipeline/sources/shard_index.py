"""Reads a WebDataset shard through, for where its images are and what their labels say."""

import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from data_pipeline.images import SUFFIXES
from data_pipeline.sources.cells import parse_json
from data_pipeline.sources.index_cache import Arrays, entry_for, pack, remembered
from data_pipeline.sources.labels import LABEL_WORDS
from data_pipeline.sources.tree import is_litter
from util.errors import UsageError

_MAX_LABEL_BYTES = 8 << 20  # of a member that is read for a label
_FORMAT = 1  # raise it when the same shard would get another index


@dataclass
class _Sample:
    image: tarfile.TarInfo | None = None
    label: str = ""


def index_of(shard: Path, labelled: bool, key: str | None, cache: Path, notes: list[str]) -> Arrays:
    """`places` [images, (offset, size)] and, as packed texts, `names`, `labels`, the `keys` seen and any `faults`."""
    entry = entry_for(shard, (_FORMAT, SUFFIXES, labelled, key), cache)
    return remembered(shard, entry, _Indexer(shard, labelled, key).index, notes)


class _Indexer:
    def __init__(self, shard: Path, labelled: bool, key: str | None) -> None:
        self.shard, self.labelled, self.key = shard, labelled, key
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
            "names": pack([image.name for image, _ in found]),
            "labels": pack([label.replace("\0", "\\0") for _, label in found]),
            "keys": pack(list(self.keys)),
            "faults": pack(self.faults[:1]),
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
        elif self.labelled:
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
