"""The hinge loss and orthogonal regularisation."""

import torch
from torch import Tensor, nn


def hinge_d(fake: Tensor, real: Tensor) -> Tensor:
    """D's loss, from its scores: zero once every real image scores above 1 and every fake one below -1."""
    return (1 + fake).relu().mean() + (1 - real).relu().mean()


def hinge_g(fake: Tensor) -> Tensor:
    return -fake.mean()


@torch.no_grad()
def orthogonal_penalty_(module: nn.Module, strength: float) -> None:
    """Add the gradient of strength/2 · ‖W·Wᵀ ⊙ (1 - I)‖² to `.grad`, for each weight W with a row for each output.

    It decorrelates the filters and leaves their norms free. The half gives `strength` the meaning that it has in
    BigGAN-PyTorch. Vectors, G's shared embedding and parameters without a gradient are left alone.
    """
    for name, parameter in module.named_parameters():
        if parameter.ndim < 2 or parameter.grad is None or name.endswith("shared.weight"):
            continue
        w = parameter.flatten(1)
        # Through the smaller Gram matrix: G's first layer has tens of thousands of rows and few columns.
        product = w @ (w.T @ w) if w.shape[0] > w.shape[1] else (w @ w.T) @ w
        off_diagonal = product - w.square().sum(1, keepdim=True) * w
        parameter.grad.add_(off_diagonal.view_as(parameter), alpha=2 * strength)
