"""What the weights that a run starts from have been trained on, and what it adds to that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.image_set import Splits
from data_pipeline.options import DataOptions
from data_pipeline.splits.by_name import held_out_by_name
from data_pipeline.splits.held_out import LIST
from data_pipeline.streaming.transfers import has_scheme
from models.formats.weights import History, Weights
from models.loading import history_in, read_history
from models.record import Record
from models.secrets import without_secrets
from training.checkpoints import LAST
from training.identity import WEIGHT_OPTIONS, Identity, experiment_of, public_name, short_digest
from training.options import RunOptions
from training.resuming import saved_options
from util import misc
from util.errors import UsageError
from util.given_data import Data, is_given, length_named
from util.storage import file_beside, read_text, reading


@dataclass(frozen=True)
class Ancestry:
    parents: dict[str, History]  # by the option that names them. "checkpoint" is the one that is resumed or scored
    others: list[History]  # which only decide the split

    @classmethod
    def of(
        cls, options: RunOptions, weights: Weights | None, resumed: dict[str, Any] | None, source: object
    ) -> "Ancestry":
        if resumed is not None and not options.eval:
            return cls({"checkpoint": history_in(resumed, str(source))}, [])
        own = history_in(resumed, str(source)) if resumed is not None else weights and weights.history
        start = "checkpoint" if options.eval else "finetune" if hasattr(options, "finetune") else "init"
        parents, others = {start: own} if own else {}, read_histories(options.split_from)
        if getattr(options, "random_weights", False) and not options.eval:
            parents, others = {}, [*parents.values(), *others]
        if (teacher := getattr(options, "teacher", None)) and not options.eval:
            [parents["teacher"]] = read_histories([teacher])
        return cls(parents, others)

    @property
    def own(self) -> History | None:
        return self.parents.get("checkpoint")

    @property
    def made_a_split(self) -> bool:
        """For want of one in its data."""
        return bool(self.own and self.own.run and self.own.run["data"]["made_split"])

    @property
    def may_have_held_out(self) -> bool:
        own = self.own
        return own is not None and (len(own.record.held_out) > 0 if own.record else own.run is not None)

    @property
    def learnt_columns(self) -> tuple[str, ...]:
        if self.own and self.own.run and not self.own.record:  # which kept only the option
            named = (self.own.run["args"].get("label_column") or "").split(",")
            return tuple(name.strip() for name in named if name.strip() and not name.strip().isdigit())
        return tuple(_latest(self.own).get("columns", ()))

    def record(self, splits: Splits, options: DataOptions) -> Record:
        """`splits` have their digests, and are not divided yet."""
        record = Record.merged([record_of(each, splits, options) for each in self.parents.values()])
        if is_given(options.data_path) and not options.score_training_images and (splits.val in (None, splits.train)):
            _refuse_a_changed_dataset(record, splits, options)
        return record

    def for_split(self, record: Record, splits: Splits, options: DataOptions) -> Record:
        return Record.merged([record, *(record_of(each, splits, options) for each in self.others)])

    def extended(
        self, before: Record, splits: Splits, options: RunOptions, identity: Identity, has_labels: bool
    ) -> tuple[Record, dict[str, str]]:
        """The record once the run has trained on `splits`, and what stands for each parent among other seeds' own."""
        trained = np.unique(splits.digests_of(splits.train))
        trained = trained[trained != 0]  # the run adds the images of unread shards as it comes to them
        record = Record.merged([before, Record(labelled=trained) if has_labels else Record(unlabelled=trained)])
        held_out = np.setdiff1d(record.held_out, trained, assume_unique=True)
        if splits.is_made:  # a resumed run keeps those that are away for now
            held_out = np.union1d(splits.digests_of(splits.held_out), held_out if self.own else held_out[:0])
        lineage = {name: _lineage(each, identity["weights"].get(name, "")) for name, each in self.parents.items()}
        if self.own and before.stages:
            stage, earlier = before.stages[0], before.stages[1:]
            lineage = lineage if options.eval else stage["lineage"]
        else:
            outside = [public_name(each.source) for each in self.parents.values() if not (each.record or each.run)]
            ids = [_latest(each).get("id", identity["weights"].get(name)) for name, each in self.parents.items()]
            stage, earlier = {"parents": ids, "lineage": lineage, "outside": next(iter(outside), None)}, before.stages
        stage = stage | {name: getattr(options, name) for name in ("val_share", "split_seed") if not self.own}
        stage |= {"seed": stage.get("seed") if options.eval else options.seed, "had_labels": has_labels}
        stage |= {"experiment": experiment_of(options, identity, sorted(lineage.items()))}
        stage |= {"columns": [name for name in splits.train.manifest.labels.headings if name and has_labels]}
        stage |= {"dataset_length": length_named(options.data_path or "") if is_given(options.data_path) else None}
        return replace(record, held_out=held_out, stages=(stage, *earlier)), lineage


