"""Options are fields of frozen dataclasses. Each is declared once; flags and YAML keys come from the declaration."""

import dataclasses
import inspect
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
import torch

from models.registry import Registry
from models.secrets import without_secrets
from util.errors import UsageError, did_you_mean
from util.given_data import GivenData

Text = str | list[str]  # a value as typed: scalars stay text until the option's type converts them
_LARGEST_WHOLE = 10**12  # for an option with no limit of its own
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
OnEpoch = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class PythonCall:
    """What a call of `api` has that a command line cannot."""

    on_epoch: OnEpoch | None = None


@dataclass(frozen=True, kw_only=True)
class CommandOptions:
    # These have no declaration, so they are no flags and are never stored.
    python_call: PythonCall | None = dataclasses.field(default=None, compare=False, repr=False)
    config_files: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)  # --config and its bases


@dataclass(frozen=True)
class Declaration:
    help: str
    low: float | None = None
    high: float | None = None
    above: float | None = None
    below: float | None = None
    aliases: tuple[str, ...] = ()
    opposite: str | None = None  # another name for "false", as `cls_token` is for `global_pool`
    unset: str | None = None  # another spelling of "not given", as -1 is in the original programs
    bare: str | None = None  # what the flag means with no value after it
    required: bool = False
    positional: bool = False  # may also be given without its flag
    runtime: bool = False  # says how or where a run executes, and does not change what it computes
    registry: "Registry[Any] | None" = None  # the value names one of its parts


def option(default: Any, help: str, **details: Any) -> Any:
    """A dataclass field that is also a flag and a config key. `details` are those of `Declaration`."""
    return dataclasses.field(default=default, metadata={"declaration": Declaration(help, **details)})


def redefault(owner: type, name: str, default: Any) -> Any:
    """An inherited option with another default."""
    return dataclasses.field(default=default, metadata={"declaration": specs(owner)[name].declared})


@dataclass(frozen=True)
class Spec:
    """An option's declaration together with its name and type."""

    name: str
    kind: Any  # of a union, its first member
    optional: bool
    default: Any
    declared: Declaration

    @property
    def is_sequence(self) -> bool:
        return typing.get_origin(self.kind) is tuple

    @property
    def choices(self) -> tuple[str, ...]:
        if self.declared.registry is not None:
            return tuple(self.declared.registry)
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    def convert(self, value: object) -> Any:
        """Checks a flag's text or a keyword's value alike.

        Raises ValueError with the end of a sentence that begins with the option's name.
        """
        if isinstance(value, GivenData):
            return value
        text = self._as_text(value)
        if text in ([], [self.declared.unset], self.declared.unset) or _is_null(text, self.choices):
            if self.optional:
                return None
            if self.is_sequence:
                return ()
            raise ValueError("needs a value")
        if self.kind == tuple[str, ...]:
            return (text,) if isinstance(text, str) else tuple(text)
        if self.is_sequence:
            parts = re.split(r"[\s,x×]+", (text if isinstance(text, str) else " ".join(text)).strip())
            return tuple(self._scalar(typing.get_args(self.kind)[0], part) for part in parts)
        if not isinstance(text, str):
            raise ValueError(f"takes one value, not the list {text}")
        return self._scalar(self.kind, text.strip())

    def _as_text(self, value: object) -> Text:
        value = value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value
        if isinstance(value, bool) and self.declared.bare:
            return self.declared.bare if value else "none"
        return [self._word(item) for item in value] if isinstance(value, list | tuple | range) else self._word(value)

    def _word(self, value: object) -> str:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        is_switch = isinstance(value, bool | np.bool_)
        if self.kind is bool if is_switch else isinstance(value, str | numbers.Real | torch.device | None):
            return str(value)
        given = str(value) if is_switch else f"a {type(value).__name__}"
        raise ValueError(f"cannot be {given}. Its help says: {self.declared.help}")

    def _scalar(self, kind: Any, text: str) -> Any:
        if self.choices:
            for choice in self.choices:
                if choice.casefold() == text.casefold():
                    return choice
            hint = did_you_mean(text, self.choices)
            if self.declared.registry is not None:
                hint += " If a file of yours registers it, add --plugin FILE.py"
            raise ValueError(f'is one of {", ".join(self.choices)}, not "{text}".{hint}')
        if kind is bool:
            if text.casefold() not in _BOOLEANS:
                raise ValueError(f'is true or false, not "{text}"')
            return _BOOLEANS[text.casefold()]
        return text if kind is str else self._in_range(_number(kind, text))

    def _in_range(self, value: float) -> float:
        limits = self.declared
        if limits.low is not None and value < limits.low:
            raise ValueError(f"must be at least {limits.low}, not {value}")
        if limits.high is not None and value > limits.high:
            raise ValueError(f"must be at most {limits.high}, not {value}")
        if limits.high is None and isinstance(value, int) and abs(value) > _LARGEST_WHOLE:
            raise ValueError(f"must be at most {_LARGEST_WHOLE:,}, not {value}")
        if limits.above is not None and value <= limits.above:
            raise ValueError(f"must be above {limits.above}, not {value}")
        if limits.below is not None and value >= limits.below:
            raise ValueError(f"must be below {limits.below}, not {value}")
        return value


