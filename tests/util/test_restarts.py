"""Two real launchers, which restart their ranks."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import Processes, arguments, assert_same_run, in_processes, train

DIES_ONCE = """
import os, signal, sys
import support
support.skip_plots()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    support.at_step(3, lambda run: run._saver.wait())
    support.at_step(4, lambda run: os.kill(os.getpid(), signal.SIGKILL), rank=1)
support.main("pretrain", sys.argv[1:])
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.mark.processes
def test_two_launchers_restart_a_run_whose_rank_was_killed_and_it_ends_bit_identical(photos):
    Path("dies_once.py").write_text(DIES_ONCE)
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc_per_node 1 --max-restarts 2 --master_port {free_port()}"
    run = arguments("pretrain", photos, "run", "--ckpt_steps 2 --resume auto")
    launchers = []
    try:
        for node in range(2):
            words = [*f"{torchrun} --master_addr 127.0.0.1 --node_rank {node} dies_once.py".split(), *run]
            with Path(f"{node}.log").open("w") as log:
                environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
                launchers.append(subprocess.Popen([sys.executable, *words], env=environment, stdout=log, stderr=log))
        statuses = [launcher.wait(300) for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()  # which ends its rank too
    output = Path("0.log").read_text() + Path("1.log").read_text()
    assert statuses == [0, 0] and "resumed: run/checkpoint-last.pth" in output, output
    assert all(ended.value for ended in in_processes(train, "pretrain", photos, "unbroken", ranks=2))
    assert_same_run("run", "unbroken")


def gather_ranks():
    from util import misc
    from util.launch import DeviceOptions, launch

    return launch(lambda _: misc.all_gather(misc.get_rank()), DeviceOptions(device="cpu"))


@pytest.mark.processes
def test_ranks_meet_in_a_store_that_earlier_ranks_have_used_or_died_in():
    import torch.distributed as dist

    store = dist.TCPStore("127.0.0.1", port := free_port(), is_master=True, wait_for_workers=False)  # as torchrun's
    env = {"VISION_RECIPES_MEETING_PLACE": "env://", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    env["TORCHELASTIC_USE_AGENT_STORE"] = True
    for _ in range(3):
        assert [ended.value for ended in Processes(gather_ranks, ranks=2, env=env).wait(120)] == [[0, 1]] * 2
        store.add("vision-recipes/questions", 1)  # of a rank that died while it waited for the master
