"""The quickstart's data: the built-in sample's clothes, laid over one another on a shaded floor."""

import numpy as np
import torch

from data_pipeline import arrow
from data_pipeline.draws import Draws
from data_pipeline.manifest import LabelInfo, Listing, Manifest
from data_pipeline.readers.named import SAMPLE
from data_pipeline.stores.store import TensorStore

_SIDE, _ITEMS = 56, 4
_DARKEST_CLOTH = 20  # the sample's own background is black


def list_scenes() -> list[Listing]:
    """Each of the sample's images is in one scene, of its own split."""
    listings = []
    with np.load(SAMPLE) as sample:
        info = LabelInfo(source="the sample", classes=("floor", *sample["class_names"].tolist()))
        for seed, name in enumerate(["train", "test"]):
            scenes, masks = _scenes(sample[f"{name}_images"][:, 0], sample[f"{name}_labels"], seed)
            names = arrow.numerals(0, len(scenes))
            manifest = Manifest.of(TensorStore(scenes, f"scenes/{name}", masks), names, split=name)
            listings.append(Listing(manifest.with_columns(mask=names).with_labels([], info), "built-in scenes"))
    return listings


def _scenes(pixels: np.ndarray, labels: np.ndarray, seed: int) -> tuple[torch.Tensor, np.ndarray]:
    count = len(pixels) // _ITEMS
    side, draws = pixels.shape[1], Draws(seed, 0, np.arange(count))
    order = Draws(seed, 0, np.arange(len(pixels))).bits("order")[:, 0].argsort()
    corners = (draws.uniform("corner", 2 * _ITEMS).numpy() * (_SIDE - side + 1)).astype(int).reshape(count, _ITEMS, 2)
    level, down, across = (40 * draws.uniform("floor", 3).numpy()).T[..., None, None]
    ramp = np.linspace(0, 1, _SIDE)
    scenes = (level + down * ramp[:, None] + across * ramp).astype(np.uint8)
    masks = np.zeros_like(scenes)
    for scene, item in np.ndindex(count, _ITEMS):
        index, (top, left) = order[scene * _ITEMS + item], corners[scene, item]
        place, covers = (scene, slice(top, top + side), slice(left, left + side)), pixels[index] >= _DARKEST_CLOTH
        scenes[place][covers], masks[place][covers] = pixels[index][covers], labels[index] + 1
    return torch.from_numpy(scenes[:, None]), masks
