"""Which task a run has, and its images with that task's targets as their labels."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.labels.classes import require_same_classes
from data_pipeline.labels.values import NO_CLASS, class_name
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
    if task.label_kind == "classes":
        if stored and splits.class_names:
            splits = in_class_order(splits, task.names, stored.source, may_lack)
        require_classes(splits)
        return replace(splits, task=name, fitted=task.fitted)
    if (raw := splits.raw_labels) is None:
        raise UsageError(f"--task {name} needs labels, and {splits.description} has none. Is --label_column needed?")
    if not stored:
        task.fit(raw.take(splits.train.entries))
        if not task.names or len(set(task.names)) < len(task.names):
            raise UsageError(f"--task {name} needs a name of its own for each output, and has {list(task.names[:20])}")
    try:
        task.fitted = json.loads(json.dumps(task.fitted))  # just as a resumed run will find it
    except TypeError as error:
        raise UsageError(
            f'the task "{name}" may keep only numbers, text, lists and dicts in `fitted`: {error}'
        ) from None

    def relabelled(images: ImageSet) -> ImageSet:
        targets = np.asarray(task.targets(raw.take(images.entries)))
        if targets.shape[:1] != (len(images),):
            raise UsageError(f'the task "{name}" made targets of shape {targets.shape} for {len(images):,} images')
        return replace(images, labels=targets)

    return replace(splits.map(relabelled), class_names=task.names, raw_labels=None, task=name, fitted=task.fitted)


def require_classes(splits: Splits) -> None:
    if splits.train.labels is None or len(splits.class_names) < 2:
        found = f'only "{splits.class_names[0]}"' if splits.class_names else "no labels"
        raise UsageError(f"a classifier needs two classes or more, and {splits.description} has {found}")


def in_class_order(splits: Splits, expected: Sequence[str], source: str, may_lack: bool) -> Splits:
    """`splits` with labels that count in `expected`, the classes of `source`."""
    if splits.class_names == tuple(expected):
        return splits
    places = {class_name(name): place for place, name in enumerate(expected)}
    found = list(map(class_name, splits.class_names))
    if not set(found) <= places.keys() or (len(found) < len(expected) and not may_lack):
        require_same_classes(found, list(places), source)
    translation = np.array([*(places[name] for name in found), NO_CLASS])

    def relabelled(images: ImageSet) -> ImageSet:
        return replace(images, labels=None if images.labels is None else translation[images.labels])

    return replace(splits.map(relabelled), class_names=tuple(expected))
