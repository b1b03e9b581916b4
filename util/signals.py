"""SIGTERM, Ctrl-C and a hang-up, turned into a request that the run answers by saving and stopping."""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none
STOP_SIGNALS = tuple(number for number in (signal.SIGINT, signal.SIGTERM, _HANG_UP) if number)

# These are for the whole process, as signals are.
_received: list[tuple[int, float]] = []
_listening_threads: set[int] = set()
_c_handlers: dict[int, int] = {}  # addresses


def requested_stop() -> int:
    """The number of the first signal, or 0."""
    return _received[0][0] if _received else 0


def request_stop(number: int) -> None:
    """For a signal that reached another rank."""
    if not _received:
        _received.append((number, time.monotonic()))


def _note(number: int, frame: object) -> None:
    # Launchers pass signals on, so one key press can arrive twice. A later one means "now, without saving".
    if number == signal.SIGINT and _received and time.monotonic() - _received[0][1] > 2:
        raise KeyboardInterrupt
    _received.append((number, time.monotonic()))


def _set_handlers(handler: Callable[[int, Any], None]) -> dict[int, Any]:
    """Returns the previous ones."""
    under_nohup = _HANG_UP and signal.getsignal(_HANG_UP) == signal.SIG_IGN
    numbers = [number for number in STOP_SIGNALS if not (number == _HANG_UP and under_nohup)]
    return {number: signal.signal(number, handler) for number in numbers}


@contextmanager
def handling_stop_signals(handler: Callable[[int, Any], None] = _note) -> Iterator[None]:
    if (
        threading.current_thread() is not threading.main_thread()
    ):  # it may not set handlers: see `HandlersSetOnUnpickling`
        _listening_threads.add(threading.get_ident())
        try:
            yield
        finally:
            _listening_threads.discard(threading.get_ident())
        return
    before = _set_handlers(handler)
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
        _received.clear()


def _note_for_threads(number: int, frame: object) -> None:
    if not (_listening_threads or _received):  # a tool, or a run that has nothing to save yet
        os._exit(128 + number)
    _received.append((number, time.monotonic()))


def _listen() -> None:
    get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    _c_handlers.update({number: get_handler(number) for number in _set_handlers(_note_for_threads)})


class HandlersSetOnUnpickling:
    """Sets the handlers in the process that unpickles it.

    torch_xla runs its workers on threads, which may not set handlers, but unpickles their arguments on the main one.
    """

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _listen, ()


def reclaim_stop_signals() -> None:
    """libtpu starts after `HandlersSetOnUnpickling`, and its handlers end the process. Any thread may undo that."""
    for number, address in _c_handlers.items():
        ctypes.pythonapi.PyOS_setsig(number, ctypes.c_void_p(address))
