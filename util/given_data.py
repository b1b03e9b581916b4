"""Data that a call from Python gives as an object, where a command line would give a path."""

from dataclasses import dataclass, field
from typing import Any

_MARK = "<Dataset of "


@dataclass(frozen=True)
class GivenData:
    """An option's value. Configs and checkpoints keep only its name, so a run that resumes is given it again."""

    name: str
    content: Any = field(compare=False, repr=False)  # a Dataset, an array, a DataFrame or a list of paths

    @classmethod
    def of(cls, content: Any, digest: str) -> "GivenData":
        return cls(f"{_MARK}{len(content)} images, {digest}>", content)

    def __str__(self) -> str:
        return self.name


Data = str | GivenData


def is_given(data: object) -> bool:
    """Also true of the name that was kept in its place."""
    return str(data).startswith(_MARK)


def length_named(data: Data) -> int:
    return int(str(data).removeprefix(_MARK).split()[0])
