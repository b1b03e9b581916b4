"""Errors that end a command with one message and no traceback.

Any exception with an `exit_status` is treated this way, so that `models/` can raise one without importing this file.
"""

import difflib
import errno
import os
from collections.abc import Iterable, Iterator

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UsageError(ValueError):
    """Bad options or data. The message names the cause and the way out."""

    exit_status = 2


class RunError(RuntimeError):
    """The run started and then failed."""

    exit_status = 1


class NotFinite(RunError):
    """A model's output holds a NaN or an infinity."""


class Diverged(RunError):
    """Training reached a NaN, an infinity or a spoilt model, and would again under the same options."""


class DiskFull(OSError):
    """There is no room for a file."""

    exit_status = 1


class Interrupted(Exception):
    """A signal stopped the run, after its checkpoint was saved."""

    def __init__(self, message: str, exit_status: int = 130) -> None:
        super().__init__(message)
        self.exit_status = exit_status  # 128 plus the signal's number, as a shell reports it


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    while error is not None:
        yield error
        error = error.__context__


def explained_if_disk_full(error: Exception, what: object = None) -> Exception:
    """torch and safetensors raise errors of their own kinds, and some name the cause only in their text."""
    for cause in () if hasattr(error, "exit_status") else causes(error):
        for number in _NO_ROOM:
            if getattr(cause, "errno", None) == number or os.strerror(number) in str(cause):
                what = what or getattr(cause, "filename", None) or "the output"
                return DiskFull(f"cannot write {what}: {os.strerror(number)}. Make room, or write to another disk")
    return error


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence to append to an error, or nothing when no known word is close."""
    by_folded = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f' Did you mean "{prefix}{by_folded[close[0]]}"?' if close else ""
