"""The branches that TPU replicas take, on the stand-in: torch_xla's own launcher and collectives, between threads."""

import os
import signal
from pathlib import Path

import pytest
from stand_ins.xla_replicas import on_replicas
from support import at_step, checkpoint, in_processes, log_lines, train

pytestmark = [pytest.mark.xla, pytest.mark.processes]

# A recipe joins by one line: its flags, and a figure of its evaluation.
RECIPES = {
    "pretrain": ("--depth 1", "val_loss"),
    "finetune": ("--depth 1 --clip_grad 1", "acc1"),
    "linprobe": ("--depth 1 --sync_bn", "acc1"),
    "cifar": ("--widths 8", "acc1"),
}


def signalled_then_resumed(*run):
    from util.errors import Interrupted

    at_step(2, lambda _: os.kill(os.getpid(), signal.SIGTERM), rank=1)
    with pytest.raises(Interrupted, match="SIGTERM after step 2, which is saved"):
        train(*run)
    assert checkpoint("run")["step"] == 2
    return train(*run)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains_stops_on_a_signal_resumes_evaluates_and_saves(recipe, photos):
    flags, figure = RECIPES[recipe]
    flags += " --xla --epochs 1 --log_interval 1 --resume auto"
    [ended] = in_processes(on_replicas, signalled_then_resumed, recipe, photos, "run", flags)
    results = ended.value
    assert "after step 2" in ended.output and len(list(Path("run").glob("events*"))) == 2
    assert (results["devices"], results["steps"]) == (2, checkpoint("run")["step"])
    assert results["steps"] > 2 and log_lines("run")[-1][figure] == results[figure]
