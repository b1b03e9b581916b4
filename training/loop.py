"""The one training loop."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data_pipeline.loaders import TrainLoader
from training.monitor import Monitor
from training.phase import Phase, Updater
from util import misc
from util.backends.eager import is_sharded
from util.batches import Window
from util.errors import UsageError


def train_epoch(
    phases: Sequence[Phase],
    loader: Any,
    device: torch.device | str,
    epoch: int,
    scaler: Any = None,
    log_writer: Any = None,
    args: Any = None,
) -> dict[str, float]:
    """Runs the phases in turn for each step of one epoch, and returns the epoch's means.

    `log_writer` is a `Run`, which also saves and stops, or a TensorBoard writer, or None.
    """
    backend, device = misc.backend(), torch.device(device)
    monitor = log_writer if isinstance(log_writer, Monitor) else Monitor(log_writer)
    scaler = scaler if scaler is not None and scaler.is_enabled() else None
    precision = getattr(args, "precision", "fp16" if scaler else "fp32")
    updaters = [Updater.of(phase, getattr(args, "compile", False)) for phase in phases]
    if not len(loader):
        raise UsageError("the loader has no batches: use a batch size no larger than the data set")
    batches_per_step = sum(phase.accum_iter for phase in phases if phase.takes_data)
    steps = math.ceil(len(loader) / batches_per_step)  # the last window may be short

    for phase in phases:
        phase.module.train()
        phase.optimizer.zero_grad()
    first = monitor.start_epoch(epoch, steps, [phase.name for phase in phases])
    streamed_steps = _streamed_steps(loader, steps, phases)
    batches = backend.prefetched(loader, device)
    try:
        for index in range(first, steps):
            monitor.start_step()
            figures, images = [], 0
            for phase, updater in zip(phases, updaters, strict=True):
                window = _next_window(batches, phase, streamed=index < streamed_steps)
                lr = phase.schedule(epoch + index * batches_per_step / len(loader))
                for group in phase.optimizer.param_groups:
                    group["lr"] = lr * group.get("lr_scale", 1.0)
                figures.append(updater.update(phase, window, device, scaler, precision, monitor.skips_bad_steps))
                images += sum(window.lengths) if phase.takes_data else 0
                if phase.after_update:
                    phase.after_update(monitor.step + 1)
                if len(figures) < len(phases):
                    backend.run_pending()
            monitor.logged_names = [updater.names for updater in updaters]
            if monitor.end_step(_of_one_length(figures), lr, images * misc.get_world_size()):
                break
    finally:
        batches.close()
    return monitor.epoch_means()


def _of_one_length(figures: list[Tensor]) -> list[Tensor]:
    """So that all phases' figures can be read as one tensor."""
    longest = max(map(len, figures))
    return [row if len(row) == longest else F.pad(row, (0, longest - len(row))) for row in figures]


def _streamed_steps(loader: Any, steps: int, phases: Sequence[Phase]) -> int:
    """How many of the epoch's steps may compute their first batch before their last one is loaded."""
    if isinstance(loader, TrainLoader):
        return steps
    # A user's loader without workers may draw from the model's random stream, so its turn must not move. And FSDP
    # averages each batch's gradients over the ranks at once, so a wrong guess at their weight could not be mended.
    if getattr(loader, "num_workers", None) == 0 or any(is_sharded(phase.module) for phase in phases):
        return 0
    return steps - 1  # the last window may be short


def _next_window(batches: Iterable[Any], phase: Phase, streamed: bool) -> Window:
    if not phase.takes_data:
        return Window([None] * phase.accum_iter)
    return Window(islice(batches, phase.accum_iter), phase.accum_iter if streamed else None)
