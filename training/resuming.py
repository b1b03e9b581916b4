"""Which checkpoint a run resumes from, and where in the run that is."""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

from upath import UPath

from data_pipeline.loading.loaders import TrainLoader
from data_pipeline.purpose import as_flags
from models.errors import ModelError
from models.formats.files import locate, verify
from models.formats.remote import as_path, is_url
from models.migration import ADDED_OPTIONS, migrate_run
from training.checkpoints import newest_first
from training.identity import BATCH_OPTIONS, LIMITS, Identity, changed_options, differences
from training.options import RunOptions
from training.state import TrainingState
from util import misc
from util.config import AUTOMATIC
from util.config_files import read_mapping
from util.errors import UsageError
from util.options import plain_values, specs
from util.storage import is_file, reading

DEFAULT_PARENT = UPath("output_dir")
NO_DATA = {"path": None, "made_split": False, "by_name": None}


@dataclass(frozen=True)
class Progress:
    """A checkpoint's `progress` entry: what a run has done, beyond its tensors."""

    epoch_step: int | None  # None once the epoch has ended
    images_per_step: int
    training_images: int
    sums: dict[str, list[float]]
    history: list[dict[str, Any]]
    metrics: dict[str, Any]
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
class ResumePoint:
    epoch: int
    epoch_step: int
    step: int
    progress: Progress | None  # the original programs kept none
    changes: dict[str, str]  # of options


def resume(
    checkpoint: dict[str, Any],
    source: object,
    recipe: str,
    options: RunOptions,
    state: TrainingState,
    loader: TrainLoader,
) -> ResumePoint:
    """Loads `state`, and finds the place of the run that saved it in this one's epochs."""
    is_ours = "recipe" in checkpoint  # or else the original programs', which kept only an epoch
    if (is_ours and checkpoint["recipe"] != recipe) or not state.can_resume_from(checkpoint):
        raise UsageError(
            f"{source} is not a training checkpoint of {recipe}: "
            "to start a new run from its weights, use --init or --finetune"
        )
    saved = saved_options(checkpoint, type(options)) if is_ours else _original_options(checkpoint, options)
    _require_same_optimizer(saved, options, source)
    state.load(checkpoint)
    epoch, epoch_step, changes = checkpoint["epoch"] + 1, 0, changed_options(saved, options)
    batch_changes = [changes.pop(name) for name in sorted(BATCH_OPTIONS & changes.keys())]
    step = checkpoint["step"] if is_ours else epoch * loader.steps_per_epoch
    progress = Progress(**checkpoint["progress"]) if is_ours and checkpoint["progress"] else None
    if progress:
        if options.resume in AUTOMATIC and batch_changes and progress.images_per_step != loader.images_per_step:
            raise another_run(source, batch_changes)
        if progress.epoch_step is not None:
            done = progress.epoch_step * progress.images_per_step // loader.images_per_step
            epoch, epoch_step = checkpoint["epoch"], min(done, loader.steps_per_epoch)
    misc.say(f"resumed: {source}, at epoch {epoch} after step {step}")
    return ResumePoint(epoch, epoch_step, step, progress, changes)


def saved_options(checkpoint: dict[str, Any], options_class: type = RunOptions) -> dict[str, Any]:
    """Of a checkpoint of ours. It has every option of the class: one that is newer than the run has its default."""
    return default_options(options_class) | checkpoint["args"]


def default_options(options_class: type) -> dict[str, Any]:
    """As plain values."""
    defaults = {name: spec.default for name, spec in specs(options_class).items()}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in defaults.items()}


def _original_options(checkpoint: dict[str, Any], options: RunOptions) -> dict[str, Any]:
    """The original programs saved a Namespace, and had no choice of optimizer. What they lack is no change."""
    args = checkpoint.get("args", {})
    fixed = {name: value for name, value in default_options(type(options)).items() if name == "optimizer"}
    return plain_values(options) | fixed | (args if isinstance(args, dict) else vars(args))


