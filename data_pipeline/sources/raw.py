"""Labels for a task other than classes: their cells, left as they are."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.raw_labels import RawLabels
from data_pipeline.sources.groups import divided_groups
from data_pipeline.sources.labels import Part, join_listed
from data_pipeline.sources.request import Request
from util.errors import UsageError


def raw_labels(
    headings: Sequence[str], columns: Sequence[Sequence[str]], places: Sequence[str], source: str, request: Request
) -> RawLabels | None:
    """None where every cell is blank, as in a competition's test table."""
    if not any(map(any, columns)):
        return None
    return RawLabels(tuple(headings), np.array(columns, object).T, places, source, request.options.lenient_data)


def packed_labels(
    headings: Sequence[str], columns: Sequence[Sequence[str]], images: ImageSet, source: str, request: Request
) -> RawLabels | None:
    """Of a format that can hold an empty list, so that a blank is a missing label and not an image of no class."""
    raw = raw_labels(headings, columns, list(map(images.name, range(len(images)))), source, request)
    if raw is not None and not raw.lenient and (raw.cells.shape[1] > 1 or any(text[:1] == "[" for text in columns[0])):
        raw.require(raw.cells != "", "a value or a list", "Fill it in, with [] for no class, or remove the image.")
    return raw


def joined(train: RawLabels, val: RawLabels) -> RawLabels:
    """The held-out rows below the training rows, column for column."""
    width, headings = train.cells.shape[1], [{name.casefold() for name in each.headings} for each in (train, val)]
    if width > 1 and headings[0] and headings[0] <= headings[1]:
        val = val.in_order(train.headings)
    elif width != val.cells.shape[1] or (width > 1 and all(headings)):
        raise UsageError(f"the held-out labels, {val.source}, have other columns than {train.source}")
    cells = [train.cells, val.cells]
    if object in (train.cells.dtype, val.cells.dtype):
        cells = [each if each.dtype == object else each.astype(str).astype(object) for each in cells]
    return replace(train, cells=np.concatenate(cells), places=[*train.places, *val.places])


def join_parts(parts: Sequence[Part], description: object, notes: list[str], request: Request) -> Splits:
    """As `join_listed`, and for raw labels too: each image's label is then its row in them."""
    if (raw := parts[0].raw) is None:
        return join_listed(parts, description, notes, request)
    train, val = parts[0], parts[1] if parts[1:] else None
    train.images.labels = np.arange(len(raw))
    if val and val.raw is None:
        notes.append(f"{val.where} is not used: unlike {train.where}, it has no labels")
        val = None
    elif val and val.raw is not None:
        raw, val.images.labels = joined(raw, val.raw), len(raw) + np.arange(len(val.raw))
    if val and train.groups is not None and val.groups is not None:
        notes.extend(divided_groups(train.groups, val.groups))
    held_out = val.images if val else None
    return Splits(train.images, held_out, (), str(description), notes, raw.source, raw_labels=raw, groups=train.groups)
