"""What a call from Python has that a command line cannot: values in place of text, Datasets, and a callback."""

import numbers
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from models.registry import REGISTRIES
from util.errors import UsageError
from util.given_data import GivenData
from util.options import Spec, Text
from util.plugins import LOADED, load_plugins

OnEpoch = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Call:
    on_epoch: OnEpoch | None = None


CURRENT: ContextVar[Call | None] = ContextVar("call", default=None)


@contextmanager
def calling(call: Call | None) -> Iterator[None]:
    before = CURRENT.set(call)
    try:
        yield
    finally:
        CURRENT.reset(before)


@dataclass(frozen=True)
class Keyword:
    """Stands in `argv` for a flag and its value. With the value `...`, a required option is left empty."""

    name: str
    value: object

    def text(self, spec: Spec) -> Text | GivenData:
        """The value as it would be typed, so that it is checked as a flag's is."""
        if isinstance(self.value, GivenData):
            return self.value
        value = self.value.tolist() if isinstance(self.value, np.ndarray | torch.Tensor) else self.value
        if isinstance(value, bool) and spec.declared.bare:
            return spec.declared.bare if value else "none"
        if isinstance(value, list | tuple | range):
            return [self._word(item, spec) for item in value]
        return self._word(value, spec)

    def _word(self, value: object, spec: Spec) -> str:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        is_switch = isinstance(value, bool | np.bool_)
        if spec.kind is bool if is_switch else isinstance(value, str | numbers.Real | torch.device | None):
            return str(value)
        given = str(value) if is_switch else f"a {type(value).__name__}"
        raise UsageError(f"{self.name} cannot be {given}. Its help says: {spec.declared.help}")


def packed(work: Callable[..., Any], call: Call, file: Path) -> Callable[..., Any]:
    """`work`, for other processes. What a notebook's cells have defined or registered travels by value."""
    added = {kind: registry.added for kind, registry in REGISTRIES.items()}
    with file.open("wb") as stream:
        pickle.dump(list(LOADED), stream)
        try:
            cloudpickle.dump((work, call, added), stream)
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            raise UsageError(
                f"the Dataset, or a part that was registered, cannot be sent to the other processes ({error}). "
                "Open files and connections in __getitem__, not in __init__"
            ) from error
    return partial(_run_packed, file)


def _run_packed(file: Path, *arguments: Any) -> Any:
    with file.open("rb") as stream:
        load_plugins(filter(os.path.exists, pickle.load(stream)))
        work, call, added = pickle.load(stream)
    for kind in added.keys() & REGISTRIES.keys():
        REGISTRIES[kind].added |= added[kind]
    with calling(call):
        return work(*arguments)


@contextmanager
def main_not_run_again() -> Iterator[None]:
    """A spawned process runs its parent's script again, unless that is a package's `__main__`. A call needs none."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec("__main__", None) if CURRENT.get() else spec
    try:
        yield
    finally:
        main.__spec__ = spec
