"""Putting stored weights into a model whose input size, head or decoder may differ, and saying what happened."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .architectures import EncoderConfig, MAEConfig, NamedNetConfig
from .build import backbone_config
from .dinov2 import Dinov2Config
from .errors import ModelError
from .formats.weights import Weights
from .patches import resize_positions
from .segmenter import SegmenterConfig

_BACKBONE = "backbone."


@dataclass(frozen=True)
class Transfer:
    source: str
    loaded: list[str]
    resized: list[str]  # also among the loaded
    new: list[str]
    dropped: list[str]
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [
            f"weights: loaded {len(self.loaded)} tensors from {self.source}",
            *(f"  {note}" for note in self.notes),
        ]
        kinds = {"resized": self.resized, "new": self.new or ["none"], "dropped": self.dropped}
        return "\n".join(lines + [f"  {kind}: {summarise(keys)}" for kind, keys in kinds.items() if keys])


def summarise(keys: list[str]) -> str:
    return ", ".join(dict.fromkeys(re.sub(r"\.\d+\..+\..*", ".*", key) for key in keys))


def transfer(weights: Weights, model: Any, *, leave_out: tuple[str, ...] = ()) -> Transfer:
    """Loads every tensor whose name and shape fit, except those whose names begin with one of `leave_out`."""
    own = model.state_dict()
    state = {key: value for key, value in weights.state.items() if not key.startswith(leave_out)}
    resized = _resized_positions(weights, state, model)
    fitting = {key: value for key, value in (state | resized).items() if key in own and own[key].shape == value.shape}
    if not fitting:
        raise ModelError(f"no matching keys: none of the {len(state)} tensors in {weights.source} fits the model")
    if broken := [key for key, value in fitting.items() if not torch.isfinite(value).all()]:
        raise ModelError(f"{weights.source} holds values that are not finite, in {summarise(broken)}")
    model.load_state_dict(fitting, strict=False)
    return Transfer(
        weights.source,
        loaded=list(fitting),
        resized=[key for key in resized if key in fitting],
        new=[key for key in own if key not in fitting and not key.endswith(".num_batches_tracked")],
        dropped=[key for key in weights.state if key not in fitting],
        notes=weights.notes,
    )


def backbone_of(weights: Weights) -> Weights:
    """A segmenter's backbone. Other weights are their own."""
    if not isinstance(weights.config, SegmenterConfig):
        return weights
    state = {key.removeprefix(_BACKBONE): value for key, value in weights.state.items() if key.startswith(_BACKBONE)}
    card = replace(weights.card, class_names=(), task="single", fitted={})
    return replace(weights, config=backbone_config(weights.config), state=state, card=card)


def _resized_positions(weights: Weights, state: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    old, new = weights.config, model.config
    if isinstance(old, SegmenterConfig):
        inner = backbone_of(weights)
        return {_BACKBONE + key: value for key, value in _resized_positions(inner, inner.state, model.backbone).items()}
    if old.input_size == new.input_size or "pos_embed" not in state or isinstance(old, Dinov2Config):
        return {}
    if isinstance(old, EncoderConfig):
        resized = {"pos_embed": resize_positions(state["pos_embed"], old.grid, new.grid)}
        if isinstance(old, MAEConfig) and isinstance(new, MAEConfig) and "decoder_pos_embed" in state:
            table = state["decoder_pos_embed"]
            resized["decoder_pos_embed"] = resize_positions(table, old.decoder_grid, new.decoder_grid)
        return resized
    is_timms = isinstance(old, NamedNetConfig) and "img_size" not in old.model_args
    if not is_timms or state["pos_embed"].ndim != 3 or not hasattr(model, "num_prefix_tokens"):
        return {}
    from timm.layers import resample_abs_pos_embed

    old_grid = [side // patch for side, patch in zip(old.input_size, model.patch_embed.patch_size, strict=True)]
    prefix = state["pos_embed"].shape[1] - old_grid[0] * old_grid[1]
    return {"pos_embed": resample_abs_pos_embed(state["pos_embed"], model.patch_embed.grid_size, old_grid, prefix)}
