"""Checkpoints that never reached their bucket. They stay on the disk as a run's folder, for a later start to send."""

import shutil
import time
from pathlib import Path

from upath import UPath

from models.errors import ModelError
from models.formats.files import locate, read_file
from training.checkpoints import ALSO_NAMED, LAST, SAVING_PREFIX, Save, best_names, newest_first, numbered
from training.options import RunOptions
from training.resuming import changed_options, newest_whole, saved_options
from util import misc
from util.storage import is_file, publish, read_text

OWNER_FILE = ".lock"  # names the latest start: in the bucket, and in that start's local folder


def set_aside(staging: Path, saves: list[tuple[Path, list[str]]], options: RunOptions) -> Path:
    """Gives the saves their names, and the local folder one that no later start writes to."""
    for file, also in saves:
        Save(file, also, UPath(staging), options).publish()
    return staging.rename(f"{staging}-unsent-{time.time_ns()}")


def clear_staging(staging: Path, options: RunOptions) -> None:
    """Of what a killed run left there, its whole checkpoints are kept."""
    saves = []
    for file in sorted(staging.glob(f"{SAVING_PREFIX}*")):
        try:
            saves.append((file, read_file(file).get(ALSO_NAMED, [])))
        except ModelError:  # it was being written
            file.unlink()
    if saves or newest_first(UPath(staging)):
        set_aside(staging, saves, options)
    shutil.rmtree(staging, ignore_errors=True)


def newer_unsent(staging: Path, bucket: UPath, arrived: UPath | None, options: RunOptions) -> UPath | None:
    """A checkpoint on this disk that continues the bucket's run from `arrived`, which is the newest there."""
    kept = sorted(file.parent for file in staging.parent.glob(f"{staging.name}-unsent-*/{LAST}"))
    if not kept:
        return None
    local = newest_whole(UPath(kept[-1]))
    if local and is_file(bucket / OWNER_FILE):  # or else the folder was emptied, to start again
        owner = local.parent / OWNER_FILE
        if is_file(owner) and read_text(owner) == read_text(bucket / OWNER_FILE):  # nothing has started there since
            return local
        content = read_file(locate(local))
        is_behind = arrived is not None and content["step"] < read_file(locate(arrived)).get("step", 0)
        if not is_behind and not changed_options(saved_options(content, type(options)), options):
            return local
    misc.say(f"{kept[-1]} never reached {bucket}, which has changed since. It is left there, and is not used")
    return None


def send_unsent(newest: UPath, bucket: UPath, options: RunOptions) -> None:
    """The folder of `newest`, which is removed once all of it has arrived."""
    kept, bests = Path(str(newest.parent)), best_names(options)
    for file in kept.iterdir():
        if not file.name.startswith((".", "checkpoint-")) and file.is_file():
            publish(file, bucket / file.name)
    publish(kept / newest.name, bucket / LAST)
    new_bests = [name for name in bests if (kept / name).exists()]
    for name, older in reversed(list(zip(bests, bests[len(new_bests) :], strict=False))):
        if new_bests and is_file(bucket / name):
            publish(bucket / name, bucket / older)
    for name in (*new_bests, *(file.name for file in numbered(newest.parent).values())):
        publish(kept / name, bucket / name)
    shutil.rmtree(kept)
