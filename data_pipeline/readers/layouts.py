"""The layouts that need no flags. Each is the patterns that a user would otherwise give."""

from dataclasses import dataclass

import numpy as np

from data_pipeline.names import HELD_OUT, is_placeholder, names_unlabelled, some, split_named
from data_pipeline.purpose import as_flags
from data_pipeline.readers.inventory import Folder, Inventory
from data_pipeline.readers.patterns import any_of, literal
from util.errors import UsageError

_MAX_STRAYS = 10  # previews that may lie beside class folders
BAND_NAMES = r"b(and)?_?\d\d?a?|ch(annel)?_?\d\d?|red|green|blue|yellow|nir|swir\d?|vv|vh"


@dataclass(frozen=True)
class Layout:
    """In `LAYOUTS`, EXT stands for the suffixes of the images that a folder has."""

    images: str
    masks: str = ""
    table: str = ""

    def for_files(self, inventory: Inventory) -> "Layout":
        suffixes = any_of(sorted(inventory.suffixes[n][1:] for n in np.unique(inventory.suffix_of[inventory.is_image])))
        ending = f".{suffixes}" if inventory.is_image.any() else ""
        return Layout(*(pattern.replace(".EXT", ending) for pattern in (self.images, self.masks, self.table)))


_CITY_IMAGES, _CITY_MASKS = "**/leftImg8bit/{split}/*/{id}_leftImg8bit.png", "**/gtFine/{split}/*/{id}_gtFine"
LAYOUTS = {  # those with masks are tried in this order
    "Pascal VOC": Layout(
        "**/JPEGImages/{id}.EXT", "**/SegmentationClass/{id}.png", "**/ImageSets/Segmentation/{split}.txt"
    ),
    "Cityscapes, for training": Layout(_CITY_IMAGES, f"{_CITY_MASKS}_labelTrainIds.png"),
    "Cityscapes": Layout(_CITY_IMAGES, f"{_CITY_MASKS}_labelIds.png"),
    "masks beside their images, as from Roboflow": Layout("**/{id}.EXT", "**/{id}_{mask,gt,seg,label}*.EXT"),
    "the same, where images' names have an ending too": Layout("**/{id}_*.EXT", "**/{id}_{mask,gt,seg,label}.EXT"),
    "class folders": Layout("{label}/**/*.EXT"),
    "no labels": Layout("**/*.EXT"),
}
_CLASSES, _PLAIN = LAYOUTS["class folders"].images, LAYOUTS["no labels"].images


def folder_layout(inventory: Inventory, scoring: bool) -> Layout:
    """Class folders or none, in split folders or none. A folder that only holds another is stepped over."""
    folder, unlabelled = inventory.tree(inventory.is_image & inventory.is_free), list[str]()
    while True:
        aside = [child for child in folder.filled if names_unlabelled(child.name)]
        folder.children = [
            child for child in folder.children if not (child in aside and len(aside) < len(folder.filled))
        ]
        beside = [literal(child.path) + _PLAIN for child in aside if child not in folder.children]
        # Beside an unlabelled folder, one with no subfolders is a class.
        if not _is_wrapper(folder, scoring) or (beside and not folder.filled[0].filled):
            break
        folder, unlabelled = folder.filled[0], unlabelled + beside
    if splits := _split_folders(folder, inventory, scoring):
        patterns = _in_splits(folder, splits, scoring) + beside
    else:
        _refuse_if_too_high(folder, inventory)
        patterns = [literal(folder.path) + _in(folder)]
    # One `{...}` around the folders, and the suffixes once.
    stems = any_of([pattern.removesuffix("*.EXT") for pattern in patterns + unlabelled])
    return Layout(f"{stems}*.EXT").for_files(inventory)


def _in(folder: Folder) -> str:
    return _CLASSES if folder.filled and (not folder.loose or (folder.filled[1:] and _only_strays(folder))) else _PLAIN


def _in_splits(parent: Folder, splits: dict[str, Folder], scoring: bool) -> list[str]:
    classes, inside = set[str](), {}
    for split, folder in sorted(splits.items(), key=lambda item: item[0] != "train"):
        inner = folder
        while _is_wrapper(inner, scoring) and (child := inner.filled[0]).name not in classes:
            if not child.filled and (classes or not is_placeholder(child.name)):
                break  # the split's only class
            inner = child
        classes = classes or {each.name for each in inner.filled}
        inside[split] = literal(inner.path.removeprefix(folder.path)) + _in(inner)
    above = literal(parent.path)
    if len(set(inside.values())) == 1:
        return [f"{above}{{split}}/{pattern}" for pattern in inside.values()]
    return [literal(splits[split].path) + pattern for split, pattern in inside.items()]


def _is_wrapper(folder: Folder, scoring: bool) -> bool:
    """Whether the images are all in one subfolder, but for a few strays beside a data set."""
    if len(folder.filled) != 1 or split_named((inner := folder.filled[0]).name) in HELD_OUT:
        return False
    has_classes = any(split_named(child.name) or not is_placeholder(child.name) for child in inner.filled)
    if scoring and (split_named(inner.name) or not (is_placeholder(inner.name) or has_classes)):
        return False  # a split, or the only class
    return not folder.loose or (_only_strays(folder) and len(inner.filled) > 1)


def _only_strays(folder: Folder) -> bool:
    """A preview or two beside class folders, as against a collection that keeps pictures at every level."""
    return folder.loose <= _MAX_STRAYS and folder.loose < min(child.total for child in folder.filled)


def _split_folders(parent: Folder, inventory: Inventory, scoring: bool) -> dict[str, Folder]:
    """The subfolders by the split that they are named for, or nothing if they are classes."""
    named = [(split, child) for child in parent.filled if (split := split_named(child.name))]
    splits, where = dict(named), inventory.root / parent.path
    has_others, is_nested = len(named) < len(parent.filled), any(child.filled for _, child in named)
    if not (scoring and (is_nested or not has_others)):
        if "train" not in splits and (len(splits) > 1 or is_nested):
            raise UsageError(
                f"{where} has {some(child.name + '/' for child in parent.filled)} but no train/ with images in it."
                f" Name the training folder train, or give one of them, as in --data_path {where / named[0][1].name}"
            )
        if "train" not in splits or (has_others and len(splits) == 1 and not is_nested):
            return {}  # beside car/ and boat/, a train/ with no folders in it is one more class
    if rivals := [(split, child) for split, child in named if splits[split] is not child]:
        (split, first), chosen = rivals[0], dict(reversed(named))
        advice = Layout(any_of([literal(child.path) + _in(child) for child in chosen.values()])).for_files(inventory)
        raise UsageError(
            f"{where} has several folders for the {split} split: {first.name}, {splits[split].name}. "
            f"Choose, as in {as_flags(images=advice.images)}"
        )
    return splits


def _refuse_if_too_high(top: Folder, inventory: Inventory) -> None:
    def has_splits(folder: Folder) -> bool:
        splits = {split_named(child.name): child for child in folder.filled}
        return "train" in splits and bool(splits["train"].filled or splits.keys() & HELD_OUT)

    if found := [inventory.root / folder.path for folder in top.walk() if folder is not top and has_splits(folder)]:
        as_classes = as_flags(
            images=Layout(f"{literal(top.path)}{{label}}/{{split}}/{_PLAIN}").for_files(inventory).images
        )
        or_else = f"If those are classes, give {as_classes}. " if all(map(has_splits, top.filled)) else ""
        raise UsageError(
            f"{inventory.root / top.path} is above the data: there are splits in {some(found)}. "
            f"{or_else}For one of them, give {as_flags(data_path=found[0])}"
        )
