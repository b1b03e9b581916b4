"""`load`: a ready model from any supported source."""

import dataclasses
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import biggan
from .build import KINDS, MODELS, Config, build, configure, field_names
from .card import ModelCard
from .errors import ModelError
from .formats.checks import check_claims, check_size
from .formats.files import locate, read_file, read_json, state_of
from .formats.folders import WEIGHT_SUFFIXES, main_file, tensor_files
from .formats.foreign import read_foreign
from .formats.statistics import statistics
from .formats.timm_folder import read_timm
from .formats.transformers_any import read_any
from .formats.transformers_dinov2 import MODEL_TYPES, read_dinov2
from .formats.transformers_vit import read_transformers
from .formats.weights import History, Weights
from .lora import merged
from .record import Record
from .secrets import without_secrets
from .transfer import summarise, transfer

_EXPORTED_RECORD = "record beside it"


def load(source: str | Path, **overrides: Any) -> nn.Module:
    """A module in eval mode, from a file, a folder, a URL or a Hub name. It has `.config`, `.card` and `.source`.

    The architecture comes from the source. `overrides` replace fields of it: `num_heads` where shapes cannot tell,
    or `input_size`; and the card's `mean` and `std`. `weights=`, or `#name` after the source, picks one of several
    networks: "model_ema", or "G", "G_ema" and "D". No weight is ever left random: a source that does not fill the
    model is an error.
    """
    content, name, entry = _open(source)
    entry = overrides.pop("weights", None) or entry
    model: Any
    with torch.random.fork_rng(devices=[]):  # building draws initial weights, which is not the caller's business
        if isinstance(content, dict) and holds_biggan(content):
            with _as_model_error(name):
                model = _load_biggan(content, name, entry, overrides)
        else:
            model = _filled(weights_in(content, name, overrides, entry), overrides)
    model.source, model.record = name, history_in(content, name).record
    return model.eval()


def _filled(weights: Weights, overrides: dict[str, Any]) -> nn.Module:
    known = {"mean", "std"} | {name for config in (*KINDS.values(), weights.config) for name in field_names(config)}
    if unknown := sorted(overrides.keys() - known):
        raise ModelError(f"unknown overrides: {', '.join(unknown)}. There are {', '.join(sorted(known))}")
    changes = {name: value for name, value in overrides.items() if name in field_names(weights.config)}
    config = dataclasses.replace(weights.config, **changes)
    check_size(config, weights)
    model: Any = build(config)
    mean, std = statistics(overrides, {}, config.in_chans, (weights.card.mean, weights.card.std))
    model.card = dataclasses.replace(weights.card, mean=mean, std=std)
    report = transfer(weights, model)
    if report.new:
        raise ModelError(f"{weights.source} has no weights that fit {summarise(report.new)}")
    if report.dropped:
        dropped = summarise(report.dropped)
        raise ModelError(f"{weights.source} has weights that the architecture has no place for: {dropped}")
    for note in report.notes:
        logging.getLogger(__name__).warning(note)
    return model


def read_weights(source: str | Path, hints: dict[str, Any] | None = None) -> Weights:
    content, name, entry = _open(source)
    return weights_in(content, name, hints or {}, entry)


def open_source(source: str | Path) -> dict[str, Any] | Path:
    """A checkpoint's content, or a folder in the Hub's layout."""
    return _open(source)[0]


def _open(source: str | Path) -> tuple[dict[str, Any] | Path, str, str | None]:
    """The content, the name of the very file that it came from, and the network that `#name` asks for."""
    path, name, entry = _located(source)
    if path.is_dir():
        return path, name, entry
    content = read_file(path)
    if path.name == "model.safetensors" and _is_ours(content):
        content[_EXPORTED_RECORD] = Record.read(path.parent)
    return content, name, entry


def weight_files(source: str | Path) -> tuple[list[Path], str | None]:
    """The local files that hold the tensors, and the network that `#name` asks for."""
    path, name, entry = _located(source)
    if not path.is_dir():
        return [path], entry
    names = tensor_files([file.name for file in path.iterdir()], lambda file: (path / file).read_bytes(), name)
    return [path / file for file in names], entry


def _located(source: str | Path) -> tuple[Path, str, str | None]:
    name, entry = str(source), None
    if (found := re.fullmatch(r"(.+)#([A-Za-z_][\w.]*)", name)) and not name.endswith(WEIGHT_SUFFIXES):
        name, entry = (name, None) if Path(name).expanduser().exists() else (found[1], found[2])
    path, name = locate(name), without_secrets(name)
    if not path.is_dir() or (path / "config.json").exists():
        return path, name, entry
    file = main_file([file.name for file in path.iterdir()], name)
    return path / file, f"{name.rstrip('/')}/{file}", entry


def weights_in(content: dict[str, Any] | Path, source: str, hints: dict[str, Any], entry: str | None = None) -> Weights:
    """`hints` are the user's values of what a file may not tell. They beat a guess, and never what is stored."""
    with _as_model_error(source):
        if isinstance(content, Path):
            if entry not in (None, "model"):
                raise ModelError(f'{source} has one set of weights, and none named "{entry}"')
            weights = _folder_weights(content, source, hints)
        elif holds_biggan(content):
            raise ModelError(f"{source} holds a BigGAN, not an autoencoder or a classifier")
        elif _is_ours(content):
            if hints.get("with_decoder") and content["architecture"]["kind"] == "conv_mae":
                entry = entry or "model"
            weights = _own_weights(content, source, entry, hints.get("for_classifier", False))
        else:
            weights = read_foreign(content, source, hints, entry)
        check_claims(weights)
    return dataclasses.replace(weights, history=history_in(content, source))


