"""What data looks like to the rest of the project: some rows of a manifest, ready to be read."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline import arrow
from data_pipeline.decoding.scenes import sample_of
from data_pipeline.labels.raw import RawLabels
from data_pipeline.labels.values import NO_CLASS
from data_pipeline.manifest import Manifest
from data_pipeline.purpose import Account
from data_pipeline.stores.bands import with_bands
from data_pipeline.stores.store import Conversion, ConvertedStore, MixedStore, Note, Reading, Store, TensorStore
from data_pipeline.stores.windowed import Image, TileStore, Windowed
from data_pipeline.streaming.store import StreamedStore
from models.card import ModelCard

if TYPE_CHECKING:
    from data_pipeline.segmentation.masks import Masks

_PROBED = 64


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images by index. Picklable, and cheap to hand to loader workers."""

    manifest: Manifest
    entries: np.ndarray  # each image's row in the manifest
    store: Store
    rows: np.ndarray  # and in the store
    labels: np.ndarray | None = None  # each image's target: a class's number or `NO_CLASS`, or what a task has made
    is_batched: bool = False  # whether the images have one size and need no decoding, and so are cropped by the batch
    bands: tuple[int, ...] = ()  # those that `store` gives, if some were chosen
    stored_bands: int = 0  # of this many

    @classmethod
    def of(cls, manifest: Manifest, entries: np.ndarray, reading: Reading, note: Note) -> "ImageSet":
        numbers, which = np.unique(manifest.numbers("store")[entries], return_inverse=True)
        rows, stores = manifest.numbers("row")[entries], list[Store]()
        for place, number in enumerate(numbers.tolist()):
            own, source = rows[which == place], manifest.stores[number]
            store, stored_bands = with_bands(source, reading, own, note)
            stores.append(store)
            reading = replace(reading.like(stores[0]), stored_bands=stored_bands)
        store, rows = (MixedStore(stores, which, rows), np.arange(len(rows))) if stores[1:] else (stores[0], rows)
        is_batched = isinstance(store, TensorStore)
        return cls(manifest, entries, store, rows, None, is_batched, reading.bands, reading.stored_bands)

    @classmethod
    def from_tensor(cls, pixels: Tensor, labels: np.ndarray | None = None, source: str = "") -> "ImageSet":
        store, rows = TensorStore(pixels, source), np.arange(len(pixels))
        return cls(Manifest.of(store, arrow.numerals(0, len(pixels))), rows, store, rows, labels, is_batched=True)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def channels(self) -> int:
        return self.store.channels

    @property
    def is_high_bit_depth(self) -> bool:
        """Whether `read` gives float32 in place of uint8, as only a set that was opened at full precision does."""
        return self.store.is_high_bit_depth

    @property
    def dtype(self) -> torch.dtype:
        return self.store.dtype

    @property
    def streamed(self) -> StreamedStore | None:
        """Where its images come from, if reading one may fetch a shard."""
        source = self.manifest.location(int(self.entries[0]))[0] if len(self) and self.store.is_encoded else None
        return source if isinstance(source, StreamedStore) else None

    def in_few_shards(self, count: int) -> np.ndarray:
        """Which images a sample of `count` may be drawn from. On a disk, that is all of them."""
        if not (store := self.streamed):
            return np.ones(len(self), bool)
        return store.in_few_shards(self.manifest.numbers("row")[self.entries], self.labels, count)

    def for_sampling(self, count: int) -> "ImageSet":
        return self.subset(np.flatnonzero(self.in_few_shards(count))) if self.streamed else self

    def name(self, index: int) -> str:
        return self.manifest.describe(int(self.entries[index]))

    def lasting_names(self) -> list[str]:
        """They are the same wherever the data is mounted."""
        return arrow.path_list(self.manifest.column("name").take(self.entries))

    def read(self, index: int, at_least: tuple[int, int] | None = None) -> Tensor:
        """As `Store.read`."""
        return self.store.read(int(self.rows[index]), at_least)

    def scene_size(self, index: int) -> tuple[int, int] | None:
        return self.store.scene_size(int(self.rows[index]))

    def windowed(self, index: int, at_least: tuple[int, int] | None = None) -> Image:
        """As `read`, but a scene is read only where it is sliced."""
        if size := self.scene_size(index):
            return Windowed((self.channels, *size), self.dtype, partial(self.store.window, int(self.rows[index])))
        return self.read(index, at_least)

    def sample(self, index: int, at_least: tuple[int, int] | None = None) -> Tensor:
        """As `read`, but a mosaic of a few windows stands for a scene."""
        if isinstance(image := self.windowed(index, at_least), Tensor):
            return image
        mosaic = sample_of(image.shape[1:], lambda window: image[:, *window].permute(1, 2, 0).numpy())
        return torch.from_numpy(mosaic).permute(2, 0, 1)

    def tiled(self, side: int) -> "ImageSet":
        """With each scene as tiles, and then without labels. A few images tell whether there are scenes."""
        if not any(map(self.scene_size, np.linspace(0, len(self) - 1, _PROBED).astype(int).tolist())):
            return self
        tiles = TileStore(self.store, self.rows, side)
        return replace(self.subset(np.arange(len(self)).repeat(tiles.counts)), labels=None).read_from(tiles)

    def batch(self, indices: np.ndarray) -> Tensor:
        return self.store.batch(self.rows[indices])

    @property
    def pixels(self) -> Tensor:
        """[images, channels, height, width], of images that have one size."""
        if isinstance(self.store, TensorStore) and np.array_equal(self.rows, np.arange(len(self.store.pixels))):
            return self.store.pixels
        return self.store.batch(self.rows)

    def encoded(self, index: int) -> bytes | None:
        return self.store.encoded(int(self.rows[index]))

    def fingerprint(self, settings: object) -> str:
        """A name for what is computed from these images under `settings`."""
        digest = hashlib.blake2b(repr((settings, self.bands) if self.bands else settings).encode(), digest_size=16)
        for stamp in self.store.stamps(self.rows):
            digest.update(stamp)
        return digest.hexdigest()

    def drawn(self, seed: int) -> "ImageSet":
        return replace(self, store=self.store.drawn(seed)) if self.store.is_random else self

    def subset(self, indices: np.ndarray) -> "ImageSet":
        labels = None if self.labels is None else self.labels[indices]
        return replace(self, entries=self.entries[indices], rows=self.rows[indices], labels=labels)

    def with_a_class(self) -> "ImageSet":
        """Of a set that has classes."""
        return self.subset(np.flatnonzero(self.labels != NO_CLASS))

    def read_from(self, store: Store) -> "ImageSet":
        """The same images, from a store that has just those, in order."""
        return replace(self, store=store, rows=np.arange(len(self)), is_batched=isinstance(store, TensorStore))

    def converted(self, conversion: Conversion) -> "ImageSet":
        if isinstance(self.store, TensorStore):
            return self.read_from(TensorStore(conversion(self.pixels)))
        return replace(self, store=ConvertedStore(self.store, conversion, self.channels))


