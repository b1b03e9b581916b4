"""One class for each image: numbering the classes, and matching them between splits and with a checkpoint's."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from data_pipeline.decoding.images import SUFFIXES
from data_pipeline.labels.raw import RawLabels
from data_pipeline.labels.values import NO_CLASS, class_name, in_order, is_number, other_spellings
from data_pipeline.manifest import LabelInfo
from data_pipeline.names import names_unlabelled, some, words
from data_pipeline.purpose import Account, DoubtfulLabels, Purpose
from util.errors import UsageError, did_you_mean

_MAX_FRACTIONS = 20  # a few, such as ratings from 0.5 to 5, are classes
_MAY_BE_NO_CLASS = re.compile(r"(un|no|not)(label+(ed)?s?|annotated|classified|sorted|supervised|sup)|nan|null")
MIN_IMAGES_TO_JUDGE = 20  # below this, a class for each image may be a small trial


def number_classes(
    raw: RawLabels, is_training: np.ndarray, info: LabelInfo, purpose: Purpose, account: Account
) -> tuple[tuple[str, ...], np.ndarray]:
    """The classes of the training rows, and each row's number among them."""
    texts, info = _one_column(raw, info)
    spelt = {class_name(name): name for name in info.classes}
    names = {text: spelt.get(name := class_name(text), name) for text in set(texts)}
    found = {names[text] for text in set(texts[is_training])}
    if not (info.keeps_empty_classes or purpose.scoring or purpose.is_resumed or raw.lenient):
        distinct = in_order(names.values())
        _refuse_doubtful_names(distinct, raw.source)
        if not info.classes or _is_nearly_unique(distinct, len(texts)):  # folders' names may look like anything
            _refuse_other_labels(distinct, len(texts), raw.source, purpose.is_task_named, account)
    keeps_all = info.keeps_empty_classes and not purpose.scoring
    known = purpose.card.class_names if purpose.card else ()
    classes = tuple(
        name
        for name in spelt.values()
        if name in found or (keeps_all and (name in known or not names_unlabelled(name)))
    )
    if not found <= set(classes):
        classes = in_order(found)
    numbers = {name: number for number, name in enumerate(classes)}
    if (unknown := sorted(set(names.values()) - numbers.keys())) and purpose.needs_labels:
        where = raw.place(int(np.argmax([names[text] == unknown[0] for text in texts])))
        what, listed = "a class" if len(unknown) == 1 else "classes", some(f'"{name}"' for name in unknown)
        way_out = did_you_mean(unknown[0], numbers) or " Add training images, or remove the held-out ones."
        raise UsageError(f"{where} is held out, and its split has {what} that training lacks: {listed}.{way_out}")
    if not purpose.scoring:
        _remark_on(classes, {names[text] for text in set(texts[~is_training])} & {*classes}, raw.source, account)
    number_of = {text: numbers.get(name, NO_CLASS) for text, name in names.items()}
    return classes, np.fromiter(map(number_of.__getitem__, texts), np.int64, len(texts))


def _one_column(raw: RawLabels, info: LabelInfo) -> tuple[np.ndarray, LabelInfo]:
    """Rows with a single 1 among 0s name their column."""
    is_several = raw.cells.shape[1] > 1 or str(raw.cells[0, 0]).startswith("[")
    columns = raw.flag_columns() if is_several else None
    if columns is None or columns.cells.shape[1] == 1:
        return raw.cells[:, 0], info
    flags = columns.flags()
    if (flags < 0).any():
        raise DoubtfulLabels(
            f"the labels in {raw.source} are several for each image. That is --task regression or --task multilabel. "
            "For classes, choose one with --label_column"
        )
    if (flags.sum(axis=1) != 1).any():
        raise DoubtfulLabels(
            f"the labels in {raw.source} are all 0 or 1, with several for an image or none. That looks like "
            "multi-label data, which is --task multilabel. For classes, choose one with --label_column"
        )
    names = np.array(columns.headings or list(map(str, range(flags.shape[1]))), object)
    return names[flags.argmax(axis=1)], replace(info, classes=columns.headings)


