"""Keeps the images that are scored apart from those that are, or have been, trained on."""

from dataclasses import replace

import numpy as np

from data_pipeline.image_set import Splits
from data_pipeline.labels.values import NO_CLASS
from models.record import Record
from util import misc
from util.errors import UsageError

_WAY_OUT = "Give other images to score or, if that is what you want to measure, give --score_training_images"


def without_copies(splits: Splits) -> Splits:
    """Training images that the data's held-out split has too leave training."""
    is_copy = np.isin(splits.digests_of(splits.train), splits.digests_of(splits.held_out))
    if is_copy.all():
        raise UsageError(f"every training image of {splits.description} is among its held-out ones too. {_WAY_OUT}")
    if is_copy.any():
        example = splits.train.name(int(np.argmax(is_copy)))
        misc.say(f"not used: {is_copy.sum():,} (training images that are held out too, such as {example})")
        return replace(splits, train=splits.train.subset(np.flatnonzero(~is_copy)))
    return splits


def without_learnt(splits: Splits, record: Record, needs_labels: bool) -> Splits:
    """Held-out images whose labels the weights have seen are not scored, or at least not against those labels."""
    val = splits.held_out
    if not (is_learnt := np.isin(splits.digests_of(val), record.labelled)).any():
        return splits
    if not needs_labels:
        val = val if val.labels is None else replace(val, labels=np.where(is_learnt, NO_CLASS, val.labels))
    elif is_learnt.all():
        raise UsageError(f"the weights were trained on all the images to score in {splits.description}. {_WAY_OUT}")
    else:
        misc.say(f"not used: {is_learnt.sum():,} (images to score whose labels the weights were trained on)")
        val = val.subset(np.flatnonzero(~is_learnt))
    return replace(splits, train=val if splits.train is splits.val else splits.train, val=val)


def count_seen(splits: Splits, record: Record) -> dict[str, int]:
    """Of the held-out images, for results.json."""
    digests = splits.digests_of(splits.held_out)
    sets = {"seen_with_labels": record.labelled, "seen_without_labels": record.unlabelled}
    return {name: int(np.isin(digests, seen).sum()) for name, seen in sets.items()}
