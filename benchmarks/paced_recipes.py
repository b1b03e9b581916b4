"""One side of `against_release`: runs the recipes of whichever code is on the path, some steps at a time.

Each line of input is JSON. `[recipe, flags]` starts a run, a number asks for that many steps, and 0 ends the run.
Each answer is the seconds of those steps, from `start_step` to `end_step`: batches and logging, but no epoch's end.
"""

import importlib
import json
import os
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from training.run import Run


class _Finished(BaseException):
    """Not an Exception, which a recipe would answer by saving."""


def _wait_for_device(device: torch.device) -> None:
    if device.type == "xla":
        import torch_xla

        torch_xla.core.xla_model.wait_device_ops()
    elif device.type != "cpu":
        torch.accelerator.synchronize()


def _run_in_turns(recipe: str, flags: list[str]) -> None:
    start_step, end_step, answers = Run.start_step, Run.end_step, sys.stdout
    left, seconds, started = 0, 0.0, 0.0

    def start_in_turn(run: Run) -> None:
        nonlocal left, seconds, started
        if not left:
            print(seconds, file=answers, flush=True)
            left, seconds = int(sys.stdin.readline() or 0), 0.0
            if not left:
                raise _Finished
        started = time.perf_counter()
        start_step(run)

    def end_and_count(run: Run, *arguments: Any, **keywords: Any) -> bool:
        nonlocal left, seconds
        stops = end_step(run, *arguments, **keywords)
        left -= 1
        if not left:
            _wait_for_device(run.device)
        seconds += time.perf_counter() - started
        return stops

    paced = patch.multiple(Run, start_step=start_in_turn, end_step=end_and_count)
    with paced, Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere), suppress(_Finished):
        importlib.import_module(f"main_{recipe}").main(flags)
        sys.exit("the run ended before the race did")


if __name__ == "__main__":
    assert Path(sys.modules[Run.__module__].__file__ or "").is_relative_to(os.environ["PYTHONPATH"])
    for line in sys.stdin:
        _run_in_turns(*json.loads(line))
