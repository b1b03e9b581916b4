"""Masks drawn over their images."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from data_pipeline.normalisation import stretched
from evaluation.lettering import class_labels
from evaluation.pictures import GAP, LINE, as_rgb, legible

_CELL, _MAX_NAMED, _NAME_WIDTH = 256, 40, 170  # pixels, classes, pixels
_OPACITY = 0.55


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


def thinned(pixels: Tensor) -> Tensor:
    """Of a large image or mask, just enough rows and columns for a sheet's cell."""
    step = max(1, max(pixels.shape[-2:]) // (2 * _CELL))
    return pixels[..., ::step, ::step]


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
