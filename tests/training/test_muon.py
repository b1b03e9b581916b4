"""`--optimizer muon` in pretraining and fine-tuning. test_updates.py has the CIFAR recipe's."""

from copy import deepcopy

import pytest
import torch
from support import assert_same_run, checkpoint, in_processes, log_lines, train
from torch import nn

from training.muon import _newton_schulz, orthogonalised
from training.optimizers import build_optimizer


def network():
    torch.manual_seed(0)
    hidden = [nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 6, 2), nn.Flatten(), nn.Linear(6, 24), nn.Linear(24, 6)]
    return nn.Sequential(nn.Conv2d(3, 4, 1), *hidden, nn.Linear(6, 24), nn.LayerNorm(24), nn.Linear(24, 2))


def groups_of(model):
    """Two layers of one shape are in different groups, as under layer decay."""
    early, late = list(model[:5].parameters()), list(model[5:].parameters())
    return [{"params": early, "lr": 0.01, "weight_decay": 0.5}, {"params": late, "lr": 0.03, "weight_decay": 0.0}]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="PyTorch has had it since 2.9")
def test_hidden_matrices_move_as_under_pytorchs_muon_and_the_rest_as_under_its_adamw():
    model = network()
    matrices = {model[index].weight for index in (2, 4, 5, 6)}
    twins, theirs = {}, []
    for group in groups_of(model):
        for weight in group.pop("params"):
            twin = twins[weight] = nn.Parameter((weight.flatten(1) if weight in matrices else weight).detach().clone())
            is_matrix = {"adjust_lr_fn": "match_rms_adamw"} if weight in matrices else {}
            theirs.append((torch.optim.Muon if is_matrix else torch.optim.AdamW)([twin], **group, **is_matrix))
    ours, starts = build_optimizer("muon", model, groups_of(model), 0.01), deepcopy(list(twins.values()))
    for _ in range(4):
        for weight, twin in twins.items():
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.clone().view_as(twin)
        for optimizer in (ours, *theirs):
            optimizer.step()
    for (weight, twin), start in zip(twins.items(), starts, strict=True):
        tolerance = 0.03 if weight in matrices else 1e-4  # PyTorch orthogonalises in bf16
        assert (weight.view_as(twin) - twin).norm() < tolerance * (twin - start).norm()


def test_a_step_that_overflows_in_fp16_changes_nothing():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = build_optimizer("muon", model, groups_of(model), 0.01)
    for factor in (1.0, float("inf")):
        before = deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
        scaler.scale(model(torch.randn(2, 3, 4, 4)).sum() * factor).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def test_fine_tuning_with_muon_resumes_exactly(photos):
    train("finetune", photos, "unbroken", "--optimizer muon")
    train("finetune", photos, "run", "--optimizer muon --max_steps 4")
    train("finetune", photos, "run", "--optimizer muon --resume auto")
    assert_same_run("run", "unbroken")


@pytest.mark.processes
@pytest.mark.parametrize(
    ("parts", "ranks"), [(["--fsdp --max_steps 2", "--fsdp"], 2), pytest.param(["--xla"], 1, marks=pytest.mark.xla)]
)
def test_every_backend_gives_one_answer_and_xla_does_not_recompile(parts, ranks, photos):
    flags = "--optimizer muon --depth 1 --effective_batch_size 16"
    expected = train("pretrain", photos, "eager", flags)
    for part in parts:
        results = in_processes(train, "pretrain", photos, "run", f"{flags} --resume auto {part}", ranks=ranks)[0].value
    assert results["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-3)
    found, wanted = (checkpoint(run)["model"]["blocks.0.mlp.fc1.weight"] for run in ("run", "eager"))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)
    if parts == ["--xla"]:
        assert results["xla_compiles"] == log_lines("run")[0]["xla_compiles"] > 0 and not results["xla_fallbacks"]


def test_both_ways_of_orthogonalising_keep_the_singular_vectors_and_draw_the_values_towards_one():
    torch.manual_seed(0)
    values = torch.logspace(0, torch.tensor(0.0015).log10(), 6)
    bases = [
        (torch.linalg.qr(torch.randn(rows, 6)).Q, torch.linalg.qr(torch.randn(columns, 6)).Q)
        for rows, columns in ((6, 20), (20, 6), (6, 6))
    ]
    matrices = [left * values @ right.T for left, right in bases]
    for (left, right), matrix, found in zip(bases, matrices, orthogonalised(matrices, 5), strict=True):
        torch.testing.assert_close(found, _newton_schulz(matrix[None], 5)[0], rtol=0, atol=0.02)  # a device's
        assert (left.T @ found @ right - torch.eye(6)).abs().max() < 0.35
