"""A run's checkpoint files: their names, and writing them while training goes on."""

import os
import re
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from training.options import RunOptions
from util.errors import RunError
from util.files import replacing

LAST, BEST = "checkpoint-last.pth", "checkpoint-best.pth"
PREVIOUS = f"{LAST}.bak"


def numbered(folder: Path) -> dict[int, Path]:
    """Oldest first."""
    found = (re.fullmatch(r"checkpoint-(\d+)\.pth", path.name) for path in folder.glob("checkpoint-*.pth"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in found if match))


def newest_first(folder: Path) -> list[Path]:
    candidates = [folder / LAST, folder / PREVIOUS, *reversed(numbered(folder).values()), folder / BEST]
    return [path for path in candidates if path.exists()]


class CheckpointWriter:
    """One write at a time, on a thread. A file has its name only once it is whole and on disk."""

    def __init__(self, folder: Path, options: RunOptions) -> None:
        self.folder, self.options = folder, options
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def write(self, checkpoint: dict[str, Any], also: list[str]) -> None:
        """`checkpoint` must be a copy that training does not touch."""
        self.wait()
        self._writing = self._thread.submit(self._write, checkpoint, also)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def _write(self, checkpoint: dict[str, Any], also: list[str]) -> None:
        try:
            # The last one is named last: a run resumed from it finds everything else from that step in place.
            with replacing(self.folder / LAST) as partial:
                with partial.open("wb") as file:
                    torch.save(checkpoint, file)
                if BEST in also:
                    self._shift_earlier_bests()
                for name in also:
                    with replacing(self.folder / name) as copy:
                        shutil.copyfile(partial, copy)  # a link would share the original's damage
                self._duplicate(LAST, PREVIOUS)
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise RunError(
                f"cannot write a checkpoint to {self.folder}: {cause}. The earlier checkpoints are whole: "
                "make room, and continue with --resume auto"
            ) from None
        self._prune()

    def _shift_earlier_bests(self) -> None:
        names = [BEST, *(f"checkpoint-best-{place}.pth" for place in range(2, self.options.keep_best + 1))]
        for newer, older in reversed(list(pairwise(names))):
            self._duplicate(newer, older)

    def _duplicate(self, name: str, second_name: str) -> None:
        """For a file that is about to be replaced. Renaming it would leave a moment with no file of its name."""
        if (self.folder / name).exists():
            with replacing(self.folder / second_name) as partial:
                try:
                    os.link(self.folder / name, partial)
                except OSError:  # a file system without links
                    shutil.copyfile(self.folder / name, partial)

    def _prune(self) -> None:
        if self.options.keep_last is None:
            return
        for epoch, path in list(reversed(numbered(self.folder).items()))[self.options.keep_last :]:
            if not (self.options.keep_every and (epoch + 1) % self.options.keep_every == 0):
                path.unlink()
