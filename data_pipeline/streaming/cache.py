"""A folder of shards that all of a host's processes share, and that never grows past its bound.

A file's time says how much it is wanted. One that is in use is dated ahead, and the earliest is deleted first. So a
process that is killed holds nothing for long.
"""

import os
import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from util.errors import UsageError

GB = 10**9
_LEASE_SECONDS = 600


@dataclass(frozen=True)
class ShardCache:
    home: Path  # of all caches
    max_gb: float | None

    @property
    def folder(self) -> Path:
        return self.home / "shards"

    def bound(self) -> int:
        """In bytes. Unless it is given, half of the room that there would be without the cache."""
        if self.max_gb is not None:
            return round(self.max_gb * GB)
        with self._writing():
            return (shutil.disk_usage(self.folder).free + sum(size for _, size, _ in self._files())) // 2

    def hold(self, key: str) -> bool:
        """Whether it is there."""
        return self._dated(key, time.time() + _LEASE_SECONDS)

    def release(self, key: str) -> None:
        self._dated(key, time.time())

    def _dated(self, key: str, when: float) -> bool:
        try:
            os.utime(self.folder / key, (when, when))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    @contextmanager
    def fetching(self, key: str, stop: threading.Event) -> Iterator[None]:
        """Only one process at a time fetches a shard. Its claim on room, and its unfinished files, end with this."""
        with self._writing():
            lock = self._lock(key)
        while not _acquired(lock):
            if stop.wait(0.02):
                raise CancelledError
        try:
            yield
        finally:
            self._clear(key)
            lock.release()

    def scratch(self, key: str, name: str) -> Path:
        return self.folder / f"{key}.{name}"

    def claim(self, key: str, size: int, what: object, stop: threading.Event | None = None) -> None:
        """Makes room for a fetch to take `size` bytes in all. Given `stop`, it waits for other fetches if it must."""
        if size > (bound := self.bound()):
            raise UsageError(
                f"fetching {what} takes {size / GB:.3g} GB, and the cache may hold {bound / GB:.3g}. "
                "Raise --max_cache_gb, or give a --cache_dir with more room"
            )
        while True:
            with self._writing(), self._lock("all"):
                if self._make_room(key, bound - size) or not stop:
                    self.scratch(key, "claim").write_text(str(size))
                    return
            if stop.wait(0.02):
                raise CancelledError

    def publish(self, key: str, file: Path) -> None:
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
        with self._lock("all"):
            file.replace(self.folder / key)
            self.hold(key)
            self._clear(key)

    def _make_room(self, own: str, allowed: int) -> bool:
        files, claimed = sorted(self._files()), 0
        for key in {name.partition(".")[0] for _, _, name in files if "." in name} - {own}:
            if _acquired(lock := self._lock(key)):  # so its process was killed
                self._clear(key)
                lock.release()
            else:
                with suppress(FileNotFoundError):
                    claimed += int(self.scratch(key, "claim").read_text())
        if claimed > allowed:
            return False
        whole = [(size, name) for _, size, name in files if "." not in name]
        excess = claimed + sum(size for size, _ in whole) - allowed
        for size, name in whole:
            if excess > 0:
                with suppress(PermissionError):  # Windows deletes no file that is open
                    (self.folder / name).unlink(missing_ok=True)
                    excess -= size
        return True

    def _files(self) -> Iterator[tuple[float, int, str]]:
        for name in os.listdir(self.folder):  # noqa: PTH208 (there may be many)
            with suppress(FileNotFoundError):
                status = (self.folder / name).stat()
                yield status.st_mtime, status.st_size, name

    def _clear(self, key: str) -> None:
        for name in ("download", "images", "claim"):
            self.scratch(key, name).unlink(missing_ok=True)

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.home / "locks" / name)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            for folder in (self.folder, self.home / "locks"):
                folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise UsageError(f"cannot keep shards in {self.folder}: {error.strerror}. Change --cache_dir") from None


def _acquired(lock: FileLock) -> bool:
    with suppress(Timeout):
        lock.acquire(timeout=0)
        return True
    return False
