"""Small images are decoded once and held as one tensor, which can be augmented by the batch."""

from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils.data import Dataset

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.image_set import ImageSet
from data_pipeline.stores.store import TensorStore
from data_pipeline.workers import can_fork, in_order
from util import misc
from util.cluster import usable_cores
from util.errors import UsageError

SMALL_SIDE, SMALL_BYTES = 64, 2 << 30  # a set within both is held in memory
CHUNK = 2000  # images; a second of decoding, which is worth a worker


def in_memory(images: ImageSet, num_workers: int | None = None) -> tuple[ImageSet, list[str]]:
    """Small images of one size as one tensor, and the errors of those left out. Other sets stay as they are."""
    if images.is_batched or images.store.is_random:
        return images, []
    shape = _first_shape(images)
    if max(shape[1:]) > SMALL_SIDE or len(images) * shape.numel() > SMALL_BYTES:
        return images, []
    if images.store.mapped_size:  # they lie decoded in a file, and need no copy
        return replace(images, is_batched=True), []
    if len(images) * shape.numel() * images.dtype.itemsize > SMALL_BYTES:
        return images, []
    pixels, count = torch.empty(len(images), *shape, dtype=images.dtype), 0
    unreadable: dict[int, str] = {}
    chunks = [range(start, min(start + CHUNK, len(images))) for start in range(0, len(images), CHUNK)]
    workers = min(len(chunks), usable_cores() // misc.get_world_size(), 16 if num_workers is None else num_workers)
    pays = workers > 1 and images.store.is_encoded and can_fork()
    with closing(in_order(_Chunks(images, shape), chunks, workers * pays)) as decoded:
        for chunk, errors in decoded:
            if chunk is None:
                return images, []
            pixels[count : count + len(chunk)] = torch.from_numpy(chunk)
            unreadable, count = unreadable | errors, count + len(chunk)
    kept = images.subset(np.delete(np.arange(len(images)), list(unreadable)))
    return kept.read_from(TensorStore(pixels[:count], depth=images.store.depth)), list(unreadable.values())


def _first_shape(images: ImageSet) -> torch.Size:
    errors = []
    for index in range(len(images)):
        try:
            return torch.Size(images.windowed(index).shape)
        except UnreadableImage as error:
            errors.append(str(error))
    raise UsageError(f"none of the {len(images)} images can be read. The first: {errors[0]}")


@dataclass(frozen=True)
class _Chunks(Dataset):
    images: ImageSet
    shape: torch.Size

    def __getitem__(self, indices: range) -> tuple[np.ndarray | None, dict[int, str]]:
        """No pixels, if an image has another shape. An array needs no shared memory, of which Docker has little."""
        pixels, unreadable, count = torch.empty(len(indices), *self.shape, dtype=self.images.dtype).numpy(), {}, 0
        for index in indices:
            try:
                image = self.images.windowed(index)
            except UnreadableImage as error:
                unreadable[index] = str(error)
                continue
            if image.shape != self.shape or not isinstance(image, torch.Tensor):
                return None, {}
            pixels[count], count = image.numpy(), count + 1
        return pixels[:count], unreadable
