"""Which bands of an image a model gets: those that were chosen, or all, with grey and RGB converted."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from data_pipeline.decoding.rasters import LUMA
from data_pipeline.stores.store import Conversion, ConvertedStore, Note, Reading, Store, TensorStore
from util.errors import UsageError


def with_bands(source: Store, reading: Reading, rows: np.ndarray, note: Note) -> tuple[Store, int]:
    """`source`, prepared. And how many bands it holds, if some are chosen."""
    where, wanted = source.name(int(rows[0])), reading.channels
    if reading.may_change_channels and wanted and not reading.bands:
        own = source.prepared(replace(reading, channels=None), rows, lambda text: None)
        wanted = (
            wanted if _converts(own.channels, wanted) or (own.is_encoded and (own.channels, wanted) == (3, 4)) else None
        )
    if not reading.bands:
        return _with_channels(source.prepared(replace(reading, channels=wanted), rows, note), wanted, where), 0
    whole = source.prepared(replace(reading, channels=None), rows, note)
    listed, count = " ".join(map(str, reading.bands)), len(reading.bands)
    if reading.stored_bands not in (0, whole.channels):
        raise UsageError(
            f"{where} has {whole.channels} band(s), and the bands {listed} were chosen among {reading.stored_bands}, "
            "for the checkpoint or the other images. Give images with the same bands, or choose anew with --bands"
        )
    if max(reading.bands) >= whole.channels:
        raise UsageError(f"--bands {listed} counts from 0, and {where} has only bands 0 to {whole.channels - 1}")
    if wanted not in (None, count) and not _converts(count, wanted):
        if not reading.may_change_channels:
            raise UsageError(f"--bands names {count}, but {wanted} are needed (by --in_chans or the checkpoint)")
        wanted = None
    chosen = _converted(whole, partial(_chosen, bands=torch.tensor(reading.bands)), count)
    return _with_channels(chosen, wanted, where), whole.channels


def _converts(channels: int, wanted: int | None) -> bool:
    return channels == wanted or {channels, wanted} == {1, 3}


def _with_channels(store: Store, channels: int | None, where: str) -> Store:
    if channels is None or channels == store.channels:
        return store
    if not _converts(store.channels, channels):
        raise UsageError(
            f"{where} has {store.channels} channel(s), but {channels} are needed (by the other images, --in_chans or "
            "the checkpoint). Only 1 and 3 channels convert into each other. To choose some, give --bands"
        )
    return _converted(store, _recolour, channels)


def _converted(store: Store, conversion: Conversion, channels: int) -> Store:
    if isinstance(store, TensorStore):
        return TensorStore(torch.cat([conversion(chunk) for chunk in store.pixels.split(1024)]), depth=store.depth)
    return ConvertedStore(store, conversion, channels)


def _chosen(pixels: Tensor, bands: Tensor) -> Tensor:
    return pixels.index_select(-3, bands)


def _recolour(pixels: Tensor) -> Tensor:
    """[..., 1, height, width] to [..., 3, height, width], or back."""
    if pixels.shape[-3] == 1:
        return torch.cat([pixels] * 3, dim=-3)
    if pixels.is_floating_point():
        return (pixels * torch.from_numpy(LUMA)[:, None, None]).sum(dim=-3, keepdim=True)
    red, green, blue = pixels.int().split(1, dim=-3)
    # Pillow's own integer arithmetic, so that an array and its image files give the same grey.
    return ((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16).to(torch.uint8)
