"""Sends a run's files to a bucket on a thread of its own, so that a slow or failing upload never holds up training."""

import shutil
import threading
import time
import uuid
from collections import deque
from concurrent.futures import CancelledError
from pathlib import Path

from upath import UPath

from training.checkpoints import BEST, Save, remove_outdated
from training.options import RunOptions
from training.unsent import OWNER_FILE, set_aside
from util import misc
from util.errors import RunError
from util.files import PARTIAL_PREFIX, write_text
from util.signals import requested_stop
from util.storage import is_file, publish, read_text

_UPLOAD_INTERVAL_SECONDS = 30  # between saves, the log and the events go this often, and failed uploads are tried again
RETRY_SECONDS = (1, 3, 9)  # the pauses before a run that is ending gives up
# For how long nothing may arrive before a warning, before a signal is answered anyway, and before a run ends anyway.
WARN_SECONDS, STOP_SECONDS, END_SECONDS = 25, 45, 600


class Uploads:
    """Keeps `bucket` a copy of the local `folder`. A checkpoint stays on the disk until it has arrived.

    Only its own thread talks to the server while the run trains, since a request may hang for minutes.
    """

    def __init__(self, folder: Path, bucket: UPath, options: RunOptions) -> None:
        self.folder, self.bucket, self.options = folder, bucket, options
        self._waiting: deque[Save] = deque()
        self._sent: dict[str, tuple[int, int]] = {}  # name: the size and time of the version that is there
        self._owner: str | None = None
        self._is_taken_over = self._is_closed = self._is_stopping = self._has_given_up = False
        self._has_warned = self._has_warned_of_deletes = self._has_outdated = False
        self._failure: str | None = None
        self._denied_delete: str | None = None
        self._silent_since: float | None = None  # None if nothing is on its way
        self._awaited: list[threading.Event] = []  # each is set after the next whole try
        self._queueing, self._wake = threading.Lock(), threading.Event()
        threading.Thread(target=self._send_when_woken, daemon=True).start()

    def take_over(self) -> None:
        """A bucket has no locks. The latest run to start signs the folder, and an earlier one stops on seeing that."""
        owner = uuid.uuid4().hex
        write_text(self.folder / OWNER_FILE, owner)
        publish(self.folder / OWNER_FILE, self.bucket / OWNER_FILE)
        self._owner = owner

    def add_checkpoint(self, file: Path, also: list[str]) -> None:
        with self._queueing:
            self._waiting.append(Save(file, also, self.bucket, self.options))
            self._drop_outdated()
        self._wake.set()

    def report(self) -> None:
        """For the training thread, which alone knows its rank."""
        if requested_stop() and not self._is_stopping:  # the request is forgotten before `close`
            self._is_stopping = True
            self._wake.set()  # so that the waits for a run's folder and for its events overlap
        if self._is_taken_over:
            raise RunError(f"another run has started in {self.bucket}, so this one stops writing there")
        if self._denied_delete and not self._has_warned_of_deletes:
            self._has_warned_of_deletes = True
            misc.warn(f"{self._denied_delete}, so --keep_last keeps more than it should. Each save tries again")
        trouble = self._trouble()
        if trouble and not self._has_warned:
            misc.warn(f"{trouble}. Checkpoints stay on this disk until they have arrived")
        elif self._has_warned and not trouble:
            misc.say(f"uploads to {self.bucket} work again")
        self._has_warned = bool(trouble)

    def flush(self) -> None:
        """Returns once everything has arrived."""
        started = time.monotonic()
        for pause in (0, *RETRY_SECONDS):
            time.sleep(pause)
            with self._queueing:
                self._awaited.append(tried := threading.Event())
            self._wake.set()
            while not tried.wait(0.05):
                self.report()
                limit = STOP_SECONDS if self._is_stopping else END_SECONDS
                # However long the server has been away, it gets one more short try.
                if self._has_given_up or (self._silence() > limit and time.monotonic() - started > limit / 4):
                    self._has_given_up = True
                    raise RunError(self._trouble() or f"cannot upload to {self.bucket}")
            self.report()
            if not self._failure:
                return
        raise RunError(self._trouble())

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

    def _silence(self) -> float:
        since = self._silent_since
        return 0 if since is None else time.monotonic() - since

    def _trouble(self) -> str | None:
        silence = self._silence()
        reason = self._failure or (f"nothing has arrived for {silence:.0f} s" if silence > WARN_SECONDS else None)
        return reason and f"cannot upload to {self.bucket}: {reason}"

    def _keep_unsent(self) -> str:
        with self._queueing:
            self._is_closed = True
            kept = set_aside(self.folder, [(save.file, save.also) for save in self._waiting], self.options)
        advice = f". On this machine, --resume auto --output_dir {self.bucket} continues from there"
        return f"What has not arrived is kept in {kept}{advice if self._waiting and not self._is_taken_over else ''}"

    def _send_when_woken(self) -> None:
        while not self._is_closed:
            self._wake.wait(_UPLOAD_INTERVAL_SECONDS)
            self._wake.clear()
            with self._queueing:
                awaited, self._awaited = self._awaited, []
            self._silent_since = self._silent_since or time.monotonic()
            try:
                self._send()
                self._failure = self._silent_since = None
            except Exception as error:  # each driver has its own kinds
                self._failure = str(error) or type(error).__name__
            for tried in awaited:
                tried.set()

    def _send(self) -> None:
        while self._still_owns_folder():
            self._send_small_files()  # first, since a checkpoint is resumed under its config and its split
            if self._has_outdated:
                self._remove_outdated()
            if not self._waiting:
                return
            self._waiting[0].publish(self._note_progress)
            with self._queueing:
                self._note_progress()
                self._waiting.popleft().file.unlink()
            self._has_outdated = True

    def _remove_outdated(self) -> None:
        try:
            remove_outdated(self.bucket, self.options)
        except PermissionError as error:  # which must not hold back the later checkpoints
            self._denied_delete = str(error)
        self._has_outdated = False

    def _note_progress(self) -> None:
        """Also ends an upload that wakes up after the run has given up on it."""
        if self._is_closed:
            raise CancelledError
        self._silent_since = time.monotonic()

    def _send_small_files(self) -> None:
        files = {file: file.stat() for file in self.folder.iterdir() if file.name[0] != "." and file.is_file()}
        for file, stat in files.items():
            if self._sent.get(file.name) != (version := (stat.st_size, stat.st_mtime_ns)):
                snapshot = shutil.copyfile(file, self.folder / f"{PARTIAL_PREFIX}upload")  # the events keep growing
                publish(snapshot, self.bucket / file.name, self._note_progress)
                self._sent[file.name] = version

    def _still_owns_folder(self) -> bool:
        signature = self.bucket / OWNER_FILE
        self._is_taken_over |= bool(self._owner) and is_file(signature) and read_text(signature) != self._owner
        return not (self._is_taken_over or self._is_closed)

    def _drop_outdated(self) -> None:
        """Those that later ones would replace on arrival. The first may be on its way, and the newest is needed."""
        later_bests = int(BEST in self._waiting[-1].also)
        for waiting in reversed(list(self._waiting)[1:-1]):
            if not waiting.also or (waiting.also == [BEST] and later_bests >= self.options.keep_best):
                self._waiting.remove(waiting)
                waiting.file.unlink()
            later_bests += BEST in waiting.also
