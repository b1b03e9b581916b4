"""Parts that are found by name, so that a plugin adds one without an edit of ours."""

import difflib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from .errors import ModelError

Part = TypeVar("Part")
_Registered = TypeVar("_Registered")
REGISTRIES: dict[str, "Registry[Any]"] = {}  # by kind


class Registry(Mapping[str, Part]):
    def __init__(self, kind: str, **ours: Part) -> None:
        """`kind` is what messages call one of its parts. `ours` cannot be replaced: checkpoints rely on them."""
        self.kind, self._ours = kind, ours
        self.added: dict[str, Part] = {}
        REGISTRIES[kind] = self

    def register(self, name: str) -> Callable[[_Registered], _Registered]:
        """A decorator. A name may be registered again, as when a notebook's cell is run twice."""
        if not isinstance(name, str):
            raise TypeError(f'a {self.kind} is registered under a name, as in @register("mine")')
        if name in self._ours:
            raise ModelError(f'the {self.kind} "{name}" is built in: register yours under another name')

        def add(part: Any) -> Any:
            self.added[name] = part
            return part

        return add

    def __getitem__(self, name: str) -> Part:
        return self._ours[name] if name in self._ours else self.added[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ours | self.added)

    def __len__(self) -> int:
        return len(self._ours) + len(self.added)

    def find(self, name: str, needed_by: object = None) -> Part:
        if name in self:
            return self[name]
        close = difflib.get_close_matches(name, self, n=1)
        hint = f' Did you mean "{close[0]}"?' if close and not needed_by else ""
        asker = f"{needed_by} needs the {self.kind}" if needed_by else f"there is no {self.kind} named"
        raise ModelError(
            f'{asker} "{name}": those at hand are {", ".join(self)}.{hint} '
            "If a file of yours registers it, add --plugin FILE.py"
        )
