"""Makes a held-out split. It depends on the images' content, and respects what the weights have been trained on."""

import hashlib
import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.digests import digest, mixed
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.labels.rows import groups_of
from data_pipeline.labels.skew import is_sorted_by_class
from data_pipeline.labels.values import NO_CLASS
from data_pipeline.options import DataOptions
from data_pipeline.purpose import pool_size
from data_pipeline.splits.selection import held_out_groups, held_out_indices, sample_indices
from models.record import Record
from util import misc
from util.errors import UsageError

LIST = "held_out.txt"
_FINGERPRINTED = 16  # images whose pixels tell apart two sets with the same names


class Units:
    """Equal images, and the images of a group, stay on one side of a split."""

    def __init__(self, splits: Splits) -> None:
        self.digests = splits.digests_of(splits.train)
        self.groups = groups_of(splits.train.manifest, splits.train.entries)
        self.numbers = np.unique(self.digests, return_inverse=True)[1]
        if self.groups is not None:
            from scipy import sparse  # slow to import

            groups = np.unique(self.groups.astype(str), return_inverse=True)[1] + len(self.numbers)
            links = sparse.coo_array((np.ones(len(groups), bool), (self.numbers, groups)), (2 * len(groups),) * 2)
            self.numbers = sparse.csgraph.connected_components(links, directed=False)[1][self.numbers]

    def whole(self, is_member: np.ndarray) -> np.ndarray:
        """Those images, and all others of their units."""
        return np.bincount(self.numbers, is_member).astype(bool)[self.numbers]

    def among(self, digests: np.ndarray) -> np.ndarray:
        return np.isin(self.digests, digests)


def kept_split(splits: Splits, record: Record) -> Splits | None:
    """That of a run which goes on or is scored. None if the data has none of its held-out images."""
    units = Units(splits)
    is_listed = units.among(record.held_out)
    is_held = is_listed | (units.whole(is_listed) & ~units.among(record.labelled) & ~units.among(record.unlabelled))
    if not is_held.any():
        return None
    misc.say(f"held out: the {is_held.sum():,} images that the checkpoint's run held out")
    return _divided(splits, is_held)


def make_split(splits: Splits, options: DataOptions, record: Record, limit: int | None, needs_labels: bool) -> Splits:
    """`record` is that of the weights which the run starts from. A new draw holds out `limit` images at most."""
    units = Units(splits)
    if (units.digests == units.digests[:1]).all():
        raise UsageError(f"{splits.description} holds only one picture, which is too few to train on")
    # Each evaluation fetches the shards that its images lie in, so those are few. Groups may lie in any.
    is_near = splits.train.in_few_shards(pool_size(len(splits.train), options.val_share, limit))
    is_near |= units.groups is not None
    share = options.val_share if is_near.all() else min(options.val_share / is_near.mean(), 0.5)
    drawn = _draw(splits, units, np.flatnonzero(is_near), share, options.split_seed, limit)
    is_learnt, was_held = units.whole(units.among(record.labelled)), units.whole(units.among(record.held_out))
    if not (is_learnt.any() or (was_held.any() and not _asks_for_another(options, record))):
        misc.say(f"held out: {drawn.sum():,} of the training images (--val_share {options.val_share})")
        return _divided(splits, drawn)

    is_held = ~is_learnt & (was_held | (drawn & ~units.whole(units.among(record.unlabelled))))
    if needs_labels and not is_learnt.any() and is_sorted_by_class(splits.train.labels, is_held - 1):
        is_held = drawn  # as after pretraining on shards of a class each
    if 2 * is_held.sum() < drawn.sum():  # so images that were seen without their labels must do
        is_held |= drawn & ~is_learnt
    if 2 * is_held.sum() < drawn.sum() and len(np.unique(units.numbers[pool := is_near & ~is_learnt & ~is_held])) > 1:
        share = min((drawn.sum() - is_held.sum()) / pool.sum(), 0.5)
        with suppress(UsageError):  # no group can be spared
            is_held |= _draw(splits, units, np.flatnonzero(pool), share, options.split_seed, None)
    if needs_labels and splits.has_classes and (labels := splits.train.labels) is not None:
        for label in np.setdiff1d(labels, labels[~is_held]):  # every class keeps a training image
            is_held[units.numbers == units.numbers[np.argmax(labels == label)]] = False
    if not is_held.any() and needs_labels and is_learnt.any() and not options.score_training_images:
        raise UsageError(
            f"the weights were trained on all of {splits.description}, with its labels, so none of it can be held out "
            "now. Give other images as --val_data and no --hold_out, or start from weights that have not learnt these"
        )
    is_held = is_held if is_held.any() and not is_held.all() else drawn
    misc.say(f"held out: {is_held.sum():,} of the training images, chosen by what the weights have been trained on")
    return _divided(splits, is_held)


