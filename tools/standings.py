"""How `baselines` ends: a table, a plot and a sentence."""

import csv
import io
import statistics
from typing import Any

import numpy as np

from evaluation.lettering import printable
from evaluation.metric import Metric
from evaluation.plots import plot_scores
from tools.compare import print_table
from tools.contenders import Contender
from tools.contest import EQUAL, Contest, duration, seconds_of
from tools.runs import Finished
from tools.verdict import ROLES, Scores, judge, sentence
from util.config_files import reading
from util.files import to_json, write_csv, write_picture, write_text


def report(contest: Contest, metric: Metric) -> dict[str, Any]:
    contenders, notes = sorted(contest.contenders, key=lambda each: ROLES.index(each.role)), list(contest.notes)
    scores = {count: [_scores(contest, each, count, metric, notes) for each in contenders] for count in contest.counts}
    judged = {count: judge(found, metric) for count, found in scores.items()}
    listed = [each for found in scores.values() for each in found]
    rows = [_row(each, metric) for each in listed]
    results: dict[str, Any] = {
        "sentence": sentence(list(judged.values())),
        "answers": {str(count): answer for count, (answer, _) in judged.items()},
        "rows": rows,
        "notes": notes,
        "output_dir": str(contest.folder),
    }
    panels = {
        f"{count:,} labels": [(each.name, list(each.by_seed.values()), ROLES.index(each.role)) for each in found]
        for count, found in scores.items()
    }
    axis = f"{metric} ({'higher' if metric.higher_is_better else 'lower'} is better): each seed, and their mean"
    contest.write("baselines.csv", lambda file: write_csv(file, [list(rows[0]), *(list(r.values()) for r in rows)]))
    contest.write("baselines.png", lambda file: write_picture(file, plot_scores(panels, axis)))
    contest.write("baselines.json", lambda file: write_text(file, to_json(results, indent=2)))

    print()
    print_table(
        {
            "labels": [f"{each.labels:,}" for each in listed],
            "model": [printable(each.name) for each in listed],
            "seeds": [str(len(each.by_seed)) for each in listed],
            metric: [_cell(each) for each in listed],
            "time": ["-" if each.seconds is None else duration(each.seconds) for each in listed],
        }
    )
    lines = [f"note: {note}" for note in notes] + [f"wrote baselines.csv, .png and .json in {contest.folder}", ""]
    print(*map(printable, [*lines, results["sentence"]]), sep="\n")
    return results


def _scores(contest: Contest, contender: Contender, labels: int, metric: Metric, notes: list[str]) -> Scores:
    runs = {seed: contest.result(contender, labels, seed) for seed in contest.seeds}
    for seed, run in runs.items():
        if metric not in run.figures:
            notes.append(
                f"{contender.name} has no {metric} with {labels:,} labels and seed {seed}: {run.error or run.status}"
            )
    runs = {seed: run for seed, run in runs.items() if metric in run.figures}
    seconds, doubt = _seconds(contest, contender, labels), contender.doubt
    if rival := contender.rival:
        due = _seconds(contest, rival, labels)
        if due is None:
            doubt = f"the time behind {rival.name} is unknown"
        elif seconds and seconds < EQUAL[0] * due:
            doubt = f"{contender.name} had {duration(seconds)} against {duration(due)}"
        elif contest.other_hardware(rival):
            doubt = f"{rival.name} was pretrained on other hardware"
    by_seed = {seed: run.figures[metric] for seed, run in runs.items()}
    hits = {seed: _hits(run) for seed, run in runs.items()} if metric == "acc1" else {}
    return Scores(contender.name, contender.role, labels, by_seed, seconds, hits, doubt, contender.is_void)


def _seconds(contest: Contest, contender: Contender, labels: int) -> float | None:
    """Of one run. A checkpoint's include its pretraining."""
    taken = [seconds for seed in contest.seeds if (seconds := seconds_of(contest.result(contender, labels, seed)))]
    if not taken or (contender.role == "checkpoint" and contender.spent is None):
        return None
    return statistics.fmean(taken) + sum((contender.spent or {}).values())


def _hits(run: Finished) -> np.ndarray:
    with reading(file := run.folder / "predictions.csv"):
        rows = csv.DictReader(io.StringIO(file.read_text() if file.is_file() else "", newline=""))
        return np.array([row["truth"] == row["label"] for row in rows if "truth" in row])


def _row(scores: Scores, metric: Metric) -> dict[str, Any]:
    row: dict[str, Any] = {"labels": scores.labels, "model": scores.name, "role": scores.role}
    row |= {str(metric): scores.mean if scores.by_seed else None, f"{metric}_std": scores.deviation}
    return row | {"seeds": len(scores.by_seed), "seconds": scores.seconds and round(scores.seconds, 1)}


def _cell(scores: Scores) -> str:
    if not scores.by_seed:
        return "-"
    return f"{scores.mean:.4g}" + ("" if scores.deviation is None else f" ± {scores.deviation:.2g}")
