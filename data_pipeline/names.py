"""What the names of folders, files and columns say: splits, images, masks, and no label."""

import re
from collections.abc import Iterable

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
HELD_OUT = ("val", "test")
LABEL_WORDS = ("label", "labels", "class", "cls", "category", "target", "targets", "y")
IMAGE_WORDS = {"images", "image", "imgs", "img", "jpegimages", "leftimg", "bit", "input", "inputs"}
MASK_WORDS = {
    *("mask", "masks", "label", "labels", "ann", "annotation", "annotations", "gt", "gtfine", "groundtruth"),
    *("ground", "truth", "segmentation", "segmentations", "segmentationclass", "segmentationobject"),
}
_UNLABELLED_WORDS = {"unlabelled", "unlabeled"}
_FILLER_WORDS = {"set", "split", "data", "dataset", "images", "imgs", "img", "seg", "ilsvrc"}
_LITTER = {
    *("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "$recycle.bin"),
    *("system volume information", "lost+found", "@eadir", "#recycle", "@recycle", "@__thumb"),
}
_GROUP_WORDS = ("splitgroup", "patient", "subject", "participant", "donor", "group")
_GROUP = re.compile(f"({'|'.join(_GROUP_WORDS)})(?:id|uid|no|nr|num|number|code|name|key)?")

_GAP, _FILLER = r"(?:[^\w/]|[\d_])", f"(?:{'|'.join(sorted(_FILLER_WORDS))})"
SPLIT_NAME = f"{_GAP}*?(?:{_FILLER}{_GAP}+)*(?:{'|'.join(SPLIT_WORDS)})(?:{_GAP}+{_FILLER})*?{_GAP}*?"
_SPLIT_NAME = re.compile(SPLIT_NAME, re.IGNORECASE)


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.casefold())


def split_named(name: str) -> str | None:
    """The split that a name stands for: "Valid" and "train_2017" do, but the class "test_tube" does not."""
    return split_mentioned(name) if _SPLIT_NAME.fullmatch(name) else None


def split_mentioned(name: str) -> str | None:
    """The split that a longer name mentions last, as in "cifar-train-0001.tar"."""
    return next((SPLIT_WORDS[word] for word in reversed(words(name)) if word in SPLIT_WORDS), None)


def names_masks(name: str) -> bool:
    return not MASK_WORDS.isdisjoint(words(name))


def names_unlabelled(name: str) -> bool:
    said = set(words(name)) - _FILLER_WORDS - {"train"}
    return bool(said) and said <= _UNLABELLED_WORDS


def group_key(headings: Iterable[str]) -> str | None:
    """The likeliest of those that are like "Patient ID" or "subject_no"."""
    found = {match[1]: heading for heading in headings if (match := _GROUP.fullmatch("".join(words(heading))))}
    return next((found[word] for word in _GROUP_WORDS if word in found), None)


def is_placeholder(name: str) -> bool:
    """Whether this is what people call a held-out set's images that have no class, as in test/unknown/."""
    placeholders = {*_FILLER_WORDS, *SPLIT_WORDS, *_UNLABELLED_WORDS, "image", "unknown"}
    return name == "-1" or (bool(words(name)) and placeholders.issuperset(words(name)))


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def some(names: Iterable[object], limit: int = 5) -> str:
    """A list short enough for a message."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit:,} more" if len(listed) > limit else "")
