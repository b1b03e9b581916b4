"""`--device_augment`: the host only reads files, and the device decodes JPEGs by the batch and crops them."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from data_pipeline.decoding.images import is_plain_jpeg
from data_pipeline.decoding.rasters import BYTES
from data_pipeline.draws import Draws
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.batches import BatchMaker, Unreadable
from data_pipeline.views import Size
from util import misc
from util.errors import UsageError

# A batch's bytes in one tensor, which is one transfer between processes; each part's shape; the indices that were read.
Packed = tuple[Tensor, list[tuple[int, ...]], list[int]]


@dataclass(frozen=True)
class PackedFiles(Dataset):
    """The workers' half. Plain JPEGs stay encoded, as one-dimensional parts; Pillow decodes all else."""

    maker: BatchMaker

    def __getitem__(self, draws: Draws) -> tuple[Packed, Unreadable]:
        unreadable: Unreadable = {}
        parts, shown = zip(
            *self.maker.read(partial(self._read, self.maker.drawn(draws)), draws, unreadable), strict=True
        )
        flat = torch.cat([part.flatten() for part in parts])
        return (flat, [tuple(part.shape) for part in parts], list(shown)), unreadable

    def _read(self, images: ImageSet, index: int, at_least: Size | None) -> Tensor:
        content = images.encoded(index)
        if (
            content
            and images.store.depth == BYTES
            and not images.is_high_bit_depth
            and is_plain_jpeg(content, images.channels)
        ):
            return torch.frombuffer(bytearray(content), dtype=torch.uint8)
        return images.read(index, at_least)


def unpacked(
    maker: BatchMaker, packed: Packed, unreadable: Unreadable, draws: Draws, device: torch.device
) -> tuple[Any, Unreadable]:
    """The training process's half: the batch that `maker[draws]` gives, up to rounding, with its images on `device`."""
    assert maker.view is not None
    flat, shapes, shown = packed
    parts = [part.view(shape) for part, shape in zip(flat.split([math.prod(s) for s in shapes]), shapes, strict=True)]
    files = [part for part in parts if part.ndim == 1]
    try:
        decoded = iter(_decoded(files, maker.images.channels, device) if files else ())
    except RuntimeError as error:
        if misc.backend().is_out_of_memory(error):
            raise
        misc.warn(f"the device cannot decode a batch of JPEG files, so Pillow does: {error}")
        return maker[draws]  # which also names the damaged file
    images = [(next(decoded) if part.ndim == 1 else part).to(device, non_blocking=True) for part in parts]
    return maker.collated(maker.view.each(images, draws), np.array(shown), draws), unreadable


def _decoded(files: list[Tensor], channels: int, device: torch.device) -> list[Tensor]:
    try:
        from torchvision.io import ImageReadMode, decode_jpeg
    except ImportError:
        raise UsageError("--device_augment needs a torchvision that still has decode_jpeg, such as 0.29") from None
    if device.type == "cuda":
        # nvJPEG writes at once, also into freed memory that this stream's queued crops are still to read.
        torch.cuda.current_stream(device).synchronize()
    mode = ImageReadMode.RGB if channels == 3 else ImageReadMode.GRAY
    return decode_jpeg(files, mode, device if device.type == "cuda" else "cpu")
