import copy
import hashlib
import itertools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from upath import UPath

from data_pipeline.options import SourceOptions
from models import ModelError
from models.formats.remote import as_path
from models.loading import read_weights
from models.secrets import without_secrets
from recipes.gan.networks import initial_weights
from recipes.gan.options import BigGANOptions
from tools.compare import Row, checked_outputs, compare
from tools.runs import RECIPES, RunRecord, is_run, read_run, recipe_options
from training.architecture import starting_weights, stored_fields
from training.checkpoints import LAST
from training.data import identity_of
from training.identity import Identity, differences, weight_digests
from training.resuming import default_options, inherit_saved_options
from util.config import parse_options
from util.config_files import find_config, read_mapping
from util.errors import RunError, UsageError, did_you_mean
from util.options import CommandOptions, option, specs
from util.outputs import OutputOptions
from util.storage import is_file, reading

KEYS = {"recipe": str, "config": str, "options": dict, "grid": dict, "seeds": list, "output_dir": str}
SET_BY_SWEEP = {"seed": "seeds", "output_dir": "output_dir", "config": "config", "resume": None}
MAX_RUNS = 10_000
_MAX_FLAGS = 16_384  # characters, of which every run has a copy
_RETRY_OPTIONS = (
    "precision",
    "on_nonfinite",
    "max_skipped",
)  # a run that diverged is tried again if one of them changes


@dataclass(frozen=True)
class SweepOptions(OutputOptions, CommandOptions):
    """Run a recipe for each combination of a grid of options and seeds. Run it again to continue."""

    example = "sweep rates.yaml"
    main_options = "config output_dir overwrite"

    config: str = option("", f"a YAML file with {', '.join(KEYS)}", required=True, positional=True)
    output_dir: str | None = option(None, "in place of the file's; unset there too: output_dir/<the file's name>")


def read_plan(file: UPath) -> dict[str, Any]:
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
    named = [key.strip().replace("-", "_") for part in ("options", "grid") for key in plan.get(part, {})]
    for name in SET_BY_SWEEP.keys() & named:
        hint = f": use the top-level key {SET_BY_SWEEP[name]}" if SET_BY_SWEEP[name] else ""
        raise UsageError(f"{file}: the sweep itself sets {name}{hint}")
    return plan


def command_lines(plan: dict[str, Any], file: UPath, parent: UPath) -> dict[UPath, list[str]]:
    """Each run's folder and flags. Seeds vary slowest, so that an interrupted sweep has covered the grid."""
    grid = {"seed": plan.get("seeds") or ["0"]} | plan.get("grid", {})
    combinations = list(itertools.islice(itertools.product(*grid.values()), MAX_RUNS + 1))
    if len(combinations) > MAX_RUNS:
        raise UsageError(f"{file} describes more than {MAX_RUNS:,} runs")
    family = RECIPES[plan["recipe"]].family
    config = (
        ["--config", str(find_config(plan["config"], beside=file.parent, family=family))] if "config" in plan else []
    )
    lines: dict[UPath, list[str]] = {}
    for combination in combinations:
        chosen = dict(zip(grid, map(_as_text, combination), strict=True))
        name = ",".join(f"{key}={without_secrets(chosen[key])}" for key in [*plan.get("grid", {}), "seed"])
        if re.search(r"[^\w=,.+-]", name) or len(name) > 120:
            name = re.sub(r"[^\w=,.+-]", "_", name)[-110:] + "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
        values = plan.get("options", {}) | chosen
        flags = [f"--{key}={_as_text(value).replace('{seed}', chosen['seed'])}" for key, value in values.items()]
        if sum(map(len, flags)) > _MAX_FLAGS:
            raise UsageError(f"{file} gives a run more than {_MAX_FLAGS:,} characters of options: put them in a config")
        line = [*config, *flags, "--output_dir", str(parent / name), "--resume", "auto"]
        if lines.setdefault(parent / name, line) != line:
            raise UsageError(f"{file}: two URLs of the grid differ only after the ?, which no run keeps: download them")
    return lines


