"""Checkpoints of the original MAE programs. Shapes tell most of the architecture, and the saved `args` the rest."""

import argparse
import math
import re
from typing import Any

from torch import Tensor

from ..architectures import PUBLISHED_HEADS, MAEConfig, ViTConfig, as_size, named_sizes
from ..card import IMAGENET_MEAN, IMAGENET_STD, ModelCard, classic_crop_pct
from ..errors import ModelError
from .files import state_of
from .weights import Weights


def read_original(checkpoint: dict[str, Any], source: str, hints: dict[str, Any]) -> Weights:
    """`hints` supply what neither shapes nor `args` tell, such as head counts."""
    state = state_of(checkpoint)
    args = checkpoint.get("args")
    saved = vars(args) if isinstance(args, argparse.Namespace) else args if isinstance(args, dict) else {}
    try:
        fields = _encoder_fields(state, saved, hints, source)
        config: MAEConfig | ViTConfig
        if "decoder_embed.weight" in state:
            config = MAEConfig(**fields, **_decoder_fields(state, fields, saved, hints, source))
        else:
            config = ViTConfig(**fields, **_head_fields(state))
    except KeyError as missing:
        examples = ", ".join(list(state)[:3]) or "no tensors at all"
        raise ModelError(f"no matching keys in {source}: it lacks {missing} (it has {examples})") from None
    # The originals knew only ImageNet's statistics. For other channel counts, their average stands in.
    mean, std = (s if config.in_chans == 3 else (sum(s) / 3,) * config.in_chans for s in (IMAGENET_MEAN, IMAGENET_STD))
    return Weights(config, state, ModelCard(mean, std, classic_crop_pct(config.input_size)), source)


def _encoder_fields(state: dict[str, Tensor], saved: dict[str, Any], hints: dict[str, Any], source: str) -> dict:
    width, channels, patch, _ = state["patch_embed.proj.weight"].shape
    patches = state["pos_embed"].shape[1] - 1
    candidates = (saved.get("input_size"), math.isqrt(patches) * patch, hints.get("input_size"))
    size = next((s for s in map(as_size, filter(None, candidates)) if s[0] * s[1] == patches * patch**2), None)
    if size is None:
        raise ModelError(f"{source} has {patches} positions, which make no square: give its input_size")
    return {
        "input_size": size,
        "in_chans": channels,
        "patch_size": patch,
        "embed_dim": width,
        "depth": _depth(state, "blocks"),
        "num_heads": _heads("num_heads", width, saved, hints, source),
        "mlp_ratio": len(state["blocks.0.mlp.fc1.weight"]) / width,
        "no_k_bias_in_vit": "blocks.0.attn.q_bias" in state,
    }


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
    head = state.get("head.weight", state.get("head.1.weight"))
    return {
        "nb_classes": 0 if head is None else len(head),
        "probe_head": "head.1.weight" in state,
        "global_pool": "fc_norm.weight" in state,
    }


def _depth(state: dict[str, Tensor], stack: str) -> int:
    return 1 + max((int(found[1]) for key in state if (found := re.match(rf"{stack}\.(\d+)\.", key))), default=0)


def _heads(name: str, width: int, saved: dict[str, Any], hints: dict[str, Any], source: str) -> int:
    heads = (named_sizes(saved.get("model")) or {}).get(name) or hints.get(name) or PUBLISHED_HEADS[name].get(width)
    if not heads:
        raise ModelError(f"shapes do not tell how many attention heads {source} has at width {width}: give {name}")
    return heads
