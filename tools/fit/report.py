"""What `fit` found: a few plain lines, and the details for results.json and the pictures."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.image_set import ImageSet
from data_pipeline.loading.loaders import check_unreadable
from evaluation.metric import wilson_interval
from evaluation.mistakes import mistakes_sheet
from models.ensemble import kernel_basis
from recipes.few_labels.estimate import Estimate, task_targets
from recipes.few_labels.features import LAST_LAYER
from recipes.few_labels.labels import MANY_LABELS
from recipes.few_labels.learners import FeatureSpace
from recipes.few_labels.search import Search
from training.tasks import Task
from util.files import write_csv, write_picture
from util.text import printable

PREDICTIONS = "predictions.csv"
PICTURES = ("confusion.png", "average_precision.png", "scatter.png", "mistakes.png")
Writers = dict[str, Callable[[Path], None]]  # by the file's name
_LISTED, _WEAKEST = 3, {"classes": "recall", "sets": "map", "values": "r2"}
_SURE = 0.95


def findings(search: Search, expected: Estimate) -> tuple[dict[str, Any], Writers]:
    """The pictures and predictions.csv are of the data's held-out split, or else of cross-validation."""
    pool, features, validation = search.encoder.pool, search.features, search.validation
    task, total = pool.task, sum(view.weight for view in features.used)
    found: dict[str, Any] = {
        "method": str(search.learner),
        "views": {view.name: round(view.weight / total, 3) for view in features.used},
        "labels": len(features.labels),
        "images": len(features.rows),
        "unused_images": len(pool) - len(features.rows) - len(search.encoder.unreadable),
        "data_path": search.encoder.options.data_path and str(search.encoder.options.data_path),
        "tried": search.tried,
        "notes": search.progress.notes,
    }
    labels, writers = validation.labels.take(validation.is_scored), Writers()
    if labels.kind == "classes":
        found["untested_classes"] = [
            task.names[label] for label in np.setdiff1d(features.labels.classes, labels.classes)
        ]
    if len(labels):
        images, targets = (
            pool.images.subset(search.validated_rows[labels.rows]),
            task_targets(labels.targets, labels.kind),
        )
        logits = torch.from_numpy(expected.slope * validation.scores[validation.is_scored] + expected.offset)
        outputs = task.condense(logits, targets)
        found["cross_validation"] = figures = _figures(task, outputs, targets)
        found["weakest"] = _weakest(figures, _WEAKEST[labels.kind])
        found["doubtful_labels"] = _doubtful(task, images, outputs, targets)
        writers = _writers(task, images, outputs, targets)
    if (val := pool.splits.val) is not None:
        images, outputs, targets = _held_out(search, val)
        found |= {"n": len(images), **_figures(task, outputs, targets)}
        found |= {"acc1_interval": wilson_interval(found["acc1"], len(images))} if "acc1" in found else {}
        if task.label_kind == "classes":
            found["confidence"] = 100 * float(np.mean(task.predict(outputs)["probability"]))
        writers = _writers(task, images, outputs, targets)
    return found | {"left_out": list(search.encoder.unreadable)}, writers


def _figures(task: Task, outputs: Tensor, targets: Tensor) -> dict[str, Any]:
    figures = task.figures(outputs, targets)
    return figures | {str(name): float(figures[name]) for name in task.metrics if name in figures}


def _held_out(search: Search, val: ImageSet) -> tuple[ImageSet, Tensor, Tensor]:
    """By the model's parts, whose features are cached. Nothing has been chosen on these images."""
    features, splits, before = search.features, search.encoder.pool.splits, len(search.encoder.unreadable)
    readable, parts = features.of_others(val, splits.digests_of(val), search.progress.counter("scoring", len(val)))
    check_unreadable(list(search.encoder.unreadable)[before:], len(val), search.encoder.options.max_unreadable)
    joint = torch.from_numpy(FeatureSpace(parts, [view.weight for view in features.used], anchors=0).features)
    weights, images = torch.from_numpy(search.weights), val.subset(readable)
    logits = torch.cat(
        [kernel_basis(rows, search.space.anchors) @ weights[:-1] + weights[-1] for rows in joint.split(4096)]
    )
    targets = torch.as_tensor(images.labels)
    return images, search.encoder.pool.task.condense(logits, targets), targets


