"""Where torch_xla can be had, and why it does not load. Run by `make`, it prints --xla if that is installed."""

import importlib.metadata
import importlib.util
import platform
import re
import sys

_PAIR = "torch==2.9.0 torchvision==0.24.0 torch_xla==2.9.0"


def lack_of_a_build() -> str | None:
    if sys.platform == "linux" and platform.machine() == "x86_64" and sys.version_info < (3, 14):
        return None
    here = f"Python {sys.version_info[0]}.{sys.version_info[1]} on {platform.system()} {platform.machine()}"
    return f"torch_xla has no build for {here}, only for Python up to 3.13 on Linux x86_64"


def why_no_xla(error: ImportError) -> str:
    if library := re.search(r"libpython(\d+\.\d+)[\w.]*", str(error)):
        return (
            f"--xla needs Python's shared library {library[0]}, which is missing. Install it (on Debian or Ubuntu, "
            f"`apt install libpython{library[1]}`), add its folder to LD_LIBRARY_PATH (under conda, "
            "$CONDA_PREFIX/lib), or run without --xla"
        )
    if importlib.util.find_spec("torch_xla") is None:
        if lack := lack_of_a_build():
            return f"--xla needs torch_xla, and {lack}: run without --xla"
        return (
            f"--xla needs torch_xla. Install it with `pip install {_PAIR}` (on a TPU, `torch_xla[tpu]==2.9.0`), "
            "or run without --xla"
        )
    found = " and ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch_xla", "torch"))
    return (
        f"--xla cannot load torch_xla ({error}). Here are {found}, which must both be 2.8 or both 2.9: "
        f"`pip install {_PAIR}`, or run without --xla"
    )


if __name__ == "__main__":
    if importlib.util.find_spec("torch_xla"):
        print("--xla")
    else:
        reason = lack_of_a_build() or "torch_xla is not installed"
        print(f"{reason}. The demo runs without XLA, and XLA's tests are skipped.", file=sys.stderr)
