"""Checkpoints of the original MAE programs. Shapes tell most of the architecture, and the saved `args` the rest."""

import itertools
import math
import re
from typing import Any

import torch
from torch import Tensor

from ..architectures import PUBLISHED_HEADS, MAEConfig, Size, ViTConfig, as_size, named_sizes
from ..card import ModelCard, classic_crop_pct
from ..errors import ModelError
from ..patches import sincos_positions
from .checks import check_held
from .files import state_of
from .statistics import flag_statistics, mmpretrain_statistics, statistics
from .weights import Weights
from .wrappers import saved_settings


def read_original(checkpoint: dict[str, Any], source: str, hints: dict[str, Any]) -> Weights:
    return read_vit(state_of(checkpoint), checkpoint, source, hints)


def read_vit(state: dict[str, Tensor], checkpoint: dict[str, Any], source: str, hints: dict[str, Any]) -> Weights:
    """`hints` supply what neither shapes nor the checkpoint's settings tell, such as head counts."""
    saved = saved_settings(checkpoint)
    check_held(state, source)
    if state.keys() & {"blocks.0.ls1.gamma", "blocks.0.gamma_1"}:  # without them it would compute something else
        raise ModelError(
            f"{source} scales its blocks' branches (LayerScale), which a plain ViT does not: "
            "give it as a folder of transformers or timm, such as facebook/dinov2-small"
        )
    try:
        fields = _encoder_fields(state, saved, hints, source)
        config: MAEConfig | ViTConfig
        if "decoder_embed.weight" in state:
            config = MAEConfig(**fields, **_decoder_fields(state, fields, saved, hints, source))
        else:
            config = ViTConfig(**fields, **_head_fields(state))
    except KeyError as missing:
        examples = ", ".join(list(state)[:3]) or "no tensors at all"
        raise ModelError(
            f"no matching keys in {source}: it lacks {missing} (it has {examples}). "
            "If it is one of timm's networks, name it with --model"
        ) from None
    stored = flag_statistics(saved, hints, source) | mmpretrain_statistics(checkpoint)
    mean, std = statistics(stored, hints, config.in_chans)
    return Weights(config, state, ModelCard(mean, std, classic_crop_pct(config.input_size)), source)


def _encoder_fields(state: dict[str, Tensor], saved: dict[str, Any], hints: dict[str, Any], source: str) -> dict:
    width, channels, patch, _ = state["patch_embed.proj.weight"].shape
    ratio = len(state["blocks.0.mlp.fc1.weight"]) / width  # 3 in the "small" ViT that is as wide as the base one
    return {
        "input_size": _input_size(state["pos_embed"], patch, saved, hints, source),
        "in_chans": channels,
        "patch_size": patch,
        "embed_dim": width,
        "depth": _depth(state, "blocks"),
        "num_heads": _heads("num_heads", width, saved, hints, source, is_usual=ratio != 3),
        "mlp_ratio": ratio,
        "no_k_bias_in_vit": "blocks.0.attn.q_bias" in state,
    }


def _input_size(table: Tensor, patch: int, saved: dict[str, Any], hints: dict[str, Any], source: str) -> Size:
    """The saved size; or the one whose sine-cosine positions `table` is; or the user's; or else a square."""
    patches, width = table.shape[1] - 1, table.shape[2]
    grids = [(rows, patches // rows) for rows in range(1, patches + 1) if patches % rows == 0]
    sizes = [(rows * patch, columns * patch) for rows, columns in grids]

    def claimed(*values: Any) -> list[Size]:
        given = (value[-2:] if isinstance(value, list | tuple) else value for value in values)  # timm's has channels
        found = [as_size(value) for value in given if value and isinstance(value, int | list | tuple)]
        return [size for size in found if size in sizes]

    fixed = (
        size
        for size, grid in zip(sizes, grids, strict=True)
        if width % 4 == 0 and torch.allclose(table.float(), sincos_positions(grid, width), atol=0.01)
    )
    stored = claimed(saved.get("input_size"), saved.get("img_size"), (saved.get("model_kwargs") or {}).get("img_size"))
    size = next(itertools.chain(stored, fixed, claimed(hints.get("input_size"), math.isqrt(patches) * patch)), None)
    if size is None:
        raise ModelError(f"{source} has {patches} positions, which make no square: give its input_size")
    return size


def _decoder_fields(
    state: dict[str, Tensor], encoder: dict[str, Any], saved: dict[str, Any], hints: dict[str, Any], source: str
) -> dict[str, Any]:
    width = len(state["decoder_embed.weight"])
    downsample = state.get("decoder_downsample.weight")
    predicted_side = math.isqrt(len(state["decoder_pred.weight"]) // encoder["in_chans"])
    return {
        "decoder_embed_dim": width,
        "decoder_depth": _depth(state, "decoder_blocks"),
        "decoder_num_heads": _heads("decoder_num_heads", width, saved, hints, source),
        "decoder_downsampling": 1 if downsample is None else downsample.shape[-1],
        "pred_downsampling": predicted_side // encoder["patch_size"],
        **{name: saved[name] for name in ("norm_pix_loss", "mask_ratio", "mask_downsampling") if name in saved},
    }


def _head_fields(state: dict[str, Tensor]) -> dict[str, Any]:
    is_probe = "head.0.running_mean" in state
    head = state.get("head.1.weight" if is_probe else "head.weight")
    return {
        "nb_classes": 0 if head is None else len(head),
        "probe_head": is_probe,
        "global_pool": "fc_norm.weight" in state,
    }


def _depth(state: dict[str, Tensor], stack: str) -> int:
    return 1 + max((int(found[1]) for key in state if (found := re.match(rf"{stack}\.(\d+)\.", key))), default=0)


def _heads(
    name: str, width: int, saved: dict[str, Any], hints: dict[str, Any], source: str, is_usual: bool = True
) -> int:
    stated = saved[name] if isinstance(saved.get(name), int) and saved[name] > 0 else None
    published = PUBLISHED_HEADS[name].get(width) if is_usual else None
    heads = (named_sizes(saved.get("model")) or {}).get(name) or hints.get(name) or stated or published
    if not heads:
        raise ModelError(f"shapes do not tell how many attention heads {source} has at width {width}: give {name}")
    return heads
