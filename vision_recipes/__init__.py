"""The installed command. The recipes' scripts and packages lie inside this folder, or beside it in a checkout.

`from vision_recipes.models import load` touches nothing else, so it works next to a `models/` of your own.
`from vision_recipes import main_pretrain` puts the scripts' folder on `sys.path`, as running one of them does.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).resolve().parent
ROOT = _HERE if (_HERE / "main_pretrain.py").exists() else _HERE.parent
if ROOT != _HERE:
    __path__.append(str(ROOT))

RECIPES = ("pretrain", "finetune", "linprobe", "cifar", "biggan")
TOOLS = ("predict", "embed", "visualize", "export", "sample", "fid", "check_data", "sweep", "compare")
_MODULES = {
    **{f"main_{name}": f"main_{name}" for name in RECIPES},
    **{f"engine_{name}": f"engine_{name}" for name in ("pretrain", "finetune", "gan")},
    **{name: f"tools.{name}" for name in TOOLS},
    "misc": "util.misc",
}


def __getattr__(name: str) -> ModuleType:
    if name not in _MODULES:
        raise AttributeError(f"module 'vision_recipes' has no attribute {name!r}")
    for package in ("models", "util", "recipes", "training", "evaluation", "data_pipeline", "tools"):
        taken = getattr(sys.modules.get(package), "__file__", None)
        if taken and not Path(taken).resolve().is_relative_to(ROOT):
            raise ImportError(
                f"the recipes need the name `{package}`, which {taken} has taken: "
                "run them with the `vision-recipes` command, in a process of their own"
            )
    if sys.path[:1] != [str(ROOT)]:
        sys.path.insert(0, str(ROOT))
    return importlib.import_module(_MODULES[name])
