"""What the items of a user's Dataset hold."""

import hashlib
import random
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from data_pipeline.names import LABEL_WORDS, some
from util.errors import UsageError, did_you_mean
from util.misc import derive_seed
from util.process_state import GLOBAL_GENERATORS, random_state_kept

_PROBED_ITEMS = 16
_IMAGE_KEYS = ("image", "img", "pixel_values")
_SHAPES = "An item is an image, (image, label) or a dict of them, and an image is Pillow's, an array or a tensor"


def item_of(dataset: Any, index: int, seed: int = 0) -> Any:
    """Whatever the Dataset's transforms draw from the global generators depends on `seed` and `index` alone."""
    with GLOBAL_GENERATORS, random_state_kept():
        _seed(derive_seed(seed, index))
        return dataset[index]


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def draws_at_random(dataset: Any, index: int) -> bool:
    """Whether making that item moves a global generator."""

    def next_draws(reads: bool) -> tuple[float, ...]:
        with GLOBAL_GENERATORS, random_state_kept():
            _seed(index)
            if reads:
                dataset[index]
            return random.random(), np.random.random(), torch.rand(()).item()

    return next_draws(reads=True) != next_draws(reads=False)


def probe(dataset: Any) -> dict[int, Any]:
    """A few items, spread over the set, by index."""
    items = {}
    for index in np.unique(np.linspace(0, len(dataset) - 1, _PROBED_ITEMS).astype(int)).tolist():
        try:
            items[index] = item_of(dataset, index)
        except OSError as error:  # the loader reports it
            failure = error
    if not items:
        raise UsageError(f"no item of the Dataset that was tried can be read: {failure}")
    return items


def is_repeatable(dataset: Any, items: dict[int, Any]) -> bool:
    return all(_pixels(item) == _pixels(item_of(dataset, index)) for index, item in items.items())


def digest_of(dataset: Any) -> str:
    """The same in every process for the same images, so that a run knows its own Dataset again."""
    _check(dataset)
    items = probe(dataset)
    digest = hashlib.sha256(b"".join(map(_pixels, items.values())) if is_repeatable(dataset, items) else b"")
    return digest.hexdigest()[:12]


def _check(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, Mapping):
        raise UsageError(f'the data is a {kind} of {some(dataset)}: give one split, such as data["train"]')
    if isinstance(dataset, Image.Image):
        raise UsageError("the data is one image: give [image]")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        hint = "give its .dataset" if hasattr(dataset, "dataset") else "give a path, a list or a map-style Dataset"
        raise UsageError(f"the data is a {kind}, which cannot be read by index: {hint}")
    if not len(dataset):
        raise UsageError(f"the data is an empty {kind}")
    shape: Any = getattr(dataset, "shape", ())
    if len(shape) == 3 and (shape[0] in (1, 3) or shape[2] in (1, 3, 4)):
        raise UsageError(
            f"data of shape {tuple(shape)} may be one image or several: give [image], or the shape N×1×H×W"
        )


def _is_image(value: object) -> bool:
    return isinstance(value, Image.Image) or len(getattr(value, "shape", ())) in (2, 3)


def as_array(image: Any) -> np.ndarray:
    if isinstance(image, torch.Tensor):
        return (image.float() if image.is_floating_point() else image).numpy(force=True)
    return np.asarray(image)


def _pixels(item: Any) -> bytes:
    parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else [item]
    with suppress(OSError):  # Pillow finds a damaged file only now
        return b"".join(hashlib.sha256(as_array(part).tobytes()).digest() for part in parts if _is_image(part))
    return b""


def image_in(item: Any, column: str | None) -> Any:
    image = item[0] if isinstance(item, tuple | list) and item else item
    if isinstance(item, Mapping):
        found = _chosen(item, column, _IMAGE_KEYS, "path_column") or [key for key in item if _is_image(item[key])]
        if len(found) != 1:
            raise UsageError(f"the Dataset's items have the keys {some(item)}: name the image's with path_column")
        image = item[found[0]]
    if not _is_image(image):
        what = f"the shape {tuple(image.shape)}" if hasattr(image, "shape") else f"a {type(image).__name__}"
        raise UsageError(f"the Dataset has {what} where an image belongs. {_SHAPES}")
    return image


def plain(label: Any) -> Any:
    """Numbers, text and lists, in place of tensors, arrays and tuples. A mask stays as it is."""
    if isinstance(label, tuple | list):
        return list(map(plain, label))
    return label.tolist() if hasattr(label, "tolist") and len(label.shape) < 2 else label


def is_same_label(one: Any, other: Any) -> bool:
    """As text too, since NaN equals nothing and masks compare by the pixel."""
    one, other = plain(one), plain(other)
    return repr(one) == repr(other) or (one == other) is True


def label_key(item: Any, column: str | None, class_columns: list[str]) -> str | int | None:
    """Where an item like this one has its label."""
    if isinstance(item, Mapping):
        only = [name.casefold() for name in class_columns if len(class_columns) == 1]
        return next(iter(_chosen(item, column, (*LABEL_WORDS, *only), "label_column")), None)
    return 1 if isinstance(item, tuple | list) and len(item) > 1 else None


def _chosen(item: Mapping[str, Any], asked: str | None, usual: tuple[str, ...], option: str) -> list[str]:
    keys = {str(key).casefold(): key for key in item}
    if asked and asked.casefold() not in keys:
        raise UsageError(f'{option} is "{asked}", but the items have {some(item)}.{did_you_mean(asked, keys)}')
    return [keys[name] for name in ([asked.casefold()] if asked else usual) if name in keys][:1]
