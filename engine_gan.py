"""One epoch of a GAN."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from data_pipeline.diffaugment import POLICY, diff_augment
from evaluation.inference import normalised_for
from models.biggan import GeneratorDiscriminator, hinge_d, hinge_g, orthogonal_penalty_
from recipes.gan.evaluation import COLLAPSE_SHARE, SCORES, SHEET_CLASSES, SHEET_COLUMNS, WATCHED_IMAGES, Evaluation
from training.averaging import WeightAverage
from training.loop import train_epoch
from training.phase import Phase
from util import misc

__all__ = [
    "COLLAPSE_SHARE",
    "SCORES",
    "SHEET_CLASSES",
    "SHEET_COLUMNS",
    "WATCHED_IMAGES",
    "Evaluation",
    "train_one_epoch",
]


def train_one_epoch(
    model: GeneratorDiscriminator,
    data_loader: Iterable[Any],
    optimizers: tuple[torch.optim.Optimizer, torch.optim.Optimizer],
    device: torch.device,
    epoch: int,
    loss_scaler: Any,
    log_writer: Any = None,
    args: Any = None,
    ema: WeightAverage | None = None,
    fed_to_D: list[Tensor] | None = None,
) -> dict[str, float]:
    """A step is `num_D_steps` updates of D and one of G, on batches of `(imgs, labels)`. `optimizers` are G's and D's.

    `fed_to_D`, if given, always holds the images of D's latest update, as D saw them.
    """
    G: Any = model.G
    policy = getattr(args, "diffaugment_policy", None) or POLICY
    augment = partial(diff_augment, policy=policy) if args.diffaugment else None
    interleave = misc.backend().device_count > misc.get_world_size() and not args.split_D  # under SPMD

    def fake_inputs(count: int) -> tuple[Tensor, Tensor]:
        z = torch.randn(count, G.dim_z, device=device) * args.z_var**0.5
        labels = (torch.rand(count, device=device) * G.config.n_classes).long().clamp(max=G.config.n_classes - 1)
        return misc.backend().send((z, labels), device)  # they are there already, but under SPMD this shards them

    def prepare_D(batch: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        model.D.requires_grad_(True)
        return *fake_inputs(len(batch[0])), normalised_for(G, batch[0]), batch[1]

    def prepare_G(nothing: None) -> tuple[Tensor, ...]:
        model.D.requires_grad_(False)  # G's update needs no gradients of D's weights
        return fake_inputs(args.G_batch_size)

    def D_loss(batch: tuple[Tensor, ...]) -> Tensor:
        seen: list[Tensor] = []

        def watched(images: Tensor) -> Tensor:
            seen.append(augment(images, interleaved=interleave) if augment else images)
            return seen[-1]

        fake, real, _ = model(*batch, split_D=args.split_D, augment=watched, interleave=interleave)
        if fed_to_D is not None:
            fed_to_D[:] = [torch.cat(seen[0].unflatten(0, (-1, 2)).unbind(1) if interleave else seen).detach()]
        return hinge_d(fake.float(), real.float())

    def G_loss(batch: tuple[Tensor, ...]) -> Tensor:
        return hinge_g(model(*batch, train_G=True, augment=augment).fake_scores.float())

    D_phase = Phase(
        model.D,
        optimizers[1],
        D_loss,
        lambda epoch: args.D_lr,
        prepare=prepare_D,
        name="D",
        accum_iter=args.num_D_accumulations,
        before_update=partial(orthogonal_penalty_, model.D, args.D_ortho) if args.D_ortho else None,
    )
    G_phase = Phase(
        G,
        optimizers[0],
        G_loss,
        lambda epoch: args.G_lr,
        prepare=prepare_G,
        name="G",
        accum_iter=args.num_G_accumulations,
        takes_data=False,
        before_update=partial(orthogonal_penalty_, G, args.G_ortho) if args.G_ortho else None,
        after_update=ema.update if ema else None,
    )
    phases = [D_phase] * args.num_D_steps + [G_phase]
    return train_epoch(phases, data_loader, device, epoch, loss_scaler, log_writer, args)
