"""The names of splits and classes, and the rule that a label means the same class in every split."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from data_pipeline.image_set import ImageSet, Splits
from util.errors import UsageError, did_you_mean

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
LABEL_WORDS = ("label", "labels", "class", "cls", "category", "target", "targets", "y")
_FILLER_WORDS = {"set", "split", "data", "dataset", "images", "imgs", "img", "seg", "ilsvrc"}


@dataclass
class Part:
    """One split as found: its labels index its own `classes`."""

    images: ImageSet
    classes: tuple[str, ...]
    where: str


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.casefold())


def split_named(name: str) -> str | None:
    """The split that a name stands for: "Valid" and "train_2017" do, but the class "test_tube" does not."""
    return SPLIT_WORDS.get(" ".join(word for word in words(name) if word not in _FILLER_WORDS))


def split_mentioned(name: str) -> str | None:
    """The split that a longer name mentions last, as in "cifar-train-0001.tar"."""
    return next((SPLIT_WORDS[word] for word in reversed(words(name)) if word in SPLIT_WORDS), None)


def splits_to_use(found: Collection[str | None], where: object, notes: list[str]) -> list[str | None]:
    """The training split and, if there is one, the held-out split. None stands for a split with no name."""
    if len(found) == 1:
        return list(found)
    if ("train" in found) == (None in found):
        named = ", ".join(split or "unnamed" for split in found)
        raise UsageError(f'{where} has the splits {named}. Mark all the training images, and only them, as "train".')
    if "test" in found:
        notes.append(f"{where}: the test split is {'not used' if 'val' in found else 'used as the held-out split'}")
    return ["train" if "train" in found else None, "val" if "val" in found else "test"]


def class_name(value: object) -> str:
    """One spelling for a label: 3, "3" and 3.0 are one class, and so are an accent's two Unicode forms."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", str(value).strip()))


def number_classes(values: Sequence[object]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels, and the class names that they index: in numeric order if all are whole numbers, otherwise sorted."""
    names = {value: class_name(value) for value in set(values)}
    classes = sorted(set(names.values()))
    if all(re.fullmatch(r"-?\d+", name) for name in classes):
        classes.sort(key=int)
    index = {name: label for label, name in enumerate(classes)}
    return np.fromiter((index[names[value]] for value in values), np.int64, len(values)), tuple(classes)


def join(parts: Sequence[Part], description: object, notes: list[str]) -> Splits:
    """The training part and the held-out part, if any, both labelled by the training part's classes."""
    train, val = parts[0], parts[1] if len(parts) > 1 else None
    if val and train.classes and not val.classes:
        notes.append(f"{val.where} is not used: unlike {train.where}, it has no labels")
        val = None
    if val:
        val.images.labels = _relabelled(val, train) if train.classes else None
    _remark_on_classes(train, notes)
    return Splits(train.images, val.images if val else None, train.classes, str(description), notes)


def some(names: Iterable[object], limit: int = 5) -> str:
    """A list short enough for a message."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit:,} more" if len(listed) > limit else "")


def _relabelled(val: Part, train: Part) -> np.ndarray:
    index: Mapping[str, int] = {name: label for label, name in enumerate(train.classes)}
    if unknown := [name for name in val.classes if name not in index]:
        what, names = "a class" if len(unknown) == 1 else "classes", some(f'"{name}"' for name in unknown)
        way_out = did_you_mean(unknown[0], index) or " Add training images, or remove the held-out ones."
        raise UsageError(f"{val.where} has {what} that {train.where} lacks: {names}.{way_out}")
    return np.array([index[name] for name in val.classes], np.int64)[val.images.labels]


def _remark_on_classes(train: Part, notes: list[str]) -> None:
    if len(train.classes) == 1:
        notes.append(f'every image in {train.where} has the same label, "{train.classes[0]}"')
    if "-1" in train.classes:
        notes.append(f'{train.where}: the label -1 is a class like any other, and does not mean "unlabelled"')
    first_spelling: dict[str, str] = {}
    for name in train.classes:
        if (first := first_spelling.setdefault(name.casefold(), name)) != name:
            notes.append(f'{train.where}: "{first}" and "{name}" differ only in case, and count as two classes')
