"""Tells what kind of data is at a path, and opens it."""

import os
from dataclasses import replace
from pathlib import Path

from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.images import SUFFIXES
from data_pipeline.options import ReadingOptions, SourceOptions
from data_pipeline.sources.arrays import array_images, open_arrays, with_label_file
from data_pipeline.sources.combined import Chained, with_channels
from data_pipeline.sources.dataset_images import DatasetImages
from data_pipeline.sources.dataset_labels import open_dataset
from data_pipeline.sources.fetch import refuse_url
from data_pipeline.sources.files import EncodedImages, ImageFiles, Reading
from data_pipeline.sources.folders import all_images, remove_masks
from data_pipeline.sources.labels import classes_as_raw_labels, only_training_images, printable, split_mentioned
from data_pipeline.sources.listings import listings, one_for_each_split, open_tree, table_files
from data_pipeline.sources.named import check_name, open_named, open_sample, sets_in
from data_pipeline.sources.parquet import holds_images, open_parquet
from data_pipeline.sources.parquet_images import ParquetImages
from data_pipeline.sources.request import LabelFault, LabelUse, Request
from data_pipeline.sources.shards import ShardImages, common_folder, expand_braces, open_shards
from data_pipeline.sources.tables import join_tables, open_tables, table_images
from data_pipeline.sources.tree import ARCHIVES, ARRAYS, PARQUET, SHARDS, TABLES, Folder, has_suffix, scan
from util import misc
from util.given_data import is_given
from util.errors import UsageError, did_you_mean

_MAX_PREVIEWS = 10  # image files that may lie beside Parquet files, and are not the data


def open_source(
    dataset: str,
    data_path: str | Path | None,
    *,
    channels: int | None = None,
    ignore_exif: bool = False,
    unlabelled: bool = False,
    options: SourceOptions | None = None,
    labels: LabelUse | None = None,
    scoring: bool = False,
    full_precision: bool | None = False,
) -> Splits:
    """Lists a data set, without downloading it or decoding its files.

    `dataset` is a named set, or "auto" for whatever is at `data_path`: with no path, the built-in sample.
    `unlabelled` adds STL-10's unlabelled images to its training split, and gives up its labels.
    `options` say how tables and shards are read.
    Labels that are faulty or in doubt are refused where `labels` is "needed", and left out where it is "optional".
    Unset, faults are refused and doubts are noted. "ignored" leaves out all labels. "raw" gives `raw_labels`.
    With `scoring`, both splits are the images to score: the held-out split or, if the data has no splits, all of it.
    `full_precision` reads images as float32 in place of uint8; None does so if the data has more than 8 bits.
    """
    refuse_url(data_path)
    if is_given(data_path):
        request = Request(options or SourceOptions(), labels, scoring)
        splits = open_dataset(data_path, Reading(channels, ignore_exif, full_precision), request)
    elif dataset != "auto":
        check_name(dataset)
        if data_path is None:
            raise UsageError(f"--dataset {dataset} needs --data_path, the folder to keep it in")
        splits = open_named(dataset, Path(data_path).expanduser(), unlabelled)
    elif data_path is None:
        splits = open_sample()
    else:
        path = Path(data_path).expanduser()
        names_train = not path.is_dir() or split_mentioned(path.resolve().name) == "train"
        request = Request(options or SourceOptions(), labels, scoring, names_train)
        splits = _detect(path, Reading(channels, ignore_exif, full_precision), unlabelled, request)
        splits = replace(splits, description=printable(str(path)))
    if isinstance(splits.train, EncodedImages):
        splits.notes.extend(splits.train.probe_depth())
        if splits.val is not None and splits.val.is_deep != splits.train.is_deep:
            splits.notes.append("one split has 8 bits and the other more: check that their values are on one scale")
    train = with_channels(splits.train, channels, splits.description)
    val = None if splits.val is None else with_channels(splits.val, train.channels, splits.description)
    if labels == "ignored":
        train.labels = (val or train).labels = None
        splits = replace(splits, class_names=(), label_source="")
    if options and options.group_column and splits.groups is None and not scoring:
        raise UsageError(
            f'{splits.description} has no groups under "{options.group_column}". --group_column names a column of a '
            "table or of Parquet, a key in shards or in a Dataset's items, or an array"
        )
    if labels == "raw" and splits.class_names:
        splits = classes_as_raw_labels(splits, bool(options and options.lenient_data))
    if scoring:
        train = val = train if val is None else val
        if labels in ("needed", "raw") and val.labels is None:
            raise UsageError(
                f"the images to score in {splits.description}, such as {printable(val.name(0))}, have no labels."
                f" Give labelled images as --data_path{''.join(f'; {printable(note)}' for note in splits.notes)}"
            )
    return replace(splits, train=train, val=val, notes=list(dict.fromkeys(map(printable, splits.notes))))


