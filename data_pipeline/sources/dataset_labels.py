"""Opens a user's Dataset with its labels, which are taken without decoding an image wherever it lists them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from data_pipeline.image_set import Splits
from data_pipeline.raw_labels import RawLabels
from data_pipeline.sources.cells import as_text
from data_pipeline.sources.dataset_images import DatasetImages
from data_pipeline.sources.dataset_items import is_same_label, item_of, label_key, plain
from data_pipeline.sources.files import Reading
from data_pipeline.sources.groups import groups_from_text
from data_pipeline.sources.labels import Part, class_name, labels_from_text
from data_pipeline.sources.raw import join_parts, packed_labels
from data_pipeline.sources.request import LabelFault, Request
from data_pipeline.workers import in_order, useful_workers
from util import misc

_ITEMS_AT_ONCE = 2000


def open_dataset(data: Any, reading: Reading, request: Request) -> Splits:
    name = str(data)
    notes: list[str] = []
    images = DatasetImages(data, reading, request.options.path_column, notes)
    part, first = Part(images, (), name), next(iter(images.probed.values()))
    group, asked = request.options.group_column, request.options.label_column
    if group and isinstance(first, Mapping) and group in first:
        part.groups = groups_from_text(list(map(as_text, _values(images, group, request))), images.name)
    is_several = request.labels == "raw" and asked and isinstance(first, Mapping) and asked not in first
    columns = [column.strip() for column in asked.split(",")] if asked and is_several else [asked]
    found = [label_key(first, column, _class_columns(images.dataset)) for column in columns]
    if keys := [key for key in found if key is not None]:
        named = ", ".join(f'"{key}"' if isinstance(key, str) else "second part" for key in keys)
        part.label_source = f"the items' {named}"
        try:
            if request.labels == "raw":
                part.raw = _raw_labels(images, keys, part.label_source, request)
            else:
                _add_classes(part, images, keys[0], notes, request)
        except LabelFault as fault:
            request.give_up_labels(str(fault), notes)
    return join_parts([part], name, notes, request)


def _raw_labels(images: DatasetImages, keys: list[str | int], source: str, request: Request) -> RawLabels | None:
    """The Dataset's class names stand for its numbers, or else head its rows of 0 and 1."""
    columns, headings = [], [key for key in keys if isinstance(key, str)]
    for key in keys:
        values, names = _values(images, key, request), _distinct(_class_names(images.dataset, key))
        is_rows = all(isinstance(value, list) and len(value) == len(names) for value in values)
        if names and is_rows and len(keys) == 1 and not _features(images.dataset):
            return packed_labels(
                names, [list(map(as_text, each)) for each in zip(*values, strict=True)], images, source, request
            )
        columns.append([as_text(_with_names(value, names)) for value in values])
    return packed_labels(headings, columns, images, source, request)


def _with_names(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_with_names(item, names) for item in value]
    return names[value] if type(value) is int and 0 <= value < len(names) else value


def _add_classes(part: Part, images: DatasetImages, key: str | int, notes: list[str], request: Request) -> None:
    for index, item in images.probed.items():  # before all are read
        _class_of(plain(item[key]), images.name(index))
    values = [_class_of(value, images.name(index)) for index, value in enumerate(_values(images, key, request))]
    texts = ["" if value is None else str(value) for value in values]
    names = _distinct(_class_names(images.dataset, key)) if all(type(value) is int for value in values) else []
    if names:
        if unknown := set(values) - set(range(-1, len(names))):
            raise LabelFault(f"{part.where} has the label {min(unknown)}, but {len(names):,} class names")
        texts = [names[value] if value >= 0 else "" for value in values]  # the Hub marks a withheld label with -1
    if names and all(texts) and not request.scoring:  # a class with no image stays, so that each keeps its number
        images.labels, part.classes = np.array(values, np.int64), tuple(names)
    else:
        images.labels, part.classes = labels_from_text(texts, images.name, notes, request)


def _class_of(value: Any, where: str) -> Any:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    elif isinstance(value, list) and value.count(1) == 1 and value.count(0) == len(value) - 1:
        value = value.index(1)
    if not isinstance(value, str | int | float | None):
        hint = ". A list is for --task multilabel or --task regression" if isinstance(value, list) else ""
        raise LabelFault(f"the label of {where} is {str(value)[:40]}, and a class is one number or one name{hint}")
    return value


def _values(images: DatasetImages, key: str | int, request: Request) -> list[Any]:
    """Each item's label, in plain Python. A list of them counts only as long as the items bear it out."""
    for index, item in images.probed.items() if images.is_random else ():
        if not is_same_label(item[key], item_of(images.dataset, index, seed=1)[key]):
            raise LabelFault(
                f"the label of {images.name(index)} changes with its random transform, and labels are read only once: "
                "give each variant an index of its own"
            )
    listed = _listed(images.dataset, key)
    if listed and all(is_same_label(listed[index], item[key]) for index, item in images.probed.items()):
        images.listed = key, listed
        return listed
    count, workers = len(images), request.options.num_workers
    chunks = [range(start, min(start + _ITEMS_AT_ONCE, count)) for start in range(0, count, _ITEMS_AT_ONCE)]
    if chunks[1:]:
        misc.say(f"labels: reading all {count:,} items, since the Dataset does not list them as `targets`")
    workers = min(len(chunks) - 1, useful_workers() if workers is None else workers)
    return [value for chunk in in_order(_Labels(images, key), chunks, workers) for value in chunk]


@dataclass(frozen=True)
class _Labels(Dataset):
    images: DatasetImages
    key: str | int

    def __getitem__(self, indices: range) -> list[Any]:
        return list(map(self._label, indices))

    def _label(self, index: int) -> Any:
        try:
            return plain(item_of(self.images.dataset, index)[self.key])
        except OSError as error:
            raise LabelFault(f"cannot read {self.images.name(index)} for its label: {error}") from None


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
            raise LabelFault("the parts of the ConcatDataset have different classes, so a label means several things")
        return first
    if key in _features(dataset):
        feature = dataset.features[key]
        return getattr(getattr(feature, "feature", feature), "names", [])  # a list's are those of its items
    names = plain(getattr(dataset, "classes", None))
    return names if isinstance(names, list) and getattr(dataset, "target_transform", None) is None else []


def _distinct(stored: list[Any]) -> list[str]:
    """torchvision's ImageNet gives each class several names, and two of its classes share one."""
    names = [class_name(name[0] if isinstance(name, list) else name) for name in stored]
    counts = Counter(names)
    return [f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(names)]
