"""Folders of images beside folders of masks, paired by their files' stems."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from data_pipeline.image_set import Splits
from data_pipeline.images import SUFFIXES
from data_pipeline.segmentation.sources import MaskFiles
from data_pipeline.sources.files import ImageFiles, Reading
from data_pipeline.sources.folders import mask_folders
from data_pipeline.sources.labels import some, split_named, splits_to_open
from data_pipeline.sources.request import Request
from data_pipeline.sources.tree import Folder
from util.errors import UsageError


def _affixes(names: str) -> re.Pattern[str]:
    return re.compile(rf"(?:[\W_]+|(?<=\d))(?:{names})$|^(?:{names})(?:[\W_]+|(?=\d))")


_SUFFIX = "|".join(suffix[1:] for suffix in SUFFIXES)
_OF_MASKS = _affixes(
    f"masks?|labels?|labelids|labeltrainids|ann|annotations?|gt|gtfine|truth|seg|segmentation|l|m|{_SUFFIX}"
)
_OF_IMAGES = _affixes("images?|img|leftimg8bit|input|rgb|sat")


class NoMasks(UsageError):
    """The data is of another kind."""


@dataclass
class Pairs:
    """What a layout holds. Each image's label is its row in `masks`."""

    splits: Splits
    masks: MaskFiles
    folders: list[Path]  # where classes.txt may lie
    problems: list[str] = field(default_factory=list)


@dataclass
class _Split:
    images: list[str] = field(default_factory=list)  # relative to the root, as are the masks
    masks: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)


def pair_folders(tree: Folder, reading: Reading, notes: list[str], request: Request) -> Pairs | None:
    """None where no folder of masks lies beside one of images."""
    found: dict[str | None, _Split] = defaultdict(_Split)
    for images, masks in _folder_pairs(tree):
        _pair_files(images, masks, tree.path, found, notes)
    if not found:
        return None
    if "test" in found and not found["test"].masks and found.keys() > {"test"}:
        notes.append(f"{tree.path}: the test split is not used, since it has no masks")
        del found["test"]
    used = [found[name] for name in splits_to_open(found.keys(), tree.path, notes, request)]
    problems = [problem for split in used for problem in split.problems]
    if empty := [split for split in used if not split.images]:
        raise UsageError(f"{empty[0].problems[0]}, and no other image of that split has one")
    sets, start = [], 0
    for split in used:
        sets.append(ImageFiles(str(tree.path), split.images, None, reading))
        sets[-1].labels, start = start + np.arange(len(split.images)), start + len(split.images)
    paths = [[str(tree.path / name) for split in used for name in getattr(split, part)] for part in ("images", "masks")]
    splits = Splits(sets[0], sets[1] if sets[1:] else None, (), str(tree.path), notes, "the masks")
    folders = [tree.path, *(folder for split in used for folder in split.folders)]
    if split_named(tree.path.resolve().name):
        folders.append(tree.path.resolve().parent)
    return Pairs(splits, MaskFiles(paths[0], paths[1], reading.ignore_exif), folders, problems)


def _folder_pairs(tree: Folder) -> Iterator[tuple[Folder, Folder]]:
    for parent in tree.walk():
        pairs = mask_folders(parent)
        for images, masks in pairs:
            if len(rivals := [other.path for same, other in pairs if same is images]) > 1:
                raise UsageError(
                    f"any of {some(rivals)} could hold the masks of {images.path}. "
                    "Move the others away, or give a table of images and masks as --data_path"
                )
            yield images, masks


def _pair_files(images: Folder, masks: Folder, root: Path, found: dict[str | None, _Split], notes: list[str]) -> None:
    image_names, mask_names = list(images.images(images.path)), list(masks.images(masks.path))
    by_key: dict[tuple[int, str], list[str]] = defaultdict(list)
    for name, keys in zip(mask_names, _keys(mask_names, _OF_MASKS), strict=True):
        for depth, key in enumerate(keys):
            by_key[depth, key].append(name)
    depths, owners = range(1 + max(depth for depth, _ in by_key)), dict[str, str]()
    image_folder, mask_folder = images.path.relative_to(root), masks.path.relative_to(root)
    for name, keys in zip(image_names, _keys(image_names, _OF_IMAGES), strict=True):
        split = found[next(filter(None, map(split_named, (image_folder / name).parts[:-1])), None)]
        if masks.path not in split.folders:
            split.folders += [masks.path.parent, masks.path]
        fitting = next(filter(None, (by_key.get((depth, key)) for key in keys for depth in depths)), [])
        fitting = [mask for mask in fitting if Path(mask).stem == Path(name).stem] or fitting
        if len(fitting) != 1:
            lack = f"several masks in {masks.path}: {some(fitting)}" if fitting else f"no mask in {masks.path}"
            split.problems.append(f"{images.path / name} has {lack}")
        elif (owner := owners.setdefault(fitting[0], name)) != name:
            split.problems.append(f"{masks.path / fitting[0]} fits both {images.path / name} and {owner}")
        else:
            split.images.append(str(image_folder / name))
            split.masks.append(str(mask_folder / fitting[0]))
    if spare := [name for name in mask_names if name not in owners]:
        notes.append(f"ignored {len(spare):,} mask(s) in {masks.path} that have no image: {some(spare)}")


def _keys(names: list[str], affixes: re.Pattern[str]) -> Iterator[list[str]]:
    """For each file: its folder and stem, and then those with one affix after another taken off."""
    stems = [unicodedata.normalize("NFC", name.rpartition(".")[0]).casefold() for name in names]
    shared = os.path.commonprefix([stem[::-1] for stem in stems])[::-1]  # noqa: RUF071 (of the names' ends)
    ending = re.search(r"[-_. ][^\W\d].*", shared) if len(names) > 1 else None
    for whole in stems:
        *folders, stem = whole.replace(os.sep, "/").split("/")
        forms = [stem]
        while (shorter := affixes.sub("", forms[-1], count=1)) not in ("", forms[-1]):
            forms.append(shorter)
        forms += [stem.removesuffix(ending[0])] if ending else []
        yield ["/".join([*(split_named(folder) or folder for folder in folders), form]) for form in forms]
