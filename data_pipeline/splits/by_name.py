"""A checkpoint that has no record knows its split by the names in held_out.txt. This finds those images."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.labels.rows import groups_of
from data_pipeline.splits.held_out import LIST, digest_of_lines, lines_of, strata
from data_pipeline.splits.selection import held_out_groups, held_out_indices, sample_indices
from util.errors import UsageError


def held_out_by_name(splits: Splits, run: dict[str, Any], listed: list[str] | None, is_own: bool) -> np.ndarray | None:
    """Which training images the run held out. None if this is other data than the run's own, or a copy of that."""
    names, options, lines = run["data"]["by_name"], run["args"], lines_of(splits.train)
    if listed and names["digest"] not in (None, digest_of_lines(listed)):
        listed = None  # a checkpoint that was copied may lie beside another run's list
    lines = _as_listed(lines, listed) if listed else lines
    alike = _alike(splits.train, lines, names["brightness"])
    if not (is_own or (alike and all(alike))):
        return None
    if not (listed or names["digest"] or (names["is_unknown"] and (splits.val is None or options["hold_out"]))):
        return np.zeros(len(lines), bool)
    if not listed:
        listed = [lines[index] for index in _drawn_again(splits, options, names["limit"])]
        if names["digest"] not in (None, digest_of_lines(listed)):
            raise UsageError(
                f"the checkpoint's split cannot be drawn again from this data, and its {LIST} is not beside it: "
                "copy that file from the run's folder, unchanged"
            )
    is_held = np.fromiter(map(set(listed).__contains__, lines), bool, len(lines))
    if not (all(alike) and is_held.any()):
        raise UsageError(
            f"the names in the checkpoint's {LIST} no longer stand for the images that it held out. Put the rows or "
            "files back as they were: once its run has been resumed for a step, they may change freely"
        )
    return is_held


def _drawn_again(splits: Splits, options: dict[str, Any], limit: int | None) -> list[int]:
    share, generator, count = options["val_share"], np.random.default_rng(options["split_seed"]), len(splits.train)
    groups = groups_of(splits.train.manifest, splits.train.entries) if options["group_column"] else None
    labels = strata(splits, share, groups).clip(min=0)
    if groups is not None:
        names, numbers = np.unique(groups.astype(str), return_inverse=True)
        places = np.argsort(generator.permutation(len(names)))[numbers]
        return held_out_groups(places, labels, min(share, (limit or count) / count)).tolist()
    order = generator.permutation(count)
    drawn = np.sort(order[held_out_indices(labels[order], share)])
    return drawn[sample_indices(len(drawn), limit or len(drawn))].tolist()


def _as_listed(lines: list[str], listed: list[str]) -> list[str]:
    """The same files are named from another folder when a table comes to list them, or no longer does."""
    wanted, first = set(listed), listed[0]
    for line in lines if wanted.isdisjoint(lines) else ():
        if line.endswith(f"/{first}") or first.endswith(f"/{line}"):
            removed, added = (line.removesuffix(first), "") if len(line) > len(first) else ("", first[: -len(line)])
            renamed = [added + each.removeprefix(removed) for each in lines]
            return renamed if 4 * len(wanted.intersection(renamed)) > len(wanted) else lines
    return lines


def _alike(images: ImageSet, lines: list[str], brightness: dict[str, float | None]) -> list[bool]:
    """For a few held-out names that `images` have: whether it is the same picture, perhaps resized or saved anew."""
    alike = []
    for index, line in enumerate(lines):
        if (then := brightness.get(line)) is not None:
            with suppress(UnreadableImage):
                now = images.read(index).double().mean().item() / (1 if images.is_high_bit_depth else 255)
                alike.append(math.isclose(then, now, rel_tol=0.01))
    return alike
