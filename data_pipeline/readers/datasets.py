"""Data that a call from Python gives: a Dataset, a DataFrame or a list of paths."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

from data_pipeline import arrow
from data_pipeline.labels.columns import group_name
from data_pipeline.labels.values import as_text, distinct_names, with_names
from data_pipeline.manifest import Column, LabelInfo, Listing, Manifest
from data_pipeline.names import names_masks
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Account, NoMasks, Purpose
from data_pipeline.readers.join import Finder
from data_pipeline.readers.sheets import Sheet
from data_pipeline.readers.table import Table
from data_pipeline.readers.tables import list_tables
from data_pipeline.stores.dataset import DatasetStore
from data_pipeline.stores.dataset_items import digest_of, is_same_label, item_of, label_key, plain
from data_pipeline.stores.encoded import FileStore
from data_pipeline.workers import in_order, useful_workers
from util import misc
from util.errors import UsageError
from util.given_data import Data, GivenData

_ITEMS_AT_ONCE = 2000


def given_data(content: Any) -> GivenData:
    """Its name is the same in every process for the same data, so that a run knows its own again."""
    if (records := _records(content)) is None:
        return GivenData.of(content, digest_of(content))
    return GivenData.of(content, hashlib.sha256(ascii(records).encode()).hexdigest()[:12])


def _records(content: Any) -> list[dict[Any, Any]] | None:
    """The rows of a DataFrame, or of a list of paths or of (path, label). None for a Dataset."""
    if hasattr(content, "iloc") and len(content):
        frame = content.to_frame() if content.ndim == 1 else content
        frame = frame if frame.index.dtype.kind in "iu" and frame.index.name is None else frame.reset_index()
        return frame.astype(object).where(frame.notna(), None).to_dict("records")
    if isinstance(content, list | tuple | np.ndarray) and len(content):
        if isinstance(first := content[0], str | os.PathLike):
            return [{"path": os.fspath(path)} for path in content]
        if isinstance(first, tuple | list) and len(first) == 2 and isinstance(first[0], str | os.PathLike):
            return [{"path": os.fspath(path), "label": plain(label)} for path, label in content]
    return None


def list_given(data: Data, options: SourceOptions, purpose: Purpose, account: Account) -> list[Listing]:
    if not isinstance(data, GivenData):
        raise UsageError(
            f"the run's data was a {data}, which it does not keep: "
            "give that to vision_recipes.api again, as the data or as val_data"
        )
    if (records := _records(data.content)) is None:
        return [_list_dataset(data, options, purpose, account)]
    if list(records[0]) == ["path"] and purpose.labels == "none":  # a file that is missing is then an unreadable one
        names = arrow.paths(map(str, (record["path"] for record in records)))
        return [Listing(Manifest.of(FileStore("", names), names), data.name)]
    table = Table(Sheet("the data", "row", lambda: enumerate(records, 1)), Finder(None), options)
    return list_tables([table], None, options, purpose.labels == "masks", account)


def _list_dataset(data: GivenData, options: SourceOptions, purpose: Purpose, account: Account) -> Listing:
    store = DatasetStore(data, options.path_column)
    store.skips_unreadable = purpose.labels != "none"  # or the rows of a result would not be the items'
    count, first = len(store.dataset), next(iter(store.probed.values()))
    manifest, asked = Manifest.of(store, arrow.paths(map(store.key, range(count)))), options.label_column
    if isinstance(first, Mapping):
        account.used_options |= {"path_column", "label_column"}
    if purpose.labels == "masks":
        store.mask_key = _mask_key(store, first, asked)
        classes = getattr(store.dataset, "classes", None)
        info = LabelInfo(
            source="the Dataset", classes=tuple(map(str, classes)) if isinstance(classes, list | tuple) else ()
        )
        return Listing(manifest.with_columns(mask=manifest.column("name")).with_labels([], info), data.name)
    values = cache(partial(_values, store, workers=options.num_workers))
    is_several = asked and isinstance(first, Mapping) and asked not in first
    names = [name.strip() for name in asked.split(",")] if asked and is_several else [asked]
    keys = [key for name in names if (key := label_key(first, name, _class_columns(store.dataset))) is not None]
    labels = [column for key in keys for column in _label_columns(store, key, partial(values, key))]
    groups = [
        Column(key, lambda key=key: arrow.texts(map(as_text, values(key))))  # type: ignore[misc]
        for key in [group_name(map(str, first if isinstance(first, Mapping) else ()), options)]
        if key and isinstance(first, Mapping) and key in first
    ]
    source = ", ".join(f'"{key}"' if isinstance(key, str) else "second part" for key in keys)
    return Listing(manifest, data.name, groups, labels, f"the items' {source}")


def _mask_key(store: DatasetStore, item: Any, column: str | None) -> str | int:
    named = [key for key in item if names_masks(str(key))] if isinstance(item, Mapping) and not column else []
    keys = [key for key in (*named, label_key(item, column, [])) if key is not None]
    found = [key for key in dict.fromkeys(keys) if isinstance(item[key], Image.Image) or np.ndim(item[key]) > 1]
    if not found:
        raise NoMasks('the Dataset has no masks: an item is (image, mask), or a dict with "image" and "mask"')
    if found[1:]:
        raise UsageError(f"the Dataset's items have {' and '.join(map(str, found))}: name the mask's with label_column")
    if not store.is_repeatable:
        raise UsageError(
            "the Dataset's transforms have a random generator of their own, so a mask would not match its image. "
            "Leave them out, since the recipe crops and flips both, or draw from torch, random or numpy.random"
        )
    return found[0]


def _label_columns(store: DatasetStore, key: str | int, values: Any) -> list[Column]:
    """The Dataset's class names head its rows of numbers, or else stand for its numbers."""
    sample, fault = [plain(item[key]) for item in store.probed.values()], ""
    try:
        names = distinct_names(_class_names(store.dataset, key))
    except UsageError as error:
        names, fault = (), str(error)
    if odd := [value for value in sample if not isinstance(value, str | int | float | list | None)]:
        kind = type(odd[0]).__name__
        fault = f"the Dataset's labels are of type {kind}, and a label is a number, a name or a list of them"
    widths = {len(value) if isinstance(value, list) else None for value in sample}
    is_lists = key in _features(store.dataset) and None not in widths

    def cells(pick: Any) -> pa.Array:
        if fault:
            raise UsageError(fault)
        return arrow.texts(as_text(pick(value)) for value in values())

    if names[1:] and widths == {len(names)} and not is_lists:
        return [Column(name, partial(cells, lambda row, n=n: row[n])) for n, name in enumerate(names)]

    def plainly(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return value[0] if widths == {1} == {len(value)} and not is_lists else with_names(value, names)

    column = Column(key if isinstance(key, str) else "", partial(cells, plainly), classes=names)
    is_numbers = all(isinstance(value, int | float | None) for value in map(plainly, sample))
    return [replace(column, numbers_classes=is_numbers, keeps_empty_classes=is_numbers and bool(names))]


def _values(store: DatasetStore, key: str | int, workers: int | None) -> list[Any]:
    """Each item's label, in plain Python. A list of them counts only as long as the items bear it out."""
    for index, item in store.probed.items() if store.is_random else ():
        if not is_same_label(item[key], item_of(store.dataset, index, seed=1)[key]):
            raise UsageError(
                f"the label of {store.name(index)} changes with its random transform, and labels are read only once: "
                "give each variant an index of its own"
            )
    listed = _listed(store.dataset, key)
    if listed and all(is_same_label(listed[index], item[key]) for index, item in store.probed.items()):
        store.listed = key, listed
        return listed
    count = len(store.dataset)
    chunks = [range(start, min(start + _ITEMS_AT_ONCE, count)) for start in range(0, count, _ITEMS_AT_ONCE)]
    if chunks[1:]:
        misc.say(f"labels: reading all {count:,} items, since the Dataset does not list them as `targets`")
    workers = min(len(chunks) - 1, useful_workers() if workers is None else workers)
    return [value for chunk in in_order(_Labels(store, key), chunks, workers) for value in chunk]


@dataclass(frozen=True)
class _Labels(Dataset):
    store: DatasetStore
    key: str | int

    def __getitem__(self, indices: range) -> list[Any]:
        return list(map(self._label, indices))

    def _label(self, index: int) -> Any:
        try:
            return plain(item_of(self.store.dataset, index)[self.key])
        except OSError as error:
            raise UsageError(f"cannot read {self.store.name(index)} for its label: {error}") from None


def _listed(dataset: Any, key: str | int) -> list[Any] | None:
    if isinstance(dataset, Subset):
        whole = _listed(dataset.dataset, key)
        return whole and [whole[index] for index in dataset.indices]
    if isinstance(dataset, ConcatDataset):
        parts = [_listed(part, key) or [] for part in dataset.datasets]
        return [value for part in parts for value in part] if all(parts) else None
    if key in _features(dataset):
        return dataset.with_format(None).select_columns([key])[:][key]
    if getattr(dataset, "target_transform", None) is None:
        for values in (getattr(dataset, name, None) for name in ("targets", "labels", "_labels")):
            if isinstance(values := plain(values), list) and len(values) == len(dataset):
                return values
    return None


def _features(dataset: Any) -> dict[Any, Any]:
    """The columns of a Hugging Face dataset."""
    if isinstance(dataset, Subset):
        return _features(dataset.dataset)
    return dataset.features if hasattr(dataset, "select_columns") else {}


def _class_columns(dataset: Any) -> list[str]:
    return [name for name, feature in _features(dataset).items() if hasattr(feature, "names")]


def _class_names(dataset: Any, key: str | int) -> list[Any]:
    if isinstance(dataset, Subset):
        return _class_names(dataset.dataset, key)
    if isinstance(dataset, ConcatDataset):
        first, *others = (_class_names(part, key) for part in dataset.datasets)
        if first and any(names and names != first for names in others):
            raise UsageError("the parts of the ConcatDataset have different classes, so a label means several things")
        return first
    if key in _features(dataset):
        feature = dataset.features[key]
        return getattr(getattr(feature, "feature", feature), "names", [])  # a list's are those of its items
    names = plain(getattr(dataset, "classes", None))
    return names if isinstance(names, list) and getattr(dataset, "target_transform", None) is None else []
