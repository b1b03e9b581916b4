"""The masks of a user's Dataset, whose items are `(image, mask)` or dicts."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from data_pipeline.segmentation.sources import MaskSource
from data_pipeline.segmentation.stored import StoredMask, mask_from
from data_pipeline.sources.dataset_images import DatasetImages
from data_pipeline.sources.dataset_items import as_array, is_repeatable, item_of, label_key
from data_pipeline.sources.folders import names_masks
from models.architectures import Size
from util.errors import UsageError


def mask_key(item: Any, column: str | None) -> str | int | None:
    """Where an item like this one has its mask."""
    named = [key for key in item if names_masks(str(key))] if isinstance(item, Mapping) and not column else []
    keys = [key for key in (*named, label_key(item, column, [])) if key is not None]
    found = [key for key in dict.fromkeys(keys) if isinstance(item[key], Image.Image) or np.ndim(item[key]) > 1]
    if len(found) > 1:
        raise UsageError(
            f"the Dataset's items have {' and '.join(map(str, found))}: name the mask's key with label_column"
        )
    return found[0] if found else None


class DatasetMasks(MaskSource):
    def __init__(self, images: DatasetImages, key: str | int) -> None:
        if not is_repeatable(images.dataset, images.probed):
            raise UsageError(
                "the Dataset's transforms have a random generator of their own, so a mask would not match its image. "
                "Leave them out, since the recipe crops and flips both, or draw from torch, random or numpy.random"
            )
        self._images, self._key = images, key

    def __len__(self) -> int:
        return len(self._images)

    def name(self, row: int) -> str:
        return f"the mask of {self._images.name(row)}"

    def stored(self, row: int) -> StoredMask:
        mask = item_of(self._images.dataset, row, self._images.seed)[self._key]
        if isinstance(mask, Image.Image):
            return mask_from(mask)
        array = as_array(mask)
        if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
            raise OSError(f"it is {array.dtype} of shape {array.shape}, and not a class number for each pixel")
        has_bands_first = array.ndim == 3 and array.shape[0] < array.shape[2]
        return mask_from(array.transpose(1, 2, 0) if has_bands_first else array)

    def image_layout(self, row: int) -> tuple[Size, int]:
        _, height, width = self._images.read(row).shape
        return (height, width), 1

    def drawn(self, seed: int) -> "DatasetMasks":
        twin = copy.copy(self)
        twin._images = self._images.drawn(seed)
        return twin
