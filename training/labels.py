"""Which task a run has, and its images with that task's targets as their labels."""

import copy
import json
from dataclasses import replace

import numpy as np

from data_pipeline.classes import in_class_order
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.raw_labels import RawLabels
from data_pipeline.splits import require_classes
from models.formats.weights import Weights
from models.segmenter import SegmenterConfig
from training.tasks import TASKS, task_of
from util.errors import UsageError


def choose_task(asked: str | None, fixed: Weights | None) -> str:
    """`fixed` are weights that are resumed or scored, whose head is for one task."""
    if fixed is None or not getattr(fixed.config, "nb_classes", 0):
        return asked or "single"
    if isinstance(fixed.config, SegmenterConfig):
        raise UsageError(f"{fixed.source} segments images: resume or score it with main_segment.py")
    if asked not in (None, fixed.card.task):
        raise UsageError(f"--task {asked} contradicts {fixed.source}, whose task is {fixed.card.task}: leave it out")
    TASKS.find(fixed.card.task, fixed.source)
    return fixed.card.task


def with_targets(splits: Splits, name: str, fixed: Weights | None, may_lack: bool) -> Splits:
    """Only a new run fits its task. `may_lack` lets the data have fewer classes than the `fixed` weights."""
    stored = fixed if fixed and fixed.card.class_names else None
    task = task_of(stored) if stored else TASKS[name]()
    if task.reads_classes:
        if stored and splits.class_names:
            splits = in_class_order(splits, task.names, stored.source, may_lack)
        require_classes(splits)
        return replace(splits, task=name, fitted=task.fitted)
    if splits.train.labels is None or splits.held_out.labels is None:
        raise UsageError(f"--task {name} needs labels, and {splits.description} has none. Is --label_column needed?")
    if not stored:
        task.fit(_raw_labels(splits, splits.train))
        if not task.names or len(set(task.names)) < len(task.names):
            raise UsageError(f"--task {name} needs a name of its own for each output, and has {list(task.names[:20])}")
    try:
        task.fitted = json.loads(json.dumps(task.fitted))  # just as a resumed run will find it
    except TypeError as error:
        raise UsageError(
            f'the task "{name}" may keep only numbers, text, lists and dicts in `fitted`: {error}'
        ) from None

    def relabelled(images: ImageSet) -> ImageSet:
        targets, images = np.asarray(task.targets(_raw_labels(splits, images))), copy.copy(images)
        if targets.shape[:1] != (len(images),):
            raise UsageError(f'the task "{name}" made targets of shape {targets.shape} for {len(images):,} images')
        images.labels = targets
        return images

    train = relabelled(splits.train)
    val = train if splits.val is splits.train else relabelled(splits.held_out)
    return replace(splits, train=train, val=val, class_names=task.names, raw_labels=None, task=name, fitted=task.fitted)


def _raw_labels(splits: Splits, images: ImageSet) -> RawLabels:
    assert splits.raw_labels is not None and images.labels is not None
    return splits.raw_labels.take(images.labels)
