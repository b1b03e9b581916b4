"""The runs of `baselines`: which there are, how long they will take, and making those that are missing."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from evaluation.lettering import printable
from models import ModelError
from tools.contenders import MAX_EPOCHS, Contender, Speed, measure, quietly
from tools.runs import Finished, read_run
from tools.sweep import attempt, survey
from util.config_files import reading
from util.errors import RunError, UsageError
from util.files import to_json, write_text
from util.storage import Location

PLAN = "plan.json"
EQUAL = (0.8, 1.4)  # a control's time as a share of what it is due
_MIN_CORRECTED_SECONDS = 20  # a shorter run's time is mostly noise


class Contest:
    """plan.json keeps what was measured or decided, so that a second start goes on with the same runs."""

    def __init__(self, folder: Location, data: str, listed: list[str] | None, counts: list[int], seeds: list[int]):
        """`data` is a digest of the images, and `listed` the held-out ones of a made split."""
        self.folder, self.counts, self.seeds, self._listed = folder, counts, seeds, listed
        self.contenders: list[Contender] = []
        self.notes: list[str] = []
        self._speeds: dict[str, Speed] = {}
        with reading(file := folder / PLAN):
            self._plan: dict[str, Any] = dict(json.loads(file.read_text())) if file.is_file() else {}
        if self._plan.get("data", data) != data:
            raise UsageError(f"{folder} holds runs on other images, labels or splits: choose another --output_dir")
        self._keep("data", data)

    def enter(self, contenders: list[Contender]) -> None:
        """Tries each for a few steps. Only the user's own checkpoints and their controls have to work."""
        print("timing a few steps of each model", flush=True)
        for contender in contenders:
            contender.options(self.counts[-1])  # a faulty config is never a mere note
            try:
                self._speeds[contender.folder] = speed = self._speed(contender)
            except (UsageError, ModelError, RunError) as error:
                if contender.role == "checkpoint" or contender.rival:
                    raise UsageError(f"{contender.name} cannot be trained: {error}") from None
                self._note(f"{contender.name} is left out: {error}")
                continue
            self.contenders.append(contender)
            for note in contender.notes:
                self._note(note)
            if elsewhere := self.other_hardware(contender):
                self._note(
                    f"{contender.name} was pretrained on {elsewhere}, and its control gets those seconds on "
                    f"{speed.hardware}. Give --pretraining_minutes for what it would take there"
                )

    def other_hardware(self, contender: Contender) -> str:
        return " and ".join(sorted((contender.spent or {}).keys() - {"", self._speeds[contender.folder].hardware}))

    def run(self) -> None:
        """Seeds vary slowest, as in a sweep."""
        runs = [(each, labels, seed) for seed in self.seeds for labels in self.counts for each in self.contenders]
        left = [run for run in runs if self._is_pending(*run)]
        seconds = sum(self._estimate(contender, labels) for contender, labels, _ in left)
        print(printable(f"{len(left)} of {len(runs)} runs are left, for about {duration(seconds)}, in {self.folder}"))
        for number, (contender, labels, seed) in enumerate(runs, 1):
            heading = printable(f"run {number} of {len(runs)}: {contender.name}, {labels:,} labels, seed {seed}")
            self._make(contender, labels, seed, heading)
            if contender.rival and self._correct(contender, labels, seed):
                self._make(contender, labels, seed, f"{heading}, again: it did not take the time that it is due")

    def result(self, contender: Contender, labels: int, seed: int) -> Finished:
        return read_run(self._place(contender, labels, seed))

    def _make(self, contender: Contender, labels: int, seed: int, heading: str) -> None:
        if self._is_pending(contender, labels, seed):
            print(f"\n{heading}", flush=True)
            try:
                attempt(contender.recipe, self._line(contender, labels, seed))
            except ModelError as error:
                if contender.role != "public":
                    raise
                self._note(f"a run of {contender.name} is left out: {error}")

    def _is_pending(self, contender: Contender, labels: int, seed: int) -> bool:
        place, line = self._place(contender, labels, seed), self._line(contender, labels, seed)
        with quietly():
            pending, _ = survey(contender.recipe, {place: line})
        return bool(pending)

    def _place(self, contender: Contender, labels: int, seed: int) -> Location:
        epochs = f",epochs={self._epochs(contender, labels)}" if contender.rival else ""
        return self.folder / f"{contender.folder},labels={labels}{epochs},seed={seed}"

    def _line(self, contender: Contender, labels: int, seed: int) -> list[str]:
        line = contender.line(labels, seed, self._epochs(contender, labels) if contender.rival else None)
        return [*line, "--output_dir", str(self._place(contender, labels, seed)), "--resume", "auto"]

    # Time

    def _speed(self, contender: Contender) -> Speed:
        key = f"speed of {contender.folder} with {' '.join(contender.flags)}"
        if key not in self._plan:
            rival = self._speeds[contender.rival.folder] if contender.rival else None
            self._keep(key, asdict(measure(contender, self.counts[-1], self._listed, rival)))
        return Speed(**self._plan[key])

    def _estimate(self, contender: Contender, labels: int) -> float:
        epochs = self._epochs(contender, labels) if contender.rival else contender.options(labels).epochs
        return self._speeds[contender.folder].seconds(labels, epochs)

    def _epochs(self, control: Contender, labels: int) -> int:
        """As many as fill the time of its rival's pretraining and fine-tuning."""
        assert control.rival is not None
        if (key := _epochs_key(control, labels)) not in self._plan:
            due = control.granted + self._estimate(control.rival, labels)
            self._keep(key, self._speeds[control.folder].epochs_in(due, labels))
        return self._plan[key]

    def _correct(self, control: Contender, labels: int, seed: int) -> bool:
        """Once, after the first whole run: if a few steps misjudged the speed, the epochs change for all seeds."""
        assert control.rival is not None
        key = _epochs_key(control, labels)
        taken, tuning = (seconds_of(self.result(each, labels, seed)) for each in (control, control.rival))
        if f"{key}, checked" in self._plan or not (taken and tuning):
            return False
        due, epochs = control.granted + tuning, self._plan[key]
        if due >= _MIN_CORRECTED_SECONDS and not EQUAL[0] <= taken / due <= EQUAL[1]:
            fixed = min(self._speeds[control.folder].fixed_seconds, taken / 2, due / 2)
            self._plan[key] = min(max(1, round(epochs * (due - fixed) / (taken - fixed))), MAX_EPOCHS)
        self._keep(f"{key}, checked", True)
        return self._plan[key] != epochs

    def _keep(self, key: str, value: object) -> None:
        self._plan[key] = value
        self.write(PLAN, lambda file: write_text(file, to_json(self._plan, indent=2)))

    def _note(self, note: str) -> None:
        self.notes.append(note)
        print(printable(f"note: {note}"), flush=True)

    def write(self, name: str, writer: Callable[[Path], None]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            writer(Path(scratch, name))
            try:
                (self.folder / name).upload(Path(scratch, name))
            except Exception as error:  # a bucket's driver may raise anything
                raise UsageError(f"cannot write to {self.folder}: {error}. Choose another --output_dir") from None


def _epochs_key(control: Contender, labels: int) -> str:
    return f"epochs of {control.folder} on {labels} labels, with {control.granted:.0f} s more"


def seconds_of(run: Finished) -> float:
    """Over all its starts, and 0 if it has not finished."""
    return sum((run.results.get("spent") or {}).values())


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
