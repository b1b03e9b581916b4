"""A batch is any nesting of tensors that share their first axis."""

from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from util.errors import UsageError


def batch_length(batch: Any) -> int:
    return next((len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)), 1)


def split_batch(batch: Any, pieces: int) -> list[Any]:
    size = -(-batch_length(batch) // pieces)
    rows = [slice(start, start + size) for start in range(0, batch_length(batch), size)]
    return [tree_map_only(Tensor, itemgetter(part), batch) for part in rows]


class Window:
    """The batches of one update. It can be gone through again, as after a lack of memory.

    Given their number as `size`, it takes each batch only when its turn comes, so that loading overlaps computing.
    """

    def __init__(self, batches: Iterable[Any], size: int | None = None) -> None:
        self._batches = iter(batches)
        self._loaded: list[Any] = []
        self._lengths: list[int] = []
        if size is None:
            self._load()
        self.size = size or max(1, len(self._loaded))

    def __iter__(self) -> Iterator[Any]:
        for index in range(self.size):
            if index == len(self._loaded):
                self._load(1)
            if index == len(self._loaded):
                raise UsageError("the loader ended before it gave the number of batches that its len() promises")
            if self._lengths[index] != self._lengths[0]:
                self._load()  # no guess at the remaining lengths is safe now
            yield self._loaded[index]

    def _load(self, count: int | None = None) -> None:
        for batch in islice(self._batches, count):
            self._loaded.append(batch)
            self._lengths.append(batch_length(batch))

    @property
    def lengths(self) -> list[int]:
        """Of all its batches. Those still to come are taken to be as long as the first."""
        return self._lengths + self._lengths[:1] * (self.size - len(self._lengths))
