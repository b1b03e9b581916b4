"""A phase is one optimizer update. A recipe's step is a list of them."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from models.protocols import Losses
from util import misc
from util.backends.eager import is_sharded, whole
from util.batches import Window, batch_length, split_batch
from util.errors import RunError, UsageError
from util.sync_batch_norm import has_batch_norm

Schedule = Callable[[float], float]  # the learning rate at a fractional epoch
LESS_MEMORY = "--activation_checkpointing, --fsdp on several devices, a smaller --input_size or a smaller model"


class OneImageTooLarge(RunError):
    """Smaller batches have been tried, down to one image."""

    def __init__(self, message: str = f"out of memory, even at one image at a time. Try {LESS_MEMORY}") -> None:
        super().__init__(message)


def warmup_then_decay(lr: float, min_lr: float, warmup_epochs: float, epochs: int, decay: str = "cosine") -> Schedule:
    def rate(epoch: float) -> float:
        if epoch < warmup_epochs:
            return lr * epoch / warmup_epochs
        done = min(1.0, (epoch - warmup_epochs) / max(epochs - warmup_epochs, 1e-9))
        left = 1 - done if decay == "linear" else (1 + math.cos(math.pi * done)) / 2
        return min_lr + (lr - min_lr) * left

    return rate


def _identity(batch: Any) -> Any:
    return batch


@dataclass(frozen=True)
class Phase:
    module: nn.Module  # what the optimizer trains
    optimizer: torch.optim.Optimizer
    loss: Callable[[Any], Losses]  # the mean over a prepared batch; of a dict, "loss" is trained on
    schedule: Schedule
    prepare: Callable[[Any], Any] = _identity  # on the device, outside autocast and torch.compile
    name: str = ""
    accum_iter: int = 1
    clip_grad: float | None = None
    takes_data: bool = True  # otherwise its batches are None, and `prepare` makes them up
    before_update: Callable[[], None] | None = None  # may add to the reduced gradients
    after_update: Callable[[int], None] | None = None  # gets the number of the step


class _Objective(nn.Module):
    """A loss function as a module's forward pass, which is what DDP and torch.compile wrap."""

    def __init__(self, phase: Phase) -> None:
        super().__init__()
        self.module, self.loss = phase.module, phase.loss

    def forward(self, batch: Any) -> Losses:
        return self.loss(batch)


_UPDATERS: "weakref.WeakKeyDictionary[torch.optim.Optimizer, Updater]" = weakref.WeakKeyDictionary()