@dataclass(frozen=True)
class Splits:
    """`val` is None where the data has no held-out split of its own. Data that is only scored is both."""

    train: ImageSet
    val: ImageSet | None
    description: str  # "built-in sample", "cifar10", or the path
    account: Account = field(default_factory=Account)
    class_names: tuple[str, ...] = ()  # once a task has made its targets, they name its outputs
    raw_labels: RawLabels | None = None  # until then, where they are not classes
    masks: "Masks | None" = None
    digests: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # by row, once a run has them
    is_test: bool = False  # whether `val` is a test split, on which nothing may be chosen
    is_made: bool = False  # or else was taken from the training images
    task: str = "single"
    fitted: dict[str, Any] = field(default_factory=dict)  # by the task
    card: ModelCard | None = None  # once its statistics have been applied to images that are floats
    stored_val: ImageSet | None = None  # and `val` as it was before that

    @property
    def label_source(self) -> str:
        return self.train.manifest.labels.source

    @property
    def has_classes(self) -> bool:
        """Whether the images' labels index `class_names`."""
        labels = self.train.labels
        return bool(self.class_names) and labels is not None and labels.ndim == 1 and labels.dtype.kind in "iu"

    @property
    def held_out(self) -> ImageSet:
        """`val`, once a run has made sure that there is one."""
        assert self.val is not None
        return self.val

    def digests_of(self, images: ImageSet) -> np.ndarray:
        return self.digests[images.entries]

    def only_labelled(self) -> "Splits":
        if self.raw_labels is not None:
            entries = self.raw_labels.entries
            return self.map(lambda images: images.subset(np.flatnonzero(np.isin(images.entries, entries))))
        if self.masks:
            return self.map(lambda images: images.subset(np.flatnonzero(images.manifest.has("mask")[images.entries])))
        return self.map(ImageSet.with_a_class) if self.has_classes else self

    def map(self, function: Callable[[ImageSet], ImageSet]) -> "Splits":
        """With `function` applied to each set of images."""
        train = function(self.train)
        return replace(self, train=train, val=train if self.val is self.train else self.val and function(self.val))
