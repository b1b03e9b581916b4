"""A split that a run makes is kept by the images' names, so that no later score is partly of training images."""

import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.labels.rows import divided_groups, groups_of
from data_pipeline.labels.values import NO_CLASS
from data_pipeline.options import DataOptions
from data_pipeline.splits.selection import held_out_groups, held_out_indices, sample_indices
from util import misc
from util.errors import UsageError
from util.given_data import Data, is_given, length_named

LIST = "held_out.txt"
_FINGERPRINTED = 16  # images whose pixels tell apart two sets with the same names


@dataclass(frozen=True)
class Origin:
    """What the checkpoint that a run resumes, scores or starts from knows of its data."""

    name: str
    options: dict[str, Any]
    record: dict[str, Any] | None  # from `record_of`; None where the run recorded nothing
    listed: list[str] | None  # the lines of the list beside it
    starts_new_run: bool = False  # which is warned where a resumed or scored one is refused

    def trained_on(self, options: DataOptions) -> bool:
        """Whether the options name that data: in the same words, since a project may move, or at the same place."""
        if self.options["dataset"] != options.dataset:
            return False
        then, now = self.options["data_path"], options.data_path and str(options.data_path)
        if options.dataset != "auto" or then == now:
            return True
        return bool(then and now) and _resolved(now) in (_resolved(then), self.record and self.record["path"])

    @property
    def made_a_split(self) -> bool:
        """For want of one in the data."""
        return bool(self.record and self.record["held_out"]) and not self.options["hold_out"]

    def held_nothing_out(self, has_val: bool) -> bool:
        if self.record:
            return self.record["held_out"] is None
        return has_val and not self.options["hold_out"]

    def refuse_or_warn(self, problem: str, way_out: str, is_own: bool) -> None:
        if is_own and not self.starts_new_run:
            raise UsageError(f"{problem}: {way_out}")
        misc.warn(f"{problem}, so the split is new, and may hold images that it was trained on")


class MadeSplit(NamedTuple):
    train: ImageSet
    val: ImageSet
    listed: list[str]
    record: dict[str, Any]  # what it adds to `record_of`


def record_of(options: DataOptions) -> dict[str, Any]:
    """A checkpoint's `data` entry."""
    return {"path": _resolved(options.data_path), "held_out": None, "limit": None}


def if_recorded(listed: list[str] | None, record: dict[str, Any] | None) -> list[str] | None:
    """A checkpoint that was copied may lie beside another run's list."""
    return listed if listed and (record is None or record["held_out"] == _digest(listed)) else None


def make_split(splits: Splits, options: DataOptions, origin: Origin | None, limit: int | None) -> MadeSplit:
    """`origin`'s split if it has one, and otherwise a new one, of `limit` images at most."""
    images = splits.train
    if len(images) < 2:
        raise UsageError(f"{splits.description} holds {len(images)} image, which is too few to train on")
    lines, groups = _lines(images), groups_of(images.manifest, images.entries)
    if origin and origin.listed and origin.trained_on(options):
        lines = _as_listed(lines, origin.listed)
    is_own = origin is not None and origin.trained_on(options)
    alike = _alike(images, lines, origin) if origin else []
    is_copy = origin and alike and all(alike) and set(origin.listed or ()).issubset(lines)
    if origin and origin.starts_new_run and not (is_own or is_copy):
        origin = None
    if origin and is_own and origin.held_nothing_out(splits.val is not None):
        problem = f"{origin.name} was trained on all the training images of {splits.description}"
        origin.refuse_or_warn(
            problem, "none can be held out now. Score it on other images, and leave out --hold_out", is_own
        )
        origin = None
    if origin:
        limit = origin.record["limit"] if origin.record else None
    listed = _still_there(origin, lines, is_own, alike) if origin and origin.listed else None
    if listed is None:
        settings: dict[str, Any] = {"val_share": options.val_share, "split_seed": options.split_seed}
        settings |= {name: origin.options[name] for name in settings if origin}
        drawn = _draw(splits, groups, settings["val_share"], settings["split_seed"], limit)
        listed = [lines[index] for index in drawn.tolist()]
        misc.say(f"held out: {len(listed):,} of the training images (--val_share {settings['val_share']})")
        if origin and origin.listed is None:
            _check_drawn_again(origin, listed, is_own, alike)
    is_held = np.fromiter(map(set(listed).__contains__, lines), bool, len(lines))
    if is_held.all():
        raise UsageError(f"every image of {splits.description} is held out, and none is left to train on")
    # A list is kept even if it divides groups, since the rest has been trained on.
    if groups is not None and (warning := divided_groups(groups[~is_held], groups[is_held])):
        misc.warn(warning)
    held, digest, before = np.flatnonzero(is_held), _digest(listed), (origin and origin.record) or {}
    # The first start's values stay, so that every later one is warned of a change.
    brightness = before.get("brightness") if before.get("held_out") == digest else None
    record = {"held_out": digest, "limit": limit, "brightness": brightness}
    return MadeSplit(images.subset(np.flatnonzero(~is_held)), images.subset(held), listed, record)


