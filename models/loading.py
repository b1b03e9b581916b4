"""`load`: a ready model from any supported source."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import biggan
from .build import KINDS, build, field_names
from .card import ModelCard
from .errors import ModelError
from .formats.files import locate, read_file, read_json, state_of
from .formats.folders import main_file
from .formats.original import read_original
from .formats.timm_folder import read_timm
from .formats.transformers_vit import read_transformers
from .formats.weights import Weights
from .transfer import summarise, transfer


def load(source: str | Path, **overrides: Any) -> nn.Module:
    """A module in eval mode, from a file, a folder, a URL or a Hub name. It has `.config` and `.card`.

    The architecture comes from the source. `overrides` replace fields of it: `num_heads` where shapes cannot tell,
    or `input_size`. `weights=` picks an entry of one of our checkpoints: "model_ema", or "G", "G_ema" and "D".
    No weight is ever left random: a source that does not fill the model is an error.
    """
    entry = overrides.pop("weights", None)
    content = open_source(source)
    with torch.random.fork_rng(devices=[]):  # building draws initial weights, which is not the caller's business
        if isinstance(content, dict) and holds_biggan(content):
            return _load_biggan(content, str(source), entry, overrides).eval()
        weights = weights_in(content, str(source), overrides, entry)
        known = {name for config_class in KINDS.values() for name in field_names(config_class)}
        if unknown := sorted(overrides.keys() - known):
            raise ModelError(f"unknown overrides: {', '.join(unknown)}. There are {', '.join(sorted(known))}")
        changes = {name: value for name, value in overrides.items() if name in field_names(weights.config)}
        model = build(dataclasses.replace(weights.config, **changes))
    report = transfer(weights, model)
    if report.new:
        raise ModelError(f"{source} has no weights that fit {summarise(report.new)}")
    if report.dropped:
        raise ModelError(f"{source} has weights that the architecture has no place for: {summarise(report.dropped)}")
    model.card = weights.card  # type: ignore[assignment]
    return model.eval()


def read_weights(source: str | Path, hints: dict[str, Any] | None = None) -> Weights:
    return weights_in(open_source(source), str(source), hints or {})


def open_source(source: str | Path) -> dict[str, Any] | Path:
    """A checkpoint's content, or a folder in the Hub's layout."""
    path = locate(source)
    if not path.is_dir():
        return read_file(path)
    if (path / "config.json").exists():
        return path
    return read_file(path / main_file([file.name for file in path.iterdir()], source))


def weights_in(content: dict[str, Any] | Path, source: str, hints: dict[str, Any], entry: str | None = None) -> Weights:
    if isinstance(content, Path):
        return _folder_weights(content, source)
    if holds_biggan(content):
        raise ModelError(f"{source} holds a BigGAN, not an autoencoder or a classifier")
    if entry and entry not in content:
        raise ModelError(f'{source} has no weights named "{entry}"')
    if "architecture" not in content:
        return read_original(content, source, hints)
    fields = dict(content["architecture"])
    return Weights(KINDS[fields.pop("kind")](**fields), state_of(content, entry or "model"), card_of(content), source)


def _folder_weights(folder: Path, source: str) -> Weights:
    config = read_json(folder / "config.json")
    try:
        if "architecture" in config:
            return read_timm(folder, source)
        if config.get("model_type") in ("vit_mae", "vit"):
            return read_transformers(folder, source)
    except KeyError as missing:
        raise ModelError(f"{source} lacks {missing}") from None
    raise ModelError(f"{source} is a {config.get('model_type')} model: only vit_mae, vit and timm's models are read")


def card_of(checkpoint: dict[str, Any]) -> ModelCard:
    return ModelCard(**checkpoint["normalization"], class_names=checkpoint["class_names"])


def holds_biggan(checkpoint: dict[str, Any]) -> bool:
    if "architecture" in checkpoint:
        return checkpoint["architecture"]["kind"] == "biggan"
    return biggan.is_biggan(state_of(checkpoint))


def _load_biggan(checkpoint: dict[str, Any], source: str, entry: str | None, overrides: dict[str, Any]) -> nn.Module:
    model: Any
    if "architecture" not in checkpoint:
        model = biggan.from_state_dict(state_of(checkpoint), **overrides)
        model.card = ModelCard((0.5,) * model.config.channels, (0.5,) * model.config.channels)
        return model
    entry = entry or next(name for name in ("G_ema", "G", "D") if name in checkpoint)
    if entry not in checkpoint:
        raise ModelError(f'{source} has no weights named "{entry}"')
    fields = {name: value for name, value in checkpoint["architecture"].items() if name != "kind"}
    model = (biggan.Discriminator if entry == "D" else biggan.Generator)(biggan.BigGANConfig(**fields | overrides))
    model.load_state_dict(checkpoint[entry])
    model.card = card_of(checkpoint)
    return model
