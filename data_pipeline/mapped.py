"""Small images that lie decoded in a file are augmented by the batch as well, with no copy in memory."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from data_pipeline.image_set import Conversion, ImageSet, TensorImages


class MappedImages(TensorImages):
    """Gives the batches that its source would give as one tensor. The source has a `mapped_size`."""

    def __init__(self, source: ImageSet) -> None:
        self.source, self.channels, self.labels = source, source.channels, source.labels

    def __len__(self) -> int:
        return len(self.source)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), self.channels, *(self.source.mapped_size or ())

    @property
    def pixels(self) -> Tensor:  # type: ignore[override]
        """A copy of them all, such as a device needs."""
        return self.batch(np.arange(len(self)))

    def name(self, index: int) -> str:
        return self.source.name(index)

    def key(self, index: int) -> str:
        return self.source.key(index)

    def read(self, index: int, at_least: tuple[int, int] | None = None) -> Tensor:
        return self.source.read(index)

    def batch(self, indices: np.ndarray) -> Tensor:
        return self.source.batch(indices)

    def stamps(self, indices: np.ndarray) -> Iterable[bytes]:
        return self.source.stamps(indices)

    def subset(self, indices: np.ndarray) -> "MappedImages":
        return MappedImages(self.source.subset(indices))

    def converted(self, conversion: Conversion, channels: int | None = None) -> "MappedImages":
        return MappedImages(self.source.converted(conversion, channels))
