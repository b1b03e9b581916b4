"""What sampling needs besides G: truncated noise, standing statistics and interpolation."""

import math

import torch
from torch import Tensor

from .generator import Generator
from .layers import BatchStatistics


def truncated_noise(count: int, dim: int, truncation: float | None, generator: torch.Generator) -> Tensor:
    """[count, dim] standard normal values on the CPU, those beyond ±`truncation` redrawn from within it."""
    if truncation is not None and not truncation > 0:
        raise ValueError(f"truncation must be positive, not {truncation}")
    z = torch.randn(count, dim, generator=generator)
    if truncation is None:
        return z
    # The inverse distribution function redraws in one round, however narrow the interval.
    uniform = 2 * torch.rand(count, dim, generator=generator, dtype=torch.float64) - 1
    redrawn = math.sqrt(2) * torch.erfinv(uniform * math.erf(truncation / math.sqrt(2)))
    return torch.where(z.abs() <= truncation, z, redrawn.to(z.dtype))


@torch.no_grad()
def standing_statistics(
    G: Generator,
    batches: int,
    batch_size: int,
    generator: torch.Generator,
    z_std: float = 1.0,
    rows: slice = slice(None),
) -> None:
    """Set G's running statistics to their mean over fresh batches of noise and classes, drawn from `generator`.

    Averaged weights need this: the statistics gathered in training belong to other weights. Nothing else changes.
    Where G's batch norm spans several ranks, each takes its own `rows` of every batch.
    """
    if batches < 1 or batch_size < 1:
        raise ValueError(f"standing statistics need at least one batch of one image, not {batches} of {batch_size}")
    norms = [module for module in G.modules() if isinstance(module, BatchStatistics)]
    statistics = [buffer for norm in norms for buffer in (norm.stored_mean, norm.stored_var)]
    totals = [torch.zeros_like(buffer) for buffer in statistics]
    device = statistics[0].device
    modes, momenta = {module: module.training for module in G.modules()}, {norm: norm.momentum for norm in norms}
    G.eval()  # holds the spectral vectors still
    try:
        for norm in norms:
            norm.training, norm.momentum = True, 1.0  # each pass leaves its own batch's statistics in the buffers
        for _ in range(batches):
            z = z_std * torch.randn(batch_size, G.dim_z, generator=generator)
            labels = torch.randint(G.config.n_classes, (batch_size,), generator=generator)
            G(z[rows].to(device), labels[rows].to(device))
            for total, buffer in zip(totals, statistics, strict=True):
                total += buffer
        for total, buffer in zip(totals, statistics, strict=True):
            buffer.copy_(total / batches)
    finally:
        for module, training in modes.items():
            module.training = training
        for norm, momentum in momenta.items():
            norm.momentum = momentum


def interpolate(start: Tensor, end: Tensor, steps: int) -> Tensor:
    """[rows, dim] twice → [rows, steps, dim]: evenly spaced points from `start` to `end`, both included."""
    share = torch.linspace(0, 1, steps, device=start.device, dtype=start.dtype)[:, None]
    return torch.lerp(start[:, None], end[:, None], share)
