"""A folder of image files, listed by the patterns that the user gives or that its layout has."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from data_pipeline import arrow
from data_pipeline.labels.values import escaped
from data_pipeline.manifest import Column, Listing, Manifest
from data_pipeline.names import split_named
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Account, Purpose, as_flags
from data_pipeline.readers.inventory import PARQUET, TABLES, Inventory, absolute_folder
from data_pipeline.readers.join import Candidates
from data_pipeline.readers.layouts import LAYOUTS, Layout, folder_layout
from data_pipeline.readers.mask_layouts import is_beside, known_layout, mask_folders, paired_layout
from data_pipeline.readers.pairing import band_files, fitting_masks, one_mask_each, refuse_band_files, with_id
from data_pipeline.readers.patterns import Matches, Pattern, any_of, literal
from data_pipeline.readers.tables import Listed, with_splits_of_folders
from data_pipeline.stores.encoded import BandStore, FileStore
from data_pipeline.stores.store import Store
from util.errors import UsageError


def choose_layout(inventory: Inventory, options: SourceOptions, purpose: Purpose) -> Layout:
    """The patterns that the user gave, and a known layout's for the rest."""
    given = Layout(_for_folder(inventory, options.images), _for_folder(inventory, options.masks), options.table or "")
    if purpose.labels == "masks":
        found = None if given.images and given.masks else known_layout(inventory)
        if not (found or (given.images and given.masks)) and (pairs := mask_folders(inventory, purpose)):
            found = paired_layout(inventory, pairs, by_id=True)
        found = found or LAYOUTS["no labels"].for_files(inventory)
        return Layout(given.images or found.images, given.masks or found.masks, given.table or found.table)
    masks = given.masks
    if not (masks or given.images or (purpose.labels == "none" and not _segments(purpose))):
        pairs, known = mask_folders(inventory, purpose), known_layout(inventory)
        patterns = [known.masks] if known else []
        patterns += [paired_layout(inventory, pairs, by_id=False).masks] if pairs else []
        masks = any_of(patterns or [""])
    if masks:
        inventory.leave_out(_selected(inventory, Pattern(masks, "--masks"), "--masks", given.masks).files, "masks")
    if given.images or purpose.labels == "none":
        return Layout(given.images or LAYOUTS["no labels"].for_files(inventory).images, masks, given.table)
    try:
        return Layout(folder_layout(inventory, purpose.scoring).images, masks, given.table)
    except UsageError:
        if not (given.table or options.label_column or options.path_column):
            raise
        return Layout(LAYOUTS["no labels"].for_files(inventory).images, masks, given.table)


def _segments(purpose: Purpose) -> bool:
    return purpose.card is not None and purpose.card.task == "segmentation"


def _for_folder(inventory: Inventory, text: str | None) -> str:
    """A folder's name stands for the images in it."""
    if text and (folder := text.replace("\\", "/").removeprefix("./").rstrip("/") + "/") in inventory.folder_numbers:
        return Layout(f"{literal(folder)}**/*.EXT").for_files(inventory).images
    return text or ""


def _selected(inventory: Inventory, pattern: Pattern, flag: str, is_given: object = True) -> Matches:
    """Whatever their suffix, but for tables where the pattern does not ask for those."""
    is_table = inventory.with_suffix(tuple(each for each in TABLES + PARQUET if each[1:] not in pattern.text.lower()))
    if not (matches := pattern.select(inventory, inventory.is_free & ~is_table)) and is_given:
        raise no_match(inventory, flag, pattern.text, inventory.is_image)
    return matches


def no_match(inventory: Inventory, flag: str, text: str, is_alike: np.ndarray) -> UsageError:
    example = f", which has files such as {inventory.path(int(np.argmax(is_alike)))}" if len(is_alike) else ""
    return UsageError(f"{as_flags(**{flag[2:]: text})} matches no file below {inventory.root}{example}")


