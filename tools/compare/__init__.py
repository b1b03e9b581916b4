"""The `compare` command: a table and curves of several runs."""

import re
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from upath import UPath

from evaluation.plots import CURVES, MAX_LINES, plot_curves
from models.formats.remote import as_path
from tools.compare.pooling import Member, pool
from tools.runs import RunRecord, find_runs, read_run
from util.config import parse_options
from util.errors import UsageError
from util.files import write_csv, write_picture
from util.options import option
from util.outputs import OutputFiles, OutputOptions
from util.storage import writing
from util.text import printable

# These come first, and then every other number that a run reports.
METRICS: tuple[str, ...] = ("val_loss", "probe_acc1", "acc1", "acc1_flips", "ema_acc1", "f1", "loss", "miou")
METRICS += ("fid", "inception_score", "dinov2_distance", "pixel_distance", "n", "steps", "images_per_second")
_NOT_DRAWN = re.compile(r"epoch|partial|xla_compiles|(ema_)?(acc5|precision|recall)(_flips)?")
Row = dict[str, Any]


@dataclass(frozen=True)
class CompareOptions(OutputOptions):
    """Show the options in which runs differ, their results as mean and spread over seeds, and their curves."""

    example = "compare output_dir/rates"
    main_options = "runs output overwrite"

    runs: tuple[str, ...] = option((), "run folders, or folders of them", required=True, positional=True)
    output: str = option("comparison.png", "where the curves go; the table goes beside it, as .csv")


def _with_results(runs: list[RunRecord]) -> list[RunRecord]:
    for run in runs:
        if not run.results:
            how = "it has not finished" if run.status == "unfinished" else f"it {run.status}"
            print(printable(f"no metrics, since {how}: {run.folder}" + (f": {run.error}" if run.error else "")))
    if not any(run.results for run in runs):
        raise UsageError("none of these runs has finished")
    return [run for run in runs if run.results]


def checked_outputs(picture: UPath, overwrite: bool, runs: Sequence[UPath] = ()) -> OutputFiles:
    outputs = OutputFiles("compare", overwrite, tuple(runs))
    outputs.check([picture, picture.parent / f"{picture.stem}.csv"])
    return outputs


def compare(paths: Sequence[str | UPath], picture: UPath, overwrite: bool) -> list[Row]:
    """A row for each set of options. A metric `x` has its mean there, and `x_std` its sample deviation.

    Runs without results have rows in the table, but not in what is returned.
    """
    runs = [read_run(folder) for folder in find_runs(paths)]
    outputs = checked_outputs(picture, overwrite, [run.folder for run in runs])
    reported = dict.fromkeys(name for run in _with_results(runs) for name in run.metrics)
    groups = pool(runs)
    differing = _differing(groups)
    metrics = [name for name in dict.fromkeys([*METRICS, *reported]) if name in reported]
    metrics = [name for name in metrics if name not in (*differing, "devices")]
    rows = [_row(group, differing, metrics) for group in groups]

    marks = ["status"] if any(row["status"] != "finished" for row in rows) else []
    counts = ["seeds", "runs"] if any(row["runs"] != row["seeds"] for row in rows) else ["seeds"]
    columns = {name: [_shown(name, row[name]) for row in rows] for name in (*differing, *marks, *counts)}
    print_table(columns | {name: [_metric_cell(group, name) for group in groups] for name in metrics})
    if "scored_on" in differing:
        print("rows that differ in scored_on were not scored on the same images, or did not record them")

    curves = {}
    for index, group in enumerate(groups):
        if histories := [member.run.history for member in group if member.run.history]:
            label = ", ".join(
                f"{name}={columns[name][index]}" for name in (*differing, *marks) if rows[index][name] is not None
            )
            curves[f"{index + 1}: {label or 'all runs'}"] = histories
    _write(rows, curves, picture, outputs)
    return [row for row, group in zip(rows, groups, strict=True) if group[0].run.results]


