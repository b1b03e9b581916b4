"""A run's checkpoint files: their names, and writing them while training goes on."""

import itertools
import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from upath import UPath

from models.formats.files import locate, read_file
from training.options import RunOptions
from util.errors import RunError
from util.files import PARTIAL_PREFIX, replacing
from util.storage import has_atomic_writes, is_file, move, names_in, publish, remove

LAST, BEST = "checkpoint-last.pth", "checkpoint-best.pth"
PREVIOUS = f"{LAST}.bak"
ALSO_NAMED = "also_named"  # a checkpoint's entry: the names that it gets beside the last one's
SAVING_PREFIX = f"{PARTIAL_PREFIX}save-"


def numbered(folder: UPath) -> dict[int, UPath]:
    """Oldest first."""
    return {epoch: folder / name for epoch, name in _numbered(names_in(folder))}


def newest_first(folder: UPath) -> list[UPath]:
    names = names_in(folder)
    candidates = [LAST, PREVIOUS, *(name for _, name in reversed(_numbered(names))), BEST]
    return [folder / name for name in candidates if name in names]


def _numbered(names: Iterable[str]) -> list[tuple[int, str]]:
    return sorted((int(found[1]), name) for name in names if (found := re.fullmatch(r"checkpoint-(\d+)\.pth", name)))


def best_names(options: RunOptions) -> list[str]:
    """Newest first."""
    return [BEST, *(f"checkpoint-best-{place}.pth" for place in range(2, options.keep_best + 1))]


def remove_outdated(folder: UPath, options: RunOptions) -> None:
    if options.keep_last is None:
        return
    for epoch, old in list(reversed(numbered(folder).items()))[options.keep_last :]:
        if not (options.keep_every and (epoch + 1) % options.keep_every == 0):
            remove(old)


class Save:
    """A written checkpoint that has yet to get its names in `folder`: checkpoint-last.pth, and those in `also`."""

    def __init__(self, file: Path, also: list[str], folder: UPath, options: RunOptions) -> None:
        self.file, self.also, self._folder = file, also, folder
        self._is_there = Path(str(folder)) == file.parent
        shifts = reversed(list(itertools.pairwise(best_names(options)))) if BEST in also else ()
        if has_atomic_writes(folder):  # the run can resume after one upload, and `finish_copies` then does the rest
            self._name, kept = LAST, []
        else:  # the last one is named last: a run resumed from it finds everything else from that step in place
            self._name, kept = file.name, [(LAST, PREVIOUS)]
        self._copies = [*shifts, *((self._name, name) for name in also), *kept]

    def publish(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """After a failure it goes on where it was, so no half-made file is ever copied."""
        if not self._is_there:
            publish(self.file, self._folder / self._name, on_progress)
            self._is_there = self._name == LAST  # a move that fails may have taken the other name away
        while self._copies:
            on_progress()
            source, target = (self._folder / name for name in self._copies[0])
            if source.name == self._name:
                publish(source, target)  # a link would share the original's damage
            else:
                _duplicate(source, target)
            del self._copies[0]
        if self._name != LAST:
            move(self._folder / self._name, self._folder / LAST)


def finish_copies(folder: UPath) -> None:
    """Gives the last checkpoint its other names, in case its run was killed before that."""
    for name in read_file(locate(folder / LAST)).get(ALSO_NAMED, []):
        if name == BEST or (_numbered([name]) and not is_file(folder / name)):
            publish(folder / LAST, folder / name)


def _duplicate(file: UPath, second: UPath) -> None:
    """For a file that is about to be replaced. Renaming it would leave a moment with no file of its name."""
    if not is_file(file):
        return
    if not file.protocol:
        with suppress(OSError), replacing(Path(str(second))) as partial:  # not every file system has links
            os.link(str(file), partial)
            return
    publish(file, second)


class CheckpointWriter:
    """One write at a time, on a thread. A file has its name only once it is whole and on disk.

    For a run in a bucket, `upload` takes over each written file.
    """

    def __init__(self, folder: Path, options: RunOptions, upload: Callable[[Path, list[str]], None] | None) -> None:
        self.folder, self.options, self._upload = folder, options, upload
        self.cpu_seconds = 0.0  # of the latest write
        self._thread, self._count = ThreadPoolExecutor(1), itertools.count()
        self._writing: Future[None] | None = None

    def write(self, checkpoint: dict[str, Any], also: list[str]) -> None:
        """`checkpoint` must be a copy that training does not touch."""
        self.wait()
        self._writing = self._thread.submit(self._write, checkpoint, also)

    @property
    def is_busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def raise_if_failed(self) -> None:
        if not self.is_busy:
            self.wait()

    def _write(self, checkpoint: dict[str, Any], also: list[str]) -> None:
        started = time.thread_time()
        file = self.folder / f"{SAVING_PREFIX}{next(self._count):09}.pth"
        try:
            with file.open("wb") as stream:
                torch.save(checkpoint | {ALSO_NAMED: also}, stream)
                stream.flush()
                os.fsync(stream.fileno())
            if self._upload:
                self._upload(file, also)
            else:
                Save(file, also, UPath(self.folder), self.options).publish()
                remove_outdated(UPath(self.folder), self.options)
        except (OSError, RuntimeError) as error:
            file.unlink(missing_ok=True)
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise RunError(
                f"cannot write a checkpoint to {self.folder}: {cause}. The earlier checkpoints are whole: "
                "make room, and continue with --resume auto"
            ) from None
        self.cpu_seconds = time.thread_time() - started