def complete(record: dict[str, Any], held: ImageSet) -> None:
    """Notes how a few held-out images look. It comes after caching, so that a cached run decodes nothing."""
    if record["held_out"] and not record.get("brightness"):
        few = held.subset(np.unique(np.linspace(0, len(held) - 1, _FINGERPRINTED).astype(int)))
        record["brightness"] = {line: _brightness(few, index) for index, line in enumerate(_lines(few))}


def needs_split(splits: Splits, options: DataOptions) -> bool:
    return splits.val is None or options.hold_out


def _draw(splits: Splits, groups: np.ndarray | None, share: float, seed: int, limit: int | None) -> np.ndarray:
    images = splits.train
    labels = np.zeros(len(images), np.int64) if images.labels is None else images.labels
    if splits.raw_labels is not None:
        least = math.ceil((1 if groups is None else 3) / share)  # whole groups fit small strata badly
        labels = splits.raw_labels.take(images.entries).strata(least, groups)
    if groups is not None:
        labels = np.where(labels == NO_CLASS, labels.max() + 1, labels)
        return held_out_groups(groups, labels, min(share, (limit or len(images)) / len(images)), seed)
    # Unlabelled images are drawn apart, so that pretraining holds out the labelled ones that fine-tuning will.
    parts = [np.flatnonzero(is_part) for is_part in (labels != NO_CLASS, labels == NO_CLASS) if is_part.any()]
    drawn = np.sort(np.concatenate([part[held_out_indices(labels[part], share, seed)] for part in parts]))
    drawn = drawn if len(drawn) else parts[0][:1]
    return drawn[sample_indices(len(drawn), limit or len(drawn))]


def _as_listed(lines: list[str], listed: list[str]) -> list[str]:
    """The same files are named from another folder when a table comes to list them, or no longer does."""
    wanted = set(listed)
    if not wanted.isdisjoint(lines):
        return lines
    first = listed[0]
    for line in lines:
        if line.endswith(f"/{first}") or first.endswith(f"/{line}"):
            removed, added = (
                line.removesuffix(first) * (len(line) > len(first)),
                first.removesuffix(line) * (len(first) > len(line)),
            )
            renamed = [added + each.removeprefix(removed) for each in lines]
            return renamed if 4 * len(wanted.intersection(renamed)) > len(wanted) else lines
    return lines


def _still_there(origin: Origin, lines: list[str], is_own: bool, alike: list[bool]) -> list[str] | None:
    """The whole list, so that a file that comes back is held out again. None if this is other data altogether."""
    listed = set(origin.listed or ())
    found = len(listed.intersection(lines))
    if not found:
        problem = f"none of the images in the {LIST} of {origin.name} is in this data"
        origin.refuse_or_warn(problem, "put them back, or those that it was not trained on cannot be told", is_own)
        return None
    misc.say(f"held out: {found:,} images, as the {LIST} of {origin.name} lists them, whatever --split_seed says")
    if gone := len(listed) - found:
        misc.warn(f"{gone:,} of the images in {LIST} are gone. One that has only moved now counts as a training image")
    _warn_if_renumbered(origin, alike)
    return origin.listed


