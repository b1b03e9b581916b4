"""Batch norm over the batches of all ranks, on every backend. `nn.SyncBatchNorm` takes only CUDA tensors."""

import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from util import misc


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return misc.backend().sum_on_device(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return misc.backend().sum_on_device(gradient)


def sync_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """`F.batch_norm`, with the statistics of all ranks. Their batches may differ in size."""
    if not training or misc.get_world_size() == 1:
        return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    axes, per_channel = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    values = x.float()
    sums = _SumOverRanks.apply(torch.cat([values.sum(axes), values.new_full((1,), x.numel() // x.shape[1])]))
    count = sums[-1].detach()
    mean = sums[:-1] / count
    # A second reduction, because E[x²] - E[x]² loses the variance where the mean is large.
    centred = values - mean.view(per_channel)
    variance = _SumOverRanks.apply(centred.square().sum(axes)) / count
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.mul_(1 - momentum).add_(mean * momentum)
            running_var.mul_(1 - momentum).add_(variance * count / (count - 1) * momentum)
    scale = torch.rsqrt(variance + eps) if weight is None else torch.rsqrt(variance + eps) * weight
    normalised = centred * scale.view(per_channel)
    return (normalised if bias is None else normalised + bias.view(per_channel)).to(x.dtype)


def _synchronised_forward(norm: _BatchNorm, x: Tensor) -> Tensor:
    momentum = norm.momentum
    if norm.training and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        momentum = 1 / float(norm.num_batches_tracked) if momentum is None else momentum
    from_batch = norm.training or norm.running_mean is None
    x = sync_batch_norm(
        x, norm.running_mean, norm.running_var, norm.weight, norm.bias, from_batch, momentum or 0.0, norm.eps
    )
    return norm.act(norm.drop(x)) if hasattr(norm, "act") else x  # type: ignore[operator]  # timm's BatchNormAct2d


def synchronise_batch_norm(model: nn.Module) -> nn.Module:
    """Makes every batch norm in `model` use the statistics of all ranks. Its state dict keeps its keys."""
    for module in model.modules():
        if callable(getattr(module, "batch_norm", None)) and not isinstance(module.batch_norm, nn.Module):
            module.batch_norm = sync_batch_norm  # type: ignore[assignment]  # BigGAN's norms offer this hook
        elif isinstance(module, _BatchNorm):
            module.forward = types.MethodType(_synchronised_forward, module)  # type: ignore[method-assign]
    return model
