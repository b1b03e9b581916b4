"""The quickstart's data: the built-in sample's clothes, laid over one another on a shaded floor."""

import numpy as np
import torch

from data_pipeline.draws import Draws
from data_pipeline.image_set import ImageSet, Splits, TensorImages
from data_pipeline.segmentation.sources import MaskSource
from data_pipeline.segmentation.stored import StoredMask
from data_pipeline.sources.named import open_sample
from models.architectures import Size

_SIDE, _ITEMS = 56, 4
_DARKEST_CLOTH = 20  # the sample's own background is black


class _ArrayMasks(MaskSource):
    def __init__(self, masks: np.ndarray) -> None:
        self._masks = masks

    def __len__(self) -> int:
        return len(self._masks)

    def name(self, row: int) -> str:
        return f"the mask of scene {row}"

    def stored(self, row: int) -> StoredMask:
        return StoredMask(self._masks[row])

    def image_layout(self, row: int) -> tuple[Size, int]:
        return (_SIDE, _SIDE), 1


def open_scenes() -> tuple[Splits, MaskSource]:
    """Each of the sample's images is in one scene, of its own split."""
    sample = open_sample()
    (train, train_masks), (val, val_masks) = _scenes(sample.train, 0), _scenes(sample.held_out, 1)
    splits = Splits(
        TensorImages.numbered(train, np.arange(len(train)), "scenes/train"),
        TensorImages.numbered(val, len(train) + np.arange(len(val)), "scenes/test"),
        ("floor", *sample.class_names),
        "built-in scenes",
        label_source="the sample",
    )
    return splits, _ArrayMasks(np.concatenate([train_masks, val_masks]))


def _scenes(clothes: ImageSet, seed: int) -> tuple[torch.Tensor, np.ndarray]:
    assert clothes.labels is not None
    pixels, count = clothes.batch(np.arange(len(clothes)))[:, 0].numpy(), len(clothes) // _ITEMS
    side, draws = pixels.shape[1], Draws(seed, 0, np.arange(count))
    order = Draws(seed, 0, np.arange(len(clothes))).bits("order")[:, 0].argsort()
    corners = (draws.uniform("corner", 2 * _ITEMS).numpy() * (_SIDE - side + 1)).astype(int).reshape(count, _ITEMS, 2)
    level, down, across = (40 * draws.uniform("floor", 3).numpy()).T[..., None, None]
    ramp = np.linspace(0, 1, _SIDE)
    scenes = (level + down * ramp[:, None] + across * ramp).astype(np.uint8)
    masks = np.zeros_like(scenes)
    for scene, item in np.ndindex(count, _ITEMS):
        index, (top, left) = order[scene * _ITEMS + item], corners[scene, item]
        place, covers = (scene, slice(top, top + side), slice(left, left + side)), pixels[index] >= _DARKEST_CLOTH
        scenes[place][covers], masks[place][covers] = pixels[index][covers], clothes.labels[index] + 1
    return torch.from_numpy(scenes[:, None]), masks