def _is_null(text: Text, choices: tuple[str, ...]) -> bool:
    word = text[0] if isinstance(text, list) and len(text) == 1 else text
    return isinstance(word, str) and word.strip().casefold() in {"", "~", "null", "none"} - set(choices)


def _number(kind: type, text: str) -> float:
    try:
        return kind(int(text))  # exact, however large
    except (ValueError, OverflowError):
        pass
    try:
        value = float(text)
    except ValueError:
        hint = " Write numbers with a decimal point and no commas." if "," in text else ""
        raise ValueError(f'is a number, not "{text}".{hint}') from None
    if not math.isfinite(value) or (kind is int and not value.is_integer()):
        raise ValueError(f'is a {"whole" if kind is int else "finite"} number, not "{text}"')
    return kind(value)


@cache
def specs(options_class: type) -> dict[str, Spec]:
    hints: dict[str, Any] = {}
    for owner in reversed(options_class.__mro__):  # `Any` keeps an inherited type, where only the default changes
        hints |= {name: kind for name, kind in inspect.get_annotations(owner).items() if kind is not Any}
    found = {}
    for field in dataclasses.fields(options_class):
        if "declaration" in field.metadata:
            kind = hints[field.name]
            kinds = typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)
            optional = type(None) in kinds
            found[field.name] = Spec(field.name, kinds[0], optional, field.default, field.metadata["declaration"])
    return found


@cache
def spellings(options_class: type) -> dict[str, tuple[Spec, bool]]:
    """Every name that an option answers to, and whether that name negates it."""
    names: dict[str, tuple[Spec, bool]] = {}
    for spec in specs(options_class).values():
        names |= dict.fromkeys((spec.name, *spec.declared.aliases), (spec, False))
        if spec.kind is bool:
            names |= dict.fromkeys(filter(None, (f"no_{spec.name}", spec.declared.opposite)), (spec, True))
    return names


def read_option(options_class: type, key: str, given: object, *, file: str | None = None) -> tuple[str, Any]:
    """The field that a flag (or a key of `file`) names, and its typed value."""
    known = spellings(options_class)
    name = key.strip().replace("-", "_")
    if name not in known:
        if file:
            raise UsageError(f'{file}: unknown key "{key}".{did_you_mean(name, known)}')
        raise UsageError(f"unknown flag --{key}.{did_you_mean(name, known, '--')}")
    spec, negated = known[name]
    try:
        value = spec.convert(given)
    except ValueError as error:
        raise UsageError(f"{file}: {key} {error}" if file else f"--{key} {error}") from None
    return spec.name, (not value if negated and value is not None else value)


def plain_values(options: Any, *, runtime: bool = True) -> dict[str, Any]:
    """Options as they are stored, without URLs' secrets. `runtime=False` keeps those that define a run."""
    options_class: type = type(options)
    values = {
        name: getattr(options, name)
        for name, spec in specs(options_class).items()
        if runtime or not spec.declared.runtime
    }
    return {name: _plain(value) for name, value in values.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return without_secrets(str(value)) if isinstance(value, str | GivenData) else value
