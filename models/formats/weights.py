from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..build import Config
from ..card import ModelCard
from ..record import Record


@dataclass(frozen=True)
class Weights:
    config: Config
    state: dict[str, Tensor]
    card: ModelCard
    source: str
    notes: tuple[str, ...] = ()  # choices made in reading, which the user should hear of
    keeps_pooling: bool = False  # a probe does not turn to the class token
    run: dict[str, Any] | None = None  # the `recipe`, `args` and `data` of the run of ours that saved them
    record: Record | None = None  # None where it is not known what they were trained on
