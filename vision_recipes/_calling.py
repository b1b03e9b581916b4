"""How a call of `api` becomes one of a command's `main`."""

import inspect
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch.utils.data import Dataset

from data_pipeline.sources.dataset_items import given_data
from util.calls import Call, Keyword, OnEpoch, calling
from util.errors import UsageError
from util.given_data import GivenData
from util.options import Spec, specs
from util.process_state import left_as_found


class Indexed(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


Text = str | os.PathLike[str]
Data = Text | Indexed | Dataset[Any]
Main = Callable[[Sequence[object]], Any]
Function = TypeVar("Function", bound=Callable[..., Any])

KEYWORDS: dict[str, dict[str, Spec]] = {}  # of each call, beside its named parameters
_DATA_OPTIONS = ("data_path", "val_data", "input", "real", "fake")
_ONE_AT_A_TIME = threading.RLock()  # calls share the process's generators and its backend


def call(main: Main, options: Mapping[str, Any], on_epoch: OnEpoch | None = None, **named: Any) -> Any:
    """`named` are the options that the call takes as parameters of its own."""
    named = {name: value for name, value in named.items() if value is not None}
    if twice := named.keys() & options.keys():
        raise UsageError(f"{min(twice)} is given twice: as a keyword, and as one of the call's first arguments")
    if on_epoch is not None and not callable(on_epoch):
        raise UsageError(f"on_epoch is a function that takes a line of log.txt, and not {on_epoch!r}")
    values = {**options, **named}
    with _ONE_AT_A_TIME, left_as_found(), torch.inference_mode(False), torch.enable_grad():
        for option in _DATA_OPTIONS:
            if not isinstance(dataset := values.get(option), str | os.PathLike | None):
                given = given_data(dataset)
                twins = [other for other in values.values() if isinstance(other, GivenData) and other == given]
                if any(twin.content is not dataset for twin in twins):  # in their labels, or in a few images
                    given = GivenData(f"{given.name.removesuffix('>')}, {option}>", dataset)
                values[option] = given
        with calling(Call(on_epoch)):
            return main([Keyword(name, value) for name, value in values.items()])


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
