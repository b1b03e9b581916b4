"""Gives each image its mask, and gathers the files of one image's bands."""

import re
from collections import defaultdict
from functools import cache

import numpy as np
import pyarrow.compute as pc

from data_pipeline import arrow
from data_pipeline.decoding.images import UnreadableImage, is_grey
from data_pipeline.names import IMAGE_WORDS, MASK_WORDS, some, split_named
from data_pipeline.purpose import as_flags
from data_pipeline.readers.inventory import Inventory
from data_pipeline.readers.layouts import BAND_NAMES
from data_pipeline.readers.patterns import Matches, Pattern, literal
from util.errors import UsageError


def with_id(pattern: Pattern, flag: str) -> Pattern:
    """In a pattern that lacks `{id}`, the first `*` of the file's name stands for it."""
    if "id" in pattern.fields:
        return pattern
    named = re.sub(r"(^|/)\*\*$", r"\1**/*", pattern.text)
    folder, slash, name = re.sub(r"(^|/)\*$", r"\1*.*", named).rpartition("/")
    if "*" not in name:
        raise UsageError(f"{flag} {pattern.text} needs {{id}}, the part of a name that an image and its mask share")
    return Pattern(folder + slash + name.replace("*", "{id}", 1), flag)


def fitting_masks(inventory: Inventory, images: Matches, masks: Matches, same_folder: bool) -> list[list[int]]:
    """For each image, the masks that have its fields, and that lie in the same ones of the folders that both use."""
    sides = [
        {number: _folder_names(inventory.folders[number]) for number in np.unique(inventory.folder_of[each.files])}
        for each in (images, masks)
    ]
    shared = set.intersection(*({name for names in side.values() for name in names} for side in sides))
    fields = [name for name in ("id", "split", "label", "group") if name in images.fields and name in masks.fields]

    def keys(matches: Matches, side: dict[int, list[str]]) -> zip:
        places = {n: n if same_folder else tuple(name for name in names if name in shared) for n, names in side.items()}
        spelt = (map(cache(split_named) if name == "split" else _folded, matches.fields[name]) for name in fields)
        return zip(map(places.get, inventory.folder_of[matches.files].tolist()), *spelt, strict=True)

    by_key = defaultdict(list)
    for key, file in zip(keys(masks, sides[1]), masks.files.tolist(), strict=True):
        by_key[key].append(file)
    return [by_key.get(key, []) for key in keys(images, sides[0])]


def _folded(text: str | None) -> str | None:
    return text and text.casefold()


def _folder_names(folder: str) -> list[str]:
    """train/, Training/ and train_labels/ are one name, and so are site1_images/ and site1_masks/."""
    names = []
    for name in folder.split("/")[:-1]:
        parts = [part for part in re.findall(r"[^\W\d_]+|\d+", name.casefold()) if part not in IMAGE_WORDS | MASK_WORDS]
        names.append(split_named(" ".join(parts)) or " ".join(parts))
    return list(filter(None, names))


def one_mask_each(
    inventory: Inventory, images: Matches, fitting: list[list[int]], patterns: list[Pattern]
) -> np.ndarray:
    """Each image's mask, or -1. `patterns` are those of the images and of the masks."""
    owners: dict[int, int] = {}
    for image, masks in zip(images.files.tolist(), fitting, strict=True):
        if masks[1:]:
            one, other = map(inventory.path, masks[:2])
            advice = as_flags(images=patterns[0].text, masks=_narrowed(patterns[1], one))
            raise UsageError(
                f"{inventory.root / inventory.path(image)} has two masks, {one} and {other}. Choose, as in {advice}"
            )
        if masks and (owner := owners.setdefault(masks[0], image)) != image:
            one, other = inventory.path(owner), inventory.path(image)
            advice = as_flags(images=_narrowed(patterns[0], one), masks=patterns[1].text)
            raise UsageError(
                f"{inventory.root / inventory.path(masks[0])} fits both {one} and {other}. Choose, as in {advice}"
            )
    return np.array([masks[0] if masks else -1 for masks in fitting], np.int64)


def _narrowed(pattern: Pattern, path: str) -> str:
    """To the files that are named as this one is."""
    match = pattern.match(path)
    assert match is not None
    folder, slash, _ = pattern.alternative_of(match).rpartition("/")
    return folder + slash + "{id}".join(map(literal, match.string.rpartition("/")[2].split(match["id"], 1)))


def band_files(inventory: Inventory, matches: Matches, pattern: Pattern) -> tuple[np.ndarray, list[str]]:
    """[images, bands] of places in `matches`, and the bands' names, sorted so that B2 goes before B10."""
    names = [name for name in matches.fields if name != "band"]
    bands, paths = matches.fields["band"].tolist(), arrow.path_list(inventory.paths.take(matches.files))
    keys = list(zip(*(matches.fields[name] for name in names), strict=True)) if "id" in names else []
    if len(set(zip(keys, bands, strict=False))) < len(bands):  # the fields alone do not tell the images apart
        keys = [(_without_band(pattern, path),) for path in paths]
    order = sorted(set(bands), key=lambda band: re.sub(r"\d+", lambda number: number[0].zfill(9), band.casefold()))
    by_image: dict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
    for place, (key, band) in enumerate(zip(keys, bands, strict=True)):
        by_image[key][band] = place
    for found in by_image.values():
        if lacking := [band for band in order if band not in found]:
            example = inventory.root / paths[next(iter(found.values()))]
            raise UsageError(f"the image of {example} lacks the band(s) {some(lacking)}. Add them, or move it away")
    return np.array([[found[band] for band in order] for found in by_image.values()]), order


def _without_band(pattern: Pattern, path: str) -> str:
    match = pattern.match(path)
    assert match is not None
    folder, slash, name = f"{match.string[: match.start('band')]}\0{match.string[match.end('band') :]}".rpartition("/")
    return folder + slash + name.replace(match["band"], "\0") if "\0" in folder else folder + slash + name


def refuse_band_files(inventory: Inventory, images: Matches, pattern: Pattern) -> None:
    """Where most files are grey and named for a band, and each image has the same ones."""
    ending = rf"(?i)(^|[/_. -])({BAND_NAMES})(_\d+m)?\.\w+$"
    named = images.files[arrow.to_numpy(pc.match_substring_regex(inventory.paths.take(images.files), ending))]
    if 2 * len(named) <= len(images):
        return
    found = [re.search(ending, path) for path in arrow.path_list(inventory.paths.take(named))]
    bands = defaultdict[str, set[str]](set)
    for match in filter(None, found):
        bands[match.string[: match.start(2)]].add(match[2].casefold())
    first, sets = found[0], set(map(frozenset, bands.values()))
    assert first is not None
    try:
        if len(sets) > 1 or len(min(sets)) < 2 or not is_grey(inventory.root / first.string):
            return
    except UnreadableImage:
        return
    # Folders that hold one image each are no classes.
    has_classes = len({stem.rpartition("/")[0] for stem in bands}) < len(bands)
    folders = pattern.text[: pattern.text.rindex("*")] if has_classes and "*" in pattern.text else "**/"
    name = "{id}" + first[1] if first[1].strip("/") else ""
    advice = f"{folders}{name}{{band}}{'_*m' if first[3] else ''}{literal(first.string[first.string.rindex('.') :])}"
    raise UsageError(
        f"{inventory.root} seems to have a file for each band ({some(sorted(min(sets)))}). To read those as one image, "
        f"give {as_flags(images=advice)}. If each file is an image, give {as_flags(images=pattern.text)}"
    )
