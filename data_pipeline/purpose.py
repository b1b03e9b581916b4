"""What a caller opens data for, and the account that it gets of how the data was read."""

import math
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from models.card import ModelCard
from util.errors import UsageError

# "sets" are any number of classes for an image, and "values" whatever else a task makes its targets of.
# "optional" is classes if the data has sound ones. With "none", labels and splits are not looked for.
LabelKind = Literal["classes", "sets", "values", "masks", "optional", "none"]


@dataclass(frozen=True)
class Deferral:
    """Lets shards that must be fetched stay unread until they are trained on."""

    val_share: float
    val_limit: int | None
    earlier: Mapping[str, list[Any]]  # the `shards` of the checkpoint that is resumed

    def sample(self, images: int) -> int:
        """How many of so many images a split is drawn from."""
        return pool_size(images, self.val_share, self.val_limit)


def pool_size(images: int, share: float, limit: int | None) -> int:
    return 2 * math.ceil(share * images if limit is None else min(share * images, limit))


@dataclass(frozen=True)
class Purpose:
    labels: LabelKind = "optional"
    channels: int | None = None  # unset: the data's own
    may_change_channels: bool = field(default=False, kw_only=True)  # to the data's, if its bands do not convert
    bands_of: ModelCard | None = field(default=None, kw_only=True)  # whose bands are read, unless --bands is given
    full_precision: bool | None = False  # float32 in place of uint8; with None, if the data has more than 8 bits
    scoring: bool = False  # both splits are then the held-out images or, if the data has no splits, all of it
    is_task_named: bool = False  # by the user, who is then trusted
    card: ModelCard | None = None  # of the model that is resumed or scored, whose classes stand
    card_source: str = ""
    learnt_columns: tuple[str, ...] = ()  # the headings of that model's labels
    is_resumed: bool = False  # its options and its data passed the checks when it began
    uses_unlabelled: bool = False  # though it needs labels
    keeps_made_split: bool = False  # so the data's own splits are pooled
    deferral: Deferral | None = None

    @property
    def needs_labels(self) -> bool:
        return self.labels not in ("optional", "none")


class DoubtfulLabels(UsageError):
    """Nothing is wrong with the data, but it is not clear that it holds classes, or where."""


class NoMasks(UsageError):
    """The data is of another kind."""


@dataclass
class Account:
    flags: dict[str, str] = field(default_factory=dict)  # the options that would read the data the same way
    used_options: set[str] = field(default_factory=set)  # beside those
    unused: Counter[str] = field(default_factory=Counter)  # files and images, by the reason
    unlabelled: int = 0
    notes: list[str] = field(default_factory=list)  # what was assumed, and what looks like a slip

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def leave_out(self, reason: str, count: int) -> None:
        if count:
            self.unused[reason] += int(count)

    def lines(self) -> list[str]:
        read = [f"read as: {as_flags(**self.flags)}"] if self.flags else []
        return read + [f"not used: {count:,} ({reason})" for reason, count in self.unused.items()]


def as_flags(**values: object) -> str:
    """As a shell takes them."""
    return " ".join(f"--{name} {shlex.quote(str(value))}" for name, value in values.items() if value)
