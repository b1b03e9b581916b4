"""Which of the splits that the data has are used, and for what."""

from collections.abc import Collection

import numpy as np

from data_pipeline.manifest import UNLISTED, Manifest
from data_pipeline.purpose import Account, Purpose
from util.errors import UsageError


def splits_to_use(found: Collection[str | None], where: object, scoring: bool) -> list[str | None]:
    """The training split and, if there is one, the held-out split; or the one to score. None has no name."""
    if scoring:
        return [next(split for split in ("val", "test", None, "train") if split in found)]
    if len(found) == 1:
        return list(found)
    if ("train" in found) == (None in found):
        named = ", ".join(sorted(split or "unnamed" for split in found))
        raise UsageError(f'{where} has the splits {named}. Mark all the training images, and only them, as "train".')
    return ["train" if "train" in found else None, "val" if "val" in found else "test"]


def rows_to_score(manifest: Manifest, where: str, names_train: bool, account: Account) -> np.ndarray:
    """Training images are scored only where the path is itself theirs."""
    [split] = splits_to_use(set(manifest.splits) - {UNLISTED}, where, scoring=True)
    if split == "train" and not names_train:
        raise UsageError(
            f"{where} has a training split, and no held-out split to score."
            " To score the training images, give their own folder or file as --data_path"
        )
    _count_unused(manifest, [split], account)
    return manifest.in_split(split)


def assign(
    manifest: Manifest, is_labelled: np.ndarray, purpose: Purpose, where: str, account: Account
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows train, and which are held out. Images that no table lists train if they can."""
    used = splits_to_use(set(manifest.splits) - {UNLISTED}, where, scoring=False)
    is_training, is_held = manifest.in_split(used[0]), np.zeros(len(manifest), bool)
    if used[1:]:
        is_held = manifest.in_split(used[1])
        if is_labelled[is_training].any() and not is_labelled[is_held].any():
            account.note(f"the {used.pop()} split of {where} is not used: unlike the training images, it has no labels")
            is_held[:] = False
    if purpose.uses_unlabelled or not purpose.needs_labels or is_labelled[manifest.in_split(UNLISTED)].any():
        is_training |= manifest.in_split(UNLISTED)
        used.append(UNLISTED)
    _count_unused(manifest, used, account)
    return (is_training | is_held, np.zeros_like(is_held)) if purpose.keeps_made_split else (is_training, is_held)


def _count_unused(manifest: Manifest, used: list[str | None], account: Account) -> None:
    for split in manifest.splits:
        if split not in used:
            rows, which = manifest.in_split(split), f"of the {split or 'unnamed'} split"
            account.leave_out(f"images {'that have no row in the table' if split == UNLISTED else which}", rows.sum())
            account.leave_out(f"masks {which}", (rows & manifest.has("mask")).sum())
