"""A script: imports each module of `vision_recipes`, and prints what that changed in the process, as JSON."""

import ast
import importlib
import json
import logging
import os
import random
import signal
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageFile


def state():
    return {
        "path": sys.path[:],
        "finders": [sys.meta_path[:], sys.path_hooks[:]],
        "hooks": [sys.stdout, sys.stderr, sys.excepthook, warnings.showwarning, sys.getrecursionlimit()],
        "environment": {name: value for name, value in os.environ.items() if name != "PJRT_DEVICE"},
        "warnings": warnings.filters[:],
        "logging": [logging.root.level, logging.root.handlers[:], logging.root.manager.disable],
        "pillow": [Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, Image.core.get_blocks_max()],
        "matplotlib": repr(dict(dict.items(matplotlib.rcParams))),
        "random": [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()],
        "torch": [torch.get_num_threads(), torch.get_default_dtype(), torch.get_float32_matmul_precision()],
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "threads": threading.enumerate(),
    }


def import_libraries(files):
    """What another library does as it is imported is not ours to answer for."""
    for node in (node for file in files for node in ast.parse(file.read_text()).body):
        is_absolute = isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0)
        if is_absolute and "vision_recipes" not in (line := ast.unparse(node)):
            exec(line, {})


def main(package):
    files = sorted(package.rglob("*.py"))
    import_libraries(files)
    changes = {}
    sys.addaudithook(lambda event, details: event == "ctypes.dlsym" and changes.update(allocator=details[1]))
    for file in files:
        name = ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        if name.endswith("backends.xla"):
            continue
        before = state()
        importlib.import_module(name)
        if changed := [part for part, value in state().items() if value != before[part]]:
            changes[name] = changed
    with suppress(ImportError):
        os.environ["PJRT_DEVICE"] = "CPU"
        importlib.import_module("torch_xla.distributed.spmd")
        before = state()
        importlib.import_module("vision_recipes.util.backends.xla")
        if changed := [part for part, value in state().items() if value != before[part]]:
            changes["xla"] = changed
    short = {path.stem for path in package.iterdir()} - {"__main__"}
    print(json.dumps({"changes": changes, "short names": sorted(short & sys.modules.keys()), "modules": len(files)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
