"""From an architecture to a module, and the plain form in which checkpoints hold both."""

import dataclasses
from typing import Any

from torch import nn

from .architectures import MAEConfig, NamedNetConfig, ViTConfig
from .errors import ModelError
from .mae import MaskedAutoencoder
from .named_nets import build_named_net
from .vit import VisionTransformer

Config = MAEConfig | ViTConfig | NamedNetConfig
FORMAT_VERSION = 1
KINDS: dict[str, type[Config]] = {"mae": MAEConfig, "vit": ViTConfig, "named": NamedNetConfig}


def build(config: Config) -> nn.Module:
    if isinstance(config, MAEConfig):
        return MaskedAutoencoder(config)
    return VisionTransformer(config) if isinstance(config, ViTConfig) else build_named_net(config)


def describe(model: Any) -> dict[str, Any]:
    """The entries that a checkpoint needs beside the weights, for `load` to rebuild `model`."""
    kind = next((name for name, config_class in KINDS.items() if type(model.config) is config_class), "biggan")
    normalization = dataclasses.asdict(model.card)
    return {
        "format_version": FORMAT_VERSION,
        "architecture": {"kind": kind, **dataclasses.asdict(model.config)},
        "class_names": list(normalization.pop("class_names")),
        "task": {"task": normalization.pop("task"), "fitted": normalization.pop("fitted")},
        "normalization": normalization,
    }


def field_names(config_class: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config_class)}


def check_format(checkpoint: dict[str, Any], source: object) -> None:
    version = checkpoint.get("format_version", 0)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ModelError(
            f"{source} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade vision-recipes"
        )
