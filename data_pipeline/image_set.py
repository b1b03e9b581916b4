"""What every source of images looks like to the rest of the project."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.images import UnreadableImage
from data_pipeline.raw_labels import RawLabels
from models.card import ModelCard

if TYPE_CHECKING:
    from data_pipeline.segmentation.masks import Masks

Conversion = Callable[[Tensor], Tensor]  # of one image or of a batch alike


class ImageSet(ABC):
    """Images by index. Picklable, and cheap to hand to loader workers."""

    channels: int
    labels: np.ndarray | None  # for each image: an int64 index into the class names or raw labels, or its target
    is_encoded = False  # whether `read` decodes a file each time
    is_random = False  # whether `read` gives other pixels once the set is `drawn` anew

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """The file's path, or whatever else lets a person find the image."""

    def key(self, index: int) -> str:
        """The image's lasting name: relative to the data's root, and so the same wherever the data is mounted."""
        return str(index)

    def all_keys(self) -> Iterable[str]:
        """A source may give them faster than one by one."""
        return map(self.key, range(len(self)))

    @abstractmethod
    def read(self, index: int, at_least: tuple[int, int] | None = None) -> Tensor:
        """uint8 [channels, height, width], or float32 if `is_deep`, in any memory layout. Raises `UnreadableImage`.

        `at_least` (height, width) allows decoding at a reduced size that is no smaller.
        """

    @cached_property
    def is_deep(self) -> bool:
        """Whether `read` gives floats, as only a set that was opened at full precision does."""
        for index in range(len(self)):
            with suppress(UnreadableImage):
                return self.read(index).is_floating_point()
        return False

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.is_deep else torch.uint8

    @property
    def mapped_size(self) -> tuple[int, int] | None:
        """The height and width that all images have, if they lie decoded in a file and can all be read."""
        return None

    def batch(self, indices: np.ndarray) -> Tensor:
        """[images, channels, height, width], of images that have one size."""
        return torch.stack([self.read(index) for index in indices.tolist()])

    def encoded(self, index: int) -> bytes | None:
        """The content of the image's file, if it has one that can be read."""
        return None

    def stamp(self, index: int) -> bytes:
        """Changes whenever the image does."""
        try:
            pixels = self.read(index)
        except UnreadableImage:
            return b"unreadable"
        return repr(pixels.shape).encode() + pixels.numpy().tobytes()

    def stamps(self, indices: np.ndarray) -> Iterable[bytes]:
        """Changes whenever any of these images does. A source may do that faster than one by one."""
        return map(self.stamp, indices.tolist())

    def fingerprint(self, settings: object) -> str:
        """A name for what is computed from these images under `settings`."""
        digest = hashlib.blake2b(repr(settings).encode(), digest_size=16)
        for stamp in self.stamps(np.arange(len(self))):
            digest.update(stamp)
        return digest.hexdigest()

    def drawn(self, seed: int) -> "ImageSet":
        """The same images, under other draws of the random transforms that a user's Dataset may have."""
        return self

    def subset(self, indices: np.ndarray) -> "ImageSet":
        return Subset(self, indices)

    def converted(self, conversion: Conversion, channels: int | None = None) -> "ImageSet":
        return Converted(self, conversion, channels or self.channels)


class Subset(ImageSet):
    def __init__(self, whole: ImageSet, indices: np.ndarray) -> None:
        self.whole, self.indices = whole, indices
        self.channels, self.is_encoded, self.is_random = whole.channels, whole.is_encoded, whole.is_random
        self.labels = None if whole.labels is None else whole.labels[indices]

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.whole.name(int(self.indices[index]))

    def key(self, index: int) -> str:
        return self.whole.key(int(self.indices[index]))

    def read(self, index: int, at_least: tuple[int, int] | None = None) -> Tensor:
        return self.whole.read(int(self.indices[index]), at_least)

    def drawn(self, seed: int) -> "Subset":
        twin = copy.copy(self)
        twin.whole = self.whole.drawn(seed)
        return twin

    def encoded(self, index: int) -> bytes | None:
        return self.whole.encoded(int(self.indices[index]))

    def stamp(self, index: int) -> bytes:
        return self.whole.stamp(int(self.indices[index]))

    def stamps(self, indices: np.ndarray) -> Iterable[bytes]:
        return self.whole.stamps(self.indices[indices])

    def batch(self, indices: np.ndarray) -> Tensor:
        return self.whole.batch(self.indices[indices])

    @cached_property
    def is_deep(self) -> bool:
        return self.whole.is_deep

    @property
    def mapped_size(self) -> tuple[int, int] | None:
        return self.whole.mapped_size


