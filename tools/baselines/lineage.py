"""A checkpoint's history: the runs that made it, their time, and the images that they were trained on."""

import hashlib
import io
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, replace

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.ready import few_training_images
from data_pipeline.opening import open_here
from data_pipeline.options import DataOptions
from data_pipeline.purpose import Purpose
from data_pipeline.splits.held_out import Origin, if_recorded, make_split, needs_split
from data_pipeline.splits.selection import sample_indices
from models import ModelError
from models.formats.remote import as_path
from models.loading import open_source as open_checkpoint
from models.loading import read_weights
from training.data import list_beside
from training.resuming import saved_options
from util.options import specs

MAX_RUNS = 8
_MAX_COMPARED = 20_000  # training images that are read, to find copies of held-out ones under other names
_STARTS = ("init", "finetune", "teacher")


@dataclass(frozen=True)
class Stage:
    """One of our runs."""

    origin: Origin
    spent: dict[str, float] | None  # seconds, by hardware
    had_labels: bool


@dataclass(frozen=True)
class Lineage:
    digest: str  # of the weights
    stages: list[Stage]  # the checkpoint's own run, then the one that it began from, and so on
    outside: str | None  # the weights where the trail ends, if it does not end at random ones

    @property
    def spent(self) -> dict[str, float] | None:
        if not self.stages or any(stage.spent is None for stage in self.stages):
            return None
        total = Counter[str]()
        for stage in self.stages:
            total.update(stage.spent)
        return dict(total)


def lineage_of(checkpoint: str) -> Lineage:
    weights, digest = read_weights(checkpoint, {"decoder_num_heads": 1, "for_classifier": True}), hashlib.sha256()
    for value in weights.state.values():
        digest.update(value.float().numpy().tobytes())
    stages: list[Stage] = []
    source: str | None = weights.source
    while source and len(stages) < MAX_RUNS and (stage := _stage(source, is_named=not stages)):
        stages.append(stage)
        options = stage.origin.options
        source = None if options.get("random_weights") else next(filter(None, map(options.get, _STARTS)), None)
    return Lineage(digest.hexdigest(), stages, source)


def _stage(source: str, is_named: bool) -> Stage | None:
    """Only what the user has named is fetched: a checkpoint cannot send this program to a server."""
    if not is_named and (as_path(source).protocol or not os.path.exists(source)):  # noqa: PTH110
        return None
    try:
        content = open_checkpoint(source)
    except ModelError:
        return None
    if not isinstance(content, dict) or "recipe" not in content:
        return None
    record = content["data"]
    origin = Origin(source, saved_options(content), record, if_recorded(list_beside(source), record))
    return Stage(origin, content["spent"], had_labels=bool(content["architecture"].get("nb_classes")))


def seen_by(stage: Stage, held_out: ImageSet, ours: DataOptions) -> tuple[int, bool]:
    """How many of `held_out` the run trained on, and whether every copy under another name would have been found."""
    trained = _training_images(stage, held_out.channels, held_out.is_high_bit_depth, ours)
    names = (
        {os.path.realpath(trained.name(index)) for index in range(len(trained))} if trained.store.is_encoded else set()
    )
    is_complete = len(trained) <= _MAX_COMPARED or not trained.store.is_encoded
    compared = range(len(trained)) if is_complete else sample_indices(len(trained), _MAX_COMPARED).tolist()
    pixels = set(_digests(trained, compared)) - {None}
    found = _digests(held_out, range(len(held_out)))
    seen = [digest in pixels or os.path.realpath(held_out.name(index)) in names for index, digest in enumerate(found)]
    return sum(seen), is_complete


def _training_images(stage: Stage, channels: int, is_high_bit_depth: bool, ours: DataOptions) -> ImageSet:
    """As the run chose them. Raises `UsageError` if its data is not there."""
    origin, saved = stage.origin, stage.origin.options
    options = DataOptions(**{name: saved[name] for name in specs(DataOptions)})
    if origin.trained_on(ours):
        options = replace(options, data_path=ours.data_path)
    elif origin.record and origin.record["path"]:  # a relative path was relative to where the run was started
        options = replace(options, data_path=origin.record["path"])
    purpose = Purpose("optional", channels, is_high_bit_depth, is_resumed=True, keeps_made_split=origin.made_a_split)
    splits = open_here(replace(options, ignore_exif=ours.ignore_exif, val_data=None), purpose)
    splits = splits.only_labelled() if stage.had_labels else splits
    images = splits.train
    if needs_split(splits, options) and not options.val_data and not origin.held_nothing_out(splits.val is not None):
        with redirect_stdout(io.StringIO()):
            images = make_split(splits, options, origin, None).train
    if options.train_images and saved.get("task") in (None, "single"):
        images = few_training_images(replace(splits, train=images), options.train_images, saved["seed"])
    return images


def _digests(images: ImageSet, indices: range | list[int]) -> Iterator[bytes | None]:
    for index in indices:
        try:
            yield hashlib.blake2b(images.read(index).numpy().tobytes(), digest_size=16).digest()
        except UnreadableImage:
            yield None
