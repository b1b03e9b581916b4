"""The images of a user's map-style Dataset, whatever their type, channel order and scale."""

import copy
import os
from typing import Any

import cloudpickle
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_pipeline.decoding import photographs
from data_pipeline.decoding.images import UnreadableImage, pixels_of
from data_pipeline.decoding.rasters import Raster, white_of
from data_pipeline.stores.arrays import has_channels_last, value_range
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
from data_pipeline.stores.store import Note, Reading, Store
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
        store._choose_scale([array for array in arrays if array.dtype != np.uint8], reading.full_precision, note)
        return store

    def _choose_scale(self, wide: list[np.ndarray], full_precision: bool | None, note: Note) -> None:
        values = np.concatenate([array.ravel() for array in wide]) if wide else np.zeros(1, np.float32)
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            raise UsageError(f"{self.description} holds NaN or infinity. Replace them, as numpy.nan_to_num does")
        were_bytes = not wide or _were_bytes(values, low, high)
        self.is_high_bit_depth = not were_bytes if full_precision is None else full_precision
        self.range = (0, 1)
        if not self.is_high_bit_depth:
            self.range = value_range(
                values.dtype, self.description, low, high, (lambda _: None) if were_bytes else note
            )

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
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            raise UsageError(f"{self.name(row)} holds NaN or infinity. Replace them, as numpy.nan_to_num does")
        if self.is_high_bit_depth:
            pixels = Raster(pixels, white_of(pixels.dtype), colours=bands).floats(self.channels)
        else:
            pixels = self._bytes(pixels, row)
        return torch.from_numpy(np.array(pixels, order="C")).permute(2, 0, 1)

    def _bytes(self, pixels: np.ndarray, row: int) -> np.ndarray:
        if pixels.dtype != np.uint8:
            black, white = self.range
            levels = (pixels.astype(np.float32) - black) * (255 / (white - black))
            if levels.min() < -2.55 or levels.max() > 257.55:  # resizing overshoots a little
                raise UsageError(
                    f"{self.name(row)} has values from {pixels.min():g} to {pixels.max():g}, where the other images "
                    f"lie from {black} to {white}. Give all images one scale, or give full_precision=True"
                )
            pixels = np.rint(levels).clip(0, 255).astype(np.uint8)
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
