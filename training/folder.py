"""Which folder a run gets, on a disk or in a bucket. The master decides, and all ranks follow."""

import hashlib
import itertools
import shutil
import time
import uuid
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from upath import UPath

from models.formats.remote import as_path
from training.bucket import Uploads
from training.checkpoints import LAST, newest_first
from training.options import RunOptions
from training.resuming import DEFAULT_PARENT, earlier_folder, named_checkpoint, newest_whole
from util import misc
from util.config import AUTOMATIC
from util.errors import UsageError
from util.files import PARTIAL_PREFIX
from util.storage import move, names_in, publish, writing

LOCK_SECONDS = 6  # a killed run's loader workers hold its lock for up to 5 more
RESULTS, FAILURE = "results.json", "failure.json"


class RunFolder:
    """Created and locked on the master. `place` is the folder that the user sees, and `path` where files are written:
    for a run in a bucket, a local folder that `uploads` sends on."""

    def __init__(self, options: RunOptions, recipe: str) -> None:
        self._options, self._held = options, ExitStack()
        self._last_is_damaged = False
        self.uploads: Uploads | None = None
        self._event_uploads: Uploads | None = None
        try:
            place, self.path, checkpoint = misc.on_master(lambda: self._claim(recipe))
            self.place, self.resume_from = as_path(place), as_path(checkpoint) if checkpoint else None
            self._check_other_hosts()
        except BaseException:
            self.release()
            raise

    @property
    def events(self) -> Path:
        """Where TensorBoard writes."""
        return self._event_uploads.folder if self._event_uploads else Path(self._options.log_dir or self.path)

    @property
    def all_uploads(self) -> list[Uploads]:
        return [uploads for uploads in (self.uploads, self._event_uploads) if uploads]

    def begin(self) -> None:
        """On the master, once nothing can refuse the run. From here on the folder describes this attempt."""
        with _writing(self.place):
            if self.uploads:
                self.uploads.take_over()
            for name in names_in(self.place):
                if name.startswith(PARTIAL_PREFIX) or name == FAILURE:
                    (self.place / name).unlink(missing_ok=True)
                elif name == LAST and self._last_is_damaged:  # or the next save would make it the one before the last
                    move(self.place / name, self.place / f"{name}.damaged")
                elif name == RESULTS:
                    move(self.place / name, self.place / f"{name}.bak")

    def release(self) -> None:
        self._held.close()

    def _claim(self, recipe: str) -> tuple[str, Path, str | None]:
        """`place`, `path` and `resume_from`. URLs go to the other ranks as text: not every UPath can be pickled."""
        options, automatic = self._options, self._options.resume in AUTOMATIC
        checkpoint = None if automatic or not options.resume else named_checkpoint(options.resume)
        named = options.output_dir or (earlier_folder(options, recipe) if automatic else None)
        with _writing(named or DEFAULT_PARENT):
            run = place = as_path(named or _fresh_folder(recipe))
            job = "eval" if options.eval else "lr_find" if getattr(options, "lr_find", False) else None
            if job and (newest_first(run) or "log.txt" in names_in(run)):  # a training run's results stay as they are
                place = next(free for count in itertools.count(1) if not names_in(free := run / f"{job}-{count}"))
            self.uploads = self._stage(place) if place.protocol else None
            path = self.uploads.folder if self.uploads else self._lock_on_disk(Path(str(place)), is_fresh=not named)
            if automatic:
                checkpoint = newest_whole(run)
                self._last_is_damaged = checkpoint is not None and checkpoint.name != LAST
                if checkpoint is None:
                    misc.say(f"--resume auto: {run} has no checkpoint yet")
            elif newest_first(place) and not (checkpoint and checkpoint.parent.resolve() == place.resolve()):
                raise UsageError(
                    f"{place} holds another run's checkpoints: continue it with --resume auto, "
                    "or choose another --output_dir"
                )
        if options.log_dir and as_path(options.log_dir).protocol:
            with _writing(options.log_dir):
                self._event_uploads = self._stage(as_path(options.log_dir), f"events of {place.resolve()}")
        return str(place), path, str(checkpoint) if checkpoint else None

    def _lock_on_disk(self, folder: Path, is_fresh: bool) -> Path:
        is_new = is_fresh or not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        self._lock(folder / ".lock", folder)
        if is_new:
            self._held.callback(_remove_if_unused, folder)
        return folder

    def _stage(self, bucket: UPath, purpose: str = "") -> Uploads:
        if set("*[") & set(str(bucket)):  # it would move and delete other files than those that are meant
            raise UsageError(f"fsspec takes a * or a [ in {bucket} for a pattern: name the folder without them")
        digest = hashlib.sha256(f"{bucket.resolve()}{purpose}".encode()).hexdigest()[:16]
        folder = self._options.cache_path / "uploads" / digest
        folder.parent.mkdir(parents=True, exist_ok=True)
        self._lock(folder.with_suffix(".lock"), bucket)
        shutil.rmtree(folder, ignore_errors=True)  # what a killed run left
        folder.mkdir()
        trial = folder / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"
        trial.touch()
        publish(trial, bucket / trial.name)  # so that a missing permission shows now, and not at the first save
        (bucket / trial.name).unlink(missing_ok=True)
        uploads = Uploads(folder, bucket, self._options)
        self._held.callback(uploads.close)
        return uploads

    def _lock(self, file: Path, guarded: object) -> None:
        lock = FileLock(file, thread_local=False)
        try:
            lock.acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise UsageError(f"another run is using {guarded}: wait for it, or choose another --output_dir") from None
        self._held.callback(lock.release)

    def _check_other_hosts(self) -> None:
        if misc.get_world_size() == 1:
            return
        advice = "keep the run on a shared file system, or in a bucket, as in --output_dir gs://bucket/run"
        if isinstance(self.resume_from, Path) and not misc.vote(self.resume_from.exists(), "all"):
            raise UsageError(f"not every host can read {self.resume_from}: {advice}")
        if not self.place.protocol:
            trial = misc.on_master(self._touch_new_file)
            is_shared = misc.vote(trial.exists(), "all")
            if misc.is_main_process():
                trial.unlink()
            if not is_shared:
                misc.warn(f"not every host can read {self.place}, so this run could not be resumed: {advice}")

    def _touch_new_file(self) -> Path:
        trial = self.path / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"
        trial.touch()
        return trial


def _writing(folder: object) -> AbstractContextManager[None]:
    return writing(f"the output folder {folder}")


def _remove_if_unused(folder: Path) -> None:
    """A run that was refused before it began leaves nothing behind."""
    with suppress(OSError):
        if set(folder.iterdir()) <= {folder / ".lock"}:
            (folder / ".lock").unlink(missing_ok=True)
            folder.rmdir()


def _fresh_folder(recipe: str) -> UPath:
    stem = f"{recipe}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        with suppress(FileExistsError):
            folder = DEFAULT_PARENT / (stem if attempt == 1 else f"{stem}-{attempt}")
            folder.mkdir(parents=True)
            break
    return folder
