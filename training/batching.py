"""How a step's images are divided over devices and accumulation, and the learning rate that follows from it."""

import sys
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from data_pipeline.batches import Collate
from data_pipeline.image_set import ImageSet
from data_pipeline.loaders import TrainLoader
from data_pipeline.views import View
from training.options import RunOptions, ScheduleOptions
from util import misc
from util.errors import UsageError


@dataclass(frozen=True)
class Batches:
    per_device: int
    accum_iter: int
    devices: int

    @property
    def effective(self) -> int:
        return self.per_device * self.accum_iter * self.devices

    @property
    def per_rank(self) -> int:
        return self.per_device * self.devices // misc.get_world_size()  # an SPMD process feeds all its devices

    def __str__(self) -> str:
        parts = f"{self.per_device} images × {self.devices} device(s) × {self.accum_iter} accumulated"
        return f"effective batch {self.effective} = {parts}"


def plan_batches(batch_size: int | None, effective: int | None, accum_iter: int, images: int) -> Batches:
    devices = misc.backend().device_count
    if effective is not None:
        if batch_size is not None and accum_iter == 1:
            accum_iter = max(1, effective // (batch_size * devices))
        batch_size = batch_size or effective // (devices * accum_iter)
        if batch_size * devices * accum_iter != effective:
            raise UsageError(
                f"an effective batch of {effective} is not a whole batch on each of {devices} devices, {accum_iter} "
                "times: change --effective_batch_size, --batch_size or --accum_iter"
            )
    assert batch_size is not None
    batches = Batches(batch_size, accum_iter, devices)
    if batches.effective <= images:
        return batches
    if images < devices * accum_iter:
        raise UsageError(
            f"{images} training images are too few for {devices} devices × {accum_iter} accumulated batches"
        )
    reduced = Batches(images // (devices * accum_iter), accum_iter, devices)
    misc.warn(
        f"with only {images} training images, the batch is reduced from {batches.effective} to {reduced.effective}"
    )
    return reduced


def planned_batches_and_rate(options: ScheduleOptions, images: int) -> tuple[Batches, float]:
    images = sys.maxsize if options.eval else images  # evaluation pads its batches
    batches = plan_batches(options.batch_size, options.effective_batch_size, options.accum_iter, images)
    if options.warmup_epochs >= options.epochs and not options.eval:
        misc.warn(f"the warm-up of {options.warmup_epochs:g} epochs fills the whole run: lower --warmup_epochs")
    return batches, options.blr * batches.effective / 256 if options.lr is None else options.lr


Scheduled = TypeVar("Scheduled", bound=ScheduleOptions)


def resolve(options: Scheduled, images: int) -> tuple[Scheduled, Batches]:
    """For scripts that pass `args` and not a `Plan`: the options with its rate, precision and batch filled in."""
    batches, lr = planned_batches_and_rate(options, images)
    precision: Any = options.resolved_precision()
    return replace(
        options, lr=lr, precision=precision, batch_size=batches.per_rank, accum_iter=batches.accum_iter
    ), batches


def training_loader(
    images: ImageSet, view: View | None, collate: Collate, args: RunOptions, batches: Batches | None = None
) -> TrainLoader:
    """Without `batches`, `args` are resolved options."""
    if args.cache and view and min(view.size) > args.cache_side:
        raise UsageError(f"--cache_side {args.cache_side} would blur images of {min(view.size)} pixels: raise it")
    size, count = (batches.per_rank, batches.accum_iter) if batches else (args.batch_size, args.accum_iter)
    assert size is not None
    settings: dict[str, Any] = {name: getattr(args, name) for name in ("seed", "max_unreadable", "device_augment")}
    return TrainLoader(images, view, collate, args, batch_size=size, batches_per_step=count, **settings)
