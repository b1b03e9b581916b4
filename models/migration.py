"""Brings stored checkpoints, exports, configs and run folders up to the current format, as they are read.

No other code knows an older format. To change the format, add a row to `MIGRATIONS` and cases to tests/compatibility/.
A new option needs no row if its default does what runs did without it.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .errors import ModelError

Stored = dict[str, Any]


@dataclass(frozen=True)
class Migration:
    """From one format version to the next."""

    added_options: Stored  # for a run that lacks one, the value that continues it as it began
    removed_options: tuple[str, ...]
    checkpoint: Callable[[Stored], None]  # these two change their argument in place
    results: Callable[[Stored], None]  # of results.json


def _checkpoint_from_1(checkpoint: Stored) -> None:
    checkpoint.setdefault("task", {"task": "single", "fitted": {}})
    if "recipe" not in checkpoint:  # an export
        return
    checkpoint.setdefault("data", None)  # None says that it is unknown
    checkpoint.setdefault("spent", None)
    if progress := checkpoint.setdefault("progress", None):
        progress["metrics"] = progress.pop("figures")
    for optimizer in (entry for entry in checkpoint.values() if isinstance(entry, dict) and "param_groups" in entry):
        optimizer["changed_group_keys"] = optimizer.pop("evolved", [])


def _results_from_1(results: Stored) -> None:
    if "scored_on" not in results:  # the number of images in each class is then all that tells two sets apart
        counts = sorted((name, entry["n"]) for name, entry in results.get("per_class", {}).items())
        results["scored_on"] = "unknown-" + hashlib.sha256(repr((results.get("n"), counts)).encode()).hexdigest()[:16]
    results.setdefault("spent", None)


def _checkpoint_from_2(checkpoint: Stored) -> None:
    if "recipe" not in checkpoint:
        return
    data = checkpoint["data"] or {"path": None, "held_out": None, "limit": None}
    by_name = {"digest": data["held_out"], "limit": data["limit"], "brightness": data.get("brightness") or {}}
    by_name["is_unknown"] = checkpoint["data"] is None
    made_split = bool(data["held_out"]) and not checkpoint["args"].get("hold_out")
    checkpoint["data"] = {"path": data["path"], "made_split": made_split, "by_name": by_name}
    checkpoint["record"] = checkpoint["identity"] = None


def _results_from_2(results: Stored) -> None:
    results["identity"] = None


MIGRATIONS = {  # by the version that each reads
    1: Migration(
        added_options={"lenient_data": True, "full_precision": False},
        removed_options=("standing_stats_per_rank",),
        checkpoint=_checkpoint_from_1,
        results=_results_from_1,
    ),
    2: Migration(
        added_options={"ignore_groups": True},
        removed_options=(),
        checkpoint=_checkpoint_from_2,
        results=_results_from_2,
    ),
}
FORMAT_VERSION = max(MIGRATIONS) + 1
ADDED_OPTIONS = {name: value for step in MIGRATIONS.values() for name, value in step.added_options.items()}


def migrate_checkpoint(content: Stored, source: object) -> Stored:
    """Another program's file has no version, and stays as it is."""
    if "format_version" not in content:
        return content
    for step in _steps_from(content["format_version"], source):
        try:
            step.checkpoint(content)
            if "recipe" in content:
                content["args"] = step.added_options | _without(step.removed_options, content["args"])
        except (KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{source} is damaged: it does not fit its format version ({error!r})") from None
    return content | {"format_version": FORMAT_VERSION}


def migrate_config(config: Stored, source: object) -> Stored:
    """Its options. A config that names no version has the first."""
    for step in _steps_from(config.get("format_version", 1), source):
        config = _without(step.removed_options, config)
    return _without(("format_version",), config)


def migrate_run(config: Stored, results: Stored, source: object) -> tuple[Stored, Stored]:
    """A run's options and its results, which may be empty. Its config.yaml has the version of the whole folder."""
    options, results = migrate_config(config, source), dict(results)
    for step in _steps_from(config.get("format_version", 1), source):
        options = step.added_options | options
        if results:
            step.results(results)
    return options, results


def _steps_from(version: object, source: object) -> list[Migration]:
    if str(version) not in map(str, (*MIGRATIONS, FORMAT_VERSION)):
        raise ModelError(
            f"{source} has format version {version}, and this release reads 1 to {FORMAT_VERSION}: "
            "upgrade vision-recipes"
        )
    return [MIGRATIONS[older] for older in range(int(str(version)), FORMAT_VERSION)]


def _without(names: tuple[str, ...], options: Stored) -> Stored:
    """A config may also spell an option with dashes, or negated."""
    return {key: value for key, value in options.items() if key.replace("-", "_").removeprefix("no_") not in names}
