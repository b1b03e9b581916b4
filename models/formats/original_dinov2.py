"""The files of DINOv2's authors: the released backbones, and the checkpoints of their training."""

import math
import re
from typing import Any

from torch import Tensor

from ..card import ModelCard, classic_crop_pct
from ..dinov2 import Dinov2Config
from ..errors import ModelError
from .statistics import statistics
from .weights import Weights

_RENAMINGS = {
    r"^blocks\.\d+\.(?=\d)": "blocks.",  # training puts the blocks into chunks, and numbers them throughout
    r"^register_tokens": "reg_token",
    r"\.mlp\.w12\.": ".mlp.fc1.",
    r"\.mlp\.w3\.": ".mlp.fc2.",
}
_PUBLISHED_WIDTHS, _HEAD_WIDTH = (384, 768, 1024, 1536), 64
_EVALUATED_SIDE = 224  # though the released positions are for 518


def is_dinov2(state: dict[str, Tensor]) -> bool:
    return "mask_token" in state and any(key.endswith(".ls1.gamma") for key in state)


def read_original_dinov2(stored: dict[str, Tensor], source: str, hints: dict[str, Any]) -> Weights:
    state = {key: value for key, value in stored.items() if key != "mask_token"}
    for pattern, name in _RENAMINGS.items():
        state = {re.sub(pattern, name, key): value for key, value in state.items()}
    width, channels, patch, _ = state["patch_embed.proj.weight"].shape
    if not (heads := hints.get("num_heads") or (width in _PUBLISHED_WIDTHS and width // _HEAD_WIDTH)):
        raise ModelError(f"shapes do not tell how many attention heads {source} has at width {width}: give num_heads")
    side, swiglu = math.isqrt(state["pos_embed"].shape[1] - 1), any(".mlp.w12." in key for key in stored)
    config = Dinov2Config(
        input_size=(min(side * patch, _EVALUATED_SIDE),) * 2,
        in_chans=channels,
        patch_size=patch,
        embed_dim=width,
        depth=sum(key.endswith(".ls1.gamma") for key in state),
        num_heads=heads,
        mlp_ratio=4.0 if swiglu else len(state["blocks.0.mlp.fc1.weight"]) / width,
        swiglu=swiglu,
        registers=state["reg_token"].shape[1] if "reg_token" in state else 0,
        position_side=side,
        antialias="reg_token" in state,
    )
    return Weights(
        config, state, ModelCard(*statistics({}, hints, channels), classic_crop_pct(config.input_size)), source
    )
