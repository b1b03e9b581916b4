"""What every call of `api` does around its command, and how its keywords are shown."""

import inspect
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch
from torch.utils.data import Dataset

from data_pipeline.readers.datasets import given_data
from models.secrets import without_secrets
from util.cli import ignoring_closed_output
from util.errors import UsageError, causes
from util.files import needing_room
from util.given_data import GivenData
from util.options import OnEpoch, PythonCall, Spec, specs
from util.process_state import process_state_restored


class Indexed(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class DataFrame(Protocol):
    """pandas', which need not be installed."""

    @property
    def columns(self) -> Any: ...


Text = str | os.PathLike[str]
Data = Text | Sequence[Text] | DataFrame | Indexed | Dataset[Any]
Main = Callable[[list[Any]], Any]
Function = TypeVar("Function", bound=Callable[..., Any])

KEYWORDS: dict[str, dict[str, Spec]] = {}  # of each call, beside its named parameters
_OPTIONAL_DATA = ("data_path", "val_data")
_DATA_OPTIONS = (*_OPTIONAL_DATA, "input", "real", "fake")
_ONE_AT_A_TIME = threading.RLock()  # calls share the process's generators and its backend
_RUNNING: list[PythonCall] = []  # several, while an `on_epoch` makes a call of its own


@contextmanager
def calling(keywords: Mapping[str, Any], on_epoch: OnEpoch | None = None, **named: Any) -> Iterator[dict[str, Any]]:
    """Yields the values for `build_options`. `named` are the options that the call takes as parameters of its own."""
    named = {name: value for name, value in named.items() if value is not None or name not in _OPTIONAL_DATA}
    if twice := named.keys() & keywords.keys():
        raise UsageError(f"{min(twice)} is given twice: as a keyword, and as one of the call's first arguments")
    if on_epoch is not None and not callable(on_epoch):
        raise UsageError(f"on_epoch is a function that takes a line of log.txt, and not {on_epoch!r}")
    call = PythonCall(on_epoch)
    with (
        _ONE_AT_A_TIME,
        process_state_restored(is_nested=bool(_RUNNING)),
        torch.inference_mode(False),
        torch.enable_grad(),
        ignoring_closed_output(),
        needing_room(),
    ):
        _RUNNING.append(call)
        try:
            yield _with_given_data({**keywords, **named}) | {"python_call": call}
        except Exception as error:
            for cause in causes(error):  # a traceback shows them all
                cause.args = tuple(without_secrets(part) if isinstance(part, str) else part for part in cause.args)
            raise
        finally:
            _RUNNING.pop()


def _with_given_data(values: dict[str, Any]) -> dict[str, Any]:
    for option in _DATA_OPTIONS:
        if not isinstance(data := values.get(option), str | os.PathLike | None):
            given = given_data(data)
            namesakes = [other for other in values.values() if isinstance(other, GivenData) and other == given]
            if any(other.content is not data for other in namesakes):  # they differ in labels, or in a few images
                given = GivenData(f"{given.name.removesuffix('>')}, {option}>", given.content)
            values[option] = given
    return values


def takes(options_class: type) -> Callable[[Function], Function]:
    """Shows the options to `help` and to notebooks, as the function's own keywords. Editors read keywords.py."""

    def spell_out(function: Function) -> Function:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        taken = {*signature.parameters, "input", "data_path"}
        declared = {name: spec for name, spec in specs(options_class).items() if name not in taken}
        KEYWORDS[function.__name__] = declared
        shown = {"config": ("Text | None", None)} if "resume" in declared else {}
        shown |= {name: (type_of(spec), spec.default) for name, spec in declared.items()}
        keyword = inspect.Parameter.KEYWORD_ONLY
        named += [inspect.Parameter(name, keyword, default=d, annotation=kind) for name, (kind, d) in shown.items()]
        vars(function)["__signature__"] = signature.replace(parameters=named)
        helps = "".join(f"\n{name}: {spec.declared.help}" for name, spec in declared.items())
        function.__doc__ = f"{function.__doc__}\n{helps}"
        return function

    return spell_out


def type_of(spec: Spec) -> str:
    """What the option's keyword takes, as source text."""
    kind = spec.kind.__args__[0] if spec.is_sequence else spec.kind
    if spec.declared.registry is not None:
        text = "str"
    elif spec.choices:
        text = f"Literal[{', '.join(map(repr, spec.choices))}]".replace("'", '"')
    else:
        text = "Text" if kind is str else kind.__name__
    text += f" | Sequence[{text}]" * spec.is_sequence + " | bool" * bool(spec.declared.bare)
    return text + " | None" * (spec.optional or spec.is_sequence)
