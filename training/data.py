"""The images of a run, split so that it is never scored on what its weights have learnt."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.digests import image_digests
from data_pipeline.image_set import Splits
from data_pipeline.labels.columns import require_learnt_columns
from data_pipeline.loading.ready import ready_splits
from data_pipeline.names import HELD_OUT, some, split_mentioned
from data_pipeline.opening import open_splits
from data_pipeline.options import DataOptions, MaskOptions
from data_pipeline.purpose import Account, Deferral, LabelKind, Purpose
from data_pipeline.splits.held_out import LIST, kept_split, lines_of, make_split
from data_pipeline.splits.overlap import count_seen, without_copies, without_learnt
from models.card import ModelCard
from models.formats.weights import Weights
from models.loading import card_of
from models.record import Record
from training.history import Ancestry, has_its_path, resolved
from training.identity import Identity, identify
from training.labels import choose_task, with_targets
from training.options import RunOptions
from training.resuming import another_run, saved_options
from training.run import Run
from training.statistics import precision_to_read, with_statistics
from training.tasks import TASKS
from util import misc
from util.config import AUTOMATIC
from util.errors import UsageError
from util.options import specs
from util.text import printable

_HOW_IT_IS_READ = (
    *("images", "masks", "table", "path_column", "label_column", "label_key", "group_column"),
    *("blank", "lenient_data", "encoding", "ignore_exif", "frame", "ignore_groups"),
)


def open_data(run: Run, weights: Weights | None = None, *, labelled: bool = False, limit: int | None = None) -> Splits:
    """`weights` are those that the run starts from. A split that has to be made holds out `limit` images at most."""
    options, is_fixed = run.options, run.resumed is not None or run.options.eval
    fixed, ancestry = weights if is_fixed else None, Ancestry.of(run.options, weights, run.resumed, run.resume_from)
    task = choose_task(getattr(options, "task", None), fixed) if labelled and not _has_masks(options) else None
    purpose = Purpose(
        _label_kind(options, task),
        options.in_chans or (weights.config.in_chans if weights else None),
        precision_to_read(options, weights, is_fixed),
        may_change_channels=not (is_fixed or options.in_chans),
        bands_of=weights.card if weights else None,
        is_task_named=getattr(options, "task", None) is not None,
        card=fixed.card if fixed else None,
        card_source=fixed.source if fixed else "",
        learnt_columns=ancestry.learnt_columns,
        is_resumed=ancestry.own is not None and (not options.eval or has_its_path(ancestry.own, options)),
    )
    splits, record = (_to_score if options.eval else _to_train)(run, purpose, ancestry, limit)
    require_learnt_columns(splits.train.manifest.labels, purpose, options.label_column)
    if splits.is_made:
        run.files[LIST] = "".join(f"{line}\n" for line in lines_of(splits.held_out))
    if task:
        splits = with_targets(splits, task, fixed, may_lack=options.eval)
    splits = ready_splits(splits, options, options.seed)
    extended, lineage = ancestry.extended(record, splits, options, run.identity, purpose.needs_labels)
    run.keep_record(extended, lineage)
    run.facts |= count_seen(splits, record if options.eval else extended)
    run.is_scored_on_test = splits.is_test
    return with_statistics(splits, options, weights, is_fixed)


def open_for_generator(run: Run) -> Splits:
    """No split is made unasked. Where the data has classes, a new run takes the images that have one."""
    options, classes = run.options, tuple(run.resumed["class_names"]) if run.resumed else None
    ancestry = Ancestry.of(options, None, run.resumed, run.resume_from)
    card = ModelCard(class_names=classes) if classes else None
    purpose = Purpose(channels=options.in_chans, card=card, is_resumed=run.resumed is not None)
    splits = open_splits(options, replace(purpose, bands_of=card_of(run.resumed) if run.resumed else None))
    if classes == ():
        splits = replace(splits.map(lambda images: replace(images, labels=None)), class_names=())
    splits = _shown(_usable(splits, options, Purpose("classes")), only_labelled=True)
    _identify(run, splits, splits.has_classes)
    record, trained = ancestry.record(splits, options), replace(splits, val=None)
    if options.hold_out:
        trained = (run.resumed and kept_split(trained, record)) or make_split(trained, options, record, None, False)
    run.entries["data"] = {"path": resolved(options.data_path), "made_split": False, "by_name": None}
    run.is_scored_on_test = splits.is_test and getattr(options, "real_split", "train") != "train"
    trained = ready_splits(trained, options, options.seed)
    run.keep_record(*ancestry.extended(record, trained, options, run.identity, splits.has_classes))
    return replace(trained, val=splits.val)


def identity_of(options: RunOptions, recipe: str) -> Identity:
    """That of a new run of one of our recipes, without starting it."""
    task = (options.task or "single") if hasattr(options, "task") else None
    purpose = Purpose(_label_kind(options, task), options.in_chans, None, is_task_named=True)
    if recipe != "biggan":
        purpose = replace(purpose, deferral=_deferral(options, purpose, 0, {}))
    splits = open_identified(options, purpose)
    if recipe == "biggan":
        return identify(options, splits.only_labelled(), splits.has_classes)
    return identify(options, splits, purpose.needs_labels)


def open_identified(options: DataOptions, purpose: Purpose) -> Splits:
    """The images that are of use, with their digests."""
    return _usable(open_splits(options, purpose), options, purpose)


def split_for_training(
    splits: Splits, options: DataOptions, record: Record, purpose: Purpose, limit: int | None = None
) -> Splits:
    """The data's own split without what would flatter its score, or else a made one."""
    if splits.val is not None and not options.score_training_images:
        splits = without_copies(splits)
    must_choose = splits.is_test and getattr(options, "patience", None)
    if splits.val is None or options.hold_out or must_choose:
        if must_choose and not options.hold_out and not purpose.is_resumed:
            misc.say("--patience may not choose on the test split, which is left for --eval")
        kept = kept_split(splits, record) if purpose.is_resumed else None
        if kept or splits.val is None or options.hold_out or not purpose.is_resumed:
            splits = kept or make_split(splits, options, record, limit, purpose.needs_labels)
    return splits if options.score_training_images else without_learnt(splits, record, purpose.needs_labels)


