"""Ranks that this process started. Each writes its result or its error to a folder, and none outlives the parent."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import ModuleSpec
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import cloudpickle

from models.registry import REGISTRIES
from util.errors import Interrupted, RunError, UsageError
from util.files import replacing
from util.heartbeat import GRACE_SECONDS, LostPeer
from util.options import PythonCall
from util.plugins import LOADED, load_plugins
from util.signals import handling_stop_signals, requested_stop

CAN_SIGNAL = sys.platform != "win32"  # where `os.kill` ends a process, whatever the signal
_STOP = "stop"  # the file that holds the signal in its place


def pickled(work: Callable[..., Any], file: Path) -> Callable[..., Any]:
    """`work`, for other processes. What a notebook's cells have defined or registered travels by value."""
    added = {kind: registry.added for kind, registry in REGISTRIES.items()}
    with file.open("wb") as stream:
        pickle.dump(list(LOADED), stream)
        try:
            cloudpickle.dump((work, added), stream)
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
            raise UsageError(
                f"the Dataset, or a part that was registered, cannot be sent to the other processes ({error}). "
                "Open files and connections in __getitem__, not in __init__"
            ) from error
    return partial(_run_pickled, file)


def _run_pickled(file: Path, *arguments: Any) -> Any:
    with file.open("rb") as stream:
        load_plugins(filter(os.path.exists, pickle.load(stream)))
        work, added = pickle.load(stream)
    for kind in added.keys() & REGISTRIES.keys():
        REGISTRIES[kind].added |= added[kind]
    return work(*arguments)


@contextmanager
def main_module_hidden() -> Iterator[None]:
    """Keeps a spawned process from running its parent's script again: multiprocessing skips a package's `__main__`."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec


def run_as_child(index: int, work: Callable[[Callable[[Exception], None]], object], outcomes: Path) -> None:
    """`work` gets a function with which it may write its error early, before it cleans up."""
    threading.Thread(target=_follow_parent, args=(outcomes,), daemon=True).start()
    written: list[Exception] = []

    def write_error(error: Exception) -> None:
        if error in written:
            return
        written.append(error)
        if not hasattr(error, "exit_status"):
            traceback.print_exception(error)
            error = RunError(f"rank {index} failed: {error!r}")
        _write(outcomes / f"error-{isinstance(error, LostPeer):d}-{time.time_ns()}-{index}", error)  # causes sort first

    try:
        _write(outcomes / f"result-{index:05}", work(write_error))
    except KeyboardInterrupt:
        write_error(Interrupted("SIGINT, without saving"))
    except Exception as error:
        write_error(error)


def _write(file: Path, content: object) -> None:
    with replacing(file) as temporary:
        temporary.write_bytes(pickle.dumps(content))


def write_epoch_line(outcomes: Path, line: dict[str, Any]) -> None:
    """The master's `on_epoch`. The parent process hands the line to the caller's."""
    _write(outcomes / f"line-{time.monotonic_ns():020}", line)


def _relay_epoch_lines(outcomes: Path, call: PythonCall | None) -> Exception | None:
    """Returns what the caller's `on_epoch` raised."""
    for file in sorted(outcomes.glob("line-*")):
        line = pickle.loads(file.read_bytes())
        file.unlink()
        try:
            assert call and call.on_epoch
            call.on_epoch(line)
        except Exception as error:
            return error
    return None


def _follow_parent(outcomes: Path) -> None:
    """Takes the signal that it passes on, and dies with it."""
    parent, has_stopped = multiprocessing.parent_process(), False
    assert parent is not None
    while parent.is_alive():
        if not has_stopped and (outcomes / _STOP).exists():
            has_stopped = True
            if not requested_stop():  # a console's Ctrl-C reaches every process by itself
                signal.raise_signal(pickle.loads((outcomes / _STOP).read_bytes()))
        parent.join(0.1)
    os._exit(1)


def _pass_on(number: int, process: BaseProcess, outcomes: Path) -> None:
    if CAN_SIGNAL and process.pid:
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)
    elif not (outcomes / _STOP).exists():
        _write(outcomes / _STOP, number)


def any_failed(outcomes: Path) -> bool:
    return any(outcomes.glob("error-*"))


def outcome(outcomes: Path) -> Any:
    """Raises the first rank's error that is a cause, or else returns the lowest rank's result."""
    if any_failed(outcomes):
        raise pickle.loads(min(outcomes.glob("error-*")).read_bytes())
    return pickle.loads(min(outcomes.glob("result-*")).read_bytes())


def supervise(
    current: Callable[[], Iterable[BaseProcess]], finished: Callable[[], bool], outcomes: Path, call: PythonCall | None
) -> None:
    """Waits for the ranks, passes a stop signal on, and ends them all if one fails or dies."""
    ranks: dict[BaseProcess, bool] = {}  # whether each has been told to stop
    raised: Exception | None = None

    def deaths() -> list[tuple[int, int]]:
        return [(rank, process.exitcode) for rank, process in enumerate(ranks) if process.exitcode]

    try:
        with handling_stop_signals():
            while True:
                raised = raised or _relay_epoch_lines(outcomes, call)
                stop = requested_stop() or (signal.SIGTERM if raised else 0)
                for process in current():
                    if stop and not ranks.get(process) and process.is_alive():
                        _pass_on(stop, process, outcomes)
                    ranks[process] = bool(stop)
                if finished() or deaths() or any_failed(outcomes):
                    break
                time.sleep(0.1)
        dead, deadline = deaths(), time.monotonic() + GRACE_SECONDS
        while not finished() and time.monotonic() < deadline:
            time.sleep(0.1)
        dead += deaths()
    finally:
        for process in ranks:
            process.kill()
    if raised := raised or _relay_epoch_lines(outcomes, call):
        raise raised
    if dead and not any(outcomes.glob("error-0-*")):
        raise Interrupted(f"{signal.Signals(stop).name}, without saving", 128 + stop) if stop else _death(*dead[0])


def _death(rank: int, status: int) -> RunError:
    if status > 0:
        return RunError(f"rank {rank} ended with exit status {status}")
    name = signal.Signals(-status).name
    return RunError(f"rank {rank} was killed by {name}{', as when memory runs out' if name == 'SIGKILL' else ''}")
