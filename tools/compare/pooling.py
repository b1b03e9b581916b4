"""Which runs are repeats of one experiment under other seeds."""

import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from upath import UPath

from models.errors import ModelError
from models.formats.remote import as_path, is_url
from tools.runs import RunRecord, declared_options, read_run
from training.checkpoints import LAST
from util.errors import UsageError
from util.storage import is_file, reading

_WEIGHT_OPTIONS = ("finetune", "init", "checkpoint", "teacher")
# A `runtime` option is about logging, saving or workers, and is ignored, unless it can move a metric as these can.
_MOVE_METRICS = {"eval", "lr_find", "on_nonfinite", "precision", "G_fp16", "D_fp16", "extractor_weights"}
_MOVE_METRICS |= {"device", "xla", "spmd", "tensor_parallel", "nproc", "fsdp", "compile", "device_augment"}
_MAX_ANCESTORS = 8


@dataclass(frozen=True)
class Member:
    run: RunRecord
    settings: dict[str, Any]  # what decides the metrics, as it is shown
    identity: dict[str, str]  # the same, but equal for each seed's own pretraining
    seed: str


def pool(runs: Sequence[RunRecord]) -> list[list[Member]]:
    """Groups of runs that differ in nothing but the seed, and the weights which that seed pretrained."""
    lineage = _Lineage()
    groups: dict[str, list[Member]] = defaultdict(list)
    for member in map(lineage.member, runs):
        groups[_key(member)].append(member)
    return [part for group in groups.values() for part in _split_by_weights(group)]


def _key(member: Member) -> str:
    return hashlib.sha256(repr((member.run.status, sorted(member.identity.items()))).encode()).hexdigest()


def _split_by_weights(group: list[Member]) -> list[list[Member]]:
    """Where one seed began from several weights, these are not that seed's own, and each is an experiment."""
    by_weights = defaultdict(list)
    for member in group:
        files = [_file_of(member.settings.get(name)) for name in _WEIGHT_OPTIONS]
        # A checkpoint may be written again between two evaluations.
        step = member.run.results.get("steps") if member.run.options.get("eval") else None
        by_weights[repr((files, step))].append(member)
    seeds = [seed for members in by_weights.values() for seed in {member.seed for member in members}]
    return [group] if len(seeds) == len(set(seeds)) else list(by_weights.values())


def _file_of(weights: object) -> str:
    """The same for a run's folder and its last checkpoint, however the path is spelt."""
    path = str(weights).removesuffix(LAST)
    return path.rstrip("/") if "://" in path else posixpath.realpath(posixpath.expanduser(path))


def _settings(run: RunRecord) -> dict[str, Any]:
    declared = declared_options(run.recipe)
    runtime = {name for name, spec in declared.items() if spec.declared.runtime}
    ignored = {"seed"} | (runtime - _MOVE_METRICS - {run.results.get("stopped_by")})
    if not run.options.get("patience"):  # these then choose only what is logged and saved
        ignored |= {"eval_interval", "best_metric"}
    if run.options.get("eval"):  # a default such as its `epochs` says nothing of the weights that it scored
        defaults = {name: list(spec.default) if spec.is_sequence else spec.default for name, spec in declared.items()}
        ignored |= {name for name, default in defaults.items() if run.options.get(name) == default}
    # A run that kept no options is like no other.
    settings: dict[str, Any] = {"recipe": run.recipe} if run.recipe else {"folder": str(run.folder)}
    settings |= {name: value for name, value in run.options.items() if name not in ignored}
    if isinstance(path := settings.get("data_path"), str):
        settings["data_path"] = posixpath.normpath(path)
    if run.results:
        settings |= {"scored_on": run.results["scored_on"], "devices": run.results.get("devices")}
        settings |= {"left_out": len(run.results.get("left_out") or ())}  # held-out images that could not be read
        settings |= {"checkpoint": run.results.get("checkpoint") if run.options.get("eval") else None}
    return settings


class _Lineage:
    """Follows weights back to the runs that made them, reading each folder once."""

    def __init__(self) -> None:
        self._read = cache(_run_in)

    def member(self, run: RunRecord, depth: int = 0) -> Member:
        settings, seed = _settings(run), str(run.options.get("seed"))
        identity = {name: repr(value) for name, value in settings.items() if value is not None}
        for name in [name for name in _WEIGHT_OPTIONS if name in identity]:
            weights = str(settings[name])
            if depth < _MAX_ANCESTORS and (found := self._parent_run(weights, run.folder)):
                parent = self.member(found[0], depth + 1)
                identity[name] = f"{found[1]} of {_key(parent)}"
                seed = parent.seed if run.options.get("eval") else seed  # scoring draws nothing
            else:  # the folder is gone, so the path must say that it is this seed's
                identity[name] = re.sub(rf"(?i)(seed[=_-]?){re.escape(seed)}(?!\d)", r"\1*", _file_of(weights))
        return Member(run, settings, identity, seed)

    def _parent_run(self, weights: str, used_in: UPath) -> tuple[RunRecord, str] | None:
        """The run that wrote the weights, and their file's name."""
        if is_url(weights):
            return None
        with suppress(UsageError, ModelError), reading(used_in):
            places = [as_path(weights)]
            if not (places[0].protocol or used_in.protocol or weights.startswith(("/", "~"))):
                # The path is relative to where the run was started, which is most likely a folder above it.
                places = [above / weights for above in used_in.resolve().parents] + places
            for place in places:
                if run := self._read(place):
                    return run, LAST
                if place.name.endswith(".pth") and (run := self._read(place.parent)):
                    return run, place.name
        return None


def _run_in(folder: UPath) -> RunRecord | None:
    return read_run(folder) if is_file(folder / "config.yaml") else None
