"""Coordinates epochs, evaluation and checkpoints, so that a recipe is only its data, model and optimizer."""

import json
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from types import TracebackType
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

import models
from data_pipeline.image_set import Splits
from data_pipeline.loading.loaders import TrainLoader, check_unreadable
from data_pipeline.splits.held_out import fingerprint
from data_pipeline.workers import lasting_workers
from engine_pretrain import Monitor
from evaluation.metric import Metric
from models.record import Record
from training.attempt import Attempt
from training.batching import Batches
from training.checkpoints import BEST
from training.identity import BATCH_OPTIONS, LIMITS, Identity, short_digest
from training.memory import explain_lack_of_memory
from training.options import RunOptions
from training.report import optional_picture, provenance
from training.resuming import NO_DATA, Progress, require_same_run, resume
from training.scoring import Best, Evaluations, Metrics
from training.state import TrainingState
from training.summary import opening_lines
from training.timing import Clock, Stopwatch
from util import misc
from util.errors import Diverged, Interrupted, NotFinite, RunError, UsageError
from util.files import to_json
from util.options import plain_values
from util.progress import ProgressBar
from util.signals import handling_stop_signals


class Run(Monitor):
    """Use it as a context manager, and give it to `Plan.train`."""

    def __init__(self, options: RunOptions, recipe: str) -> None:
        super().__init__()
        self.options, self.recipe = options, recipe
        self.device, self.precision = misc.backend().device, options.resolved_precision()
        self.scaler = torch.amp.GradScaler(self.device.type) if self.precision == "fp16" else None
        self.log_interval = options.log_interval
        self.max_skipped = options.max_skipped if options.on_nonfinite == "skip" else None
        self.resumed: dict[str, Any] | None = None  # the checkpoint's content, until training starts
        self.history: list[Metrics] = []  # the lines of log.txt
        self.stopped_by: str | None = None
        self.also_evaluate_every: list[int | None] = []  # epochs, beside --eval_interval
        self.entries: dict[str, Any] = {}  # further plain values for each checkpoint. A "fault" fails the run
        self.facts: dict[str, Any] = {}  # and for results.json
        self.identity: Identity = {"weights": {}, "images": "", "labels": ""}
        self.is_scored_on_test = False
        self._record, self._differences = Record(), dict[str, str]()
        self.files: dict[str, str] = {}  # texts that the folder gets as the run begins
        self._periodic: list[tuple[int, Callable[[], object]]] = []
        self._clock, self._stopwatch = Clock(options), Stopwatch()
        self._evaluations, self._state = Evaluations(), TrainingState({})
        self._batches: Batches | None = None
        self._scored_on: str | None = None
        self._save_is_due = self._epoch_is_closed = False

    def __enter__(self) -> Self:
        attempt = self._attempt = Attempt(self.options, self.recipe)
        self.folder, self.resume_from = attempt.folder.path, attempt.folder.resume_from
        self._saver, self.writer = attempt.saver, attempt.report
        attempt.held.enter_context(lasting_workers())
        try:
            self.resumed = attempt.read_checkpoint()
        except BaseException as error:
            attempt.close(error, self.step)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close_bar()
        lack = None
        if isinstance(error, RuntimeError | MemoryError) and misc.backend().is_out_of_memory(error):
            lack = explain_lack_of_memory(error, self.options, self._batches, self._state.modules.values())
        self._attempt.close(lack or error, self.step)
        if lack:
            raise lack from None

    # Setting up

    def identify(self, identity: Identity) -> None:
        """Refuses to go on with another run under `--resume auto`."""
        self.identity = identity
        if self.resumed and "recipe" in self.resumed and not self.options.eval:
            self._differences = require_same_run(self.resumed, self.options, self.resume_from, identity)
            if earlier := self.resumed["identity"]:  # the weights that it began from may be gone
                self.identity = {**identity, "weights": earlier["weights"]}

    def keep_record(self, record: Record, lineage: dict[str, str]) -> None:
        self._record, stage = record, record.stages[0]
        if (
            self._differences.keys() - LIMITS - BATCH_OPTIONS
        ):  # it is then like no run that had these options throughout
            stage["lineage"] = lineage = lineage | {"changed": short_digest([stage["id"]])}
        self.facts["identity"] = {**self.identity, "lineage": lineage, "seed": stage["seed"]}

    def announce(self, splits: Splits, model: Any, batches: Batches, rates: str) -> None:
        self._batches = batches
        if self.writer:
            self._scored_on = fingerprint(splits)
        misc.say(
            f"{opening_lines(splits, model, batches, rates, self.precision)}\noutput: {self._attempt.folder.place}"
        )
        if self.is_scored_on_test and not self.options.eval:
            misc.say("held out: the test split, so the best checkpoint is simply the last")

    def track(self, metrics: Sequence[Metric], **parts: Any) -> None:
        """Names what checkpoints hold: modules, optimizers, anything with a state dict. The first is the model.

        `metrics` are the `Metric`s that may pick the best checkpoint, the default first.
        """
        self._evaluations.best = Best(self.options, metrics, may_choose=not self.is_scored_on_test)
        self._state = TrainingState(parts | {"scaler": self.scaler})

    def every(self, steps: int | None, action: Callable[[], object]) -> None:
        if steps:
            self._periodic.append((steps, action))

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        place = resume(checkpoint, self.resume_from, self.recipe, self.options, self._state, self._loader)
        changes = list((self._differences if "recipe" in checkpoint else place.changes).values())
        self.epoch, self.epoch_step, self.step = place.epoch, place.epoch_step, place.step
        self._stopwatch.earlier = (
            checkpoint["spent"] if "recipe" in checkpoint else None
        )  # the original programs kept none
        if progress := place.progress:
            self.history, self.skipped = progress.history, progress.skipped
            for name, (total, count) in progress.sums.items() if progress.epoch_step is not None else ():
                meter = self.metric_logger.meters[name]
                meter.total, meter.count = total, count
            if not self._differences.keys() - LIMITS - BATCH_OPTIONS:  # or they are of another run
                self._evaluations.restore(progress)
        self._check_limits()
        if changes and self._is_over:
            raise UsageError(
                f"{self.resume_from} has no step left to take with {'; '.join(changes)}. Raise --epochs or its other "
                "limits, or score it with --eval"
            )
        if changes := changes + (
            progress.changes(self._loader.images_per_step, len(self._loader.images)) if progress else []
        ):
            misc.warn(f"these differ from the checkpoint's, and change the run: {'; '.join(changes)}")

    def _check_limits(self) -> None:
        options = self.options
        if self._evaluations.best.out_of_patience:
            self.stopped_by = "patience"
        if options.max_steps and self.step >= options.max_steps and self.epoch_step < self._loader.steps_per_epoch:
            self.stopped_by = "max_steps"

    @property
    def _is_over(self) -> bool:
        return self.epoch >= self.options.epochs or self.stopped_by is not None

    # Epochs and steps

    def epochs(self, loader: TrainLoader, evaluation: Callable[[], Metrics]) -> Iterator[int]:
        """Each epoch must end with `end_epoch`, which calls `evaluation` when that is due."""
        options, self._loader, self._evaluations.evaluation = self.options, loader, evaluation
        self.every(options.eval_steps, self._evaluate)
        if self.resumed:
            self._resume(self.resumed)
            self.resumed = None
        elif options.start_epoch:
            self.epoch, self.step = options.start_epoch, options.start_epoch * loader.steps_per_epoch
        self._attempt.begin(self.files)
        if self.writer:
            self.writer.start(self.history, self._position)
        self._attempt.held.enter_context(handling_stop_signals())
        self._check_limits()
        if self._is_over:  # results.json is of this start's devices and precision
            self._show_evaluation()
        while not self._is_over:
            loader.set_epoch(self.epoch, self.epoch_step, is_last=self.epoch + 1 == options.epochs)
            self._epoch_is_closed = False
            yield self.epoch
            if self._epoch_is_closed:
                self.epoch, self.epoch_step, self.metric_logger = self.epoch + 1, 0, misc.MetricLogger()

    @property
    def _position(self) -> int:
        """Epoch × 1000, so that curves of different batch sizes line up."""
        return round(1000 * (self.epoch + (self.epoch_step and self.epoch_step / self._loader.steps_per_epoch)))

    def _open_epoch(self, epoch: int) -> ProgressBar:
        self._stopwatch.start()
        left = (self.options.epochs - self.epoch) * self.epoch_steps - self.epoch_step
        left = min(left, self.options.max_steps - self.step) if self.options.max_steps else left
        return ProgressBar(f"epoch {self.epoch + 1}/{self.options.epochs}", self.epoch_step, self.epoch_steps, left)

    def start_step(self) -> None:
        misc.backend().seed(misc.derive_seed(self.options.seed, self.step, misc.get_rank()))

    def end_step(self, metrics: list[Tensor], lr: float, images: int) -> bool:
        super().end_step(metrics, lr, images)
        self._stopwatch.pause(images)
        self._saver.report_failures()
        for interval, action in self._periodic:
            if self.step % interval == 0:
                self.read_steps()
                action()
        is_asked_for = bool(self.options.ckpt_steps and self.step % self.options.ckpt_steps == 0)
        self._save_is_due = is_asked_for or self._evaluations.has_unsaved_best
        if self.is_log_step or misc.backend().votes_are_cheap:
            self._save_is_due |= self._check_clock()
        if self.options.max_steps and self.step >= self.options.max_steps:
            self.stopped_by = self.stopped_by or "max_steps"
        if self._save_is_due and not self.stopped_by and self.epoch_step < self.epoch_steps:  # or `end_epoch` will
            self._save()
        self._stopwatch.start()
        return self.stopped_by is not None

    def _check_clock(self) -> bool:
        """Returns whether it is time to save."""
        vote = self._clock.vote()
        if vote.signal:
            self._save()
            misc.on_master(self._saver.flush)  # a launcher ends all ranks when the first one leaves
            raise Interrupted(
                f"{signal.Signals(vote.signal).name} after step {self.step}, which is saved. "
                f"To continue, add --resume auto --output_dir {self._attempt.folder.place}",
                128 + vote.signal,
            )
        if vote.out_of_time:
            self.stopped_by = self.stopped_by or "max_hours"
        return vote.save

    def saved_after(self, failure: RunError) -> RunError:
        """For one that all ranks meet together, between two steps."""
        self._check_clock()  # a run that was asked to stop waits for nothing
        if self.step:
            self._save()
            said = (
                f"Step {self.step} is saved. To continue, add --resume auto --output_dir {self._attempt.folder.place}"
            )
            try:
                misc.on_master(self._saver.flush)
            except RunError as error:  # the bucket may be away for both
                said = str(error)
            failure.args = (f"{failure}. {said}",)
        return failure

    def end_epoch(self, means: dict[str, float]) -> None:
        """Evaluates if that is due, writes the epoch's line of log.txt, and saves."""
        options, is_whole = self.options, 0 < self.epoch_step == self.epoch_steps
        is_last = is_whole and self.epoch + 1 == options.epochs
        try:
            self._loader.pool_unreadable()
            if is_last or self._ends_epoch_of(options.eval_interval, *self.also_evaluate_every):
                self._evaluate()
            elif self.stopped_by and self._evaluations.evaluated_at != self.step:
                self._show_evaluation()  # unscheduled, so it must not change the run that resumes from here
        except NotFinite as error:
            raise self.failure(f"after step {self.step}, {error}") from None
        except Exception:
            if misc.get_world_size() == 1:  # the epoch's work is sound
                self._save()
            raise
        line = {"epoch": self.epoch, **{f"train_{name}": value for name, value in means.items()}}
        line |= self._evaluations.scalars if self._evaluations.evaluated_at == self.step or not is_whole else {}
        line |= {"xla_compiles": misc.backend().compilations()} if options.xla else {}
        line |= {} if is_whole else {"partial": True}
        if is_whole:
            self.history.append(line)
        self._epoch_is_closed = is_whole
        if self.writer:
            self.writer.write_log(self.history if is_whole else [*self.history, line])
        if self.stopped_by == "patience" or (is_last and options.patience and self._evaluations.best.since):
            self._return_to_best()
        if not self.stopped_by and not is_last:
            self._save_is_due |= self._check_clock()
        must_save = self._is_numbered or self.stopped_by or self._evaluations.has_unsaved_best
        if must_save or self._save_is_due or self._saver.is_affordable():
            self._save()
        self._call_on_epoch(line)

    def _call_on_epoch(self, line: Metrics) -> None:
        if self.writer and (call := self.options.python_call) and call.on_epoch:
            self._saver.wait()  # the callback may read the checkpoint
            try:
                call.on_epoch(json.loads(to_json(line)))
            except BaseException:
                if misc.get_world_size() == 1:  # the epoch's work is sound
                    self._save()
                raise

    @property
    def _is_numbered(self) -> bool:
        intervals = self.options.epochs, self.options.ckpt_interval, self.options.keep_every
        return self._epoch_is_closed and self._ends_epoch_of(*intervals)

    def _ends_epoch_of(self, *intervals: int | None) -> bool:
        is_whole = self.epoch_step == self.epoch_steps
        return is_whole and any(interval and (self.epoch + 1) % interval == 0 for interval in intervals)

    # Evaluating

    def _evaluate(self) -> None:
        """Evaluates now, once a step at most, and notes whether these are the best weights so far."""
        if self._evaluations.evaluated_at != self.step:
            self._show_evaluation()
            self._evaluations.count(self.step, self.epoch)
            if self._evaluations.best.out_of_patience:
                self.stopped_by = "patience"

    def _show_evaluation(self) -> None:
        self._evaluations.score(self._state)
        metrics = self._evaluations.metrics
        if left_out := metrics.get("left_out"):
            check_unreadable(left_out, metrics.get("n", 0) + len(left_out), self.options.max_unreadable)
        self.scalars(self._evaluations.scalars)
        if shown := self._evaluations.line():
            self.close_bar()
            misc.say(f"step {self.step}  {shown}" if self.step else shown)

    def scalars(self, values: dict[str, float]) -> None:
        """Logs them to TensorBoard and W&B."""
        if self.writer:
            for name, value in values.items():
                self.writer.add_scalar(name, value, self._position)

    def picture(self, name: str, draw: Callable[[], Image.Image]) -> None:
        if self.writer:
            with optional_picture(name):
                self.writer.add_picture(name, draw(), self._position)

    def _return_to_best(self) -> None:
        if self._saver.load_best_weights(self._state):
            best = self._evaluations.best
            misc.say(f"no better {best.metric} in {best.since} evaluations: back to epoch {best.epoch}")
            self._show_evaluation()

    # Saving and finishing

    def _save(self) -> None:
        loader, ranks = self._loader, misc.get_world_size()
        self._record = self._record.with_unlabelled(loader.supply.newly_met())
        # One rank's average share, from which any number of ranks can resume.
        sums = {name: [meter.total / ranks, meter.count / ranks] for name, meter in self.synchronized_meters().items()}
        progress = Progress(
            None if self._epoch_is_closed else self.epoch_step,
            loader.images_per_step,
            len(loader.images),
            sums,
            self.history,
            self._evaluations.metrics,
            self._evaluations.evaluated_at,
            self._evaluations.best.state_dict(),
            self.skipped,
        )
        entries = self._entries() | {"progress": asdict(progress)}
        is_ending = self.stopped_by is not None or (self._epoch_is_closed and self.epoch + 1 == self.options.epochs)
        names = [BEST] if self._evaluations.belongs_in_best_file(is_ending) else []
        if self._is_numbered:
            names.append(f"checkpoint-{self.epoch}.pth")
        try:
            self._saver.save(self._state, entries, names)
        except NotFinite as error:
            raise self.failure(f"step {self.step} {error}") from None
        self._evaluations.has_unsaved_best = self._save_is_due = False
        self._clock.last_save = time.monotonic()

    def _entries(self) -> dict[str, Any]:
        entries = self.entries | models.describe(self._state.model) | {"args": plain_values(self.options)}
        entries |= {"recipe": self.recipe, "epoch": self.epoch, "step": self.step, "spent": self._stopwatch.spent()}
        if not self._record.stages:  # a recipe that opens its own data
            return entries | {"identity": None, "record": None, "data": NO_DATA}
        own, *earlier = self._record.stages
        is_finished = self.stopped_by == "patience" or (self._epoch_is_closed and self.epoch + 1 == self.options.epochs)
        own = own | {"id": short_digest([own["experiment"], own["seed"], self.step]), "recipe": self.recipe}
        own |= {"spent": entries["spent"], "stopped_at": None if is_finished or not self.step else self.step}
        return entries | {"identity": self.identity, "record": replace(self._record, stages=(own, *earlier)).entry()}

    def failure(self, fault: str) -> RunError:
        last_good = self._saver.last_good
        where = f"The last good checkpoint is {last_good}" if last_good else "No checkpoint was saved yet"
        return Diverged(f"{fault}. {where}. Try a lower learning rate, gradient clipping, or --on_nonfinite skip")

    def evaluate_only(self, evaluation: Callable[[], Metrics]) -> Metrics:
        """For `--eval`."""
        self._evaluations.evaluation = evaluation
        if self.resumed:
            self._state.load_weights(self.resumed)
            self.step = self.resumed["step"] if "recipe" in self.resumed else 0
            misc.say(f"scoring: {self.resume_from}")
        self._attempt.begin(self.files)
        self._show_evaluation()
        given = self.resume_from or getattr(self.options, "finetune", None) or getattr(self.options, "init", None)
        return self.finish(checkpoint=str(given))

    def finish_without_steps(self, evaluation: Callable[[], Metrics]) -> Metrics:
        """Scores and saves a model that was fitted in one go."""
        self._evaluations.evaluation = evaluation
        self._attempt.begin(self.files)
        self._evaluate()
        self._saver.save(self._state, self._entries(), [])
        return self.finish()

    def finish(self, **more: Any) -> Metrics:
        """Writes results.json, and returns what it holds."""
        misc.on_master(self._saver.flush)  # results.json says that all else is there
        if (fault := self.entries.get("fault")) and not self.options.eval:
            if self.stopped_by in (None, "patience"):
                raise Diverged(f"the model in {self._attempt.folder.place} {fault}")
            misc.warn(f"so far, the model {fault}")
        results = {
            "recipe": self.recipe,
            "output_dir": str(self._attempt.folder.place),
            "steps": self.step,
            "stopped_by": self.stopped_by,
            "skipped_steps": self.skipped,
            "dtype": self.precision,
            **self._stopwatch.results(),
            **provenance(),
            "scored_on": misc.broadcast(self._scored_on),
            "identity": None,
            **self.facts,
            **self._evaluations.results(),
            **more,
        }
        self._attempt.finish(results, self.history)
        return results
