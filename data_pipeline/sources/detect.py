"""Tells what kind of data is at a path, and opens it."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.images import SUFFIXES
from data_pipeline.options import ReadingOptions, SourceOptions
from data_pipeline.sources.arrays import array_images, open_arrays, with_label_file
from data_pipeline.sources.combined import Chained, with_channels
from data_pipeline.sources.files import EncodedImages, ImageFiles, Reading
from data_pipeline.sources.folders import all_images, is_wrapper, open_folders
from data_pipeline.sources.labels import some, split_mentioned
from data_pipeline.sources.named import check_name, open_named, open_sample, sets_in
from data_pipeline.sources.shards import ShardImages, expand_braces, open_shards
from data_pipeline.sources.tables import NoPaths, Table, open_tables, table_images
from data_pipeline.sources.tree import ARCHIVES, ARRAYS, SHARDS, TABLES, Folder, scan
from util.errors import UsageError, did_you_mean


def open_source(
    dataset: str,
    data_path: str | Path | None,
    *,
    channels: int | None = None,
    ignore_exif: bool = False,
    unlabelled: bool = False,
    options: SourceOptions | None = None,
    labels: Literal["needed", "optional", "ignored"] | None = None,
    scoring: bool = False,
) -> Splits:
    """Lists a data set, without downloading it or decoding its files.

    `dataset` is a named set, or "auto" for whatever is at `data_path`: with no path, the built-in sample.
    `unlabelled` adds STL-10's unlabelled images to its training split, and gives up its labels.
    """
    if dataset != "auto":
        check_name(dataset)
        if data_path is None:
            raise UsageError(f"--dataset {dataset} needs --data_path, the folder to keep it in")
        splits = open_named(dataset, Path(data_path).expanduser(), unlabelled)
    elif data_path is None:
        splits = open_sample()
    else:
        path = Path(data_path).expanduser()
        splits = replace(_detect(path, Reading(channels, ignore_exif), unlabelled), description=str(path))
    if isinstance(splits.train, EncodedImages):
        splits.notes.extend(splits.train.probe_depth())
    train = with_channels(splits.train, channels, splits.description)
    val = None if splits.val is None else with_channels(splits.val, channels, splits.description)
    if scoring:
        train = val = train if val is None else val
    return replace(splits, train=train, val=val)


def open_inputs(
    path: str | Path, *, channels: int | None, ignore_exif: bool = False, options: ReadingOptions | None = None
) -> ImageSet:
    """Every image at `path`, in file order and whatever its split, without labels."""
    path, reading = Path(path).expanduser(), Reading(channels, ignore_exif)
    files, notes = _files_at(path), list[str]()
    if path.is_dir():
        if name := _named_set(path):
            splits = open_named(name, path)
            return _chain([images for images in (splits.train, splits.val) if images], channels, path)
        tree = scan(path, notes)
        if not (files := _packed_files(tree, notes)):
            return all_images(tree, reading)
    if _is(files[0], TABLES):
        return table_images(path, reading)
    if _is(files[0], ARRAYS):
        return _chain(array_images(files), channels, path)
    if _is(files[0], SHARDS):
        return ShardImages(files, reading, labelled=False)
    return ImageFiles("", [str(path)], None, reading)


def _detect(path: Path, reading: Reading, unlabelled: bool) -> Splits:
    files, notes, where = _files_at(path), list[str](), path.parent
    if path.is_dir():
        if name := _named_set(path):
            return replace(open_named(name, path, unlabelled), notes=[f"{path} holds {name}"])
        tree = scan(path, notes)
        if not tree.total and (inner := [child.path for child in tree.children if sets_in(child.path)]):
            raise UsageError(f"{path} is above the data. Use --data_path {' or '.join(map(str, inner))}")
        if not (files := _packed_files(tree, notes)):
            return _open_tree(tree, reading, notes)
        where = path
    if _is(files[0], TABLES):
        return open_tables(files, reading, notes)
    if _is(files[0], ARRAYS):
        return open_arrays(files if path.is_dir() else with_label_file(path), where, notes)
    if _is(files[0], SHARDS):
        return open_shards(files, where, reading, notes)
    raise UsageError(
        f"{path} is not a data set. Give a folder of images, or a .csv, .npy, .npz or .tar file,"
        f" as in --data_path {path.parent}"
    )


def _open_tree(tree: Folder, reading: Reading, notes: list[str]) -> Splits:
    tables = _listings(tree)
    while is_wrapper(tree):
        ignored = f", and ignoring {tree.loose} beside it" if tree.loose else ""
        notes.append(f"{tree.path} has its images in one folder: using {tree.filled[0].path}{ignored}")
        tree = tree.filled[0]
        tables = tables or _listings(tree)
    folder_notes = list(notes)
    splits = open_folders(tree, reading, folder_notes)
    # A table gives the labels where the folders give none.
    if len(splits.class_names) < 2 and tables:
        named = [split_mentioned(table.stem) for table in tables]
        if len(tables) == 1 or (all(named) and len(set(named)) == len(named)):
            table_notes = [*(n for n in notes if "in one folder" not in n), f"reading the list in {some(tables)}"]
            if (listed := open_tables(tables, reading, table_notes)).class_names:
                return listed
    if unused := [*tables, *tree.find(ARRAYS + SHARDS)]:
        folder_notes.append(f"reading the image files, not {some(unused)}. To use such a file, give it as --data_path")
    return splits


def _listings(folder: Folder) -> list[Path]:
    """The tables in a folder that list its images."""

    def lists_images(file: Path) -> bool:
        try:
            return "probability" not in Table(file).header  # saved predictions are not labels
        except NoPaths:
            return False

    return [file for file in folder.data_files if _is(file, TABLES) and lists_images(file)]


def _packed_files(tree: Folder, notes: list[str]) -> list[Path]:
    """The shards or arrays that are a folder's data, or nothing where its image files are."""
    shards, arrays = tree.find(SHARDS), tree.find(ARRAYS)
    if tree.total and tree.total >= len(shards):
        return []
    if compressed := [file for file in tree.find(ARCHIVES) if not _is(file, (".zip",))]:
        unpacked = {shard.name.partition(".")[0] for shard in shards}
        if not arrays and (left := [file for file in compressed if file.name.partition(".")[0] not in unpacked]):
            raise _compressed(left[0])
    if shards or arrays:
        if tree.total:
            notes.append(f"ignored {tree.total:,} image file(s) beside the shards in {tree.path}")
        return shards or arrays
    if archives := tree.find(ARCHIVES):
        raise _compressed(archives[0])
    if tables := tree.find(TABLES):
        raise UsageError(f"{tree.path} holds no images. If a table lists them, give that: --data_path {tables[0]}")
    raise UsageError(
        f"{tree.path} holds no images ({', '.join(SUFFIXES)}), arrays or shards" + "".join(f"; {n}" for n in notes)
    )