def _differing(groups: list[list[Member]]) -> list[str]:
    """Settings that differ among the groups which have them. Where a run kept no options, its folder stands in."""
    values = defaultdict(set)
    for group in groups:
        for name in group[0].settings:
            values[name].add((group[0].identity.get(name), repr(_setting(group, name))))
    evaluations = [group[0] for group in groups if group[0].run.options.get("eval") and group[0].run.recipe]
    for name, found in values.items():  # these list only what is not a default
        if any(name in member.settings for member in evaluations):
            found.update((None, "None") for member in evaluations if name not in member.settings)
    differing = [name for name, found in values.items() if len(found) > 1 or name == "folder"]
    return [name for name in differing if name != "label_digest" or "image_digest" not in differing]


def _setting(group: list[Member], name: str) -> Any:
    """The members share it, but for each seed's own weights."""
    values = sorted({repr(member.settings.get(name)): member.settings.get(name) for member in group}.items())
    return f"{values[0][1]} and {len(values) - 1} more" if values[1:] else values[0][1]


def _by_seed(group: list[Member], metric: str) -> list[float]:
    """A seed that was run twice counts once."""
    values = defaultdict(list)
    for member in group:
        if (value := member.run.metrics.get(metric)) is not None:
            values[member.seed].append(value)
    return [statistics.fmean(repeats) for repeats in values.values()]


def _row(group: list[Member], differing: list[str], metrics: list[str]) -> Row:
    row = {name: _setting(group, name) for name in differing}
    row |= {"seeds": len({member.seed for member in group}), "runs": len(group), "status": group[0].run.status}
    for name in metrics:
        values = _by_seed(group, name)
        row[name] = statistics.fmean(values) if values else None
        row[f"{name}_std"] = statistics.stdev(values) if values[1:] else None
    return row


def _shown(name: str, value: object) -> str:
    return "-" if value is None else printable(str(value)[:12] if name == "scored_on" else str(value))


def _metric_cell(group: list[Member], name: str) -> str:
    if not (values := _by_seed(group, name)):
        return "-"
    mean, seeds = statistics.fmean(values), len({member.seed for member in group})
    cell = f"{mean:.0f}" if 1e4 <= mean < 1e9 else f"{mean:.4g}"
    if values[1:]:
        spread = statistics.stdev(values)
        cell += f" ± {spread:.0f}" if 10 <= spread < 1e9 else f" ± {spread:.2g}"
    return cell + (f" ({len(values)} of {seeds})" if len(values) < seeds else "")


def print_table(columns: dict[str, list[str]]) -> None:
    """On a terminal, columns that do not fit go on below, with the rows' numbers again."""
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    numbers = _padded(["#", *(str(row + 1) for row in range(len(columns["seeds"])))])
    blocks = [numbers]
    for name, cells in columns.items():
        column = _padded([printable(name), *cells])
        if len(blocks[-1][0] + column[0]) > room and blocks[-1] != numbers:
            blocks.append(numbers)
        blocks[-1] = [line + cell for line, cell in zip(blocks[-1], column, strict=True)]
    print("\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks))


def _padded(cells: list[str]) -> list[str]:
    width = max(map(len, cells)) + 2
    return [cell.ljust(width) for cell in cells]


def _write(rows: list[Row], curves: dict[str, list[Any]], picture: UPath, outputs: OutputFiles) -> None:
    logged = (name for runs in curves.values() for history in runs for line in history for name in line)
    names = [name for name in dict.fromkeys([*CURVES, *logged]) if not _NOT_DRAWN.fullmatch(name)]
    table = picture.parent / f"{picture.stem}.csv"
    with writing(picture):
        outputs.write(table, lambda file: write_csv(file, [list(rows[0]), *(list(row.values()) for row in rows)]))
        outputs.write(picture, lambda file: write_picture(file, plot_curves(curves, names)))
    if len(curves) > MAX_LINES:
        print(f"the picture has the first {MAX_LINES} of {len(curves)} curves")
    print(printable(f"wrote {picture} and {table}"))


def run(options: CompareOptions) -> list[Row]:
    if not options.output.lower().endswith(".png"):
        raise UsageError(f"--output must end in .png, and is {options.output}")
    return compare(options.runs, as_path(options.output), options.overwrite)


def main(argv: Sequence[object] | None = None) -> list[Row]:
    return run(parse_options(CompareOptions, argv))
