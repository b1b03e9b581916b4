"""Trains for as many epochs as fit into a time, by the recipes' own loop. A kill costs one epoch at most."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from data_pipeline.loading.loaders import TrainLoader
from engine_pretrain import Monitor, train_steps
from models.formats.files import read_file
from recipes.few_labels.progress import Progress
from training.optimizers import build_optimizer, decay_groups
from util import misc
from util.files import replacing
from util.phase import Phase
from util.progress import ProgressBar


@dataclass(frozen=True)
class Schedule:
    title: str
    file: Path  # where its state is kept
    seconds: float
    max_epochs: int
    lr: float
    optimizer: str = "muon"
    head_lr_scale: float = 1.0


class _Quiet(ProgressBar):
    """An epoch here takes seconds, and gets one line from `train`."""

    def advance(self, steps: int, images: int, recent: dict[str, list[float]]) -> None:
        pass


class _Monitor(Monitor):
    def _open_epoch(self, epoch: int) -> ProgressBar:
        super()._open_epoch(epoch).close()
        return _Quiet("", 0, 0, 0)


def train(
    model: Any,
    loss: Callable[[Any], Tensor],
    loader: TrainLoader,
    schedule: Schedule,
    progress: Progress,
    precision: str,
) -> None:
    """The rate rises in the first epoch, whose time decides how many follow, and then falls in a line."""
    backend = misc.backend()
    model.to(backend.device, memory_format=torch.channels_last)
    optimizer = _optimizer(model, schedule)
    scaler = torch.amp.GradScaler(backend.device.type) if precision == "fp16" else None
    done, epochs = 0, schedule.max_epochs
    if schedule.file.is_file():
        state = read_file(schedule.file)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done, epochs = state["done"], state["epochs"]

    def rate(epoch: float) -> float:
        return schedule.lr * (epoch + 1 / len(loader) if epoch < 1 else (epochs - epoch) / (epochs - 1))

    while done < epochs:
        began = time.monotonic()
        loader.set_epoch(done)
        backend.seed(misc.derive_seed(loader.seed, done))
        means = train_steps(
            [Phase(model, optimizer, loss, rate)], loader, backend.device, done, _Monitor(), scaler, precision
        )
        done, seconds = done + 1, time.monotonic() - began
        epochs = min(epochs, max(2, int(schedule.seconds / seconds))) if done == 1 else epochs
        with replacing(schedule.file) as partial:
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "done": done, "epochs": epochs},
                partial,
            )
        if done % -(-epochs // 10) == 0 or done in (1, epochs) or seconds > 20:
            left = timedelta(seconds=round(seconds * (epochs - done)))
            progress.say(f"{schedule.title}: epoch {done} of {epochs}, loss {means['loss']:.3f}, {left} left")
    model.eval()


def _optimizer(model: Any, schedule: Schedule) -> torch.optim.Optimizer:
    head: nn.Module = model.head
    groups = decay_groups(model.member, 0.05)
    groups += [group | {"lr_scale": schedule.head_lr_scale} for group in decay_groups(head, 0.05)]
    return build_optimizer(schedule.optimizer, model, groups, schedule.lr, betas=(0.9, 0.95))