def _files_at(path: Path) -> list[Path]:
    if path.exists():
        if path.is_file() and _is(path, ARCHIVES):
            raise _compressed(path)
        if path.is_file() and _is(path, (".xlsx", ".xls", ".ods")):
            raise UsageError(f"{path} is a spreadsheet. Save it as CSV.")
        return [path]
    if shards := expand_braces(path):
        return shards
    beside = [other.name for other in path.parent.glob("*")]
    raise UsageError(f"{path} does not exist.{did_you_mean(path.name, beside, str(path).removesuffix(path.name))}")


def _compressed(file: Path) -> UsageError:
    if name := {"cifar-10-python": "cifar10", "cifar-100-python": "cifar100", "stl10_binary": "stl10"}.get(
        file.name.partition(".")[0]
    ):
        return UsageError(f"{file} is not unpacked yet. Use --dataset {name} --data_path {file.parent}")
    return UsageError(
        f"{file} is compressed, so its images cannot be read in any order."
        " Unpack it into a folder or, if it is a WebDataset shard, decompress it to a plain .tar."
    )


def _named_set(folder: Path) -> str | None:
    names = sets_in(folder)
    if len(names) > 1:
        raise UsageError(f"{folder} holds {' and '.join(names)}. Choose one, as in --dataset {names[0]}")
    return names[0] if names else None


def _chain(sets: list[ImageSet], channels: int | None, where: Path) -> ImageSet:
    sets = [with_channels(images, channels or sets[0].channels, where) for images in sets]
    sets[0].labels = None
    return sets[0] if len(sets) == 1 else Chained(sets)


def _is(file: Path, suffixes: tuple[str, ...]) -> bool:
    return file.name.lower().endswith(suffixes)
