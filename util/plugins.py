"""`--plugin FILE.py`: a user's file that registers models, masking rules, targets, optimizers or kinds of label."""

import importlib.util
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from util.errors import UsageError
from util.options import CommandOptions, option

LOADED: list[Path] = []  # for the ranks that a later call starts
_IMPORTING = threading.RLock()  # XLA replicas can be threads


@dataclass(frozen=True, kw_only=True)
class PluginOptions(CommandOptions):
    plugin: tuple[str, ...] = option((), "Python files to import first, on every rank", runtime=True)


def load_plugins(files: Iterable[str]) -> None:
    """Each is imported once in a process, as the module of its name where that is free."""
    with _IMPORTING:
        for file in files:
            path = Path(file).expanduser().resolve()
            if path.suffix != ".py" or not path.is_file():
                raise UsageError(f"--plugin {file} is not a Python file on this machine's disk")
            if not _is_imported(path):
                _import(path)
                LOADED.append(path)


def _is_imported(path: Path) -> bool:
    modules = (sys.modules.get(name) for name in (path.stem, _spare_name(path)))
    return any(Path(getattr(module, "__file__", None) or "").resolve() == path for module in modules)


def _import(path: Path) -> None:
    # Under its own name, what it defines can be pickled for a loader's workers.
    is_free = path.stem.isidentifier() and path.stem not in sys.modules
    if is_free and (found := importlib.util.find_spec(path.stem)):
        is_free = Path(found.origin or "").resolve() == path
    spec = importlib.util.spec_from_file_location(path.stem if is_free else _spare_name(path), path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise  # with its traceback, which is the user's own code


def _spare_name(path: Path) -> str:
    return f"plugin:{path}".replace(".", "_")
