"""An epoch of crops: as many of each image as it takes to cover it."""

import shutil
import tempfile
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.decoding.scenes import Window
from data_pipeline.image_set import ImageSet
from data_pipeline.stores.store import Store
from data_pipeline.views import Size
from util import misc

_CROPS_WORTH_KEEPING = 4  # an image with fewer is decoded for each
_MOST_BYTES = 32 << 30  # for each process


def crop_counts(sizes: np.ndarray, window: Size) -> np.ndarray:
    """For images of `sizes` [images, 2], their areas in windows. A side that is shorter counts as one window."""
    return np.maximum(sizes / window, 1).prod(axis=1).round().astype(np.int64)


def repeated(images: ImageSet, counts: np.ndarray) -> ImageSet:
    """Each image once for each of its crops. A repeat has an index of its own, and so draws a place of its own."""
    if counts.max() >= _CROPS_WORTH_KEEPING and not images.store.is_random:
        images = images.read_from(_DecodedOnce(images, counts))
    return images.subset(np.arange(len(images)).repeat(counts))


class _DecodedOnce(Store):
    """Keeps the largest images but scenes in a temporary file, of which a crop reads only its own part.

    The file has no name, so it is gone however the run ends. It takes half of the free space at most.
    """

    def __init__(self, images: ImageSet, counts: np.ndarray) -> None:
        self._images, self.channels, self.is_high_bit_depth = images, images.channels, images.is_high_bit_depth
        self._kept: dict[int, np.ndarray] = {}
        large = [index for index in np.argsort(-counts).tolist() if counts[index] >= _CROPS_WORTH_KEEPING]
        large = [index for index in large if not images.scene_size(index)]
        room = min(_MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // (2 * misc.get_world_size()))
        places = {}
        with suppress(OSError), tempfile.TemporaryFile() as file:  # on a full disk, each crop decodes its image
            for index in large:
                with suppress(UnreadableImage):  # the loader reports it
                    pixels = images.read(index).numpy()
                    if file.tell() + pixels.nbytes > room:
                        break
                    places[index] = file.tell(), pixels.shape, pixels.dtype
                    file.write(np.ascontiguousarray(pixels).data)
                    del pixels
            if places:
                file.flush()
                content = np.memmap(file, mode="r+")
                for index, (offset, shape, dtype) in places.items():
                    self._kept[index] = np.ndarray(shape, dtype, content, offset)
        if len(self._kept) < len(large):
            misc.say(f"{len(large) - len(self._kept):,} large image(s) are not kept decoded, which slows their crops")

    def read(self, row: int, at_least: Size | None = None) -> Tensor:
        return torch.from_numpy(self._kept[row]) if row in self._kept else self._images.read(row)

    def scene_size(self, row: int) -> Size | None:
        return self._images.scene_size(row)

    def window(self, row: int, window: Window) -> Tensor:
        return self._images.windowed(row)[:, *window]
