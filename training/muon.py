"""Muon (Jordan 2024) for a network's hidden layers, scaled to take AdamW's rate and decay (Liu et al. 2025).

PyTorch's Muon takes matrices only, and no other parameters beside them.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer

from models.protocols import Classifier
from util import misc
from util.backends.eager import whole

_MOMENTUM, _ITERATIONS = 0.95, 5
_A, _B, _C = 3.4445, -4.7750, 2.0315  # a step takes each singular value s to As + Bs³ + Cs⁵
_ADAMW_RMS = 0.2  # about that of AdamW's updates
_STACK_ELEMENTS = 1 << 25  # bounds the memory of the matrices that are orthogonalised together


def with_muon(adamw: Optimizer, model: nn.Module) -> Optimizer:
    """`adamw`, with Muon taking over the hidden matrices before each of its steps. Its groups stay as they are."""
    hidden = _hidden_matrices(model)
    adamw.register_step_pre_hook(lambda optimizer, *_: _update_matrices(optimizer, hidden))
    return adamw


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Not the first layer's, which reads pixels, nor the head's. A grouped filter bank is no one matrix."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)]
    heads: Any = model.get_classifier() if isinstance(model, Classifier) else tuple(layers[-1:])
    outputs = set(nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).modules())
    hidden = [layer for layer in layers if layer not in outputs][1:]
    return {layer.weight for layer in hidden if getattr(layer, "groups", 1) == 1 and not is_parametrized(layer)}


@torch.no_grad()
def _update_matrices(optimizer: Optimizer, hidden: set[Tensor]) -> None:
    overflows = getattr(optimizer, "found_inf", None)  # the loss scaler's, on the device
    by_shape: dict[torch.Size, list[tuple[Tensor, Tensor, Any]]] = defaultdict(list)
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight not in hidden or weight.grad is None:
                continue
            scale = _ADAMW_RMS * max(len(weight), weight.numel() // len(weight)) ** 0.5
            rate, decay = misc.backend().changing(
                [group["lr"] * scale, group["lr"] * group["weight_decay"]], weight.device
            )
            if overflows is not None:
                rate, decay = rate * (overflows == 0), decay * (overflows == 0)
            weight.mul_(1 - decay)
            by_shape[weight.shape].append((weight, _nesterov(optimizer, weight, overflows), rate))
            weight.grad = None  # so that AdamW passes it over

    for shape, alike in by_shape.items():
        count = max(1, _STACK_ELEMENTS // shape.numel())
        for start in range(0, len(alike), count):
            weights, directions, rates = zip(*alike[start : start + count], strict=True)
            for weight, update, rate in zip(weights, orthogonalised(directions, _ITERATIONS), rates, strict=True):
                weight.sub_(update * rate)


def _nesterov(optimizer: Optimizer, weight: Tensor, overflows: Tensor | None) -> Tensor:
    state, gradient = optimizer.state[weight], weight.grad
    assert gradient is not None
    if not state:  # AdamW loads no state that lacks a step
        state.update(step=torch.zeros(()), momentum_buffer=misc.backend().like(torch.zeros(weight.shape), weight))
    mean = state["momentum_buffer"]
    if overflows is not None:
        gradient = torch.where(overflows > 0, mean, gradient)
    return gradient.lerp_(mean.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)


def orthogonalised(directions: Sequence[Tensor], iterations: int) -> list[Tensor]:
    """For tensors of one shape, each taken as a matrix with a row for each output. Sharded ones stay sharded."""
    matrices = _newton_schulz(torch.stack([whole(direction).flatten(1) for direction in directions]), iterations)
    updates = zip(matrices.reshape(-1, *directions[0].shape).unbind(), directions, strict=True)
    return [misc.backend().like(update, old) if hasattr(old, "placements") else update for update, old in updates]


def _newton_schulz(matrices: Tensor, iterations: int) -> Tensor:
    """On [count, rows, columns]. It keeps the singular vectors, and draws the singular values towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _newton_schulz(matrices.mT, iterations).mT
    x = matrices / matrices.square().sum(dim=(1, 2), keepdim=True).sqrt().clamp(min=1e-20)
    if x.is_cpu and x.shape[2] >= 2 * x.shape[1]:  # half the work, but only true fp32 is precise enough for it
        return _steps_on_the_gram_matrix(x @ x.mT, iterations) @ x
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _steps_on_the_gram_matrix(gram: Tensor, iterations: int) -> Tensor:
    """Each step multiplies by a polynomial of the Gram matrix. This is the product of them all."""
    factors: list[Tensor] = []
    for _ in range(iterations):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C))
        factors[-1].diagonal(dim1=1, dim2=2).add_(_A)
    return reduce(torch.matmul, reversed(factors))
