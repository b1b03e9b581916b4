"""Real processes over gloo."""

import multiprocessing
import os
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    ROOT,
    arguments,
    assert_same_moments,
    at_step,
    checkpoint,
    command,
    in_processes,
    log_lines,
    main,
    train,
    train_poisoned,
)
from torch import nn

from models.biggan.layers import ConditionalBatchNorm
from util import misc, ranks
from util.cluster import first_slurm_host
from util.errors import RunError, UsageError
from util.launch import DeviceOptions, launch
from util.sync_batch_norm import synchronise_batch_norm

pytestmark = pytest.mark.processes
BACKENDS = [False, pytest.param(True, marks=pytest.mark.xla)]
ONE_ANSWER = "--effective_batch_size 20 --batch_size -1 --clip_grad 0.5 --max_steps 5"  # 48 images: into epoch 2


def launched(job, xla):
    return launch(job, DeviceOptions(xla=xla, device="cpu"))


def collectives(options):
    rank, device = misc.get_rank(), misc.backend().device
    assert misc.barrier("hello", f"from {rank}") == ["from 0", "from 1", "from 2"]
    assert (misc.all_reduce(rank + 1.0), misc.all_reduce_mean(rank), misc.all_reduce(rank, "max")) == (6, 1, 2)
    assert misc.all_reduce_mean(torch.tensor([rank, 3.0], device=device)).tolist() == [1, 3]
    assert misc.weighted_mean([float("nan"), 1, 4][rank], rank) == 3
    joined = misc.all_gather_cat({"a": torch.full((rank, 2), rank, device=device), "b": [torch.tensor([rank])]})
    assert joined["a"].tolist() == [[1, 1], [2, 2], [2, 2]] and joined["b"][0].tolist() == [0, 1, 2]
    assert misc.broadcast({"rank": rank, "rows": torch.zeros(rank + 1, device=device)})["rows"].shape == (1,)
    assert [misc.vote(rank > 0, rule) for rule in ("any", "majority", "all")] == [True, True, False]

    model = nn.BatchNorm1d(2).to(device)
    model.weight.data.fill_(rank + 5), model.running_mean.fill_(rank + 7)
    misc.broadcast_weights(model)
    assert (model.weight.tolist(), model.running_mean.tolist()) == ([5, 5], [7, 7])
    logger = misc.MetricLogger()
    for _ in range(rank):
        logger.update(loss=rank)
    logger.synchronize_between_processes()
    assert logger.loss.global_avg == 5 / 3

    os.environ["LOCAL_RANK"] = str(rank % 2)  # ranks 0 and 2 lead a host each
    for per_host, leaders in ((True, {0, 2}), (False, {0})):
        with misc.master_first(per_host):
            time.sleep(0.2 * (rank in leaders))
            assert rank in leaders or all(Path(f"{per_host}-{leader}").exists() for leader in leaders)
            Path(f"{per_host}-{rank}").touch()
    with pytest.raises(UsageError, match="only the master saw this"):
        misc.on_master(lambda: (_ for _ in ()).throw(UsageError("only the master saw this")))
    with pytest.raises(RunError, match='rank 2 at "b"'):
        misc.barrier("aab"[rank])
    return rank


@pytest.mark.parametrize("xla", BACKENDS)
def test_collectives_are_the_same_on_every_backend(xla):
    assert [ended.value for ended in in_processes(launched, collectives, xla, ranks=3)] == [0, 1, 2]


def batch_norms(options):
    rows, device = [slice(0, 2), slice(2, 7)][misc.get_rank()], misc.backend().device
    kinds = [(nn.BatchNorm1d, ()), (nn.BatchNorm1d, (4,)), (nn.BatchNorm2d, (4, 2)), (nn.BatchNorm3d, (2, 2, 2))]
    kinds.append((lambda width: ConditionalBatchNorm(width, 7, 1e-5, sn_eps=None), (2, 2)))
    for kind, shape in kinds:
        results = []
        for shared in (False, True):
            torch.manual_seed(0)
            norm, x, weights = kind(3), torch.randn(7, 3, *shape) + 20, torch.randn(7, 3, *shape)
            inputs = [x] if isinstance(norm, nn.modules.batchnorm._BatchNorm) else [x, torch.arange(7)]
            if shared:
                norm, weights = synchronise_batch_norm(norm.to(device)), weights[rows].to(device)
                inputs = [tensor[rows].to(device) for tensor in inputs]
            output = norm(inputs[0].requires_grad_(), *inputs[1:])
            (output * weights).sum().backward()
            own = slice(None) if shared else rows
            gradients = [misc.all_reduce(p.grad) if shared else p.grad for p in norm.parameters()]
            results.append(misc.backend().fetch([output[own], inputs[0].grad[own], gradients, list(norm.buffers())]))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    return len(kinds)


@pytest.mark.parametrize("xla", BACKENDS)
def test_synchronised_batch_norm_equals_one_device(xla):
    assert [ended.value for ended in in_processes(launched, batch_norms, xla, ranks=2)] == [5, 5]


