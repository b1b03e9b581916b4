"""What is learnt by reading a large file through is kept, for as long as the file stays as it is."""

import hashlib
import os
import sys
import threading
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from util.errors import UsageError
from util.files import write_arrays

Arrays = dict[str, np.ndarray]
# numpy parses headers with `ast`, which fails in two threads at once under some releases of Python 3.11 and 3.12.
_PARSING = threading.Lock()
if sys.platform != "win32":
    os.register_at_fork(before=_PARSING.acquire, after_in_parent=_PARSING.release, after_in_child=_PARSING.release)


def entry_for(file: Path, settings: object, cache: Path) -> Path:
    """Where to keep what comes of reading `file` under `settings`, without a suffix."""
    return (
        cache / "indexes" / hashlib.blake2b(repr((str(file.resolve()), settings)).encode(), digest_size=16).hexdigest()
    )


def version_of(file: Path) -> list[int]:
    """Changes with the file: the time of the last change moves even where a copy restores the modification time."""
    try:
        status = file.stat()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    # Two writes within one tick of the file system's clock get the same time, so the tick must pass before we read.
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2.0
    time.sleep(min(max(status.st_ctime + tick - time.time(), 0), tick))
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def remembered(file: Path, entry: Path, read: Callable[[], Arrays], note: Callable[[str], None]) -> Arrays:
    """What `read` gives, from `entry` if that was made from this version of `file`."""
    version = version_of(file)
    if (arrays := kept(entry)) and "version" in arrays and arrays["version"].tolist() == version:
        return arrays
    keep(entry, {**(arrays := read()), "version": np.array(version)}, note)
    return arrays


def kept(entry: Path) -> Arrays | None:
    unusable = (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile)
    with _PARSING, suppress(*unusable), entry.with_suffix(".npz").open("rb") as stream, np.load(stream) as arrays:
        return dict(arrays)
    return None


def keep(entry: Path, arrays: Arrays, note: Callable[[str], None]) -> None:
    try:
        write_arrays(entry.with_suffix(".npz"), arrays)
    except OSError as error:
        note(f"cannot keep an index in {entry.parent} ({error.strerror}), so every start is slow. Set --cache_dir")
