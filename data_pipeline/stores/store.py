"""What all stores do, and those that are made of a tensor or of other stores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.decoding.rasters import BYTES
from data_pipeline.decoding.scenes import Window
from util.errors import UsageError

Conversion = Callable[[Tensor], Tensor]  # of one image or of a batch alike
Note = Callable[[str], None]


class UnlikeImage(UsageError):
    """It can be decoded, but not as its set or its model needs. It is never skipped, as a damaged one may be."""


@dataclass(frozen=True)
class Reading:
    channels: int | None = None  # unset: the data's own
    ignore_exif: bool = False
    full_precision: bool | None = False  # float32 in place of uint8; with None, if the data has more than 8 bits
    frame: int | None = None  # of a volume
    # Who set `full_precision`. A user's choice converts every depth, a model takes only its own, and a run
    # keeps to what it began with.
    chosen_by: Literal["recipe", "run", "model", "user"] = "recipe"
    depth: str = ""  # of the images that these are to join
    may_change_channels: bool = False  # to the data's own, where its bands do not convert into `channels`
    bands: tuple[int, ...] = ()  # none stands for all
    stored_bands: int = 0  # how many the images that `bands` were chosen for had, if that is known

    def like(self, store: "Store") -> "Reading":
        """For images that join those of a prepared store, or are held out from them."""
        chosen_by = "run" if self.full_precision is None else self.chosen_by
        return replace(
            self,
            channels=store.channels,
            full_precision=store.is_high_bit_depth,
            depth=store.depth,
            chosen_by=chosen_by,
            may_change_channels=False,
        )

    @property
    def allows_floats(self) -> bool:
        """Even 8-bit images become floats if they have pixels without data, since those must wait for the mean."""
        return self.full_precision is not False or self.chosen_by in ("run", "model")

    def check_depth(self, name: str, depth: str) -> None:
        if self.chosen_by == "user":
            return
        if self.depth and depth != self.depth:
            others = f"other images of the data hold {self.depth}"
        elif self.chosen_by == "model" and not self.depth and (depth != BYTES) != self.full_precision:
            others = f"the model takes {'more' if self.full_precision else BYTES}"
        else:
            return
        raise UnlikeImage(
            f"{name} holds {depth}, but {others}. Save them at one depth. Or, if they are on one scale with bytes as"
            " 255ths, wider integers as 65,535ths and floats as stored, give --full_precision"
        )


class Store(ABC):
    """Images by row. Picklable, and cheap to hand to loader workers. Only a `prepared` one can be read."""

    channels: int
    is_high_bit_depth = False  # whether `read` gives floats, which are NaN where there is no data
    depth = ""  # of the images as they are stored, such as "8 bits", if that is known
    is_encoded = False  # whether `read` decodes a file each time
    is_random = False  # whether `read` gives other pixels once the store is `drawn` anew

    def prepared(self, reading: Reading, rows: np.ndarray, note: Note) -> "Store":
        """With its channels and its depth settled, by what these rows hold."""
        return self

    def name(self, row: int) -> str:
        """The file's path, or whatever else lets a person find the image."""
        return f"image {row}"

    @abstractmethod
    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        """[channels, height, width] in any memory layout. Raises `UnreadableImage`.

        `at_least` (height, width) allows decoding at a reduced size that is no smaller.
        """

    def scene_size(self, row: int) -> tuple[int, int] | None:
        """The height and width of an image that is best read by `window`."""
        return None

    def window(self, row: int, window: Window) -> Tensor:
        return self.read(row)[:, *window]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.is_high_bit_depth else torch.uint8

    @property
    def mapped_size(self) -> tuple[int, int] | None:
        """The height and width that all images have, if they lie decoded in memory or in a file."""
        return None

    def batch(self, rows: np.ndarray) -> Tensor:
        """[images, channels, height, width], of images that have one size."""
        return torch.stack([self.read(row) for row in rows.tolist()])

    def encoded(self, row: int) -> bytes | None:
        """The content of the image's file, if it has one that can be read."""
        return None

    def mask(self, row: int) -> Any:
        """Pillow's image or an array, where masks are not files."""
        return None

    def stamps(self, rows: np.ndarray) -> Iterable[bytes]:
        """They change whenever any of these images does."""
        for row in rows.tolist():
            try:
                pixels = self.read(row)
                yield repr(pixels.shape).encode() + pixels.numpy().tobytes()
            except UnreadableImage:
                yield b"unreadable"

    def drawn(self, seed: int) -> "Store":
        """The same images, under other draws of the random transforms that a user's Dataset may have."""
        return self


