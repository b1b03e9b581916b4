"""Every script and package of the project, as `vision_recipes.…`. They lie in this folder, or beside it in a checkout.

`from vision_recipes import api` is the way in from Python.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ._imports import Spellings

_HERE = Path(__file__).resolve().parent
ROOT = _HERE if (_HERE / "main_pretrain.py").exists() else _HERE.parent
_SPELLINGS = Spellings(ROOT, is_checkout=ROOT != _HERE)
if _SPELLINGS.is_checkout:
    __path__.append(str(ROOT))
    _SPELLINGS.install()

RECIPES = ("pretrain", "finetune", "linprobe", "cifar", "biggan", "distill", "segment")
TOOLS = ("predict", "embed", "visualize", "export", "sample", "fid", "check_data", "sweep", "compare", "baselines")
_MODULES = {
    **{f"main_{name}": f"main_{name}" for name in RECIPES},
    **{f"engine_{name}": f"engine_{name}" for name in ("pretrain", "finetune", "gan", "distill", "segment")},
    **{name: f"tools.{name}" for name in TOOLS},
    "misc": "util.misc",
}


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_MODULES[name]}")


class _Package(ModuleType):
    """Programs for the first release go on from `from vision_recipes import main_pretrain` to `import models`."""

    def __getattribute__(self, name: str) -> Any:
        if name not in _MODULES:
            return super().__getattribute__(name)
        _SPELLINGS.install()
        return _module(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (__name__,)


sys.modules[__name__].__class__ = _Package
