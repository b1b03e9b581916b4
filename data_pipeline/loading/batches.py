"""Makes one batch on the host: reads its images, crops them and collates them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.draws import Draws
from data_pipeline.image_set import ImageSet
from data_pipeline.views import Size, View
from util.errors import UsageError
from util.misc import derive_seed

# What a recipe's step takes, made from images (uint8, or normalised floats),
# their labels (zeros where there are none) and their randomness.
Collate = Callable[[Tensor, Tensor, Draws], Any]
Unreadable = dict[int, str]  # the cause, by index
HELD_BYTES = 8 << 20  # of decoded images before they are cropped, so that a batch of huge ones needs no more memory
SUBSTITUTES = 100


def images_and_labels(images: Tensor, labels: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    return images, labels


@dataclass(frozen=True)
class BatchMaker(Dataset):
    """Indexed by a whole batch's `Draws`, so that its random numbers are drawn in one go."""

    images: ImageSet
    view: View | None
    collate: Collate
    substitute: bool  # the next readable image for an unreadable one; otherwise a blank

    def __getitem__(self, draws: Draws) -> tuple[Any, Unreadable]:
        if self.images.is_batched:
            return self._viewed(self.images.batch(draws.indices), draws), {}
        assert self.view is not None
        unreadable: Unreadable = {}
        crops, shown, held, held_bytes = [], [], [], 0
        reader: Any = self.drawn(draws).windowed if self.view.slices_scenes else self.drawn(draws).read
        for image, index in self.read(reader, draws, unreadable):
            held.append(image)
            shown.append(index)
            held_bytes += image.nbytes
            if held_bytes > HELD_BYTES or len(shown) == len(draws.indices):
                crops.append(self.view.each(held, replace(draws, indices=draws.indices[: len(shown)][-len(held) :])))
                held, held_bytes = [], 0
        return self.collated(torch.cat(crops) if crops[1:] else crops[0], np.array(shown), draws), unreadable

    def drawn(self, draws: Draws) -> ImageSet:
        return self.images.drawn(derive_seed(draws.seed, draws.epoch, "transform"))

    def from_memory(self, pixels: Tensor, draws: Draws) -> Any:
        return self._viewed(
            pixels.index_select(0, torch.from_numpy(draws.indices).to(pixels.device, non_blocking=True)), draws
        )

    def _viewed(self, chosen: Tensor, draws: Draws) -> Any:
        return self.collated(self.view(chosen, draws) if self.view else chosen, draws.indices, draws)

    def collated(self, pixels: Tensor, shown: np.ndarray, draws: Draws) -> Any:
        labels = np.zeros_like(shown) if self.images.labels is None else self.images.labels[shown]
        targets = torch.from_numpy(labels)
        return self.collate(
            pixels.contiguous(), targets.long() if labels.dtype.kind in "iu" else targets.float(), draws
        )

    def read(
        self, reader: Callable[[int, Size | None], Tensor], draws: Draws, unreadable: Unreadable
    ) -> Iterator[tuple[Tensor, int]]:
        """Each image, with the index of the one that was really read."""
        assert self.view is not None
        count = len(self.images)
        for wanted, at_least in zip(draws.indices.tolist(), self.view.source_sizes(draws), strict=True):
            for attempt in range(min(count, SUBSTITUTES) if self.substitute else 1):
                index = (wanted + attempt) % count
                try:
                    image = reader(index, at_least)
                    break
                except UnreadableImage as error:
                    unreadable[index] = str(error)
            else:
                if self.substitute and self.images.streamed:  # a whole shard may be a held-out one's copy
                    raise UsageError(f"{SUBSTITUTES} images in a row cannot be trained on: {unreadable[wanted]}")
                image, index = torch.zeros(self.images.channels, *self.view.size, dtype=self.images.dtype), wanted
            yield image, index
