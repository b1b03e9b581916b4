"""The `fit` command: its folder, and what it stores there. `recipes/few_labels/search.py` finds the model."""

import json
import shutil
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from upath import UPath

import models
from data_pipeline.image_set import Splits
from data_pipeline.splits.held_out import fingerprint
from data_pipeline.splits.overlap import count_seen
from models.formats.remote import as_path, is_url
from models.migration import FORMAT_VERSION
from models.record import Record
from recipes.few_labels.encoding import PoolEncoder
from recipes.few_labels.options import FitOptions
from recipes.few_labels.pool import make_pool, open_with_unlabelled
from recipes.few_labels.progress import Progress
from recipes.few_labels.search import Search
from tools.fit.report import PICTURES, PREDICTIONS, Writers, findings, summary
from tools.inputs import files_of
from training.checkpoints import LAST
from training.history import resolved
from training.identity import PLACES, Identity, digest_of_weights, identify, public_name, short_digest
from training.own_files import RESULTS
from training.report import optional_picture, provenance
from util import misc
from util.config import parse_options, to_yaml
from util.errors import UsageError
from util.files import replacing, to_json, write_text
from util.launch import launch
from util.options import plain_values
from util.outputs import OutputFiles
from util.storage import is_file, reading, remove, writing

_CONFIG = "config.yaml"
_FILES = (LAST, _CONFIG, PREDICTIONS, *PICTURES, RESULTS)
_NO_IDENTITY = {*PLACES, "checkpoint", "public", "overwrite"}  # of these, only what they point to counts


def fit(options: FitOptions) -> dict[str, Any]:
    began, opened = time.monotonic(), open_with_unlabelled(options)
    identity = _identity(options, opened)
    values = {name: value for name, value in plain_values(options, runtime=False).items() if name not in _NO_IDENTITY}
    name = short_digest([sorted(values.items()), identity])
    folder = as_path(options.output_dir or f"output_dir/fit-{name}")
    if finished := _finished(folder, name, options):
        misc.say(f"{folder} holds this very fit, finished\n{summary(finished)}")
        return finished
    outputs = OutputFiles(
        "fit", options.overwrite, (options.data_path, options.val_data, *options.checkpoint, *options.public)
    )
    outputs.check([folder / file for file in _FILES], files_of(opened.train.manifest), "--output_dir")

    pool = make_pool(opened, options)
    config = to_yaml({"format_version": FORMAT_VERSION} | plain_values(options))
    with writing(folder):  # so that a folder which cannot be written costs no time
        if not is_file(folder / _CONFIG):
            outputs.write(folder / _CONFIG, lambda file: write_text(file, config))
    progress = Progress(options.cache_path / "fit" / name, options.minutes, began)
    counts = f"{len(pool.labels):,} labelled and {len(pool) - len(pool.labels):,} unlabelled images"
    progress.say(f"{counts}, on {misc.backend().describe()}. This takes up to {options.minutes:g} minutes")
    search = Search(PoolEncoder(pool, options), progress)
    model, expected = search.run()
    found, writers = findings(search, expected)

    spent = {misc.backend().describe(): round(progress.spent, 2)}
    record = _record(search, options, name, spent)
    estimate = {key: getattr(expected, key) for key in ("metric", "value", "low", "high", "n")}
    results = {"recipe": "fit", "output_dir": str(folder), "estimate": estimate, **found}
    results |= {"seconds": round(progress.spent, 1), "spent": spent, "stopped_by": None, **provenance(), "fit": name}
    results |= {"identity": {**identity, "lineage": identity["weights"], "seed": options.seed}}
    results |= {"scored_on": fingerprint(pool.splits)} | (count_seen(pool.splits, record) if pool.splits.val else {})
    writers[LAST] = partial(_save, model, options, {"spent": spent, "identity": identity, "record": record.entry()})
    writers[_CONFIG] = partial(write_text, text=config)
    writers[RESULTS] = partial(write_text, text=to_json(results, indent=2))
    _write(folder, writers, outputs)
    shutil.rmtree(progress.folder, ignore_errors=True)
    misc.say(f"\n{summary(results)}")
    return json.loads(to_json(results))


def _write(folder: UPath, writers: Writers, outputs: OutputFiles) -> None:
    """The model comes first, and results.json last: it says that all else is there."""
    with writing(folder):
        for name in reversed(_FILES):
            if (name == RESULTS or name not in writers) and is_file(folder / name):
                remove(folder / name)
        for name in filter(writers.__contains__, _FILES):
            with optional_picture(name.removesuffix(".png")) if name in PICTURES else nullcontext():
                outputs.write(folder / name, writers[name])


def _identity(options: FitOptions, opened: Splits) -> Identity:
    sources = enumerate((*options.checkpoint, *options.public, *options.split_from))
    weights = {f"weights {number}": digest_of_weights(source, options.cache_path) for number, source in sources}
    return {**identify(options, opened, has_labels=True), "weights": weights}


def _finished(folder: UPath, name: str, options: FitOptions) -> dict[str, Any] | None:
    """The results of this very fit. A model from other labels or options is not replaced unasked."""
    if is_url(str(folder)) or options.overwrite:
        return None
    with reading(folder):
        if not (is_file(folder / RESULTS) and is_file(folder / LAST)):
            return None
        results = json.loads((folder / RESULTS).read_bytes())
    if not isinstance(results, dict) or results.get("fit") != name:
        raise UsageError(
            f"{folder} holds a model from other labels, images or options: "
            "choose another --output_dir, or replace it with --overwrite"
        )
    return results


def _record(search: Search, options: FitOptions, name: str, spent: dict[str, float]) -> Record:
    pool, features = search.encoder.pool, search.features
    held_out = pool.splits.digests_of(pool.splits.held_out) if pool.splits.is_made else pool.digests[:0]
    own = Record(pool.digests[features.rows[features.labels.rows]], pool.digests[features.rows], np.unique(held_out))
    record, outside = (
        Record.merged([pool.record, own]),
        [each.name for each in features.candidates if each.is_pretrained],
    )
    stage: dict[str, Any] = {"id": name, "experiment": name, "recipe": "fit", "spent": spent, "stopped_at": None}
    stage |= {"parents": [each["id"] for each in pool.record.stages[:1]], "lineage": {}, "had_labels": True}
    stage |= {"outside": next(filter(None, (public_name(source, None) for source in outside)), None)}
    stage |= {key: getattr(options, key) for key in ("seed", "val_share", "split_seed")}
    stage |= {"columns": [heading for heading in pool.images.manifest.labels.headings if heading]}
    return replace(record, stages=(stage, *record.stages))


def _save(model: Any, options: FitOptions, entries: dict[str, Any], file: Path) -> None:
    """With the keys of any recipe's checkpoint."""
    content = models.describe(model) | entries | {"model": model.state_dict(), "args": plain_values(options)}
    content |= {"recipe": "fit", "epoch": 0, "step": 0, "progress": None}
    content["data"] = {"path": resolved(options.data_path), "made_split": False, "by_name": None}
    with replacing(file) as unfinished:
        torch.save(content, unfinished)


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    """Returns the contents of results.json."""
    return launch(fit, parse_options(FitOptions, argv))
