"""Takes a run's checkpoints, and skips optional ones that would cost too much time."""

import time
from typing import Any

from models.formats.files import locate, read_file
from training.checkpoints import BEST, LAST, CheckpointWriter
from training.folder import RunFolder
from training.options import RunOptions
from training.state import TrainingState, not_finite
from util import misc
from util.errors import NotFinite
from util.storage import is_file

SAVING_SHARE = 0.01  # of a run's time, for the optional saves after each epoch
_EMPTY_ENTRIES = {"data": None, "progress": None}  # the format has them, whether or not a recipe fills them


class Saver:
    """Every rank calls each method, since each may hold a shard of the state. Only the master writes."""

    def __init__(self, folder: RunFolder, options: RunOptions) -> None:
        self._folder = folder
        self._writer = CheckpointWriter(folder.path, options, folder.uploads.add_checkpoint if folder.uploads else None)
        # A checkpoint that had not been sent is in the bucket once the run has begun.
        self.last_good = folder.place / LAST if folder.has_unsent else folder.resume_from
        self._ended = self._pause = 0.0  # when the latest save let training go on, and for how long it had held it up

    def save(self, state: TrainingState, entries: dict[str, Any], also: list[str]) -> None:
        """`also` are the names that the checkpoint gets beside the last one's."""
        self._writer.wait()  # so that two copies of the state are never in memory
        started = time.monotonic()
        snapshot = state.snapshot()
        if broken := misc.broadcast(not_finite(snapshot)):
            raise NotFinite(f"left values that are not finite in the {broken[0]}")
        if misc.is_main_process():
            self._writer.write(_EMPTY_ENTRIES | snapshot | entries, also)
        self.last_good, self._ended = self._folder.place / LAST, time.monotonic()
        self._pause = self._ended - started

    def is_affordable(self) -> bool:
        cost = self._pause + self._writer.cpu_seconds
        return misc.broadcast(not self._writer.is_busy and cost <= SAVING_SHARE * (time.monotonic() - self._ended))

    def report_failures(self) -> None:
        self._writer.raise_if_failed()
        for uploads in self._folder.all_uploads:
            uploads.report()

    def wait(self) -> None:
        """Returns once the latest checkpoint is on the disk."""
        self._writer.wait()

    def close(self) -> None:
        self._writer.close()

    def flush(self) -> None:
        """Returns once it is in the bucket too."""
        self._writer.wait()
        self.report_failures()
        if self._folder.uploads:
            self._folder.uploads.flush()

    def load_best_weights(self, state: TrainingState) -> bool:
        """Returns whether there were any. Only the modules' entries travel to the other ranks."""

        def read() -> dict[str, Any] | None:
            self.flush()
            if not is_file(best := self._folder.place / BEST):
                return None
            return {name: entry for name, entry in read_file(locate(best)).items() if name in state.modules}

        if (weights := misc.on_master(read)) is None:
            misc.warn(f"{self._folder.place / BEST} is missing, so the run ends on its last weights")
            return False
        state.load_weights(weights)
        return True
