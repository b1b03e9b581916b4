"""`train_one_epoch` as a user's own script calls it, and the pieces of a step."""

import copy
import io
import math
import sys
from argparse import Namespace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from support import REFERENCE, TINY, assert_same_moments, in_processes, train
from torch.utils.data import DataLoader, TensorDataset

import engine_pretrain
from engine_pretrain import train_one_epoch
from models import MAEConfig, MaskedAutoencoder, VisionTransformer, ViTConfig
from models.patches import masks_from_noise
from training.averaging import WeightAverage
from training.muon import orthogonalised
from training.optimizers import LARS, layer_decay_groups
from training.plan import Plan
from util import misc
from util.errors import RunError
from util.launch import DeviceOptions, launch
from util.phase import Updater

ENCODER = {"input_size": 8, "patch_size": 2, "embed_dim": 8, "depth": 2, "num_heads": 2}


def own_script(count=22, batch_size=4, **settings):
    torch.manual_seed(0)
    model = MaskedAutoencoder(MAEConfig(**ENCODER, decoder_embed_dim=8, decoder_depth=1, decoder_num_heads=2))
    data = TensorDataset(torch.randn(count, 3, 8, 8), *masks_from_noise(torch.rand(count, 16), (4, 4), 0.75))
    args = Namespace(**{"lr": 0.1, "min_lr": 0.1, "warmup_epochs": 0, "epochs": 2, "accum_iter": 1} | settings)
    return model, DataLoader(data, batch_size), torch.optim.SGD(model.parameters(), 1.0), args


def by_hand(model, loader, window, clip=None):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for batch in DataLoader(loader.dataset, window):
        optimizer.zero_grad()
        losses.append(model(*batch)[0])
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        optimizer.step()
    return torch.stack(losses).mean().item()


@pytest.mark.parametrize("clip", [None, 0.05])
@pytest.mark.parametrize("accum_iter", [1, 4])
def test_an_epoch_equals_a_hand_written_loop_short_last_window_included(accum_iter, clip):
    model, loader, optimizer, args = own_script(accum_iter=accum_iter, clip_grad=clip)
    reference = copy.deepcopy(model)
    means = train_one_epoch(model, loader, optimizer, torch.device("cpu"), 0, None, args=args)
    assert means == pytest.approx({"loss": by_hand(reference, loader, 4 * accum_iter, clip), "lr": 0.1})
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def own_script_on_a_rank(options):
    """Each rank has other images, and so another loss. The weights stay, so that it can be computed again."""
    model, loader, optimizer, args = own_script(count=8, lr=0, min_lr=0)
    loader.dataset.tensors[0].mul_(1 + 2 * misc.get_rank())
    means = train_one_epoch(model, loader, optimizer, "cpu", 0, None, args=args)
    return means["loss"], model(*loader.dataset.tensors)[0].item()


@pytest.mark.processes
def test_every_rank_gets_the_epochs_mean_over_all_ranks():
    ranks = in_processes(launch, own_script_on_a_rank, DeviceOptions(device="cpu"), ranks=2)
    (first, own_first), (second, own_second) = (rank.value for rank in ranks)
    assert first == second == pytest.approx((own_first + own_second) / 2) and own_second > 2 * own_first


def test_a_nan_in_a_step_that_is_not_logged_is_caught_and_named():
    model, loader, optimizer, args = own_script()
    loader.dataset.tensors[0][5] = math.nan
    with pytest.raises(RunError, match=r"loss is not finite \(nan\) at step 2"):
        train_one_epoch(model, loader, optimizer, "cpu", 0, None, args=args)


def infinite_gradient_at(step, model):
    calls = iter(range(1, 1000))
    model.mask_token.register_hook(lambda gradient: gradient + math.inf if next(calls) == step else gradient)


def test_an_infinite_gradient_under_a_finite_loss_is_caught():
    model, loader, optimizer, args = own_script()
    infinite_gradient_at(6, model)  # the last step, so that no later loss shows it
    with pytest.raises(RunError, match=r"gradient is not finite \(inf\) at step 6"):
        train_one_epoch(model, loader, optimizer, "cpu", 0, None, args=args)


def test_fp16_overflow_is_left_to_the_scaler():
    model, loader, optimizer, args = own_script()
    infinite_gradient_at(2, model)
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    assert math.isfinite(train_one_epoch(model, loader, optimizer, "cpu", 0, scaler, args=args)["loss"])
    assert scaler.get_scale() == 32 and all(p.isfinite().all() for p in model.parameters())


def test_the_device_is_read_only_at_log_steps(monkeypatch):
    model, loader, optimizer, args = own_script(count=28)
    reads, all_reduce_mean = [], misc.all_reduce_mean
    monkeypatch.setitem(misc.XLA_CFG, "logging_interval", 3)
    monkeypatch.setattr(misc, "all_reduce_mean", lambda steps: (reads.append(len(steps)), all_reduce_mean(steps))[1])
    with torch.profiler.profile() as profile:
        train_one_epoch(model, loader, optimizer, "cpu", 0, None, args=args)
    assert reads == [3, 3, 1]
    assert (
        sum(event.name == "aten::item" and event.cpu_parent is None for event in profile.events()) <= 1
    )  # the loader's seed


