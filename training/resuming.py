"""Which checkpoint a run resumes from, and where in the run that is."""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_pipeline.loaders import TrainLoader
from models.errors import ModelError
from models.formats.files import is_url, locate, verify
from training.checkpoints import newest_first
from training.options import RunOptions
from training.released import continue_as_begun
from training.state import TrainingState
from util import misc
from util.config import read_config
from util.config_files import reading
from util.errors import UsageError
from util.options import plain_values, specs
from util.storage import Location

DEFAULT_PARENT = Path("output_dir")
BATCH_OPTIONS = {"batch_size", "effective_batch_size", "accum_iter"}


@dataclass(frozen=True)
class Progress:
    """A checkpoint's `progress` entry: what a run has done, beyond its tensors."""

    epoch_step: int | None  # None once the epoch has ended
    images_per_step: int
    training_images: int
    sums: dict[str, list[float]]
    history: list[dict[str, Any]]
    figures: dict[str, Any]
    evaluated_at: int
    best: dict[str, Any]
    skipped: int

    def changes(self, images_per_step: int, training_images: int) -> list[str]:
        pairs = {
            "effective batch": (self.images_per_step, images_per_step),
            "training images": (self.training_images, training_images),
        }
        return [f"{name} {then} -> {now}" for name, (then, now) in pairs.items() if then != now]


@dataclass(frozen=True)
class Place:
    epoch: int
    epoch_step: int
    step: int
    progress: Progress | None  # the original programs kept none


def resume(
    checkpoint: dict[str, Any],
    source: object,
    recipe: str,
    options: RunOptions,
    state: TrainingState,
    loader: TrainLoader,
) -> Place:
    """Loads `state`, says what differs from the run that saved it, and finds that run's place in this one's epochs."""
    if checkpoint.get("recipe", recipe) != recipe or not state.can_resume_from(checkpoint):
        raise UsageError(
            f"{source} is not a training checkpoint of {recipe}: "
            "to start a new run from its weights, use --init or --finetune"
        )
    _require_same_optimizer(saved_options(checkpoint), options, source)
    state.load(checkpoint)
    epoch, epoch_step, changes = checkpoint["epoch"] + 1, 0, changed_options(saved_options(checkpoint), options)
    step = checkpoint.get("step", epoch * loader.steps_per_epoch)
    progress = Progress(**checkpoint["progress"]) if checkpoint.get("progress") else None
    if progress:
        changes += progress.changes(loader.images_per_step, len(loader.images))
        if progress.epoch_step is not None:
            done = progress.epoch_step * progress.images_per_step // loader.images_per_step
            epoch, epoch_step = checkpoint["epoch"], min(done, loader.steps_per_epoch)
    misc.say(f"resumed: {source}, at epoch {epoch} after step {step}")
    if changes:
        misc.warn(f"these differ from the checkpoint's, and change the run: {'; '.join(changes)}")
    return Place(epoch, epoch_step, step, progress)


def saved_options(checkpoint: dict[str, Any]) -> dict[str, Any]:
    args = checkpoint.get("args", {})
    return args if isinstance(args, dict) else vars(args)  # the original programs saved a Namespace


def changed_options(saved: dict[str, Any], options: RunOptions) -> list[str]:
    """Those that make it another run. How the batch is divided does not, as long as its size stays."""
    return [
        f"{name} {saved[name]} -> {value}"
        for name, value in plain_values(options, runtime=False).items()
        if name in saved and name not in BATCH_OPTIONS and saved[name] != value and [saved[name]] != value
    ]


def _require_same_optimizer(saved: dict[str, Any], options: RunOptions, source: object) -> None:
    if "optimizer" in (now := plain_values(options)):
        options_class: type = type(options)
        then = saved.get("optimizer", specs(options_class)["optimizer"].default)  # older ones had no choice
        if then != now["optimizer"]:
            raise UsageError(
                f"{source} was trained with --optimizer {then}, whose state {now['optimizer']} cannot continue: "
                f"resume with --optimizer {then}, or start a new run from its weights with --init or --finetune"
            )


def named_checkpoint(source: str) -> Location:
    """The file that `--resume SOURCE` means. Of a run's folder, that is the newest whole checkpoint."""
    if is_url(source):
        return Location(source)
    place = Location(source) if Location(source).is_remote else Location(locate(source))
    with reading(place):
        checkpoint = place if place.is_file() else newest_whole(place)
    if checkpoint is None:
        raise UsageError(f"--resume {source}: that folder holds no checkpoint of a run")
    return checkpoint


def newest_whole(folder: Location) -> Location | None:
    candidates = newest_first(folder)
    for checkpoint in candidates:
        copy = locate(checkpoint.url)  # a download that fails is no reason to go back to an older one
        try:
            verify(copy)
        except ModelError as error:
            misc.warn(f"{str(error).replace(str(copy), checkpoint.url)}. Trying the checkpoint before it")
        else:
            return checkpoint
    if candidates:
        raise UsageError(f"every checkpoint in {folder} is damaged: move them away to start again")
    return None


def earlier_folder(options: RunOptions, recipe: str) -> Path | None:
    """For `--resume auto` with no folder: the original programs' default one, or the latest run of these options."""
    if newest_first(DEFAULT_PARENT):
        return DEFAULT_PARENT
    for config in sorted(DEFAULT_PARENT.glob(f"{recipe}-*/config.yaml"), reverse=True):
        with suppress(UsageError):
            saved, resumed = plain_values(type(options)(**read_config(type(options), config)[-1])), copy(options)
            continue_as_begun(resumed, saved)
            if not changed_options(saved, resumed) and newest_first(config.parent):
                return config.parent
    return None
