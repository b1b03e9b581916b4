"""All masks are read once at the start, so that a faulty one is refused before any time is spent."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse

import numpy as np

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.decoding.scenes import strips
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.labels.classes import require_same_classes
from data_pipeline.manifest import Listing
from data_pipeline.names import some
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Purpose
from data_pipeline.segmentation.coding import UNLABELLED, Coding, choose_coding, stored_legend
from data_pipeline.segmentation.legend import Legend, find_legend
from data_pipeline.segmentation.masks import TASK, MaskReader, Masks, without_gaps
from data_pipeline.segmentation.shapes import BACKGROUND, is_background
from data_pipeline.segmentation.stored import MAX_CLASSES, Shade, stored_layout
from data_pipeline.stores.encoded import EncodedStore
from data_pipeline.stores.store import Store
from data_pipeline.stores.windowed import Image
from models.architectures import Size
from util.cluster import usable_cores
from util.errors import UsageError

_VOID = re.compile(r"_*(void|ignored?|unlabell?ed|unannotated|no.?data)_*", re.IGNORECASE)


@dataclass(frozen=True)
class _Found:
    counts: dict[Shade, int]
    size: Size = (0, 0)
    turn: int = 1
    problem: str = ""
    has_gaps: bool = False  # in its image
    no_data: float | None = None  # of the mask


def with_masks(splits: Splits, listings: Sequence[Listing], options: SourceOptions, purpose: Purpose) -> Splits:
    card = purpose.card if purpose.card and purpose.card.task == TASK else None
    fitted, ignore_index = card.fitted if card else {}, getattr(options, "ignore_index", None)
    ignore_index = fitted.get("ignore_index") if ignore_index is None else ignore_index
    legend = _legend(listings, ignore_index, card.class_names if card else ())
    if card:
        stored = stored_legend(card.class_names, fitted, purpose.card_source)
        require_same_classes((legend or stored).names, stored.names, purpose.card_source)
        legend = replace(legend, colours=legend.colours or stored.colours) if legend else stored

    manifest, sets = splits.train.manifest, dict.fromkeys(filter(None, (splits.train, splits.val)))
    reader, has_mask = (
        MaskReader(manifest, options.ignore_exif, options.frame, legend.names if legend else ()),
        manifest.has("mask"),
    )
    found, problems, with_gaps = dict[int, _Found](), list[str](), dict[int, tuple[Store, int]]()
    for images in sets:
        indices = np.flatnonzero(has_mask[images.entries])
        with ThreadPoolExecutor(usable_cores()) as pool:
            each = pool.map if reader.is_file(int(images.entries[0])) else map
            found |= zip(
                images.entries[indices].tolist(), each(partial(_examined, reader, images), indices), strict=True
            )
        for entry, row in zip(images.entries[indices].tolist(), images.rows[indices].tolist(), strict=True):
            if found[entry].has_gaps:
                with_gaps[entry] = images.store, row
        # A blank in a table says "no mask". A file that is not there may be a slip.
        is_lacking = ~has_mask[images.entries] & (manifest.numbers("line")[images.entries] == 0)
        for index in np.flatnonzero(is_lacking & (not options.lenient_data)).tolist():
            problems.append(f"{images.name(index)} has no mask. If it is unlabelled, give --lenient_data")
    combinations = {frozenset(found[entry].counts): reader.name(entry) for entry in reversed(found)}
    ignores_value, no_data = fitted.get("ignores_value", False), {one.no_data for one in found.values()}
    coding = choose_coding(combinations, legend, ignore_index, options.lenient_data, ignores_value, no_data)

    turns, sizes, tallies = np.ones(len(manifest), int), np.zeros((len(manifest), 2), int), []
    for entry, one in found.items():
        turns[entry], sizes[entry], pixels = one.turn, one.size, Counter[int]()
        for shade, count in one.counts.items():
            pixels[UNLABELLED if (number := coding.class_of(shade)) is None else number] += count
        if (without_data := math.prod(one.size) - pixels.total()) > 0:
            pixels[UNLABELLED] += without_data
        tallies += [(entry, *tally) for tally in pixels.items()]
        if strays := [shade for shade in one.counts if coding.class_of(shade) is None]:
            problems.append(f"{reader.name(entry)} has {coding.why_not(strays)}")
        problems += [one.problem] if one.problem else []
    masks = Masks(reader, coding, turns, sizes, np.array(tallies, np.int64).reshape(-1, 3), problems, with_gaps)
    if not (problems or card):
        _refuse_title(coding, frozenset().union(*combinations))
    splits.account.notes += [] if problems else _remarks(masks, splits, ignore_index, purpose.scoring)
    return replace(splits, class_names=coding.legend.names, task=TASK, fitted=coding.fitted(), masks=masks)


def _legend(listings: Sequence[Listing], ignore_index: int | None, learnt: tuple[str, ...]) -> Legend | None:
    if drawn := [listing.manifest.labels for listing in listings if listing.manifest.has_shapes]:
        # Shapes name their classes, so the numbers are free: a model's, those of classes.txt, or else their own order.
        listed = find_legend(listings, ignore_index)
        names = listed.names if listed else tuple(dict.fromkeys(name for labels in drawn for name in labels.classes))
        if len(drawn) < len(listings) and not (listed and is_background(names[0])):
            raise UsageError(
                f'to join polygons with other masks, list the classes in classes.txt, "{BACKGROUND}" first'
            )
        names = names if names and is_background(names[0]) else (BACKGROUND, *filterfalse(is_background, names))
        if len(names) > MAX_CLASSES:
            raise UsageError(f"{drawn[0].source} has {len(names):,} classes, and the limit is {MAX_CLASSES:,}")
        return Legend(learnt or names, source=(listed or drawn[0]).source)
    named = [
        Legend(each.classes, source=each.source) for listing in listings if (each := listing.manifest.labels).classes
    ]
    legends = [*named, *filter(None, [find_legend(listings, ignore_index)])]
    for other in legends[1:]:
        require_same_classes(other.names, legends[0].names, legends[0].source)
    return legends[0] if legends else None


def _examined(reader: MaskReader, images: ImageSet, index: int) -> _Found:
    entry = int(images.entries[index])
    if (scene := reader.scene(entry)) and images.scene_size(index):
        return _examined_by_windows(reader, entry, scene.size, images.windowed(index))
    try:
        mask = reader.stored(entry)
        counts, size = mask.counts(), mask.values.shape
    except OSError as error:
        return _Found({}, problem=reader.unusable(entry, error))
    try:
        store, row = images.manifest.location(entry)
        image = images.read(index) if images.is_high_bit_depth or not isinstance(store, EncodedStore) else None
        if isinstance(store, EncodedStore):
            image_size, image_turn = stored_layout(store.name(row), reader.ignore_exif)
        else:
            assert image is not None
            image_size, image_turn = _turned(image.shape[1:], 1), 1
    except UnreadableImage:  # the loader reports it, and leaves it out
        return _Found(counts, _turned(size, mask.orientation), mask.orientation)
    # A mask has seldom a tag of its own. It takes its image's, unless its shape shows that it was drawn upright.
    turn = image_turn if mask.orientation == 1 and size == image_size else mask.orientation
    turn = 1 if reader.shapes(entry) and size == _turned(image_size, image_turn) else turn  # tools show images upright
    (height, width), expected = _turned(size, turn), _turned(image_size, image_turn)
    if (height, width) == expected:
        if image is None or not images.is_high_bit_depth or not (images.store.is_random or image.isnan().any()):
            return _Found(counts, expected, turn, no_data=mask.no_data)
        return _Found(without_gaps(mask, turn, image).counts(), expected, turn, has_gaps=True, no_data=mask.no_data)
    return _Found(counts, problem=_other_size(reader.name(entry), (height, width), expected))


def _examined_by_windows(reader: MaskReader, entry: int, size: Size, image: Image) -> _Found:
    """The image is read too, since a damaged tile would otherwise end the run when a crop first meets it."""
    if size != image.shape[1:]:
        return _Found({}, problem=_other_size(reader.name(entry), size, image.shape[1:]))
    counts, has_gaps, no_data = Counter[Shade](), False, None
    for window in strips(size):
        try:
            pixels = image[:, *window]
        except UnreadableImage as error:
            return _Found({}, problem=str(error))
        try:
            mask = reader.stored(entry, window)
            if pixels.is_floating_point() and pixels.isnan().any():
                mask, has_gaps = without_gaps(mask, 1, pixels), True
            counts.update(mask.counts())
            no_data = no_data if mask.no_data is None else mask.no_data
        except OSError as error:
            return _Found({}, problem=reader.unusable(entry, error))
    return _Found(counts, size, has_gaps=has_gaps, no_data=no_data)


def _other_size(name: str, size: Size, expected: tuple[int, ...]) -> str:
    sizes = f"is {size[0]} pixels high and {size[1]} wide, and its image {expected[0]} and {expected[1]}"
    return f"{name} {sizes}. A mask has the size of its image"


def _turned(size: tuple[int, ...], orientation: int) -> Size:
    return (size[1], size[0]) if 5 <= orientation <= 8 else (size[0], size[1])


def _refuse_title(coding: Coding, shades: frozenset[Shade]) -> None:
    """Where only their order numbers the lines, one too many may be a title that shifts every class."""
    legend = coding.legend
    if not legend.is_numbered_by_order or coding.by_colour:
        return
    numbers = {shade.number for shade in shades} | {coding.class_of(shade) for shade in shades}
    last = len(legend.names) - 1
    if (
        _VOID.fullmatch(legend.names[last])
        and coding.ignore_index not in range(last + 1)
        and coding.ignore_index in numbers
    ):
        last -= 1  # that line stands for a value such as 255
    if last not in numbers:
        raise UsageError(
            f'no mask has class {last}, "{legend.names[last]}", so the first line of {legend.source} may be a title. '
            f'If so, remove it. If it is a class, number the lines, as in "0 {legend.names[0]}"'
        )


def _remarks(masks: Masks, splits: Splits, ignore_index: int | None, scoring: bool) -> list[str]:
    """`ignore_index` is the one that was asked for. Masks that nothing can be learnt from are refused."""
    legend, ignored, notes = masks.coding.legend, masks.coding.ignore_index, []
    if ignored != ignore_index:
        notes.append(f"{ignored} marks unlabelled pixels, as is usual. --ignore_index changes that")
    if masks.coding.ignores_value:
        ignored = None
    if ignored is not None and legend.source and 0 <= ignored < len(legend.names):
        notes.append(f'class {ignored}, "{legend.names[ignored]}", is unlabelled: it is never learnt or predicted')
    if scoring:
        return notes
    pixels, classes = masks.pixels(splits.train)[:-1], dict(enumerate(legend.names))
    if np.count_nonzero(pixels) < 2:
        hint = " Masks of 0 and 255 are two classes, if --ignore_index is not 255." if ignored == 255 else ""
        hint += " A value that a TIFF's no-data tag names is unlabelled: if it is a class, remove the tag."
        raise UsageError(f"the training masks of {splits.description} show fewer than two classes.{hint}")
    if absent := [f'"{name}"' for number, name in classes.items() if not pixels[number] and number != ignored]:
        notes.append(f"no training mask has the class(es) {some(absent)}")
    if void := [number for number, name in classes.items() if _VOID.fullmatch(name) and number != ignored]:
        notes.append(f'"{classes[void[0]]}" is a class like any other. To leave it out, give --ignore_index {void[0]}')
    return notes
