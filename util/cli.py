"""The outermost layer of every command: known errors become one message and an exit status."""

import errno
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NoReturn

from models.secrets import without_secrets
from util.errors import explained_if_disk_full

_EXIT_SECONDS = 15


def exit_with(main: Callable[[], object]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr has it, so that an ASCII terminal ends no run
    with ignoring_closed_output():
        try:
            main()
            sys.stdout.flush()
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            sys.exit(130)
        except Exception as error:
            report(error)
            if int(os.environ.get("WORLD_SIZE", 1)) > 1 and hasattr(signal, "alarm"):
                signal.alarm(_EXIT_SECONDS)  # ends the process, should NCCL's clean-up wait for the other ranks
            sys.exit(_exit_status(error) or 1)
    sys.exit(0)


def report(error: Exception) -> None:
    """Prints a known error's message, or any other's traceback, unless that has been done."""
    if hasattr(error, "reported"):
        return
    vars(error)["reported"] = True
    error = explained_if_disk_full(error)
    status = _exit_status(error)
    if status is None:
        print(without_secrets("".join(traceback.format_exception(error))), end="", file=sys.stderr, flush=True)
        return
    rank = f" (rank {os.environ['RANK']})" if os.environ.get("RANK", "0") != "0" else ""
    message = "out of memory: use fewer or smaller inputs, or a larger machine" if _lacks_memory(error) else error
    print(
        f"{'error' if status <= 2 else 'stopped'}{rank}: {without_secrets(str(message))}", file=sys.stderr, flush=True
    )


def _exit_status(error: Exception) -> int | None:
    """None for an error that is the program's fault."""
    is_the_systems = isinstance(error, OSError) and error.errno  # a full disk, a folder that is read-only
    return getattr(error, "exit_status", 1 if is_the_systems or _lacks_memory(error) else None)


def _lacks_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or (type(error) is RuntimeError and "can't allocate memory" in str(error))


@contextmanager
def ignoring_closed_output() -> Iterator[None]:
    """The work goes on when nobody reads its output any more, as after `| head` or a terminal's hang-up.

    What any code prints meanwhile loses its URLs' secrets.
    """
    output, errors = _Stream(sys.stdout), _Stream(sys.stderr)
    with redirect_stdout(output), redirect_stderr(errors):
        try:
            yield
        finally:
            output.flush()


class _Stream:
    def __init__(self, stream: Any) -> None:
        self._stream = stream or io.StringIO()  # None if it was closed from the start

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_if_unread():
            self._stream.write(without_secrets(text))
        return len(text)

    def flush(self) -> None:
        with self._discarding_if_unread():
            self._stream.flush()

    @contextmanager
    def _discarding_if_unread(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            failure = explained_if_disk_full(error, "the command's output")
            if failure is error and error.errno not in (errno.EPIPE, errno.EIO):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())  # also for what is still buffered
            if failure is not error:
                raise failure from None
