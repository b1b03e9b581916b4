"""Which folder a run gets, on a disk or in a bucket. The master decides, and all ranks follow."""

import hashlib
import itertools
import tempfile
import time
import uuid
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from upath import UPath

from models.formats.remote import as_path
from training.bucket import Uploads
from training.checkpoints import LAST, finish_copies, newest_first, remove_outdated
from training.options import RunOptions
from training.own_files import FAILURE, RESULTS, keep_original_programs_log, protect_users_files
from training.resuming import DEFAULT_PARENT, earlier_folder, named_checkpoint, newest_whole
from training.unsent import OWNER_FILE, clear_staging, newer_unsent, send_unsent
from util import misc
from util.config import AUTOMATIC
from util.errors import UsageError
from util.files import PARTIAL_PREFIX
from util.storage import has_atomic_writes, move, names_in, publish, remove, require_bucket, writing

LOCK_SECONDS = 6  # a killed run's loader workers hold its lock for up to 5 more


class RunFolder:
    """Created and locked on the master. `place` is the folder that the user sees, and `path` where files are written:
    for a run in a bucket, a local folder that `uploads` sends on."""

    def __init__(self, options: RunOptions, recipe: str) -> None:
        self._options, self._held = options, ExitStack()
        self._last_is_damaged = self._was_locked = self._has_begun = False
        self._unsent: UPath | None = None  # on the master: a newer checkpoint than the bucket has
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

    @property
    def has_unsent(self) -> bool:
        return self._unsent is not None

    def begin(self) -> None:
        """On the master, once nothing can refuse the run. From here on the folder describes this attempt."""
        self._has_begun = True
        with _writing(self.place):
            if self.uploads:
                self.uploads.take_over()
            keep_original_programs_log(self.place)
            if self._unsent:
                for outdated in (RESULTS, FAILURE):
                    remove(self._unsent.parent / outdated)
                send_unsent(self._unsent, self.place, self._options)
                remove_outdated(self.place, self._options)
            elif has_atomic_writes(self.place) and self.resume_from == self.place / LAST:
                finish_copies(self.place)
                remove_outdated(self.place, self._options)
            for name in names_in(self.place):
                if name.startswith(PARTIAL_PREFIX):
                    with suppress(PermissionError):  # `_stage` has refused a run that needs to delete
                        remove(self.place / name)
                elif name == FAILURE:
                    remove(self.place / name)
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
            require_bucket(run)
            job = "eval" if options.eval else "lr_find" if getattr(options, "lr_find", False) else None
            if job and (newest_first(run) or "log.txt" in names_in(run)):  # a training run's results stay as they are
                place = next(free for count in itertools.count(1) if not names_in(free := run / f"{job}-{count}"))
            self._was_locked = OWNER_FILE in names_in(place)
            self.uploads = self._stage(place) if place.protocol else None
            path = self.uploads.folder if self.uploads else self._lock_on_disk(Path(str(place)), is_fresh=not named)
            if automatic:
                checkpoint = newest_whole(run)
                self._last_is_damaged = checkpoint is not None and checkpoint.name != LAST
            elif newest_first(place) and not (checkpoint and checkpoint.parent.resolve() == place.resolve()):
                raise UsageError(
                    f"{place} holds another run's checkpoints: continue it with --resume auto, "
                    "or choose another --output_dir"
                )
            protect_users_files(place, options, self._was_locked)
            if run.protocol and (automatic or (options.resume and as_path(options.resume) == run)):
                if unsent := newer_unsent(self._staging(run), run, checkpoint, options):
                    checkpoint, self._last_is_damaged = unsent, False
                self._unsent = None if job else unsent
            if automatic and checkpoint is None:
                misc.say(f"--resume auto: {run} has no checkpoint yet")
        if options.log_dir and as_path(options.log_dir).protocol:
            with _writing(options.log_dir):
                self._event_uploads = self._stage(as_path(options.log_dir), f"events of {place.resolve()}")
        return str(place), path, str(checkpoint) if checkpoint else None

    def _lock_on_disk(self, folder: Path, is_fresh: bool) -> Path:
        is_new = is_fresh or not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        self._lock(folder / OWNER_FILE, folder)
        self._held.callback(self._clear_if_unused, folder, is_new)
        return folder

    def _clear_if_unused(self, folder: Path, is_new: bool) -> None:
        """A run that was refused before it began leaves nothing behind."""
        with suppress(OSError):
            if not (self._has_begun or self._was_locked):
                (folder / OWNER_FILE).unlink()
                if is_new:
                    folder.rmdir()

    def _staging(self, bucket: UPath, purpose: str = "") -> Path:
        digest = hashlib.sha256(f"{bucket.resolve()}{purpose}".encode()).hexdigest()[:16]
        return self._options.cache_path / "uploads" / digest

    def _stage(self, bucket: UPath, purpose: str = "") -> Uploads:
        if set("*[?") & set(str(bucket)):  # it would move and delete other files than those that are meant
            raise UsageError("fsspec takes a *, [ or ? in a folder's URL for a pattern: name the folder without them")
        folder = self._staging(bucket, purpose)
        folder.parent.mkdir(parents=True, exist_ok=True)
        self._lock(folder.with_suffix(".lock"), bucket)
        clear_staging(folder, self._options)
        folder.mkdir()
        trial = folder / f"{PARTIAL_PREFIX}trial"
        trial.touch()
        publish(trial, bucket / trial.name)  # so that a missing permission shows now, and not at the first save
        try:
            remove(bucket / trial.name)
        except PermissionError:
            if not purpose:
                self._refuse_if_it_must_delete(bucket)
        uploads = Uploads(folder, bucket, self._options)
        self._held.callback(uploads.close)
        return uploads

    def _refuse_if_it_must_delete(self, bucket: UPath) -> None:
        denial = f"deleting in {bucket} is denied"
        if self._options.keep_last is not None:
            raise UsageError(f"{denial}, so --keep_last would keep everything: allow it, or give --keep_last none")
        if outdated := {RESULTS, FAILURE}.intersection(names_in(bucket)):
            raise UsageError(
                f"{denial}, so an earlier start's {min(outdated)} would stay: "
                f"allow it, or continue with --resume {bucket} and another --output_dir"
            )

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
            if not misc.broadcast(self._unsent is not None):
                raise UsageError(f"not every host can read {self.resume_from}: {advice}")
            self._share_unsent(self.resume_from)
        if not self.place.protocol:
            trial = misc.on_master(self._touch_new_file)
            is_shared = misc.vote(trial.exists(), "all")
            if misc.is_main_process():
                trial.unlink()
            if not is_shared:
                misc.warn(f"not every host can read {self.place}, so this run could not be resumed: {advice}")

    def _share_unsent(self, checkpoint: Path) -> None:
        """Only the master's host has it. The others get a copy, with the files that describe its run."""

        def read() -> dict[str, bytes]:
            beside = [
                file for file in checkpoint.parent.iterdir() if not file.name.startswith(("checkpoint", "events"))
            ]
            return {file.name: file.read_bytes() for file in (checkpoint, *beside)}

        files = misc.on_master(read)
        if not misc.is_main_process():
            copy = Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix="vision-recipes-")))
            for name, content in files.items():
                (copy / name).write_bytes(content)
            self.resume_from = as_path(copy / checkpoint.name)

    def _touch_new_file(self) -> Path:
        trial = self.path / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"
        trial.touch()
        return trial


def _writing(folder: object) -> AbstractContextManager[None]:
    return writing(f"the output folder {folder}")


def _fresh_folder(recipe: str) -> UPath:
    stem = f"{recipe}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        with suppress(FileExistsError):
            folder = DEFAULT_PARENT / (stem if attempt == 1 else f"{stem}-{attempt}")
            folder.mkdir(parents=True)
            break
    return folder
