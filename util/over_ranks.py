"""Collectives that gradients pass through."""

from typing import Any

import torch
from torch import Tensor

from util import misc


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return misc.backend().sum_on_device(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return misc.backend().sum_on_device(gradient)


def summed_over_ranks(tensor: Tensor) -> Tensor:
    return _Sum.apply(tensor)


def joined_over_ranks(tensor: Tensor, dim: int = 0) -> Tensor:
    """All ranks' tensors, which have one shape, in rank order."""
    if (ranks := misc.get_world_size()) == 1:
        return tensor
    # The rank enters as data, so that all of XLA's replicas have one graph.
    is_mine = misc.backend().changing([float(rank == misc.get_rank()) for rank in range(ranks)], tensor.device)
    return summed_over_ranks(torch.cat([tensor * each for each in is_mine], dim))