def _asks_for_another(options: DataOptions, record: Record) -> bool:
    """By a value that is neither the default nor the one that the weights' split was made with."""
    before = record.stages[0] if record.stages else {}
    usual = {name: (getattr(DataOptions, name), before.get(name)) for name in ("val_share", "split_seed")}
    return any(getattr(options, name) not in values for name, values in usual.items())


def _divided(splits: Splits, is_held: np.ndarray) -> Splits:
    if is_held.all():
        raise UsageError(f"every image of {splits.description} is held out, and none is left to train on")
    train, val = (splits.train.subset(np.flatnonzero(side)) for side in (~is_held, is_held))
    return replace(splits, train=train, val=val, is_test=False, is_made=True)


def _draw(splits: Splits, units: Units, pool: np.ndarray, share: float, seed: int, limit: int | None) -> np.ndarray:
    """Which images are held out, from among those of `pool`. Their order plays no part."""
    labels, keys = strata(splits, share, units.groups), mixed(units.digests, digest(b"%d" % seed))
    order = pool[np.lexsort((-labels[pool], keys[pool]))]
    firsts = order[np.sort(np.unique(units.numbers[order], return_index=True)[1])]  # one image of each unit
    if units.groups is not None:
        places = np.zeros(units.numbers.max() + 1, np.int64)
        places[units.numbers[firsts]] = np.arange(len(firsts))
        labels = np.where(labels == NO_CLASS, labels.max() + 1, labels)
        share = min(share, (limit or len(pool)) / len(pool))
        chosen = pool[held_out_groups(places[units.numbers[pool]], labels[pool], share)]
    else:
        # Unlabelled images are drawn apart, so that pretraining holds out the labelled ones that fine-tuning will.
        is_labelled = labels[firsts] != NO_CLASS
        parts = [np.flatnonzero(is_part) for is_part in (is_labelled, ~is_labelled) if is_part.any()]
        places = np.sort(np.concatenate([part[held_out_indices(labels[firsts[part]], share)] for part in parts]))
        chosen = firsts[places if len(places) else [0]][:limit]
    return np.isin(units.numbers, units.numbers[chosen])


def strata(splits: Splits, share: float, groups: np.ndarray | None) -> np.ndarray:
    """A number for each training image, of each of which a split takes its share."""
    if splits.raw_labels is not None:
        least = math.ceil((1 if groups is None else 3) / share)  # whole groups fit small strata badly
        return splits.raw_labels.take(splits.train.entries).strata(least, groups)
    return np.zeros(len(splits.train), np.int64) if splits.train.labels is None else splits.train.labels


def fingerprint(splits: Splits) -> str | None:
    """The same for two runs only if they are scored on the same images, wherever those are mounted."""
    if (images := splits.stored_val or splits.val) is None:
        return None
    lines = lines_of(images)
    order = sorted(range(len(images)), key=lines.__getitem__)
    labels = []  # other targets depend on what their task fitted, which two runs need not share
    if splits.has_classes and images.labels is not None:
        labels = [splits.class_names[label] for label in images.labels[order] if label != NO_CLASS]
    pixels = []
    for place in sample_indices(len(order), _FINGERPRINTED):
        with suppress(UnreadableImage):
            pixels.append(hashlib.sha256(images.sample(order[place]).numpy().tobytes()).hexdigest())
    return digest_of_lines([*sorted(lines), *labels, *pixels])


def lines_of(images: ImageSet) -> list[str]:
    """As held_out.txt has them."""
    return [name.replace("\n", "\\n").replace("\r", "\\r") for name in images.lasting_names()]


def digest_of_lines(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="surrogateescape")).hexdigest()[:16]
