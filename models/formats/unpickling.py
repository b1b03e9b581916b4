"""torch's restricted unpickler, and harmless stand-ins for what other programs save beside their weights."""

import argparse
import pickle
import re
import threading
import zipfile
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch

from ..errors import ModelError

# Logs, scores and settings of MMEngine, Hydra and NumPy, with the built-ins that their pickles mention.
_BOOKKEEPING = re.compile(
    r"(mmengine|omegaconf)\..+|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))"
    r"|builtins\.(getattr|dict|list|int|str|float|bool)|typing\.Any"
)
_ALLOWING = threading.Lock()  # torch has one list of allowed names, and XLA's replicas are threads


class _Unread:
    """Takes any arguments and any state, and does nothing with them."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _posix_text(*parts: str) -> str:
    return str(PurePosixPath(*parts))


def _windows_text(*parts: str) -> str:
    return str(PureWindowsPath(*parts))


def _plain_dict(*default_factory: object) -> dict:
    return {}


_STAND_INS: dict[str, Any] = {
    "argparse.Namespace": argparse.Namespace,
    "collections.defaultdict": _plain_dict,
    **{
        f"{module}.{pure}{system}Path": text
        for module in ("pathlib", "pathlib._local")  # the second is Python 3.13's
        for pure in ("", "Pure")
        for system, text in (("Posix", _posix_text), ("Windows", _windows_text))
    },
}


def unpickle(path: Path) -> dict[str, Any]:
    try:
        with _ALLOWING, torch.serialization.safe_globals([(value, name) for name, value in _stand_ins(path).items()]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # bytes that are not a checkpoint can fail anywhere in the unpickler
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise ModelError(f"{path} holds {named[1]}, which is not loaded because it could run code") from None
        raise ModelError(f"{path} is damaged or not a checkpoint ({type(error).__name__})") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds a {type(content).__name__}, not a checkpoint")
    return content


def _stand_ins(path: Path) -> dict[str, Any]:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    unread = {name: _Unread for name in names if _BOOKKEEPING.fullmatch(name)}
    lightnings_settings = {name: dict for name in names if name.endswith(".AttributeDict")}
    return _STAND_INS | unread | lightnings_settings
