"""The real torch_xla on its CPU device. test_distributed.py holds it to eager PyTorch's numbers."""

import ast
import itertools
import os
import re
from pathlib import Path

import pytest
import torch
from support import (
    MULTILABEL,
    OF_THE_WEIGHTS,
    REGRESSION,
    ROOT,
    TEACHER,
    at_step,
    checkpoint,
    in_processes,
    log_lines,
    train,
    train_poisoned,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from util import misc

pytestmark = [pytest.mark.xla, pytest.mark.processes]


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("pretrain", "--depth 1 --log_interval 4 --xla_debug"),
        ("finetune", "--mixup_prob 0.5 --clip_grad 1"),
        ("linprobe", "--depth 1"),
        ("linprobe", f"--depth 1 {MULTILABEL} --balance"),
        ("linprobe", f"--depth 1 {REGRESSION}"),
        ("cifar", "--widths 8"),
        ("distill", "--depth 1 --train_images 16"),
        ("adapt", f"--init {TEACHER} {OF_THE_WEIGHTS} --lora_rank 2 --train_images 16 --probe_images 2"),
        ("segment", "--depth 1 --train_images 16 --balance"),
        ("ijepa", "--depth 1 --train_images 16"),
        ("biggan", "--diffaugment --ema_start 8 --sample_every 4"),
    ],
)
def test_nothing_compiles_after_the_first_epoch_and_nothing_falls_back(recipe, flags, photos, table):
    [ended] = in_processes(train, recipe, photos, "run", f"--xla --epochs 3 {flags.format(table=table)}")
    results, compiles = ended.value, [line["xla_compiles"] for line in log_lines("run")]
    assert 0 < compiles[0] == results["xla_compiles"] <= 8 and results["xla_fallbacks"] == []
    assert "XLA's CPU device" in ended.output and EventAccumulator("run").Reload().Scalars("train_loss")
    assert ("Metric: CompileTime" in ended.output) == ("--xla_debug" in flags)
    assert all(value.device.type == "cpu" for value in checkpoint("run").get("model", {}).values())


def own_script_on_xla():
    import copy

    import torch_xla
    import torch_xla.debug.metrics as metrics
    from test_loop import own_script

    from engine_pretrain import train_one_epoch
    from training.optimizers import adamw, decay_groups

    model, loader, optimizer, args = own_script(count=8)
    on_xla = copy.deepcopy(model).to(torch_xla.device())
    expected = train_one_epoch(model, loader, optimizer, "cpu", 0, None, args=args)
    misc.XLA_CFG.update(is_xla=True, logging_interval=1)
    found = train_one_epoch(
        on_xla, loader, torch.optim.SGD(on_xla.parameters(), 1.0), torch_xla.device(), 0, None, args=args
    )
    assert found == pytest.approx(expected, rel=1e-4)

    optimizer, counts = adamw(decay_groups(on_xla, 0.05), (0.0, 0.001)), []  # bias corrections reach 1 in a few steps
    for epoch in range(5):
        metrics.clear_all()
        train_one_epoch(on_xla, loader, optimizer, torch_xla.device(), epoch, None, args=args)
        counts.append((misc.backend().compilations(), metrics.metric_data("ExecuteTime")[0]))
    return counts[1:]


def test_a_users_own_script_switches_backend_and_a_step_is_one_graph():
    assert in_processes(own_script_on_xla)[0].value == [(0, 2)] * 4


def test_a_nan_is_caught_in_a_step_closure(photos):
    [ended] = in_processes(train_poisoned, {2}, 0, "pretrain", photos, "run", "--xla --depth 1")
    assert ended.status == 1 and "at step 2" in ended.output and "Traceback" not in ended.output
    assert not list(Path("run").glob("checkpoint*"))


def test_several_cpu_devices_without_spmd_are_refused(photos):
    [ended] = in_processes(train, "pretrain", photos, "run", "--xla", env={"CPU_NUM_DEVICES": 2})
    assert ended.status == 2 and "--spmd" in ended.output


def test_spmd_trains_a_network_with_batch_norm_as_one_device_does(photos):
    flags = "--effective_batch_size 16 --batch_size -1 --max_steps 2 --optimizer sgd --lr 0.01"
    [ended] = in_processes(train, "cifar", photos, "run", f"{flags} --xla --spmd", env={"CPU_NUM_DEVICES": 2})
    assert (ended.value["devices"], ended.value["steps"]) == (2, 2)
    assert ended.value["loss"] == pytest.approx(train("cifar", photos, "eager", flags)["loss"], rel=1e-4)


def graphs_of_the_first_step(*run):
    before = set()

    def leave(run):
        run.read_steps()
        graphs = set(Path("hlo").glob("*after_optimizations.txt")) - before
        raise StopIteration([graph.read_text() for graph in graphs])

    at_step(1, lambda _: (misc.backend().run_pending(), before.update(Path("hlo").glob("*"))))
    at_step(2, leave)
    with pytest.raises(StopIteration) as left:
        train(*run)
    return left.value.value


@pytest.mark.parametrize(
    ("recipe", "flags", "updates"),
    [("pretrain", "--depth 1 --batch_size 13", 1), ("biggan", "--batch_size 26 --diffaugment", 2)],
)
def test_an_spmd_step_is_sharded_and_only_sums_gradients_statistics_and_the_loss(recipe, flags, updates, photos):
    """A device has 13 images. No weight's size has that factor, so a shape that has it belongs to the batch."""
    dump = f"{os.environ['XLA_FLAGS']} --xla_dump_to=hlo --xla_dump_hlo_as_text"
    run = recipe, photos, "run", f"--xla --spmd {flags}"
    graphs = in_processes(graphs_of_the_first_step, *run, env={"CPU_NUM_DEVICES": 2, "XLA_FLAGS": dump})[0].value
    pattern = r"= (.*?) (all-reduce|all-gather|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\("
    found = [re.findall(pattern, graph) for graph in graphs]
    assert sum(map(bool, found)) == updates  # one that is not sharded has nothing to sum
    for shapes, kind in itertools.chain(*found):
        sizes = [int(size) for shape in re.findall(r"\[(.*?)\]", shapes) for size in re.findall(r"\d+", shape)]
        assert kind == "all-reduce" and all(size % 13 for size in sizes), f"{kind} of {shapes}"


def pid_after_a_barrier(options):
    return misc.barrier("here", os.getpid())[0]


def spawned_as_on_a_tpu():
    from util.backends import xla
    from util.launch import DeviceOptions, launch

    xla.on_cpu = lambda: False  # here only: the process that torch_xla spawns imports the module anew
    return launch(pid_after_a_barrier, DeviceOptions(xla=True)) != os.getpid()


def test_a_job_survives_being_spawned_where_the_stand_in_forks():
    assert in_processes(spawned_as_on_a_tpu)[0].value


def test_no_script_imports_torch_xla_or_a_layer_above_it():
    """import-linter sees only packages."""
    for script in ROOT.glob("*.py"):
        nodes = [
            node for node in ast.walk(ast.parse(script.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        names = {getattr(node, "module", None) or alias.name for node in nodes for alias in node.names}
        assert not [name for name in names if name.startswith(("torch_xla", "tools", "main_"))], script
