"""What weights have been trained on, by the digests of the images. It lets a run score them on other images only."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .errors import ModelError

RECORD_FILE = "training_record.npz"  # in an export
_SETS = ("labelled", "unlabelled", "held_out")


def _no_images() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Record:
    """It covers every ancestor of the weights, teachers too. The three sets are sorted."""

    labelled: np.ndarray = field(default_factory=_no_images)  # trained on with their labels
    unlabelled: np.ndarray = field(default_factory=_no_images)  # trained on without
    held_out: np.ndarray = field(default_factory=_no_images)  # by the latest made split, and never learnt with labels
    stages: tuple[dict[str, Any], ...] = ()  # the runs behind the weights, the last one first. None holds a path

    @classmethod
    def merged(cls, records: Sequence["Record"]) -> "Record":
        """An image counts as the most that any of them has seen of it."""
        if len(records) == 1:
            return records[0]
        labelled, unlabelled, held_out = (
            np.unique(np.concatenate([_no_images(), *(getattr(record, name) for record in records)])) for name in _SETS
        )
        unlabelled = np.setdiff1d(unlabelled, labelled, assume_unique=True)
        held_out = np.setdiff1d(held_out, labelled, assume_unique=True)
        stages = {stage["id"]: stage for record in records for stage in record.stages}
        return cls(labelled, unlabelled, held_out, tuple(stages.values()))

    def with_unlabelled(self, digests: np.ndarray) -> "Record":
        """Once the weights have trained on these too."""
        if not len(digests):
            return self
        unlabelled = np.union1d(self.unlabelled, np.setdiff1d(digests, self.labelled))
        return replace(self, unlabelled=unlabelled, held_out=np.setdiff1d(self.held_out, digests))

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> "Record":
        labelled, unlabelled, held_out = (np.asarray(entry[name], np.int64).ravel() for name in _SETS)
        return cls(labelled, unlabelled, held_out, tuple(map(dict, entry["stages"])))

    def entry(self) -> dict[str, Any]:
        """For a checkpoint."""
        return {name: torch.from_numpy(getattr(self, name)) for name in _SETS} | {"stages": list(self.stages)}

    @classmethod
    def read(cls, folder: Path) -> "Record | None":
        if not (file := folder / RECORD_FILE).is_file():
            return None
        try:
            with np.load(file, allow_pickle=False) as arrays:
                return cls.from_entry({**arrays, "stages": json.loads(arrays["stages"].item())})
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ModelError(f"{file} is damaged ({error}): export the model again, or delete that file") from None

    def write(self, folder: Path) -> None:
        arrays: dict[str, Any] = {name: getattr(self, name) for name in _SETS}
        np.savez(folder / RECORD_FILE, **arrays, stages=json.dumps(self.stages))