def show(account: Account) -> None:
    for line in account.lines():
        misc.say(printable(line))
    for note in account.notes:
        misc.warn(printable(note))


def _to_train(run: Run, purpose: Purpose, ancestry: Ancestry, limit: int | None) -> tuple[Splits, Record]:
    options = run.options
    keeps_made_split = ancestry.made_a_split and not (options.hold_out or options.val_data)
    earlier = (run.resumed or {}).get("shards", {})
    purpose = replace(purpose, keeps_made_split=keeps_made_split, deferral=_deferral(options, purpose, limit, earlier))
    splits = _shown(open_identified(options, purpose), purpose.needs_labels)
    _identify(run, splits, purpose.needs_labels)
    run.entries["data"] = {"path": resolved(options.data_path), "made_split": splits.val is None, "by_name": None}
    record = ancestry.record(splits, options)
    splits = split_for_training(splits, options, ancestry.for_split(record, splits, options), purpose, limit)
    if (store := splits.train.streamed) and store.source.is_deferred:
        store.source.withheld = np.unique(splits.digests_of(splits.held_out))
        read = sum(shard.digests is not None for shard in store.source.shards)
        misc.say(f"shards: {read:,} of {len(store.source.shards):,} are read first, for labels and held-out images")
    return splits, record


def _deferral(options: DataOptions, purpose: Purpose, limit: int | None, earlier: dict[str, Any]) -> Deferral | None:
    """Each of these needs every image's label or digest before the first step."""
    if purpose.needs_labels or options.index_first or options.cache or options.train_images:
        return None
    return None if options.score_training_images else Deferral(options.val_share, limit, earlier)


