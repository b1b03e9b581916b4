"""Spectrally normalised layers (Miyato et al. 2018), and convolutions with resampling folded into the kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SpectralNorm(nn.Module):
    """A layer whose weight is divided by an estimate of its largest singular value."""

    weight: Tensor
    u0: Tensor  # [1, outputs]: the estimate of the first left singular vector
    sv0: Tensor  # [1]: the last estimate of the singular value, kept for monitoring

    def start_estimate(self, eps: float) -> None:
        self.eps = eps
        self.register_buffer("u0", torch.randn(1, len(self.weight)))
        self.register_buffer("sv0", torch.ones(1))

    def normalized_weight(self) -> Tensor:
        """One power iteration in float32. Only train mode keeps its result."""
        weight = self.weight.to(self.u0.dtype)
        matrix = weight.flatten(1)
        with torch.autocast(weight.device.type, enabled=False):
            v = F.normalize(self.u0 @ matrix.detach(), eps=self.eps)  # [1, inputs]
            projected = F.linear(v, matrix)  # [1, outputs]: serves both the new u and u·W·vᵀ
            u = F.normalize(projected.detach(), eps=self.eps)
            sigma = (projected * u).sum(1)
        if self.training:
            self.u0.copy_(u)
            self.sv0.copy_(sigma.detach())
        return weight * sigma.reciprocal()  # a product has a cheaper backward pass than a quotient


class SNLinear(nn.Linear, SpectralNorm):
    def __init__(self, in_width: int, out_width: int, eps: float, bias: bool = True) -> None:
        super().__init__(in_width, out_width, bias)
        self.start_estimate(eps)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.normalized_weight(), self.bias)


class SNEmbedding(nn.Embedding, SpectralNorm):
    def __init__(self, count: int, width: int, eps: float) -> None:
        super().__init__(count, width)
        self.start_estimate(eps)

    def forward(self, labels: Tensor) -> Tensor:
        return F.embedding(labels, self.normalized_weight())


class SNConv(nn.Conv2d, SpectralNorm):
    """A convolution that keeps the size."""

    def __init__(self, in_width: int, out_width: int, kernel: int, eps: float, bias: bool = True) -> None:
        super().__init__(in_width, out_width, kernel, padding=kernel // 2, bias=bias)
        self.start_estimate(eps)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.normalized_weight(), self.bias, padding=self.padding)


class ResamplingConv(SNConv):
    """A 3×3 or 1×1 convolution next to a change of size by 2. `folded` computes the same with less work."""

    def __init__(self, in_width: int, out_width: int, kernel: int, eps: float, folded: bool) -> None:
        super().__init__(in_width, out_width, kernel, eps)
        self.folded = folded

    def blurred_weight(self) -> Tensor:
        """[out, in, 4, 4]: the mean of the 3×3 kernel's four shifts by one pixel."""
        return F.avg_pool2d(channels_last(self.normalized_weight()), 2, stride=1, padding=1)


class UpConv(ResamplingConv):
    """Nearest upsampling, then the convolution."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.folded:
            return super().forward(upsample(x))
        if self.kernel_size == (1, 1):
            return upsample(super().forward(x))
        # Taps that read copies of one pixel are summed beforehand: 4 products an output pixel in place of 9.
        kernel = 4 * self.blurred_weight().flip(2, 3).transpose(0, 1)
        return F.conv_transpose2d(x, kernel, self.bias, stride=2, padding=1)


class DownConv(ResamplingConv):
    """The convolution, then average pooling."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.folded:
            return F.avg_pool2d(super().forward(x), 2)
        if self.kernel_size == (1, 1):
            return super().forward(F.avg_pool2d(x, 2))
        # Pooling the kernel in place of the output: 16 products an output pixel in place of 36.
        return F.conv2d(x, self.blurred_weight(), self.bias, stride=2, padding=1)


def upsample(x: Tensor) -> Tensor:
    """Nearest upsampling by 2."""
    if x.device.type == "xla":  # where `interpolate` can fall back to the host
        return x[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2).flatten(4).flatten(2, 3)
    return F.interpolate(x, scale_factor=2.0)


def channels_last(x: Tensor) -> Tensor:
    """The layout that oneDNN and cuDNN convolve without reordering. XLA chooses its own."""
    return x if x.device.type == "xla" else x.to(memory_format=torch.channels_last)
