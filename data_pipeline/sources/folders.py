"""Folders of image files: with or without splits, with or without a folder for each class."""

import unicodedata
from collections.abc import Collection
from pathlib import Path

import numpy as np

from data_pipeline.image_set import Splits
from data_pipeline.sources.files import ImageFiles, Reading
from data_pipeline.sources.labels import Part, join, names_no_class, printable, some, split_named, splits_to_open, words
from data_pipeline.sources.request import AS_FOUND, Request
from data_pipeline.sources.tree import Folder
from util.errors import UsageError

_IMAGE_WORDS = {"images", "image", "imgs", "img", "jpegimages", "leftimg", "bit", "input", "inputs"}
_MASK_WORDS = {
    *("mask", "masks", "label", "labels", "ann", "annotation", "annotations", "gt", "gtfine", "groundtruth"),
    *("ground", "truth", "segmentation", "segmentations", "segmentationclass", "segmentationobject"),
}


def open_folders(root: Folder, reading: Reading, notes: list[str], request: Request = AS_FOUND) -> Splits:
    splits = _split_folders(root, request.scoring)
    if not splits:
        _refuse_if_too_high(root)
        return join([_part(root, root.path, reading, notes)], root.path, notes, request)
    if root.loose:
        notes.append(f"ignored {root.loose:,} image(s) in {root.path} that are in no split's folder")
    if unused := [child.path for child in root.filled if not split_named(child.name)]:
        notes.append(f"ignored folders that are not a split: {some(unused)}")
    if empty := [child.path for child in root.children if split_named(child.name) and not child.total]:
        notes.append(f"ignored splits with no images: {some(empty)}")
    parts: list[Part] = []
    for split in splits_to_open(splits.keys(), root.path, notes, request):
        folder, *rivals = splits[split]
        if rivals:
            names = some(child.name for child in splits[split])
            raise UsageError(f"{root.path} has several folders for the {split} split: {names}. Keep one of them.")
        folder = _unwrap(folder, parts[0].classes if parts else (), notes, request.scoring)
        parts.append(_part(folder, root.path, reading, notes))
    return join(parts, root.path, notes, request)


def is_wrapper(folder: Folder, scoring: bool = False) -> bool:
    """Whether the images are all in one subfolder, but for a few strays beside a data set."""
    if len(folder.filled) != 1 or split_named(folder.filled[0].name) in ("val", "test"):
        return False
    inner = folder.filled[0]
    if scoring and (split_named(inner.name) or not (names_no_class(inner.name) or _has_classes(inner))):
        return False  # a split, or the only class
    return not folder.loose or (_only_strays(folder) and len(folder.filled[0].filled) > 1)


def all_images(folder: Folder, reading: Reading) -> ImageFiles:
    return ImageFiles(str(folder.path), folder.images(folder.path), None, reading)


def names_masks(text: str) -> bool:
    return not _MASK_WORDS.isdisjoint(words(text))


def mask_folders(parent: Folder) -> list[tuple[Folder, Folder]]:
    """Each subfolder of images that has one of masks beside it, with that one."""
    named = [(child, set(words(child.name))) for child in parent.filled]
    images = [
        (child, parts - _IMAGE_WORDS) for child, parts in named if parts & _IMAGE_WORDS or split_named(child.name)
    ]
    masks = [(child, parts - _MASK_WORDS) for child, parts in named if parts & _MASK_WORDS]
    return [(one, other) for one, subject in images for other, same in masks if subject == same]


def remove_masks(root: Folder) -> list[Path]:
    """Takes out of the tree each folder of masks that lies beside its images, and returns their paths."""
    removed: list[Path] = []
    for folder in root.walk():
        masks = {child.name for _, child in mask_folders(folder)}
        removed += [folder.path / name for name in sorted(masks)]
        folder.children = [child for child in folder.children if child.name not in masks]
    for folder in reversed(list(root.walk())):
        folder.total = folder.loose + sum(child.total for child in folder.children)
    return removed


def _has_classes(folder: Folder) -> bool:
    return any(split_named(child.name) or not names_no_class(child.name) for child in folder.filled)


def _split_folders(root: Folder, scoring: bool) -> dict[str | None, list[Folder]]:
    """The subfolders by the split that they are named for, or nothing if they are classes."""
    splits: dict[str | None, list[Folder]] = {}
    for child in root.filled:
        if split := split_named(child.name):
            splits.setdefault(split, []).append(child)
    others = [child for child in root.filled if not split_named(child.name)]
    if scoring and (not others or any(found[0].filled for found in splits.values())):
        return splits
    if "train" not in splits:
        if len(splits) > 1 or any(found[0].filled for found in splits.values()):
            raise UsageError(
                f"{root.path} has {some(child.name + '/' for child in root.filled)} but no train/ with images in it."
                f" Name the training folder train, or give one of them, as in --data_path {root.filled[0].path}"
            )
        return {}
    # Beside car/ and boat/, a train/ with no folders in it is one more class.
    return {} if others and len(splits) == 1 and not splits["train"][0].filled else splits


def _refuse_if_too_high(root: Folder) -> None:
    def has_splits(folder: Folder) -> bool:
        return any(split_named(child.name) == "train" and (child.filled or held_out(folder)) for child in folder.filled)

    def held_out(folder: Folder) -> bool:
        return any(split_named(child.name) in ("val", "test") for child in folder.filled)

    if data_sets := [folder.path for folder in root.walk() if folder is not root and has_splits(folder)]:
        raise UsageError(
            f"{root.path} is above the data: there are splits in {some(data_sets)}. Use --data_path {data_sets[0]}"
        )


def _unwrap(split: Folder, known_classes: Collection[str], notes: list[str], scoring: bool) -> Folder:
    """Steps over a folder between a split and its classes, as in train/images/cat."""
    while is_wrapper(split, scoring) and split.filled[0].filled and _class_name(split.filled[0]) not in known_classes:
        notes.append(f"{split.path} has its images in one folder: using {split.filled[0].path}")
        split = split.filled[0]
    return split


def _only_strays(folder: Folder) -> bool:
    """A preview or two beside class folders, as against a collection that keeps pictures at every level."""
    return folder.loose <= 10 and folder.loose < min(child.total for child in folder.filled)


def _class_name(folder: Folder) -> str:
    return unicodedata.normalize("NFC", printable(folder.name))  # macOS and Linux store accents differently


def _part(folder: Folder, root: Path, reading: Reading, notes: list[str]) -> Part:
    classes = folder.filled
    if not classes or (folder.loose and not (len(classes) > 1 and _only_strays(folder))):
        if classes:
            notes.append(f"{folder.path} is read as unlabelled: {folder.loose:,} image(s) are in no class's folder")
        return Part(ImageFiles(str(root), folder.images(root), None, reading), (), str(folder.path))
    if folder.loose:
        notes.append(f"ignored {folder.loose:,} image(s) in {folder.path} that are in no class's folder")
    if empty := [child.name for child in folder.children if not child.total]:
        notes.append(f"ignored classes with no images in {folder.path}: {some(empty)}")
    if nested := [child.path for child in classes if len(child.filled) > 1]:
        notes.append(
            f"the classes are the folders directly in {folder.path}, although some have subfolders."
            f" If those are the classes, use a path such as {nested[0]}"
        )
    labels = np.repeat(np.arange(len(classes), dtype=np.int64), [child.total for child in classes])
    names = (name for child in classes for name in child.images(root))
    images = ImageFiles(str(root), names, labels, reading)
    return Part(images, tuple(map(_class_name, classes)), str(folder.path), "folder names")
