"""The images that `fit` and `suggest` work on, with or without labels."""

from dataclasses import dataclass, replace

import numpy as np

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.labels.rows import groups_of
from data_pipeline.loading.ready import few_training_images
from data_pipeline.normalisation import check_scale, normalised_if_float
from data_pipeline.purpose import Purpose
from data_pipeline.views import Size
from models import ModelCard
from models.record import Record
from recipes.few_labels.labels import Labels, with_folds
from recipes.few_labels.options import PUBLIC, FitOptions
from training.data import open_identified, show, split_for_training
from training.history import read_histories, record_of
from training.labels import with_targets
from training.statistics import choose_card
from training.tasks import TASKS, Task
from util import misc
from util.errors import UsageError

MAX_SIDE = 224
MAX_IMAGES = 100_000
_MAX_SCORES = 2 * 10**7  # images × classes


@dataclass(frozen=True)
class Pool:
    """Distinct images in the order of their digests, which is a random one that no label or row order changes."""

    images: ImageSet
    digests: np.ndarray
    groups: np.ndarray
    labels: Labels
    task: Task
    card: ModelCard
    size: Size  # at which the model takes them
    splits: Splits  # as they were opened, with the held-out images if there are any
    record: Record  # of the user's checkpoints

    def __len__(self) -> int:
        return len(self.digests)

    @property
    def capacity(self) -> int:
        """The most images that are used."""
        return min(len(self), MAX_IMAGES, max(len(self.labels), _MAX_SCORES // self.labels.targets.shape[1]))


def open_with_unlabelled(options: FitOptions) -> Splits:
    kind = TASKS[options.task or "single"].label_kind
    purpose = Purpose(kind, options.in_chans, options.full_precision, is_task_named=options.task is not None)
    return open_identified(options, replace(purpose, uses_unlabelled=True))


def make_pool(opened: Splits, options: FitOptions, needs_labels: bool = True) -> Pool:
    show(opened.account)
    sources = [*options.checkpoint, *(source for source in options.public if source not in PUBLIC)]
    records = [record_of(each, opened, options) for each in read_histories(sources)]
    record, has_labels = Record.merged(records), bool(opened.class_names or opened.raw_labels)
    labelled = _labelled(opened, options, record, needs_labels) if has_labels or needs_labels else None
    splits = labelled or replace(opened, train=opened.train.subset(np.arange(0)), val=None)

    is_held = np.isin(opened.digests_of(opened.train), splits.digests_of(splits.val) if splits.val else [])
    taught, taught_digests = splits.train, splits.digests_of(splits.train)
    # A labelled copy of an image stands for all its copies.
    entries = np.r_[taught.entries, opened.train.entries[~is_held]]
    digests, firsts = np.unique(opened.digests[entries], return_index=True)
    images = replace(opened.train.subset(np.searchsorted(opened.train.entries, entries[firsts])), labels=None)
    if len(images) < 2:
        raise UsageError(f"{opened.description} holds only one picture, which is too few to learn from")
    names = groups_of(images.manifest, images.entries)
    groups = np.arange(len(images)) if names is None else np.unique(names, return_inverse=True)[1]

    task = TASKS[splits.task](splits.class_names, splits.fitted)
    rows = np.flatnonzero(firsts < len(taught))
    targets = _as_rows(taught.labels, task) if len(rows) else np.zeros((0, 1), np.float32)
    if (differs := (targets != targets[firsts[np.searchsorted(digests, taught_digests)]]).any(axis=1)).any():
        copy = int(differs.argmax())
        original = taught.name(int((taught_digests == taught_digests[copy]).argmax()))
        misc.warn(f"{taught.name(copy)} is the same picture as {original}, under another label. The first one counts")
    labels = Labels(task.label_kind, rows, targets[firsts[rows]], groups[rows], np.zeros(len(rows), np.int64))
    if len(labels) > MAX_IMAGES:
        raise UsageError(
            f"{len(labels):,} labels are past the limit of {MAX_IMAGES:,}: use finetune, or --train_images"
        )
    if len(labels):
        labels = with_folds(labels, _may_score(digests[rows], record, options, needs_labels), options.seed)

    card = choose_card(options, images, None, is_fixed=False)
    card = replace(card, class_names=task.names, task=splits.task, fitted=task.fitted)
    if splits.val is not None:
        if card.full_precision:
            check_scale(splits.val, card.mean, card.std, "the training images")
        splits = replace(splits, val=normalised_if_float(splits.val, card.mean, card.std), stored_val=splits.val)
    images = normalised_if_float(images, card.mean, card.std)
    return Pool(images, digests, groups, labels, task, card, _input_size(images), splits, record)


def _labelled(opened: Splits, options: FitOptions, record: Record, needs_labels: bool) -> Splits:
    """With the held-out images and the `--train_images` that any recipe would choose."""
    splits, name = opened.only_labelled(), options.task or "single"
    if not (splits.class_names or splits.raw_labels):
        raise UsageError(
            f"no image of {opened.description} has a label. `suggest` writes a table of those that are worth one: "
            "fill in its column of labels, and give that table as --data_path"
        )
    if not needs_labels:  # one class is a start too
        splits = replace(splits, val=None)
        return splits if splits.has_classes else with_targets(splits, name, None, may_lack=False)
    if splits.val is not None or options.hold_out:
        others = [record_of(each, opened, options) for each in read_histories(options.split_from)]
        splits = split_for_training(splits, options, Record.merged([record, *others]), Purpose("classes"))
    splits = with_targets(splits, name, None, may_lack=False)
    if options.train_images:
        return replace(splits, train=few_training_images(splits, options.train_images, options.seed))
    return splits


def _as_rows(labels: np.ndarray | None, task: Task) -> np.ndarray:
    assert labels is not None
    if task.label_kind != "classes":
        return labels.astype(np.float32)
    one_hot = np.zeros((len(labels), len(task.names)), np.float32)
    one_hot[np.arange(len(labels)), labels] = 1
    return one_hot


def _may_score(digests: np.ndarray, record: Record, options: FitOptions, must_score: bool) -> np.ndarray:
    """Features that have learnt an image's label would flatter its score."""
    is_new = ~np.isin(digests, record.labelled) | options.score_training_images
    if must_score and not is_new.any():
        raise UsageError(
            "--checkpoint has learnt the labels of all these images, so none could test it. Give the weights that it "
            "began from or, if a flattering score will do, --score_training_images"
        )
    if must_score and not is_new.all():
        misc.say(f"not scored: {(~is_new).sum():,} (labels that --checkpoint has learnt)")
    return is_new


def _input_size(images: ImageSet) -> Size:
    """Small images of one size as they are, and others as a square."""
    sizes = []
    for index in range(len(images)):
        try:
            sizes.append(tuple(images.read(index, at_least=(2 * MAX_SIDE, 2 * MAX_SIDE)).shape[1:]))
        except UnreadableImage:  # which is reported as it is encoded
            continue
        if len(sizes) == 16:
            break
    if len(set(sizes)) == 1 and max(sizes[0]) <= MAX_SIDE:
        return sizes[0][0], sizes[0][1]
    side = min(MAX_SIDE, int(np.median([min(size) for size in sizes] or MAX_SIDE)))
    return side, side
