"""Segments images of any size with a window of one size, so that XLA compiles once and memory stays bounded."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_pipeline.decoding.scenes import Window
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.loaders import EvalLoader
from data_pipeline.options import ReadingOptions
from data_pipeline.segmentation.views import WholeView
from data_pipeline.stores.windowed import Image
from evaluation.inference import evaluating, left_out_by, normalised_for
from util import misc
from util.backends.eager import is_sharded
from util.errors import NotFinite

Tag = TypeVar("Tag")
_LONGEST_STEP = 2 / 3  # of the window
_MOST_LOGITS = 1 << 24  # in a batch, on each device
_MOST_PIXELS = 1 << 20  # likewise, since each has activations
_PANEL_VALUES = 1 << 25  # logits and pixels, of one row of a panel's windows


class WholeImages:
    """This rank's images, with their indices. Scenes are read only where they are sliced."""

    def __init__(self, images: ImageSet, options: ReadingOptions) -> None:
        is_scene = np.array([images.scene_size(index) is not None for index in range(len(images))])
        self._images, self._scenes, self._others = images, np.flatnonzero(is_scene), np.flatnonzero(~is_scene)
        others = images.subset(self._others)
        self._loader = EvalLoader(others, WholeView((1, 1)), options, batch_size=1) if len(others) else None

    def __iter__(self) -> Iterator[tuple[int, Image]]:
        for ([image], _), [place] in self._loader or ():
            if place >= 0:
                yield int(self._others[place]), image
        for index in self._scenes[misc.get_rank() :: misc.get_world_size()].tolist():
            yield index, self._images.windowed(index)

    def left_out(self) -> list[str]:
        return left_out_by(self._loader, others=len(self._scenes)) if self._loader else []


@dataclass(frozen=True)
class Piece(Generic[Tag]):
    """The classes of a part of an image. An image's pieces come together, and cover it once."""

    tag: Tag
    window: Window
    classes: Tensor  # int16 [height, width]
    is_last: bool


def _starts(length: int, window: int) -> list[int]:
    """Evenly spaced, from one edge to the other."""
    spare = max(0, length - window)
    steps = math.ceil(spare / max(1, int(_LONGEST_STEP * window)))
    return np.linspace(0, spare, steps + 1).round().astype(int).tolist()


class _Panel(Generic[Tag]):
    """Some columns of an image. It adds up the windows that touch them, and holds logits for one row of those."""

    def __init__(self, name: str, image: Image, tag: Tag, config: Any, columns: slice) -> None:
        self.name, self._image, self._tag, self._columns, self._config = name, image, tag, columns, config
        height, width = config.input_size
        self._tops = _starts(image.shape[1], height)
        self._lefts = [left for left in _starts(image.shape[2], width) if columns.start - width < left < columns.stop]
        self._width, self._added = self._lefts[-1] + width - self._lefts[0], 0

    def windows(self) -> Iterator[Tensor]:
        (height, width), first = self._config.input_size, self._lefts[0]
        for top in self._tops:
            row = self._image[:, top : top + height, first : first + self._width][: self._config.in_chans]
            if row.shape[1:] != (height, self._width):
                row = F.pad(row, (0, self._width - row.shape[2], 0, height - row.shape[1]))
            yield from (row[:, :, left - first : left - first + width].clone() for left in self._lefts)

    def add(self, logits: Tensor) -> Piece[Tag] | None:
        """At the end of a row of windows: the rows of pixels that no later one covers."""
        (row, column), first = divmod(self._added, len(self._lefts)), self._lefts[0]
        if not self._added:
            self._sums = logits.new_zeros(*logits.shape[:2], self._width)
        self._sums[:, :, self._lefts[column] - first :][:, :, : logits.shape[2]] += logits
        self._added += 1
        if column + 1 < len(self._lefts):
            return None
        top, bottom = [*self._tops, self._image.shape[1]][row : row + 2]
        done = self._sums[:, : bottom - top, self._columns.start - first : self._columns.stop - first]
        is_last = (bottom, self._columns.stop) == tuple(self._image.shape[1:])
        piece = Piece(self._tag, (slice(top, bottom), self._columns), done.max(dim=0).indices.short(), is_last)
        self._sums = F.pad(self._sums[:, bottom - top :], (0, 0, 0, bottom - top))
        return piece


def segmented(
    model: Any, images: Iterable[tuple[str, Image, Tag]], batch_size: int, precision: str
) -> Iterator[Piece[Tag]]:
    """Of each of this rank's `(name, image, tag)`. Planes after the model's channels are not looked at.

    Where windows overlap, each one's logits count less towards its edges, where it sees least.
    """
    backend, config = misc.backend(), model.config
    devices, (height, width) = backend.device_count // misc.get_world_size(), config.input_size
    most = min(_MOST_LOGITS // config.nb_classes, _MOST_PIXELS) // (height * width)
    size = devices * max(1, min(batch_size // devices, most))
    panel_width = max(4 * width, _PANEL_VALUES // (height * (config.nb_classes + 2 * config.in_chans)))
    down, across = (torch.arange(1, side + 1).minimum(torch.arange(side, 0, -1)) / side for side in (height, width))
    owners: deque[_Panel[Tag]] = deque()

    def all_windows() -> Iterator[Tensor]:
        for name, image, tag in images:
            for left in range(0, image.shape[2], panel_width):
                panel = _Panel(name, image, tag, config, slice(left, min(image.shape[2], left + panel_width)))
                for window in panel.windows():
                    owners.append(panel)
                    yield window

    windows = all_windows()
    while True:
        batch = list(islice(windows, size))
        if not (misc.vote(bool(batch)) if is_sharded(model) else batch):  # shards must all take every step
            return
        for logits in _logits(model, batch, size, precision):
            panel = owners.popleft()
            if not logits.sum().isfinite():
                raise NotFinite(f"the model's output is not finite, first for {panel.name}")
            if piece := panel.add(logits * (down[:, None] * across)):
                yield piece


def _logits(model: Any, windows: list[Tensor], full_batch: int, precision: str) -> Tensor:
    backend = misc.backend()
    filled = windows or [torch.zeros(model.config.in_chans, *model.config.input_size)]
    if backend.device.type == "xla":
        filled = filled + filled[:1] * (full_batch - len(filled))
    with evaluating(model, precision):
        logits = model(normalised_for(model, backend.send(torch.stack(filled), backend.device)))
        return backend.fetch(logits.float())[: len(windows)]
