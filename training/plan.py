"""What follows from a recipe's options and the hardware. A run saves the options alone, to rescale elsewhere."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from data_pipeline.batches import Collate, images_and_labels
from data_pipeline.image_set import ImageSet
from data_pipeline.loaders import EvalLoader, TrainLoader
from data_pipeline.views import View
from training.batching import Batches, planned_batches_and_rate, training_loader
from training.loop import train_epoch
from training.options import ScheduleOptions
from training.phase import Loss, Phase
from training.run import Figures, Run
from training.schedules import warmup_then_decay
from util import misc

Options = TypeVar("Options", bound=ScheduleOptions)


@dataclass(frozen=True)
class Plan(Generic[Options]):
    """The batch, the rate and the precision, and the loaders and the phase that use them."""

    options: Options
    batches: Batches
    lr: float
    precision: str

    @staticmethod
    def of(args: Any) -> "Plan[Any]":
        """The door for a user's own `Namespace`, whose `lr`, `batch_size` and `accum_iter` are final."""
        if isinstance(args, Plan):
            return args
        batches = Batches(getattr(args, "batch_size", None) or 1, getattr(args, "accum_iter", 1), misc.get_world_size())
        return Plan(args, batches, getattr(args, "lr", 0.0), getattr(args, "precision", "fp32"))

    @property
    def compile(self) -> bool:
        return self.options.compile

    def loader(self, images: ImageSet, view: View | None, collate: Collate = images_and_labels) -> TrainLoader:
        return training_loader(images, view, collate, self.options, self.batches)

    def eval_loader(self, images: ImageSet, view: View | None, collate: Collate = images_and_labels) -> EvalLoader:
        return EvalLoader(images, view, self.options, batch_size=self.batches.per_rank, collate=collate)

    def phase(
        self, module: nn.Module, optimizer: torch.optim.Optimizer, loss: Callable[[Any], Loss], **more: Any
    ) -> Phase:
        """With the options' schedule, accumulation and clipping. `more` are further fields of `Phase`."""
        schedule, clip_grad = warmup_then_decay(self.options, self.lr), getattr(self.options, "clip_grad", None)
        return Phase(module, optimizer, loss, schedule, accum_iter=self.batches.accum_iter, clip_grad=clip_grad, **more)

    def train(
        self, run: Run, phases: Sequence[Phase], loader: TrainLoader, evaluation: Callable[[], Figures]
    ) -> Figures:
        """All the epochs that are left or, with `--eval`, none. Returns the contents of results.json."""
        if self.options.eval:
            return run.evaluate_only(evaluation)
        for epoch in run.epochs(loader, evaluation):
            run.end_epoch(train_epoch(phases, loader, run.device, epoch, run.scaler, run, self))
        return run.finish()


def make_plan(options: Options, training_images: int) -> Plan[Options]:
    return Plan(options, *planned_batches_and_rate(options, training_images), options.resolved_precision())
