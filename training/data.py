"""The images of a run. One that resumes or scores a checkpoint keeps that checkpoint's split and classes."""

from dataclasses import replace
from functools import partial
from typing import Any

from data_pipeline import held_out
from data_pipeline.held_out import LIST, Origin
from data_pipeline.image_set import Splits
from data_pipeline.segmentation.opening import TASK, MaskOptions, find_masked, refuse_problems
from data_pipeline.splits import Labels, find_splits, needs_split, ready_splits
from models.formats.weights import Weights
from training.labels import choose_task, with_targets
from training.options import RunOptions
from training.released import continue_as_begun
from training.resuming import saved_options
from training.run import Run
from training.statistics import precision_to_read, with_statistics
from training.tasks import TASKS
from util import misc
from util.given_data import is_given
from util.config_files import file_beside, reading
from util.options import specs

_HOW_IT_IS_READ = ("ignore_exif", "path_column", "label_column", "label_key", "encoding", "group_column")


def open_data(run: Run, weights: Weights | None = None, *, labelled: bool = False, limit: int | None = None) -> Splits:
    """`weights` are those that the run starts from. A split that has to be made holds out `limit` images at most."""
    options, origin = run.options, _origin(run, weights, labelled)
    is_own = origin is not None and origin.trained_on(options)
    if origin and is_own and options.eval:
        options = _read_as_before(options, origin)
    asks_for_split = options.hold_out and not (origin and origin.options.get("hold_out"))
    is_other_data = options.eval and not is_own and not asks_for_split

    channels = options.in_chans or (weights.config.in_chans if weights else None)
    is_fixed = run.resumed is not None or options.eval
    fixed = weights if is_fixed else None
    deep, task = precision_to_read(options, weights, is_fixed), None
    if isinstance(options, MaskOptions):
        splits = _with_masks(options, channels, is_other_data, deep, fixed)
    else:
        task = choose_task(getattr(options, "task", None), fixed) if labelled else None
        labels: Labels = "optional" if task is None else "needed" if TASKS[task].reads_classes else "raw"
        splits = find_splits(options, channels, labelled, labels=labels, scoring=is_other_data, full_precision=deep)
    for note in splits.notes:
        misc.warn(note.removeprefix("warning: "))
    run.entries["data"] = held_out.record_of(options)
    if is_other_data and origin:
        held_out.warn_of_training_images(splits.held_out, origin)
    elif is_other_data and weights:
        misc.say(f"{weights.source} does not say what it was trained on: leave any such images out of --data_path")
    elif not is_other_data and needs_split(splits, options):
        made = held_out.make_split(splits, options, origin, limit)
        splits = replace(splits, train=made.train, val=made.val)
        run.files[LIST] = "".join(f"{line}\n" for line in made.listed)
        run.entries["data"] |= made.record

    if task:
        splits = with_targets(splits, task, fixed, may_lack=options.eval)
    splits = ready_splits(splits, options, options.seed)
    held_out.complete(run.entries["data"], splits.held_out)
    return with_statistics(splits, options, weights, is_fixed)


def _with_masks(options: Any, channels: int | None, scoring: bool, deep: bool | None, fixed: Weights | None) -> Splits:
    stored = (fixed.card, fixed.source) if fixed and fixed.card.task == TASK else None
    find = partial(
        find_masked, options, options.ignore_index, channels, scoring=scoring, full_precision=deep, fixed=stored
    )
    has_dataset = is_given(options.data_path) or is_given(options.val_data)  # which every rank has
    splits = find() if has_dataset else misc.on_master(find)
    assert splits.masks is not None
    refuse_problems(splits.masks)
    return splits


def _origin(run: Run, weights: Weights | None, labelled: bool) -> Origin | None:
    """A new run has one if its weights have learnt what it measures: pretraining has seen no labels."""
    content = run.resumed or (weights.run if weights else None)
    if not content or "recipe" not in content:  # another program's
        return None
    is_new = run.resumed is None and not run.options.eval
    has_learnt_labels = weights is not None and getattr(weights.config, "nb_classes", 0) > 0
    if is_new and not (has_learnt_labels if labelled else content["recipe"] == run.recipe):
        return None
    source = weights.source if weights and run.resumed is None else str(run.resume_from)
    record = content.get("data")
    listed = misc.on_master(lambda: list_beside(source))
    return Origin(source, saved_options(content), record, held_out.if_recorded(listed, record), is_new)


def list_beside(source: str) -> list[str] | None:
    if (file := file_beside(source, LIST)) is None:
        return None
    with reading(file):
        return [line.rstrip("\r") for line in file.read_text().removeprefix("\ufeff").split("\n") if line.strip()]


def _read_as_before(options: RunOptions, origin: Origin) -> RunOptions:
    options_class: type = type(options)
    unset = [name for name in _HOW_IT_IS_READ if getattr(options, name) == specs(options_class)[name].default]
    options = replace(options, **{name: origin.options[name] for name in unset if name in origin.options})
    continue_as_begun(options, origin.options)
    return options
