"""Which folder a run gets, and which checkpoint it resumes from. The master decides, and all ranks follow."""

import itertools
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from models.errors import ModelError
from models.formats.files import locate, verify
from training.checkpoints import newest_first
from training.options import RunOptions
from util import misc
from util.config import AUTOMATIC, read_config
from util.errors import UsageError
from util.files import PARTIAL_PREFIX
from util.options import plain_values

DEFAULT_PARENT = Path("output_dir")
LOCK_SECONDS = 6  # a killed run's loader workers hold its lock for up to 5 more
BATCH_OPTIONS = {"batch_size", "effective_batch_size", "accum_iter"}


class RunFolder:
    """Created and locked on the master."""

    def __init__(self, options: RunOptions, recipe: str) -> None:
        self._lock: FileLock | None = None
        self._is_new = False
        try:
            self.path, self.resume_from = misc.on_master(lambda: self._claim(options, recipe))
        except BaseException:
            self.release()
            raise
        if self.resume_from and not misc.vote(self.resume_from.exists(), "all"):
            raise UsageError(f"not every host can read {self.resume_from}: keep the run on a shared file system")

    def release(self) -> None:
        if self._lock is None:
            return
        self._lock.release()
        lock_file = Path(self._lock.lock_file)
        if self._is_new and set(lock_file.parent.iterdir()) <= {lock_file}:  # refused before it began
            with suppress(OSError):
                lock_file.unlink(missing_ok=True)
                lock_file.parent.rmdir()

    def _claim(self, options: RunOptions, recipe: str) -> tuple[Path, Path | None]:
        automatic = options.resume in AUTOMATIC
        checkpoint = None if automatic or not options.resume else _named_checkpoint(options.resume)
        folder = Path(options.output_dir).expanduser() if options.output_dir else None
        folder = folder or (_earlier_folder(options, recipe) if automatic else None)
        try:
            self._is_new = folder is None or not folder.exists()
            folder = folder or _fresh_folder(recipe)
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / ".lock", thread_local=False)
            lock.acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise UsageError(f"another run is using {folder}: wait for it, or choose another --output_dir") from None
        except OSError as error:
            raise UsageError(f"cannot write to the output folder {folder or DEFAULT_PARENT}: {error}") from None
        self._lock = lock
        for leftover in folder.glob(f"{PARTIAL_PREFIX}*"):
            leftover.unlink()

        if automatic:
            checkpoint = _newest_whole(folder) if newest_first(folder) else None
            if checkpoint is None:
                misc.say(f"--resume auto: {folder} has no checkpoint yet")
        elif newest_first(folder) and not (checkpoint and checkpoint.parent.samefile(folder)):
            raise UsageError(
                f"{folder} holds another run's checkpoints: continue it with --resume auto, "
                "or choose another --output_dir"
            )
        return folder, checkpoint


def _named_checkpoint(source: str) -> Path:
    path = locate(source)
    if path.is_dir() and not newest_first(path):
        raise UsageError(f"--resume {source}: that folder holds no checkpoint of a run")
    return _newest_whole(path) if path.is_dir() else path


def _newest_whole(folder: Path) -> Path:
    for path in newest_first(folder):
        try:
            verify(path)
        except ModelError as error:
            misc.warn(f"{error}. Trying the checkpoint before it")
        else:
            return path
    raise UsageError(f"every checkpoint in {folder} is damaged: move them away to start again")


def _fresh_folder(recipe: str) -> Path:
    stem = f"{recipe}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        with suppress(FileExistsError):
            folder = DEFAULT_PARENT / (stem if attempt == 1 else f"{stem}-{attempt}")
            folder.mkdir(parents=True)
            break
    return folder


def _earlier_folder(options: RunOptions, recipe: str) -> Path | None:
    """For `--resume auto` with no folder: the original programs' default one, or the latest run of these options."""
    if newest_first(DEFAULT_PARENT):
        return DEFAULT_PARENT
    for config in sorted(DEFAULT_PARENT.glob(f"{recipe}-*/config.yaml"), reverse=True):
        with suppress(UsageError):
            saved = type(options)(**read_config(type(options), config)[-1])
            if not changed_options(plain_values(saved), options) and newest_first(config.parent):
                return config.parent
    return None


def changed_options(saved: dict[str, Any], options: RunOptions) -> list[str]:
    """Those that make it another run. How the batch is divided does not, as long as its size stays."""
    return [
        f"{name} {saved[name]} -> {value}"
        for name, value in plain_values(options, runtime=False).items()
        if name in saved and name not in BATCH_OPTIONS and saved[name] != value and [saved[name]] != value
    ]