def _refuse_other_labels(names: Sequence[str], images: int, source: str, is_trusted: bool, account: Account) -> None:
    if looks := _unlike_classes(names, images):
        raise DoubtfulLabels(f"the labels in {source} {looks}. If they are classes after all, give --lenient_data")
    items = {name: re.split(r"[\s,;|]+" if "|" not in name else r"\s*\|\s*", name) for name in names}
    joined = [name for name in names if items[name][1:]]
    both = [name for name in joined if "|" in name or items.keys() >= {*items[name]}]
    if 2 * len(both) > len(joined):
        doubt = f'the labels in {source} join several names, such as "{both[0][:60]}". That looks like multi-label data'
        if not is_trusted and len(names) > len(both):
            raise DoubtfulLabels(f"{doubt}, which is --task multilabel. If each is one class, give --task single")
        account.note(f"{doubt}, and each is taken for one class")


def _is_nearly_unique(names: Sequence[str], images: int) -> bool:
    return images >= MIN_IMAGES_TO_JUDGE and len(names) > 0.9 * images


def _unlike_classes(names: Sequence[str], images: int) -> str | None:
    """What these distinct labels, of so many images, are if they cannot be classes: the end of "the labels..."."""
    nearly_unique = _is_nearly_unique(names, images)
    count = f'{len(names):,} different values for {images:,} images, such as "{names[-1][:60]}"'
    if all(name.lower().endswith(SUFFIXES) for name in names):
        return f'are image files, such as "{names[0]}". That looks like segmentation, which is main_segment.py'
    if all(map(is_number, names)):
        has_fractions = not all(float(name.replace(",", ".")).is_integer() for name in names)
        if nearly_unique or (has_fractions and len(names) > min(_MAX_FRACTIONS, max(images // 2, 2))):
            return f"are numbers, with {count}. That looks like regression, which is --task regression"
    elif all(name.startswith("{") and name.endswith("}") for name in names):
        return f'are records, such as "{names[0][:60]}". That looks like boxes or other annotations'
    elif lists := [name for name in names if name.startswith("[") and name.endswith("]") and "," in name]:
        is_measured = re.fullmatch(r"[-+\d\s,.eE\[\]]*", lists[0]) and re.search(r"\.\d*[1-9]", lists[0])
        task = (
            "regression, which is --task regression" if is_measured else "multi-label data, which is --task multilabel"
        )
        return f'are lists, such as "{lists[0][:60]}". That looks like {task}'
    elif nearly_unique:
        return f"have {count}. That looks like captions or ids"
    return None


def _remark_on(classes: Sequence[str], held_out: set[str], source: str, account: Account) -> None:
    if len(classes) == 1:
        account.note(f'every image has the same label, "{classes[0]}", in {source}')
    elif len(held_out) == 1:
        account.note(f'every held-out image has the label "{min(held_out)}". Is that a placeholder?')
    if len(text := [name for name in classes if not is_number(name)]) == 1 and len(classes) > 2:
        account.note(f'every label in {source} is a number but "{text[0]}", which counts as a class too')


def _refuse_doubtful_names(names: Sequence[str], source: str) -> None:
    is_sign = {*names} == {"-1", "1"}
    for name in names:
        if (name in ("-1", "?") and not is_sign) or _MAY_BE_NO_CLASS.fullmatch("".join(words(name))):
            raise DoubtfulLabels(
                f'"{name}" in {source} may mean that those images have no label. If so, leave it blank or call it '
                "unlabelled. If it is a class, give --lenient_data"
            )
    if twins := other_spellings(names):
        raise DoubtfulLabels(f"the labels in {source} {twins}. If they are two classes, give --lenient_data")


def require_same_classes(found: Sequence[str], expected: Sequence[str], source: str) -> None:
    found, expected = list(map(class_name, found)), list(map(class_name, expected))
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


def _quoted(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")