class Updater:
    """Computes a phase's gradients and applies them. It lives as long as the optimizer: DDP is set up once."""

    @staticmethod
    def of(phase: Phase, compile: bool) -> "Updater":
        if phase.optimizer not in _UPDATERS:
            _UPDATERS[phase.optimizer] = Updater(phase, compile)
        return _UPDATERS[phase.optimizer]

    def __init__(self, phase: Phase, compile: bool) -> None:
        self.objective = _Objective(phase)
        users_own = isinstance(phase.module, DistributedDataParallel)
        self.replica = phase.module if users_own else misc.backend().replicate(self.objective)
        forward = self.objective if users_own else self.replica
        # A CUDA graph launches a whole pass at once. FSDP's collectives cannot be part of one.
        self.uses_graphs = compile and misc.backend().device.type == "cuda" and not is_sharded(phase.module)
        mode = "reduce-overhead" if self.uses_graphs else None
        self.forward = torch.compile(forward, dynamic=False, mode=mode) if compile else forward
        self.pieces = 1  # of each batch; doubled when memory runs out
        self.names: list[str] = []  # of the metrics that are only logged; known after the first batch
        _zero_missing_momentum(phase.optimizer)

    def update(
        self,
        phase: Phase,
        window: Window,
        device: torch.device,
        scaler: Any,
        precision: str,
        skip_bad: bool,
    ) -> Tensor:
        """Takes the step. Returns [loss, the norm to check, *those of `names`] on the device, without waiting."""
        self.objective.loss = phase.loss
        buffers = [(buffer, buffer.clone()) for buffer in phase.module.buffers()] if skip_bad else []
        means = self._gradients(phase, window, device, scaler, precision)
        misc.backend().reduce_gradients(phase.optimizer)
        if scaler:
            scaler.unscale_(phase.optimizer)
        if phase.before_update:
            phase.before_update()
        trained = _with_gradients(phase.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in trained])
        if phase.clip_grad:
            nn.utils.clip_grads_with_norm_(trained, phase.clip_grad, norm)
        norm = checked = whole(norm).float()
        if scaler:  # overflow is the scaler's business, for as long as it has a scale left to lower
            checked = torch.where(scaler.scale(torch.ones_like(norm)) > 2**-24, 0.0, norm)
        metrics = torch.stack([means[0], checked, norm, *means[1:]])

        if skip_bad and misc.vote(not misc.backend().fetch(metrics)[:2].isfinite().all()):
            for buffer, before in buffers:  # batch norm has seen the bad batch
                buffer.copy_(before)
        elif scaler:
            scaler.step(phase.optimizer)
        else:
            phase.optimizer.step()
        if scaler:
            scaler.update()
        phase.optimizer.zero_grad()
        return metrics

    def _gradients(self, phase: Phase, window: Window, device: torch.device, scaler: Any, precision: str) -> Tensor:
        while (means := self._accumulate(phase, window, device, scaler, precision)) is None:
            phase.optimizer.zero_grad()
            self._halve_batches(phase, max(window.lengths), device)
        return means

    def _accumulate(
        self, phase: Phase, window: Window, device: torch.device, scaler: Any, precision: str
    ) -> Tensor | None:
        """The window's means of the loss and its named metrics, or None if memory ran out."""
        backend, images = misc.backend(), 0
        losses: list[Tensor] = []
        for index, batch in enumerate(window, 1):
            expected, images = images, sum(window.lengths)
            if losses and images != expected:  # the batches so far were weighted as if all had their length
                for tensor in (*losses, *(parameter.grad for parameter in _with_gradients(phase.optimizer))):
                    tensor.mul_(expected / images)
            try:
                inputs = phase.prepare(backend.send(batch, device))
                for piece in [inputs] if self.pieces == 1 else split_batch(inputs, self.pieces):
                    share = batch_length(batch) / images * (batch_length(piece) / batch_length(inputs))
                    with self._reducing(index == window.size), self._replaying(index < window.size or self.pieces > 1):
                        with backend.autocast(device, precision):
                            loss, *others = (value.float() * share for value in self._unpacked(self.forward(piece)))
                        (scaler.scale(loss) if scaler else loss).backward()
                    losses.append(torch.stack([loss, *others]).detach())
                losses = [sum(losses[1:], losses[0])]
                if index < window.size:
                    backend.run_pending()
            except (RuntimeError, MemoryError) as error:
                if backend.is_out_of_memory(error):
                    return None  # which lets go of the traceback, and so of the activations
                raise
        return losses[0]

    def _unpacked(self, returned: Losses) -> list[Tensor]:
        named = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        if "loss" not in named or named.keys() & {"lr", "grad_norm"}:
            raise UsageError(f'a loss returns "loss", and neither "lr" nor "grad_norm", but this has {list(named)}')
        if misfits := [name for name, value in named.items() if not isinstance(value, Tensor) or value.numel() != 1]:
            raise UsageError(f'"{misfits[0]}" of the loss must be a tensor of one number: take its mean')
        names = ["grad_norm", *sorted(named.keys() - {"loss"})]
        if self.names and names != self.names:
            raise UsageError(f"a loss returns the same names at every step, but {self.names[1:]} became {names[1:]}")
        self.names = names
        return [named["loss"].reshape(()), *(named[name].detach().reshape(()) for name in names[1:])]

    @contextmanager
    def _reducing(self, now: bool) -> Iterator[None]:
        """One reduction for each window. FSDP reduces every batch: holding whole gradients would undo its saving."""
        waits = not now and isinstance(self.replica, DistributedDataParallel)
        with self.replica.no_sync() if waits else nullcontext():  # type: ignore[operator]
            yield

    @contextmanager
    def _replaying(self, more_follow: bool) -> Iterator[None]:
        """A new gradient lies in the graph's own memory, which its next replay overwrites (pytorch 169545)."""
        if not self.uses_graphs:
            yield
            return
        torch.compiler.cudagraph_mark_step_begin()
        fresh = [each for each in self.objective.parameters() if each.grad is None] if more_follow else []
        yield
        for parameter in fresh:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def _halve_batches(self, phase: Phase, batch: int, device: torch.device) -> None:
        if self.pieces >= batch:
            raise OneImageTooLarge
        obstacles = {
            "smaller batches would change batch norm's statistics": has_batch_norm(phase.module) or bool(phase.name),
            "the ranks cannot retry in step": misc.get_world_size() > 1,
            "XLA cannot retry a graph": device.type == "xla",
        }
        if reason := next((text for text, applies in obstacles.items() if applies), None):
            raise RunError(
                f"out of memory at {-(-batch // self.pieces)} images a batch, and {reason}. "
                "Lower --batch_size, and raise --accum_iter by the same factor"
            )
        self.pieces = min(2 * self.pieces, batch)
        misc.warn(f"out of memory: now {-(-batch // self.pieces)} images at a time, at the same effective batch")


def _with_gradients(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def _zero_missing_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD allocates its momentum in the first step, and leaves it unwritten if the loss scaler skips that step.

    Without dampening, a step from zero momentum is the same as SGD's first step.
    """
    if not isinstance(optimizer, torch.optim.SGD):
        return
    for group in optimizer.param_groups:
        if group["fused"] and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                if "momentum_buffer" not in optimizer.state[parameter]:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