def open_inputs(
    path: str | Path,
    *,
    channels: int | None,
    ignore_exif: bool = False,
    options: ReadingOptions | None = None,
    full_precision: bool | None = False,
    skip_masks: bool = False,
) -> ImageSet:
    """Every image at `path`, in file order and whatever its split, without labels."""
    refuse_url(path)
    reading, given, notes = Reading(channels, ignore_exif, full_precision), options or ReadingOptions(), list[str]()
    if is_given(path):  # none is left out, or the rows of a result would not be the items'
        dataset = DatasetImages(path, reading, given.path_column, notes, skips_unreadable=False)
        for note in notes:
            misc.warn(note)
        return dataset
    path = Path(path).expanduser()
    request = Request(SourceOptions(path_column=given.path_column, encoding=given.encoding), "ignored")
    files = _files_at(path)
    if path.is_dir():
        if name := _named_set(path):
            splits = open_named(name, path)
            return _chain([images for images in (splits.train, splits.val) if images], channels, path)
        tree = scan(path, notes)
        if skip_masks:
            remove_masks(tree)
        if not (files := _packed_files(tree, notes)):
            if not tree.total:
                raise _no_images(tree, notes)
            return all_images(tree, reading)
    if has_suffix(files[0], PARQUET) and holds_images(files[0]):
        return ParquetImages(files, common_folder(files), reading, notes, request)
    if has_suffix(files[0], TABLES + PARQUET):
        return _chain([table_images(file, reading, request) for file in files], channels, path)
    if has_suffix(files[0], ARRAYS):
        return _chain(array_images(files, full_precision), channels, path)
    if has_suffix(files[0], SHARDS):
        return ShardImages(files, reading, labelled=False, request=request)
    return ImageFiles("", map(str, files), None, reading)


def _detect(path: Path, reading: Reading, unlabelled: bool, request: Request) -> Splits:
    files, notes = _files_at(path), list[str]()
    where = path if path.is_dir() else common_folder(files)
    if path.is_dir():
        if name := _named_set(path):
            return replace(open_named(name, path, unlabelled), notes=[f"{path} holds {name}"])
        tree = scan(path, notes)
        if not tree.total and (inner := [child.path for child in tree.children if sets_in(child.path)]):
            raise UsageError(f"{path} is above the data. Use --data_path {' or '.join(map(str, inner))}")
        if not (files := _packed_files(tree, notes)):
            if tree.total:
                return open_tree(tree, reading, notes, request)
            if not (tables := listings(table_files(tree), notes, request)):
                raise _no_images(tree, notes)
            return join_tables(one_for_each_split(tables, notes, request), reading, notes, request)
    if has_suffix(files[0], PARQUET) and holds_images(files[0]):
        return open_parquet(files, where, reading, notes, request)
    if has_suffix(files[0], TABLES + PARQUET):
        return open_tables(files, reading, notes, request)
    if has_suffix(files[0], ARRAYS):
        return _open_arrays(with_label_file(path) if path.is_file() else files, where, reading, notes, request)
    if has_suffix(files[0], SHARDS):
        return open_shards(files, where, reading, notes, request)
    raise UsageError(
        f"{path} is not a data set. Give a folder of images, or a .csv, .jsonl, .txt, .parquet, .npy, .npz or .tar"
        f" file, as in --data_path {path.parent}"
    )


def _open_arrays(files: list[Path], where: Path, reading: Reading, notes: list[str], request: Request) -> Splits:
    try:
        splits = open_arrays(files, where, list(notes), full_precision=reading.full_precision, request=request)
    except LabelFault as fault:
        request.give_up_labels(str(fault), notes)
        splits = open_arrays(
            files, where, notes, labelled=False, full_precision=reading.full_precision, request=request
        )
    if request.scoring and splits.val is None:
        file, _, key = os.path.relpath(splits.train.name(0), where).partition(":")
        if split_mentioned(key) == "train" or (split_mentioned(file) == "train" and not request.names_train):
            raise only_training_images(where)
    return splits


def _packed_files(tree: Folder, notes: list[str]) -> list[Path]:
    """The shards, Parquet files or arrays that are a folder's data, or nothing where image files are."""
    shards, arrays = tree.find(SHARDS), tree.find(ARRAYS)
    parquet = list(filter(holds_images, tree.find(PARQUET))) if tree.total <= _MAX_PREVIEWS and not shards else []
    if tree.total and tree.total >= len(shards) and not parquet:
        return []
    if compressed := [file for file in tree.find(ARCHIVES) if not has_suffix(file, (".zip",))]:
        unpacked = {shard.name.partition(".")[0] for shard in shards}
        left = [file for file in compressed if file.name.partition(".")[0] not in unpacked]
        if left and not arrays and not parquet:
            raise _compressed(left[0])
    if (shards or parquet) and tree.total:
        notes.append(f"ignored {tree.total:,} image file(s) beside the shards in {tree.path}")
    return shards or parquet or arrays


def _no_images(tree: Folder, notes: list[str]) -> UsageError:
    if archives := tree.find(ARCHIVES):
        return _compressed(archives[0])
    why = "".join(f"; {note}" for note in notes)
    if tables := tree.find(TABLES + PARQUET):
        return UsageError(
            f"{tree.path} holds no images. If a table lists them, give that: --data_path {tables[0]}{why}"
        )
    return UsageError(f"{tree.path} holds no images ({', '.join(SUFFIXES)}), arrays or shards{why}")


def _files_at(path: Path) -> list[Path]:
    files = [path] if os.path.exists(path) else expand_braces(path)  # noqa: PTH110 (which raises on a long name)
    if not files:
        beside = [other.name for other in path.parent.glob("*")]
        raise UsageError(f"{path} does not exist.{did_you_mean(path.name, beside, str(path).removesuffix(path.name))}")
    if files[0].is_file() and has_suffix(files[0], ARCHIVES):
        raise _compressed(files[0])
    if files[0].is_file() and has_suffix(files[0], (".xlsx", ".xls", ".ods")):
        raise UsageError(f"{path} is a spreadsheet. Save it as CSV.")
    return files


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
