"""The branches that TPU replicas take, on the stand-in: torch_xla's own launcher and collectives, between threads."""

import contextlib
import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from stand_ins.xla_replicas import on_replicas
from support import (
    MULTILABEL,
    REGRESSION,
    SMALLNET,
    Processes,
    assert_same_moments,
    at_step,
    checkpoint,
    in_processes,
    log_lines,
    train,
)
from test_distributed import ONE_ANSWER

from util import misc, ranks, signals
from util.backends import messages
from util.errors import Interrupted, RunError, UsageError
from util.launch import DeviceOptions, launch

pytestmark = [pytest.mark.xla, pytest.mark.processes]
XLA = DeviceOptions(xla=True, precision="fp32")

# A recipe joins by one line: its flags, and a metric of its evaluation.
RECIPES = {
    "pretrain": ("--depth 1 --num_workers 1", "val_loss"),
    "pretrain smallnet": (f"{SMALLNET} --target texture --patch_size 4 --optimizer muon", "val_loss"),
    "finetune": ("--depth 1 --clip_grad 1", "acc1"),
    "linprobe": ("--depth 1", "acc1"),
    "linprobe attentive": ("--depth 1 --probe attentive", "acc1"),
    "linprobe multilabel": (f"--depth 1 {MULTILABEL} --balance", "map"),
    "linprobe regression": (f"--depth 1 {REGRESSION}", "mae"),
    "cifar": ("--widths 8 --sync_bn", "acc1"),
    "biggan": ("--num_D_steps 1 --batch_size 16", "variety"),
    "distill": ("--depth 1 --no_cache_features --teacher_input_size 8", "val_loss"),
    "adapt": ("--depth 1", "rank"),
    "segment": ("--depth 1", "miou"),
    "ijepa": ("--depth 1", "feature_rank"),
}


def signalled_then_resumed(*run):
    def signal_the_command(run):
        os.kill(multiprocessing.parent_process().pid, signal.SIGTERM)
        while not signals.requested_stop():
            time.sleep(0.01)

    at_step(2, signal_the_command, rank=1)
    with pytest.raises(Interrupted, match="SIGTERM after step 2, which is saved"):
        train(*run)
    assert checkpoint("run")["step"] == 2
    return train(*run)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains_stops_on_a_signal_resumes_evaluates_and_saves(recipe, photos, table):
    flags, metric = RECIPES[recipe]
    recipe, flags = recipe.split()[0], f"{flags.format(table=table)} --xla --epochs 1 --log_interval 1 --resume auto"
    [ended] = in_processes(on_replicas, signalled_then_resumed, recipe, photos, "run", flags)
    results = ended.value
    assert "after step 2" in ended.output
    assert (results["devices"], results["xla_fallbacks"], results["stopped_by"]) == (2, [], None)
    assert checkpoint("run")["step"] == results["steps"] > 2 and log_lines("run")[-1][metric] == results[metric]


def test_the_knn_probe_equals_eager_pytorchs(photos):
    eager = train("linprobe", photos, "eager", "--probe knn --depth 1")
    results = in_processes(on_replicas, train, "linprobe", photos, "run", "--probe knn --depth 1 --xla")[0].value
    assert (results["devices"], results["xla_fallbacks"], results["n"]) == (2, [], 13)
    assert results["loss"] == pytest.approx(eager["loss"], abs=1e-4)


def with_and_without_a_reduction(photos, flags):
    import torch_xla.core.xla_model as xm

    sound = train("pretrain", photos, "sound", flags)
    xm.reduce_gradients = lambda optimizer: None
    return sound, train("pretrain", photos, "faulty", flags)


def test_five_steps_equal_eager_pytorch_unless_a_reduction_is_missing(photos):
    flags = f"{ONE_ANSWER} --depth 1"
    eager = train("pretrain", photos, "eager", flags)
    sound, faulty = in_processes(on_replicas, with_and_without_a_reduction, photos, f"{flags} --xla")[0].value
    assert sound["val_loss_baseline"] == pytest.approx(eager["val_loss_baseline"], rel=1e-5)
    assert sound["val_loss"] == pytest.approx(eager["val_loss"], rel=1e-4) != faulty["val_loss"]
    assert_same_moments("sound", "eager")
    with pytest.raises(AssertionError):
        assert_same_moments("faulty", "eager")


# Jobs that train nothing share one process, since importing torch_xla takes longer than they do.


def large_messages(options):
    import torch_xla.core.xla_model as xm

    rank, sizes = misc.get_rank(), {"rendezvous": [], "all_reduce": []}
    if rank == 0:
        rendezvous, all_reduce = xm.rendezvous, xm.all_reduce
        xm.rendezvous = lambda name, sent: (sizes["rendezvous"].append(len(sent)), rendezvous(name, sent))[1]
        xm.all_reduce = lambda how, sent: (sizes["all_reduce"].append(sent.nbytes), all_reduce(how, sent))[1]
    names = [f"train/n{index % 1000:08}/{index}.JPEG" for index in range(1_280_000)]
    assert misc.on_master(lambda: names) == names
    rows = torch.randn(9000, 2048, generator=torch.Generator().manual_seed(0))
    assert torch.equal(misc.all_gather_cat(rows.split([1000, 8000])[rank]), rows)
    assert torch.equal(misc.all_reduce(rows[:100].double()), 2 * rows[:100].double())
    return {name: max(found, default=0) for name, found in sizes.items()}


