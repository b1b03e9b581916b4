import hashlib
import importlib
import itertools
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.compare import Row, compare
from training.folder import BATCH_OPTIONS, changed_options
from util.config import parse_options, read_config
from util.config_files import find_config, read_mapping
from util.errors import RunError, UsageError, did_you_mean
from util.options import option, plain_values

RECIPES = {  # the options class, and the folder under configs/
    "pretrain": ("PretrainOptions", "mae"),
    "finetune": ("FinetuneOptions", "finetune"),
    "linprobe": ("ProbeOptions", "linprobe"),
    "cifar": ("CifarOptions", "cifar"),
    "biggan": ("BigGANOptions", "biggan"),
}
KEYS = {"recipe": str, "config": str, "options": dict, "grid": dict, "seeds": list, "output_dir": str}
SET_BY_SWEEP = {"seed": "seeds", "output_dir": "output_dir", "config": "config", "resume": None}
MAX_RUNS = 10_000


@dataclass(frozen=True)
class SweepOptions:
    """Run a recipe for each combination of a grid of options and seeds. Run it again to continue."""

    config: str = option("", f"a YAML file with {', '.join(KEYS)}", required=True, positional=True)
    output_dir: str | None = option(None, "in place of the file's; unset there too: output_dir/<the file's name>")


def read_plan(file: Path) -> dict[str, Any]:
    plan = read_mapping(file)
    for key, value in plan.items():
        if key not in KEYS:
            raise UsageError(f'{file}: unknown key "{key}". A sweep has {", ".join(KEYS)}.{did_you_mean(key, KEYS)}')
        if not isinstance(value, KEYS[key]):
            shape = {str: "one value", dict: "lines of `option: …`", list: "a list, such as [0, 1, 2]"}[KEYS[key]]
            raise UsageError(f"{file}: {key} takes {shape}")
    if plan.get("recipe") not in RECIPES:
        raise UsageError(f"{file}: recipe is one of {', '.join(RECIPES)}")
    for name, values in plan.get("grid", {}).items():
        if not isinstance(values, list) or not values:
            raise UsageError(f"{file}: the grid's {name} takes a list of values, such as [1e-3, 3e-3]")
    for name in SET_BY_SWEEP.keys() & (plan.get("grid", {}) | plan.get("options", {})):
        hint = f": use the top-level key {SET_BY_SWEEP[name]}" if SET_BY_SWEEP[name] else ""
        raise UsageError(f"{file}: the sweep itself sets {name}{hint}")
    return plan


def command_lines(plan: dict[str, Any], file: Path, parent: Path) -> dict[Path, list[str]]:
    """Each run's folder and flags. Seeds vary slowest, so that an interrupted sweep has covered the grid."""
    grid = {"seed": plan.get("seeds") or ["0"]} | plan.get("grid", {})
    combinations = list(itertools.islice(itertools.product(*grid.values()), MAX_RUNS + 1))
    if len(combinations) > MAX_RUNS:
        raise UsageError(f"{file} describes more than {MAX_RUNS:,} runs")
    family = RECIPES[plan["recipe"]][1]
    config = (
        ["--config", str(find_config(plan["config"], beside=file.parent, family=family))] if "config" in plan else []
    )
    lines = {}
    for combination in combinations:
        chosen = dict(zip(grid, map(_as_text, combination), strict=True))
        name = ",".join(f"{key}={chosen[key]}" for key in [*plan.get("grid", {}), "seed"])
        if re.search(r"[^\w=,.+-]", name) or len(name) > 120:
            name = re.sub(r"[^\w=,.+-]", "_", name)[-110:] + "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
        flags = [f"--{key}={_as_text(value)}" for key, value in (plan.get("options", {}) | chosen).items()]
        lines[parent / name] = [*config, *flags, "--output_dir", str(parent / name), "--resume", "auto"]
    return lines


def _as_text(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def is_finished(folder: Path, options: Any) -> bool:
    """Refuses a folder that an earlier version of the sweep filled under other options."""
    if (folder / "config.yaml").exists():
        saved = plain_values(type(options)(**read_config(type(options), folder / "config.yaml")[-1]))
        changes = changed_options(saved, options)
        changes += [name for name in sorted(BATCH_OPTIONS | {"max_steps"}) if saved[name] != getattr(options, name)]
        if changes:
            raise UsageError(f"{folder} was run with other options ({'; '.join(changes)}): choose another output_dir")
    results = folder / "results.json"
    return results.exists() and json.loads(results.read_text())["stopped_by"] != "max_hours"


def main(argv: Sequence[object] | None = None) -> list[Row]:
    options = parse_options(SweepOptions, argv)
    file = find_config(options.config)
    plan = read_plan(file)
    recipe = importlib.import_module(f"main_{plan['recipe']}")
    class_name, family = RECIPES[plan["recipe"]]
    parent = Path(options.output_dir or plan.get("output_dir") or Path("output_dir") / file.stem)
    lines = command_lines(plan, file, parent)
    try:  # all of them before the first one starts
        parsed = {folder: parse_options(getattr(recipe, class_name), line, family) for folder, line in lines.items()}
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    as_saved = {folder: getattr(run, "in_own_terms", lambda run=run: run)() for folder, run in parsed.items()}
    pending = [folder for folder in lines if not is_finished(folder, as_saved[folder])]
    print(f"{len(lines) - len(pending)} of {len(lines)} runs are finished")

    failures = []
    for number, folder in enumerate(pending, 1):
        print(f"\nrun {number} of {len(pending)}: {folder.name}", flush=True)
        try:
            recipe.main(lines[folder])
        except RunError as error:  # a rate that diverges is a result, and no reason to lose the others
            print(f"error: {error}", file=sys.stderr)
            failures.append(folder.name)
    finished = [folder for folder in lines if folder.name not in failures]
    rows = compare(finished, parent / "comparison.png") if finished else []
    if failures:
        raise RunError(f"{len(failures)} of {len(lines)} runs failed: {'; '.join(failures)}")
    return rows
