"""An image that is read only where it is sliced, and a set of scenes as tiles."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data_pipeline.decoding.scenes import Window
from data_pipeline.stores.store import Store


@dataclass(frozen=True)
class Windowed:
    """Stands in for a tensor [channels, height, width], in `image[:, rows, columns]`."""

    shape: tuple[int, int, int]
    dtype: torch.dtype
    read: Callable[[Window], Tensor]
    nbytes = 0  # that it holds

    def __getitem__(self, index: tuple[slice, slice, slice]) -> Tensor:
        rows, columns = (slice(*part.indices(side)[:2]) for part, side in zip(index[1:], self.shape[1:], strict=True))
        return self.read((rows, columns))[index[0]]


Image = Tensor | Windowed


class TileStore(Store):
    """Each scene of another store as a grid of tiles, and its other images whole."""

    def __init__(self, source: Store, rows: np.ndarray, side: int) -> None:
        self.source, self._rows, self._side = source, rows, side
        self.channels, self.is_high_bit_depth, self.depth = source.channels, source.is_high_bit_depth, source.depth
        self._sizes = [source.scene_size(row) for row in rows.tolist()]
        self.counts = np.array([math.prod(math.ceil(each / side) for each in size or ()) for size in self._sizes])
        self._starts = np.cumsum(self.counts) - self.counts

    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        image = int(np.searchsorted(self._starts, row, side="right")) - 1
        if not (size := self._sizes[image]):
            return self.source.read(int(self._rows[image]), at_least)
        place = divmod(row - int(self._starts[image]), math.ceil(size[1] / self._side))
        stops = [min(length, (number + 1) * self._side) for number, length in zip(place, size, strict=True)]
        rows, columns = (slice(max(0, stop - self._side), stop) for stop in stops)  # the last overlaps its neighbour
        return self.source.window(int(self._rows[image]), (rows, columns))

    def stamps(self, rows: np.ndarray) -> Iterable[bytes]:
        return (*self.source.stamps(self._rows), b"%d" % self._side, rows.tobytes())
