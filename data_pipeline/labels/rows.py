"""Which rows of a manifest have labels, and what becomes of an image that has several rows."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_pipeline import arrow
from data_pipeline.labels.values import MISSING, class_name, flag_of
from data_pipeline.manifest import UNLISTED, Manifest
from data_pipeline.names import HELD_OUT, is_placeholder, names_unlabelled, some
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Account, Purpose
from util.errors import UsageError

_ALONE = "No group: "  # which no case-folded name begins with


def without_repeats(manifest: Manifest, purpose: Purpose, account: Account) -> Manifest:
    """A made split could put two rows of one image on either side. Where a task takes a list, labels are gathered."""
    images = manifest.numbers("row") * len(manifest.stores) + manifest.numbers("store")
    _, firsts, which = np.unique(images, return_index=True, return_inverse=True)
    if len(firsts) == len(manifest):
        return manifest
    repeats, columns = np.flatnonzero(firsts[which] != np.arange(len(manifest))), manifest.label_columns
    originals, gathered = firsts[which[repeats]], defaultdict[int, list[str]](list)
    compared = [manifest.column("split"), manifest.column("mask"), *columns]
    pairs = [
        zip(column.take(repeats).to_pylist(), column.take(originals).to_pylist(), strict=True) for column in compared
    ]
    for row, first, (split, its_split), *cells in zip(repeats.tolist(), originals.tolist(), *pairs, strict=True):
        if split != its_split:
            raise UsageError(
                f"{manifest.place(row)}: {manifest.describe(row)} is in the {split} split, and in another too "
                f"({manifest.place(first)}). Delete one row."
            )
        if not (differing := [pair for pair in cells if class_name(pair[0] or "") != class_name(pair[1] or "")]):
            continue
        if purpose.labels in ("sets", "values") and len(columns) == 1:
            gathered[first] += differing[0][::-1]
        else:
            one, other = (class_name(cell or "") for cell in differing[0])
            raise UsageError(
                f'{manifest.place(row)}: {manifest.describe(row)} is labelled "{one}", and "{other}" too '
                f"({manifest.place(first)}). Delete one row or, if an image has several labels, give --task multilabel"
            )
    if gathered:
        labels = columns[0].to_pylist()
        for row, names in gathered.items():
            labels[row] = str(list(dict.fromkeys(filter(None, names))))
        manifest = manifest.with_labels([arrow.texts(labels)], manifest.labels)
    else:
        account.note(
            f"ignored {len(repeats):,} row(s) that repeat an earlier image, such as {manifest.place(repeats[0])}"
        )
    return manifest.take(np.sort(firsts))


def labelled_rows(
    manifest: Manifest, options: SourceOptions, purpose: Purpose, account: Account
) -> tuple[Manifest, np.ndarray]:
    """The manifest with its blanks filled in, where they mean "no", and which of its rows then have labels."""
    if purpose.labels == "masks":
        return manifest, manifest.has("mask")
    if not (columns := manifest.label_columns):
        return manifest, np.zeros(len(manifest), bool)
    known = {*map(class_name, purpose.card.class_names)} if purpose.card else set[str]()
    is_missing = np.stack([_is_missing(column, manifest, known, options.lenient_data) for column in columns], axis=1)
    if purpose.labels == "classes" and len(columns) == 1:
        is_missing[_placeholders(manifest, known, purpose.scoring)] = True
    if purpose.labels in ("sets", "values"):
        account.used_options.add("blank")
        if options.blank == "negative" or (purpose.labels == "sets" and not options.blank):
            return _with_negatives(manifest, is_missing, options.blank is not None, purpose)
    return manifest, np.logical_not(is_missing.any(axis=1))


def _is_missing(column: pa.Array, manifest: Manifest, known: Collection[str], as_written: bool) -> np.ndarray:
    if column.type != arrow.TEXT:
        return arrow.to_numpy(pc.is_null(column, nan_is_null=True))

    def is_missing(text: str | None) -> bool:
        if not text or as_written or text in known:
            return not text
        return (text in MISSING and text not in classes) or ("unlabel" in text.lower() and names_unlabelled(text))

    (texts, places), classes = arrow.distinct(column), set(manifest.labels.classes)
    return np.fromiter(map(is_missing, texts), bool, len(texts))[places]


def _placeholders(manifest: Manifest, known: Collection[str], scoring: bool) -> np.ndarray:
    """A held-out split whose only label names no class, as in test/unknown/."""
    found, [column] = np.zeros(len(manifest), bool), manifest.label_columns
    for split in manifest.splits if scoring else set(manifest.splits) & set(HELD_OUT):
        names = column.filter(rows := manifest.in_split(split)).drop_null().unique().to_pylist()
        if len(names) == 1 and is_placeholder(class_name(names[0])) and names[0] not in known:
            found |= rows & (names[0] not in column.filter(~rows).unique().to_pylist() or scoring)
    return found


def _with_negatives(
    manifest: Manifest, is_missing: np.ndarray, is_asked: bool, purpose: Purpose
) -> tuple[Manifest, np.ndarray]:
    columns, is_empty = manifest.label_columns, np.asarray(is_missing.all(axis=1))
    # A held-out split with nothing in it is a competition's test set.
    is_hidden = np.zeros(len(manifest), bool)
    for rows in map(manifest.in_split, set(manifest.splits) & set(HELD_OUT)):
        is_hidden |= rows & is_empty[rows].all()
    values = {
        str(value)
        for column, gaps in zip(columns, is_missing.T, strict=True)
        for value in column.filter(~gaps).unique().to_pylist()
    }
    flags = set(map(flag_of, values))
    if len(columns) == 1 and not (manifest.labels.headings[0] and flags and None not in flags):  # lists of names
        is_blank = arrow.to_numpy(pc.equal(columns[0], ""), is_asked) & ~is_hidden
        if not (is_asked or purpose.is_resumed) and is_blank.sum() > (~is_empty).sum() > 0:
            raise _ambiguous(manifest, int(np.argmax(is_blank)), f"{is_blank.sum():,} of the images have no label")
        return manifest, ~is_empty | (is_blank & bool(values))
    if is_asked:
        zeros = (pa.scalar("0", arrow.TEXT) if column.type == arrow.TEXT else 0 for column in columns)
        filled = list(map(pc.if_else, (is_missing & ~is_hidden[:, None]).T, zeros, columns))
        return manifest.with_labels(filled, manifest.labels), ~is_hidden
    is_listed = ~is_hidden & ~manifest.in_split(UNLISTED)
    is_doubtful = is_missing.any(axis=1) & is_listed & (~is_empty | (0 not in flags))
    if is_doubtful.any():
        row = int(np.argmax(is_doubtful))
        heading = manifest.labels.headings[int(np.argmax(is_missing[row]))]
        raise _ambiguous(manifest, row, f'"{heading}" is missing' if heading else "a label is missing")
    return manifest, ~is_empty


def _ambiguous(manifest: Manifest, row: int, what: str) -> UsageError:
    return UsageError(
        f"{manifest.place(row)}: {what}. If a blank means that an image lacks the class, give --blank negative. "
        "If it is not known, give --blank missing, and such images count as unlabelled"
    )


def groups_of(manifest: Manifest, entries: np.ndarray) -> np.ndarray | None:
    """None if no image has one. 7, 007 and 7.0 are one group, as are names that differ only in case."""
    values, places = arrow.distinct(manifest.column("group").take(entries))
    if not any(values):
        return None
    groups = np.array([None if (text or "") in MISSING else _one_spelling(text) for text in values], object)[places]
    alone = np.flatnonzero(groups == None)  # noqa: E711 (of each element)
    groups[alone] = [f"{_ALONE}{entry}" for entry in entries[alone].tolist()]
    return groups


def _one_spelling(value: str) -> str:
    whole = value.removesuffix(".0")
    return (whole.lstrip("0") or "0") if whole.isdigit() else unicodedata.normalize("NFC", value).casefold()


def divided_groups(train: np.ndarray | None, val: np.ndarray | None) -> str:
    """Says which groups are on both sides, if any are."""
    if train is None or val is None or not (divided := set(train) & set(val)):
        return ""
    images, names = sum(group in divided for group in val), some(f'"{name}"' for name in sorted(divided))
    return (
        f"{len(divided):,} group(s), such as {names}, are in both splits, which flatters the score of "
        f"{images:,} of the {len(val):,} held-out images"
    )
