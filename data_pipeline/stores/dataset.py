"""The images of a user's map-style Dataset, whatever their type, channel order and scale."""

import copy
import os
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_pipeline.decoding import photographs
from data_pipeline.decoding.images import UnreadableImage, pixels_of
from data_pipeline.decoding.rasters import BYTES, DEPTHS, WORDS, Raster, filled, white_of
from data_pipeline.stores.arrays import Extent, has_channels_last, value_range
from data_pipeline.stores.dataset_items import (
    as_array,
    draws_at_random,
    image_in,
    is_repeatable,
    is_same_label,
    item_of,
    plain,
    probe,
)
from data_pipeline.stores.store import Note, Reading, Store, UnlikeImage
from util.errors import UsageError
from util.given_data import GivenData


class DatasetStore(Store):
    """What the set is like is judged from a few items, and every item that is read is held to that."""

    def __init__(self, data: GivenData, column: str | None) -> None:
        self.dataset, self.description, self.column, self.seed = data.content, data.name, column, 0
        self.skips_unreadable = True
        self.listed: tuple[str | int, list[Any]] | None = None  # labels that were not taken from the items
        self.mask_key: str | int | None = None
        self.probed = probe(self.dataset)
        self.is_repeatable = is_repeatable(self.dataset, self.probed)
        self.is_random = not self.is_repeatable or any(draws_at_random(self.dataset, row) for row in self.probed)
        self.is_encoded = not self.is_random

    def prepared(self, reading: Reading, rows: np.ndarray, note: Note) -> "DatasetStore":
        if not self.is_repeatable:
            note(
                f"{self.description} gives other pixels each time, from a generator of its own. The run cannot be "
                "repeated or resumed exactly, and knows this Dataset by its length alone: draw from torch, random or "
                "numpy.random"
            )
        store, images = copy.copy(self), [image_in(item, self.column) for item in self.probed.values()]
        arrays = [_bands_last(image) for image in images if not _is_picture(image)]
        store.channels = reading.channels or max([3] * (len(arrays) < len(images)) + [a.shape[2] for a in arrays])
        store._choose_scale([array for array in arrays if array.dtype != np.uint8], reading, note)
        return store

    def _choose_scale(self, wide: list[np.ndarray], reading: Reading, note: Note) -> None:
        values = np.concatenate([array.ravel() for array in wide]) if wide else np.zeros(1, np.uint8)
        low, high, has_nan = Extent.of([values], self.description)
        were_bytes = not wide or (not has_nan and _were_bytes(values, low, high))
        self.is_high_bit_depth = not were_bytes if reading.full_precision is None else reading.full_precision
        self.range: tuple[int, int] | None = None  # black and white, for values that are read on the scale of bytes
        self.depth = DEPTHS[white_of(values.dtype)]
        if not self.is_high_bit_depth:
            values = values if wide else values.astype(np.float32)
            self.range = value_range(
                values.dtype, self.description, low, high, (lambda _: None) if were_bytes else note
            )
            self.depth = WORDS if self.range[1] == 65535 else BYTES
            self.is_high_bit_depth = has_nan and reading.allows_floats
        reading.check_depth(self.description, self.depth)
        self.reading = replace(reading, depth=self.depth)

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))  # the Dataset may hold a lambda

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def __copy__(self) -> "DatasetStore":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def name(self, row: int) -> str:
        return self._file(row) or f"dataset[{row}]"

    def key(self, row: int) -> str:
        file = self._file(row)
        return os.path.relpath(file, self.dataset.root).replace(os.sep, "/") if file else str(row)

    def _file(self, row: int) -> str | None:
        """torchvision's ImageFolder lists them."""
        samples = getattr(self.dataset, "samples", ())
        is_listed = isinstance(samples, list) and len(samples) == len(self.dataset)
        is_folder = hasattr(self.dataset, "class_to_idx") and hasattr(self.dataset, "root")
        return str(samples[row][0]) if is_listed and is_folder else None

    def mask(self, row: int) -> Any:
        return item_of(self.dataset, row, self.seed)[self.mask_key]

    def drawn(self, seed: int) -> "DatasetStore":
        twin = copy.copy(self)
        twin.seed = seed
        return twin

    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        try:
            item = item_of(self.dataset, row, self.seed)
            image = image_in(item, self.column)
            pixels = np.atleast_3d(pixels_of(image, self.channels)) if _is_picture(image) else _bands_last(image)
        except OSError as error:
            failure = UnreadableImage if self.skips_unreadable else UsageError
            raise failure(f"cannot read {self.name(row)}: {error}") from error
        if self.listed and not is_same_label(label := plain(item[self.listed[0]]), listed := self.listed[1][row]):
            raise UsageError(f"{self.name(row)} has the label {label}, but its Dataset lists {listed}: mend the list")
        if (bands := pixels.shape[2]) != self.channels and {bands, self.channels} != {1, 3}:
            raise UsageError(
                f"{self.name(row)} has the shape {tuple(np.shape(image))} and so {bands} channel(s), but "
                f"{self.channels} are needed (by the other images, --in_chans or the checkpoint)"
            )
        if pixels.dtype.kind == "f" and np.isinf(pixels).any():
            raise UsageError(f"{self.name(row)} holds infinity. Replace it with NaN, which means no data")
        if self.range is None or (pixels.dtype == np.uint8 and self.depth == WORDS):
            self.reading.check_depth(self.name(row), DEPTHS[white_of(pixels.dtype)])
        if not self.is_high_bit_depth:
            pixels = self._bytes(pixels, row)
        elif self.range is None:
            pixels = Raster(pixels, white_of(pixels.dtype), colours=bands).floats(self.channels)
        else:
            pixels = Raster(self._levels(pixels, row), 255, colours=bands).floats(self.channels)
        return torch.from_numpy(np.array(pixels, order="C")).permute(2, 0, 1)

    def _levels(self, pixels: np.ndarray, row: int) -> np.ndarray:
        """From 0 to 255."""
        if pixels.dtype == np.uint8 or self.range is None:
            return pixels
        black, white = self.range
        levels = (pixels.astype(np.float32) - black) * (255 / (white - black))
        if (levels < -2.55).any() or (levels > 257.55).any():  # resizing overshoots a little
            raise UnlikeImage(
                f"{self.name(row)} has values from {np.nanmin(pixels):g} to {np.nanmax(pixels):g}, where the other "
                f"images lie from {black} to {white}. Give all images one scale, or give full_precision=True"
            )
        return levels

    def _bytes(self, pixels: np.ndarray, row: int) -> np.ndarray:
        if pixels.dtype != np.uint8:
            levels = self._levels(pixels, row)
            if (missing := np.isnan(levels)).any() and self.reading.allows_floats:
                raise UnlikeImage(
                    f"{self.name(row)} holds NaN, unlike the items that the Dataset was judged by."
                    " Give full_precision=True, so that it is filled with the mean"
                )
            pixels = np.rint(filled(levels, missing)).clip(0, 255).astype(np.uint8)
        if pixels.shape[2] == self.channels:
            return pixels
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return np.atleast_3d(pixels_of(picture, self.channels))


def _were_bytes(values: np.ndarray, low: float, high: float) -> bool:
    """Such as ToTensor's. They lose nothing as bytes, and then train just as the files that they came from."""
    if low < 0 or high > 255 or values.dtype.name == "uint16":
        return False
    if values.dtype.kind != "f":
        return True
    levels = values.astype(np.float64) * (255 if high <= 1 else 1)
    return levels.max() > 32 and np.abs(levels - np.rint(levels)).max() < 1e-3  # dimmer ones may be in any unit


def _is_picture(image: Any) -> bool:
    """Pillow's with 8 bits, which is read as its file would be."""
    return isinstance(image, Image.Image) and not photographs.is_high_bit_depth_grey(image)


def _bands_last(image: Any) -> np.ndarray:
    array = as_array(image)
    if array.dtype.kind not in "buif" or not array.size:
        raise UsageError(f"the Dataset has an image of {array.dtype} and shape {array.shape}, which holds no numbers")
    if array.ndim == 2:
        return array[..., None]
    is_ambiguous = array.shape[0] == array.shape[2]  # then as each library has it
    is_last = not isinstance(image, Tensor) if is_ambiguous else has_channels_last(array.shape)
    return array if is_last else array.transpose(1, 2, 0)
