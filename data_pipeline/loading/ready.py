"""The last steps before a loader: fewer or more images, the cache, and memory."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.labels.values import NO_CLASS
from data_pipeline.loading.decoded_cache import cached
from data_pipeline.loading.in_memory import SMALL_SIDE, in_memory
from data_pipeline.loading.loaders import check_unreadable
from data_pipeline.options import DataOptions
from data_pipeline.splits.selection import balanced_indices, sample_indices
from util import misc


def ready_splits(splits: Splits, options: DataOptions, seed: int) -> Splits:
    """Cut to `--train_images`, cached if that is asked for, and in memory if they are small."""
    train, val = splits.train, splits.val
    if val is train:  # data that is only scored
        val = _ready_to_score(train, options)
        return replace(splits, train=val, val=val)
    if options.train_images:
        train = few_training_images(splits, options.train_images, seed)
    if options.cache and not getattr(options, "eval", False):
        train = cached(train, options.cache_path, options.cache_side)
    train, unreadable = (train, []) if train.streamed else in_memory(train, options.num_workers)
    check_unreadable(unreadable, len(train) + len(unreadable), options.max_unreadable)
    for message in unreadable:
        misc.warn(f"{message}. Training leaves it out")
    return replace(splits, train=train, val=None if val is None else _ready_to_score(val, options))


def few_training_images(splits: Splits, count: int, seed: int) -> ImageSet:
    """Equally many of each class, where all have one."""
    labels = splits.train.labels
    if labels is None or not splits.has_classes or NO_CLASS in labels:
        labels = np.zeros(len(splits.train), dtype=np.int64)
    return splits.train.subset(balanced_indices(labels, count, seed))


def _ready_to_score(images: ImageSet, options: DataOptions) -> ImageSet:
    images = cached(images, options.cache_path, options.cache_side) if options.cache else images
    held, unreadable = in_memory(images, options.num_workers)
    return images if unreadable else held  # evaluation reports what it leaves out


def native_size(images: ImageSet) -> tuple[int, int] | None:
    """The size of a set of small images that all have one size."""
    if images.is_batched and (size := images.store.mapped_size) and max(size) <= SMALL_SIDE:
        return size
    if images.store.is_random or images.streamed:  # and so not in memory
        sample, sizes = at_most(images, 16), set[tuple[int, ...]]()
        for index in range(len(sample)):
            with suppress(UnreadableImage):  # the loader reports it
                sizes.add(sample.read(index).shape[1:])
        (height, width), *others = sizes or {(SMALL_SIDE + 1, 0)}
        return None if others or max(height, width) > SMALL_SIDE else (height, width)
    return None


def repeated(images: ImageSet, least: int) -> ImageSet:
    """Whole copies of the set, as few as hold `least` images."""
    copies = math.ceil(least / len(images))
    return images if copies == 1 else images.subset(np.tile(np.arange(len(images)), copies))


def at_most(images: ImageSet, count: int) -> ImageSet:
    """A fixed sample, in file order."""
    images = images.for_sampling(count)
    return images if len(images) <= count else images.subset(sample_indices(len(images), count))
