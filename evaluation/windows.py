"""Segments images of any size with a window of one size, so that XLA compiles once and memory stays bounded."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from evaluation.inference import evaluating, normalised_for
from util import misc
from util.backends.eager import is_sharded
from util.errors import NotFinite

Tag = TypeVar("Tag")
_LONGEST_STEP = 2 / 3  # of the window
_MOST_LOGITS = 1 << 24  # in a batch, on each device


def _starts(length: int, window: int) -> list[int]:
    """Evenly spaced, from one edge to the other."""
    spare = max(0, length - window)
    steps = math.ceil(spare / max(1, int(_LONGEST_STEP * window)))
    return np.linspace(0, spare, steps + 1).round().astype(int).tolist()


class _Canvas(Generic[Tag]):
    """Adds up one image's windows, which come row by row. It holds logits for one window's height only."""

    def __init__(self, name: str, image: Tensor, tag: Tag, window: tuple[int, int]) -> None:
        self.name, self.tag, self._window = name, tag, window
        self._size = height, width = image.shape[1:]
        self._image = F.pad(image, (0, max(0, window[1] - width), 0, max(0, window[0] - height)))
        self._corners = [(top, left) for top in _starts(height, window[0]) for left in _starts(width, window[1])]
        self._added, self._top, self._rows = 0, 0, list[Tensor]()

    def windows(self) -> Iterator[Tensor]:
        return (self._image[:, y : y + self._window[0], x : x + self._window[1]] for y, x in self._corners)

    def add(self, logits: Tensor) -> Tensor | None:
        """The image's classes, once this was its last window."""
        top, left = self._corners[self._added]
        if not self._added:
            self._band = logits.new_zeros(len(logits), self._window[0], self._image.shape[2])
        if done := top - self._top:
            self._rows.append(self._classes(done))
            self._band, self._top = F.pad(self._band[:, done:], (0, 0, 0, done)), top
        self._band[:, :, left : left + self._window[1]] += logits
        self._added += 1
        if self._added < len(self._corners):
            return None
        return torch.cat([*self._rows, self._classes(self._window[0])])[: self._size[0], : self._size[1]]

    def _classes(self, rows: int) -> Tensor:
        return self._band[:, :rows].max(dim=0).indices.short()


def segmented(
    model: Any, images: Iterable[tuple[str, Tensor, Tag]], batch_size: int, precision: str
) -> Iterator[tuple[Tensor, Tag]]:
    """For each of this rank's `(name, image, tag)`, its classes as int16 [height, width], with the tag.

    Where windows overlap, each one's logits count less towards its edges, where it sees least.
    """
    backend, config = misc.backend(), model.config
    devices, (height, width) = backend.device_count // misc.get_world_size(), config.input_size
    size = devices * max(1, min(batch_size // devices, _MOST_LOGITS // (config.nb_classes * height * width)))
    down, across = (torch.arange(1, side + 1).minimum(torch.arange(side, 0, -1)) / side for side in (height, width))
    owners: deque[_Canvas[Tag]] = deque()

    def all_windows() -> Iterator[Tensor]:
        for name, image, tag in images:
            canvas = _Canvas(name, image, tag, (height, width))
            for window in canvas.windows():
                owners.append(canvas)
                yield window

    windows = all_windows()
    while True:
        batch = list(islice(windows, size))
        if not (misc.vote(bool(batch)) if is_sharded(model) else batch):  # shards must all take every step
            return
        for logits in _logits(model, batch, size, precision):
            canvas = owners.popleft()
            if not logits.sum().isfinite():
                raise NotFinite(f"the model's output is not finite, first for {canvas.name}")
            if (classes := canvas.add(logits * (down[:, None] * across))) is not None:
                yield classes, canvas.tag


def _logits(model: Any, windows: list[Tensor], full_batch: int, precision: str) -> Tensor:
    backend = misc.backend()
    filled = windows or [torch.zeros(model.config.in_chans, *model.config.input_size)]
    if backend.device.type == "xla":
        filled = filled + filled[:1] * (full_batch - len(filled))
    with evaluating(model, precision):
        logits = model(normalised_for(model, backend.send(torch.stack(filled), backend.device)))
        return backend.fetch(logits.float())[: len(windows)]