class Converted(Subset):
    """A set whose images pass through a function as they are read. Its stamps do not cover that function."""

    def __init__(self, whole: ImageSet, conversion: Conversion, channels: int) -> None:
        super().__init__(whole, np.arange(len(whole)))
        self.conversion, self.channels = conversion, channels

    def read(self, index: int, at_least: tuple[int, int] | None = None) -> Tensor:
        return self.conversion(self.whole.read(index, at_least))

    def batch(self, indices: np.ndarray) -> Tensor:
        return self.conversion(self.whole.batch(indices))

    def encoded(self, index: int) -> None:
        return None


class TensorImages(ImageSet):
    """A small set held as one tensor, which can be augmented by the batch."""

    def __init__(
        self, pixels: Tensor, labels: np.ndarray | None, names: np.ndarray, keys: np.ndarray | None = None
    ) -> None:
        self.pixels, self.labels, self.names = pixels, labels, names  # [images, channels, height, width]
        self.keys = np.arange(len(pixels)) if keys is None else keys
        self.channels = pixels.shape[1]

    @classmethod
    def numbered(cls, pixels: Tensor, labels: np.ndarray | None, source: str) -> "TensorImages":
        return cls(pixels, labels, np.array([f"{source}[{index}]" for index in range(len(pixels))]))

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape)

    def name(self, index: int) -> str:
        return str(self.names[index])

    def key(self, index: int) -> str:
        return str(self.keys[index])

    def read(self, index: int, at_least: tuple[int, int] | None = None) -> Tensor:
        return self.pixels[index]

    def subset(self, indices: np.ndarray) -> "TensorImages":
        labels = None if self.labels is None else self.labels[indices]
        return TensorImages(self.pixels[torch.from_numpy(indices)], labels, self.names[indices], self.keys[indices])

    def batch(self, indices: np.ndarray) -> Tensor:
        return self.pixels.index_select(0, torch.from_numpy(indices))

    def converted(self, conversion: Conversion, channels: int | None = None) -> "TensorImages":
        return TensorImages(conversion(self.pixels), self.labels, self.names, self.keys)


@dataclass(frozen=True)
class Splits:
    """A data set as found. `val` is None where the source has no held-out split of its own."""

    train: ImageSet
    val: ImageSet | None
    class_names: tuple[str, ...]  # empty for unlabelled images
    description: str  # "built-in sample", "cifar10", or the path
    notes: list[str] = field(default_factory=list)  # what was ignored or assumed, to be shown once
    label_source: str = ""  # such as 'column "species" of train.csv', or "folder names"
    card: ModelCard | None = None  # once its statistics have been applied to the deep images
    stored_val: ImageSet | None = None  # and `val` as it was before that
    raw_labels: RawLabels | None = None  # in place of classes, until a task has made its targets of them
    task: str = "single"  # from then on, `class_names` name its outputs
    fitted: dict[str, Any] = field(default_factory=dict)  # by the task
    groups: np.ndarray | None = None  # each image's of `train` as it was found, by --group_column
    masks: "Masks | None" = None  # for segmentation, where an image's label is its row in them

    @property
    def has_classes(self) -> bool:
        """Whether the images' labels index `class_names`."""
        labels = None if self.masks else self.train.labels
        return bool(self.class_names) and labels is not None and labels.ndim == 1 and labels.dtype.kind in "iu"

    @property
    def held_out(self) -> ImageSet:
        """`val`, once a run has made sure that there is one."""
        assert self.val is not None
        return self.val
