"""The networks, and `load`. This package imports nothing else of the project."""

from .architectures import MAE_SIZES, VIT_SIZES, MAEConfig, NamedNetConfig, ViTConfig
from .build import build, describe
from .card import ModelCard
from .errors import ModelError
from .loading import load
from .mae import MaskedAutoencoder
from .vit import VisionTransformer

__all__ = [
    "MAE_SIZES",
    "VIT_SIZES",
    "MAEConfig",
    "MaskedAutoencoder",
    "ModelCard",
    "ModelError",
    "NamedNetConfig",
    "ViTConfig",
    "VisionTransformer",
    "build",
    "describe",
    "load",
]
