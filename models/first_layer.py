"""Keeps autocast out of a model's first layer. bf16 has 8 bits, and would round away what 16-bit images add."""

from functools import partial

import torch
from torch import Tensor, nn

from .transformer import PatchEmbed

_COARSE_STEPS = 16  # in a deviation; bf16 holds all such multiples up to 16 deviations


def keep_input_precision(model: nn.Module) -> None:
    """For each model in `model` whose card says that it takes more than 8 bits. A second call changes nothing."""
    for part in model.modules():
        if getattr(getattr(part, "card", None), "full_precision", False):
            first_layer_in_fp32(part)


def first_layer_in_fp32(model: nn.Module) -> None:
    channels = getattr(getattr(model, "config", None), "in_chans", None)
    layers = [layer for layer in model.modules() if isinstance(layer, PatchEmbed | nn.Conv2d | nn.Linear)]
    stems = [layer for layer in layers if isinstance(layer, PatchEmbed) or getattr(layer, "in_channels", 0) == channels]
    for layer in stems or layers[:1]:  # a segmenter's head has one of its own
        layer.forward = partial(_in_fp32, layer)  # type: ignore[method-assign]  # a deep copy of it calls the copy


def _in_fp32(layer: nn.Module, x: Tensor) -> Tensor:
    forward = type(layer).forward
    if not torch.is_autocast_enabled(x.device.type):
        return forward(layer, x)
    with torch.autocast(x.device.type, enabled=False):
        x = x.float()
        if x.is_cpu:
            return forward(layer, x)
        # A TPU still rounds the inputs of fp32 products to bf16, and a GPU to TF32. The layer is affine, so it can
        # take a coarse part that survives that, and the small rest by itself.
        coarse = (x * _COARSE_STEPS).round() / _COARSE_STEPS
        bias = forward(layer, x.new_zeros(1, *x.shape[1:]))
        return forward(layer, coarse) + (forward(layer, x - coarse) - bias)
