"""What follows from a recipe's options and the hardware. A run saves the options alone, to rescale elsewhere."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from data_pipeline.image_set import ImageSet
from data_pipeline.loading.batches import Collate, images_and_labels
from data_pipeline.loading.loaders import EvalLoader, TrainLoader
from data_pipeline.streaming.read_ahead import ShardFailure
from data_pipeline.views import View
from engine_pretrain import train_steps
from models.protocols import Losses
from training.batching import Batches, plan_batches
from training.options import RunOptions, ScheduleOptions
from training.run import Run
from training.scoring import Metrics
from util import misc
from util.errors import UsageError
from util.phase import Phase, warmup_then_decay

Options = TypeVar("Options", bound=RunOptions, covariant=True)
Scheduled = TypeVar("Scheduled", bound=ScheduleOptions)


@dataclass(frozen=True)
class Plan(Generic[Options]):
    """The batch, the rate and the precision, and the loaders, the phase and the epoch loop that use them."""

    options: Options
    batches: Batches
    lr: float
    precision: str

    @property
    def batches_per_step(self) -> int:
        return self.batches.accum_iter

    def loader(self, images: ImageSet, view: View | None, collate: Collate = images_and_labels) -> TrainLoader:
        options = self.options
        if options.cache and view and min(view.size) > options.cache_side:
            raise UsageError(
                f"--cache_side {options.cache_side} would blur images of {min(view.size)} pixels: raise it"
            )
        return TrainLoader(
            images,
            view,
            collate,
            options,
            batch_size=self.batches.per_rank,
            batches_per_step=self.batches_per_step,
            seed=options.seed,
            max_unreadable=options.max_unreadable,
            device_augment=options.device_augment,
            shuffle_shards=options.shuffle_shards,
        )

    def eval_loader(self, images: ImageSet, view: View | None, collate: Collate = images_and_labels) -> EvalLoader:
        return EvalLoader(images, view, self.options, batch_size=self.batches.per_rank, collate=collate)

    def phase(
        self: "Plan[ScheduleOptions]",
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Callable[[Any], Losses],
        **more: Any,
    ) -> Phase:
        """With the options' schedule, accumulation and clipping. `more` are further fields of `Phase`."""
        options, accum_iter = self.options, self.batches.accum_iter
        schedule = warmup_then_decay(self.lr, options.min_lr, options.warmup_epochs, options.epochs, options.schedule)
        return Phase(module, optimizer, loss, schedule, accum_iter=accum_iter, clip_grad=options.clip_grad, **more)

    def train(
        self,
        run: Run,
        phases: Sequence[Phase],
        loader: TrainLoader,
        evaluation: Callable[[], Metrics],
        before_epoch: Callable[[int], None] | None = None,
    ) -> Metrics:
        """All the epochs that are left or, with `--eval`, none. Returns the contents of results.json."""
        if self.options.eval:
            return run.evaluate_only(evaluation)
        for epoch in run.epochs(loader, evaluation):
            if before_epoch:
                before_epoch(epoch)
            try:
                means = train_steps(
                    phases, loader, run.device, epoch, run, run.scaler, self.precision, self.options.compile
                )
                run.end_epoch(means)
            except ShardFailure as failure:
                raise run.saved_after(failure) from None
        return run.finish()


def make_plan(options: Scheduled, training_images: int) -> Plan[Scheduled]:
    images = sys.maxsize if options.eval else training_images  # evaluation pads its batches
    batches = plan_batches(options.batch_size, options.effective_batch_size, options.accum_iter, images)
    if options.warmup_epochs >= options.epochs and not options.eval:
        misc.warn(f"the warm-up of {options.warmup_epochs:g} epochs fills the whole run: lower --warmup_epochs")
    lr = options.blr * batches.effective / 256 if options.lr is None else options.lr
    return Plan(options, batches, lr, options.resolved_precision())
