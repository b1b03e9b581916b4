"""What a step does to the weights, against loops written by hand from PyTorch's and timm's parts."""

import copy
import math
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_moments, checkpoint, train
from timm.models.vision_transformer import VisionTransformer
from timm.optim import param_groups_layer_decay
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms

import models
from engine_pretrain import train_one_epoch
from models.patches import masks_from_noise
from training.optimizers import Muon
from util.phase import warmup_then_decay

STEPS = 6
# An epoch is one step on all 48 images, unaugmented. The first has a rate of zero, and so shows the initial weights.
WHOLE_BATCH = f"--batch_size 48 --epochs {STEPS} --warmup_epochs 1 --eval_interval {STEPS} --mean 0.4 --std 0.3"


def pytorchs_rates(peak, least, warmup, steps, schedule="cosine"):
    optimizer = torch.optim.SGD([torch.zeros(1)], peak)
    decay = (
        CosineAnnealingLR(optimizer, steps - warmup, least)
        if schedule == "cosine"
        else LinearLR(optimizer, 1, least / peak, steps - warmup)
    )
    scheduler = SequentialLR(optimizer, [LinearLR(optimizer, 1e-12, 1, warmup), decay], [warmup])
    for _ in range(steps):
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()


def assert_same_changes(found, expected, start, tolerance=1e-3):
    """Tensor by tensor, and against the size of the change, so that a layer with a small rate counts too."""
    for name, value in expected.items():
        assert (found[name] - value).norm() <= tolerance * (value - start[name]).norm(), name


def first_and_last(recipe, photos, flags):
    train(recipe, photos, "run", f"{WHOLE_BATCH} {flags} --max_steps 1")
    first = models.load("run")
    train(recipe, photos, "run", f"{WHOLE_BATCH} {flags} --resume auto")
    return first, checkpoint("run")


def training_set(photos):
    normalised = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.4, 0.3)])
    return next(iter(DataLoader(datasets.ImageFolder(photos / "train", normalised), 48)))


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_the_schedule_is_pytorchs_at_every_quarter_of_an_epoch(schedule):
    rate = warmup_then_decay(lr=1, min_lr=0.2, warmup_epochs=2, epochs=10, decay=schedule)
    expected = list(pytorchs_rates(1, 0.2, 8, 40, schedule))
    assert [rate(step / 4) for step in range(40)] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("accum_iter", [1, 2])
