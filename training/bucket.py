"""Sends a run's files to a bucket on a thread of its own, so that a slow or failing upload never holds up training."""

import shutil
import threading
import time
import uuid
from collections import deque
from pathlib import Path

from upath import UPath

from training.checkpoints import BEST, Save
from training.options import RunOptions
from util import misc
from util.errors import RunError
from util.files import PARTIAL_PREFIX, write_text
from util.storage import is_file, publish, read_text

_OWNER_FILE = ".lock"
_UPLOAD_INTERVAL_SECONDS = 60  # between saves, the log and the events go this often, and failed uploads are tried again
RETRY_SECONDS = (1, 3, 9)  # the pauses before a run that is ending gives up


class Uploads:
    """Keeps `bucket` a copy of the local `folder`. A checkpoint stays on the disk only until it has arrived."""

    def __init__(self, folder: Path, bucket: UPath, options: RunOptions) -> None:
        self.folder, self.bucket, self.options = folder, bucket, options
        self._waiting: deque[Save] = deque()
        self._sent: dict[str, tuple[int, int]] = {}  # name: the size and time of the version that is there
        self._owner: str | None = None
        self._is_taken_over = self._is_closed = False
        self._failure: str | None = None
        self._reported: str | None = None
        self._sending, self._queueing, self._wake = threading.Lock(), threading.Lock(), threading.Event()
        threading.Thread(target=self._send_when_woken, daemon=True).start()

    def take_over(self) -> None:
        """A bucket has no locks. The latest run to start signs the folder, and an earlier one stops on seeing that."""
        owner, signature = uuid.uuid4().hex, self.folder / f"{PARTIAL_PREFIX}owner"
        write_text(signature, owner)
        publish(signature, self.bucket / _OWNER_FILE)
        signature.unlink()
        self._owner = owner

    def add_checkpoint(self, save: Save) -> None:
        with self._queueing:
            self._waiting.append(save)
            self._drop_outdated()
        self._wake.set()

    def report(self) -> None:
        """For the training thread, which alone knows its rank."""
        if self._is_taken_over:
            raise RunError(f"another run has started in {self.bucket}, so this one stops writing there")
        if self._failure and not self._reported:
            misc.warn(f"{self._failure}. Training goes on and will try again; the earlier checkpoints are whole")
        elif self._reported and not self._failure:
            misc.say(f"uploads to {self.bucket} work again")
        self._reported = self._failure

    def flush(self) -> None:
        """Returns once everything has arrived."""
        for pause in (0, *RETRY_SECONDS):
            time.sleep(pause)
            self._send()
            self.report()
            if not self._failure:
                return
        raise RunError(self._failure)

    def close(self) -> None:
        """Removes the local folder or, if something has not arrived, says where that is kept."""
        try:
            self.flush()
        except RunError as error:
            raise RunError(f"{error}. {self._keep_unsent()}") from None
        finally:
            self._is_closed = True
            self._wake.set()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _keep_unsent(self) -> str:
        with self._sending:
            self._is_closed = True
            for waiting in self._waiting:
                waiting.publish(UPath(self.folder))
            kept = self.folder.rename(f"{self.folder}-unsent-{uuid.uuid4().hex[:8]}")
        advice = f": to continue from there, add --resume {kept}" if self._waiting else ""
        return f"The earlier checkpoints are whole, and what has not arrived is kept in {kept}{advice}"

    def _send_when_woken(self) -> None:
        while not self._is_closed:
            self._wake.wait(_UPLOAD_INTERVAL_SECONDS)
            self._wake.clear()
            self._send()

    def _send(self) -> None:
        with self._sending:
            if self._is_closed:
                return
            try:
                self._send_small_files()  # first, since a checkpoint is resumed under its config and its split
                while self._waiting and self._still_owns_folder():
                    first = self._waiting[0]
                    publish(first.file, self.bucket / first.file.name)
                    first.publish(self.bucket)
                    with self._queueing:
                        self._waiting.popleft().file.unlink()
                    if self._wake.is_set():  # the log has changed too
                        self._wake.clear()
                        self._send_small_files()
                self._failure = None
            except Exception as error:  # each driver has its own kinds
                self._failure = f"cannot upload to {self.bucket}: {str(error) or type(error).__name__}"

    def _send_small_files(self) -> None:
        files = {file: file.stat() for file in self.folder.iterdir() if file.name[0] != "." and file.is_file()}
        versions = {file: (stat.st_size, stat.st_mtime_ns) for file, stat in files.items()}
        changed = [file for file, version in versions.items() if self._sent.get(file.name) != version]
        if changed and self._still_owns_folder():
            for file in changed:
                snapshot = shutil.copyfile(file, self.folder / f"{PARTIAL_PREFIX}upload")  # the events keep growing
                publish(snapshot, self.bucket / file.name)
                self._sent[file.name] = versions[file]

    def _still_owns_folder(self) -> bool:
        signature = self.bucket / _OWNER_FILE
        self._is_taken_over |= bool(self._owner) and is_file(signature) and read_text(signature) != self._owner
        return not self._is_taken_over

    def _drop_outdated(self) -> None:
        """Those that later ones would replace on arrival. The first may be on its way, and the newest is needed."""
        later_bests = int(BEST in self._waiting[-1].also)
        for waiting in reversed(list(self._waiting)[1:-1]):
            if not waiting.also or (waiting.also == [BEST] and later_bests >= self.options.keep_best):
                self._waiting.remove(waiting)
                waiting.file.unlink()
            later_bests += BEST in waiting.also
