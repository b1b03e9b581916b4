"""The names of splits and classes, and the rule that a label means the same class in every split."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.raw_labels import RawLabels
from data_pipeline.sources.groups import divided_groups
from data_pipeline.sources.label_kinds import is_number, unlike_classes
from data_pipeline.sources.request import AS_FOUND, Request
from util.errors import UsageError, did_you_mean

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
LABEL_WORDS = ("label", "labels", "class", "cls", "category", "target", "targets", "y")
UNLABELLED_SPLIT = "is not used: unlike"  # in the note on it
_FILLER_WORDS = {"set", "split", "data", "dataset", "images", "imgs", "img", "seg", "ilsvrc"}
_NO_VALUE = {  # as R, pandas, databases and spreadsheets write it
    *("", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"),
}


@dataclass
class Part:
    """One split as found: its labels index its own `classes`."""

    images: ImageSet
    classes: tuple[str, ...]
    where: str
    label_source: str = ""
    raw: RawLabels | None = None  # in place of labels and classes
    groups: np.ndarray | None = None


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


def splits_to_open(
    found: Collection[str | None], where: object, notes: list[str], request: Request
) -> list[str | None]:
    """As `splits_to_use`, or for scoring just the split to score."""
    if not request.scoring:
        return splits_to_use(found, where, notes)
    if set(found) == {"train"} and not request.names_train:
        raise only_training_images(where)
    return [next(split for split in ("val", "test", None, "train") if split in found)]


def only_training_images(where: object) -> UsageError:
    return UsageError(
        f"{where} has a training split, and no held-out split to score."
        " To score the training images, give their own folder or file as --data_path"
    )


def printable(text: str) -> str:
    """Bytes of a file's name that are not UTF-8 become escapes such as \\xe9, which can be printed and saved."""
    return text.encode("utf-8", "backslashreplace").decode().replace("\\udc", "\\x")


def class_name(value: object) -> str:
    """One spelling for a label: 3, "3" and 3.0 are one class, and so are an accent's two Unicode forms."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", printable(str(value)).strip()))


def number_classes(values: Sequence[object]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels, and the class names that they index: in numeric order if all are whole numbers, otherwise sorted."""
    names = {value: class_name(value) for value in set(values)}
    classes = sorted(set(names.values()))
    if all(re.fullmatch(r"-?\d{1,99}", name) for name in classes):
        classes.sort(key=int)
    index = {name: label for label, name in enumerate(classes)}
    return np.fromiter((index[names[value]] for value in values), np.int64, len(values)), tuple(classes)


def labels_from_text(
    values: Sequence[str], place_of: Callable[[int], str], notes: list[str], request: Request
) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """As `number_classes`, where every image has a label. `place_of` says where an image's is missing."""
    no_value, distinct = {""} if request.options.lenient_data else _NO_VALUE, set(values)
    if distinct <= no_value:
        return None, ()
    if distinct.isdisjoint(no_value):
        return number_classes(values)
    first = next(index for index, value in enumerate(values) if value in no_value)
    if values[first]:
        way_out = f'If "{values[first]}" is a class, give --lenient_data. Otherwise fill it in, or remove the image.'
    else:
        way_out = "Fill it in, or remove the image."
    request.give_up_labels(f"{place_of(first)}: the label is missing. {way_out}", notes)
    return None, ()


def join_listed(parts: Sequence[Part], description: object, notes: list[str], request: Request) -> Splits:
    """As `join`, for labels from a column or a key, which may hold anything."""
    train, names = parts[0], list(dict.fromkeys(name for part in parts for name in part.classes))
    images = sum(len(part.images) for part in parts if part.classes)
    # What is scored is matched with a model's classes, and may have one image of each.
    if train.classes and not request.scoring and (kind := unlike_classes(names, images)):
        doubt = f"the labels in {train.label_source} {kind}."
        if not request.keeps_despite(doubt, notes):
            train.images.labels, train.classes = None, ()
    return join(parts, description, notes, request)


