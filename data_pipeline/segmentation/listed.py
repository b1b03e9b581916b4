"""Tables with a column of images and a column of masks."""

from dataclasses import replace
from pathlib import Path

from data_pipeline.segmentation.pairing import NoMasks, Pairs
from data_pipeline.segmentation.sources import MaskFiles
from data_pipeline.sources.cells import cell_at
from data_pipeline.sources.columns import column_named, column_names
from data_pipeline.sources.files import Reading
from data_pipeline.sources.folders import names_masks
from data_pipeline.sources.listed_files import FileFinder, is_image
from data_pipeline.sources.listings import listings, one_for_each_split
from data_pipeline.sources.request import Request
from data_pipeline.sources.table import Table
from data_pipeline.sources.tables import join_tables
from data_pipeline.sources.tree import is_litter
from util.errors import UsageError


def pair_listed(
    files: list[Path], is_named: bool, reading: Reading, notes: list[str], request: Request
) -> Pairs | None:
    """None where no table has two columns of files. Unless it `is_named`, a table may be about something else."""
    options = request.options
    any_column = Request(replace(options, lenient_data=True), "optional")
    tables = [Table(files[0], any_column)] if is_named else listings(files, [], any_column)
    if not (tables := [table for table in tables if len(_file_columns(table)) > 1]):
        return None
    tables = one_for_each_split(tables, notes, request)
    images, masks = (cell_at(tables[0].header, column) or str(column + 1) for column in _columns(tables[0], request))
    request = replace(request, options=replace(options, path_column=images, label_column=masks), labels="raw")
    tables = [Table(table.file, request) for table in tables]
    splits = join_tables(tables, reading, notes, request)
    if (raw := splits.raw_labels) is None:
        raise UsageError(f'column "{masks}" of {tables[0].file} names no masks')
    sets = [splits.train] if splits.val is None else [splits.train, splits.val]
    image_files = [part.name(index) for part in sets for index in range(len(part))]
    finders = {table.file: [FileFinder(base) for base in _bases(table)] for table in tables}
    mask_files, problems = [], []
    for image, cell, place in zip(image_files, raw.texts(), raw.places, strict=True):
        own = next(found for file, found in finders.items() if place.startswith(f"{file}, "))
        mask_files.append(_mask_named(cell, image, own))
        if not mask_files[-1]:
            problems.append(f"{place}: " + (f'there is no mask "{cell[:200]}"' if cell else f"{image} has no mask"))
    folders = [folder for table in tables for folder in (table.file.parent, table.base)]
    mask_source = MaskFiles(image_files, mask_files, reading.ignore_exif)
    return Pairs(replace(splits, raw_labels=None), mask_source, folders, problems)


def _file_columns(table: Table) -> list[int]:
    columns = table.columns
    return [c for c in range(columns.width) if c == table.path_column or any(map(is_image, columns.values(c)))]


def _columns(table: Table, request: Request) -> tuple[int, int]:
    """Those of the images and of the masks."""
    columns, files = table.columns, _file_columns(table)
    given = {
        flag: [column_named(name, f"--{flag}", table.header, columns.width, table.file)]
        for flag in ("path_column", "label_column")
        if (name := getattr(request.options, flag))
    }
    rest = [column for column in files if [column] not in given.values()]
    masks = given.get("label_column") or (rest if len(rest) == 1 else None)
    masks = masks or [c for c in rest if names_masks(cell_at(table.header, c))]
    masks = masks or [c for c in rest if all(map(names_masks, filter(None, columns.values(c))))]
    images = given.get("path_column") or [column for column in rest if column not in masks]
    if len(images) != 1 or len(masks) != 1 or masks[0] not in files:
        raise NoMasks(
            f"{table.file} has files in the columns {column_names(table.header, files)}. "
            "Name the images' with --path_column, and the masks' with --label_column"
        )
    return images[0], masks[0]


def _bases(table: Table) -> list[Path]:
    """A bare name may be in a folder of masks, which comes first: the image may have the same name."""
    homes = dict.fromkeys([table.file.parent, table.base, table.base.parent])
    inner = (path for home in homes for path in sorted(home.iterdir()) if names_masks(path.name))
    return [*(path for path in inner if path.is_dir() and not is_litter(path.name)), *homes, Path()]


def _mask_named(cell: str, image: str, finders: list[FileFinder]) -> str:
    for finder in finders if cell else ():
        if len(found := finder.matches(cell)) == 1 and not (file := finder.base / found[0]).samefile(image):
            return str(file)
    return ""
