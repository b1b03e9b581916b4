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
    by_side: dict[int, list[tuple[Tensor, Tensor, Any]]] = defaultdict(list)
    for group in optimizer.param_groups:
        if not (weights := [weight for weight in group["params"] if weight.grad is not None and weight in hidden]):
            continue
        sides = [sorted((weight.shape[0], weight.shape[1:].numel())) for weight in weights]
        numbers = [group["lr"] * group["weight_decay"], *(group["lr"] * _ADAMW_RMS * long**0.5 for _, long in sides)]
        decay, *rates = misc.backend().changing(numbers, weights[0].device)
        if overflows is not None:
            decay, *rates = (number * (overflows == 0) for number in (decay, *rates))
        shrink = torch.as_tensor(1 - decay)  # a number would be made a tensor for each weight
        for weight, (short, _), rate in zip(weights, sides, rates, strict=True):
            weight.mul_(shrink)
            by_side[short].append((weight, _nesterov(optimizer, weight, overflows), rate))
            weight.grad = None  # so that AdamW passes it over

    for alike in by_side.values():
        count = max(1, _STACK_ELEMENTS // max(weight.numel() for weight, _, _ in alike))
        for start in range(0, len(alike), count):
            weights, directions, rates = map(list, zip(*alike[start : start + count], strict=True))
            for weight, update, rate in zip(weights, orthogonalised(directions, _ITERATIONS), rates, strict=True):
                if isinstance(rate, Tensor):
                    weight.sub_(update * rate)
                else:
                    weight.sub_(update, alpha=rate)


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
    """Each is taken as a matrix with a row for each output, and all have one shorter side. Sharded ones stay sharded.

    Newton-Schulz steps keep the singular vectors, and draw the singular values towards 1.
    """
    by_shape: dict[torch.Size, list[int]] = defaultdict(list)
    for place, direction in enumerate(directions):
        by_shape[direction.shape].append(place)
    stacks = [torch.stack([whole(directions[place]) for place in places]).flatten(2) for places in by_shape.values()]
    if stacks[0].is_cpu:  # half the work, but only true fp32 is precise enough for it
        stacks = _by_gram_matrices(stacks, iterations)
    else:
        stacks = [_newton_schulz(stack, iterations) for stack in stacks]
    updates = list(directions)
    for (shape, places), stack in zip(by_shape.items(), stacks, strict=True):
        for place, update in zip(places, stack.reshape(-1, *shape).unbind(), strict=True):
            old = directions[place]
            updates[place] = misc.backend().like(update, old) if hasattr(old, "placements") else update
    return updates


def _newton_schulz(matrices: Tensor, iterations: int) -> Tensor:
    """On [count, rows, columns]."""
    if _is_tall(matrices):
        return _newton_schulz(matrices.mT, iterations).mT
    x = matrices / matrices.square().sum(dim=(1, 2), keepdim=True).sqrt().clamp(min=1e-20)
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _by_gram_matrices(stacks: list[Tensor], iterations: int) -> list[Tensor]:
    """Each step multiplies by a polynomial of the small Gram matrix, so one product can apply them all."""
    gram = torch.cat([torch.bmm(x.mT, x) if _is_tall(x) else torch.bmm(x, x.mT) for x in stacks])
    norms = gram.diagonal(dim1=1, dim2=2).sum(dim=1).clamp_(min=1e-30)[:, None, None]  # squared
    gram, factors, identity = gram.div_(norms), list[Tensor](), torch.eye(gram.shape[1], dtype=gram.dtype)
    for _ in range(iterations):
        gram = torch.bmm(torch.bmm(factors[-1], gram), factors[-1]) if factors else gram
        factors.append(torch.add(identity * _A, gram, alpha=_B).baddbmm_(gram, gram, alpha=_C))
    products = reduce(torch.bmm, reversed(factors)).mul_(norms.rsqrt_()).split([len(x) for x in stacks])
    return [torch.bmm(x, p.mT) if _is_tall(x) else torch.bmm(p, x) for x, p in zip(stacks, products, strict=True)]


def _is_tall(matrices: Tensor) -> bool:
    return matrices.shape[1] > matrices.shape[2]