def settings(options):
    from torch_xla.backends import get_mat_mul_precision as precision

    backend = misc.backend()
    misc.barrier("before")
    with backend.full_fp32():
        inside = precision()
    misc.barrier("after")
    return inside, precision(), os.environ["XLA_PERSISTENT_CACHE_PATH"], os.environ["LOCAL_WORLD_SIZE"]


def lonely_collective(options):
    os.environ["STAND_IN_SECONDS"] = "2"
    misc.barrier("together")
    if misc.is_main_process():
        misc.all_reduce(1.0)
    threading.Event().wait()


def failing_replica(options):
    if misc.get_rank() == 1:
        raise UsageError("only one replica saw this")
    misc.barrier("never")


def ctrl_c(options):
    with signals.handling_stop_signals():
        misc.barrier("listening")
        if misc.is_main_process():  # a terminal signals both processes
            os.kill(os.getpid(), signal.SIGINT), os.kill(multiprocessing.parent_process().pid, signal.SIGINT)
        time.sleep(0.5)
        return signals.requested_stop()


def terminated_tool(options):
    misc.barrier("started")
    if misc.is_main_process():
        os.kill(multiprocessing.parent_process().pid, signal.SIGTERM)
    threading.Event().wait()


def small_jobs():
    def outcome(job, options=XLA):
        try:
            return launch(job, options)
        except (RunError, UsageError, Interrupted) as error:
            return str(error)

    found = {job.__name__: outcome(job) for job in (large_messages, settings, lonely_collective, ctrl_c)}
    found["bf16"] = outcome(settings, DeviceOptions(xla=True, precision="bf16"))
    ranks.GRACE_SECONDS = 1
    found |= {job.__name__: outcome(job) for job in (failing_replica, terminated_tool)}
    found["nproc"] = outcome(settings, DeviceOptions(xla=True, nproc=2))
    os.environ["TORCHELASTIC_RUN_ID"] = "1"
    return found | {"torchrun": outcome(settings)}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    with contextlib.chdir(folder):
        return in_processes(on_replicas, small_jobs, env={"XDG_CACHE_HOME": folder})[0]


def test_imagenets_file_list_and_gathered_features_travel_in_bounded_pieces(small):
    assert small.value["large_messages"] == {"rendezvous": 1024, "all_reduce": 32 * 2**20}


def test_fp32_sets_the_matrix_precision_and_each_precision_has_a_compilation_cache(small):
    fp32, bf16 = small.value["settings"], small.value["bf16"]
    assert (fp32[:2], bf16[:2]) == (("highest", "highest"), ("highest", "default"))
    assert fp32[2] != bf16[2] and any(Path(fp32[2]).iterdir())


def test_replicas_know_that_they_share_the_hosts_cores(small):
    assert small.value["settings"][3] == "2"


def test_a_collective_on_one_replica_alone_fails_quickly_with_the_stacks(small):
    assert "exit status 1" in small.value["lonely_collective"]
    assert "in lonely_collective" in small.output and "in all_reduce" in small.output


def test_one_replicas_error_ends_the_others_with_the_cause(small):
    assert small.value["failing_replica"] == "only one replica saw this"


def test_one_ctrl_c_asks_a_run_to_stop_and_sigterm_ends_a_tool(small):
    assert (small.value["ctrl_c"], small.value["terminated_tool"]) == (signal.SIGINT, "SIGTERM, without saving")


@pytest.mark.parametrize("launcher", ["torchrun", "nproc"])
def test_another_launcher_is_refused_on_a_tpu(launcher, small):
    assert "Leave out torchrun and --nproc" in small.value[launcher]


def holding_a_lock(options):
    with FileLock(f"{misc.get_rank()}.lock"):
        misc.barrier("locked")
        misc.say("both are running")
        threading.Event().wait()


def test_no_replica_outlives_a_killed_parent():
    command = Processes(on_replicas, launch, holding_a_lock, XLA)
    command.wait_for("both are running")
    command.processes[0].kill()
    for rank in range(2):
        assert FileLock(f"{rank}.lock").acquire(timeout=10)


@pytest.mark.parametrize("replicas", [1, 3, 8])
def test_messages_of_any_length_arrive_whole_and_no_piece_passes_the_bound(replicas, monkeypatch):
    monkeypatch.setattr(messages, "PIECE_BYTES", 1 << 17)
    meeting, table, draw = threading.Barrier(replicas, timeout=20), [None] * replicas, random.Random(replicas)

    def shared(rank, value):
        table[rank] = value
        meeting.wait()
        values = list(table)
        meeting.wait()
        return values

    def exchange(rank, message):
        def add_up(words):
            assert words.nbytes <= messages.PIECE_BYTES
            return sum(shared(rank, words))

        return messages.exchange(message, rank, lambda head: shared(rank, head), add_up)

    edges = [0, 1, 1015, 1016, 1017, 1016 + (1 << 14), 1017 + (1 << 14)]
    for _ in range(20):
        sent = [draw.randbytes(draw.choice([*edges, draw.randrange(300_000)])) for _ in range(replicas)]
        with ThreadPoolExecutor(replicas) as pool:
            assert list(pool.map(exchange, range(replicas), sent)) == [sent] * replicas
