"""The one way to open data: list it, choose its columns, assign its splits, and make its labels ready for a task."""

from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_pipeline import arrow
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.labels.classes import number_classes
from data_pipeline.labels.columns import with_groups, with_labels
from data_pipeline.labels.raw import RawLabels
from data_pipeline.labels.rows import divided_groups, groups_of, labelled_rows, without_repeats
from data_pipeline.labels.values import NO_CLASS
from data_pipeline.manifest import UNLISTED, Listing, Manifest
from data_pipeline.names import HELD_OUT, split_mentioned
from data_pipeline.options import ReadingOptions, SourceOptions
from data_pipeline.purpose import Account, NoMasks, Purpose, as_flags
from data_pipeline.readers.datasets import list_given
from data_pipeline.readers.detect import fits, list_path
from data_pipeline.readers.fetch import download
from data_pipeline.readers.inventory import has_suffix
from data_pipeline.readers.named import list_named, list_sample
from data_pipeline.readers.scenes import list_scenes
from data_pipeline.readers.streamed import PACKED, list_url
from data_pipeline.segmentation.survey import with_masks
from data_pipeline.splits.assign import assign, rows_to_score
from data_pipeline.stores.store import Reading
from data_pipeline.streaming.cache import ShardCache
from data_pipeline.streaming.store import StreamedStore
from data_pipeline.streaming.transfers import has_scheme, split_query
from models.secrets import without_secrets
from util import misc
from util.errors import UsageError
from util.given_data import Data, is_given

DEFAULT_DOWNLOADS = "data"
_NEEDED_BY = {
    "images": "is a pattern below a folder",
    "masks": "is a pattern below a folder",
    "table": "is a pattern below a folder",
    "path_column": "names a column of a table",
    "label_column": "names a column of a table",
    "encoding": "is that of a table",
    "label_key": "names a key in tar shards",
    "blank": "is for the cells of --task multilabel",
    "shuffle_shards": "is for shards at a URL, or compressed ones",
    "index_first": "is for shards at a URL, or compressed ones",
}


def open_splits(options: SourceOptions, purpose: Purpose) -> Splits:
    """The same on every rank. No file is decoded, but for a few that tell the images' depth, and masks."""
    if options.mirror and options.dataset == "auto":
        raise UsageError("--mirror needs a --dataset to download")
    if options.val_data and getattr(options, "hold_out", False):
        raise UsageError("--hold_out and --val_data both choose the held-out images: give one of them")
    if options.val_data and purpose.scoring:
        options = replace(options, dataset="auto", data_path=options.val_data, val_data=None)
    if options.dataset != "auto" and purpose.labels != "masks":
        with misc.master_first():  # one download for each host: the others then find the files
            download(options.dataset, str(options.data_path or DEFAULT_DOWNLOADS), options.mirror)
    paths = [path for path in (options.data_path if options.dataset == "auto" else None, options.val_data) if path]
    is_on_disk = paths and not any(map(is_given, paths))  # listing a large tree is slow, and slower on every rank
    splits = misc.on_master(partial(open_here, options, purpose)) if is_on_disk else open_here(options, purpose)
    for store in splits.train.manifest.stores:
        if isinstance(store, StreamedStore):  # the master's cache may not be this host's
            store.source.cache = ShardCache(options.cache_path, options.max_cache_gb)
    pa.default_memory_pool().release_unused()  # which nothing but Arrow could reuse
    return splits


def open_images(path: Data, options: ReadingOptions, purpose: Purpose) -> tuple[ImageSet, Account]:
    """Every image at `path`, in order and whatever its split, without labels."""
    source = SourceOptions(**{each.name: getattr(options, each.name) for each in fields(ReadingOptions)})
    source, purpose, account = replace(source, data_path=path), replace(purpose, labels="none"), Account()
    manifest = Manifest.concat([listing.manifest for listing in _list(source, purpose, account)])
    _refuse_unused(source, account, str(path))
    reading = _reading(options, purpose)
    return ImageSet.of(manifest, np.arange(len(manifest)), reading, account.note), account