def test_the_loop_gives_each_group_its_share_of_the_scheduled_rate_at_every_step(accum_iter):
    torch.manual_seed(0)
    sizes = {"input_size": 8, "patch_size": 2, "embed_dim": 8, "depth": 1, "num_heads": 2}
    model = models.build(models.MAEConfig(**sizes, decoder_embed_dim=8, decoder_depth=1, decoder_num_heads=2))
    reference, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    data = TensorDataset(torch.randn(16, 3, 8, 8), *masks_from_noise(torch.rand(16, 16), (4, 4), 0.75))
    scales = [0.25 if name.startswith("blocks") else 1 for name, _ in model.named_parameters()]

    groups = [{"params": [p], "lr_scale": scale} for p, scale in zip(model.parameters(), scales, strict=True)]
    optimizer = torch.optim.SGD(groups, 1.0)
    args = Namespace(lr=0.1, min_lr=0.01, warmup_epochs=1, epochs=3, accum_iter=accum_iter)
    for epoch in range(3):
        train_one_epoch(model, DataLoader(data, 4 // accum_iter), optimizer, "cpu", epoch, None, args=args)

    for rate, batch in zip(pytorchs_rates(0.1, 0.01, 4, 12), [*DataLoader(data, 4)] * 3, strict=True):
        reference.zero_grad()
        reference(*batch)[0].backward()
        for parameter, scale in zip(reference.parameters(), scales, strict=True):
            if parameter.requires_grad:
                parameter.data -= rate * scale * parameter.grad
    assert_same_changes(model.state_dict(), reference.state_dict(), start)


def test_fine_tuning_moves_the_weights_and_their_average_as_timms_vit_in_a_hand_written_loop(photos):
    plain = "--mixup 0 --cutmix 0 --aa none --reprob 0 --drop_path 0 --min_crop 1 --no_flip"
    settings = "--lr 0.01 --min_lr 0.001 --layer_decay 0.5 --weight_decay 2 --smoothing 0.2 --clip_grad 0.5"
    first, last = first_and_last("finetune", photos, f"{plain} {settings} --model_ema_decay 0.7")

    model = VisionTransformer(16, 4, num_classes=3, global_pool="avg", embed_dim=16, depth=2, num_heads=2)
    model.load_state_dict(first.state_dict())
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    optimizer = torch.optim.AdamW(param_groups_layer_decay(model, 2, model.no_weight_decay(), layer_decay=0.5))
    images, labels = training_set(photos)
    for rate in pytorchs_rates(0.01, 0.001, 1, STEPS):
        for group in optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels, label_smoothing=0.2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        average.update_parameters(model)
    # Adam magnifies the rounding errors of gradients that are nearly zero.
    assert_same_changes(last["model"], model.state_dict(), first.state_dict(), 0.02)
    assert_same_changes(last["model_ema"], average.module.state_dict(), first.state_dict(), 0.02)


@torch.no_grad()
def muon_by_svd(filters, velocity, rate, momentum):
    """Newton-Schulz steps keep the singular vectors, and apply Jordan's quintic to each singular value."""
    velocity.mul_(momentum).add_(filters.grad)
    u, values, v = torch.linalg.svd((filters.grad + momentum * velocity).flatten(1).double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    filters.copy_(filters / filters.norm() * math.sqrt(len(filters)) - rate * (u * values @ v).view(filters.shape))


@pytest.mark.parametrize("shape", [(4, 3, 3, 3), (16, 2, 2, 2)])
def test_muon_is_pytorchs_nesterov_sgd_with_the_filters_update_orthogonalised(shape):
    torch.manual_seed(0)
    ours = [torch.randn(shape), torch.randn(5, 3)]
    filters, head = theirs = copy.deepcopy(ours)
    groups = [
        {"params": ours[:1], "orthogonal": True, "momentum": 0.6, "lr": 0.2},
        {"params": ours[1:], "weight_decay": 0.3, "lr": 0.1},
    ]
    muon, velocity = Muon(groups, 0.85), torch.zeros(shape)
    sgd = torch.optim.SGD([head], 0.1, 0.85, weight_decay=0.3, nesterov=True)
    for _ in range(4):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        muon.step()
        sgd.step()
        muon_by_svd(filters, velocity, 0.2, 0.6)
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_the_cifar_recipe_moves_the_weights_as_a_hand_written_loop(optimizer, photos):
    settings = "--lr 0.05 --momentum 0.8 --weight_decay 1e-3 --bias_lr 0.002 --head_lr 0.01 --smoothing 0.2"
    model, last = first_and_last("cifar", photos, f"--shift 0 --flip none --optimizer {optimizer} {settings}")
    start, trained = copy.deepcopy(model.train().state_dict()), [p for p in model.parameters() if p.requires_grad]
    if optimizer == "sgd":
        groups, velocities = [{"params": trained, "peak": 0.05, "weight_decay": 1e-3}], {}
    else:  # rates are for each image, and so is the decay, whatever the rate
        groups = [
            {"params": [p for p in trained if p.ndim == ndim], "peak": 48 * rate, "weight_decay": 1e-3 / rate}
            for ndim, rate in ((1, 0.002), (2, 0.01))
        ]
        velocities = {p: torch.zeros_like(p) for p in trained if p.ndim == 4}
    sgd, (images, labels) = torch.optim.SGD(groups, 0, 0.8, nesterov=True), training_set(photos)
    for share in pytorchs_rates(1, 0, 1, STEPS, "linear"):
        for group in sgd.param_groups:
            group["lr"] = share * group["peak"]
        model.zero_grad()
        F.cross_entropy(model(images), labels, label_smoothing=0.2).backward()
        sgd.step()
        for filters, velocity in velocities.items():
            muon_by_svd(filters, velocity, share * 0.05, 0.6)
    assert_same_changes(last["model"], dict(model.named_parameters()), start, 0.02)


@pytest.mark.parametrize("wrong", ["optimizer", "D_optimizer"])
def test_comparing_moments_notices_a_doubled_gradient_in_either_optimizer(wrong):
    for run in ("right", "wrong"):
        moments = {name: torch.ones(3) for name in ("optimizer", "D_optimizer")}
        moments[wrong] *= 2 if run == "wrong" else 1
        Path(run).mkdir()
        saved = {name: {"state": {0: {"step": 1, "exp_avg": value}}} for name, value in moments.items()}
        torch.save(saved, f"{run}/checkpoint-last.pth")
    assert_same_moments("right", "right")
    with pytest.raises(AssertionError, match=f"exp_avg of {wrong}"):
        assert_same_moments("wrong", "right")
