"""Why `adapt` is contrastive: three losses on DINOv2-small, with the same adapters, views and steps.

python -m benchmarks.adapt_methods --data_path eurosat --method dino --lr 1e-3
"""

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import models
from data_pipeline.draws import Draws
from data_pipeline.loading.in_memory import in_memory
from data_pipeline.normalisation import normalise
from data_pipeline.opening import open_splits
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Purpose
from data_pipeline.splits.selection import balanced_indices
from data_pipeline.views import CentreView, ResizedCropView
from evaluation.probes import effective_rank
from models.layers import each_layers_features
from models.lora import add_adapters
from recipes.contrastive import JITTER, TwoViews, WithJitter, contrastive_head, contrastive_loss, jittered_views
from util.cli import exit_with
from util.config import parse_options
from util.options import option
from util.phase import warmup_then_decay

_HELD_OUT, _LABELS, _DRAWS = 1200, 100, 10


@dataclass(frozen=True)
class MethodOptions:
    """Adapt on most training images, and probe on the others with ten draws of 100 labels."""

    data_path: str | None = option(None, "labelled images of up to 64 pixels; unset: the built-in sample")
    method: Literal["contrastive", "dino", "lejepa", "none"] = option("contrastive", "none probes the starting weights")
    lr: float = option(1e-3, "the peak rate of AdamW", above=0)
    steps: int = option(80, "how many", low=1)
    batch_size: int = option(48, "images, of which each has two views", low=2)
    input_size: int = option(56, "a side", low=14)
    min_crop: float = option(0.3, "the least share of an image's area in a view", above=0, high=1)
    jitter: float = option(JITTER, "how much brightness and colour vary", low=0)
    init: str = option("facebook/dinov2-small", "the starting weights")


def lejepa_loss(outputs: Tensor) -> Tensor:
    """Balestriero and LeCun 2025: views agree, and random projections of each pass Epps and Pulley's normality test."""
    views, points = outputs.unflatten(0, (2, -1)), torch.linspace(0, 3, 17)
    angles = (views @ F.normalize(torch.randn(outputs.shape[1], 256), dim=0))[..., None] * points
    normal = (-points.square() / 2).exp()
    error = (angles.cos().mean(dim=1) - normal).square() + angles.sin().mean(dim=1).square()
    misfit = 2 * views.shape[1] * torch.trapezoid(error * normal, points).mean()
    return 0.95 * (views - views.mean(dim=0)).square().mean() + 0.05 * misfit


def dino_loss(student: nn.Module) -> Callable[[Tensor], Tensor]:
    """Caron et al. 2021: each view predicts the centred and sharpened prototypes of a moving average's other view."""
    prototypes = nn.Parameter(torch.randn(1024, 64))
    student.register_parameter("prototypes", prototypes)
    teacher, centre = copy.deepcopy(student).requires_grad_(False), torch.zeros(len(prototypes))

    def scores(model: Any, imgs: Tensor) -> Tensor:
        return F.normalize(model(imgs), dim=1) @ F.normalize(model.prototypes, dim=1).T

    def loss(imgs: Tensor) -> Tensor:
        with torch.no_grad():
            torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.05)
            targets = scores(teacher, imgs)
            centre.lerp_(targets.mean(dim=0), 0.1)
        sharpened = ((targets - centre) / 0.04).softmax(dim=1).roll(len(imgs) // 2, 0)
        return F.cross_entropy(scores(student, imgs) / 0.1, sharpened)

    return loss


def train(network: Any, pixels: Tensor, options: MethodOptions) -> None:
    add_adapters(network, rank=16)
    model = nn.Sequential(network, contrastive_head(network.config.embed_dim)).train()
    of_outputs = lejepa_loss if options.method == "lejepa" else contrastive_loss
    loss = dino_loss(model) if options.method == "dino" else lambda imgs: of_outputs(model(imgs))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], betas=(0.9, 0.95))
    views = TwoViews.of(ResizedCropView(network.config.input_size, options.min_crop))
    rate = warmup_then_decay(options.lr, 0, options.steps / 10, options.steps, "linear")
    for step in range(options.steps):
        rows = torch.randperm(len(pixels))[: options.batch_size]
        optimizer.param_groups[0]["lr"] = rate(step + 0.5)
        draws = Draws(0, step, rows.numpy())
        batch = WithJitter(options.jitter)(views(pixels[rows], draws), rows, draws)
        loss(jittered_views(batch, network.card)).backward()
        optimizer.step()
        optimizer.zero_grad()


def probed(features: np.ndarray, labels: np.ndarray) -> float:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    scores = []
    for seed in range(_DRAWS):
        is_taught = np.isin(np.arange(len(labels)), balanced_indices(labels, _LABELS, seed))
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1)).fit(features[is_taught], labels[is_taught])
        scores.append(100 * probe.score(features[~is_taught], labels[~is_taught]))
    return statistics.fmean(scores)


def main(argv: Sequence[object] | None = None) -> dict[str, float]:
    options = parse_options(MethodOptions, argv)
    images = in_memory(open_splits(SourceOptions(data_path=options.data_path), Purpose("classes", 3)).train)[0]
    torch.manual_seed(0)
    order = torch.randperm(len(images))
    network: Any = models.load(options.init, input_size=options.input_size)
    began = time.process_time()
    held_out, others = order[: min(_HELD_OUT, len(images) // 2)], order[min(_HELD_OUT, len(images) // 2) :]
    if options.method != "none":
        train(network, images.pixels[others], options)
    found = {"core-minutes": (time.process_time() - began) / 60}
    card, view, labels = network.card, CentreView(network.config.input_size), np.asarray(images.labels)[held_out]
    with torch.no_grad():
        batches = (normalise(view(batch), card.mean, card.std) for batch in images.pixels[held_out].split(100))
        layers = [
            torch.cat(each) for each in zip(*(each_layers_features(network.eval(), b) for b in batches), strict=True)
        ]
    last = layers[-1][:, : network.config.embed_dim]  # the class token
    found |= {"last layer": probed(last.numpy(), labels), "four layers": probed(np.hstack(layers), labels)}
    found["rank"] = effective_rank(last)
    print(f"{options.method} at {options.lr:g}:", ", ".join(f"{name} {value:.1f}" for name, value in found.items()))
    return found


if __name__ == "__main__":
    exit_with(main)