def _check_drawn_again(origin: Origin, listed: list[str], is_own: bool, alike: list[bool]) -> None:
    if origin.record is None:
        misc.warn(f"{origin.name} has no {LIST}: this is its split only if no file was added, moved or removed since")
    elif origin.record["held_out"] not in (None, _digest(listed)):
        problem = f"the split of {origin.name} cannot be drawn again from this data, and its {LIST} is not beside it"
        origin.refuse_or_warn(problem, "copy that file from the run's folder, unchanged", is_own)
    else:
        _warn_if_renumbered(origin, alike)


def _warn_if_renumbered(origin: Origin, alike: list[bool]) -> None:
    if not all(alike):
        misc.warn(
            f"{alike.count(False)} of {len(alike)} held-out images that were checked are not the pictures that "
            f"{origin.name} held out under these names. If rows or files were renumbered, they may have been trained on"
        )


def _alike(images: ImageSet, lines: list[str], origin: Origin) -> list[bool]:
    """For a few held-out names that `images` have: whether it is the same picture, perhaps resized or saved anew."""
    then = (origin.record or {}).get("brightness", {})
    pairs = [(then[line], _brightness(images, index)) for index, line in enumerate(lines) if line in then]
    return [math.isclose(*pair, rel_tol=0.01) for pair in pairs if None not in pair]


def _brightness(images: ImageSet, index: int) -> Any:
    try:
        return images.read(index).double().mean().item() / (1 if images.is_high_bit_depth else 255)
    except UnreadableImage:
        return None


def warn_of_training_images(images: ImageSet, origin: Origin) -> None:
    """For data that is scored whole, and may be a copy of the run's own."""
    if is_given(then := origin.options["data_path"]):
        if origin.listed and len(images) >= length_named(str(then)):
            misc.warn(
                "these images are not those of the run's own Dataset, so all are scored. If they are the same under "
                "another transform, most were trained on: that Dataset itself has the held-out ones scored alone"
            )
        return
    tails = {tuple(line.split("/")[-2:]) for line in origin.listed or ()}
    lines = _lines(images) if tails else []
    shared, alike = tails.intersection(tuple(line.split("/")[-2:]) for line in lines), _alike(images, lines, origin)
    if len(images) > len(shared) > len(tails) / 2 and 2 * sum(alike) >= len(alike):
        misc.warn(
            f"these files are named like the run's own. If they are a copy, most were trained on: "
            f"--data_path {origin.options['data_path']} scores the held-out ones alone"
        )


def fingerprint(splits: Splits) -> str | None:
    """The same for two runs only if they are scored on the same images, wherever those are mounted."""
    if (images := splits.stored_val or splits.val) is None:
        return None
    lines = _lines(images)
    order = sorted(range(len(images)), key=lines.__getitem__)
    labels = []  # other targets depend on what their task fitted, which two runs need not share
    if splits.has_classes and images.labels is not None:
        labels = [splits.class_names[label] for label in images.labels[order] if label != NO_CLASS]
    pixels = []
    for place in sample_indices(len(order), _FINGERPRINTED):
        with suppress(UnreadableImage):
            pixels.append(hashlib.sha256(images.read(order[place]).numpy().tobytes()).hexdigest())
    return _digest([*sorted(lines), *labels, *pixels])


def _lines(images: ImageSet) -> list[str]:
    return [key.replace("\n", "\\n").replace("\r", "\\r") for key in images.lasting_names()]


def _digest(lines: list[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="surrogateescape")).hexdigest()[:16]


def _resolved(path: Data | None) -> str | None:
    if not path:
        return None
    return str(path if is_given(path) else Path(str(path)).expanduser().resolve())
