"""What tar shards and Parquet files have in common: many images in each file, whose name may give their split."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_pipeline import arrow
from data_pipeline.manifest import Manifest
from data_pipeline.names import split_mentioned
from data_pipeline.stores.encoded import Container, RangeStore


def split_of(file: Path, root: Path) -> str | None:
    return split_mentioned(str(file.relative_to(root)))


def manifests_of(containers: Sequence[Container], root: Path) -> list[Manifest]:
    store = RangeStore(containers)
    return [
        Manifest.of(
            store,
            arrow.joined(f"{container.file.relative_to(root).as_posix()}:", container.members),
            start + np.arange(len(container.members)),
            split_of(container.file, root),
        )
        for container, start in zip(containers, store.starts[:-1], strict=True)
    ]
