"""What a run says before its first step, so that a user can see at once whether it read the data as meant."""

from typing import Any

import numpy as np

from data_pipeline.image_set import Splits
from data_pipeline.labels.values import NO_CLASS
from data_pipeline.names import some
from training.batching import Batches
from util import misc
from util.text import printable

_LISTED_CLASSES = 20


def opening_lines(splits: Splits, model: Any, batches: Batches, rates: str, precision: str) -> str:
    shape = (model.config.in_chans, *model.config.input_size)
    held_out = f" and {len(splits.val):,} held-out" if splits.val else ""
    counts = (
        f"{len(splits.train):,} images"
        if splits.val is splits.train
        else f"{len(splits.train):,} training{held_out} images"
    )
    classes = f", {len(splits.class_names)} classes" if splits.has_classes else ""
    name, millions = type(model).__name__.removeprefix("FSDP"), sum(p.numel() for p in model.parameters()) / 1e6
    return (
        f"devices: {misc.backend().describe()}, {precision}\n"
        f"data: {printable(splits.description)}, {counts}{classes}\n"
        f"{labels_line(splits)}"
        f"model: {name}, {millions:.2f} M parameters, images of {'×'.join(map(str, shape))}\n"
        f"batch: {batches}\n"
        f"learning rate: {rates}"
    )


def labels_line(splits: Splits) -> str:
    if not splits.class_names or (labels := splits.train.labels) is None:
        return ""
    if not splits.has_classes:
        names = list(map(printable, splits.class_names))
        if labels.dtype == bool and labels.shape[1:] == (len(names),):
            names = [f"{name} {count:,}" for name, count in zip(names, labels.sum(axis=0), strict=True)]
        source = printable(splits.label_source or splits.description)
        return f"{splits.task}, from {source}: {some(names, _LISTED_CLASSES)}\n"
    counts = np.bincount(labels[labels != NO_CLASS], minlength=len(splits.class_names))
    listed = ", ".join(
        f"{printable(name)} {count:,}"
        for name, count in zip(splits.class_names[:_LISTED_CLASSES], counts, strict=False)
    )
    if len(rest := counts[_LISTED_CLASSES:]):
        listed += f", and {len(rest):,} more of {rest.min():,} to {rest.max():,} images"
    source = f", from {printable(splits.label_source)}" if splits.label_source else ""
    return f"classes{source}: {listed}\n"
