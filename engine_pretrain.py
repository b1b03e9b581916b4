"""The training loop, on eager PyTorch and on XLA. Pretraining runs it, and so does every other recipe.

A step never waits for the device: it leaves its metrics there. They are read together at log steps, in a step closure
on XLA. So every step is checked for NaN, the first bad one is known exactly, and XLA compiles one graph.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data_pipeline.loading.loaders import TrainLoader
from evaluation.inference import normalised_for
from models.protocols import Losses, batch_means, losses_of
from util import misc
from util.backends.eager import is_sharded
from util.batches import Window
from util.errors import RunError, UsageError
from util.phase import Phase, Updater, warmup_then_decay
from util.progress import ProgressBar

MaskedBatch = tuple[Tensor, ...]  # imgs, ids_keep, ids_restore


def train_one_epoch(
    model: nn.Module,
    data_loader: Iterable[Any],
    optimizer: torch.optim.Optimizer,
    device: torch.device | str,
    epoch: int,
    loss_scaler: Any,
    log_writer: Any = None,
    args: Any = None,
) -> dict[str, float]:
    """Pretrains on batches of `(imgs, ids_keep, ids_restore)`, and returns the epoch's mean `loss` and `lr`.

    `imgs` are normalised floats, or uint8. `loss_scaler` is a `torch.amp.GradScaler` or None, and `log_writer` a
    TensorBoard writer or None. `args` has `lr`, `min_lr`, `warmup_epochs`, `epochs` and `accum_iter`, and perhaps
    `clip_grad`, `schedule`, `precision` and `compile`. `misc.XLA_CFG["is_xla"]` selects the backend. A model returns
    its loss first, or alone; the loss may be a dict of scalars, of which "loss" is trained on and the rest are logged.
    """
    decay = getattr(args, "schedule", "cosine")
    phase = Phase(
        model,
        optimizer,
        reconstruction_loss(model),
        warmup_then_decay(args.lr, args.min_lr, args.warmup_epochs, args.epochs, decay),
        prepare=normaliser(model),
        accum_iter=getattr(args, "accum_iter", 1),
        clip_grad=getattr(args, "clip_grad", None),
    )
    scaler = loss_scaler if loss_scaler is not None and loss_scaler.is_enabled() else None
    precision, compile = getattr(args, "precision", "fp16" if scaler else "fp32"), getattr(args, "compile", False)
    means = train_steps([phase], data_loader, device, epoch, Monitor(log_writer), scaler, precision, compile)
    return {name: mean for name, mean in means.items() if name != "grad_norm"}


def reconstruction_loss(model: nn.Module) -> Callable[[MaskedBatch], Losses]:
    losses = losses_of(model)
    return lambda batch: batch_means(losses(*batch))


def normaliser(model: nn.Module) -> Callable[[MaskedBatch], MaskedBatch]:
    """Normalises images that arrive as bytes. The model may be wrapped, as by DDP."""
    inner = next((module for module in model.modules() if hasattr(module, "card")), model)
    return lambda batch: (batch[0] if batch[0].is_floating_point() else normalised_for(inner, batch[0]), *batch[1:])


def train_steps(
    phases: Sequence[Phase],
    loader: Any,
    device: torch.device | str,
    epoch: int,
    monitor: "Monitor",
    scaler: torch.amp.GradScaler | None = None,
    precision: str = "fp32",
    compile: bool = False,
) -> dict[str, float]:
    """The steps of one epoch, each an optimizer update for every phase. Returns the epoch's means over all ranks."""
    backend, device = misc.backend(), torch.device(device)
    updaters = [Updater.of(phase, compile) for phase in phases]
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
            metrics, images = [], 0
            for phase, updater in zip(phases, updaters, strict=True):
                window = _next_window(batches, phase, streamed=index < streamed_steps)
                lr = phase.schedule(epoch + index * batches_per_step / len(loader))
                for group in phase.optimizer.param_groups:
                    group["lr"] = lr * group.get("lr_scale", 1.0)
                # Forward, backward, reduce, clip and step. The result stays on the device.
                metrics.append(updater.update(phase, window, device, scaler, precision, monitor.skips_bad_steps))
                images += sum(window.lengths) if phase.takes_data else 0
                if phase.after_update:
                    phase.after_update(monitor.step + 1)
                if misc.XLA_CFG["is_xla"] and len(metrics) < len(phases):
                    backend.run_pending()  # a graph for each phase; `end_step` ends the last
            monitor.metric_names = [updater.names for updater in updaters]
            if monitor.end_step(_of_one_length(metrics), lr, images * misc.get_world_size()):
                break
    finally:
        batches.close()
    return monitor.epoch_means()


@dataclass(frozen=True)
class _Step:
    number: int
    epoch: float  # fractional, at the step's end
    lr: float
    images: int
    metrics: list[Tensor]  # each phase's [loss, the gradient norm to check, *those that are logged], on the device


