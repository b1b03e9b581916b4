"""The images in Parquet files, by index.

Parquet is read in order, a page of many images at a time, and training reads at random. So each file's images are
copied once, as they are encoded, into a plain file in the cache.
"""

from pathlib import Path

import numpy as np
from filelock import FileLock

from data_pipeline.sources.columns import column_named
from data_pipeline.sources.files import PackedNames, Reading
from data_pipeline.sources.index_cache import Arrays, entry_for, remembered, version_of
from data_pipeline.sources.labels import (
    some,
)
from data_pipeline.sources.packed import PackedImages
from data_pipeline.sources.parquet_files import (
    columns_of,
    content_of,
    parquet_records,
)
from data_pipeline.sources.request import Request
from util.errors import UsageError
from util.files import replacing

_IMAGES_AT_ONCE = 32


class _Copy:
    """One file's images end to end. Each host makes its own when it first needs it."""

    def __init__(self, file: Path, request: Request, notes: list[str]) -> None:
        self.file, self.column, self.version = file, image_column(file, request), version_of(file)
        entry = entry_for(file, self.column, request.options.cache_path)
        self.path = entry.with_suffix(f".{'-'.join(map(str, self.version))}.images")
        sizes = remembered(file, entry, self._write, notes)["sizes"]
        self.places = np.column_stack([sizes.cumsum() - sizes, sizes])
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
                for outdated in set(self.path.parent.glob(f"{self.path.name.partition('.')[0]}.*.images")) - {
                    self.path
                }:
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


class ParquetImages(PackedImages):
    def __init__(self, files: list[Path], root: Path, reading: Reading, notes: list[str], request: Request) -> None:
        self.copies = [_Copy(file, request, notes) for file in files]
        names = PackedNames(f"row {row + 1}" for copy in self.copies for row in range(len(copy.places)))
        super().__init__(files, root, [copy.places for copy in self.copies], names, reading)
        if not len(self):
            raise UsageError(f"{some(files)} has no rows")

    def _container(self, shard: int) -> Path:
        return self.copies[shard].ready()


def image_column(file: Path, request: Request) -> str:
    header, binary = columns_of(file)
    if name := request.options.path_column:
        found = [header[column_named(name, "--path_column", header, len(header), file)]]
    else:
        found = [column for column in binary if column in ("image", "img")] or binary
    if len(found) != 1 or found[0] not in binary:
        raise UsageError(f"{file} has files in the columns {some(binary) or '(none)'}. Choose one with --path_column")
    return found[0]