def _identify(run: Run, splits: Splits, has_labels: bool) -> None:
    identity = misc.on_master(lambda: identify(run.options, splits, has_labels))
    if store := splits.train.streamed:
        run.entries["shards"] = now = store.source.table()
        if (
            run.resumed
            and (then := run.resumed.get("shards"))
            and run.resumed["identity"]["images"] != identity["images"]
        ):
            changed = [name for name in then | now if then.get(name, [])[:2] != now.get(name, [])[:2]]
            if changed and run.options.resume in AUTOMATIC:
                raise another_run(run.resume_from, [f"these shards have changed, come or gone: {some(changed)}"])
    run.identify(identity)


def _to_score(run: Run, purpose: Purpose, ancestry: Ancestry, limit: int | None) -> tuple[Splits, Record]:
    """The images that the weights held out, if this is their data. Otherwise its held-out split, or else all of it."""
    options = _read_as_before(run.options, ancestry) if purpose.is_resumed else run.options
    if found := _own_held_out(options, purpose, ancestry, limit):
        splits, record = found
    else:
        splits = open_identified(options, replace(purpose, scoring=True))
        record = ancestry.record(splits, options)
    _shown(splits, purpose.needs_labels)
    names_train = split_mentioned(Path(str(options.val_data or options.data_path)).name) == "train"
    is_own_split = splits.held_out.manifest.in_splits(HELD_OUT)[splits.held_out.entries].any()
    if not (options.score_training_images or (names_train and not is_own_split)):
        splits = without_learnt(splits, ancestry.for_split(record, splits, options), purpose.needs_labels)
    if ancestry.own and not any(map(len, (record.labelled, record.unlabelled))) and not purpose.is_resumed:
        misc.say(f"{ancestry.own.source} does not say what it was trained on: leave any such images out of --data_path")
    scored = replace(splits, train=splits.held_out, val=None)
    run.identify(misc.on_master(lambda: identify(options, scored, purpose.needs_labels)))
    return splits, record


def _own_held_out(
    options: RunOptions, purpose: Purpose, ancestry: Ancestry, limit: int | None
) -> tuple[Splits, Record] | None:
    if not options.hold_out and (options.val_data or options.score_training_images or not ancestry.may_have_held_out):
        return None
    try:
        splits = open_splits(options, replace(purpose, is_resumed=True))
    except UsageError:
        if options.hold_out:
            raise
        return None  # other data need not be fit to train on
    if splits.val is not None and not options.hold_out:
        return None
    splits = _usable(splits, options, purpose)
    record = ancestry.record(splits, options)
    is_seen = np.isin(splits.digests_of(splits.train), np.concatenate([record.labelled, record.unlabelled]))
    if not (found := kept_split(splits, record) if is_seen.any() else None) and options.hold_out:
        found = make_split(splits, options, record, limit, purpose.needs_labels)
    return (found, record) if found else None


def _has_masks(options: DataOptions) -> bool:
    return isinstance(options, MaskOptions)


def _label_kind(options: DataOptions, task: str | None) -> LabelKind:
    return "masks" if _has_masks(options) else TASKS[task].label_kind if task else "optional"


def _usable(splits: Splits, options: DataOptions, purpose: Purpose) -> Splits:
    if splits.masks:
        splits.masks.refuse_problems()
    splits = splits.only_labelled() if purpose.needs_labels and not purpose.uses_unlabelled else splits
    entries = np.flatnonzero(np.bincount(np.r_[splits.train.entries, (splits.val or splits.train).entries]))
    digests = misc.on_master(lambda: image_digests(splits.train.manifest, entries, options.cache_path))
    return replace(splits, digests=digests)


def _shown(splits: Splits, only_labelled: bool) -> Splits:
    show(splits.account)
    if only_labelled and splits.account.unlabelled and (splits.class_names or splits.raw_labels):
        left = sum(map(len, {splits.train, splits.val or splits.train}))
        misc.say(f"unlabelled: {splits.account.unlabelled:,} image(s) are left out, which leaves {left:,}")
    return splits


def _read_as_before(options: RunOptions, ancestry: Ancestry) -> RunOptions:
    assert ancestry.own is not None and ancestry.own.run is not None
    saved, declared = saved_options(ancestry.own.run), specs(RunOptions)
    unset = [name for name in _HOW_IT_IS_READ if getattr(options, name) == declared[name].default]
    return replace(options, **{name: saved[name] for name in unset})
