"""Tells the part of a run in which the host must not wait for the device."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from engine_pretrain import Monitor
from training.run import Run


@contextmanager
def steady_steps(switch):
    """Calls `switch(True)` whenever that part is entered, and `switch(False)` whenever it is left.

    It lasts from the end of a run's first step to its `finish`, but for log steps, evaluations and saves.
    """
    has_begun, excuses = False, 0

    def change(begun, more_excuses=0):
        nonlocal has_begun, excuses
        has_begun, excuses = begun, excuses + more_excuses
        switch(has_begun and not excuses)

    def excused(action):
        def call(*arguments, **keywords):
            change(has_begun, +1)
            try:
                return action(*arguments, **keywords)
            finally:
                change(has_begun, -1)

        return call

    def marking(method, begun):
        def call(*arguments, **keywords):
            change(begun)
            return method(*arguments, **keywords)

        return call

    every = Run.every
    patches = [
        (Monitor, "read_steps", excused(Monitor.read_steps)),
        *((Run, name, excused(getattr(Run, name))) for name in ("_save", "_evaluate", "end_epoch")),
        (Run, "every", lambda run, steps, action: every(run, steps, excused(action))),
        (Run, "end_step", marking(Run.end_step, begun=True)),
        (Run, "finish", marking(Run.finish, begun=False)),
    ]
    with ExitStack() as stack:
        stack.callback(switch, False)
        for owner, name, replacement in patches:
            stack.enter_context(patch.object(owner, name, replacement))
        yield
