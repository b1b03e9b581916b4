"""From the data options to the training and held-out images that a run uses, the same on every rank."""

import math
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from data_pipeline.classes import require_same_classes as require_same_classes
from data_pipeline.decoded_cache import cached
from data_pipeline.held_out import make_split
from data_pipeline.image_set import ImageSet, Splits, TensorImages
from data_pipeline.in_memory import SMALL_SIDE, in_memory
from data_pipeline.loaders import check_unreadable
from data_pipeline.options import DataOptions, SourceOptions
from data_pipeline.sources import balanced_indices, download, open_source
from data_pipeline.sources.request import Request
from data_pipeline.sources.selection import sample_indices
from data_pipeline.sources.val_data import refuse_two_held_out_sets, with_val_data
from util import misc
from util.given_data import is_given
from util.errors import UsageError

DEFAULT_DOWNLOADS = "data"
Labels = Literal["needed", "optional", "raw"]


def open_splits(
    options: DataOptions, seed: int, *, channels: int | None = None, labelled: bool = False, evaluates: bool = True
) -> Splits:
    """For a recipe that keeps no split: the others use `training.data.open_data`.

    `channels` is the model's, where that is already known. A recipe that `evaluates` always gets held-out images.
    """
    labels: Labels = "needed" if labelled else "optional"
    splits = find_splits(options, options.in_chans or channels, labelled or not evaluates, labels=labels)
    for note in splits.notes:
        misc.warn(note.removeprefix("warning: "))
    if needs_split(splits, options, evaluates):
        made = make_split(splits, options, None, None)
        splits = replace(splits, train=made.train, val=made.val)
    if labelled:
        require_classes(splits)
    return ready_splits(splits if evaluates else replace(splits, val=None), options, seed)


def needs_split(splits: Splits, options: DataOptions, evaluates: bool = True) -> bool:
    return (splits.val is None and evaluates) or options.hold_out


def require_classes(splits: Splits) -> None:
    if splits.train.labels is None or len(splits.class_names) < 2:
        found = f'only "{splits.class_names[0]}"' if splits.class_names else "no labels"
        raise UsageError(f"a classifier needs two classes or more, and {splits.description} has {found}")
    if splits.val is not None and splits.val.labels is None:
        raise UsageError(f"the held-out images of {splits.description} have no labels: put them in class folders")


def ready_splits(splits: Splits, options: DataOptions, seed: int) -> Splits:
    """Cut to `--train_images`, cached if that is asked for, and in memory if they are small."""
    train, val = splits.train, splits.val
    if val is train:  # data that is only scored
        val = _ready_to_score(train, options)
        return replace(splits, train=val, val=val)
    if options.train_images:
        labels = train.labels if splits.has_classes else np.zeros(len(train), dtype=np.int64)
        assert labels is not None
        train = train.subset(balanced_indices(labels, options.train_images, seed))
    if options.cache and not getattr(options, "eval", False):
        train = cached(train, options.cache_path, options.cache_side)
    train, unreadable = in_memory(train, options.num_workers)
    check_unreadable(unreadable, len(train) + len(unreadable), options.max_unreadable)
    for message in unreadable:
        misc.warn(f"{message}. Training leaves it out")
    return replace(splits, train=train, val=None if val is None else _ready_to_score(val, options))


def _ready_to_score(images: ImageSet, options: DataOptions) -> ImageSet:
    images = cached(images, options.cache_path, options.cache_side) if options.cache else images
    held, unreadable = in_memory(images, options.num_workers)
    return images if unreadable else held  # evaluation reports what it leaves out


def find_splits(
    options: SourceOptions,
    channels: int | None,
    labelled: bool = True,
    *,
    labels: Labels | None = None,
    scoring: bool = False,
    full_precision: bool | None = False,
) -> Splits:
    if options.mirror and options.dataset == "auto":
        raise UsageError("--mirror needs a --dataset to download")
    refuse_two_held_out_sets(options)

    def find(dataset: str, path: str | None, channels: int | None, deep: bool | None, scoring: bool) -> Splits:
        opening = partial(
            open_source,
            dataset,
            path,
            channels=channels,
            ignore_exif=options.ignore_exif,
            unlabelled=not labelled,
            options=options,
            labels=labels,
            scoring=scoring,
            full_precision=deep,
        )
        if path is None or is_given(path):  # every rank has it
            return opening()
        if dataset == "auto":
            return misc.on_master(opening)  # listing a large tree is slow, and slower with every rank at it
        with misc.master_first():  # one download for each host: the others then find the files
            download(dataset, path, options.mirror)
        return opening()

    if options.val_data and scoring:
        return find("auto", options.val_data, channels, full_precision, scoring)
    path = options.data_path or (None if options.dataset == "auto" else DEFAULT_DOWNLOADS)
    splits = find(options.dataset, path, channels, full_precision, scoring)
    if not options.val_data:
        return splits
    val = find("auto", options.val_data, splits.train.channels, splits.train.is_deep, scoring=True)
    return with_val_data(splits, val, Request(options, labels))


def native_size(images: ImageSet) -> tuple[int, int] | None:
    """The size of a set of small images that all have one size."""
    if isinstance(images, TensorImages) and max(images.shape[2:]) <= SMALL_SIDE:
        return images.shape[2], images.shape[3]
    if images.is_random:  # and so not in memory
        sizes = {images.read(index).shape[1:] for index in sample_indices(len(images), 16).tolist()}
        (height, width), *others = sizes
        return None if others or max(height, width) > SMALL_SIDE else (height, width)
    return None


def repeated(images: ImageSet, least: int) -> ImageSet:
    """Whole copies of the set, as few as hold `least` images."""
    copies = math.ceil(least / len(images))
    return images if copies == 1 else images.subset(np.tile(np.arange(len(images)), copies))


def at_most(images: ImageSet, count: int) -> ImageSet:
    """A fixed sample, in file order."""
    return images if len(images) <= count else images.subset(sample_indices(len(images), count))
