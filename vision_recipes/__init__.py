"""Every script and package of the project, as `vision_recipes.…`. They lie in this folder, or beside it in a checkout.

`from vision_recipes import api` is the way in from Python.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).resolve().parent
if not (_HERE / "main_pretrain.py").exists():
    from ._checkout import CheckoutFinder

    __path__.append(str(_HERE.parent))
    sys.meta_path.insert(0, CheckoutFinder(_HERE.parent))

RECIPES = ("pretrain", "finetune", "linprobe", "cifar", "biggan", "distill", "adapt", "segment")
TOOLS = (
    "suggest",
    "fit",
    "predict",
    "embed",
    "visualize",
    "export",
    "sample",
    "fid",
    "check_data",
    "sweep",
    "compare",
    "baselines",
)


def __getattr__(name: str) -> ModuleType:
    """A tool imports as a script does: `from vision_recipes import predict`."""
    if name not in TOOLS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.tools.{name}")