def join(parts: Sequence[Part], description: object, notes: list[str], request: Request = AS_FOUND) -> Splits:
    """The training part and the held-out part, if any, both labelled by the training part's classes."""
    train, val = parts[0], parts[1] if len(parts) > 1 else None
    has_stand_in = request.scoring and len(train.classes) == 1 and names_no_class(train.classes[0])
    if request.labels == "ignored" or has_stand_in:
        train.images.labels, train.classes = None, ()
    if val and train.classes and (not val.classes or (request.refuses_faults and _has_stand_in_label(val, train))):
        notes.append(f"{val.where} {UNLABELLED_SPLIT} {train.where}, it has no labels")
        val = None
    if val:
        is_labelled = train.classes and not _has_stand_in_label(val, train)
        val.images.labels = _relabelled(val, train, notes, request) if is_labelled else None
    if not request.scoring:
        _remark_on_classes(train, notes)
    if val and train.groups is not None and val.groups is not None:
        notes.extend(divided_groups(train.groups, val.groups))
    source = train.label_source if train.classes else ""
    held_out = val.images if val else None
    return Splits(train.images, held_out, train.classes, str(description), notes, source, groups=train.groups)


def classes_as_raw_labels(splits: Splits, lenient: bool) -> Splits:
    """For data that can only have classes, such as folders: their names are its one column."""
    places = [f'the class "{name}" of {splits.description}' for name in splits.class_names]
    cells, source = np.array(splits.class_names, object)[:, None], splits.label_source or splits.description
    return replace(splits, class_names=(), raw_labels=RawLabels((), cells, places, source, lenient))


def names_no_class(name: str) -> bool:
    """Whether this is what people call images that have no class, as in test/unknown/ and val/images/."""
    stand_ins = {*_FILLER_WORDS, *SPLIT_WORDS, "image", "unknown", "unlabeled", "unlabelled"}
    return name == "-1" or (bool(words(name)) and stand_ins.issuperset(words(name)))


def some(names: Iterable[object], limit: int = 5) -> str:
    """A list short enough for a message."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit:,} more" if len(listed) > limit else "")


def _has_stand_in_label(val: Part, train: Part) -> bool:
    return len(val.classes) == 1 and val.classes[0] not in train.classes and names_no_class(val.classes[0])


def _relabelled(val: Part, train: Part, notes: list[str], request: Request) -> np.ndarray | None:
    index: Mapping[str, int] = {name: label for label, name in enumerate(train.classes)}
    if unknown := [name for name in val.classes if name not in index]:
        what, names = "a class" if len(unknown) == 1 else "classes", some(f'"{name}"' for name in unknown)
        way_out = did_you_mean(unknown[0], index) or " Add training images, or remove the held-out ones."
        request.give_up_labels(f"{val.where} has {what} that {train.where} lacks: {names}.{way_out}", notes)
        return None
    if len(val.classes) == 1 < len(train.classes):
        notes.append(f'every image in {val.where} has the label "{val.classes[0]}". Is that a placeholder?')
    return np.array([index[name] for name in val.classes], np.int64)[val.images.labels]


def _remark_on_classes(train: Part, notes: list[str]) -> None:
    if len(train.classes) == 1:
        notes.append(f'every image in {train.where} has the same label, "{train.classes[0]}"')
    if "-1" in train.classes:
        notes.append(f'{train.where}: the label -1 is a class like any other, and does not mean "unlabelled"')
    if len(text := [name for name in train.classes if not is_number(name)]) == 1 and len(train.classes) > 2:
        notes.append(f'{train.where}: every label is a number but "{text[0]}", which counts as a class too')
    first_spelling: dict[str, str] = {}
    for name in train.classes:
        if (first := first_spelling.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)) != name:
            notes.append(f'{train.where}: "{first}" and "{name}" differ only in case or form, and count as two classes')