def open_here(options: SourceOptions, purpose: Purpose) -> Splits:
    """As `open_splits`, in this process alone and without downloading."""
    account, where = Account(), _described(options, purpose)
    if purpose.scoring and purpose.is_resumed:  # its patterns were given for other data
        options = _with_fitting_patterns(options)
    listings = _list(options, purpose, account)
    if purpose.labels == "masks" and not any(listing.manifest.has("mask").any() for listing in listings):
        raise NoMasks(
            f"{where} has no masks. Give a folder in which images/ lies beside masks/, a table with a column of images "
            "and a column of masks, COCO's or LabelMe's JSON, "
            "or patterns such as --images 'photos/{id}.jpg' --masks 'labels/{id}.png'"
        )
    listings.sort(key=lambda listing: {*listing.manifest.splits} <= {*HELD_OUT, UNLISTED})
    found = [_Found(listings, where, _names_train(options.data_path))]
    if options.val_data:
        found.append(_val_data(options, purpose, account))
    try:
        rows = _rows(found, options, purpose, account)
    except UsageError as error:
        if purpose.needs_labels:
            raise
        rows = _rows(found, options, replace(purpose, labels="none"), account)
        account.note(f"going on without these labels, which this recipe does not need: {error}")
    if not purpose.is_resumed:
        _refuse_unused(options, account, where)
    splits = _splits(rows, options, purpose, where, account)
    if purpose.labels == "masks":
        return with_masks(splits, [listing for each in found for listing in each.listings], options, purpose)
    return splits


@dataclass(frozen=True)
class _Found:
    listings: list[Listing]
    where: str
    names_train: bool  # whether the path is itself that of training images, which may then be scored


@dataclass(frozen=True)
class _Rows:
    manifest: Manifest
    train: np.ndarray
    val: np.ndarray
    raw: RawLabels | None = None
    classes: tuple[str, ...] = ()
    labels: np.ndarray | None = None  # for every row of the manifest


def _described(options: SourceOptions, purpose: Purpose) -> str:
    if options.dataset != "auto":
        return options.dataset
    if options.data_path is None:
        return "built-in scenes" if purpose.labels == "masks" else "built-in sample"
    if has_scheme(options.data_path):
        return without_secrets(str(options.data_path))
    return str(options.data_path if is_given(options.data_path) else Path(str(options.data_path)).expanduser())


def _names_train(path: Data | None) -> bool:
    if has_scheme(path):
        name = split_query(str(path))[0].rstrip("/}").rpartition("/")[2]
        return has_suffix(name, PACKED) or split_mentioned(name) == "train"
    folder = Path(str(path)).expanduser()
    return not folder.is_dir() or split_mentioned(folder.resolve().name) == "train"


def _list(options: SourceOptions, purpose: Purpose, account: Account) -> list[Listing]:
    if (path := options.data_path) and is_given(path):
        return list_given(path, options, purpose, account)
    if has_scheme(path) and options.dataset == "auto":
        return list_url(str(path), options, purpose, account)
    if options.dataset != "auto":
        if purpose.labels == "masks":
            raise NoMasks(f"--dataset {options.dataset} has no masks: give images and masks as --data_path")
        return list_named(options.dataset, Path(str(path or DEFAULT_DOWNLOADS)).expanduser())
    if path is None:
        return list_scenes() if purpose.labels == "masks" else list_sample()
    return list_path(Path(str(path)).expanduser(), options, purpose, account)


def _with_fitting_patterns(options: SourceOptions) -> SourceOptions:
    return replace(options, **fits(Path(str(options.data_path)).expanduser(), options))  # type: ignore[arg-type]


def _val_data(options: SourceOptions, purpose: Purpose, account: Account) -> _Found:
    own = _with_fitting_patterns(replace(options, dataset="auto", data_path=options.val_data))
    flags = account.flags
    listings = _list(own, replace(purpose, scoring=True), account)
    account.flags = flags
    return _Found(listings, _described(own, purpose), _names_train(own.data_path))


def _rows(found: list[_Found], options: SourceOptions, purpose: Purpose, account: Account) -> _Rows:
    """`account` is left as it was if this fails."""
    own, where = Account(account.flags, account.used_options), found[0].where
    manifest = _manifest(found, options, purpose, own)
    manifest, is_labelled = labelled_rows(manifest, options, purpose, own)
    if purpose.scoring:
        is_training = is_held = rows_to_score(manifest, where, found[0].names_train, own)
    else:
        is_training, is_held = assign(manifest, is_labelled, purpose, where, own)
    if purpose.needs_labels and not is_labelled[is_held if purpose.scoring or found[1:] else is_training].any():
        _refuse_unlabelled(found, account, purpose)
    is_used = is_training | is_held
    own.unlabelled = int((is_used & ~is_labelled).sum()) if is_labelled[is_used].any() else 0
    rows = _Rows(manifest, np.flatnonzero(is_training), np.flatnonzero(is_held))
    if purpose.labels != "masks" and is_labelled[is_training].any():
        raw = RawLabels.of(manifest, np.flatnonzero(is_used & is_labelled), options.lenient_data or purpose.is_resumed)
        rows = replace(rows, raw=raw)
        if purpose.labels in ("classes", "optional"):
            labels = np.full(len(manifest), NO_CLASS)
            classes, labels[raw.entries] = number_classes(raw, is_training[raw.entries], manifest.labels, purpose, own)
            rows = replace(rows, raw=None, classes=classes, labels=labels)
    account.notes += own.notes
    account.unused += own.unused
    account.unlabelled = own.unlabelled
    return rows


