"""Low-rank adapters (Hu et al. 2021): an attention layer's weight is its frozen one, plus `up @ down`.

A run's checkpoint keeps the three apart, so that it resumes exactly. Every other reader gets their sum.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .errors import ModelError

FROZEN, _DOWN, _UP = (f".parametrizations.weight.{part}" for part in ("original", "0.down", "0.up"))
_IN_ATTENTION = re.compile(r"(^|[._])(attn|attention)\.")


class _Adapter(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        bound = layer.in_features**-0.5
        self.down = nn.Parameter(torch.empty(rank, layer.in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def attention_layers(network: nn.Module) -> list[nn.Linear]:
    """The linear ones. A network that has none is no transformer."""
    return [each for name, each in network.named_modules() if type(each) is nn.Linear and _IN_ATTENTION.search(name)]


def add_adapters(network: Any, rank: int, train_first_layer: bool = False) -> None:
    """Afterwards only the adapters, the norms and a classifier's head are trained."""
    if not (layers := attention_layers(network)):
        raise ModelError("--lora_rank adapts a ViT's attention layers, and this network has none: set it to -1")
    if rank > (most := max(min(layer.weight.shape) for layer in layers)):
        raise ModelError(f"--lora_rank {rank} is above the width of this network's attention, {most}: lower it")
    heads = network.get_classifier()
    trained = [each for each in network.modules() if "Norm" in type(each).__name__]
    trained += heads if isinstance(heads, tuple) else [heads]
    trained += [each for each in network.modules() if isinstance(each, nn.Conv2d)][:1] if train_first_layer else []
    network.requires_grad_(False)
    nn.ModuleList(trained).requires_grad_(True)
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", _Adapter(layer, rank))


def rank_in(state: dict[str, Tensor]) -> int | None:
    return next((len(value) for key, value in state.items() if key.endswith(_DOWN)), None)


def merged(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state of the same network without adapters."""
    plain = {}
    for key, value in state.items():
        if (layer := key.removesuffix(FROZEN)) != key:
            plain[f"{layer}.weight"] = value + state[layer + _UP] @ state[layer + _DOWN]
        elif not key.endswith((_DOWN, _UP)):
            plain[key] = value
    return plain