class Monitor:
    """Counts the steps, checks them for NaN and logs them. A `Run` extends it to evaluate, save and stop."""

    def __init__(self, writer: Any = None) -> None:
        self.writer = writer
        self.log_interval: int = misc.XLA_CFG["logging_interval"]
        self.max_skipped: int | None = None  # None: the first step that is not finite ends the run
        self.step = self.epoch = self.epoch_step = self.epoch_steps = self.skipped = 0
        self.metric_logger = misc.MetricLogger()  # this rank's, over the epoch so far
        self.metric_names: list[list[str]] = []  # for each phase, of its metrics after the first two
        self._unread: list[_Step] = []
        self._phases: list[str] = []
        self._bar: ProgressBar | None = None

    @property
    def skips_bad_steps(self) -> bool:
        return self.max_skipped is not None

    @property
    def is_log_step(self) -> bool:
        return self.step % self.log_interval == 0 or self.epoch_step == self.epoch_steps

    def start_epoch(self, epoch: int, steps: int, phases: list[str]) -> int:
        """Returns the number of this epoch's steps that are already done."""
        self.epoch_steps, self._phases = steps, phases
        self._bar = self._open_epoch(epoch)
        return self.epoch_step

    def _open_epoch(self, epoch: int) -> ProgressBar:
        self.epoch, self.epoch_step, self.step = epoch, 0, epoch * self.epoch_steps
        return ProgressBar(f"epoch {epoch}", 0, self.epoch_steps, self.epoch_steps)

    def start_step(self) -> None:
        """A `Run` seeds the step here. A user's own script keeps its own random stream."""

    def end_step(self, metrics: list[Tensor], lr: float, images: int) -> bool:
        """Returns whether to stop."""
        self.step += 1
        self.epoch_step += 1
        self._unread.append(_Step(self.step, self.epoch + self.epoch_step / self.epoch_steps, lr, images, metrics))
        if self.is_log_step:
            self.read_steps()
        elif misc.XLA_CFG["is_xla"]:
            misc.backend().run_pending()
        return False

    def read_steps(self) -> None:
        """Checks and logs the steps since the last reading. A `Run` also calls it before it evaluates or saves."""
        steps, self._unread = self._unread, []
        rows = [row for step in steps for row in step.metrics]
        if misc.XLA_CFG["is_xla"]:
            if steps:  # stacked on the host, so that a step which logs has the same graph as one which does not
                misc.add_step_closure(lambda: self._check_and_log(steps, torch.stack([row.cpu() for row in rows])))
            misc.backend().run_pending()  # runs the graph, and then the closure
        elif steps:
            self._check_and_log(steps, torch.stack(rows).cpu())

    def _check_and_log(self, steps: list[_Step], values: Tensor) -> None:
        own = values.double().view(len(steps), len(self._phases), -1)
        reduced = misc.all_reduce_mean(own)  # one rank's NaN reaches all, so that they fail or skip together
        recent = defaultdict(list)
        for step, own_rows, rows in zip(steps, own.tolist(), reduced.tolist(), strict=True):
            if self._check_finite(step, rows):
                self.metric_logger.update(**self._named(step, own_rows))
                for name, value in self._named(step, rows).items():
                    recent[name].append(value)
        assert self._bar is not None
        self._bar.advance(len(steps), sum(step.images for step in steps), recent)
        if self.writer is not None:
            for name, found in recent.items():
                tag, value = ("lr", found[-1]) if name == "lr" else (f"train_{name}", sum(found) / len(found))
                self.writer.add_scalar(tag, value, round(steps[-1].epoch * 1000))

    def _check_finite(self, step: _Step, rows: list[list[float]]) -> bool:
        """Raises for a loss or a gradient that is NaN or infinite, or returns False if the step may be skipped."""
        owners = [f"{phase}'s" if phase else "the" for phase in self._phases]
        faults = [
            f"{owner} {what} is not finite ({value}) at step {step.number}"
            for owner, row in zip(owners, rows, strict=True)
            for what, value in zip(("loss", "gradient"), row, strict=False)
            if not math.isfinite(value)
        ]
        if not faults:
            return True
        if self.max_skipped is None:
            raise self.failure(faults[0])
        self.skipped += 1
        if self.skipped > self.max_skipped:
            raise self.failure(f"{faults[0]}, after the {self.max_skipped} skipped steps that --max_skipped allows")
        misc.warn(f"{faults[0]}: skipped ({self.skipped} of at most {self.max_skipped})")
        return False

    def failure(self, fault: str) -> RunError:
        return RunError(fault)

    def _named(self, step: _Step, rows: list[list[float]]) -> dict[str, float]:
        """Means over a phase's updates. Where there are several phases, each has its loss and norm beside the total."""
        values = defaultdict(list)
        for phase, row, names in zip(self._phases, rows, self.metric_names, strict=True):
            for name, value in zip(["loss", *names], [row[0], *row[2:]], strict=False):
                if math.isfinite(value):  # fp16's norm overflows now and then
                    values[f"{phase}_{name}" if name in ("loss", "grad_norm") else name].append(value)
        means = {name: sum(found) / len(found) for name, found in values.items()}
        phases = list(dict.fromkeys(self._phases))
        take = means.pop if len(phases) == 1 else means.get
        named = {"loss": sum(take(f"{phase}_loss", 0.0) for phase in phases)}
        if all(f"{phase}_grad_norm" in means for phase in phases):
            named["grad_norm"] = math.hypot(*(take(f"{phase}_grad_norm", 0.0) for phase in phases))
        return named | means | {"lr": step.lr}

    def synchronized_meters(self) -> dict[str, misc.SmoothedValue]:
        """The epoch's meters so far, over all ranks. Each rank's own stay as they are, since the epoch may go on."""
        self.read_steps()
        metric_logger = copy.deepcopy(self.metric_logger)
        metric_logger.synchronize_between_processes()
        return metric_logger.meters

    def epoch_means(self) -> dict[str, float]:
        meters = self.synchronized_meters()
        self.close_bar()
        return {name: meter.global_avg for name, meter in meters.items()}

    def close_bar(self) -> None:
        if self._bar:
            self._bar.close()


def _of_one_length(metrics: list[Tensor]) -> list[Tensor]:
    """So that all phases' metrics can be read as one tensor."""
    longest = max(map(len, metrics))
    return [row if len(row) == longest else F.pad(row, (0, longest - len(row))) for row in metrics]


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
