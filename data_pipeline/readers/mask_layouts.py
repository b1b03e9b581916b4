"""Finds the patterns of a folder's images and masks: a known layout, or folders of masks beside folders of images."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from data_pipeline import arrow
from data_pipeline.decoding.images import SUFFIXES
from data_pipeline.names import IMAGE_WORDS, MASK_WORDS, SPLIT_WORDS, names_masks, split_named, words
from data_pipeline.purpose import Purpose
from data_pipeline.readers.inventory import Folder, Inventory
from data_pipeline.readers.layouts import LAYOUTS, Layout
from data_pipeline.readers.pairing import fitting_masks
from data_pipeline.readers.patterns import Pattern, any_of, literal
from data_pipeline.segmentation.stored import looks_like_a_mask

_ONLY_MASKS = ("masks", "labels", "annotations", "gt", "ground truth", "segmentations")  # which no class is called
_SPLIT_WORD = re.compile(rf"(?<![^\W\d_])({'|'.join(SPLIT_WORDS)})(?![^\W\d_])", re.IGNORECASE)
_CUT = re.compile(r"(?<=[^\W_])(?=[\W_])|(?<=\d)(?=[^\W\d_])|$")  # where an ending may begin
_PREFIX = re.compile(r"[^\W\d_]+[\W_]*")
_MAX_SIBLINGS = 16  # of a folder of images, that are looked into

Affixes = tuple[str, str]  # before and after the id


def known_layout(inventory: Inventory) -> Layout | None:
    """The first under which most masks have an image."""
    for layout in (layout.for_files(inventory) for layout in LAYOUTS.values() if layout.masks):
        if masks := Pattern(layout.masks).select(inventory, inventory.is_image):
            others = inventory.is_image.copy()
            others[masks.files] = False
            images = Pattern(layout.images).select(inventory, others)
            if 2 * sum(map(len, fitting_masks(inventory, images, masks, is_beside(layout)))) > len(masks):
                has_table = layout.table and Pattern(layout.table).select(inventory, ~inventory.is_image)
                return layout if has_table else replace(layout, table="")
    return None


def is_beside(layout: Layout) -> bool:
    return layout.images.rpartition("/")[0] == layout.masks.rpartition("/")[0]


def mask_folders(inventory: Inventory, purpose: Purpose) -> list[tuple[Folder, Folder]]:
    """Each folder of images with one of masks beside it: by both their names, or by one and what the files hold."""
    pairs, classes = [], purpose.card.class_names if purpose.card and purpose.labels != "masks" else ()
    for parent in inventory.tree(inventory.is_image).walk():
        if len(children := parent.filled) < 2:
            continue
        named = [(child, set(words(child.name))) for child in children]
        images = [(child, said - IMAGE_WORDS) for child, said in named if said & IMAGE_WORDS or split_named(child.name)]
        masks = [(child, said - MASK_WORDS) for child, said in named if said & MASK_WORDS]
        found = [(one, other) for one, subject in images for other, same in masks if subject == same]
        if not found and len(children) == 2:
            is_plain = [" ".join(words(child.name)) in _ONLY_MASKS for child in children]
            found = [(children[is_plain[0]], children[is_plain[1]])] if is_plain[0] != is_plain[1] else []
            found = [pair for pair in found if _affixes(inventory, *pair)[1]]
        tried = [] if found else [*product(children, [child for child, _ in masks])]
        if purpose.labels == "masks" and not (found and purpose.is_resumed):
            others = [child for child, said in named if not (said & (IMAGE_WORDS | MASK_WORDS | SPLIT_WORDS.keys()))]
            tried += product([child for child, _ in images], others)
        pairs += found + [pair for pair in tried if len(children) <= _MAX_SIBLINGS and _holds_masks(inventory, *pair)]
    return [pair for pair in pairs if pair[1].name not in classes]


def _holds_masks(inventory: Inventory, images: Folder, other: Folder) -> bool:
    firsts = (inventory.root / _paths(inventory, folder)[0] for folder in (images, other))
    return list(map(looks_like_a_mask, firsts)) == [False, True] and bool(_affixes(inventory, images, other)[1])


def paired_layout(inventory: Inventory, pairs: list[tuple[Folder, Folder]], by_id: bool) -> Layout:
    """Without `by_id`, it only tells the masks from the images."""
    images, masks = list[str](), list[str]()
    parents = {_with_split(_parent(one)) for one, _ in pairs}
    for one, other in pairs:
        above = _with_split(_parent(one))
        if len(parents) > 1:  # such as a folder for each class
            above = "".join(f"{name if name == '{split}' else '*'}/" for name in above.split("/")[:-1])
        of_images, of_masks = _affixes(inventory, one, other) if by_id else (("", ""), [])
        name = "{id}" if by_id else "*"
        for found, folder, forms in ((images, one, [of_images]), (masks, other, of_masks or [("", "")])):
            below = "{split}/" if folder.filled and all(split_named(child.name) for child in folder.filled) else ""
            inside = f"{above}{_with_split(folder.name)}/{below if '{split}' not in above else ''}**/"
            found += [inside + name.join(map(literal, form)) for form in forms]
    # A longer affix goes first, or it would be taken for a part of the id.
    images, masks = (sorted(found, key=lambda pattern: -len(pattern.rpartition("/")[2])) for found in (images, masks))
    return Layout(f"{any_of(images)}.EXT", f"{any_of(masks)}.EXT").for_files(inventory)


def _parent(folder: Folder) -> str:
    return folder.path.removesuffix(f"{folder.name}/")


def _with_split(path: str) -> str:
    """The first name of a split becomes the field."""
    names = literal(path).split("/")
    for place, name in enumerate(names):
        if split_named(name) or _SPLIT_WORD.search(name):
            is_just_that = split_named(name) and IMAGE_WORDS.isdisjoint(words(name))
            names[place] = "{split}" if is_just_that else _SPLIT_WORD.sub("{split}", name, count=1)
            break
    return "/".join(names)


def _paths(inventory: Inventory, folder: Folder) -> list[str]:
    first = inventory.folder_numbers[folder.path]  # those below it follow it
    start, stop = np.searchsorted(inventory.folder_of, [first, first + sum(1 for _ in folder.walk())])
    return arrow.path_list(inventory.paths[start:stop].filter(inventory.is_image[start:stop]))


def _affixes(inventory: Inventory, images: Folder, masks: Folder) -> tuple[Affixes, list[Affixes]]:
    """What all the images' names add to their ids, and what the masks' do, such that most of them pair."""
    stems, mask_stems = (
        {unicodedata.normalize("NFC", path.rpartition("/")[2].rpartition(".")[0]).lower() for path in paths}
        for paths in (_paths(inventory, images), _paths(inventory, masks))
    )
    start, end = os.path.commonprefix([*stems]), os.path.commonprefix([stem[::-1] for stem in stems])[::-1]  # noqa: RUF071
    prefix, ending = _PREFIX.match(start), re.search(r"[-_. ][^\W\d].*", end)
    best: tuple[int, Affixes, list[Affixes]] = 0, ("", ""), []
    for before, after in product({"": 0, prefix[0] if prefix else "": 0}, {"": 0, ending[0] if ending else "": 0}):
        ids = {stem.removeprefix(before).removesuffix(after) for stem in stems}
        counts = Counter(filter(None, (next(_forms(stem, ids), None) for stem in mask_stems)))
        most = min(len(ids), len(mask_stems)) / 2
        forms = [form for form, count in counts.most_common() if count > most or _marks_masks("".join(form))]
        if (paired := sum(counts[form] for form in forms)) > best[0]:
            best = paired, (before, after), forms
    return best[1:]


def _forms(stem: str, ids: set[str]) -> Iterator[Affixes]:
    """The ways in which this is an id with affixes, the longest id first."""
    prefix = _PREFIX.match(stem)
    for start in (0, prefix.end()) if prefix else (0,):
        for cut in reversed([match.start() for match in _CUT.finditer(stem, start)]):
            if stem[start:cut] in ids:
                yield stem[:start], stem[cut:]


def _marks_masks(affix: str) -> bool:
    return not affix or names_masks(affix) or affix in SUFFIXES or words(affix) in (["seg"], ["l"], ["m"])
