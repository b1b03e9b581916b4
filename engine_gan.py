"""One step of a GAN."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from data_pipeline.augmentation.diffaugment import POLICY, diff_augment
from evaluation.inference import normalised_for
from models.biggan import GeneratorDiscriminator, hinge_d, hinge_g, orthogonal_penalty_
from recipes.gan.options import GanPlan
from training.averaging import WeightAverage
from util import misc
from util.phase import Phase


def gan_phases(
    model: GeneratorDiscriminator,
    optimizers: tuple[torch.optim.Optimizer, torch.optim.Optimizer],
    plan: GanPlan,
    ema: WeightAverage | None = None,
    fed_to_D: list[Tensor] | None = None,
) -> list[Phase]:
    """`num_D_steps` updates of D and one of G, on batches of `(imgs, labels)`. `optimizers` are G's and D's.

    `fed_to_D`, if given, always holds the images of D's latest update, as D saw them.
    """
    G: Any = model.G
    options, device = plan.options, misc.backend().device
    augment = partial(diff_augment, policy=options.diffaugment_policy or POLICY) if options.diffaugment else None
    interleave = misc.backend().device_count > misc.get_world_size() and not options.split_D  # under SPMD

    def fake_inputs(count: int) -> tuple[Tensor, Tensor]:
        z = torch.randn(count, G.dim_z, device=device) * options.z_var**0.5
        labels = (torch.rand(count, device=device) * G.config.n_classes).long().clamp(max=G.config.n_classes - 1)
        return misc.backend().send((z, labels), device)  # they are there already, but under SPMD this shards them

    def prepare_D(batch: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        model.D.requires_grad_(True)
        return *fake_inputs(len(batch[0])), normalised_for(G, batch[0]), batch[1]

    def prepare_G(nothing: None) -> tuple[Tensor, ...]:
        model.D.requires_grad_(False)  # G's update needs no gradients of D's weights
        return fake_inputs(plan.G_batch_size)

    def D_loss(batch: tuple[Tensor, ...]) -> Tensor:
        seen: list[Tensor] = []

        def watched(images: Tensor) -> Tensor:
            seen.append(augment(images, interleaved=interleave) if augment else images)
            return seen[-1]

        fake, real, _ = model(*batch, split_D=options.split_D, augment=watched, interleave=interleave)
        if fed_to_D is not None:
            fed_to_D[:] = [torch.cat(seen[0].unflatten(0, (-1, 2)).unbind(1) if interleave else seen).detach()]
        return hinge_d(fake.float(), real.float())

    def G_loss(batch: tuple[Tensor, ...]) -> Tensor:
        return hinge_g(model(*batch, train_G=True, augment=augment).fake_scores.float())

    D_phase = Phase(
        model.D,
        optimizers[1],
        D_loss,
        lambda epoch: options.D_lr,
        prepare=prepare_D,
        name="D",
        accum_iter=plan.batches.accum_iter,
        before_update=partial(orthogonal_penalty_, model.D, options.D_ortho) if options.D_ortho else None,
    )
    G_phase = Phase(
        G,
        optimizers[0],
        G_loss,
        lambda epoch: options.G_lr,
        prepare=prepare_G,
        name="G",
        accum_iter=plan.G_accum_iter,
        takes_data=False,
        before_update=partial(orthogonal_penalty_, G, options.G_ortho) if options.G_ortho else None,
        after_update=ema.update if ema else None,
    )
    return [D_phase] * options.num_D_steps + [G_phase]
