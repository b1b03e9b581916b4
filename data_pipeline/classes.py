"""Matching a data set's classes with a checkpoint's, by name."""

import copy
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.sources.labels import printable
from util.errors import UsageError, did_you_mean


def in_class_order(splits: Splits, expected: Sequence[str], source: str, may_lack: bool) -> Splits:
    """`splits` with labels that count in `expected`, the classes of `source`."""
    if splits.class_names == tuple(expected):
        return splits
    places = {_plain(name): place for place, name in enumerate(expected)}
    found = list(map(_plain, splits.class_names))
    if not set(found) <= places.keys() or (len(found) < len(expected) and not may_lack):
        require_same_classes(found, list(places), source)
    translation = np.array([places[name] for name in found])

    def relabelled(images: ImageSet) -> ImageSet:
        images = copy.copy(images)
        images.labels = None if images.labels is None else translation[images.labels]
        return images

    train = relabelled(splits.train)
    val = None if splits.val is None else train if splits.val is splits.train else relabelled(splits.val)
    return replace(splits, train=train, val=val, class_names=tuple(expected))


def require_same_classes(found: Sequence[str], expected: Sequence[str], source: str) -> None:
    found, expected = list(map(_plain, found)), list(map(_plain, expected))
    if found == expected:
        return
    found_set, expected_set = set(found), set(expected)
    extra = [name for name in found if name not in expected_set]
    missing = [name for name in expected if name not in found_set]
    if extra:
        difference = f"the data has {_quoted(extra)}, which it lacks.{did_you_mean(extra[0], missing)}"
    else:
        difference = f"the data lacks {_quoted(missing)}" if missing else "they are in another order"
    raise UsageError(f"the classes are not those of {source}: {difference}")


def _plain(name: str) -> str:
    """macOS spells an accented folder name in another form than a table does."""
    return unicodedata.normalize("NFC", printable(name))


def _quoted(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")