def test_a_terminal_gets_a_bar_and_a_file_plain_lines(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # tqdm cuts its line to that, and pytest's workers may inherit 80
    shown = {}
    for is_terminal in (True, False):
        stream = io.StringIO()
        stream.isatty = lambda answer=is_terminal: answer
        monkeypatch.setattr(sys, "stdout", stream)
        model, loader, optimizer, args = own_script()
        train_one_epoch(model, loader, optimizer, "cpu", 0, None, args=args)
        shown[is_terminal] = stream.getvalue()
        assert all(word in stream.getvalue() for word in ("loss", "images/s", "memory", "left"))
    assert "\r" in shown[True] and "\r" not in shown[False]


def test_compiling_breaks_no_graph_and_the_schedule_causes_no_recompilation(monkeypatch):
    from torch._dynamo.testing import CompileCounter

    counter, compile = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", partial(compile, backend=counter, fullgraph=True))
    model, loader, optimizer, args = own_script(count=12, min_lr=0, compile=True)
    for epoch in range(2):
        train_one_epoch(model, loader, optimizer, "cpu", epoch, None, args=args)
    assert counter.frame_count == 1


def test_lars_matches_the_original():
    expected = load_file(REFERENCE / "lars" / "expected.safetensors")
    parameters = {name: expected[name].clone().requires_grad_() for name in ("weight", "bias")}
    optimizer = LARS(parameters.values(), lr=0.5, weight_decay=0.01)
    for step in range(3):
        for name, parameter in parameters.items():
            parameter.grad = expected[f"{name}_grads"][step]
        optimizer.step()
    for name, parameter in parameters.items():
        torch.testing.assert_close(parameter, expected[f"{name}_after"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_muons_update_keeps_the_singular_vectors_and_evens_out_their_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    inner = u.T @ orthogonalised([matrix], iterations=3)[0] @ v.T
    torch.testing.assert_close(inner, inner.diagonal().diag(), rtol=0, atol=1e-4)
    assert ((inner.diagonal() - 1).abs() < 0.35).all()


def test_layer_decay_follows_the_distance_from_the_head():
    model = VisionTransformer(ViTConfig(**ENCODER, nb_classes=3))
    groups = layer_decay_groups(model, 0.05, 0.5)
    found = {
        name: (g["lr_scale"], g["weight_decay"])
        for name, p in model.named_parameters()
        for g in groups
        if any(p is q for q in g["params"])
    }
    assert found["head.weight"] == (1, 0.05) and found["fc_norm.bias"] == (1, 0)
    assert found["blocks.1.mlp.fc1.weight"] == (0.5, 0.05) and found["blocks.0.norm1.weight"] == (0.25, 0)
    assert found["patch_embed.proj.weight"] == (0.125, 0.05) and found["pos_embed"] == found["cls_token"] == (0.125, 0)


def test_the_average_copies_until_its_start_and_then_decays():
    model = torch.nn.Linear(1, 1)
    ema = WeightAverage(model, torch.nn.Linear(1, 1), decay=0.9, start=2)
    for step, value in enumerate([5.0, 1.0, 2.0, 3.0], 1):
        model.weight.data.fill_(value)
        ema.update(step)
    assert ema.average.weight.item() == pytest.approx(0.81 * 1 + 0.09 * 2 + 0.1 * 3)


def test_meters_smooth_over_their_window_and_average_over_everything():
    logger = misc.MetricLogger()
    logger.add_meter("loss", misc.SmoothedValue(window_size=3))
    for value in logger.log_every([10, 1, 2, 6], 2):
        logger.update(loss=torch.tensor(value), nothing=None)
    meter = logger.loss
    assert (meter.median, meter.avg, meter.max, meter.value, meter.global_avg) == (2, 3, 6, 6, 4.75)


@pytest.mark.parametrize("recipe", TINY)
def test_every_recipes_steps_run_in_the_loop_of_engine_pretrain(recipe, photos, monkeypatch):
    callers, update = set(), Updater.update

    def watched(*arguments):
        callers.add((sys._getframe(1).f_code, sys._getframe(2).f_code))
        return update(*arguments)

    monkeypatch.setattr(Updater, "update", watched)
    train(recipe, photos, "run", "--max_steps 1")
    assert callers == {(engine_pretrain.train_steps.__code__, Plan.train.__code__)}


@pytest.mark.parametrize(
    ("recipe", "flags", "graphs"),
    [
        ("pretrain", "--cross_decoder --pred_share 0.5 --stage_sizes 8 --epochs 4", 2),
        ("finetune", "", 1),
        ("linprobe", "", 1),
        ("cifar", "", 1),
        ("biggan", "--diffaugment", 2),
    ],
)
def test_every_recipe_compiles_one_whole_graph_for_each_phase_and_stage(recipe, flags, graphs, photos, monkeypatch):
    from torch._dynamo.testing import CompileCounter

    torch.compiler.reset()
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    compiled = train(recipe, photos, "compiled", f"{flags} --compile")
    assert counter.frame_count == graphs and compiled["steps"] >= 12
    train(recipe, photos, "eager", flags)
    assert_same_moments("compiled", "eager")
