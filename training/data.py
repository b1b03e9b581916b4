"""The images of a run. One that resumes or scores a checkpoint keeps that checkpoint's split and classes."""

from dataclasses import replace

from data_pipeline.image_set import Splits
from data_pipeline.loading.ready import ready_splits
from data_pipeline.opening import open_splits
from data_pipeline.options import MaskOptions
from data_pipeline.purpose import Account, LabelKind, Purpose
from data_pipeline.splits import held_out
from data_pipeline.splits.held_out import LIST, Origin
from models.card import ModelCard
from models.formats.weights import Weights
from training.labels import choose_task, with_targets
from training.options import RunOptions
from training.resuming import saved_options
from training.run import Run
from training.statistics import precision_to_read, with_statistics
from training.tasks import TASKS
from util import misc
from util.options import specs
from util.storage import file_beside, read_text, reading
from util.text import printable

_HOW_IT_IS_READ = (
    *("images", "masks", "table", "path_column", "label_column", "label_key", "group_column"),
    *("blank", "lenient_data", "encoding", "ignore_exif", "frame"),
)


def open_data(run: Run, weights: Weights | None = None, *, labelled: bool = False, limit: int | None = None) -> Splits:
    """`weights` are those that the run starts from. A split that has to be made holds out `limit` images at most."""
    options, origin = run.options, _origin(run, weights, labelled)
    own = origin if origin and origin.trained_on(options) else None
    if own and options.eval:
        options = _read_as_before(options, own)
    asks_for_split = options.hold_out and not (origin and origin.options["hold_out"])
    is_fixed = run.resumed is not None or options.eval
    fixed, asked = weights if is_fixed else None, getattr(options, "task", None)
    task = choose_task(asked, fixed) if labelled and not isinstance(options, MaskOptions) else None
    kind: LabelKind = "masks" if isinstance(options, MaskOptions) else TASKS[task].label_kind if task else "optional"
    purpose = Purpose(
        kind,
        options.in_chans or (weights.config.in_chans if weights else None),
        precision_to_read(options, weights, is_fixed),
        scoring=options.eval and not own and not asks_for_split,
        is_task_named=asked is not None,
        card=fixed.card if fixed else None,
        card_source=fixed.source if fixed else "",
        is_resumed=run.resumed is not None or (options.eval and own is not None),
        keeps_made_split=bool(is_fixed and own and own.made_a_split and not (options.hold_out or options.val_data)),
    )
    splits = open_splits(options, purpose)
    if splits.masks:
        splits.masks.refuse_problems()
    splits = _with_account_shown(splits, purpose.needs_labels)

    run.entries["data"] = held_out.record_of(options)
    if purpose.scoring and origin:
        held_out.warn_of_training_images(splits.held_out, origin)
    elif purpose.scoring and weights:
        misc.say(f"{weights.source} does not say what it was trained on: leave any such images out of --data_path")
    elif not purpose.scoring and held_out.needs_split(splits, options):
        made = held_out.make_split(splits, options, origin, limit)
        splits = replace(splits, train=made.train, val=made.val)
        run.files[LIST] = "".join(f"{line}\n" for line in made.listed)
        run.entries["data"] |= made.record

    if task:
        splits = with_targets(splits, task, fixed, may_lack=options.eval)
    splits = ready_splits(splits, options, options.seed)
    held_out.complete(run.entries["data"], splits.held_out)
    return with_statistics(splits, options, weights, is_fixed)


def open_for_generator(run: Run) -> Splits:
    """No split is made unasked. Where the data has classes, a new run takes the images that have one."""
    options, classes = run.options, tuple(run.resumed["class_names"]) if run.resumed else None
    card = ModelCard(class_names=classes) if classes else None
    splits = open_splits(options, Purpose(channels=options.in_chans, card=card, is_resumed=run.resumed is not None))
    if classes == ():
        splits = replace(splits.map(lambda images: replace(images, labels=None)), class_names=())
    splits = _with_account_shown(splits, only_labelled=True)
    train = held_out.make_split(splits, options, None, None).train if options.hold_out else splits.train
    return replace(ready_splits(replace(splits, train=train, val=None), options, options.seed), val=splits.val)


def show(account: Account) -> None:
    for line in account.lines():
        misc.say(printable(line))
    for note in account.notes:
        misc.warn(printable(note))


def _with_account_shown(splits: Splits, only_labelled: bool) -> Splits:
    show(splits.account)
    if not (only_labelled and splits.account.unlabelled):
        return splits
    labelled = splits.only_labelled()
    left = sum(map(len, {labelled.train, labelled.val or labelled.train}))
    if left < sum(map(len, {splits.train, splits.val or splits.train})):
        misc.say(f"unlabelled: {splits.account.unlabelled:,} image(s) are left out, which leaves {left:,}")
    return labelled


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
    record = content["data"]
    listed = misc.on_master(lambda: list_beside(source))
    return Origin(source, saved_options(content), record, held_out.if_recorded(listed, record), is_new)


def list_beside(source: str) -> list[str] | None:
    if (file := file_beside(source, LIST)) is None:
        return None
    with reading(file):
        return [line.rstrip("\r") for line in read_text(file).removeprefix("\ufeff").split("\n") if line.strip()]


def _read_as_before(options: RunOptions, origin: Origin) -> RunOptions:
    options_class: type = type(options)
    unset = [name for name in _HOW_IT_IS_READ if getattr(options, name) == specs(options_class)[name].default]
    return replace(options, **{name: origin.options[name] for name in unset})
