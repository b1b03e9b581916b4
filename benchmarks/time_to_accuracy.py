"""Fine-tuned accuracy against pretraining time, for five recipes, on the built-in sample. See docs/performance.md.

    python -m benchmarks.time_to_accuracy --output_dir study

It takes hours. Started again, it continues. Steps are timed at its end, and only that needs an idle machine.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

from matplotlib.figure import Figure

import main_finetune
import main_pretrain
from benchmarks import ours
from benchmarks.timing import Device, Variant, time_in_turns
from util.cli import exit_with
from util.config import parse_options
from util.errors import UsageError, did_you_mean
from util.files import replacing, to_json, write_text
from util.options import option


@dataclass(frozen=True)
class Arm:
    label: str
    flags: str
    # Each point of a curve is a run with a whole schedule: a checkpoint from halfway would be at a disadvantage.
    epochs: tuple[int, ...]
    stages: tuple[int, ...] = ()


ARMS = {
    "exact": Arm("Exact MAE", "--lr 4e-3", (8, 20, 40)),
    "shallow": Arm("One decoder block", "--decoder_depth 1 --lr 1e-3", (10, 24)),
    "cross": Arm("CrossMAE's decoder", "--cross_decoder --pred_share 0.33 --lr 2e-3", (12, 24)),
    "fast": Arm("One decoder block, in stages", "--decoder_depth 1 --lr 2e-3", (14, 30), stages=(16, 20)),
    "fastest": Arm(
        "The same, with Muon and HOG",
        "--decoder_depth 1 --lr 4e-3 --optimizer muon --target hog",
        (12,),
        (16, 20),
    ),
}
POINTS = {f"{name}-{epochs}": (arm, epochs) for name, arm in ARMS.items() for epochs in arm.epochs}
LABELS, TIMED_STEPS, ROUNDS = 1000, 10, 15


@dataclass(frozen=True)
class StudyOptions:
    """Measure fine-tuned accuracy against pretraining time."""

    output_dir: str = option("", "for the runs, results.json and curves.png", required=True)
    seeds: tuple[int, ...] = option((0, 1, 2), "the shortest of a recipe's several runs takes only the first", low=0)
    only: tuple[str, ...] = option((), f"train these points and report nothing, of: {', '.join(POINTS)}")
    race: tuple[str, ...] = option((), "train nothing, and compare these points' times with the first one's")


def accuracy_and_steps(folder: Path, point: str, seed: int) -> tuple[float, int]:
    (arm, epochs), pretrained = POINTS[point], folder / f"{point}-seed{seed}"
    common = ["--seed", seed, "--eval_interval", 1000, "--device", "cpu", "--precision", "fp32"]
    schedule = ["--epochs", epochs, "--warmup_epochs", epochs / 10]
    steps = _finished(main_pretrain, [*flags_of(arm, arm.stages), *schedule, *common], pretrained)["steps"]
    labelled = ["--finetune", pretrained, "--train_images", LABELS, *common]
    return _finished(main_finetune, labelled, folder / f"{pretrained.name}-finetuned")["acc1"], steps


def flags_of(arm: Arm, stages: Sequence[int]) -> list[object]:
    return ["--config", "sample_exact", *arm.flags.split(), *(["--stage_sizes", *stages] if stages else [])]


def _finished(recipe: Any, flags: list[object], folder: Path) -> dict[str, Any]:
    if (folder / "results.json").exists():
        return json.loads((folder / "results.json").read_text())
    return recipe.main([*flags, "--resume", "auto", "--output_dir", folder])


def seconds_a_step(arms: Sequence[Arm] = tuple(ARMS.values())) -> dict[Arm, float]:
    """An arm's stages are equally long, so its step is the mean of theirs. A timed run stays in its first stage."""
    timed = [(arm, stage) for arm in arms for stage in (*((size,) for size in arm.stages), ())]
    variants = [Variant(arm.label, partial(ours.pretrain, flags=flags_of(arm, stage))) for arm, stage in timed]
    timings = time_in_turns(variants, Device("cpu", False, "fp32"), TIMED_STEPS, ROUNDS)
    seconds = [(arm, median(timing.rounds) / TIMED_STEPS) for (arm, _), timing in zip(timed, timings, strict=True)]
    return {arm: mean(taken for owner, taken in seconds if owner is arm) for arm in arms}


def _timed(points: Sequence[str]) -> list[dict[str, Any]]:
    """All have one batch size, and so equally many steps in an epoch."""
    pace = seconds_a_step(list(dict.fromkeys(POINTS[point][0] for point in points)))
    costs = {point: POINTS[point][1] * pace[POINTS[point][0]] for point in points}
    for point, cost in costs.items():
        print(f"{point}: {1000 * pace[POINTS[point][0]]:.1f} ms a step, {cost / costs[points[0]]:.3f} of the time")
    return [{"point": point, "share": cost / costs[points[0]]} for point, cost in costs.items()]


def plot(rows: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for label in (arm.label for arm in ARMS.values()):
        own = [row for row in rows if row["arm"] == label]
        [line] = axes.plot([row["minutes"] for row in own], [mean(row["acc1"]) for row in own], "o-", label=label)
        for row in own:
            axes.plot([row["minutes"]] * len(row["acc1"]), row["acc1"], "_", color=line.get_color())
    axes.set(xlabel="Pretraining, minutes", ylabel=f"Top-1 with {LABELS:,} labels, % (dashes: seeds)", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def main(argv: Sequence[object] | None = None) -> list[dict[str, Any]]:
    options = parse_options(StudyOptions, argv)
    folder = Path(options.output_dir)
    if unknown := sorted({*options.only, *options.race} - POINTS.keys()):
        raise UsageError(f'there is no point named "{unknown[0]}".{did_you_mean(unknown[0], POINTS)}')
    if options.race:
        return _timed(options.race)
    runs = {}
    for point in options.only or POINTS:
        arm, epochs = POINTS[point]
        seeds = options.seeds[:1] if epochs == min(arm.epochs) < max(arm.epochs) else options.seeds
        runs[point] = [accuracy_and_steps(folder, point, seed) for seed in seeds]
    if options.only:
        return []
    pace, rows = seconds_a_step(), []
    print("| Recipe | Epochs | ms a step | Minutes | Top-1 by seed | Mean |\n|---|---|---|---|---|---|")
    for point, (arm, epochs) in POINTS.items():
        scores, minutes = [score for score, _ in runs[point]], runs[point][0][1] * pace[arm] / 60
        rows.append({"arm": arm.label, "epochs": epochs, "minutes": minutes, "acc1": scores})
        cost, each = f"{epochs} | {1000 * pace[arm]:.1f} | {minutes:.1f}", ", ".join(f"{s:.2f}" for s in scores)
        print(f"| {arm.label} | {cost} | {each} | {mean(scores):.2f} |")
    write_text(folder / "results.json", to_json(rows, indent=2))
    with replacing(folder / "curves.png") as file:
        plot(rows).savefig(file, dpi=110)
    return rows


if __name__ == "__main__":
    exit_with(main)
