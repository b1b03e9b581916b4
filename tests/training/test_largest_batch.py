"""The batch that pretraining chooses, and CUDA graphs on a stand-in."""

import os
from functools import partial

import pytest
import torch
from stand_ins.pretend_cuda import pretend_cuda
from stand_ins.xla_replicas import on_replicas
from support import SMALLNET, assert_same_moments, assert_same_run, checkpoint, in_processes, train, write_photos

from main_pretrain import PretrainOptions
from models import MAEConfig, build
from recipes.autoencoder import loss_on_blanks
from training.largest_batch import kept_for_an_image
from util.backends import eager
from util.config import parse_options

OPEN = "--effective_batch_size 96 --batch_size -1 --depth 1"


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    root = tmp_path_factory.mktemp("many")
    write_photos(root / "train", {"red": 96})
    write_photos(root / "val", {"red": 4}, seed=1)
    return root


def with_room(room, *run):
    eager._HOST_ROOM = room[int(os.environ.get("RANK", 0))]
    return train(*run)


def test_what_the_backward_pass_keeps_is_near_the_peak_that_the_profiler_sees():
    model = build(
        MAEConfig(
            patch_size=4,
            embed_dim=32,
            depth=4,
            num_heads=2,
            input_size=32,
            decoder_embed_dim=16,
            decoder_depth=2,
            decoder_num_heads=2,
        )
    )
    kept, peaks = kept_for_an_image(model, partial(loss_on_blanks, model), "fp32"), []
    assert all(parameter.grad is None for parameter in model.parameters())
    for count in (8, 40):
        model.zero_grad()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            loss_on_blanks(model, count).backward()
        events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
        peaks.append(
            torch.tensor([size for _, size in sorted((e.start_ns(), e.nbytes()) for e in events)]).cumsum(0).max()
        )
    assert 0.9 * kept < (peaks[1] - peaks[0]) / 32 < 1.5 * kept


def test_the_batch_follows_the_room_changes_no_result_and_stays_when_the_run_resumes(many, monkeypatch):
    train("pretrain", many, "whole", OPEN)
    monkeypatch.setattr(eager, "_HOST_ROOM", 1_000_000)
    train("pretrain", many, "unbroken", OPEN)
    train("pretrain", many, "run", f"{OPEN} --max_steps 1")
    assert checkpoint("whole")["batch_size"] == 96 and checkpoint("run")["batch_size"] in (8, 12, 16, 24, 32)
    assert_same_moments("unbroken", "whole")
    monkeypatch.setattr(eager, "_HOST_ROOM", 1 << 30)
    train("pretrain", many, "run", f"{OPEN} --resume auto")
    assert_same_run("run", "unbroken")


def test_a_batch_that_the_user_or_batch_norm_fixes_stays(many, capsys):
    config = ["--config", "imagenet_base"]
    assert parse_options(PretrainOptions, config, "mae").largest_batch
    assert not parse_options(PretrainOptions, [*config, "--batch_size", "32"], "mae").largest_batch
    for number, (flags, size) in enumerate([("", 8), ("--largest_batch", 96), (f"--largest_batch {SMALLNET}", 8)]):
        train("pretrain", many, f"run{number}", f"--effective_batch_size 96 --max_steps 1 {flags}")
        assert f"96 = {size} images" in capsys.readouterr().out


@pytest.mark.processes
def test_all_ranks_take_the_batch_of_the_one_with_least_room(tmp_path):
    write_photos(tmp_path / "set", {"red": 170})
    run = ("pretrain", "set", "run", "--effective_batch_size 144 --batch_size -1 --depth 1 --max_steps 1 --fsdp")
    assert [rank.value["steps"] for rank in in_processes(with_room, (1 << 30, 1_000_000), *run, ranks=2)] == [1, 1]
    assert 1 < checkpoint("run")["batch_size"] < 72


@pytest.mark.xla
@pytest.mark.processes
def test_xla_replicas_choose_by_their_devices_memory(tmp_path):
    write_photos(tmp_path / "set", {"red": 170})
    run = ("pretrain", "set", "run", "--effective_batch_size 144 --batch_size -1 --depth 1 --max_steps 1 --xla")
    [ended] = in_processes(on_replicas, train, *run, env={"STAND_IN_BYTES": 2_000_000})
    assert not ended.value["xla_fallbacks"] and 1 < checkpoint("run")["batch_size"] < 72


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in must not share a process with a GPU")
def test_gradients_add_up_though_each_replay_of_a_graph_overwrites_the_last_ones(photos, monkeypatch):
    """The stand-in spoils, at each new pass, the memory in which the last pass's gradients arrived."""
    arrived, modes = [], []

    def compiled(objective, mode, **_):
        modes.append(mode)
        for parameter in filter(lambda each: each.requires_grad, objective.parameters()):
            parameter.register_hook(lambda gradient: arrived.append(gradient.detach()))
        return objective

    def overwrite():
        while arrived:
            arrived.pop().fill_(torch.nan)

    flags = "--max_steps 2 --accum_iter 3 --depth 1"
    train("pretrain", photos, "eager", flags)
    monkeypatch.setattr(torch, "compile", compiled)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", overwrite)
    with pretend_cuda():
        train("pretrain", photos, "run", f"{flags} --device cuda --compile --num_workers 0")
    assert modes == ["reduce-overhead"]
    assert_same_moments("run", "eager")
