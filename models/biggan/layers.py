"""Batch norms, self-attention and weight initialisation."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .spectral import SNConv, SNLinear


class BatchStatistics(nn.Module):
    """Standardises each channel in float32. Replace `batch_norm` on an instance to share statistics across replicas."""

    batch_norm = staticmethod(F.batch_norm)
    stored_mean: Tensor
    stored_var: Tensor

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps, self.momentum = eps, 0.1
        self.register_buffer("stored_mean", torch.zeros(width))
        self.register_buffer("stored_var", torch.ones(width))

    def normalize(self, x: Tensor, gain: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        x = x.to(self.stored_mean.dtype)
        return self.batch_norm(x, self.stored_mean, self.stored_var, gain, bias, self.training, self.momentum, self.eps)


class BatchNorm(BatchStatistics):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps)
        self.gain = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, self.gain.to(self.stored_mean.dtype), self.bias.to(self.stored_mean.dtype))


class ConditionalBatchNorm(BatchStatistics):
    """Gain and bias come from a vector of width `inputs` or, without `sn_eps`, from tables of that many classes."""

    def __init__(self, width: int, inputs: int, eps: float, sn_eps: float | None) -> None:
        super().__init__(width, eps)
        self.gain, self.bias = (
            nn.Embedding(inputs, width) if sn_eps is None else SNLinear(inputs, width, sn_eps, bias=False)
            for _ in range(2)
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        gain = 1 + self.gain(condition).to(self.stored_mean.dtype)  # [batch, width]
        return (self.normalize(x) * gain[:, :, None, None]).add_(self.bias(condition)[:, :, None, None])


class Attention(nn.Module):
    """Self-attention over positions (Zhang et al. 2019), which starts as the identity."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.theta = SNConv(width, width // 8, 1, eps, bias=False)
        self.phi = SNConv(width, width // 8, 1, eps, bias=False)
        self.g = SNConv(width, width // 2, 1, eps, bias=False)
        self.o = SNConv(width // 2, width, 1, eps, bias=False)
        self.gamma = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        """Takes `condition`, and ignores it, so that G can call all its blocks alike."""
        maps = self.theta(x), F.max_pool2d(self.phi(x), 2), F.max_pool2d(self.g(x), 2)
        query, key, value = (m.flatten(2).mT[:, None].contiguous() for m in maps)  # [batch, 1, positions, width]
        if x.is_cuda:  # a zero adds nothing to a product, and lets the fused kernels take it
            query, key, value = map(_aligned, (query, key, value))
        attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)[..., : self.g.out_channels]
        return x + self.gamma * self.o(attended[:, 0].mT.unflatten(2, x.shape[2:]))


def _aligned(x: Tensor) -> Tensor:
    """With zeros appended to a width that is a multiple of 8, as CUDA's fused attention needs in half precision."""
    missing = -x.shape[-1] % 8
    return F.pad(x, (0, missing)) if missing else x


_INITIALIZERS: dict[str, Callable[[Tensor], Tensor]] = {
    "ortho": nn.init.orthogonal_,
    "N02": partial(nn.init.normal_, std=0.02),
    "xavier": nn.init.xavier_uniform_,
    "default": lambda weight: weight,  # as PyTorch's layers drew it
}


def initialize(network: nn.Module, style: str) -> None:
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Linear | nn.Embedding):
            _INITIALIZERS[style](module.weight)
