"""What runs and tools wrote inside a folder of data, which is no part of it."""

import re
from contextlib import suppress
from pathlib import Path

from data_pipeline.names import names_masks
from models.record import RECORD_FILE
from util.outputs import written_by_us

_RUN_FILES = re.compile(
    r"(log|held_out|wandb-id)\.txt|predictions\.csv|checkpoint-.*|"
    r"(curves|reconstructions|samples|mistakes|confusion|scatter|average_precision|overlays|lr_find)\.png"
)
# Known by their names, so that a copy of the data leaves them out too.
_REPORTS = [
    {"contact_sheet.png"},
    {"comparison.png", "comparison.csv"},
    {"baselines.png", "baselines.csv", "baselines.json"},
    {RECORD_FILE},
]


def is_run_folder(folder: str, names: list[str]) -> bool:
    if "config.yaml" in names and ("log.txt" in names or "checkpoint-last.pth" in names):
        with suppress(OSError):
            return b"\nmax_unreadable:" in Path(folder, "config.yaml").read_bytes()  # an option of every recipe
    return False


def own_files(root: Path, folder: str, names: list[str]) -> set[str]:
    """Those of `names`, in `folder` below `root`. Outputs that the user points at as data are not among them."""
    path = f"{root}/{folder}"
    own = {name for report in _REPORTS if all(name in names for name in report) for name in report}
    if not folder and is_run_folder(path, names):
        own.update(filter(_RUN_FILES.fullmatch, names))
    written = written_by_us(path)
    if not folder and len(written) == len(names):  # such as generated images that are to be scored
        return own
    are_masks = names_masks(Path(folder).name)  # predicted ones, as pseudo-labels
    for name, command in written.items():
        is_manifest = command in ("check-data", "suggest") and name.lower().endswith(".csv")
        if not (is_manifest or (command == "predict" and are_masks and name.endswith((".png", ".tif")))):
            own.add(name)
    return own
