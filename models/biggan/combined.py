"""G and D as one module, so that one forward pass serves either update and one wrapper distributes both."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Scores(NamedTuple):
    fake_scores: Tensor  # [fake, 1]
    real_scores: Tensor | None  # [real, 1], if real images were given
    images: Tensor | None  # G's images before augmentation, if asked for


class GeneratorDiscriminator(nn.Module):
    def __init__(self, G: nn.Module, D: nn.Module) -> None:
        super().__init__()
        self.G, self.D = G, D

    def forward(
        self,
        z: Tensor,
        fake_labels: Tensor,
        real: Tensor | None = None,
        real_labels: Tensor | None = None,
        *,
        train_G: bool = False,
        split_D: bool = False,
        augment: Callable[[Tensor], Tensor] | None = None,
        return_images: bool = False,
        interleave: bool = False,
    ) -> Scores:
        """Score G's images, and `real` if given: in one batch, or in two with `split_D`.

        Gradients reach G only with `train_G`. `augment` is applied to everything that D sees.
        With `interleave` the one batch alternates the two, so that a sharded batch stays on its devices.
        """
        if (real is None) != (real_labels is None):
            raise ValueError("real and real_labels must be given together")

        def score(images: Tensor, labels: Tensor) -> Tensor:
            return self.D(images if augment is None else augment(images), labels)

        with torch.set_grad_enabled(train_G and torch.is_grad_enabled()):
            fake = self.G(z, fake_labels)
        images = fake if return_images else None
        if real is None or real_labels is None:
            return Scores(score(fake, fake_labels), None, images)
        if split_D:
            return Scores(score(fake, fake_labels), score(real, real_labels), images)
        if interleave:
            both = (torch.stack(pair, dim=1).flatten(0, 1) for pair in ((fake, real), (fake_labels, real_labels)))
            fake_scores, real_scores = score(*both).unflatten(0, (-1, 2)).unbind(1)
            return Scores(fake_scores, real_scores, images)
        scores = score(torch.cat([fake, real]), torch.cat([fake_labels, real_labels]))
        return Scores(scores[: len(fake)], scores[len(fake) :], images)