def _as_text(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _is_done(run: RunRecord) -> bool:
    return bool(run.results) and run.results.get("stopped_by") != "max_hours"


def _earlier_run(folder: UPath, options: Any, identify: Callable[[Any], Identity | None]) -> RunRecord:
    """One that has not finished is checked against its checkpoint too, as it resumes."""
    run = read_run(folder)
    if run.recipe:
        options, run = copy.copy(options), replace(run, options=default_options(type(options)) | run.options)
        inherit_saved_options(options, run.options)  # as the run itself would
        then = run.results.get("identity")
        changes = list(differences(run.options, then, options, then and identify(options)).values())
        if changes := changes + _changed(["max_steps"], run, options):
            raise UsageError(f"{folder} holds another run ({'; '.join(changes)}): choose another output_dir")
    return run


class Identifier:
    """Opens each set of data once. Data that is gone has no identity, and its finished runs stand."""

    def __init__(self, recipe: str) -> None:
        self._recipe, self._known = recipe, dict[str, Identity | None]()

    def __call__(self, options: Any) -> Identity | None:
        key = repr([getattr(options, name, None) for name in (*specs(SourceOptions), "task", "ignore_index")])
        if key not in self._known:
            self._known[key] = None
            with suppress(UsageError):
                self._known[key] = identity_of(options, self._recipe)
        return (found := self._known[key]) and {**found, "weights": weight_digests(options)}


def _changed(names: Sequence[str], run: RunRecord, options: Any) -> list[str]:
    return [name for name in names if run.options[name] != getattr(options, name)]


def _check_weights(runs: Sequence[Any]) -> None:
    """Opens the weights as a run would, once for each way of reading them, and checks the encoder's sizes."""
    starts = {(run.init, run.load_weights) for run in runs if isinstance(run, BigGANOptions) and run.init}
    for (init, suffix), network in itertools.product(starts, "GD"):
        initial_weights(init, network, suffix)
    for teacher, options in {run.teacher: run for run in runs if getattr(run, "teacher", None)}.items():
        read_weights(teacher, options.teacher_hints())
    checked = set()
    for options in (run for run in runs if not isinstance(run, BigGANOptions)):
        source = getattr(options, "finetune", None) or getattr(options, "init", None)
        sizes = options.given({"patch_size", "embed_dim", "depth", "num_heads"})
        if (key := repr((source, options.model, sizes))) not in checked:
            checked.add(key)
            if source and (weights := starting_weights(None, options, source)):
                stored_fields(weights, sizes, type(weights.config), free=set())


def pending_runs(
    recipe: str, lines: Mapping[UPath, Sequence[object]], identify: Identifier
) -> tuple[dict[UPath, Any], list[str]]:
    """The options of the runs that are still to be made, by folder, and the names of those that diverged."""
    pending, diverged = {}, []
    for folder, line in lines.items():
        parsed = recipe_options(recipe, [*line, "--resume=none"])  # as they are asked for, and not the folder's own
        parsed = parsed.in_own_terms() if recipe == "biggan" else parsed
        earlier = _earlier_run(folder, parsed, identify)
        if earlier.status == "diverged" and not _changed(_RETRY_OPTIONS, earlier, parsed):
            print(f"{folder.name} diverged, and is not trained again: delete {folder} to retry it")
            diverged.append(folder.name)
        elif not _is_done(earlier):
            pending[folder] = parsed
    return pending, diverged


def try_run(recipe: str, line: Sequence[object]) -> bool:
    """Whether the run ended well. A rate that diverges is a result, and no reason to lose the other runs."""
    try:
        RECIPES[recipe].script.main(line)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return False
    return True


def run(options: SweepOptions) -> list[Row]:
    file = find_config(options.config)
    plan = read_plan(file)
    recipe = plan["recipe"]
    parent = as_path(options.output_dir or plan.get("output_dir") or Path("output_dir", file.stem))
    lines = command_lines(plan, file, parent)
    checked_outputs(picture := parent / "comparison.png", options.overwrite)
    try:  # all of them before the first one starts
        pending, failures = pending_runs(recipe, lines, Identifier(recipe))
        _check_weights([parsed for folder, parsed in pending.items() if not _has_checkpoint(folder)])
    except (UsageError, ModelError) as error:
        raise UsageError(f"{file}: {error}") from None
    print(f"{len(lines) - len(pending) - len(failures)} of {len(lines)} runs are finished")

    for number, folder in enumerate(pending, 1):
        print(f"\nrun {number} of {len(pending)}: {folder.name}", flush=True)
        if not try_run(recipe, [*lines[folder], {"python_call": options.python_call}]):
            failures.append(folder.name)
    begun = [folder for folder in lines if folder.name not in failures or is_run(folder)]
    rows = compare(begun, picture, options.overwrite) if len(failures) < len(lines) else []
    if failures:
        raise RunError(f"{len(failures)} of {len(lines)} runs failed: {'; '.join(failures)}")
    return rows


def _has_checkpoint(folder: UPath) -> bool:
    """Such a run goes on from its own weights."""
    with reading(folder):
        return is_file(folder / LAST)


def main(argv: Sequence[object] | None = None) -> list[Row]:
    return run(parse_options(SweepOptions, argv))
