"""WebDataset shards. Their members are indexed once, and each image is then read from its place in the tar file."""

import os
import re
from pathlib import Path

from braceexpand import UnbalancedBracesError, braceexpand  # type: ignore[attr-defined]

from data_pipeline.image_set import Splits
from data_pipeline.sources.files import PackedNames, Reading
from data_pipeline.sources.groups import groups_from_text
from data_pipeline.sources.index_cache import unpack
from data_pipeline.sources.labels import Part, labels_from_text, some, splits_to_open
from data_pipeline.sources.packed import PackedImages, by_split
from data_pipeline.sources.raw import join_parts, packed_labels
from data_pipeline.sources.request import AS_FOUND, Request
from data_pipeline.sources.shard_index import index_of
from util.errors import UsageError

_MAX_PATTERN_NUMBERS = 1_000_000


class ShardImages(PackedImages):
    classes: tuple[str, ...]

    def __init__(
        self,
        shards: list[Path],
        reading: Reading,
        *,
        labelled: bool,
        root: Path | None = None,
        request: Request = AS_FOUND,
    ) -> None:
        options, self.notes = request.options, list[str]()
        key = options.label_key if request.labels != "raw" else _keys(request)[0]
        indexes = [index_of(shard, labelled, key, options.cache_path, self.notes) for shard in shards]
        names = PackedNames(name for index in indexes for name in unpack(index["names"]))
        super().__init__(shards, root or common_folder(shards), [index["places"] for index in indexes], names, reading)
        self.label_keys = unpack(indexes[0]["keys"])
        labels = [label for index in indexes for label in unpack(index["labels"])]
        if options.lenient_data and not options.label_key:
            labels = ["" if label.startswith("[") else label for label in labels]
        if faults := [fault for index in indexes for fault in unpack(index["faults"])]:
            request.give_up_labels(faults[0], self.notes)
            labels = []
        labels = [] if request.labels == "raw" else labels
        self.labels, self.classes = labels_from_text(labels, self._unlabelled, self.notes, request)

    def values(self, key: str | None, request: Request) -> list[str]:
        """What each sample holds under a key."""
        indexes = [index_of(shard, True, key, request.options.cache_path, self.notes) for shard in self.shards]
        if faults := [fault for index in indexes for fault in unpack(index["faults"])]:
            raise UsageError(faults[0])
        return [value for index in indexes for value in unpack(index["labels"])]

    def _container(self, shard: int) -> Path:
        return self.shards[shard]

    def _unlabelled(self, index: int) -> str:
        return f"{self.name(index)} has no label, unlike other samples"


def open_shards(
    shards: list[Path], where: Path, reading: Reading, notes: list[str], request: Request = AS_FOUND
) -> Splits:
    found, key, parts = by_split(shards, where), request.options.label_key, list[Part]()
    labelled = request.labels != "ignored"
    source = f'"{key}" in the shards of {where}' if key else f"the .cls or .json members of the shards in {where}"
    for split in splits_to_open(found.keys(), where, notes, request):
        images = ShardImages(found[split], reading, labelled=labelled, root=where, request=request)
        part = Part(images, images.classes, f"the {split} split of {where}" if split else str(where), source)
        if request.labels == "raw":
            columns = [images.values(each, request) for each in _keys(request)]
            part.raw = packed_labels(list(filter(None, _keys(request))), columns, images, source, request)
        if request.options.group_column:
            part.groups = groups_from_text(images.values(request.options.group_column, request), images.name)
        notes.extend(images.notes)
        if labelled and not images.classes and part.raw is None:
            keys = some((f'"{name}"' for name in images.label_keys), limit=20)
            choice = f"--label_key can be {keys}" if keys else "its samples hold only an image"
            if key and not parts:
                request.give_up_labels(f'{found[split][0]} has no labels under "{key}": {choice}', notes)
            else:
                notes.append(f"{found[split][0]} is read as unlabelled: {choice}")
        parts.append(part)
    return join_parts(parts, where, notes, request)


def _keys(request: Request) -> list[str | None]:
    """Raw labels may be under several keys, with commas between them. None stands for the usual ones."""
    return [key.strip() or None for key in (request.options.label_key or "").split(",")]


def expand_braces(pattern: Path) -> list[Path]:
    """WebDataset's way to name files: train-{000..127}.tar, or {train,val}-{0..3}.tar. Nothing if it is no pattern."""
    ranges = re.findall(r"\{-?(\d+)\.\.-?(\d+)", str(pattern))
    if sum(abs(int(last) - int(first)) for first, last in ranges) > _MAX_PATTERN_NUMBERS:
        raise UsageError(f"{pattern} counts past the limit of {_MAX_PATTERN_NUMBERS:,} files")
    files: dict[Path, None] = {}
    try:
        for file in map(Path, braceexpand(str(pattern), escape=False)):
            if file == pattern:
                return []
            if not file.is_file():
                raise UsageError(f"{pattern} includes {file}, which does not exist or is not a file")
            if file in files:
                raise UsageError(f"{pattern} includes {file} twice")
            files[file] = None
    except UnbalancedBracesError:
        return []
    return list(files)


def common_folder(files: list[Path]) -> Path:
    return Path(os.path.commonpath([file.parent for file in files]))
