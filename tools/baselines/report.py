"""How `baselines` ends: a table, a plot and a sentence."""

import csv
import io
import shlex
import statistics
from typing import Any

import numpy as np

from evaluation.metric import Metric
from evaluation.plots import plot_scores
from tools.baselines.experiment import TIME_TOLERANCE, Experiment, duration, seconds_of
from tools.baselines.methods import Method
from tools.baselines.significance import ROLES, Scores, conclude, sentence
from tools.compare import print_table
from tools.runs import RunRecord
from util.files import to_json, write_csv, write_picture, write_text
from util.storage import is_file, read_text, reading
from util.text import printable


def report(experiment: Experiment, metric: Metric, held_out: int) -> dict[str, Any]:
    methods, notes = sorted(experiment.methods, key=lambda each: ROLES.index(each.role)), list(experiment.notes)
    scores = {
        count: [_scores(experiment, each, count, metric, notes) for each in methods] for count in experiment.counts
    }
    conclusions = {count: conclude(found, metric) for count, found in scores.items()}
    listed = [each for found in scores.values() for each in found]
    rows = [_row(each, metric) for each in listed]
    results: dict[str, Any] = {
        "sentence": sentence(list(conclusions.values())),
        "answers": {str(count): answer for count, (answer, _) in conclusions.items()},
        "use": _best(experiment, methods, scores[experiment.counts[-1]], metric),
        "rows": rows,
        "notes": notes,
        "output_dir": str(experiment.folder),
    }
    panels = {
        f"{count:,} labels": [(each.name, list(each.by_seed.values()), ROLES.index(each.role)) for each in found]
        for count, found in scores.items()
    }
    axis = f"{metric} ({'higher' if metric.higher_is_better else 'lower'} is better): each seed, and their mean"
    experiment.write("baselines.csv", lambda file: write_csv(file, [list(rows[0]), *(list(r.values()) for r in rows)]))
    experiment.write("baselines.png", lambda file: write_picture(file, plot_scores(panels, axis)))
    experiment.write("baselines.json", lambda file: write_text(file, to_json(results, indent=2)))

    print()
    print_table(
        {
            "labels": [f"{each.labels:,}" for each in listed],
            "model": [printable(each.name) for each in listed],
            "seeds": [str(len(each.by_seed)) for each in listed],
            metric: [_cell(each) for each in listed],
            "n": [f"{held_out:,}"] * len(listed),
            "time": ["-" if each.seconds is None else duration(each.seconds) for each in listed],
        }
    )
    lines = [f"note: {note}" for note in notes] + [f"wrote baselines.csv, .png and .json in {experiment.folder}", ""]
    if use := results["use"]:
        checkpoint = shlex.quote(use["checkpoint"])
        lines.append(f"Use {use['model']}, which reaches {metric} {use[metric]:.3g}: --checkpoint {checkpoint}")
    print(*map(printable, [*lines, results["sentence"]]), sep="\n")
    return results


def _best(experiment: Experiment, methods: list[Method], scores: list[Scores], metric: Metric) -> dict[str, Any] | None:
    """With the most labels. Its first seed's run stands for it, since the best seed's score is partly luck."""
    finished = [pair for pair in zip(methods, scores, strict=True) if pair[1].by_seed]
    if not finished:
        return None
    method, best = (max if metric.higher_is_better else min)(finished, key=lambda pair: pair[1].mean)
    folder = experiment.result(method, best.labels, next(iter(best.by_seed))).folder
    return {"model": best.name, str(metric): best.mean, "checkpoint": str(folder)}


def _scores(experiment: Experiment, method: Method, labels: int, metric: Metric, notes: list[str]) -> Scores:
    runs = {seed: experiment.result(method, labels, seed) for seed in experiment.seeds}
    for seed, run in runs.items():
        if metric not in run.metrics:
            notes.append(
                f"{method.name} has no {metric} with {labels:,} labels and seed {seed}: {run.error or run.status}"
            )
    runs = {seed: run for seed, run in runs.items() if metric in run.metrics}
    seconds, caveat = _seconds(experiment, method, labels), method.caveat
    if pretrained := method.control_for:
        budget = _seconds(experiment, pretrained, labels)
        if budget is None:
            caveat = f"the time behind {pretrained.name} is unknown"
        elif seconds and seconds < TIME_TOLERANCE[0] * budget:
            caveat = f"{method.name} had {duration(seconds)} against {duration(budget)}"
        elif experiment.other_hardware(pretrained):
            caveat = f"{pretrained.name} was pretrained on other hardware"
    by_seed = {seed: run.metrics[metric] for seed, run in runs.items()}
    hits = {seed: _hits(run) for seed, run in runs.items()} if metric == "acc1" else {}
    return Scores(method.name, method.role, labels, by_seed, seconds, hits, caveat)


def _seconds(experiment: Experiment, method: Method, labels: int) -> float | None:
    """Of one run. A checkpoint's include its pretraining."""
    taken = [seconds for seed in experiment.seeds if (seconds := seconds_of(experiment.result(method, labels, seed)))]
    if not taken or (method.role == "checkpoint" and method.spent is None):
        return None
    return statistics.fmean(taken) + sum((method.spent or {}).values())


def _hits(run: RunRecord) -> np.ndarray:
    with reading(file := run.folder / "predictions.csv"):
        rows = csv.DictReader(io.StringIO(read_text(file) if is_file(file) else "", newline=""))
        return np.array([row["truth"] == row["label"] for row in rows if "truth" in row])


def _row(scores: Scores, metric: Metric) -> dict[str, Any]:
    row: dict[str, Any] = {"labels": scores.labels, "model": scores.name, "role": scores.role}
    row |= {str(metric): scores.mean if scores.by_seed else None, f"{metric}_std": scores.deviation}
    return row | {"seeds": len(scores.by_seed), "seconds": scores.seconds and round(scores.seconds, 1)}


def _cell(scores: Scores) -> str:
    if not scores.by_seed:
        return "-"
    return f"{scores.mean:.4g}" + ("" if scores.deviation is None else f" ± {scores.deviation:.2g}")
