"""Masks that are drawn from polygons and run lengths, by COCO's own rule for a polygon's pixels."""

import base64
import io
import json
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from data_pipeline.decoding.rasters import check_size
from data_pipeline.segmentation.stored import StoredMask

BACKGROUND, IGNORED = "background", "__ignore__"  # the second is LabelMe's
_FINER = 5  # COCO rounds corners to this fraction of a pixel
_FAR = 10  # times the image's size, past which a corner is a mistake


class _Piece(NamedTuple):
    top: int
    left: int
    inside: np.ndarray  # bool [height, width]


def is_background(name: str) -> bool:
    return name.strip("_").lower() == BACKGROUND


def packed(size: tuple[int, int], shapes: Sequence[tuple[str, Any]]) -> bytes:
    """For the manifest. A shape is its class's name with polygons, COCO's run lengths, or a `png` at a `corner`."""
    return json.dumps([size, shapes], separators=(",", ":")).encode()


def drawn(content: bytes, classes: Sequence[str]) -> StoredMask:
    """A smaller shape lies over a larger one, whatever their order, and what none covers is class 0. Raises OSError."""
    (height, width), shapes = json.loads(content)
    check_size(height, width)
    numbers, found = {name: number for number, name in enumerate(classes)}, []
    for name, shape in shapes:
        if name not in numbers and name != IGNORED and not is_background(name):
            raise OSError(f'it has the class "{name}", which is not among {", ".join(classes[:20])}')
        try:
            found.append((-1 if name == IGNORED else numbers.get(name, 0), _piece(shape, height, width)))
        except (ValueError, TypeError, KeyError, IndexError, OverflowError) as error:
            raise OSError(f'a shape of the class "{name}" is malformed ({error})') from None
    values = np.zeros((height, width), np.int16)
    for number, (top, left, inside) in sorted(found, key=lambda each: -np.count_nonzero(each[1].inside)):
        values[top : top + inside.shape[0], left : left + inside.shape[1]][inside] = number
    return StoredMask(values).without(values < 0)


def _piece(shape: Any, height: int, width: int) -> _Piece:
    if isinstance(shape, list):
        return _of_polygons(shape, height, width)
    if "png" in shape:
        left, top = (int(each) for each in shape["corner"])
        inside = np.asarray(Image.open(io.BytesIO(base64.b64decode(shape["png"]))).convert("L")) > 0
        inside = inside[max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)]
        return _Piece(max(0, top), max(0, left), inside)
    if list(shape["size"]) != [height, width]:
        raise ValueError(f"its run lengths are for {shape['size']}, and the image is {[height, width]}")
    counts = np.array(_unpacked(shape["counts"]) if isinstance(shape["counts"], str) else shape["counts"], np.int64)
    if counts.ndim != 1 or (counts < 0).any() or counts.sum() != height * width:
        raise ValueError(f"its run lengths do not add up to the image's {height * width:,} pixels")
    inside = (np.arange(len(counts)) % 2 == 1).repeat(counts).reshape(width, height).T
    rows, columns = (np.flatnonzero(inside.any(axis=axis)).tolist() or [0] for axis in (1, 0))
    return _Piece(rows[0], columns[0], inside[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy())


def _unpacked(text: str) -> list[int]:
    """COCO's compressed run lengths. pycocotools would leave pixels unwritten if they fell short of the image."""
    counts: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not 0 <= code < 64 or shift > 40:
            raise ValueError("its run lengths are not in COCO's form")
        if not code & 32:  # the last five bits, whose highest is the sign
            counts.append(value - ((code & 16) << shift >> 4) + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _of_polygons(polygons: list[Any], height: int, width: int) -> _Piece:
    """Only the box around them is drawn, since a large image may have thousands."""
    from pycocotools import mask as coco

    corners = [np.array(each, np.float64).reshape(-1, 2) for each in polygons]
    if not all((np.abs(each) <= _FAR * max(height, width)).all() for each in corners):
        raise ValueError("a corner is no number, or lies far outside the image")
    if not (corners := [each for each in corners if len(each) > 2]):  # a click or a line has no area
        return _Piece(0, 0, np.zeros((0, 0), bool))
    least, most = np.vstack(corners).min(axis=0), np.vstack(corners).max(axis=0)
    left, top = start = np.clip(np.floor(least).astype(int) - 1, 0, (width - 1, height - 1))
    right, bottom = np.clip(np.ceil(most).astype(int) + 2, start + 1, (width, height))
    # Rounded before they are moved, so that they round as they would have in place.
    moved = [
        np.where(start > 0, np.floor(_FINER * each + 0.5) / _FINER - start, each).ravel().tolist() for each in corners
    ]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # NumPy's, about pycocotools' code
        inside = coco.decode(coco.merge(coco.frPyObjects(moved, bottom - top, right - left)))
    return _Piece(top, left, inside > 0)


def circle(centre: Sequence[float], on_it: Sequence[float]) -> list[float]:
    angles, radius = np.linspace(0, 2 * math.pi, 96, endpoint=False), math.dist(centre, on_it)
    return (np.array(centre) + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)).ravel().tolist()
