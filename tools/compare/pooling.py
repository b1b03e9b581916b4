"""Which runs are repeats of one experiment under other seeds."""

import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tools.runs import RunRecord, declared_options
from training.checkpoints import LAST
from training.identity import PLACES, WEIGHT_OPTIONS

_WEIGHT_OPTIONS = (*WEIGHT_OPTIONS, "checkpoint")
# A `runtime` option is about logging, saving or workers, and is ignored, unless it can move a metric as these can.
_MOVE_METRICS = {"eval", "lr_find", "on_nonfinite", "precision", "G_fp16", "D_fp16", "extractor_weights"}
_MOVE_METRICS |= {"device", "xla", "spmd", "tensor_parallel", "nproc", "fsdp", "compile", "device_augment"}


@dataclass(frozen=True)
class Member:
    run: RunRecord
    settings: dict[str, Any]  # what decides the metrics, as it is shown
    identity: dict[str, str]  # the same, but equal for each seed's own pretraining
    seed: str


def pool(runs: Sequence[RunRecord]) -> list[list[Member]]:
    """Groups of runs that differ in nothing but the seed, and the weights which that seed pretrained."""
    groups: dict[str, list[Member]] = defaultdict(list)
    for member in map(_member, runs):
        groups[_key(member)].append(member)
    return [part for group in groups.values() for part in _split_by_weights(group)]


def _key(member: Member) -> str:
    return hashlib.sha256(repr((member.run.status, sorted(member.identity.items()))).encode()).hexdigest()


def _split_by_weights(group: list[Member]) -> list[list[Member]]:
    """Where one seed began from several weights, these are not that seed's own, and each is an experiment."""
    by_weights = defaultdict(list)
    for member in group:
        known = member.run.results.get("identity")
        files = known["weights"] if known else [_file_of(member.settings.get(name)) for name in _WEIGHT_OPTIONS]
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
    if known := run.results.get("identity"):
        settings |= {"image_digest": known["images"], "label_digest": known["labels"]}
        settings |= {"changed": "on resuming" if "changed" in known["lineage"] else None}
    return settings


def _member(run: RunRecord) -> Member:
    settings, seed, known = _settings(run), str(run.options.get("seed")), run.results.get("identity")
    identity = {name: repr(value) for name, value in settings.items() if value is not None}
    weights = [name for name in _WEIGHT_OPTIONS if name in identity]
    if not known:  # so the path must say that the weights are this seed's
        own_seed = re.compile(rf"(?i)(seed[=_-]?){re.escape(seed)}(?!\d)")
        return Member(run, settings, identity | {n: own_seed.sub(r"\1*", _file_of(settings[n])) for n in weights}, seed)
    identity = {name: value for name, value in identity.items() if name not in {*PLACES, "checkpoint"}}
    identity |= known["lineage"]
    # Scoring draws nothing, so its seed is that of the weights.
    return Member(run, settings, identity, seed if known["seed"] is None else str(known["seed"]))
