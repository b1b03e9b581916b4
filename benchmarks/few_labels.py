"""Plays a user of `suggest` and `fit` on data whose labels are known. Run it again to continue.

python -m benchmarks.few_labels --data_path eurosat --labels suggested --count 40 --output_dir study
"""

import json
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from data_pipeline.image_set import ImageSet
from data_pipeline.loading.in_memory import in_memory
from data_pipeline.opening import open_splits
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Purpose
from data_pipeline.splits.selection import balanced_indices
from recipes.few_labels.options import METHODS, PUBLIC
from util.cli import exit_with
from util.config import parse_options
from util.options import option
from vision_recipes import api

Pixels = tuple[np.ndarray, np.ndarray]  # with their labels
_SHOWN = ("acc1", "estimate", "width", "covers", "confidence", "minutes")


@dataclass(frozen=True)
class FewLabelsStudy:
    """Hide all but a few labels of small images, and score a model on the data's held-out split."""

    data_path: str | None = option(None, "images of up to 64 pixels, with a held-out split; unset: the built-in sample")
    output_dir: str = option("", "keeps the arrays and each draw's result", required=True)
    model: Literal["fit", "probe", "fastnet"] = option("fit", "probe is of DINOv2-small's last layer, at 84 pixels")
    labels: Literal["balanced", "random", "suggested"] = option("balanced", "how the labelled images are chosen")
    count: int = option(100, "labels", low=2)
    seeds: tuple[int, ...] = option((0, 1, 2), "one for each draw of labels", low=0)
    imbalance: float = option(1.0, "thin both splits, until the largest class is this many times the smallest", low=1)
    minutes: float = option(15.0, "as in fit", above=0)
    public: tuple[str, ...] = option(PUBLIC, "as in fit")
    methods: tuple[str, ...] = option(METHODS, "as in fit")


def thinned(images: ImageSet, imbalance: float) -> Pixels:
    """The classes' sizes fall geometrically, in a fixed random order."""
    pixels, labels = in_memory(images)[0].pixels.numpy(), np.asarray(images.labels)
    generator, classes = np.random.default_rng(1), labels.max() + 1
    shares = imbalance ** (-generator.permutation(classes) / (classes - 1))
    is_kept = generator.random(len(labels)) < shares[labels]
    return pixels[is_kept], labels[is_kept]


def chosen(options: FewLabelsStudy, train: Pixels, folder: Path, seed: int) -> np.ndarray:
    if options.labels == "balanced":
        return balanced_indices(train[1], options.count, seed)
    if options.labels == "random":
        return np.random.default_rng(seed).permutation(len(train[1]))[: options.count]
    if not (file := folder / f"suggested {options.count} by {len(options.public)} networks, {seed}.npy").exists():
        names = api.suggest(folder / "unlabelled.npy", count=options.count, seed=seed, public=options.public)
        np.save(file, [int(name.rpartition("[")[2].removesuffix("]")) for name in names])
    return np.load(file)


def fastnet(
    data: Path, val: Path, train: Pixels, rows: np.ndarray, folder: Path, seed: int, minutes: float
) -> dict[str, Any]:
    """Its rate and length are tuned once, for `minutes`, on 1,000 training images that the first draw left out."""

    def run(val: Path, lr: float, epochs: int) -> dict[str, Any]:
        schedule: dict[str, Any] = {"lr": lr, "epochs": epochs, "eval_interval": epochs, "batch_size": len(rows) // 2}
        with tempfile.TemporaryDirectory() as output:
            return api.cifar(data, val_data=val, config="quickstart", seed=seed, output_dir=output, **schedule)

    if not (file := folder / "fastnet.json").exists():
        others = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(len(train[1])), rows))[:1000]
        np.savez(held_out := data.with_name("held_out.npz"), x=train[0][others], y=train[1][others])
        tried: dict[tuple[int, int], dict[str, Any]] = {}  # by the doublings of the rate and of the length
        waiting = [(0, 0)]
        while sum(found["seconds"] for found in tried.values()) < 60 * minutes:
            rate, length = waiting[0]
            tried[rate, length] = run(held_out, 0.18 * 2**rate, round(100 * 2**length))
            ranked = sorted(tried, key=lambda each: -tried[each]["acc1"])
            around = [(r + dr, n + dn) for r, n in ranked for dr, dn in ((1, 0), (-1, 0), (0, 1), (0, -1))]
            waiting = [each for each in around if each not in tried]
        kept = [(found["acc1"], 0.18 * 2**r, round(100 * 2**n), found["seconds"]) for (r, n), found in tried.items()]
        file.write_text(json.dumps(kept))
    return run(val, *max(json.loads(file.read_text()))[1:3])


def draw(options: FewLabelsStudy, train: Pixels, folder: Path, seed: int) -> dict[str, Any]:
    rows, labels, val = chosen(options, train, folder, seed), np.full(len(train[1]), -1), folder / "test.npz"
    labels[rows] = train[1][rows]
    with tempfile.TemporaryDirectory() as scratch, np.load(val) as test:
        np.savez(data := Path(scratch, "train.npz"), x=train[0], y=labels)
        is_known = np.isin(test["y"], labels)
        if not is_known.all():  # a class that got no label counts as wrong
            np.savez(val := Path(scratch, "test.npz"), x=test["x"][is_known], y=test["y"][is_known])
        common: dict[str, Any] = {"val_data": val, "seed": seed, "output_dir": f"{scratch}/run", "precision": "fp32"}
        if options.model == "fit":
            found = api.fit(data, public=options.public, methods=options.methods, minutes=options.minutes, **common)
        elif options.model == "probe":
            found = api.linprobe(data, config="few_labels", finetune=PUBLIC[0], input_size=84, **common)
        else:
            found = fastnet(data, val, train, rows, folder, seed, options.minutes)
    result = {"acc1": found["acc1"] * is_known.mean(), "minutes": found["seconds"] / 60, "hardware": found["hardware"]}
    if expected := found.get("estimate"):
        result |= {"estimate": expected["value"], "width": expected["high"] - expected["low"], "views": found["views"]}
        result |= {"covers": float(expected["low"] <= result["acc1"] <= expected["high"])}
        result |= {"confidence": found["confidence"], "method": found["method"]}
    return result


def main(argv: Sequence[object] | None = None) -> list[dict[str, Any]]:
    options = parse_options(FewLabelsStudy, argv)
    splits = open_splits(SourceOptions(data_path=options.data_path), Purpose("classes"))
    folder = Path(options.output_dir, f"{Path(splits.description).name}, imbalance {options.imbalance:g}")
    train = thinned(splits.train, options.imbalance)
    if not (folder / "test.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "unlabelled.npy", train[0])
        pixels, labels = thinned(splits.held_out, options.imbalance)
        np.savez(folder / "test.npz", x=pixels, y=labels)
    name = f"{options.model}, {options.count} {options.labels}, {len(options.public)} networks"
    name += f", {'+'.join(options.methods)}" + f", {options.minutes:g} minutes" * (options.minutes != 15)
    results = []
    for seed in options.seeds:
        if not (file := folder / f"{name}, {seed}.json").exists():
            file.write_text(json.dumps(draw(options, train, folder, seed)))
        results.append(json.loads(file.read_text()))
    print(f"{folder.name}: {name}, {len(results)} draws")
    for key in (key for key in _SHOWN if key in results[0]):
        values = [each[key] for each in results]
        print(f"  {key}: {statistics.fmean(values):.2f}" + (f" ± {statistics.stdev(values):.2f}" if values[1:] else ""))
    return results


if __name__ == "__main__":
    exit_with(main)