@pytest.fixture(scope="module")
def one_process(photos, tmp_path_factory):
    return train("pretrain", photos, tmp_path_factory.mktemp("one") / "run", ONE_ANSWER)


def xla(*values):
    return pytest.param(*values, marks=pytest.mark.xla)


@pytest.mark.parametrize(
    ("flags", "ranks", "devices"),
    [
        ("--accum_iter 5 --activation_checkpointing", 1, 1),
        ("--accum_iter 2", 2, 2),
        ("--fsdp --accum_iter 2 --activation_checkpointing", 2, 2),
        xla("--xla --accum_iter 2 --activation_checkpointing", 1, 1),
        xla("--xla", 2, 2),
        xla("--xla --spmd", 1, 4),
        xla("--xla --spmd --fsdp --tensor_parallel 2", 1, 4),
    ],
)
def test_pretraining_has_one_answer(flags, ranks, devices, one_process, photos):
    environment = {"CPU_NUM_DEVICES": devices // ranks}
    ended = in_processes(train, "pretrain", photos, "run", f"{ONE_ANSWER} {flags}", ranks=ranks, env=environment)
    for results in (rank.value for rank in ended):
        assert results["val_loss"] == pytest.approx(one_process["val_loss"], rel=1e-4)
        assert results["val_loss_baseline"] == pytest.approx(one_process["val_loss_baseline"], rel=1e-5)
        assert (results["devices"], results["n"], results["xla_fallbacks"]) == (devices, 13, [])
    assert_same_moments("run", one_process["output_dir"])
    assert ["val_loss" in rank.output for rank in ended] == [True] + [False] * (ranks - 1)
    assert len(list(Path("run").glob("events*"))) == 1


@pytest.mark.parametrize("middle", [("--fsdp", 2), xla(("--xla", 1))])
def test_a_checkpoint_resumes_on_another_device_count_or_backend_and_back(middle, one_process, photos):
    train("pretrain", photos, "run", f"{ONE_ANSWER} --max_steps 1")
    flags = f"{ONE_ANSWER} --resume auto"
    assert in_processes(train, "pretrain", photos, "run", f"{flags} --max_steps 4 {middle[0]}", ranks=middle[1])[
        0
    ].value
    assert train("pretrain", photos, "run", flags)["val_loss"] == pytest.approx(one_process["val_loss"], rel=1e-4)
    assert_same_moments("run", one_process["output_dir"])


@pytest.mark.parametrize("recipe", ["finetune", "linprobe", "cifar", "biggan"])
def test_every_recipe_takes_the_same_steps_under_ddp_and_fsdp(recipe, photos):
    flags = "--max_steps 2 --sync_bn" + " --G_ortho 0.1 --show_D_inputs" * (recipe == "biggan")
    for name, more in (("ddp", ""), ("fsdp", "--fsdp")):
        assert all(rank.value for rank in in_processes(train, recipe, photos, name, f"{flags} {more}", ranks=2))
    assert_same_moments("fsdp", "ddp", 1e-3)


@pytest.mark.parametrize("flags", ["linprobe --cache_features", "cifar --optimizer sgd --lr 0.01"])
def test_with_sync_bn_two_ranks_train_as_one_device_does(flags, photos):
    recipe, more = flags.split(" ", 1)
    more += " --effective_batch_size 16 --batch_size -1 --max_steps 3 --sync_bn"
    two = in_processes(train, recipe, photos, "two", more, ranks=2)[0].value
    assert train(recipe, photos, "one", more)["loss"] == pytest.approx(two["loss"], rel=1e-3)


def reductions(*run):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    counted, replicate = [], misc.backend().replicate

    def counting(module):
        replica = replicate(module)
        replica.register_comm_hook(None, lambda state, bucket: (counted.append(1), allreduce_hook(None, bucket))[1])
        return replica

    misc.backend().replicate = counting
    return train(*run)["steps"], len(counted)


def test_gradients_are_reduced_once_for_each_window(photos):
    ended = in_processes(reductions, "pretrain", photos, "run", "--batch_size 2 --accum_iter 4", ranks=2)
    assert ended[0].value == (6, 6)


def score_predict_and_embed(photos, name):
    shared = "--batch_size 2 --device cpu --precision fp32"
    metrics = main("finetune", f"--eval --resume run --data_path {photos} {shared}")
    rows = main("predict", f"--checkpoint run --input {photos}/val --output {name}.csv {shared}")
    single = main("embed", f"--checkpoint run --input {photos}/val/red/000.png --output {name}.npz {shared}")
    return metrics, rows, single["features"]


def several_commands(*given):
    misc.backend().start("cpu", os.environ["VISION_RECIPES_MEETING_PLACE"])  # as a user's script that owns the group
    misc.backend()._owns_group = False
    return score_predict_and_embed(*given)


@pytest.mark.parametrize("ranks", [2, 3])
def test_each_image_counts_once_and_in_file_order_even_with_fewer_images_than_ranks(ranks, photos):
    train("finetune", photos, "run")
    metrics, rows, single = score_predict_and_embed(photos, "one")
    found = in_processes(several_commands, photos, "many", ranks=ranks)[0].value
    assert found[0]["per_class"] == metrics["per_class"] and found[0]["loss"] == pytest.approx(
        metrics["loss"], rel=1e-5
    )
    assert [row[:2] for row in found[1]] == [row[:2] for row in rows]
    np.testing.assert_allclose(np.load("many.npz")["features"], single, atol=1e-5)


def test_all_ranks_stop_early_together(photos):
    ended = in_processes(train, "pretrain", photos, "run", "--lr 0 --epochs 9 --patience 2 --fsdp", ranks=2)
    assert [(rank.value["stopped_by"], rank.value["steps"]) for rank in ended] == [("patience", 9)] * 2


def test_a_nan_on_one_rank_ends_or_is_skipped_by_all(photos):
    for ended in in_processes(train_poisoned, {2}, 1, "pretrain", photos, "a", ranks=2):
        assert ended.status == 1 and "at step 2" in ended.output and "Traceback" not in ended.output
    ended = in_processes(train_poisoned, {2}, 1, "pretrain", photos, "b", "--on_nonfinite skip", ranks=2)
    assert [rank.value["skipped_steps"] for rank in ended] == [1, 1]
    assert checkpoint("b")["optimizer"]["state"][0]["step"] == 6 - 1


def failing_job(options):
    import main_pretrain

    faults = {
        "death": lambda _: os.kill(os.getpid(), signal.SIGKILL),
        "exception": lambda _: 1 / 0,
        "sigterm": lambda _: (os.kill(multiprocessing.parent_process().pid, signal.SIGTERM), time.sleep(1)),
        "ctrl-c": lambda _: (os.kill(multiprocessing.parent_process().pid, signal.SIGINT), time.sleep(1)),
    }
    at_step(2, faults[os.environ["FAULT"]], rank=1)
    return main_pretrain.pretrain(options)


def with_nproc(photos):
    from main_pretrain import PretrainOptions
    from util.config import parse_options

    multiprocessing.get_context = lambda _, get=multiprocessing.get_context: get("fork")  # skips the slow imports
    if os.environ["FAULT"] == "ctrl-c":  # a stand-in for Windows, where `os.kill` ends a process
        parent, kill, ranks.CAN_SIGNAL = os.getpid(), os.kill, False
        os.kill = lambda pid, number: kill(pid, number if pid == parent else signal.SIGKILL)
    return launch(failing_job, parse_options(PretrainOptions, arguments("pretrain", photos, "run", "--nproc 2"), "mae"))


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("death", 1, "rank 1 was killed by SIGKILL"),
        ("exception", 1, "rank 1 failed: ZeroDivisionError"),
        ("sigterm", 143, "SIGTERM after step 2, which is saved"),
        ("ctrl-c", 130, "SIGINT after step 2, which is saved"),
    ],
)
def test_what_happens_to_one_rank_ends_all_within_a_minute_with_the_cause(fault, status, cause, photos):
    started = time.monotonic()
    [ended] = in_processes(with_nproc, photos, env={"FAULT": fault})
    assert ended.status == status and cause in ended.output and time.monotonic() - started < 60


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("launcher", ["torchrun", "nproc"])
def test_torchrun_and_nproc_give_the_one_answer(launcher, one_process, photos):
    torchrun = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()}"
    before, after = (torchrun.split(), []) if launcher == "torchrun" else ([], ["--nproc", "2"])
    flags = arguments("pretrain", photos, "run", ONE_ANSWER)
    ended = command(*before, ROOT / "main_pretrain.py", *flags, *after, GLOO_SOCKET_IFNAME="lo")
    assert ended.returncode == 0 and ended.stdout.count("devices: 2 × CPU") == 1, ended.stderr
    assert log_lines("run")[-1]["val_loss"] == pytest.approx(one_process["val_loss"], rel=1e-4)


def as_a_slurm_task(port, *run):
    rank = os.environ.pop("RANK")
    del os.environ["WORLD_SIZE"], os.environ["LOCAL_RANK"], os.environ["VISION_RECIPES_MEETING_PLACE"]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID="0", SLURM_STEP_NUM_TASKS="2", SLURM_JOB_ID="7")
    os.environ.update(SLURM_STEP_NODELIST="127.0.0.[1-2]", MASTER_PORT=str(port))
    return train(*run)


def test_ranks_come_from_sruns_variables(photos):
    ended = in_processes(as_a_slurm_task, free_port(), "pretrain", photos, "run", "--max_steps 1", ranks=2)
    assert [rank.value["devices"] for rank in ended] == [2, 2]
    assert [first_slurm_host(nodes) for nodes in ("a,b", "gpu[03-05,09],big1", "r[1-2]n[7,9]")] == [
        "a",
        "gpu03",
        "r1n7",
    ]
