"""What tar shards and Parquet files have in common: many images in each file, whose name may give their split."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_pipeline import arrow
from data_pipeline.manifest import Manifest
from data_pipeline.names import some, split_mentioned
from data_pipeline.purpose import Account, Purpose
from data_pipeline.readers.inventory import COMPRESSED_SHARDS, PARQUET, SHARDS, has_suffix
from data_pipeline.splits.assign import splits_to_use
from data_pipeline.stores.encoded import Container, RangeStore
from util.errors import UsageError

SHARD_THEM = "Pack the images into tar shards of about 100 MB, in a random order. Or copy them to a disk."


def one_of_each(names: Sequence[str]) -> list[str]:
    """The tar files among them, without a compressed one that is there unpacked too."""

    def stem(name: str) -> str:
        return posixpath.basename(name).partition(".")[0]

    plain = {stem(name) for name in names if has_suffix(name, SHARDS)}
    return [
        name
        for name in names
        if has_suffix(name, SHARDS) or (has_suffix(name, COMPRESSED_SHARDS) and stem(name) not in plain)
    ]


def used_names(names: list[str], root: str, purpose: Purpose, account: Account) -> list[str]:
    """Those of the splits that are used, since indexing another could take an hour. They are paths from `root`."""
    if purpose.labels == "none":
        return names
    is_parquet = has_suffix(names[0], PARQUET)
    folders = {name.partition("/")[0] for name in names if is_parquet and "/" in name}
    if len(sets := sorted(name for name in folders if not split_mentioned(name) and "=" not in name)) > 1:
        raise UsageError(
            f"{root} holds several data sets: {some(sets)}. Choose one, as in --data_path {root}/{sets[0]}"
        )
    splits = {name: split_mentioned(name) for name in names}
    found = set(splits.values()) - ({None} if is_parquet and "train" in splits.values() else set())
    used = splits_to_use(found, root, purpose.scoring)
    for split in {*splits.values()} - {*used}:
        account.leave_out(f"files of the {split or 'unnamed'} split", sum(each == split for each in splits.values()))
    return [name for split in used for name in names if splits[name] == split]


def _split_of(file: Path, root: Path) -> str | None:
    return split_mentioned(str(file.relative_to(root)))


def manifests_of(containers: Sequence[Container], root: Path) -> list[Manifest]:
    store = RangeStore(containers)
    return [
        Manifest.of(
            store,
            arrow.joined(f"{container.file.relative_to(root).as_posix()}:", container.members),
            start + np.arange(len(container.members)),
            _split_of(container.file, root),
        )
        for container, start in zip(containers, store.starts[:-1], strict=True)
    ]
