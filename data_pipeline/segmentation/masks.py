"""A set's masks, by their rows in the manifest."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image
from torch import Tensor

from data_pipeline import arrow
from data_pipeline.decoding.images import upright
from data_pipeline.image_set import ImageSet
from data_pipeline.manifest import Manifest
from data_pipeline.segmentation.coding import Coding
from data_pipeline.segmentation.stored import Shade, StoredMask, mask_from, read_mask
from data_pipeline.stores.dataset_items import as_array
from data_pipeline.stores.encoded import BandStore, EncodedStore
from util.errors import UsageError

TASK = "segmentation"


@dataclass(frozen=True)
class MaskReader:
    manifest: Manifest
    ignore_exif: bool

    def is_file(self, entry: int) -> bool:
        return isinstance(self.manifest.location(entry)[0], EncodedStore | BandStore)

    def name(self, entry: int) -> str:
        if self.is_file(entry):
            return arrow.path_at(self.manifest.column("mask"), entry)
        return f"the mask of {self.manifest.describe(entry)}"

    def stored(self, entry: int) -> StoredMask:
        """Raises `OSError`."""
        if self.is_file(entry):
            return read_mask(self.name(entry), self.ignore_exif)
        store, row = self.manifest.location(entry)
        if isinstance(mask := store.mask(row), Image.Image):
            return mask_from(mask)
        array = as_array(mask)
        if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
            raise OSError(f"it is {array.dtype} of shape {array.shape}, and not a class number for each pixel")
        has_bands_first = array.ndim == 3 and array.shape[0] < array.shape[2]
        return mask_from(array.transpose(1, 2, 0) if has_bands_first else array)

    def unusable(self, entry: int, error: OSError) -> str:
        return f"{self.name(entry)} is no usable mask: {error.__cause__ or error}"


@dataclass(frozen=True)
class Masks:
    reader: MaskReader
    coding: Coding
    turns: np.ndarray  # the EXIF turn that lays each on its upright image
    sizes: np.ndarray  # [rows, 2], upright
    tallies: np.ndarray  # [tallies, 3]: a row, a class or `UNLABELLED`, and its pixels there
    problems: list[str]  # each names a file. A run refuses data that has any

    def read(self, entry: int) -> Tensor:
        """int16 [height, width] of class numbers and `UNLABELLED`, upright."""

        def class_of(shade: Shade) -> int:
            if (number := self.coding.class_of(shade)) is None:
                raise UsageError(f"{self.reader.name(entry)} has {self.coding.why_not([shade])}")
            return number

        try:
            return upright(self.reader.stored(entry).translated(class_of), int(self.turns[entry]))[0]
        except OSError as error:
            raise UsageError(self.reader.unusable(entry, error)) from error

    def drawn(self, seed: int) -> "Masks":
        manifest = self.reader.manifest
        manifest = replace(manifest, stores=tuple(store.drawn(seed) for store in manifest.stores))
        return replace(self, reader=replace(self.reader, manifest=manifest))

    def pixels(self, images: ImageSet) -> np.ndarray:
        """How many each class has in these images' masks and, last, how many are unlabelled."""
        _, classes, counts = self.tallies[np.isin(self.tallies[:, 0], images.entries)].T
        slots = len(self.coding.legend.names) + 1
        return np.bincount(classes % slots, counts, slots).astype(np.int64)

    def refuse_problems(self, shown: int = 5) -> None:
        if problems := self.problems:
            rest = [f"and {len(problems) - shown:,} more, which `check-data` lists"] if len(problems) > shown else []
            raise UsageError("\n  ".join([f"{len(problems):,} mask(s) cannot be used:", *problems[:shown], *rest]))
