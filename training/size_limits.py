"""Limits on a model's size, far above any that has been trained, so that a slip of the finger is refused at once."""

import math
import os
from typing import Any

from util.errors import UsageError

MAX_SIDE, MAX_PATCH, MAX_WIDTH, MAX_DEPTH, MAX_HEADS = 16_384, 1024, 16_384, 1024, 1024
MAX_PATCHES = 2**16  # of one image


def check_vit_size(sizes: dict[str, Any]) -> None:
    """Refuses sizes that are each allowed, but not together. `sizes` are fields of a ViT or of an autoencoder."""
    patch, (height, width) = sizes["patch_size"], sizes.get("input_size", (0, 0))
    patches = (height // patch) * (width // patch)
    if patches > MAX_PATCHES:
        raise UsageError(
            f"--input_size {height} {width} makes {patches:,} patches of {patch} pixels, over the limit of"
            f" {MAX_PATCHES:,}: lower it, or raise --patch_size"
        )
    pixels, decoder_width = sizes.get("in_chans", 3) * patch**2, sizes.get("decoder_embed_dim", 0)
    weights = 12 * sizes["depth"] * sizes["embed_dim"] ** 2 + (pixels + patches) * sizes["embed_dim"]
    weights += 12 * sizes.get("decoder_depth", 0) * decoder_width**2
    weights += decoder_width * (pixels * sizes.get("pred_downsampling", 1) ** 2 + patches)
    if (merged := sizes.get("decoder_downsampling", 1)) > 1:
        weights += (merged * decoder_width) ** 2
    if 4 * weights > _memory():  # a model is built whole, in float32, before it is placed or sharded
        raise UsageError(
            f"a model of these sizes has {weights / 1e9:,.1f} billion weights, which take {4 * weights / 1e9:,.0f} GB,"
            f" and this machine has {_memory() / 1e9:,.0f} GB: lower its width, depth or --patch_size"
        )


def _memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
