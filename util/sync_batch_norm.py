"""Batch norm that is the same on every backend, over one rank's batch or over all of them.

`nn.SyncBatchNorm` takes only CUDA tensors, and torch_xla's own batch norm stores the biased variance.
"""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from util import misc
from util.over_ranks import summed_over_ranks


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    across_ranks: bool,
) -> Tensor:
    """`F.batch_norm`, with the statistics of all ranks if `across_ranks`. Their batches may differ in size."""
    axes, per_channel = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    if not training:
        if x.device.type != "xla" or running_mean is None or running_var is None:
            return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
        # For XLA's own, SPMD gathers the whole batch on each device.
        return _scaled(x.float() - running_mean.view(per_channel), running_var + eps, weight, bias).to(x.dtype)
    values, total = x.float(), summed_over_ranks if across_ranks else torch.clone
    sums = total(torch.cat([values.sum(axes), values.new_full((1,), x.numel() // x.shape[1])]))
    count = sums[-1].detach()
    mean = sums[:-1] / count
    # A second reduction, because E[x²] - E[x]² loses the variance where the mean is large.
    centred = values - mean.view(per_channel)
    variance = total(centred.square().sum(axes)) / count
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.mul_(1 - momentum).add_(mean * momentum)
            running_var.mul_(1 - momentum).add_(variance * count / (count - 1) * momentum)
    return _scaled(centred, variance + eps, weight, bias).to(x.dtype)


def _scaled(centred: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    per_channel = [-1] + [1] * (centred.ndim - 2)
    scale = variance.rsqrt() if weight is None else variance.rsqrt() * weight
    normalised = centred * scale.view(per_channel)
    return normalised if bias is None else normalised + bias.view(per_channel)


def _forward(norm: Any, x: Tensor) -> Tensor:
    momentum = norm.momentum
    if norm.training and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        momentum = 1 / float(norm.num_batches_tracked) if momentum is None else momentum
    from_batch = norm.training or norm.running_mean is None
    state = norm.running_mean, norm.running_var, norm.weight, norm.bias
    x = batch_norm(x, *state, from_batch, momentum or 0.0, norm.eps, norm.across_ranks)
    return norm.act(norm.drop(x)) if hasattr(norm, "act") else x  # timm's BatchNormAct2d


@cache
def _synchronised(norm_class: Any) -> type:
    return type(norm_class.__name__, (norm_class,), {"forward": _forward})


def has_batch_norm(model: nn.Module) -> bool:
    """Whether it normalises by the statistics of a batch, when it trains."""
    return any(isinstance(module, _BatchNorm) or hasattr(module, "batch_norm") for module in model.modules())


def synchronise_batch_norm(model: nn.Module, across_ranks: bool = True) -> nn.Module:
    """Makes every batch norm in `model` use `batch_norm`, where that differs from its own. Its keys stay."""
    across_ranks = across_ranks and misc.get_world_size() > 1
    if not (across_ranks or misc.XLA_CFG["is_xla"]):
        return model
    module: Any
    for module in model.modules():
        if callable(getattr(module, "batch_norm", None)) and not isinstance(module.batch_norm, nn.Module):
            module.batch_norm = partial(batch_norm, across_ranks=across_ranks)  # BigGAN's norms offer this hook
        elif isinstance(module, _BatchNorm):
            if type(module).forward is not _forward:
                module.__class__ = _synchronised(module.__class__)  # type: ignore[arg-type]  # a class is hashable
            vars(module)["across_ranks"] = across_ranks
    return model
