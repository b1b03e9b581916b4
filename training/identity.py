"""A run's identity is its options, weights, images and labels. Resuming, `sweep`, `compare` and `baselines` use it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from data_pipeline import arrow
from data_pipeline.digests import digest, file_digests, mixed
from data_pipeline.image_set import Splits
from data_pipeline.options import DataOptions
from models.errors import ModelError
from models.formats.remote import is_hub_name
from models.loading import weight_files
from models.secrets import without_secrets
from training.options import RunOptions
from util.options import plain_values

WEIGHT_OPTIONS = ("finetune", "init", "teacher")
BATCH_OPTIONS = {"batch_size", "effective_batch_size", "accum_iter", "largest_batch"}
LIMITS = {"epochs", "patience", "eval_interval", "eval_steps", "best_metric", "probe_interval", "val_images", "cache"}
# They say where something is, and the identity has what it holds.
PLACES = {*WEIGHT_OPTIONS, "split_from", "dataset", "data_path", "val_data", "images", "masks", "table", "encoding"}


class Identity(TypedDict):
    """Digests of what the options only point to."""

    weights: dict[str, str]  # by the option that names them
    images: str
    labels: str


def identify(options: DataOptions, splits: Splits, has_labels: bool) -> Identity:
    """`splits` are as they were opened, and have their digests. The order of their rows plays no part."""
    images, labels = [], []
    for side in filter(None, (splits.train, splits.val)):
        if (store := side.streamed) and store.source.is_deferred:  # it has no labels that count
            images.append(short_digest((name, *row[:2]) for name, row in store.source.table().items()))
            continue
        images.append(mixed(digests := splits.digests_of(side), 0).sum())
        if splits.masks:
            rows, classes, pixels = splits.masks.tallies[np.isin(splits.masks.tallies[:, 0], side.entries)].T
            labels += [mixed(mixed(splits.digests[rows], classes), pixels).sum(), short_digest(splits.class_names)]
        elif has_labels:
            for column in side.manifest.label_columns:
                values, places = arrow.distinct(column.take(side.entries))
                digests = mixed(digests, np.array([digest(repr(value).encode()) for value in values])[places])
            labels.append(digests.sum())
    return {"weights": weight_digests(options), "images": short_digest(images), "labels": short_digest(labels)}


def weight_digests(options: DataOptions) -> dict[str, str]:
    """Of those that can be read: a run that goes on no longer needs them."""
    found = {}
    for name in WEIGHT_OPTIONS:
        if source := getattr(options, name, None):
            with suppress(ModelError):
                found[name] = digest_of_weights(source, options.cache_path)
    return found


def digest_of_weights(source: str, cache: Path) -> str:
    """A Hub name stands for itself, so that resuming needs no network."""
    if public_name(source, None):
        return short_digest([source])
    files, entry = weight_files(source)
    names = arrow.paths(file.name for file in files)
    return short_digest([*file_digests(str(files[0].parent), names, cache), entry])


def public_name(source: str, otherwise: str | None = "weights from elsewhere") -> str | None:
    """A Hub name, which an export may hold. A path or a URL may be private."""
    return source if is_hub_name(source) and not Path(source).exists() else otherwise


def short_digest(values: Any) -> str:
    return f"{digest(' '.join(map(str, values)).encode()) % 2**48:012x}"


def changed_options(saved: Mapping[str, Any], options: RunOptions) -> dict[str, str]:
    """Those that decide what a run computes, each as `name old -> new`."""
    return {
        name: f"{name} {saved[name]} -> {value}"
        for name, value in plain_values(options, runtime=False).items()
        if value not in (saved[name], [saved[name]], without_secrets(str(saved[name])))  # a size may be one number
    }


def differences(
    saved: Mapping[str, Any], then: Identity | None, options: RunOptions, now: Identity | None = None
) -> dict[str, str]:
    """From a run with the `saved` options. Where that kept no identity, the names of its data and weights count."""
    found = changed_options(saved, options)
    if then is None:
        return found
    found = {name: text for name, text in found.items() if name not in PLACES}
    found |= {name: f"other {name}" for name in ("images", "labels") if now and then[name] != now[name]}
    if "images" in found:
        found.pop("labels", None)
    for name in WEIGHT_OPTIONS if now else ():
        assert now is not None
        is_dropped = saved.get(name) and not getattr(options, name, None)
        if is_dropped or now["weights"].get(name, then["weights"].get(name)) != then["weights"].get(name):
            found[name] = f"other weights as --{name}"
    return found


def experiment_of(options: RunOptions, identity: Identity, lineage: object) -> str:
    """The same for repeats of a run under other seeds. `lineage` stands for the weights that it began from."""
    values = {name: value for name, value in plain_values(options, runtime=False).items() if name not in PLACES}
    return short_digest([sorted((values | {"seed": None}).items()), identity["images"], identity["labels"], lineage])
