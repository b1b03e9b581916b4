"""Reading runs' folders, on a disk or in a bucket: their options, how they ended, and their figures."""

import json
import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from evaluation.plots import History
from main_biggan import main as biggan
from main_cifar import main as cifar
from main_distill import main as distill
from main_finetune import main as finetune
from main_linprobe import main as linprobe
from main_pretrain import main as pretrain
from main_segment import main as segment
from training.architecture import ModelOptions
from training.released import BEFORE_THE_OPTION
from util.config_files import File, read_mapping, reading
from util.errors import UsageError
from util.options import Spec, specs
from util.storage import Location

RECIPES = {  # the options class, and the folder under configs/
    "pretrain": ("PretrainOptions", "mae"),
    "finetune": ("FinetuneOptions", "finetune"),
    "linprobe": ("ProbeOptions", "linprobe"),
    "cifar": ("CifarOptions", "cifar"),
    "biggan": ("BigGANOptions", "biggan"),
    "distill": ("DistillOptions", "distill"),
    "segment": ("SegmentOptions", "segment"),
}
# In a wheel, `import main_x` would bring in the short names.
_MAINS = (pretrain, finetune, linprobe, cifar, biggan, distill, segment)
SCRIPTS = {recipe: sys.modules[main.__module__] for recipe, main in zip(RECIPES, _MAINS, strict=True)}
_MAX_RECORD_BYTES = 128 << 20


@dataclass(frozen=True)
class Finished:
    """What a run left. Only one that ended well, or was cut short, has results and a history."""

    options: dict[str, Any]
    results: dict[str, Any]
    history: History
    status: str = "finished"  # or "cut short by max_steps", "…max_hours", "diverged", "failed", "unfinished"
    recipe: str | None = None
    folder: Location = field(default_factory=lambda: Location("."))
    error: str = ""

    @property
    def figures(self) -> dict[str, float]:
        """The numbers of results.json, and the last epoch's `train_` ones."""
        last = self.history[-1] if self.history else {}
        found = self.results | {name: value for name, value in last.items() if name.startswith("train_")}
        return {name: value for name, value in found.items() if type(value) in (int, float) and math.isfinite(value)}


def options_class(recipe: str) -> Any:
    return getattr(SCRIPTS[recipe], RECIPES[recipe][0])


def declared_options(recipe: str | None) -> dict[str, Spec]:
    """Of a user's own recipe, those that it has if it is built like ours."""
    return specs(options_class(recipe) if recipe in RECIPES else ModelOptions) if recipe else {}


def find_runs(paths: Sequence[str | File]) -> list[Location]:
    """Each path is a run, or a folder of runs. The evaluations inside a run's folder count too."""
    folders: dict[Location, Location] = {}
    for path in map(Location, paths):
        with reading(path):
            found = _run_at(path) or [folder for name in path.names() for folder in _run_at(path / name)]
            if not found:
                raise UsageError(f"{path} is not a run's folder, and holds none")
            folders |= {folder.resolve(): folder for folder in found}
    return list(folders.values())


def is_run(folder: Location) -> bool:
    return not {"config.yaml", "results.json", "failure.json"}.isdisjoint(folder.names())


def _run_at(folder: Location) -> list[Location]:
    if not is_run(folder):
        return []
    return [folder, *filter(is_run, (folder / name for name in folder.names() if re.fullmatch(r"eval-\d+", name)))]


def read_run(folder: Location) -> Finished:
    with reading(folder):
        names = folder.names()
        [results] = _records(folder / "results.json") if "results.json" in names else [{}]
        if "config.yaml" in names:
            recipe, options = _options(folder / "config.yaml", results.get("recipe"))
        else:  # a failure at the start; or an --eval or --lr_find of an earlier version, which kept no options
            recipe, options = None, {"lr_find" if "suggested_lr" in results else "eval": True} if results else {}
        if "failure.json" in names:
            [failure] = _records(folder / "failure.json")
            status = "diverged" if failure.get("diverged") else "failed"
            return Finished(options, {}, [], status, recipe, folder, str(failure.get("error", "")))
        history = _records(folder / "log.txt") if results and "log.txt" in names else []
        if not all(type(line.get("epoch")) is int for line in history):
            raise UsageError(f"{folder / 'log.txt'} has a line without an epoch")
        if not results or _predates_options(results, options, history):
            return Finished(options, {}, [], "unfinished", recipe, folder)
        stop = results.get("stopped_by")
        status = "finished" if stop in (None, "patience") else f"cut short by {stop}"
        return Finished(options, results, history, status, recipe, folder)


def _records(file: Location) -> list[dict[str, Any]]:
    """The object of a .json file, or that of each line of a log."""
    with reading(file):
        content = file.read_bytes(_MAX_RECORD_BYTES + 1)
        if len(content) > _MAX_RECORD_BYTES:
            raise ValueError(f"it is larger than {_MAX_RECORD_BYTES >> 20} MB")
        parts = [content] if file.name.endswith(".json") else filter(bytes.strip, content.splitlines())
        records = [json.loads(part) for part in parts]
        if not all(isinstance(record, dict) for record in records):
            raise ValueError("a run did not write it")
    return records


def _options(file: Location, recipe: object) -> tuple[str, dict[str, Any]]:
    """The recipe and its options. One that is newer than the run has the value that does as the run did."""
    given = read_mapping(file, aliases=False)
    if not isinstance(recipe, str) or not recipe:  # only results.json names it
        fitting = [name for name in RECIPES if given.keys() <= declared_options(name).keys()]
        recipe = min(fitting, key=lambda name: len(declared_options(name)), default="unknown")
    if recipe not in RECIPES:  # a user's own, whose defaults are not ours
        return recipe, given
    declared = declared_options(recipe)
    values = {name: BEFORE_THE_OPTION.get(name, spec.default) for name, spec in declared.items()} | given
    for name in given.keys() & declared.keys():
        with suppress(ValueError, TypeError):  # what today's version would refuse is still shown, as text
            values[name] = declared[name].convert(given[name])
    return recipe, {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _predates_options(results: dict[str, Any], options: dict[str, Any], history: History) -> bool:
    """Versions without `scored_on` left old results in place when a resumed run failed. They then fit no longer."""
    if "scored_on" in results or "versions" not in results or "epochs" not in options:
        return False
    match results.get("stopped_by"):
        case None:
            return bool(history) and history[-1]["epoch"] + 1 < options["epochs"]
        case "max_steps":
            return options["max_steps"] is None or options["max_steps"] > results["steps"]
        case option:
            return options.get(option) is None