def _weakest(figures: dict[str, Any], metric: str) -> dict[str, float]:
    by_name = figures.get("per_class") or figures.get("per_target") or {}
    scores = {name: each[metric] for name, each in by_name.items() if each.get("n", 1) and each[metric] is not None}
    weakest = sorted(scores, key=scores.__getitem__)[: min(_LISTED, len(scores) - 1)]
    return {name: scores[name] for name in weakest if scores[name] < max(scores.values())}


def _doubtful(task: Task, images: ImageSet, outputs: Tensor, targets: Tensor) -> list[dict[str, Any]]:
    """Labels that a head which never saw them firmly contradicts, the worst first."""
    badness = task.mistakes(outputs, targets)
    assert badness is not None
    limit = {"classes": _SURE, "sets": np.log(_SURE / (1 - _SURE)), "values": 6 * badness.median()}[task.label_kind]
    rows = badness.argsort(descending=True, stable=True)[: int((badness > limit).sum())]
    truth, predicted = task.truth(targets[rows]), task.predict(outputs[rows])
    columns = {"path": list(map(images.name, rows.tolist())), **truth}
    columns |= {"predicted" if name == "label" else name: cells for name, cells in predicted.items()}
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _writers(task: Task, images: ImageSet, outputs: Tensor, targets: Tensor) -> Writers:
    rows = task.table(list(map(images.name, range(len(images)))), outputs, targets)
    worst = task.worst(outputs, targets) or {}
    sheet = partial(mistakes_sheet, images, list(worst), list(worst.values()))
    pictures = task.pictures(outputs, targets) | {"mistakes": sheet}
    writers: Writers = {f"{name}.png": partial(_draw, draw) for name, draw in pictures.items()}
    return writers | {PREDICTIONS: partial(write_csv, rows=rows)}


def _draw(draw: Callable[[], Any], file: Path) -> None:
    write_picture(file, draw())


def summary(results: dict[str, Any]) -> str:
    folder, expected, views = results["output_dir"], results["estimate"], results["views"]
    networks = list(dict.fromkeys(name.removeprefix(LAST_LAYER) for name in views))
    lines = [f"Best: {results['method']}, on {_listed(networks, 6)}."]
    name, unit = ("accuracy", "%") if expected["metric"] == "acc1" else (expected["metric"], "")
    if expected["value"] is None:
        lines.append("Its score is unknown: no label could be held out, since no class has two in different groups.")
    else:
        value, low, high = (f"{expected[key]:.3g}{unit}" for key in ("value", "low", "high"))
        interval = f"90% interval {low} to {high}, from {expected['n']:,} labels"
        lines.append(f"Expected {name} on images like these: {value} ({interval}).")
    if expected["metric"] in results:
        interval = " (95% interval {:.3g}% to {:.3g}%)".format(*results["acc1_interval"]) if unit else ""
        lines.append(f"On the {results['n']:,} held-out images: {results[expected['metric']]:.4g}{unit}{interval}.")
    if weakest := results.get("weakest"):
        lines.append(f"Weakest: {', '.join(f'{name} ({score:.3g}{unit})' for name, score in weakest.items())}.")
    if untested := results.get("untested_classes"):
        lines.append(f"Too few labels to test: {_listed(untested)}.")
    if doubtful := results.get("doubtful_labels"):
        lines.append(f"{len(doubtful):,} label(s) look wrong: {_listed([_doubt(each) for each in doubtful])}.")
    lines += [f"Note: {note}." for note in results["notes"]]
    if results["left_out"]:
        lines.append(
            f"{len(results['left_out']):,} image(s) cannot be read, and are left out: {results['left_out'][0]}."
        )
    lines += [f"Next: {_advice(results)}", f"Details: {folder}/results.json"]
    return "\n".join(map(printable, lines))


def _doubt(entry: dict[str, Any]) -> str:
    guess = next(value for name, value in entry.items() if name.startswith("predicted"))
    return f"{entry['path']} (predicted: {guess or 'none'})"


def _listed(names: list[str], most: int = _LISTED) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def _advice(results: dict[str, Any]) -> str:
    steps = ["check those labels"] if results.get("doubtful_labels") else []
    if results["images"] > results["labels"] and results["labels"] < MANY_LABELS and results["data_path"]:
        steps.append(f"label more, with `suggest --data_path {shlex.quote(results['data_path'])} --output more.csv`")
    if results["unused_images"] > results["images"] / 2:
        steps.append(f"give more --minutes, since {results['unused_images']:,} images went unused")
    use = f"`predict --checkpoint {shlex.quote(results['output_dir'])} --input FOLDER --output answers.csv`"
    return f"use it with {use}." + f" For a better one, {'; '.join(steps)}." * bool(steps)