def inherit_saved_options(options: Any, saved: dict[str, Any]) -> None:
    """A run from before an option keeps the value that the migration gave it, unless the user sets another.

    It changes `options` in place, since the recipe holds that object before the checkpoint is read.
    """
    defaults = default_options(type(options))
    for name in ADDED_OPTIONS.keys() & defaults.keys():
        if getattr(options, name) == defaults[name] and saved[name] == ADDED_OPTIONS[name]:
            object.__setattr__(options, name, saved[name])


def require_same_run(
    checkpoint: dict[str, Any], options: RunOptions, source: Any, now: Identity | None = None
) -> dict[str, str]:
    """Returns what differs. `--resume auto` takes only other limits, and another division of the batch."""
    found = differences(saved_options(checkpoint, type(options)), checkpoint["identity"], options, now)
    found = {name: text for name, text in found.items() if name not in BATCH_OPTIONS}
    if options.resume in AUTOMATIC and (others := [text for name, text in found.items() if name not in LIMITS]):
        raise another_run(source, others)
    return found


def another_run(source: Any, changes: list[str]) -> UsageError:
    return UsageError(
        f"{source.parent} holds another run ({'; '.join(changes)}). For a new one, choose another --output_dir. "
        f"To go on with that one under these changes, give {as_flags(resume=source.parent)}"
    )


def _require_same_optimizer(saved: dict[str, Any], options: RunOptions, source: object) -> None:
    if (now := getattr(options, "optimizer", None)) and (then := saved["optimizer"]) != now:
        raise UsageError(
            f"{source} was trained with --optimizer {then}, whose state {now} cannot continue: "
            f"resume with --optimizer {then}, or start a new run from its weights with --init or --finetune"
        )


def named_checkpoint(source: str) -> UPath:
    """The file that `--resume SOURCE` means. Of a run's folder, that is the newest whole checkpoint."""
    place = as_path(source)
    if is_url(source):
        return place
    place = place if place.protocol else as_path(locate(source))
    with reading(place):
        checkpoint = place if is_file(place) else newest_whole(place)
    if checkpoint is None:
        raise UsageError(f"--resume {source}: that folder holds no checkpoint of a run")
    return checkpoint


def newest_whole(folder: UPath) -> UPath | None:
    candidates = newest_first(folder)
    for checkpoint in candidates:
        copy = locate(checkpoint)  # a download that fails is no reason to go back to an older one
        try:
            verify(copy)
        except ModelError as error:
            misc.warn(f"{str(error).replace(str(copy), str(checkpoint))}. Trying the checkpoint before it")
        else:
            return checkpoint
    if candidates:
        raise UsageError(f"every checkpoint in {folder} is damaged: move them away to start again")
    return None


def earlier_folder(options: RunOptions, recipe: str) -> UPath | None:
    """For `--resume auto` with no folder: the original programs' default one, or the latest run of these options."""
    if newest_first(DEFAULT_PARENT) and not (DEFAULT_PARENT / "config.yaml").exists():
        return DEFAULT_PARENT
    configs = sorted(DEFAULT_PARENT.glob(f"{recipe}-*/config.yaml"), reverse=True)
    for config in [*DEFAULT_PARENT.glob("config.yaml"), *configs]:
        with suppress(UsageError, ModelError):
            stored, _ = migrate_run(read_mapping(config), {}, config)
            saved, resumed = read_run_options(type(options), stored), copy(options)
            inherit_saved_options(resumed, saved)
            if changed_options(saved, resumed).keys() <= LIMITS and newest_first(config.parent):
                return config.parent
    return None


def read_run_options(options_class: type, config: dict[str, Any]) -> dict[str, Any]:
    """Every option of the class, from a run's migrated config.yaml. A value that cannot be converted stays as it is."""
    declared, values = specs(options_class), default_options(options_class)
    for name in config.keys() & declared.keys():
        values[name] = config[name]
        with suppress(ValueError, TypeError):
            value = declared[name].convert(config[name])
            values[name] = list(value) if isinstance(value, tuple) else value
    return values
