"""The models that `baselines` compares, as command lines of the recipes, and how long each run takes."""

import io
import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Any

from models.secrets import without_secrets
from tools.baselines.significance import Role
from tools.runs import RECIPES, recipe_options
from util.errors import Diverged

_TRIAL_STEPS, _TRIAL_SECONDS = 12, 20
MAX_EPOCHS = 1_000_000
# Only the last weights are scored, so nothing is chosen on the held-out images, and no time goes to scoring others.
_ONE_EVALUATION = [
    "--eval_interval=1000000",
    "--eval_steps=none",
    "--patience=none",
    "--max_steps=none",
    "--max_hours=none",
    "--no_flip_eval",
]
_FEW_FILES = ["--ckpt_interval=1000000", "--keep_last=0", "--ckpt_minutes=5"]


@dataclass(frozen=True)
class Method:
    """One way to train a model: a row of the table, for each number of labels."""

    name: str
    role: Role
    folder: str  # the start of its runs' folders' names
    recipe: str
    flags: list[str]
    keywords: dict[str, Any] = field(default_factory=dict)  # what a flag cannot carry, such as a Dataset
    by_labels: dict[int, list[str]] = field(default_factory=dict)  # further flags
    spent: dict[str, float] | None = None  # a checkpoint's seconds of pretraining by hardware, if they are known
    control_for: "Method | None" = None  # the checkpoint whose time this run from scratch matches
    extra_seconds: float = 0.0  # what such a control gets in place of pretraining
    notes: list[str] = field(default_factory=list)
    caveat: str = ""  # as in `Scores`

    def argv(self, labels: int, seed: int, epochs: int | None = None, rate: float = 1) -> list[object]:
        """With other `epochs`, the warm-up keeps its share. `rate` multiplies the learning rate."""
        argv = [
            self.keywords,
            *self.flags,
            *self.by_labels.get(labels, ()),
            f"--train_images={labels}",
            f"--seed={seed}",
        ]
        argv += [] if self.is_fit else [*_ONE_EVALUATION, *_FEW_FILES]
        if epochs is not None:
            usual = self.options(labels)
            argv += [f"--epochs={epochs}", f"--warmup_epochs={usual.warmup_epochs / usual.epochs * epochs:.4g}"]
        if rate != 1:
            usual = self.options(labels)
            argv += [f"--blr={usual.blr * rate:.4g}" if usual.lr is None else f"--lr={usual.lr * rate:.4g}"]
        return argv

    @property
    def is_fit(self) -> bool:
        """`fit` chooses its own settings, and times and continues itself."""
        return self.recipe == "fit"

    def options(self, labels: int) -> Any:
        return recipe_options(self.recipe, self.argv(labels, 0))


def folder_name(source: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", without_secrets(source), flags=re.ASCII)[-40:].strip("._") or "weights"


def fastnet_schedule(labels: int, has_classes: bool) -> list[str]:
    """Through 100 epochs at batch 50 for 100 labels, and 40 at batch 100 for 1,000."""
    flags = [f"--epochs={max(8, round(100 * (100 / labels) ** 0.4))}", f"--batch_size={min(100, max(2, labels // 2))}"]
    # Its own rates are for cross-entropy, whose gradient is bounded. A squared error explodes under them.
    return flags if has_classes else [*flags, "--optimizer=adamw", "--lr=1e-2", "--weight_decay=0.05"]


@dataclass(frozen=True)
class Speed:
    image_seconds: float
    fixed_seconds: float  # opening the data, scoring and saving
    batch: int
    hardware: str
    min_epoch_images: int = 1

    def epoch_seconds(self, labels: int) -> float:
        images = _epoch_images(labels, self.min_epoch_images)
        batch = min(self.batch, images)
        return math.ceil(images / batch) * batch * self.image_seconds

    def seconds(self, labels: int, epochs: int) -> float:
        return self.fixed_seconds + epochs * self.epoch_seconds(labels)

    def epochs_in(self, seconds: float, labels: int) -> int:
        return min(max(1, math.ceil((seconds - self.fixed_seconds) / self.epoch_seconds(labels))), MAX_EPOCHS)


def _epoch_images(labels: int, at_least: int) -> int:
    return labels * math.ceil(at_least / labels)


def held_out_score(method: Method, argv: list[object], metric: str) -> float | None:
    """Of a run that is scored on a share of the training images, and then thrown away. None if it diverges."""
    keywords = {name: value for name, value in method.keywords.items() if name != "val_data"}
    with tempfile.TemporaryDirectory(prefix="vision-recipes-") as folder, quietly(), suppress(Diverged):
        flags = [keywords, *argv[1:], "--val_data=none", "--hold_out", "--output_dir", folder]
        return RECIPES[method.recipe].script.main(flags).get(metric)
    return None


def measure(method: Method, labels: int, tuning: Speed | None) -> Speed:
    """Trains for a few steps and scores, which also shows at once whether the run can start.

    A control that will run for long is timed for longer, with what its epochs cost beside their steps.
    `tuning` is the speed of its checkpoint's fine-tuning.
    """
    argv = [*method.argv(labels, 0), f"--max_steps={_TRIAL_STEPS}", f"--max_hours={_TRIAL_SECONDS / 3600}"]
    fixed = tuning.fixed_seconds if tuning and method.extra_seconds > 3 * _TRIAL_SECONDS else None
    if fixed is not None:
        seconds = min(_TRIAL_SECONDS, method.extra_seconds / 15) + fixed
        argv = [*method.argv(labels, 0, MAX_EPOCHS), f"--max_hours={seconds / 3600}"]
    with tempfile.TemporaryDirectory(prefix="vision-recipes-") as folder, quietly():
        results = RECIPES[method.recipe].script.main([*argv, "--output_dir", folder])
    options = method.options(labels)
    at_least = getattr(options, "min_epoch_images", 1)  # of the recipes, only fine-tuning has it
    batch = options.effective_batch_size or options.batch_size * options.accum_iter * results["devices"]
    batch = min(batch, _epoch_images(labels, at_least))
    images = results["steps"] * batch
    training = images / results["images_per_second"] if images else 0.0  # a k-NN probe takes no steps
    if fixed is not None:
        training = max(training, results["seconds"] - fixed)
    rest = max(0.0, results["seconds"] - training)
    if getattr(options, "cache_features", False):  # those of the held-out images are now kept
        rest *= labels / (labels + results["n"])
    return Speed(training / max(images, 1), rest, batch, results["hardware"], at_least)


@contextmanager
def quietly() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield
