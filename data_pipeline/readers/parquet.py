"""Parquet files that hold the images themselves, as on the Hugging Face Hub.

Parquet is read in order, a page of many images at a time, and training reads at random. So each file's images are
copied once, as they are encoded, into a plain file in the cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock

from data_pipeline import arrow
from data_pipeline.digests import digest
from data_pipeline.index_cache import Arrays, entry_for, remembered, version_of
from data_pipeline.labels.columns import column_named, split_column, splits_in
from data_pipeline.labels.values import as_text, distinct_names, with_names
from data_pipeline.manifest import Column, Listing, Manifest
from data_pipeline.names import some
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Account
from data_pipeline.readers.packed import SHARD_THEM, manifests_of
from data_pipeline.readers.parquet_files import (
    File,
    NamedFile,
    column_values,
    columns_of,
    content_of,
    parquet_records,
    row_count,
    stored_class_names,
    without_files,
)
from data_pipeline.readers.sheets import PROBED_ROWS
from data_pipeline.stores.store import Note
from data_pipeline.streaming.transfers import RemoteFile
from util.errors import UsageError
from util.files import replacing

_IMAGES_AT_ONCE = 32
_A_FILE = "mask.png"  # stands for the content of a second column of files, which is not read


def holds_images(file: File) -> bool:
    """As against a table of paths, or of something else."""
    if not (binary := columns_of(file)[1]):
        return False
    first = next(parquet_records(file, binary, batch=1), None)
    return first is None or any(map(content_of, first.values()))


def list_parquet(files: list[Path], root: Path, options: SourceOptions, account: Account) -> list[Listing]:
    if not (files := list(filter(row_count, files))):
        raise UsageError(f"the Parquet files of {root} have no rows")
    images, others = zip(*(columns_in(file, options.path_column) for file in files), strict=True)
    copies = [_Copy(file, column, options.cache_path, account.note) for file, column in zip(files, images, strict=True)]
    return listings_of(files, others, manifests_of(copies, root), options, account)


def listings_of(
    files: Sequence[File],
    columns: Sequence[list[Column]],
    manifests: list[Manifest],
    options: SourceOptions,
    account: Account,
) -> list[Listing]:
    """`columns` are each file's, without that of the images."""
    listings = []
    has_named_splits = any(manifest.splits != [None] for manifest in manifests)
    for file, others, manifest in zip(files, columns, manifests, strict=True):
        if (splits := split_column(others, options.label_column)) and not has_named_splits:
            manifest = manifest.with_columns(split=splits_in(splits, manifest.describe))
        listings.append(Listing(manifest, str(file), [column for column in others if column is not splits]))
    account.used_options.add("path_column")
    return listings


def row_names(count: int) -> pa.Array:
    return arrow.joined("row ", arrow.numerals(1, count + 1))


def columns_in(file: File, asked: str | None) -> tuple[str, list[Column]]:
    """The heading of the images, and the other columns."""
    (header, binary), classes = columns_of(file), stored_class_names(file)
    records = list(
        islice(parquet_records(file, [name for name in header if name not in binary], PROBED_ROWS), PROBED_ROWS)
    )
    columns = []
    for number, heading in enumerate(header, 1):
        if heading in binary:
            column = Column(heading, lambda: arrow.texts([_A_FILE] * row_count(file)), [_A_FILE], number)
        else:
            names, sample = distinct_names(classes.get(heading, [])), [record[heading] for record in records]
            column = Column(heading, partial(_cells, file, heading, names), [as_text(v) or "" for v in sample], number)
            if names:
                is_list = any(isinstance(value, list) for value in sample)
                column = replace(column, classes=names, numbers_classes=not is_list, keeps_empty_classes=True)
        columns.append(column)
    found = [name for name in binary if name in ("image", "img")] or binary
    if asked:
        found = [column_named(asked, "--path_column", columns, file).heading]
    if len(found) != 1 or found[0] not in binary:
        raise UsageError(f"{file} has files in the columns {some(binary) or '(none)'}. Choose one with --path_column")
    return found[0], [column for column in columns if column.heading != found[0]]


def _cells(file: File, heading: str, names: tuple[str, ...]) -> pa.Array:
    values = column_values(file, heading)
    return arrow.texts(as_text(with_names(value, names) if isinstance(value, list) else value) for value in values)


@dataclass(frozen=True)
class Unpacker:
    """For a file that is fetched. Its other columns are kept in its index."""

    settings: str | None  # --path_column

    def is_plain(self, file: RemoteFile) -> bool:
        return False

    def __call__(self, download: Path, file: RemoteFile, write: Callable[[bytes], int] | None) -> Arrays:
        assert write
        if not holds_images(named := NamedFile(str(file), download)):
            raise UsageError(f"{file} holds no images, and a table of paths is read only from a disk. {SHARD_THEM}")
        column, _ = columns_in(named, self.settings)
        images = (content_of(record[column]) for record in parquet_records(named, [column], _IMAGES_AT_ONCE))
        rows = np.array([(write(image), len(image), digest(image)) for image in images], np.int64).reshape(-1, 3)
        return {"places": rows[:, :2], "digests": rows[:, 2], "table": np.frombuffer(without_files(named), np.uint8)}


class _Copy:
    """One file's images end to end. Each host makes its own when it first needs it."""

    def __init__(self, file: Path, column: str, cache: Path, note: Note) -> None:
        self.file, self.column, self.version = file, column, version_of(file)
        entry = entry_for(file, self.column, cache)
        self.path = entry.with_suffix(f".{'-'.join(map(str, self.version))}.images")
        sizes = remembered(file, entry, self._write, note)["sizes"]
        self.places = np.column_stack([sizes.cumsum() - sizes, sizes])
        self.members = row_names(len(sizes))
        self.ready()

    def ready(self) -> Path:
        if not self._is_whole():
            self._write(only_if_missing=True)
        return self.path

    def _is_whole(self) -> bool:
        return self.path.exists() and self.path.stat().st_size == self.places[-1:].sum()

    def _write(self, only_if_missing: bool = False) -> Arrays:
        sizes = []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix("").with_suffix(".lock")):
                if only_if_missing and self._is_whole():  # another process was quicker
                    return {}
                if version_of(self.file)[:2] != self.version[:2]:  # the rest may differ between hosts
                    raise UsageError(f"{self.file} has changed since it was opened. Start again.")
                versions = self.path.parent.glob(f"{self.path.name.partition('.')[0]}.*.images")
                for outdated in set(versions) - {self.path}:
                    outdated.unlink()
                with replacing(self.path) as partial, partial.open("wb") as copy:
                    for record in parquet_records(self.file, [self.column], _IMAGES_AT_ONCE):
                        sizes.append(copy.write(content_of(record[self.column])))
        except OSError as error:
            raise UsageError(
                f"cannot copy the images of {self.file} into {self.path.parent}: {error.strerror}."
                " Give a --cache_dir with room for them"
            ) from error
        return {"sizes": np.array(sizes, np.int64)}
