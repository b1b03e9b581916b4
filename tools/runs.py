"""Reading runs' folders, on a disk or in a bucket: their options, how they ended, and their metrics."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from upath import UPath

import main_adapt
import main_biggan
import main_cifar
import main_distill
import main_finetune
import main_linprobe
import main_pretrain
import main_segment
from evaluation.plots import History
from models.formats.remote import as_path
from models.migration import ADDED_OPTIONS, migrate_run
from training.architecture import ModelOptions
from training.resuming import read_run_options
from util.config import parse_options
from util.config_files import read_mapping
from util.errors import UsageError
from util.options import Spec, specs
from util.storage import names_in, read_start, reading


class Recipe(NamedTuple):
    script: ModuleType
    options_class: Any
    family: str  # its folder under configs/


RECIPES = {
    "pretrain": Recipe(main_pretrain, main_pretrain.PretrainOptions, "mae"),
    "finetune": Recipe(main_finetune, main_finetune.FinetuneOptions, "finetune"),
    "linprobe": Recipe(main_linprobe, main_linprobe.ProbeOptions, "linprobe"),
    "cifar": Recipe(main_cifar, main_cifar.CifarOptions, "cifar"),
    "biggan": Recipe(main_biggan, main_biggan.BigGANOptions, "biggan"),
    "distill": Recipe(main_distill, main_distill.DistillOptions, "distill"),
    "adapt": Recipe(main_adapt, main_adapt.AdaptOptions, "adapt"),
    "segment": Recipe(main_segment, main_segment.SegmentOptions, "segment"),
}
_MAX_RECORD_BYTES = 128 << 20


@dataclass(frozen=True)
class RunRecord:
    """What a run left. Only one that ended well, or was cut short, has results and a history."""

    options: dict[str, Any]
    results: dict[str, Any]
    history: History
    status: str = "finished"  # or "cut short by max_steps", "…max_hours", "diverged", "failed", "unfinished"
    recipe: str | None = None
    folder: UPath = field(default_factory=UPath)
    error: str = ""

    @property
    def metrics(self) -> dict[str, float]:
        """The numbers of results.json, and the last epoch's `train_` ones."""
        last = self.history[-1] if self.history else {}
        found = self.results | {name: value for name, value in last.items() if name.startswith("train_")}
        return {name: value for name, value in found.items() if type(value) in (int, float) and math.isfinite(value)}


def recipe_options(recipe: str, argv: Sequence[object]) -> Any:
    return parse_options(RECIPES[recipe].options_class, argv, RECIPES[recipe].family)


def declared_options(recipe: str | None) -> dict[str, Spec]:
    """Of a user's own recipe, those that it has if it is built like ours."""
    return specs(RECIPES[recipe].options_class if recipe in RECIPES else ModelOptions) if recipe else {}


def find_runs(paths: Sequence[str | UPath]) -> list[UPath]:
    """Each path is a run, or a folder of runs. The evaluations inside a run's folder count too."""
    folders: dict[UPath, UPath] = {}
    for path in map(as_path, paths):
        with reading(path):
            found = _run_at(path) or [folder for name in names_in(path) for folder in _run_at(path / name)]
            if not found:
                raise UsageError(f"{path} is not a run's folder, and holds none")
            folders |= {folder.resolve(): folder for folder in found}
    return list(folders.values())


def is_run(folder: UPath) -> bool:
    return not {"config.yaml", "results.json", "failure.json"}.isdisjoint(names_in(folder))


def _run_at(folder: UPath) -> list[UPath]:
    if not is_run(folder):
        return []
    return [folder, *filter(is_run, (folder / name for name in names_in(folder) if re.fullmatch(r"eval-\d+", name)))]


def read_run(folder: UPath) -> RunRecord:
    with reading(folder):
        names = names_in(folder)
        [results] = _records(folder / "results.json") if "results.json" in names else [{}]
        has_config = "config.yaml" in names  # a run that failed at its start has none
        config = read_mapping(folder / "config.yaml", aliases=False) if has_config else {}
        config, results = migrate_run(config, results, folder)
        recipe, options = _options(config, results.get("recipe")) if has_config else (None, {})
        if "failure.json" in names:
            [failure] = _records(folder / "failure.json")
            status = "diverged" if failure.get("diverged") else "failed"
            return RunRecord(options, {}, [], status, recipe, folder, str(failure.get("error", "")))
        history = _records(folder / "log.txt") if results and "log.txt" in names else []
        if not all(type(line.get("epoch")) is int for line in history):
            raise UsageError(f"{folder / 'log.txt'} has a line without an epoch")
        if not results:
            return RunRecord(options, {}, [], "unfinished", recipe, folder)
        stop = results.get("stopped_by")
        status = "finished" if stop in (None, "patience") else f"cut short by {stop}"
        return RunRecord(options, results, history, status, recipe, folder)


def _records(file: UPath) -> list[dict[str, Any]]:
    """The object of a .json file, or that of each line of a log."""
    with reading(file):
        content = read_start(file, _MAX_RECORD_BYTES + 1)
        if len(content) > _MAX_RECORD_BYTES:
            raise ValueError(f"it is larger than {_MAX_RECORD_BYTES >> 20} MB")
        parts = [content] if file.name.endswith(".json") else filter(bytes.strip, content.splitlines())
        records = [json.loads(part) for part in parts]
        if not all(isinstance(record, dict) for record in records):
            raise ValueError("a run did not write it")
    return records


def _options(config: dict[str, Any], recipe: object) -> tuple[str, dict[str, Any]]:
    if not isinstance(recipe, str) or not recipe:  # only results.json names it
        given = config.keys() - ADDED_OPTIONS.keys()
        fitting = [name for name in RECIPES if given <= declared_options(name).keys()]
        recipe = min(fitting, key=lambda name: len(declared_options(name)), default="unknown")
    # The defaults of a user's own recipe are not ours.
    return recipe, read_run_options(RECIPES[recipe].options_class, config) if recipe in RECIPES else config
