from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..build import Config
from ..card import ModelCard
from ..record import Record


@dataclass(frozen=True)
class History:
    """What a source says of how its weights came about."""

    source: str
    record: Record | None = None
    run: dict[str, Any] | None = None  # the `recipe`, `args`, `data`, `step` and `spent` of a checkpoint of ours
    had_labels: bool = False  # in that run


@dataclass(frozen=True)
class Weights:
    config: Config
    state: dict[str, Tensor]
    card: ModelCard
    source: str
    notes: tuple[str, ...] = ()  # choices made in reading, which the user should hear of
    keeps_pooling: bool = False  # a probe does not turn to the class token
    history: History | None = None
