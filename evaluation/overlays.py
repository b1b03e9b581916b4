"""Masks drawn over their images."""

import colorsys
import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from data_pipeline.decoding.scenes import Window, spread_windows
from data_pipeline.normalisation import stretched
from data_pipeline.stores.windowed import Windowed
from evaluation.lettering import class_labels
from evaluation.pictures import GAP, LINE, as_rgb, legible

_CELL, _MAX_NAMED, _NAME_WIDTH = 256, 40, 170  # pixels, classes, pixels
_OPACITY = 0.55
_LARGE, _PLACES = 4 * _CELL, 5  # a longer image gets crops, which are chosen among this many along each side


def class_colours(count: int, listed: Sequence[Sequence[int] | None]) -> np.ndarray:
    """uint8 [count, 3]: those of classes.txt, or else hues that are a golden angle apart."""
    hues = [
        colorsys.hsv_to_rgb((0.6 + n * 0.382) % 1, (0.9, 0.55)[n // 3 % 2], (1, 0.7)[n // 6 % 2]) for n in range(count)
    ]
    own = [[round(255 * part) for part in hue] for hue in hues]
    return np.array([(listed and listed[number]) or own[number] for number in range(count)], np.uint8)


def overlay(image: Tensor, classes: Tensor | None, colours: np.ndarray) -> Image.Image:
    """Unlabelled pixels, which are negative, stay bare."""
    bare = Image.fromarray(as_rgb(stretched(image)[None])[0].permute(1, 2, 0).numpy())
    if classes is None:
        return bare
    numbers = classes.numpy()
    opacity = Image.fromarray((numbers >= 0).astype(np.uint8) * round(255 * _OPACITY))
    return Image.composite(Image.fromarray(colours[numbers]), bare, opacity)


class Excerpts:
    """Keeps, of an image's predicted classes, just what a sheet shows: a thinned overview, and crops at full size."""

    def __init__(self, image: Tensor | Windowed) -> None:
        self._image, size = image, image.shape[1:]
        self._step = max(1, max(size) // (2 * _CELL))
        rows, columns = (spread_windows(side, _CELL, _PLACES) for side in size)
        is_large = max(size) > _LARGE or isinstance(image, Windowed)
        self._crops = [(window, _blank(window)) for window in product(rows, columns) if is_large]
        self._overview = torch.zeros([math.ceil(side / self._step) for side in size], dtype=torch.int16)

    def add(self, window: Window, classes: Tensor) -> None:
        (rows, columns), step = window, self._step
        thinned = classes[-rows.start % step :: step, -columns.start % step :: step]
        self._overview[math.ceil(rows.start / step) :, math.ceil(columns.start / step) :][
            : len(thinned), : thinned.shape[1]
        ] = thinned
        for place, crop in self._crops:
            both = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(window, place, strict=True)]
            if all(start < stop for start, stop in both):
                crop[*_from(place, both)] = classes[*_from(window, both)]

    def rows(self, name: str, crops: int) -> list[tuple[str, Tensor, Tensor]]:
        """A caption, pixels and classes for each. A scene has no overview, and the crops are those with most edges."""
        image, step = self._image, self._step
        found = [(name, image[:, ::step, ::step], self._overview)] if isinstance(image, Tensor) else []
        for (rows, columns), classes in sorted(self._crops, key=lambda crop: -_edges(crop[1]))[:crops]:
            found.append(
                (f"{name}, from row {rows.start:,} and column {columns.start:,}", image[:, rows, columns], classes)
            )
        return found


def _blank(window: tuple[slice, ...]) -> Tensor:
    return torch.zeros([part.stop - part.start for part in window], dtype=torch.int16)


def _from(window: tuple[slice, ...], ends: list[tuple[int, int]]) -> list[slice]:
    return [slice(start - part.start, stop - part.start) for part, (start, stop) in zip(window, ends, strict=True)]


def _edges(classes: Tensor) -> int:
    return int(classes.diff(dim=0).count_nonzero() + classes.diff(dim=1).count_nonzero())


def overlay_row(image: Tensor, masks: Sequence[Tensor], colours: np.ndarray) -> list[Image.Image]:
    """The image bare and under each mask, at the size of a sheet's cell."""
    scale = _CELL / max(image.shape[1:])
    size = max(1, round(image.shape[2] * scale)), max(1, round(image.shape[1] * scale))
    kernel = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX
    return [overlay(image, classes, colours).resize(size, kernel) for classes in (None, *masks)]


def overlay_sheet(
    rows: Sequence[tuple[str, list[Image.Image]]], headings: Sequence[str], names: Sequence[str], colours: np.ndarray
) -> Image.Image:
    """Each row under its file's name, and a key to the first classes' colours at the side."""
    labels = class_labels(names[:_MAX_NAMED], range(min(len(names), _MAX_NAMED)), set())
    pitch, key = _CELL + GAP, len(headings) * (_CELL + GAP) + 4
    height = LINE + sum(LINE + GAP + cells[0].height for _, cells in rows)
    sheet = Image.new("RGB", (key + LINE + _NAME_WIDTH, max(height, LINE * (len(labels) + 2))), "white")
    pen, top = ImageDraw.Draw(sheet), LINE
    for column, heading in enumerate(headings):
        pen.text((column * pitch + 2, 0), heading, fill="black")
    for name, cells in rows:
        text, font = legible(name if len(name) < 80 else f"…{name[-79:]}")
        pen.text((2, top + 1), text, fill="grey", font=font)
        for column, cell in enumerate(cells):
            sheet.paste(cell, (column * pitch, top + LINE))
        top += LINE + GAP + cells[0].height
    for number, label in enumerate(labels):
        top, (text, font) = LINE * (number + 2), legible(label)
        pen.rectangle((key, top, key + LINE - 3, top + LINE - 3), tuple(colours[number].tolist()), "grey")
        pen.text((key + LINE, top), text, fill="black", font=font)
    return sheet
