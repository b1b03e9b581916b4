"""Images from a generator, and two quick metrics that need no pretrained network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from evaluation.distances import Gaussian, frechet_distance
from evaluation.inference import evaluating
from evaluation.shares import shared_out
from models.biggan import truncated_noise
from util import misc
from util.errors import NotFinite

THUMBNAIL = 8


def noise(count: int, width: int, seed: int, truncation: float | None = None) -> Tensor:
    """Row by row, so that asking for more leaves the first rows as they were."""
    generator = torch.Generator().manual_seed(seed)
    return torch.cat([truncated_noise(1, width, truncation, generator) for _ in range(count)])


def as_pixels(images: Tensor) -> Tensor:
    return ((images.float() + 1) * 127.5).round().clamp(0, 255).byte()


def generate(G: nn.Module, z: Tensor, labels: Tensor, batch_size: int, precision: str = "fp32") -> Tensor:
    """uint8 images on the CPU. Batches are padded to one shape, so an image does not depend on the others."""
    backend, parts = misc.backend(), []
    with evaluating(G, precision):
        for start in range(0, len(z), batch_size):
            rows = torch.arange(start, start + batch_size).clamp(max=len(z) - 1)
            images = backend.fetch(G(*backend.send((z[rows], labels[rows]), backend.device)))[: len(z) - start]
            if not images.isfinite().all():
                raise NotFinite("the generator's images are not finite")
            parts.append(as_pixels(images))
    return torch.cat(parts)


def generate_on_all_ranks(G: nn.Module, z: Tensor, labels: Tensor, batch_size: int, precision: str = "fp32") -> Tensor:
    """`generate`, with each rank drawing a share. Every rank must call it, and gets all the images."""
    return torch.cat(shared_out(len(z), lambda rows: generate(G, z[rows], labels[rows], batch_size, precision)))


def within_class_deviation(images: Tensor, labels: Tensor) -> float:
    """How much a pixel varies among the images of one class, on average. Zero for a collapsed generator."""
    groups = [images[labels == label].float() for label in labels.unique()]
    deviations = [group.std(dim=0).mean() for group in groups if len(group) > 1]
    return torch.stack(deviations).mean().item() if deviations else images.float().std(dim=0).mean().item()


def pixel_distance(real: Tensor, fake: Tensor) -> float:
    """The Fréchet distance of 8×8 thumbnails. It is crude, but it rises when variety is lost."""
    thumbnails = (F.adaptive_avg_pool2d(images.float() / 255, THUMBNAIL).flatten(1) for images in (real, fake))
    return frechet_distance(*map(Gaussian.fit, thumbnails))
