"""Images that belong together, such as one patient's, and so on one side of a split."""

import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from util.errors import UsageError

_NO_GROUP = {"", "NA", "N/A", "<NA>", "NaN", "nan", "NULL", "null", "#N/A"}


def groups_from_text(values: Sequence[str], place_of: Callable[[int], str]) -> np.ndarray | None:
    """None if no image has a group. 7, 007 and 7.0 are one group, as are names that differ only in case."""
    if not any(values):
        return None
    if not _NO_GROUP.isdisjoint(values):
        first = next(index for index, value in enumerate(values) if value in _NO_GROUP)
        raise UsageError(f"{place_of(first)}: the group is missing. Fill it in, or leave out --group_column")
    spellings = {value: _one_spelling(value) for value in set(values)}
    return np.array([spellings[value] for value in values], object)


def _one_spelling(value: str) -> str:
    whole = value.removesuffix(".0")
    return (whole.lstrip("0") or "0") if whole.isdigit() else unicodedata.normalize("NFC", value).casefold()


def divided_groups(train: np.ndarray, val: np.ndarray) -> list[str]:
    """A warning, if there are groups on both sides."""
    if not (divided := set(train) & set(val)):
        return []
    images, names = sum(group in divided for group in val), ", ".join(f'"{name}"' for name in sorted(divided)[:5])
    return [
        f"{len(divided):,} group(s) of --group_column are in both splits, such as {names}. That flatters the figures "
        f"of {images:,} of the {len(val):,} held-out images. In a new run, --hold_out makes a split that divides none"
    ]


def held_out_groups(groups: np.ndarray, labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """The indices of whole groups that come near `share` of each class. Every class keeps a training image."""
    names, numbers = np.unique(groups.astype(str), return_inverse=True)
    if len(names) < 2:
        raise UsageError(f'every image is of the group "{names[0]}", so none can be held out: change --group_column')
    members = np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])
    makeup = [np.unique(labels[images], return_counts=True) for images in members]
    sizes = np.bincount(labels)
    held, is_taken = np.zeros_like(sizes), np.zeros(len(names), bool)

    def harm(group: int) -> float:
        """How much further from their share the classes would be with this group."""
        classes, counts = makeup[group]
        if is_taken[group] or (held[classes] + counts == sizes[classes]).any():
            return np.inf
        excess = held[classes] - share * sizes[classes]
        return float((((excess + counts) ** 2 - excess**2) / sizes[classes]).sum())

    def take(group: int) -> None:
        is_taken[group] = True
        held[makeup[group][0]] += makeup[group][1]

    order = np.random.default_rng(seed).permutation(len(names)).tolist()
    for group in order:
        if harm(group) < 0:
            take(group)
    for label in np.flatnonzero((held == 0) & (sizes > 0)):  # a rare class is scored too, where a group can be spared
        best = min(np.unique(numbers[labels == label]).tolist(), key=harm)
        if not held[label] and harm(best) < np.inf and (not held.any() or share * sizes[label] >= 0.5):
            take(best)
    if not held.any():
        raise UsageError(
            "no group can be held out, since each has all the images of a class. Is --group_column the labels' column?"
        )
    return np.flatnonzero(is_taken[numbers])
