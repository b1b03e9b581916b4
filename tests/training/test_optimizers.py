"""Parameter groups, and optimizers under fp16's loss scaler."""

import copy
import math

import pytest
import torch
from test_loop import infinite_gradient_at, own_script
from torch import nn

from engine_pretrain import train_one_epoch
from training.optimizers import LARS, Muon, adamw, decay_groups
from training.state import restore


def test_a_parameter_of_no_dimension_trains_undecayed_and_leaves_the_others_numbers_alone():
    model = nn.Linear(2, 2)
    before = adamw(decay_groups(model, 0.5)).state_dict()["param_groups"]
    model.temperature = nn.Parameter(torch.tensor(3.0))
    optimizer = adamw(decay_groups(model, 0.5))
    assert [group["params"] for group in before] == [[0], [1]]
    assert optimizer.state_dict()["param_groups"][:2] == before
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    model.temperature.backward()
    optimizer.step()
    assert model.temperature.item() == pytest.approx(2.9)  # Adam's first step is the rate


def test_a_checkpoint_without_state_for_scalars_gives_the_others_their_moments():
    model = nn.Linear(2, 2)
    model.temperature = nn.Parameter(torch.tensor(3.0))
    older = adamw([{"params": [model.bias]}, {"params": [model.weight]}])
    model(torch.ones(2)).sum().backward()
    older.step()
    optimizer = adamw(decay_groups(model, 0.5))
    restore(optimizer, older.state_dict(), "optimizer")
    for parameter in (model.bias, model.weight):
        torch.testing.assert_close(optimizer.state[parameter], older.state[parameter])


def test_a_model_with_neither_biases_nor_norms_gets_an_optimizer():
    model = nn.Linear(2, 2, bias=False)
    assert adamw(decay_groups(model, 0.5)).param_groups[1]["params"] == [model.weight]


@pytest.fixture
def unwritten_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("overflowing_step", [1, 2])
def test_fused_sgd_equals_plain_sgd_when_the_scaler_skips_a_step(overflowing_step, unwritten_memory_is_nan):
    weights = []
    for fused in (True, False):
        model, loader, _, args = own_script(count=12, precision="fp32")
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=0.01, nesterov=True, fused=fused)
        infinite_gradient_at(overflowing_step, model)
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        train_one_epoch(model, loader, optimizer, "cpu", 0, scaler, args=args)
        assert scaler.get_scale() == 32
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)


OWN = {
    "lars": lambda layer: LARS(layer.parameters(), lr=0.5, weight_decay=0.01),
    "muon": lambda layer: Muon(
        [{"params": [layer.weight], "orthogonal": True, "lr": 0.1}, {"params": [layer.bias], "lr": 0.1}], 0.6
    ),
}


@pytest.mark.parametrize("unscales_first", [True, False])
@pytest.mark.parametrize("name", OWN)
def test_under_a_scaler_lars_and_muon_take_exactly_the_steps_that_do_not_overflow(name, unscales_first):
    torch.manual_seed(0)
    scaled, scaler = nn.Conv2d(3, 4, 2), torch.amp.GradScaler("cpu", init_scale=64)
    plain = copy.deepcopy(scaled)
    optimizer, reference = OWN[name](scaled), OWN[name](plain)
    for factor in (math.inf, 1.0, math.nan, 1.0):
        images = torch.randn(2, 3, 4, 4)
        optimizer.zero_grad(), reference.zero_grad()
        scaler.scale(scaled(images).square().mean() * factor).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if factor == 1:
            plain(images).square().mean().backward()
            reference.step()
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict(), rtol=0, atol=0)
