"""Tells what kind of data is at a path, and hands it to its reader."""

import os
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa

from data_pipeline import arrow
from data_pipeline.decoding.images import SUFFIXES
from data_pipeline.manifest import Listing, Manifest
from data_pipeline.names import some
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Account, Purpose
from data_pipeline.readers.annotations import holds_shapes, list_annotations
from data_pipeline.readers.arrays import list_arrays, with_label_file
from data_pipeline.readers.exported import packed_images
from data_pipeline.readers.folder import choose_layout, list_images
from data_pipeline.readers.folder_tables import FolderTables
from data_pipeline.readers.inventory import (
    ARCHIVES,
    ARRAYS,
    COMPRESSED_SHARDS,
    PARQUET,
    SHARDS,
    SPREADSHEETS,
    TABLES,
    Inventory,
    has_suffix,
)
from data_pipeline.readers.layouts import Layout
from data_pipeline.readers.mask_layouts import known_layout, mask_folders
from data_pipeline.readers.named import list_named, sets_in
from data_pipeline.readers.packed import one_of_each, used_names
from data_pipeline.readers.parquet import holds_images, list_parquet
from data_pipeline.readers.patterns import Pattern, expand_braces
from data_pipeline.readers.shards import list_shards
from data_pipeline.readers.sheets import open_sheet
from data_pipeline.readers.streamed import PACKED, list_compressed
from data_pipeline.readers.table import Table
from data_pipeline.readers.table_search import finder_in, home_of
from data_pipeline.readers.tables import list_tables
from data_pipeline.segmentation.legend import legend_files
from data_pipeline.stores.encoded import FileStore
from util.errors import UsageError, did_you_mean

_JSON = (".json",)
_MAX_PREVIEWS = 10  # image files that may lie beside Parquet files, and are not the data
_PUBLISHED = {"cifar-10-python": "cifar10", "cifar-100-python": "cifar100", "stl10_binary": "stl10"}


def list_path(path: Path, options: SourceOptions, purpose: Purpose, account: Account) -> list[Listing]:
    files = _files_at(path)
    if path.is_dir():
        return _list_folder(path, options, purpose, account)
    root = Path(os.path.commonpath([file.parent for file in files]))
    if has_suffix(files[0], _JSON) and purpose.labels == "masks":
        home = home_of(root)
        return [list_annotations([home / os.path.relpath(file, home) for file in files], Inventory(home), account)]
    if has_suffix(files[0], TABLES) or (has_suffix(files[0], PARQUET) and not holds_images(files[0])):
        return _list_table_files(files, root, options, purpose, account)
    if has_suffix(files[0], PACKED + ARRAYS):
        return _list_packed(with_label_file(path) if path.is_file() else files, root, options, purpose, account)
    if purpose.labels == "none":
        names = arrow.paths(map(str, files))
        return [Listing(Manifest.of(FileStore("", names), names), str(path))]
    raise UsageError(
        f"{path} is not a data set. Give a folder of images, or a .csv, .jsonl, .txt, .parquet, .npy, .npz or .tar"
        f" file, as in --data_path {path.parent}"
    )


def _files_at(path: Path) -> list[Path]:
    files = [path] if os.path.exists(path) else expand_braces(path)  # noqa: PTH110 (which raises on a long name)
    if not files:
        beside = [other.name for other in path.parent.glob("*")]
        raise UsageError(f"{path} does not exist.{did_you_mean(path.name, beside, str(path).removesuffix(path.name))}")
    if files[0].is_file() and has_suffix(files[0], ARCHIVES) and not _may_be_a_shard(files[0]):
        raise _compressed(files[0])
    if files[0].is_file() and has_suffix(files[0], SPREADSHEETS):
        raise UsageError(f"{path} is a spreadsheet. Save it as CSV.")
    return files


def _may_be_a_shard(file: Path) -> bool:
    return has_suffix(file, SHARDS + COMPRESSED_SHARDS) and file.name.partition(".")[0] not in _PUBLISHED


def _compressed(file: Path) -> UsageError:
    if name := _PUBLISHED.get(file.name.partition(".")[0]):
        return UsageError(f"{file} is not unpacked yet. Use --dataset {name} --data_path {file.parent}")
    return UsageError(f"{file} is compressed, so its images cannot be read in any order. Unpack it into a folder.")


def _list_folder(path: Path, options: SourceOptions, purpose: Purpose, account: Account) -> list[Listing]:
    if len(names := sets_in(path)) > 1:
        raise UsageError(f"{path} holds {' and '.join(names)}. Choose one, as in --dataset {names[0]}")
    if names:
        account.flags = {"dataset": names[0]}
        return list_named(names[0], path)
    inventory = Inventory(path)
    if purpose.labels == "masks" and (annotations := _annotation_files(inventory, options, purpose)):
        listings = [list_annotations(annotations, inventory, account)]
        account.flags = {"masks": options.masks} if options.masks else {}
    elif not (options.images or options.table) and (packed := _packed_files(inventory)):
        listings = _list_packed(packed, path, options, purpose, account)
        inventory.use_files(packed)
    else:
        layout, listed = Layout("", table=options.table or ""), None
        if options.images or inventory.is_image.any():
            layout = choose_layout(inventory, options, purpose)
            listed = list_images(inventory, layout, options, purpose, account)
        layout, listings = FolderTables(inventory, layout, listed, options, purpose, account).joined()
        if not listings:
            raise _no_images(inventory, account)
        account.flags = {name: pattern for name, pattern in asdict(layout).items() if pattern}
    if purpose.labels == "masks":
        inventory.use_files(legend_files(listings))
    inventory.settle(account)
    return listings


