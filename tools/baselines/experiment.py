"""The runs of `baselines`: which there are, how long they will take, and making those that are missing."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from upath import UPath

from evaluation.metric import Metric
from models import ModelError
from models.secrets import without_secrets
from tools import fit
from tools.baselines.methods import MAX_EPOCHS, Method, Speed, held_out_score, measure, quietly
from tools.runs import RunRecord, read_run
from tools.sweep import Identifier, pending_runs, try_run
from training.own_files import RESULTS
from util.errors import RunError, UsageError
from util.files import to_json, write_text
from util.outputs import OutputFiles
from util.storage import is_file, reading, writing
from util.text import printable

PLAN = "plan.json"
TIME_TOLERANCE = (0.8, 1.4)  # a control is run again if its time is outside this share of its budget
_MIN_CORRECTED_SECONDS = 20  # a shorter run's time is mostly noise


class Experiment:
    """plan.json keeps what was measured or decided, so that a second start goes on with the same runs."""

    def __init__(self, folder: UPath, data: str, counts: list[int], seeds: list[int], outputs: OutputFiles):
        """`data` is a digest of the images."""
        self.folder, self.counts, self.seeds = folder, counts, seeds
        self.methods: list[Method] = []
        self._rates, self._metric = [1.0], Metric("", True)
        self.notes: list[str] = []
        self._identify = Identifier("finetune")  # the other classifiers read data as it does
        self._speeds: dict[str, Speed] = {}
        self._outputs = outputs
        outputs.check(folder / f"baselines.{kind}" for kind in ("csv", "png", "json"))
        with reading(file := folder / PLAN):
            self._plan: dict[str, Any] = dict(json.loads(file.read_bytes())) if is_file(file) else {}
        if "data" not in self._plan:
            outputs.check([file])
        if self._plan.get("data", data) != data:
            raise UsageError(f"{folder} holds runs on other images, labels or splits: choose another --output_dir")
        self._save_in_plan("data", data)

    def tune(self, rates: Sequence[float], metric: Metric, most_labels: int) -> None:
        """Every model that is trained, controls and checkpoints alike, tries these multiples of its learning rate."""
        self._rates, self._metric = sorted({*rates}, key=lambda rate: abs(math.log(rate))), metric
        self._most_trial_labels = most_labels  # that are left beside the trials' held-out images

    def add_methods(self, methods: list[Method]) -> None:
        """Tries each for a few steps. Only the user's own checkpoints and their controls have to work."""
        print("timing a few steps of each model", flush=True)
        for method in methods:
            if method.is_fit:
                self.methods.append(method)
                continue
            method.options(self.counts[-1])  # a bad config is an error for any method
            try:
                self._speeds[method.folder] = speed = self._speed(method)
            except (UsageError, ModelError, RunError) as error:
                if method.role == "checkpoint" or method.control_for:
                    raise UsageError(f"{method.name} cannot be trained: {error}") from None
                self.note(f"{method.name} is left out: {error}")
                continue
            self.methods.append(method)
            for note in method.notes:
                self.note(note)
            if elsewhere := self.other_hardware(method):
                self.note(
                    f"{method.name} was pretrained on {elsewhere}, and its control gets those seconds on "
                    f"{speed.hardware}. Give --pretraining_minutes for what it would take there"
                )

    def other_hardware(self, method: Method) -> str:
        return " and ".join(sorted((method.spent or {}).keys() - {"", self._speeds[method.folder].hardware}))

    def run(self) -> None:
        """Seeds vary slowest, as in a sweep."""
        runs = [(each, labels, seed) for seed in self.seeds for labels in self.counts for each in self.methods]
        left = [run for run in runs if not self._is_tuned(*run[:2]) or self._is_pending(*run)]
        seconds = sum(self._estimate(method, labels) for method, labels, _ in left if not method.is_fit)
        for method, labels, _ in (run for run in runs if run[2] == self.seeds[0] and not self._is_tuned(*run[:2])):
            seconds += len(self._rates) * self._speeds[method.folder].seconds(
                labels, self._trial_epochs(method, labels)
            )
        fits = ", and the time that the probes take" * any(method.is_fit for method, _, _ in left)
        print(
            printable(
                f"{len(left)} of {len(runs)} runs are left, for about {duration(seconds)}{fits}, in {self.folder}"
            )
        )
        for number, (method, labels, seed) in enumerate(runs, 1):
            heading = printable(f"run {number} of {len(runs)}: {method.name}, {labels:,} labels, seed {seed}")
            self._train(method, labels, seed, heading)
            if method.control_for and self._correct_epochs(method, labels, seed):
                self._train(method, labels, seed, f"{heading}, again: its time was too far from its budget")

    def result(self, method: Method, labels: int, seed: int) -> RunRecord:
        return read_run(self._run_folder(method, labels, seed))

    def _train(self, method: Method, labels: int, seed: int, heading: str) -> None:
        if self._is_pending(method, labels, seed):
            print(f"\n{heading}", flush=True)
            argv = self._argv(method, labels, seed)
            try:
                fit.main(argv) if method.is_fit else try_run(method.recipe, argv)
            except (ModelError, UsageError) as error:
                if method.role != "public" and not method.is_fit:
                    raise
                self.note(f"a run of {method.name} is left out: {error}")

    def _is_pending(self, method: Method, labels: int, seed: int) -> bool:
        folder, argv = self._run_folder(method, labels, seed), self._argv(method, labels, seed)
        if method.is_fit:
            return not is_file(folder / RESULTS)
        with quietly():
            pending, _ = pending_runs(method.recipe, {folder: argv}, self._identify)
        return bool(pending)

    def _run_folder(self, method: Method, labels: int, seed: int) -> UPath:
        epochs = f",epochs={self._epochs(method, labels)}" if method.control_for else ""
        rate = f",rate={self.rate(method, labels):g}" * (self.rate(method, labels) != 1)
        return self.folder / f"{method.folder},labels={labels}{epochs}{rate},seed={seed}"

    def _argv(self, method: Method, labels: int, seed: int) -> list[object]:
        epochs = self._epochs(method, labels) if method.control_for else None
        argv = method.argv(labels, seed, epochs, self.rate(method, labels))
        return [
            *argv,
            "--output_dir",
            str(self._run_folder(method, labels, seed)),
            *["--resume", "auto"] * (not method.is_fit),
        ]

    # Learning rates

    def rate(self, method: Method, labels: int) -> float:
        """The multiple of its config's that does best on held-out training images."""
        if method.is_fit or not self._rates[1:]:
            return 1.0 if method.is_fit else self._rates[0]
        if not self._is_tuned(method, labels):
            print(printable(f"choosing the learning rate of {method.name}, with {labels:,} labels"), flush=True)
            epochs, sign = self._trial_epochs(method, labels), 1 if self._metric.higher_is_better else -1
            lines = {rate: method.argv(self._trial_labels(labels), self.seeds[0], epochs, rate) for rate in self._rates}
            scores = {rate: held_out_score(method, argv, self._metric) for rate, argv in lines.items()}
            best = max(scores, key=lambda rate: -math.inf if (score := scores[rate]) is None else sign * score)
            self._save_in_plan(self._rate_key(method, labels), best)
        return self._plan[self._rate_key(method, labels)]

    def _is_tuned(self, method: Method, labels: int) -> bool:
        return method.is_fit or not self._rates[1:] or self._rate_key(method, labels) in self._plan

    def _rate_key(self, method: Method, labels: int) -> str:
        return f"rate of {method.folder} on {labels} labels, of {self._rates}"

    def _trial_labels(self, labels: int) -> int:
        return min(labels, self._most_trial_labels)

    def _trial_epochs(self, method: Method, labels: int) -> int:
        """A control that will run for long is tried for as long as its config says."""
        usual = method.options(labels).epochs
        return min(usual, self._epochs(method, labels)) if method.control_for else usual

    # Time

    def _speed(self, method: Method) -> Speed:
        key = f"speed of {method.folder} with {without_secrets(' '.join(method.flags))}"
        if key not in self._plan:
            tuning = self._speeds[method.control_for.folder] if method.control_for else None
            self._save_in_plan(key, asdict(measure(method, self.counts[-1], tuning)))
        return Speed(**self._plan[key])

    def _estimate(self, method: Method, labels: int) -> float:
        epochs = self._epochs(method, labels) if method.control_for else method.options(labels).epochs
        return self._speeds[method.folder].seconds(labels, epochs)

    def _epochs(self, control: Method, labels: int) -> int:
        """As many as fill the time of its checkpoint's pretraining and fine-tuning."""
        assert control.control_for is not None
        if (key := _epochs_key(control, labels)) not in self._plan:
            budget = control.extra_seconds + self._estimate(control.control_for, labels)
            self._save_in_plan(key, self._speeds[control.folder].epochs_in(budget, labels))
        return self._plan[key]

    def _correct_epochs(self, control: Method, labels: int, seed: int) -> bool:
        """Once, after the first whole run: if a few steps misjudged the speed, the epochs change for all seeds."""
        assert control.control_for is not None
        key = _epochs_key(control, labels)
        taken, tuning = (seconds_of(self.result(each, labels, seed)) for each in (control, control.control_for))
        if f"{key}, checked" in self._plan or not (taken and tuning):
            return False
        budget, epochs = control.extra_seconds + tuning, self._plan[key]
        if budget >= _MIN_CORRECTED_SECONDS and not TIME_TOLERANCE[0] <= taken / budget <= TIME_TOLERANCE[1]:
            fixed = min(self._speeds[control.folder].fixed_seconds, taken / 2, budget / 2)
            self._plan[key] = min(max(1, round(epochs * (budget - fixed) / (taken - fixed))), MAX_EPOCHS)
        self._save_in_plan(f"{key}, checked", True)
        return self._plan[key] != epochs

    def _save_in_plan(self, key: str, value: object) -> None:
        self._plan[key] = value
        self.write(PLAN, lambda file: write_text(file, to_json(self._plan, indent=2)))

    def note(self, note: str) -> None:
        self.notes.append(note)
        print(printable(f"note: {note}"), flush=True)

    def write(self, name: str, writer: Callable[[Path], None]) -> None:
        with writing(self.folder):
            self._outputs.write(self.folder / name, writer)


def _epochs_key(control: Method, labels: int) -> str:
    return f"epochs of {control.folder} on {labels} labels, with {control.extra_seconds:.0f} s more"


def seconds_of(run: RunRecord) -> float:
    """Over all its starts, and 0 if it has not finished."""
    return sum((run.results.get("spent") or {}).values())


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