def read_histories(sources: Sequence[str]) -> list[History]:
    return misc.on_master(lambda: list(map(read_history, sources))) if sources else []


def _latest(history: History | None) -> dict[str, Any]:
    return history.record.stages[0] if history and history.record and history.record.stages else {}


def _lineage(history: History, digest: str) -> str:
    if not (stage := _latest(history)):
        return digest or history.source
    name = history.source.rpartition("/")[2]
    which = name if name.endswith(".pth") and name != LAST else stage["stopped_at"]
    return short_digest([stage["experiment"], which])


def _refuse_a_changed_dataset(record: Record, splits: Splits, options: DataOptions) -> None:
    """A Dataset of the user's own class is known by its items, which another transform changes."""
    length = length_named(options.data_path or "")
    is_alike = any(stage["had_labels"] and stage.get("dataset_length") == length for stage in record.stages)
    known = np.concatenate([record.labelled, record.unlabelled, record.held_out])
    if is_alike and not np.isin(splits.digests_of(splits.train), known).any():
        raise UsageError(
            f"the weights learnt the labels of a Dataset of {length:,} items too, with other pixels. If these are the "
            "same images, give it with the same transform. If they are not, give score_training_images=True"
        )


def record_of(history: History, splits: Splits, options: DataOptions) -> Record:
    """Of a checkpoint that kept none, as much as this data tells. `splits` have their digests."""
    if history.record or not history.run:
        return history.record or Record()
    run = history.run | {"args": saved_options(history.run)}
    start = next(filter(None, map(run["args"].get, WEIGHT_OPTIONS)), None)
    stage: dict[str, Any] = {
        "id": f"{run['recipe']} {run['step']} {run['spent']}",
        "parents": [],
        "lineage": {},
        "outside": start and public_name(start),
    }
    stage |= {name: run["args"][name] for name in ("seed", "val_share", "split_seed")}
    stage |= {"recipe": run["recipe"], "spent": run["spent"], "had_labels": history.had_labels}
    listed = misc.on_master(lambda: list_beside(history.source))
    is_own = has_its_path(history, options) and splits.train is not splits.val
    if (is_held := held_out_by_name(splits, run, listed, is_own)) is None:
        return Record(stages=(stage,))
    digests = splits.digests_of(splits.train)
    trained = {"labelled" if history.had_labels else "unlabelled": np.unique(digests[~is_held])}
    return Record(**trained, held_out=np.setdiff1d(digests[is_held], digests[~is_held]), stages=(stage,))


def has_its_path(history: History, options: DataOptions) -> bool:
    """Whether the options name its run's data: in the same words, since a project may move, or at the same place."""
    if not history.run or (saved := saved_options(history.run))["dataset"] != options.dataset:
        return False
    then, now = saved["data_path"], options.data_path and str(options.data_path)
    if options.dataset != "auto" or then == now:
        return True
    return bool(then and now) and resolved(now) in (resolved(then), history.run["data"]["path"])


def resolved(path: Data | None) -> str | None:
    if not path:
        return None
    if has_scheme(path):
        return without_secrets(str(path)).rstrip("/")
    return str(path if is_given(path) else Path(str(path)).expanduser().resolve())


def list_beside(source: str) -> list[str] | None:
    if (file := file_beside(source, LIST)) is None:
        return None
    with reading(file):
        return [line.rstrip("\r") for line in read_text(file).removeprefix("\ufeff").split("\n") if line.strip()]
