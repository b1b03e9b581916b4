"""Features of several layers. Early layers keep the colour and texture that a pretrained network's last one drops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .protocols import features
from .transformer import Encoder
from .transformers_net import TransformersNet

LAYERS = 4


def has_layers(model: Any) -> bool:
    if isinstance(model, Encoder):
        return not getattr(model.config, "registered_as", "")  # a plugin's may run its blocks in a way of its own
    return hasattr(model, "stage_maps") or hasattr(model, "forward_intermediates")  # the second is timm's


def layer_features(model: Any, imgs: Tensor) -> Tensor:
    return torch.cat(each_layers_features(model, imgs), dim=1)


def each_layers_features(model: Any, imgs: Tensor) -> list[Tensor]:
    """[batch, width] for up to four evenly spaced layers, the last one last. Other networks give their features.

    A ViT's block gives its class token and its mean patch, and a convolutional stage the mean of its map.
    """
    if not has_layers(model):
        return [features(model, imgs)]
    if isinstance(model, Encoder):
        return _of_blocks(model, imgs)
    if isinstance(model, TransformersNet) and not model.config.has_stages:
        blocks = model.block_summaries(imgs)
        return [blocks[layer] for layer in _evenly_spaced(len(blocks))]
    is_ours = hasattr(model, "stage_maps")
    maps = model.stage_maps(imgs) if is_ours else model.forward_intermediates(imgs, intermediates_only=True)
    chosen = _evenly_spaced(len(maps)) if len(maps) > LAYERS + 1 else range(len(maps))[-LAYERS:]
    return [maps[layer].mean(dim=(2, 3)) for layer in chosen]


def _of_blocks(model: Any, imgs: Tensor) -> list[Tensor]:
    tokens, pooled = model.input_tokens(model.patchify(imgs)), []
    first_patch, chosen = 1 + getattr(model.config, "registers", 0), _evenly_spaced(len(model.blocks))
    for layer, block in enumerate(model.blocks):
        tokens = block(tokens)
        if layer in chosen:
            normed = F.layer_norm(tokens, tokens.shape[-1:])
            pooled.append(torch.cat([normed[:, 0], normed[:, first_patch:].mean(dim=1)], dim=1))
    return pooled


def _evenly_spaced(depth: int) -> list[int]:
    return sorted({-(-depth * step // LAYERS) - 1 for step in range(1, LAYERS + 1)})


def layer_widths(model: Any) -> list[int]:
    """Of a model on the CPU, which it leaves in eval mode."""
    with torch.no_grad():
        blank = torch.zeros(1, model.config.in_chans, *model.config.input_size)
        return [each.shape[1] for each in each_layers_features(model.eval(), blank)]