def _manifest(found: list[_Found], options: SourceOptions, purpose: Purpose, account: Account) -> Manifest:
    listings = [listing for each in found for listing in each.listings]
    needs_groups = [listing is listings[0] and not purpose.scoring for listing in listings]
    listings = [
        with_groups(each, options, purpose, needs, account) for each, needs in zip(listings, needs_groups, strict=True)
    ]
    if purpose.labels in ("masks", "none"):
        parts = [listing.manifest for listing in listings]
    else:
        parts = with_labels(listings, options, purpose, account)
    count = len(found[0].listings)
    manifest = without_repeats(Manifest.concat(parts[:count]), purpose, account)
    if not found[1:]:
        return manifest
    val = without_repeats(Manifest.concat(parts[count:]), purpose, account)
    val = val.take(np.flatnonzero(rows_to_score(val, found[1].where, found[1].names_train, account)))
    if len(splits := set(manifest.splits) - {UNLISTED}) > 1:
        account.note(f"{found[1].where} is held out, in place of the split that {found[0].where} has")
        is_replaced = manifest.in_splits(HELD_OUT)
        account.leave_out("held-out images that --val_data replaces", is_replaced.sum())
        manifest = manifest.take(np.flatnonzero(~is_replaced))
    elif splits <= {*HELD_OUT}:
        manifest = manifest.with_columns(split=arrow.mapped(manifest.column("split"), {UNLISTED: UNLISTED}.get))
    is_test = val.splits == ["test"] or split_mentioned(Path(found[1].where).name) == "test"
    return Manifest.concat([manifest, val.with_split("test" if is_test else "val")])


def _refuse_unlabelled(found: list[_Found], account: Account, purpose: Purpose) -> None:
    """A classifier's training images without labels are refused later, since `check-data` and BigGAN take them."""
    if "masks" in account.flags and purpose.labels != "masks":
        as_classes = as_flags(images="{label}/**/*.*")
        raise UsageError(
            f"{found[0].where} has masks ({account.flags['masks']}) and no other labels. "
            f"That looks like segmentation, which is main_segment.py. If those are images of a class, give {as_classes}"
        )
    if purpose.scoring or found[1:]:
        raise UsageError(
            f"the images to score in {found[-1].where} have no labels. Give labelled images"
            + "".join(f"; {note}" for note in account.notes)
        )


def _refuse_unused(options: SourceOptions, account: Account, where: str) -> None:
    for name, needed_by in _NEEDED_BY.items():
        if getattr(options, name, None) and name not in account.used_options | account.flags.keys():
            raise UsageError(f"--{name} {needed_by}, and nothing in {where} used it: leave it out")


def _reading(options: ReadingOptions, purpose: Purpose) -> Reading:
    reading = Reading(purpose.channels, options.ignore_exif, purpose.full_precision, options.frame)
    reading = replace(reading, bands=options.bands, may_change_channels=purpose.may_change_channels)
    if purpose.bands_of and not options.bands:
        reading = replace(reading, bands=purpose.bands_of.bands, stored_bands=purpose.bands_of.stored_bands)
    if not hasattr(options, "full_precision"):
        return reading
    if options.full_precision is not None:
        return replace(reading, chosen_by="user")
    if purpose.full_precision is None:
        return reading
    return replace(reading, chosen_by="run" if purpose.is_resumed and not purpose.scoring else "model")


def _splits(rows: _Rows, options: SourceOptions, purpose: Purpose, where: str, account: Account) -> Splits:
    manifest = rows.manifest

    def images(entries: np.ndarray, reading: Reading) -> ImageSet:
        labels = None if rows.labels is None else rows.labels[entries]
        return replace(ImageSet.of(manifest, entries, reading, account.note), labels=labels)

    train = images(rows.train, _reading(options, purpose))
    if purpose.scoring:
        return Splits(train, train, where, account, rows.classes, rows.raw)
    if not len(rows.val):
        return Splits(train, None, where, account, rows.classes, rows.raw)
    val = images(rows.val, replace(_reading(options, purpose), stored_bands=train.stored_bands).like(train.store))
    if divided := divided_groups(groups_of(manifest, rows.train), groups_of(manifest, rows.val)):
        if not (options.ignore_groups or purpose.is_resumed or getattr(options, "hold_out", False)):
            raise UsageError(
                f"{where}: {divided}. Mend the split, or train with --hold_out for one that divides none. "
                "If that does no harm here, give --ignore_groups"
            )
        account.note(divided)
    is_test = manifest.table["split"][rows.val[0]].as_py() == "test"
    return Splits(train, val, where, account, rows.classes, rows.raw, is_test=is_test)