def read_history(source: str) -> History:
    return history_in(*_open(source)[:2])


def history_in(content: dict[str, Any] | Path, source: str) -> History:
    """An export has its record in a file beside the weights."""
    if isinstance(content, Path):
        return History(source, Record.read(content))
    if not (_is_ours(content) and "recipe" in content):
        return History(source, content.get(_EXPORTED_RECORD))
    with _as_model_error(source):
        run = {name: content[name] for name in ("recipe", "args", "data", "step", "spent")}
        record = content["record"] and Record.from_entry(content["record"])
        return History(source, record, run, had_labels=bool(content["architecture"].get("nb_classes")))


@contextmanager
def _as_model_error(source: str) -> Iterator[None]:
    """A file may put any value anywhere in its description, and each fails in a way of its own."""
    try:
        yield
    except ModelError:
        raise
    except KeyError as missing:
        raise ModelError(f"{source} lacks {missing}") from None
    except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ModelError(f"{source} describes no architecture that can be built: {error}") from error


def _is_ours(checkpoint: dict[str, Any]) -> bool:
    return isinstance(checkpoint.get("architecture"), dict) and "kind" in checkpoint["architecture"]


def _own_weights(checkpoint: dict[str, Any], source: str, entry: str | None, for_classifier: bool) -> Weights:
    part, entry = None if entry else checkpoint.get("encoder_part"), entry or "model"
    if entry not in checkpoint:
        raise ModelError(f'{source} has no weights named "{entry}"')
    architecture, state = (part or checkpoint)["architecture"], merged(state_of(checkpoint, entry))
    if for_classifier and architecture["kind"] not in MODELS:
        architecture = checkpoint.get("as_vit", architecture)
    if part:
        prefix = f"{part['name']}."
        state = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    config = _own_config(architecture, source)
    notes = (f"{source} {fault}",) if (fault := checkpoint.get("fault")) else ()
    return Weights(config, state, card_of(checkpoint), source, notes, keeps_pooling=bool(part))


def _own_config(architecture: dict[str, Any], source: str) -> Config:
    fields = dict(architecture)
    kind = fields.pop("kind")
    if kind not in MODELS:
        raise ModelError(
            f'{source} holds an unknown kind of model, "{kind}": '
            "add --plugin FILE.py for the file that registers it (in Python, import that), or upgrade vision-recipes"
        )
    if unknown := fields.keys() - field_names(MODELS[kind].config_class):
        way_out = f'the plugin\'s "{kind}" has changed since' if kind in MODELS.added else "upgrade vision-recipes"
        raise ModelError(f"{source} has an unknown setting, {min(unknown)}: {way_out}")
    return configure(kind, fields)


def _folder_weights(folder: Path, source: str, hints: dict[str, Any]) -> Weights:
    config = read_json(folder / "config.json")
    weights = _reader_for(config, source)(folder, source, hints)
    extras = config.get("vision_recipes_task", {}) | config.get("vision_recipes_bands", {})
    return dataclasses.replace(weights, card=dataclasses.replace(weights.card, **extras))


def _reader_for(config: dict[str, Any], source: str) -> Callable[[Path, str, dict[str, Any]], Weights]:
    """ViT, MAE and DINOv2 go into our own ViT, which needs no transformers, can be pretrained and exports to timm."""
    if "architecture" in config:
        return read_timm
    kind, has_gelu = (
        config.get("model_type"),
        config.get("use_swiglu_ffn") or config.get("hidden_act", "gelu") == "gelu",
    )
    if has_gelu and config.get("qkv_bias", True) and kind in ("vit", "vit_mae", *MODEL_TYPES):
        return read_dinov2 if kind in MODEL_TYPES else read_transformers
    if kind == "vit_mae":  # the library's own would hide patches at random
        raise ModelError(f"{source} must use hidden_act gelu and qkv_bias, as MAE does")
    return read_any


def card_of(checkpoint: dict[str, Any]) -> ModelCard:
    return ModelCard(**checkpoint["normalization"], class_names=checkpoint["class_names"], **checkpoint["task"])


def holds_biggan(checkpoint: dict[str, Any]) -> bool:
    if _is_ours(checkpoint):
        return checkpoint["architecture"]["kind"] == "biggan"
    return biggan.is_biggan(state_of(checkpoint))


def _load_biggan(checkpoint: dict[str, Any], source: str, entry: str | None, overrides: dict[str, Any]) -> nn.Module:
    model: Any
    if not _is_ours(checkpoint):
        model = biggan.from_state_dict(state_of(checkpoint), **overrides)
        model.card = ModelCard((0.5,) * model.config.channels, (0.5,) * model.config.channels)
        return model
    entry = entry or next((name for name in ("G_ema", "G") if name in checkpoint), "D")
    if entry not in checkpoint:
        raise ModelError(f'{source} has no weights named "{entry}"')
    model = biggan.from_architecture(checkpoint["architecture"] | overrides, checkpoint[entry], entry == "D")
    model.card = card_of(checkpoint)
    return model
