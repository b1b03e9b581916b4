import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from evaluation.plots import History, plot_curves
from util.config import parse_options
from util.errors import UsageError
from util.files import write_csv, write_picture
from util.options import option

FIGURES: tuple[str, ...] = ("val_loss", "probe_acc1", "acc1", "acc1_flips", "ema_acc1", "f1", "loss")
FIGURES += ("fid", "inception_score", "dinov2_distance", "pixel_distance", "steps", "images_per_second")
Row = dict[str, Any]


@dataclass(frozen=True)
class CompareOptions:
    """Show the options in which runs differ, their results as mean and spread over seeds, and their curves."""

    runs: tuple[str, ...] = option((), "run folders, or folders of them", required=True, positional=True)
    output: str = option("comparison.png", "where the curves go; the table goes beside it, as .csv")


@dataclass(frozen=True)
class Finished:
    options: dict[str, Any]
    results: dict[str, Any]
    history: History


def read_runs(paths: Sequence[str | Path]) -> list[Finished]:
    folders: dict[Path, None] = {}
    for path in map(Path, paths):
        found = [path / "config.yaml"] if (path / "config.yaml").exists() else sorted(path.glob("*/config.yaml"))
        if not found:
            raise UsageError(f"{path} is not a run's folder, and holds none")
        folders |= dict.fromkeys(config.parent.resolve() for config in found)
    runs = []
    for folder in folders:
        if not (folder / "results.json").exists():
            print(f"left out, since it has not finished: {folder}")
            continue
        try:
            options = yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))
            history = [json.loads(line) for line in (folder / "log.txt").read_text().splitlines()]
            runs.append(Finished(options, json.loads((folder / "results.json").read_text()), history))
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise UsageError(f"cannot read the run in {folder}: {error}") from None
    if not runs:
        raise UsageError("none of these runs has finished")
    return runs


def compare(paths: Sequence[str | Path], picture: Path) -> list[Row]:
    """A row for each set of options. A figure `x` has its mean there, and `x_std` its sample deviation."""
    runs = read_runs(paths)
    names = dict.fromkeys(name for run in runs for name in run.options if name != "seed")
    differing = [name for name in names if len({repr(run.options.get(name)) for run in runs}) > 1]
    groups: dict[str, list[Finished]] = defaultdict(list)
    for run in runs:
        groups[", ".join(f"{name}={run.options.get(name)}" for name in differing) or "all runs"].append(run)

    figures = [name for name in FIGURES if any(run.results.get(name) is not None for run in runs)]
    rows, lines = [], [[*differing, "seeds", *figures]]
    for members in groups.values():
        row = {name: members[0].options.get(name) for name in differing} | {"seeds": len(members)}
        cells = [str(value) for value in row.values()]
        for name in figures:
            values = [run.results[name] for run in members if run.results.get(name) is not None]
            mean, spread = (
                statistics.fmean(values) if values else None,
                statistics.stdev(values) if values[1:] else None,
            )
            row |= {name: mean, f"{name}_std": spread}
            cells.append("-" if mean is None else f"{mean:.4g}" + ("" if spread is None else f" ± {spread:.2g}"))
        rows.append(row)
        lines.append(cells)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for cells in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip())

    write_csv(picture.with_suffix(".csv"), [list(rows[0]), *(list(row.values()) for row in rows)])
    write_picture(
        picture, plot_curves({label[:120]: [run.history for run in group] for label, group in groups.items()})
    )
    print(f"wrote {picture} and {picture.with_suffix('.csv')}")
    return rows


def main(argv: Sequence[object] | None = None) -> list[Row]:
    options = parse_options(CompareOptions, argv)
    if not options.output.lower().endswith(".png"):
        raise UsageError(f"--output must end in .png, and is {options.output}")
    return compare(options.runs, Path(options.output))
