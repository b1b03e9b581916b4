"""A split that a run makes is kept by the images' names, so that no later figure is partly of training images."""

import copy
import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.images import UnreadableImage
from data_pipeline.options import DataOptions
from data_pipeline.sources.groups import divided_groups, held_out_groups
from data_pipeline.sources.selection import held_out_indices, sample_indices
from util import misc
from util.calls import is_dataset, length_named
from util.errors import UsageError

LIST = "held_out.txt"
FINGERPRINTED = 16  # images whose pixels tell apart two sets with the same names


@dataclass(frozen=True)
class Origin:
    """What the checkpoint that a run resumes or scores knows of its data."""

    name: str
    options: dict[str, Any]
    record: dict[str, Any] | None  # from `record_of`; the first release kept none
    listed: list[str] | None  # the lines of the list beside it

    def trained_on(self, options: DataOptions) -> bool:
        """Whether the options name that data: in the same words, since a project may move, or at the same place."""
        if self.options.get("dataset", "auto") != options.dataset:
            return False
        then, now = self.options.get("data_path"), options.data_path
        if options.dataset != "auto" or then == now:
            return True
        return bool(then and now) and _resolved(now) in (_resolved(then), self.record and self.record["path"])

    def held_nothing_out(self, has_val: bool) -> bool:
        if self.record:
            return self.record["held_out"] is None
        return has_val and not self.options.get("hold_out")


def record_of(options: DataOptions, listed: list[str] | None, limit: int | None) -> dict[str, Any]:
    """A checkpoint's `data` entry."""
    return {"path": _resolved(options.data_path), "held_out": listed and _digest(listed), "limit": limit}


def make_split(
    splits: Splits, options: DataOptions, origin: Origin | None, limit: int | None
) -> tuple[ImageSet, ImageSet, list[str]]:
    """The training images, the held-out ones and their list: `origin`'s if it has one, and otherwise drawn."""
    images = splits.train
    if len(images) < 2:
        raise UsageError(f"{splits.description} holds {len(images)} image, which is too few to train on")
    lines = _lines(images)
    is_own = origin is not None and origin.trained_on(options)
    if origin and is_own and origin.held_nothing_out(splits.val is not None):
        raise UsageError(
            f"{origin.name} was trained on all the training images of {splits.description}, so none can be held out "
            "now: score it on other images, and leave out --hold_out"
        )
    listed = _still_there(origin, lines, is_own) if origin and origin.listed is not None else None
    if listed is None:
        settings: dict[str, Any] = {"val_share": options.val_share, "split_seed": options.split_seed}
        settings |= {name: origin.options[name] for name in settings if origin and name in origin.options}
        listed = [lines[index] for index in _draw(splits, settings["val_share"], settings["split_seed"], limit)]
        misc.say(f"held out: {len(listed):,} of the training images (--val_share {settings['val_share']})")
        if origin and origin.listed is None:
            _check_drawn_again(origin, listed, is_own)
    wanted = set(listed)
    is_held = np.fromiter((line in wanted for line in lines), bool, len(lines))
    if is_held.all():
        raise UsageError(f"every image of {splits.description} is held out, and none is left to train on")
    if splits.groups is not None:  # a list is kept even so, since the rest has been trained on
        for warning in divided_groups(splits.groups[~is_held], splits.groups[is_held]):
            misc.warn(warning)
    return images.subset(np.flatnonzero(~is_held)), images.subset(np.flatnonzero(is_held)), listed


def _draw(splits: Splits, share: float, seed: int, limit: int | None) -> np.ndarray:
    images = copy.copy(splits.train)
    if splits.raw_labels is not None and images.labels is not None:
        least = math.ceil((1 if splits.groups is None else 3) / share)  # whole groups fit small strata badly
        images.labels = splits.raw_labels.take(images.labels).strata(least, splits.groups)
    if splits.groups is not None:
        labels = np.zeros(len(images), np.int64) if images.labels is None else images.labels
        return held_out_groups(splits.groups, labels, min(share, (limit or len(images)) / len(images)), seed)
    drawn = held_out_indices(images, share, seed)
    return drawn[sample_indices(len(drawn), limit or len(drawn))]


def _still_there(origin: Origin, lines: list[str], is_own: bool) -> list[str] | None:
    """The whole list, so that a file that comes back is held out again. None if this is other data altogether."""
    assert origin.listed is not None
    found = len(set(origin.listed).intersection(lines))
    gone = len(set(origin.listed)) - found
    if not found:
        problem = f"none of the images in the {LIST} of {origin.name} is in this data"
        if is_own:
            raise UsageError(f"{problem}, so those that it was not trained on cannot be told: put them back")
        misc.warn(f"{problem}, so the split is new, and may hold images that it was trained on")
        return None
    misc.say(f"held out: {found:,} images, as the run's {LIST} lists them")
    if gone:
        misc.warn(f"{gone:,} of the images in {LIST} are gone. One that has only moved now counts as a training image")
    return origin.listed


def _check_drawn_again(origin: Origin, listed: list[str], is_own: bool) -> None:
    if origin.record is None:
        misc.warn(f"{origin.name} has no {LIST}: this is its split only if no file was added, moved or removed since")
    elif origin.record["held_out"] not in (None, _digest(listed)):
        problem = f"the data is not what {origin.name} was trained on, and its {LIST} is not beside it"
        if is_own:
            raise UsageError(f"{problem}: copy that file from the run's folder, or the split cannot be kept")
        misc.warn(f"{problem}, so the split is new, and may hold images that it was trained on")


def warn_of_training_images(images: ImageSet, origin: Origin) -> None:
    """For data that is scored whole, and may be a copy of the run's own."""
    if is_dataset(then := origin.options.get("data_path")):
        if origin.listed and len(images) >= length_named(str(then)):
            misc.warn(
                "these images are not those of the run's own Dataset, so all are scored. If they are the same under "
                "another transform, most were trained on: that Dataset itself has the held-out ones scored alone"
            )
        return
    tails = {tuple(line.split("/")[-2:]) for line in origin.listed or ()}
    if tails and len(images) > len(tails) and tails <= {tuple(line.split("/")[-2:]) for line in _lines(images)}:
        misc.warn(
            f"these files are named like the run's own. If they are a copy, most were trained on: "
            f"--data_path {origin.options.get('data_path')} scores the held-out ones alone"
        )


def fingerprint(splits: Splits) -> str | None:
    """The same for two runs only if they are scored on the same images, wherever those are mounted."""
    if (images := splits.stored_val or splits.val) is None:
        return None
    lines = _lines(images)
    order = sorted(range(len(images)), key=lines.__getitem__)
    labels = []  # other targets depend on what their task fitted, which two runs need not share
    if splits.has_classes and images.labels is not None:
        labels = [splits.class_names[label] for label in images.labels[order]]
    pixels = []
    for place in sample_indices(len(order), FINGERPRINTED):
        with suppress(UnreadableImage):
            pixels.append(hashlib.sha256(images.read(order[place]).numpy().tobytes()).hexdigest())
    return _digest([*sorted(lines), *labels, *pixels])


def _lines(images: ImageSet) -> list[str]:
    return [images.key(index).replace("\n", "\\n").replace("\r", "\\r") for index in range(len(images))]


def _digest(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="surrogateescape")).hexdigest()[:16]


def _resolved(path: str | None) -> str | None:
    return path if is_dataset(path) else path and str(Path(path).expanduser().resolve())
