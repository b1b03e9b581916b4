"""SIGTERM and Ctrl-C, turned into a request that the run answers by saving and stopping."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_received: list[tuple[int, float]] = []  # for the whole process, as signals are


def requested_stop() -> int:
    """The number of the first signal, or 0."""
    return _received[0][0] if _received else 0


def _note(number: int, frame: object) -> None:
    # Launchers pass signals on, so one key press can arrive twice. A later one means "now, without saving".
    if number == signal.SIGINT and _received and time.monotonic() - _received[0][1] > 2:
        raise KeyboardInterrupt
    _received.append((number, time.monotonic()))


@contextmanager
def handling_stop_signals(handler: Callable[[int, Any], None] = _note) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only the main thread may set handlers
        yield
        return
    before = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
        _received.clear()


def _listen() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, _note)


class ListenOnArrival:
    """Sets the handlers in the process that unpickles it.

    torch_xla runs its workers on threads, which may not set handlers, but unpickles their arguments on the main one.
    """

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _listen, ()
