"""The networks, and `load`. This package imports nothing else of the project."""

from .architectures import (
    MAE_SIZES,
    VIT_SIZES,
    EncoderConfig,
    HeadConfig,
    ImageConfig,
    MAEConfig,
    NamedNetConfig,
    ViTConfig,
)
from .backbone import Backbone
from .build import build, describe, register_model
from .card import ModelCard
from .errors import ModelError
from .loading import load
from .mae import MaskedAutoencoder
from .masking import register_masking
from .targets import register_target
from .vit import VisionTransformer

__all__ = [
    "MAE_SIZES",
    "VIT_SIZES",
    "Backbone",
    "EncoderConfig",
    "HeadConfig",
    "ImageConfig",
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
    "register_masking",
    "register_model",
    "register_target",
]
