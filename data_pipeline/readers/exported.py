"""The table that `check-data --manifest` and `suggest` write. It can name images that are not one file each."""

import os
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
from braceexpand import braceexpand

from data_pipeline import arrow
from data_pipeline.labels.columns import GROUP_HEADING
from data_pipeline.manifest import Listing, Manifest
from data_pipeline.readers.inventory import absolute_folder
from data_pipeline.readers.join import Candidates
from data_pipeline.readers.sheets import Sheet
from data_pipeline.readers.tables import Listed
from data_pipeline.stores.arrays import ArrayStore
from data_pipeline.stores.encoded import BandStore, FileStore, RangeStore
from util.errors import UsageError
from util.files import write_csv

_PACKED = re.compile(r"(.+?\.(?:tar|parquet|npy|npz))[:\[].+", re.IGNORECASE)  # a.tar:1.jpg, or x.npy[7]
_BANDS = re.compile(r".*\{.+,.+\}.*")  # patch_{B02,B03}.tif


def write_manifest(file: Path, manifest: Manifest, entries: np.ndarray, training: int) -> None:
    """The first `training` entries train."""
    columns = manifest_columns(file.parent, manifest, entries, training, "leave out --manifest")
    write_csv(file, [list(columns), *zip(*columns.values(), strict=True)])


def manifest_columns(
    folder: Path, manifest: Manifest, entries: np.ndarray, training: int, way_out: str
) -> dict[str, list[Any]]:
    """For a table in `folder`. Paths start there, or are absolute if they lie outside."""
    if not all(isinstance(store, FileStore | BandStore | RangeStore | ArrayStore) for store in manifest.stores):
        raise UsageError(f"a table names files, and these images are in none that it can name: {way_out}")
    if manifest.has_shapes:
        raise UsageError(f"a table names a file for each mask, and these masks are polygons: {way_out}")
    rows, home = manifest.take(entries), absolute_folder(folder)

    def from_home(paths: Iterable[str]) -> list[str]:
        return [absolute_folder(path)[:-1].removeprefix(home) if path else "" for path in paths]

    columns: dict[str, list[Any]] = {"path": from_home(_entry(rows, entry) for entry in range(len(rows)))}
    if odd := [path for path in columns["path"] if re.search("[\udc80-\udcff\\\\]", path) or path != path.strip()]:
        raise UsageError(f"a table cannot name {odd[0]!r}: rename it, or {way_out}")
    for number, (heading, cells) in enumerate(zip(rows.labels.headings, rows.label_columns, strict=True)):
        unnamed = "label" if len(rows.labels.headings) == 1 else f"label {number}"
        columns[heading or unnamed] = list(map(_number_or_text, cells.to_pylist()))
    if rows.has("mask").any():
        columns["mask"] = from_home(arrow.path_list(rows.column("mask")))
    columns["split"] = ["train"] * training + rows.column("split")[training:].to_pylist()
    if rows.has("group").any():
        columns[GROUP_HEADING] = rows.column("group").to_pylist()
    return columns


def _number_or_text(cell: object) -> object:
    """Text that begins with a minus is written with an apostrophe, and a number is not."""
    return Decimal(cell) if isinstance(cell, str) and re.fullmatch(r"-[1-9]\d*(\.\d+)?|-0\.\d+", cell) else cell


def _entry(manifest: Manifest, entry: int) -> str:
    store, row = manifest.location(entry)
    if not isinstance(store, BandStore):
        return store.name(row)
    files = [store.files.name(row * store.channels + band) for band in range(store.channels)]
    start = os.path.commonprefix(files)  # noqa: RUF071 (of text)
    end = os.path.commonprefix([file[len(start) :][::-1] for file in files])[::-1]  # noqa: RUF071
    return f"{start}{{{','.join(file[len(start) : len(file) - len(end)] for file in files)}}}{end}"


def packed_images(sheet: Sheet, read: Callable[[Path], list[Listing]]) -> Listed | None:
    """The images that such a table names, if they are not one file each. `read` lists a shard or an array's file."""
    home, entries = absolute_folder(sheet.file.parent), (cells[0] for _, cells in sheet.rows(","))
    if next(entries, "") != "path" or not (_PACKED.fullmatch(first := next(entries, "")) or _BANDS.fullmatch(first)):
        return None
    paths = [os.path.join(home, entry) for entry in (first, *entries)]  # noqa: PTH118
    if _PACKED.fullmatch(first):
        files = dict.fromkeys(match[1] for path in paths if (match := _PACKED.fullmatch(path)))
        manifest = Manifest.concat([listing.manifest for file in files for listing in read(Path(file))])
        paths = list(map(manifest.describe, range(len(manifest))))
    elif not os.path.exists(paths[0]):  # noqa: PTH110
        bands = [list(braceexpand(path, escape=False)) for path in paths]
        if odd := [path for path, files in zip(paths, bands, strict=True) if len(files) != len(bands[0])]:
            raise UsageError(f"{sheet.where}: {odd[0]} has not as many bands as {paths[0]}")
        store = BandStore(FileStore("", arrow.paths(file for files in bands for file in files)), len(bands[0]))
        manifest = Manifest.of(store, arrow.paths(path.removeprefix(home) for path in paths))
    else:
        return None
    return Listed(Listing(manifest.with_split(None), sheet.where), lambda: Candidates(arrow.paths(paths)))
