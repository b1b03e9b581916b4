"""A run owns resuming, saving, stopping and reporting, so that a recipe is only its data, model and optimizer."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from types import TracebackType
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

import models
from data_pipeline.image_set import Splits
from data_pipeline.loaders import TrainLoader
from models.formats.files import read_file
from training import checkpoints
from training.batching import Batches
from training.folder import RunFolder, changed_options
from training.monitor import Monitor
from training.options import RunOptions
from training.progress import ProgressBar
from training.report import Report, opening_lines, provenance
from training.state import TrainingState, not_finite
from training.stopping import Best, Clock
from util import misc
from util.errors import Interrupted, NotFinite, RunError, UsageError
from util.options import plain_values
from util.signals import handling_stop_signals

Figures = dict[str, Any]


class Run(Monitor):
    """Use it as a context manager, and pass it to an engine's `train_one_epoch` as the `log_writer`."""

    def __init__(self, options: RunOptions, recipe: str) -> None:
        super().__init__()
        self.options, self.recipe = options, recipe
        self.device, self.precision = misc.backend().device, options.resolved_precision()
        self.scaler = torch.amp.GradScaler(self.device.type) if self.precision == "fp16" else None
        self.log_interval = options.log_interval
        self.max_skipped = options.max_skipped if options.on_nonfinite == "skip" else None
        self.resumed: dict[str, Any] | None = None  # the checkpoint's content, until training starts
        self.history: list[Figures] = []  # the lines of log.txt
        self.figures: Figures = {}  # of the last evaluation
        self.stopped_by: str | None = None
        self.also_evaluate_every: list[int | None] = []  # epochs, beside --eval_interval
        self._periodic: list[tuple[int, Callable[[], object]]] = []
        self._clock, self._cleanup = Clock(options), ExitStack()
        self._is_best, self._evaluated_at, self._epoch_is_closed = False, -1, False
        self._last_good: str | None = None
        self._images, self._seconds = 0, 0.0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            folder = RunFolder(self.options, self.recipe)
            stack.callback(folder.release)
            self.folder, self.resume_from = folder.path, folder.resume_from
            if self.resume_from:
                self.resumed, self._last_good = read_file(self.resume_from), str(self.resume_from)
            self._writer = checkpoints.CheckpointWriter(self.folder, self.options)
            self.writer = Report(self.folder, self.options) if misc.is_main_process() else None
            if self.writer:
                stack.callback(self.writer.close)
            stack.callback(self._writer.wait)
            stack.callback(self.close_bar)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._cleanup.close()
        # XLA reports a lack of memory at the end of a graph, wherever that is.
        if type(error) is RuntimeError and misc.backend().is_out_of_memory(error):
            raise RunError("out of memory: halve --batch_size and double --accum_iter") from None

    # Setting up

    def announce(self, splits: Splits, model: Any, batches: Batches, rates: str) -> None:
        misc.say(f"{opening_lines(splits, model, batches, rates, self.precision)}\noutput: {self.folder}")

    def track(self, metrics: Sequence[str], **parts: Any) -> None:
        """Names what checkpoints hold: modules, optimizers, anything with a state dict. The first is the model.

        `metrics` are the figures that may pick the best checkpoint, the default first.
        """
        self._best = Best(self.options, metrics)
        self._state = TrainingState(parts | {"scaler": self.scaler})

    def every(self, steps: int | None, action: Callable[[], object]) -> None:
        if steps:
            self._periodic.append((steps, action))

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("recipe", self.recipe) != self.recipe or not self._state.can_resume_from(checkpoint):
            raise UsageError(
                f"{self.resume_from} is not a training checkpoint of {self.recipe}: "
                "to start a new run from its weights, use --init or --finetune"
            )
        self._state.load(checkpoint)
        args, per_step = checkpoint.get("args", {}), self._loader.images_per_step
        changes = changed_options(args if isinstance(args, dict) else vars(args), self.options)
        self.epoch = checkpoint["epoch"] + 1  # the original programs saved only at the end of an epoch
        self.step = checkpoint.get("step", self.epoch * self._loader.steps_per_epoch)
        if progress := checkpoint.get("progress"):
            self.history, self.figures, self.skipped = progress["history"], progress["figures"], progress["skipped"]
            self._best.load_state_dict(progress["best"])
            self._evaluated_at = progress["evaluated_at"]
            if progress["epoch_step"] is not None:
                self.epoch, self.sums = checkpoint["epoch"], progress["sums"]
                done = progress["epoch_step"] * progress["images_per_step"] // per_step
                self.epoch_step = min(done, self._loader.steps_per_epoch)
            now = {"images_per_step": per_step, "training_images": len(self._loader.images)}
            names = {"images_per_step": "effective batch", "training_images": "training images"}
            changes += [f"{names[key]} {progress[key]} -> {now[key]}" for key in now if progress[key] != now[key]]
        misc.say(f"resumed: {self.resume_from}, at epoch {self.epoch} after step {self.step}")
        if changes:
            misc.warn(f"these differ from the checkpoint's, and change the run: {'; '.join(changes)}")

    # Epochs and steps

    def epochs(self, loader: TrainLoader, evaluation: Callable[[], Figures]) -> Iterator[int]:
        """Each epoch must end with `end_epoch`, which calls `evaluation` when that is due."""
        options, self._loader, self._evaluation = self.options, loader, evaluation
        self.every(options.eval_steps, self._evaluate)
        if self.resumed:
            self._resume(self.resumed)
            self.resumed = None
        elif options.start_epoch:
            self.epoch, self.step = options.start_epoch, options.start_epoch * loader.steps_per_epoch
        if self.writer:
            self.writer.start(self.history, self._position)
        self._cleanup.enter_context(handling_stop_signals())
        if self._best.out_of_patience:
            self.stopped_by = "patience"
        if options.max_steps and self.step >= options.max_steps and self.epoch_step < loader.steps_per_epoch:
            self.stopped_by = "max_steps"
        while self.epoch < options.epochs and not self.stopped_by:
            loader.set_epoch(self.epoch, self.epoch_step)
            self._epoch_is_closed = False
            yield self.epoch
            if self._epoch_is_closed:
                self.epoch, self.epoch_step, self.sums = self.epoch + 1, 0, {}

    @property
    def _position(self) -> int:
        """Epoch × 1000, so that curves of different batch sizes line up."""
        return round(1000 * (self.epoch + (self.epoch_step and self.epoch_step / self._loader.steps_per_epoch)))

    def _locate(self, epoch: int, steps: int) -> None:
        self._step_ended = time.perf_counter()

    def _progress_bar(self) -> ProgressBar:
        left = (self.options.epochs - self.epoch) * self.epoch_steps - self.epoch_step
        left = min(left, self.options.max_steps - self.step) if self.options.max_steps else left
        return ProgressBar(f"epoch {self.epoch + 1}/{self.options.epochs}", self.epoch_step, self.epoch_steps, left)

    def start_step(self) -> None:
        misc.backend().seed(misc.derive_seed(self.options.seed, self.step, misc.get_rank()))

    def end_step(self, figures: list[Tensor], lr: float, images: int) -> bool:
        super().end_step(figures, lr, images)
        self._images += images
        self._seconds += time.perf_counter() - self._step_ended
        self._writer.raise_if_failed()
        for interval, action in self._periodic:
            if self.step % interval == 0:
                self.catch_up()
                action()
        save = self._is_best or bool(self.options.ckpt_steps and self.step % self.options.ckpt_steps == 0)
        if self.is_log_step or misc.backend().votes_are_cheap:
            save |= self._consult_clock()
        if self.options.max_steps and self.step >= self.options.max_steps:
            self.stopped_by = self.stopped_by or "max_steps"
        if save and not self.stopped_by and self.epoch_step < self.epoch_steps:  # otherwise `end_epoch` is about to
            self._save()
        self._step_ended = time.perf_counter()
        return self.stopped_by is not None

    def _consult_clock(self) -> bool:
        """Returns whether it is time to save."""
        verdict = self._clock.ask_all_ranks()
        if verdict.signal:
            self._save()
            self._writer.wait()
            misc.barrier("saved")  # a launcher ends all ranks when the first one leaves
            raise Interrupted(
                f"{signal.Signals(verdict.signal).name} after step {self.step}, which is saved. "
                f"To continue, add --resume auto --output_dir {self.folder}",
                128 + verdict.signal,
            )
        if verdict.out_of_time:
            self.stopped_by = self.stopped_by or "max_hours"
        return verdict.save

    def _evaluate(self) -> None:
        """Evaluates now, once a step at most, and notes whether these are the best weights so far."""
        if self._evaluated_at == self.step:
            return
        self._show_evaluation()
        self._evaluated_at = self.step
        self._is_best |= self._best.improves(self.figures, self.epoch)
        if self._best.out_of_patience:
            self.stopped_by = "patience"

    def _show_evaluation(self) -> None:
        self._state.adopt_masters_statistics()
        self.figures = misc.broadcast(self._evaluation())
        for name, value in _scalars(self.figures).items():
            if self.writer:
                self.writer.add_scalar(name, value, self._position)
        if shown := "  ".join(f"{name} {value:.4g}" for name, value in _scalars(self.figures).items()):
            self.close_bar()
            misc.say(f"step {self.step}  {shown}" if self.step else shown)

    def picture(self, name: str, draw: Callable[[], Image.Image]) -> None:
        if self.writer:
            self.writer.add_picture(name, draw(), self._position)

    def end_epoch(self, means: dict[str, float]) -> None:
        """Evaluates if that is due, writes the epoch's line of log.txt, and saves."""
        options, is_whole = self.options, self.epoch_step == self.epoch_steps
        is_last = is_whole and self.epoch + 1 == options.epochs
        is_due = is_last or self._ends_epoch_of(options.eval_interval, *self.also_evaluate_every)
        try:
            self._loader.pool_unreadable()
            if is_due:
                self._evaluate()
            elif self.stopped_by and self._evaluated_at != self.step:
                self._show_evaluation()  # out of turn, so it must not change the run that resumes from here
        except NotFinite as error:
            raise self.failure(f"after step {self.step}, {error}") from None
        except Exception:
            if misc.get_world_size() == 1:  # the epoch's work is sound
                self._save()
            raise
        line = {"epoch": self.epoch, **{f"train_{name}": value for name, value in means.items()}}
        line |= _scalars(self.figures) if self._evaluated_at == self.step or not is_whole else {}
        line |= {"xla_compiles": misc.backend().compilations()} if options.xla else {}
        if is_whole:
            self.history.append(line)
        self._epoch_is_closed = is_whole
        if self.writer:
            self.writer.write_log(self.history if is_whole else [*self.history, line | {"partial": True}])
        if self.stopped_by == "patience" or (is_last and options.patience and self._best.since):
            self._return_to_best()
        self._save(numbered=is_last or self._ends_epoch_of(options.ckpt_interval, options.keep_every))
        if not self.stopped_by and not is_last:
            self._consult_clock()

    def _ends_epoch_of(self, *intervals: int | None) -> bool:
        is_whole = self.epoch_step == self.epoch_steps
        return is_whole and any(interval and (self.epoch + 1) % interval == 0 for interval in intervals)

    def _return_to_best(self) -> None:
        self._writer.wait()
        best = self.folder / checkpoints.BEST
        if not misc.on_master(best.exists):
            misc.warn(f"{best} is missing, so the run ends on its last weights")
            return
        misc.say(f"no better {self._best.metric} in {self._best.since} evaluations: back to epoch {self._best.epoch}")
        self._state.load_weights(misc.on_master(lambda: read_file(best)))
        self._show_evaluation()

    # Saving and finishing

    def _save(self, numbered: bool = False) -> None:
        self.catch_up()
        self._writer.wait()  # so that two copies of the state are never in memory
        checkpoint = self._state.snapshot()
        if broken := misc.broadcast(not_finite(checkpoint)):
            raise self.failure(f"step {self.step} left values that are not finite in the {broken[0]}")
        progress = {
            "epoch_step": None if self._epoch_is_closed else self.epoch_step,
            "images_per_step": self._loader.images_per_step,
            "training_images": len(self._loader.images),
            "sums": self.sums,
            "history": self.history,
            "figures": self.figures,
            "evaluated_at": self._evaluated_at,
            "best": self._best.state_dict(),
            "skipped": self.skipped,
        }
        checkpoint |= models.describe(self._state.model)
        checkpoint |= {"recipe": self.recipe, "epoch": self.epoch, "step": self.step}
        checkpoint |= {"args": plain_values(self.options), "progress": deepcopy(progress)}
        is_best = self._is_best or (self._best.value is None and self._best.metric in self.figures)
        if misc.is_main_process():
            self._writer.write(checkpoint, [checkpoints.BEST] * is_best + [f"checkpoint-{self.epoch}.pth"] * numbered)
        self._is_best, self._last_good = False, str(self.folder / checkpoints.LAST)
        self._clock.last_save = time.monotonic()

    def failure(self, fault: str) -> RunError:
        where = f"The last good checkpoint is {self._last_good}" if self._last_good else "No checkpoint was saved yet"
        return RunError(f"{fault}. {where}. Try a lower learning rate, gradient clipping, or --on_nonfinite skip")

    def evaluate_only(self, evaluation: Callable[[], Figures]) -> Figures:
        """For `--eval`."""
        self._evaluation = evaluation
        if self.resumed:
            self._state.load_weights(self.resumed)
            self.step = self.resumed.get("step", 0)
        self._show_evaluation()
        return self.finish()

    def finish(self, **more: Any) -> Figures:
        """Writes results.json, and returns what it holds."""
        backend = misc.backend()
        self._writer.wait()
        results = {
            "recipe": self.recipe,
            "output_dir": str(self.folder),
            "steps": self.step,
            "stopped_by": self.stopped_by,
            "skipped_steps": self.skipped,
            "dtype": self.precision,
            "seconds": round(time.monotonic() - self._clock.started, 1),
            "images_per_second": self._images / self._seconds if self._images else None,
            **provenance(),
            "best": self._best.state_dict() if self._best.value is not None else None,
            **self.figures,
            **more,
        }
        if self.writer:
            self.writer.write_results(results)
            if self.history:
                self.writer.write_curves(self.history)
        if self.options.xla_debug:
            misc.say(backend.debug_report())
            misc.say(f"compilations: {results['xla_compiles']}; fallbacks: {', '.join(backend.fallbacks()) or 'none'}")
        stop = f"stopped by --{self.stopped_by} after step {self.step}" if self.stopped_by else "done"
        misc.say(f"{stop}: see {self.folder}")
        return results


def _scalars(figures: Figures) -> dict[str, float]:
    return {name: value for name, value in figures.items() if isinstance(value, float)}
