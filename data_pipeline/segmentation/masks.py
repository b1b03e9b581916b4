"""A set's masks, by their rows in the manifest."""

from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image
from torch import Tensor

from data_pipeline import arrow
from data_pipeline.decoding.images import upright
from data_pipeline.decoding.scenes import Scene, Window, open_scene
from data_pipeline.image_set import ImageSet
from data_pipeline.manifest import Manifest
from data_pipeline.segmentation.coding import Coding
from data_pipeline.segmentation.shapes import drawn
from data_pipeline.segmentation.stored import Shade, StoredMask, mask_from, read_mask, read_mask_window
from data_pipeline.stores.dataset_items import as_array
from data_pipeline.stores.encoded import BandStore, EncodedStore
from data_pipeline.stores.store import Store
from util.errors import UsageError

TASK = "segmentation"


@dataclass(frozen=True)
class MaskReader:
    manifest: Manifest
    ignore_exif: bool
    frame: int | None = None
    classes: tuple[str, ...] = ()  # that number the shapes, where masks are drawn

    def is_file(self, entry: int) -> bool:
        return isinstance(self.manifest.location(entry)[0], EncodedStore | BandStore)

    def shapes(self, entry: int) -> bytes | None:
        return self.manifest.table["shapes"][entry].as_py() if self.manifest.has_shapes else None

    def scene(self, entry: int) -> Scene | None:
        return open_scene(self.name(entry)) if self.is_file(entry) else None

    def name(self, entry: int) -> str:
        if self.shapes(entry):
            return f"what {arrow.path_at(self.manifest.column('mask'), entry)} has for {self.manifest.describe(entry)}"
        if self.is_file(entry):
            return arrow.path_at(self.manifest.column("mask"), entry)
        return f"the mask of {self.manifest.describe(entry)}"

    def stored(self, entry: int, window: Window | None = None) -> StoredMask:
        """Raises `OSError`. Only a `scene` has windows."""
        if window and (scene := self.scene(entry)):
            return read_mask_window(scene, window)
        if shapes := self.shapes(entry):
            return drawn(shapes, self.classes)
        if self.is_file(entry):
            return read_mask(self.name(entry), self.ignore_exif, self.frame)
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


def without_gaps(mask: StoredMask, turn: int, image: Tensor) -> StoredMask:
    """Without the pixels at which no band of the upright `image` has data."""
    gaps = upright(image.isnan().all(dim=0).numpy(), {6: 8, 8: 6}.get(turn, turn))[0].numpy()  # as the mask is stored
    return mask.without(gaps)


@dataclass(frozen=True)
class Masks:
    reader: MaskReader
    coding: Coding
    turns: np.ndarray  # the EXIF turn that lays each on its upright image
    sizes: np.ndarray  # [rows, 2], upright
    tallies: np.ndarray  # [tallies, 3]: a row, a class or `UNLABELLED`, and its pixels there
    problems: list[str]  # each names a file. A run refuses data that has any
    # Where to read the images that have pixels without data, which are unlabelled.
    with_gaps: dict[int, tuple[Store, int]] = field(default_factory=dict)
    seed: int | None = None  # of a Dataset's random transforms

    def read(self, entry: int, window: Window | None = None) -> Tensor:
        """int16 [height, width] of class numbers and `UNLABELLED`, upright."""

        def class_of(shade: Shade) -> int:
            if (number := self.coding.class_of(shade)) is None:
                raise UsageError(f"{self.reader.name(entry)} has {self.coding.why_not([shade])}")
            return number

        try:
            mask, turn = self.reader.stored(entry, window), int(self.turns[entry])
            if entry in self.with_gaps:
                store, row = self.with_gaps[entry]
                store = store if self.seed is None else store.drawn(self.seed)
                mask = without_gaps(mask, turn, store.window(row, window) if window else store.read(row))
            return upright(mask.translated(class_of), turn)[0]
        except OSError as error:
            raise UsageError(self.reader.unusable(entry, error)) from error

    def drawn(self, seed: int) -> "Masks":
        manifest = self.reader.manifest
        manifest = replace(manifest, stores=tuple(store.drawn(seed) for store in manifest.stores))
        return replace(self, reader=replace(self.reader, manifest=manifest), seed=seed)

    def pixels(self, images: ImageSet) -> np.ndarray:
        """How many each class has in these images' masks and, last, how many are unlabelled."""
        _, classes, counts = self.tallies[np.isin(self.tallies[:, 0], images.entries)].T
        slots = len(self.coding.legend.names) + 1
        return np.bincount(classes % slots, counts, slots).astype(np.int64)

    def refuse_problems(self, shown: int = 5) -> None:
        if problems := self.problems:
            rest = [f"and {len(problems) - shown:,} more, which `check-data` lists"] if len(problems) > shown else []
            raise UsageError("\n  ".join([f"{len(problems):,} mask(s) cannot be used:", *problems[:shown], *rest]))
