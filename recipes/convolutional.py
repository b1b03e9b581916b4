"""Which convolutional autoencoder pretraining's options describe."""

import math
from typing import Any

from data_pipeline.image_set import Splits
from data_pipeline.loading.ready import native_size
from models.architectures import ConvMAEConfig, MAEConfig, NamedNetConfig, named_sizes
from models.build import MODELS, configure, field_names
from models.conv_mae import OWN_ENCODERS, TIMM_STRIDE, default_patch, is_convolutional
from models.formats.weights import Weights
from training.architecture import ModelOptions, stored_fields
from util.errors import UsageError

OWN_INPUT, TIMM_INPUT = 64, 224  # for images that are large, or of several sizes
_MASKING = {"mask_ratio", "mask_downsampling", "masking", "norm_pix_loss", "visible_weight"}
_LAYOUT = {"input_size", "in_chans", "patch_size", "decoder_embed_dim", "decoder_depth", "target"}


def convolutional_name(options: ModelOptions, weights: Weights | None) -> str | None:
    """The encoder's, or None where the options and the weights ask for another kind of autoencoder."""
    name = (options.model or options.default_model).removeprefix("timm/")
    if weights is None:
        return name if not named_sizes(name) and name not in MODELS and is_convolutional(name) else None
    stored = weights.config.model if isinstance(weights.config, ConvMAEConfig | NamedNetConfig) else None
    found = stored if stored and is_convolutional(stored) else None
    differs = name.partition(".")[0] != (found or "").partition(".")[0]  # after the dot comes the tag of timm's weights
    if options.model and differs and (found or convolutional_name(options, None)):
        raise UsageError(f"--model {name} contradicts {weights.source}, which is {stored or 'a ViT'}: leave it out")
    return found


def convolutional_architecture(
    name: str, options: ModelOptions, splits: Splits, weights: Weights | None, resuming: bool
) -> ConvMAEConfig:
    if misplaced := options.given(field_names(MAEConfig) - field_names(ConvMAEConfig)):
        raise UsageError(f"--{min(misplaced)} belongs to our ViTs, not to {name}: leave it out")
    given = options.given_for(ConvMAEConfig) | options.given({"visible_weight"})
    fields: dict[str, Any] = {"model": name, "in_chans": splits.train.channels, "input_size": _size(name, splits)}
    if weights:
        fields |= stored_fields(weights, given, ConvMAEConfig, _MASKING if resuming else _MASKING | _LAYOUT)
    if not resuming:
        fields.pop("target_width", None)
    fields |= given | {"in_chans": splits.train.channels}
    fields.setdefault("patch_size", math.gcd(default_patch(fields["input_size"]), *fields["input_size"]))
    return configure("conv_mae", fields)


def _size(name: str, splits: Splits) -> tuple[int, ...]:
    """Small images' own, to the nearest whole patch."""
    size = native_size(splits.train)
    if size is None:
        return (OWN_INPUT if name in OWN_ENCODERS else TIMM_INPUT,) * 2
    scale = 1 if name in OWN_ENCODERS else max(1, TIMM_STRIDE / min(size))
    patch = default_patch((round(size[0] * scale), round(size[1] * scale)))
    return tuple(round(side * scale / patch) * patch for side in size)
