"""Where a set's masks come from."""

from abc import ABC, abstractmethod

from data_pipeline.segmentation.stored import StoredMask, read_mask, stored_layout
from data_pipeline.sources.files import PackedNames
from models.architectures import Size
from util.launch import usable_cores


class MaskSource(ABC):
    """Masks by row. An image's label is its mask's row, and so lasts through every subset."""

    threads = 1  # that may read it at once

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, row: int) -> str: ...

    @abstractmethod
    def stored(self, row: int) -> StoredMask:
        """Raises `OSError`."""

    @abstractmethod
    def image_layout(self, row: int) -> tuple[Size, int]:
        """Its image's stored size and EXIF turn. Raises `UnreadableImage`."""

    def drawn(self, seed: int) -> "MaskSource":
        """As `ImageSet.drawn`."""
        return self


class MaskFiles(MaskSource):
    def __init__(self, images: list[str], masks: list[str], ignore_exif: bool) -> None:
        self._images, self._masks, self._ignore_exif = PackedNames(images), PackedNames(masks), ignore_exif
        self.threads = usable_cores()

    def __len__(self) -> int:
        return len(self._masks)

    def name(self, row: int) -> str:
        return self._masks[row]

    def stored(self, row: int) -> StoredMask:
        return read_mask(self._masks[row], self._ignore_exif)

    def image_layout(self, row: int) -> tuple[Size, int]:
        return stored_layout(self._images[row], self._ignore_exif)


class ChainedMasks(MaskSource):
    def __init__(self, first: MaskSource, rows: int, second: MaskSource) -> None:
        """The first `rows` of one source, and then all of another."""
        self._first, self._rows, self._second = first, rows, second
        self.threads = min(first.threads, second.threads)

    def __len__(self) -> int:
        return self._rows + len(self._second)

    def _place(self, row: int) -> tuple[MaskSource, int]:
        return (self._first, row) if row < self._rows else (self._second, row - self._rows)

    def name(self, row: int) -> str:
        source, row = self._place(row)
        return source.name(row)

    def stored(self, row: int) -> StoredMask:
        source, row = self._place(row)
        return source.stored(row)

    def image_layout(self, row: int) -> tuple[Size, int]:
        source, row = self._place(row)
        return source.image_layout(row)

    def drawn(self, seed: int) -> "ChainedMasks":
        return ChainedMasks(self._first.drawn(seed), self._rows, self._second.drawn(seed))
