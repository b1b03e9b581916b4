"""Putting stored weights into a model whose input size, head or decoder may differ, and saying what happened."""

import re
import sys
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .architectures import EncoderConfig, MAEConfig, NamedNetConfig
from .bands import OTHER_BANDS, band_mixing, first_layer_for
from .build import backbone_config
from .card import ModelCard
from .dinov2 import Dinov2Config
from .errors import ModelError
from .formats.weights import Weights
from .patches import resize_positions
from .protocols import Classifier
from .segmenter import SegmenterConfig

_BACKBONE = "backbone."
_MAY_BE_NEW = ("decoder", "mask_token", "norm.", "fc_norm.")  # a ViT's last norm moves with its pooling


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


def transfer(
    weights: Weights, model: Any, *, leave_out: tuple[str, ...] = (), card: ModelCard | None = None
) -> Transfer:
    """Loads all tensors but those whose names begin with one of `leave_out`. Only a head or a decoder may be new.

    Where `model` is a part of another, `card` is that one's.
    """
    own = model.state_dict()
    state = {key: value for key, value in weights.state.items() if not key.startswith(leave_out)}
    resized = {key: value for key, value in _resized_positions(weights, model).items() if key in state}
    old, bands = weights.config.in_chans, model.config.in_chans
    widened = {
        key: first_layer_for(value, band_mixing(weights.card, card or model.card))
        for key, value in state.items()
        if _takes_other_bands(value, own.get(key), old, bands)
    }
    resized |= widened
    fitting = {key: value for key, value in (state | resized).items() if key in own and own[key].shape == value.shape}
    if not fitting:
        raise ModelError(f"no matching keys: none of the {len(state)} tensors in {weights.source} fits the model")
    if broken := [key for key, value in fitting.items() if not torch.isfinite(value).all()]:
        raise ModelError(f"{weights.source} holds values that are not finite, in {summarise(broken)}")
    new = [key for key in own if key not in fitting and not key.endswith(".num_batches_tracked")]
    _refuse_random_weights([key for key in new if not key.startswith(leave_out)], weights, model)
    model.load_state_dict(fitting, strict=False)
    return Transfer(
        weights.source,
        loaded=list(fitting),
        resized=[key for key in resized if key in fitting],
        new=new,
        dropped=[key for key in weights.state if key not in fitting],
        notes=(*weights.notes, *[OTHER_BANDS.format(weights.source, old, bands)] * bool(widened)),
    )


def _takes_other_bands(stored: Tensor, own: Tensor | None, old: int, new: int) -> bool:
    if own is None or old == new or stored.ndim != 4 or stored.shape[1] != old:
        return False
    return own.shape == (len(stored), new, *stored.shape[2:])


def _refuse_random_weights(new: list[str], weights: Weights, model: Any) -> None:
    heads: Any = model.get_classifier() if isinstance(model, Classifier) else ()
    heads = heads if isinstance(heads, tuple) else (heads,)
    may_be_new = (*_MAY_BE_NEW, *(f"{name}." for name, module in model.named_modules() if module in heads))
    lost = [key for key in new if not key.startswith(may_be_new)]
    if getattr(model.config, "registered_as", ""):  # a plugin may add parts of its own, and computes its buffers
        lost = [key for key in lost if key in weights.state and key in dict(model.named_parameters())]
    if not lost:
        return
    message, (height, width) = f"{weights.source} has no weights that fit {summarise(lost)}", weights.config.input_size
    if model.config.input_size != (height, width) and all(key in weights.state for key in lost):
        raise ModelError(f"{message} at this size, and they cannot be resized: give --input_size {height} {width}")
    raise ModelError(f"{message}, which would stay random: give a checkpoint of the whole network")


def backbone_of(weights: Weights) -> Weights:
    """A segmenter's backbone. Other weights are their own."""
    if not isinstance(weights.config, SegmenterConfig):
        return weights
    state = {key.removeprefix(_BACKBONE): value for key, value in weights.state.items() if key.startswith(_BACKBONE)}
    card = replace(weights.card, class_names=(), task="single", fitted={})
    return replace(weights, config=backbone_config(weights.config), state=state, card=card)


def _resized_positions(weights: Weights, model: Any) -> dict[str, Tensor]:
    old, new, state = weights.config, model.config, weights.state
    if isinstance(old, SegmenterConfig):
        inner = _resized_positions(backbone_of(weights), model.backbone)
        return {_BACKBONE + key: value for key, value in inner.items()}
    if old.input_size == new.input_size or isinstance(old, Dinov2Config):
        return {}
    if isinstance(old, EncoderConfig) and "pos_embed" in state:
        resized = {"pos_embed": resize_positions(state["pos_embed"], old.grid, new.grid)}
        if isinstance(old, MAEConfig) and isinstance(new, MAEConfig) and "decoder_pos_embed" in state:
            table = state["decoder_pos_embed"]
            resized["decoder_pos_embed"] = resize_positions(table, old.decoder_grid, new.decoder_grid)
        return resized
    if not isinstance(old, NamedNetConfig) or "img_size" in old.model_args:
        return {}
    if old.input_size[0] == old.input_size[1] and (resized := _resized_by_timm(state, model)):
        return resized
    if "pos_embed" not in state or state["pos_embed"].ndim != 3 or not hasattr(model, "num_prefix_tokens"):
        return {}
    from timm.layers import resample_abs_pos_embed

    old_grid = [side // patch for side, patch in zip(old.input_size, model.patch_embed.patch_size, strict=True)]
    prefix = state["pos_embed"].shape[1] - old_grid[0] * old_grid[1]
    return {"pos_embed": resample_abs_pos_embed(state["pos_embed"], model.patch_embed.grid_size, old_grid, prefix)}


def _resized_by_timm(state: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Each of timm's families has a function that fits its weights to a model. It takes their grid for a square."""
    own = model.state_dict()
    misfits = [key for key in own if key in state and own[key].shape != state[key].shape]
    modules = (sys.modules[each.__module__] for each in type(model).__mro__ if each.__module__.startswith("timm."))
    if not misfits or not (fit := getattr(next(modules, None), "checkpoint_filter_fn", None)):
        return {}
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's, about timm's code
            fitted = fit({key: value.float() for key, value in state.items()}, model)
    except (RuntimeError, AssertionError, AttributeError, KeyError, ValueError):  # it does not take this size
        return {}
    return {key: fitted[key] for key in misfits if key in fitted and fitted[key].shape == own[key].shape}