def _annotation_files(inventory: Inventory, options: SourceOptions, purpose: Purpose) -> list[Path]:
    """Those that --masks names. Otherwise any, unless the folder has masks as images too."""
    is_json = inventory.with_suffix(_JSON)
    if options.masks:
        named = Pattern(options.masks, "--masks").select(inventory, is_json).files
        return (
            [inventory.root / inventory.path(file) for file in named.tolist()]
            if has_suffix(options.masks.rstrip("}"), _JSON)
            else []
        )
    if options.table or not is_json.any() or known_layout(inventory) or mask_folders(inventory, purpose):
        return []
    return list(filter(holds_shapes, inventory.find(_JSON)))


def fits(path: Path, options: SourceOptions) -> dict[str, str | None]:
    """Those of the options' patterns that match a file at this path, and None for the others."""
    given = {name: getattr(options, name) for name in ("images", "masks", "table")}
    if not (any(given.values()) and path.is_dir()):
        return dict.fromkeys(given)
    inventory = Inventory(path)
    return {
        name: text if text and Pattern(text).select(inventory, inventory.is_free) else None
        for name, text in given.items()
    }


def _packed_files(inventory: Inventory) -> list[Path]:
    """The shards, Parquet files or arrays that are a folder's data, or nothing where image files are."""
    shards, arrays, images = inventory.find(SHARDS), inventory.find(ARRAYS), int(inventory.is_image.sum())
    parquet = list(filter(holds_images, inventory.find(PARQUET))) if images <= _MAX_PREVIEWS and not shards else []
    if not (arrays or parquet):
        tars = filter(_may_be_a_shard, inventory.find(SHARDS + COMPRESSED_SHARDS))
        shards = list(map(Path, one_of_each([file.as_posix() for file in tars])))
    return [] if images and images >= len(shards) and not parquet else shards or parquet or arrays


def _no_images(inventory: Inventory, account: Account) -> UsageError:
    root = inventory.root
    if inner := [child for child in sorted(root.iterdir()) if child.is_dir() and sets_in(child)]:
        return UsageError(f"{root} is above the data. Use --data_path {' or '.join(map(str, inner))}")
    if archives := inventory.find(ARCHIVES):
        return _compressed(archives[0])
    if tables := inventory.find(TABLES + PARQUET):
        why = "".join(f"; {note}" for note in account.notes)
        return UsageError(f"{root} holds no images. If a table lists them, give that: --data_path {tables[0]}{why}")
    other = f". If files such as {inventory.path(0)} are images, give --images '**/*'" if len(inventory.paths) else ""
    return UsageError(f"{root} holds no images ({', '.join(SUFFIXES)}), arrays or shards{other}")


def _list_table_files(
    files: list[Path], root: Path, options: SourceOptions, purpose: Purpose, account: Account
) -> list[Listing]:
    home, sheets = home_of(root), [open_sheet(file, options.encoding) for file in files]
    listed = packed_images(
        sheets[0], lambda packed: _list_packed([packed], packed.parent, options, Purpose("none"), account)
    )
    if options.images or options.masks:
        inventory = Inventory(home)
        layout = choose_layout(inventory, options, purpose)
        listed = list_images(inventory, layout, options, purpose, account)
        account.flags = {name: pattern for name, pattern in asdict(layout).items() if pattern}
    finder = listed.finder(only_those=True) if listed else finder_in(home)
    tables = [Table(sheet, finder, options) for sheet in sheets]
    listings = list_tables(tables, listed, options, purpose.labels == "masks", account)
    pa.default_memory_pool().release_unused()  # what the join took
    named = [table.files["path"].chunk(0) for table in tables]
    masks = [listing.manifest.column("mask").drop_null() for listing in listings]
    others = finder.images_beside(pa.concat_arrays(named + masks))
    account.leave_out(f"images that have no row in {some(files)}", others)
    return listings


def _list_packed(
    files: list[Path], root: Path, options: SourceOptions, purpose: Purpose, account: Account
) -> list[Listing]:
    if has_suffix(files[0], ARRAYS):
        return list_arrays(files, root, options, purpose.labels != "none", account)
    by_name = {file.relative_to(root).as_posix(): file for file in files}
    files = [by_name[name] for name in used_names(list(by_name), str(root), purpose, account)]
    if any(has_suffix(file, COMPRESSED_SHARDS) for file in files):
        return list_compressed(files, root, options, purpose, account)
    return (list_parquet if has_suffix(files[0], PARQUET) else list_shards)(files, root, options, account)
