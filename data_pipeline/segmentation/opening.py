"""From the data options to images with their masks."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from data_pipeline.classes import require_same_classes
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.options import SourceOptions
from data_pipeline.segmentation.coding import stored_legend
from data_pipeline.segmentation.in_python import DatasetMasks, mask_key
from data_pipeline.segmentation.legend import Legend, find_legend
from data_pipeline.segmentation.listed import pair_listed
from data_pipeline.segmentation.masks import Masks, survey
from data_pipeline.segmentation.pairing import NoMasks, pair_folders
from data_pipeline.segmentation.remarks import remarks
from data_pipeline.segmentation.scenes import open_scenes
from data_pipeline.segmentation.sources import ChainedMasks, MaskSource
from data_pipeline.sources.combined import with_channels
from data_pipeline.sources.dataset_images import DatasetImages
from data_pipeline.sources.fetch import refuse_url
from data_pipeline.sources.files import EncodedImages, Reading
from data_pipeline.sources.groups import divided_groups
from data_pipeline.sources.labels import printable, split_mentioned
from data_pipeline.sources.listings import table_files
from data_pipeline.sources.parquet import holds_images
from data_pipeline.sources.request import Request
from data_pipeline.sources.tree import PARQUET, TABLES, has_suffix, scan
from data_pipeline.sources.val_data import refuse_two_held_out_sets
from models.card import ModelCard
from util.given_data import is_given
from util.errors import UsageError
from util.options import option

TASK = "segmentation"


@dataclass(frozen=True)
class MaskOptions:
    ignore_index: int | None = option(
        None, "marks unlabelled pixels; unset: 255, unless masks are just 0 and 255", low=-(2**15), high=2**16 - 1
    )


@dataclass(frozen=True)
class _Source:
    splits: Splits
    masks: MaskSource
    legend: Legend | None = None
    problems: tuple[str, ...] = ()


def find_masked(
    options: SourceOptions,
    ignore_index: int | None,
    channels: int | None,
    *,
    scoring: bool = False,
    full_precision: bool | None = False,
    fixed: tuple[ModelCard, str] | None = None,
) -> Splits:
    """As `find_splits`, with `Splits.masks`. `fixed` is the card and the name of a model that is resumed or scored."""
    if options.dataset != "auto":
        raise NoMasks(f"--dataset {options.dataset} has no masks: give images and masks as --data_path")
    refuse_two_held_out_sets(options)
    if fixed and ignore_index is None:
        ignore_index = fixed[0].fitted.get("ignore_index")
    reading = Reading(channels, options.ignore_exif, full_precision)
    path = options.val_data if scoring and options.val_data else options.data_path
    source = _open(path, reading, Request(options, "needed", scoring), ignore_index)
    if options.val_data and not scoring:
        reading = replace(reading, channels=source.splits.train.channels, full_precision=source.splits.train.is_deep)
        source = _joined(source, _open(options.val_data, reading, Request(options, "needed", True), ignore_index))
    legend = source.legend
    if fixed:
        stored = stored_legend(fixed[0].class_names, fixed[0].fitted, fixed[1])
        require_same_classes((legend or stored).names, stored.names, fixed[1])
        legend = replace(legend, colours=legend.colours or stored.colours) if legend else stored
    masks = survey(source.masks, legend, ignore_index, options.lenient_data)
    masks = replace(masks, problems=list(map(printable, (*source.problems, *masks.problems))))
    splits = source.splits
    notes = [*splits.notes, *([] if masks.problems else remarks(masks, splits, ignore_index, scoring))]
    names, fitted = masks.coding.legend.names, masks.coding.fitted()
    return replace(splits, class_names=names, task=TASK, fitted=fitted, masks=masks, notes=list(map(printable, notes)))


def refuse_problems(masks: Masks, shown: int = 5) -> None:
    if problems := masks.problems:
        rest = [f"and {len(problems) - shown:,} more, which `check-data` lists"] if len(problems) > shown else []
        raise UsageError("\n  ".join([f"{len(problems):,} mask(s) cannot be used:", *problems[:shown], *rest]))


def _open(path: str | None, reading: Reading, request: Request, ignore_index: int | None) -> _Source:
    refuse_url(path)
    if path is None:
        splits, masks = open_scenes()
        source = _Source(splits, masks, Legend(splits.class_names, source=splits.description))
    elif is_given(path):
        source = _open_dataset(path, reading, request)
    else:
        source = _open_files(Path(path).expanduser(), reading, request, ignore_index)
    splits = source.splits
    if isinstance(splits.train, EncodedImages):
        splits.notes.extend(splits.train.probe_depth())
    if request.options.group_column and splits.groups is None and not request.scoring:
        raise UsageError(f"--group_column names a column of a table, and {splits.description} has no such column")
    train: ImageSet = with_channels(splits.train, reading.channels, splits.description)
    val = None if splits.val is None else with_channels(splits.val, train.channels, splits.description)
    if request.scoring:
        train = val = train if val is None else val
    return replace(source, splits=replace(splits, train=train, val=val))


def _open_files(path: Path, reading: Reading, request: Request, ignore_index: int | None) -> _Source:
    if not os.path.exists(path):  # noqa: PTH110 (which raises on a long name)
        raise NoMasks(f"{path} does not exist")
    request = replace(request, names_train=not path.is_dir() or split_mentioned(path.resolve().name) == "train")
    notes, pairs, options = list[str](), None, request.options
    if path.is_dir():
        tree = scan(path, notes)
        if options.label_column or options.path_column or options.group_column:
            pairs = pair_listed(table_files(tree), False, reading, notes, request)
        pairs = pairs or pair_folders(tree, reading, notes, request)
        pairs = pairs or pair_listed(table_files(tree), False, reading, notes, request)
    elif has_suffix(path, TABLES) or (has_suffix(path, PARQUET) and not holds_images(path)):
        pairs = pair_listed([path], True, reading, notes, request)
    if pairs is None:
        raise NoMasks(
            f"{path} has no masks. Give a folder in which images/ lies beside masks/, "
            "or a table with a column of images and a column of masks"
        )
    splits = replace(pairs.splits, description=printable(str(path)))
    return _Source(splits, pairs.masks, find_legend(pairs.folders, ignore_index), tuple(pairs.problems))


def _open_dataset(data: str, reading: Reading, request: Request) -> _Source:
    name = str(data)
    notes: list[str] = []
    images = DatasetImages(data, reading, request.options.path_column, notes)
    if (key := mask_key(next(iter(images.probed.values())), request.options.label_column)) is None:
        raise NoMasks('the Dataset has no masks: an item is (image, mask), or a dict with "image" and "mask"')
    images.labels = np.arange(len(images))
    names = getattr(images.dataset, "classes", None)
    legend = Legend(tuple(map(str, names)), source="the Dataset") if isinstance(names, list | tuple) else None
    return _Source(Splits(images, None, (), name, notes, "the Dataset"), DatasetMasks(images, key), legend)


def _joined(source: _Source, other: _Source) -> _Source:
    """With `other` as its held-out split."""
    splits, val, rows = source.splits, other.splits.held_out, len(source.splits.train)
    notes = [*splits.notes, *other.splits.notes]
    if splits.val is not None:
        notes.append(f"{other.splits.description} is held out, in place of the split that {splits.description} has")
    if splits.groups is not None and other.splits.groups is not None:
        notes += divided_groups(splits.groups, other.splits.groups)
    if source.legend and other.legend:
        require_same_classes(other.legend.names, source.legend.names, source.legend.source)
    assert val.labels is not None
    val.labels = val.labels + rows
    masks = ChainedMasks(source.masks, rows, other.masks)
    splits = replace(splits, val=val, notes=notes)
    return _Source(splits, masks, source.legend or other.legend, source.problems + other.problems)