def list_images(
    inventory: Inventory, layout: Layout, options: SourceOptions, purpose: Purpose, account: Account
) -> Listed:
    pattern, masks = Pattern(layout.images), None
    if layout.masks and purpose.labels == "masks":
        pattern, mask_pattern = with_id(pattern, "--images"), with_id(Pattern(layout.masks, "--masks"), "--masks")
        masks = _selected(inventory, mask_pattern, "--masks")
        inventory.use(masks.files)
        is_near = np.isin(inventory.folder_of, inventory.folder_of[masks.files]) & inventory.is_image
        if not options.images and (inventory.is_image & ~is_near).sum() >= len(masks) and not is_beside(layout):
            inventory.leave_out(np.flatnonzero(is_near), "in the masks' folders, and not named as they are")
    files = images = _selected(inventory, pattern, "--images")
    inventory.use(files.files)
    order = np.arange(len(files))
    if "band" in pattern.fields:
        places, bands = band_files(inventory, files, pattern)
        images, order = files.take(places[:, 0]), places.ravel()
        account.note(f"the bands are read in the order {', '.join(bands)}")
    elif not (options.images or purpose.is_resumed or (purpose.labels == "masks" and not masks)):
        refuse_band_files(inventory, images, pattern)

    # Names start below the folders that hold everything, and with masks at the data's own.
    depth = 0 if masks or purpose.labels == "none" else pattern.leading_folders()
    above = "".join(f"{name}/" for name in inventory.path(images.files[0]).split("/")[:depth])
    names = arrow.without_prefix(inventory.paths.take(files.files[order]), above)
    store: Store = FileStore(str(inventory.root / above), names)
    if "band" in pattern.fields:
        store, names = BandStore(store, len(bands)), names[:: len(bands)]
    manifest = _with_fields(Manifest.of(store, names), images, inventory)
    if masks:
        fitting = fitting_masks(inventory, images, masks, is_beside(layout))
        chosen = one_mask_each(inventory, images, fitting, [pattern, mask_pattern])
        shown = arrow.joined(f"{inventory.root}/", inventory.paths.take(pa.array(chosen, mask=chosen < 0)))
        manifest = manifest.with_columns(mask=shown)
        account.leave_out("masks that have no image", len(masks) - (chosen >= 0).sum())
    listing = Listing(manifest, str(inventory.root / above), (), _labels(images), "folder names", inventory.root)
    if listing.labels and not re.search(r"(^|/|,|\{)\{label\}/", pattern.text):
        listing = replace(listing, label_source="the files' paths")
    return Listed(listing, partial(_candidates, inventory, images, by_id=bool(options.images or masks)))


def _with_fields(manifest: Manifest, images: Matches, inventory: Inventory) -> Manifest:
    if "group" in images.fields:
        manifest = manifest.with_columns(group=arrow.texts(images.fields["group"]))
    if "split" in images.fields:
        splits = arrow.mapped(arrow.texts(images.fields["split"]), lambda name: split_named(name or "train"))
        return manifest.with_columns(split=splits)
    if any(split_named(label) for label in set(images.fields.get("label", ())) if label):
        return manifest  # a class called "train" is no split
    return with_splits_of_folders(manifest, _folders(inventory, images), inventory.root)


def _labels(images: Matches) -> list[Column]:
    """Classes go in the sorted order of their names, as in torchvision's `ImageFolder`."""
    if (labels := images.fields.get("label")) is None:
        return []
    classes = tuple(map(escaped, sorted(set(labels) - {None})))
    return [Column("", partial(arrow.texts, labels), classes=classes)]


def _candidates(inventory: Inventory, images: Matches, by_id: bool) -> Candidates:
    paths = inventory.absolute(images.files)
    if not (by_id and "id" in images.fields):
        return Candidates(paths)
    folders = _folders(inventory, images).dictionary_decode()
    return Candidates(paths, arrow.joined(folders, "/", arrow.paths(images.fields["id"])))


def _folders(inventory: Inventory, images: Matches) -> pa.DictionaryArray:
    """Each image's, as an absolute path."""
    numbers, which = np.unique(inventory.folder_of[images.files], return_inverse=True)
    folders = (absolute_folder(inventory.root) + inventory.folders[number] for number in numbers.tolist())
    return pa.DictionaryArray.from_arrays(which, arrow.paths(folder[:-1] for folder in folders))
