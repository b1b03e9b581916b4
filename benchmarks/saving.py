"""What saving costs a run of short epochs. The flags are main_cifar.py's.

python -m benchmarks.saving --config quickstart --train_images 200 --batch_size 100 --epochs 200 --eval_interval 200
"""

import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import main_cifar
from training import saving
from training.run import Run


def measure(flags: Sequence[str], share: float) -> str:
    """A save's cost is the time for which it holds training up, and all the CPU time of the thread that writes it."""
    costs, save = [], Run._save

    def timed(run: Any) -> None:
        started = time.perf_counter()
        save(run)
        held_up = time.perf_counter() - started
        run._saver.wait()
        costs.append(held_up + run._saver._writer.cpu_seconds)

    with (
        mock.patch.object(Run, "_save", timed),
        mock.patch.object(saving, "SAVING_SHARE", share),
        tempfile.TemporaryDirectory() as folder,
    ):
        seconds = main_cifar.main([*flags, "--output_dir", folder])["seconds"]
    return f"{len(costs)} saves cost {sum(costs):.2f} s of {seconds:.1f} s, or {sum(costs) / seconds:.1%}"


if __name__ == "__main__":
    lines = {"as it is": measure(sys.argv[1:], saving.SAVING_SHARE), "every epoch": measure(sys.argv[1:], float("inf"))}
    print("\n".join(f"{name}: {line}" for name, line in lines.items()))