class TensorStore(Store):
    def __init__(self, pixels: Tensor, source: str = "", masks: np.ndarray | None = None, depth: str = "") -> None:
        self.pixels, self.source, self.masks = pixels, source, masks  # [images, channels, height, width]
        self.channels, self.is_high_bit_depth = pixels.shape[1], pixels.is_floating_point()
        self.depth = depth if depth or self.is_high_bit_depth else BYTES

    def prepared(self, reading: Reading, rows: np.ndarray, note: Note) -> "TensorStore":
        if self.depth:
            reading.check_depth(self.name(int(rows[0])), self.depth)
        return self

    def name(self, row: int) -> str:
        return f"{self.source}[{row}]"

    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        return self.pixels[row]

    @property
    def mapped_size(self) -> tuple[int, int]:
        return self.pixels.shape[-2], self.pixels.shape[-1]

    def batch(self, rows: np.ndarray) -> Tensor:
        return self.pixels.index_select(0, torch.from_numpy(rows))

    def mask(self, row: int) -> np.ndarray | None:
        return None if self.masks is None else self.masks[row]


class ConvertedStore(Store):
    """Its images pass through a function as they are read. Its stamps do not cover that function."""

    def __init__(self, source: Store, conversion: Conversion, channels: int) -> None:
        self.source, self.conversion, self.channels = source, conversion, channels
        self.is_high_bit_depth, self.depth = source.is_high_bit_depth, source.depth
        self.is_encoded, self.is_random = source.is_encoded, source.is_random

    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        return self.conversion(self.source.read(row, at_least))

    def scene_size(self, row: int) -> tuple[int, int] | None:
        return self.source.scene_size(row)

    def window(self, row: int, window: Window) -> Tensor:
        return self.conversion(self.source.window(row, window))

    @property
    def mapped_size(self) -> tuple[int, int] | None:
        return self.source.mapped_size

    def batch(self, rows: np.ndarray) -> Tensor:
        return self.conversion(self.source.batch(rows))

    def stamps(self, rows: np.ndarray) -> Iterable[bytes]:
        return self.source.stamps(rows)

    def drawn(self, seed: int) -> "ConvertedStore":
        return ConvertedStore(self.source.drawn(seed), self.conversion, self.channels)


class MixedStore(Store):
    """Each of its rows is a row of one of several stores, which have the same channels and depth."""

    def __init__(self, stores: Sequence[Store], which: np.ndarray, rows: np.ndarray) -> None:
        self.stores, self.which, self.rows = stores, which, rows
        self.channels, self.depth = stores[0].channels, stores[0].depth
        self.is_high_bit_depth = any(store.is_high_bit_depth for store in stores)
        self.is_encoded = any(store.is_encoded for store in stores)

    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        return self._alike(self.stores[self.which[row]].read(int(self.rows[row]), at_least))

    def scene_size(self, row: int) -> tuple[int, int] | None:
        return self.stores[self.which[row]].scene_size(int(self.rows[row]))

    def window(self, row: int, window: Window) -> Tensor:
        return self._alike(self.stores[self.which[row]].window(int(self.rows[row]), window))

    def _alike(self, pixels: Tensor) -> Tensor:
        return pixels if pixels.dtype == self.dtype else pixels / 255

    def encoded(self, row: int) -> bytes | None:
        return self.stores[self.which[row]].encoded(int(self.rows[row]))

    def stamps(self, rows: np.ndarray) -> Iterable[bytes]:
        yield self.which[rows].tobytes()
        for number, store in enumerate(self.stores):
            yield from store.stamps(self.rows[rows[self.which[rows] == number]])


def resized(image: Tensor, size: Sequence[int], mode: str) -> Tensor:
    """Pixels without data stay so, and do not spread to their neighbours."""
    if not image.is_floating_point() or not (missing := image.isnan()).any():
        return F.interpolate(image[None], size, mode=mode, antialias=mode == "bicubic")[0]
    total, weight = F.interpolate(
        torch.stack([image.nan_to_num(), (~missing).float()]), size, mode="bilinear", antialias=True
    )
    return (total / weight).masked_fill_(weight < 0.5, torch.nan)
