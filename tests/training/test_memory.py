"""The advice on a lack of memory, tested by following it."""

import random
import re

import pytest
import torch
from support import assert_same_moments, checkpoint, log_lines, train
from torch import nn

from main_finetune import FinetuneOptions
from main_pretrain import PretrainOptions
from models import MaskedAutoencoder
from models.fastnet import FastNet
from recipes.autoencoder_evaluation import Evaluation
from recipes.gan.options import BigGANOptions, make_gan_plan
from training.memory import explain_lack_of_memory
from training.plan import make_plan
from training.state import TrainingState
from util import misc
from util.config import parse_options
from util.errors import RunError

IMAGENET = 1_281_167
PLAIN_MODEL = (nn.Linear(1, 1),)
ERROR = torch.OutOfMemoryError("CUDA out of memory")


def flags_in(advice):
    return re.search(r"add `(.*)`", str(advice))[1]


def on_devices(count, monkeypatch):
    monkeypatch.setattr(type(misc.backend()), "device_count", count)


def advice_for(flags, kind=PretrainOptions, family="mae", modules=PLAIN_MODEL):
    return str(explain_lack_of_memory(ERROR, parse_options(kind, flags.split(), family), None, modules))


def test_the_imagenet_recipe_keeps_its_4096_images(monkeypatch):
    on_devices(8, monkeypatch)
    advice = advice_for("--config imagenet_base")
    assert flags_in(advice) == "--batch_size 32 --accum_iter 16 --effective_batch_size 4096"
    assert "not quite the same" not in advice


@pytest.mark.parametrize("seed", range(12))
def test_following_the_advice_again_and_again_keeps_the_batch_and_the_rate(seed, monkeypatch):
    pick = random.Random(seed).choice
    devices, size, accumulated = pick([1, 2, 8]), pick([2, 7, 12, 45, 64]), pick([1, 3])
    on_devices(devices, monkeypatch)
    effective = f"--effective_batch_size {size * devices * accumulated}"
    flags = "--config imagenet_base " + pick(
        [f"--batch_size {size} --accum_iter {accumulated}", effective, f"--batch_size {size} {effective}"]
    )
    images, is_planned = pick([(IMAGENET, False), (IMAGENET, True), (100, True)])
    plans = []
    while not plans or plans[-1].batches.per_device > 1:
        options = parse_options(PretrainOptions, flags.split(), "mae")
        plans.append(make_plan(options, images))
        advice = explain_lack_of_memory(ERROR, options, plans[-1].batches if is_planned else None)
        if "cannot be divided further" not in str(advice):
            flags += f" {flags_in(advice)}"
        assert len(plans) < 12
    sizes = [plan.batches.per_device for plan in plans]
    assert sizes == sorted(set(sizes), reverse=True) and "--accum_iter" not in str(advice)
    assert len({(plan.lr, plan.batches.effective) for plan in plans}) == 1


@pytest.mark.parametrize(
    "flags",
    ["--config imagenet128", "--config cifar10 --accum_iter 3 --G_batch_size 14", "--effective_batch_size 24"],
)
def test_biggans_advice_keeps_the_images_of_both_updates(flags, monkeypatch):
    on_devices(2, monkeypatch)
    advice = advice_for(flags, BigGANOptions, "biggan")
    before, after = (
        make_gan_plan(parse_options(BigGANOptions, words.split(), "biggan"), IMAGENET)
        for words in (flags, f"{flags} {flags_in(advice)}")
    )
    assert after.batches.per_device < before.batches.per_device and after.G_batch_size < before.G_batch_size
    assert after.batches.effective == before.batches.effective
    assert after.G_batch_size * after.G_accum_iter == before.G_batch_size * before.G_accum_iter
    assert "not quite the same run: G's batch norm" in advice


def test_what_depends_on_the_division_of_a_batch_is_named():
    assert "batch norm takes" in advice_for("", modules=[nn.Sequential(nn.BatchNorm2d(1))])
    assert "Mixup" in advice_for("--config imagenet_base", FinetuneOptions, "finetune")
    assert "not quite" not in advice_for("--mixup 0 --cutmix 0", FinetuneOptions, "finetune")


def test_batches_that_cannot_be_planned_do_not_hide_the_lack_of_memory():
    advice = advice_for("--batch_size 5 --effective_batch_size 8", modules=())
    assert advice.startswith("out of memory") and "--fsdp" in advice and "--accum_iter" not in advice


def exhaust(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)  # the allocator's own error


@pytest.mark.parametrize(
    ("owner", "name"),
    [(MaskedAutoencoder, "__init__"), (MaskedAutoencoder, "to"), (Evaluation, "_draw"), (TrainingState, "snapshot")],
    ids=["building", "placing", "evaluating", "saving"],
)
def test_wherever_memory_runs_out_the_flags_give_the_same_run(owner, name, photos, monkeypatch):
    flags = "--effective_batch_size 16 --lr none --max_steps 3"
    train("pretrain", photos, "intended", flags)
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"^out of memory") as failure:
        patch.setattr(owner, name, exhaust)
        train("pretrain", photos, "failed", flags)
    assert flags_in(failure.value) == "--batch_size 4 --accum_iter 4 --effective_batch_size 16"
    train("pretrain", photos, "advised", f"{flags} {flags_in(failure.value)}")
    assert log_lines("advised")[0] == pytest.approx(log_lines("intended")[0], rel=1e-4)
    assert_same_moments("advised", "intended")


def test_a_network_with_batch_norm_fits_once_the_flags_are_followed(photos, monkeypatch):
    forward = FastNet.forward
    monkeypatch.setattr(FastNet, "forward", lambda net, images: exhaust() if len(images) > 3 else forward(net, images))
    with pytest.raises(RunError, match=r"at 9 images.*not quite the same run: batch norm") as failure:
        train("cifar", photos, "run", "--batch_size 9 --max_steps 1")
    train("cifar", photos, "run", f"--batch_size 9 --max_steps 1 {flags_in(failure.value)}")
    assert checkpoint("run")["progress"]["images_per_step"] == 9


def test_no_smaller_batch_is_advised_once_one_image_has_not_fitted(photos, monkeypatch):
    monkeypatch.setattr(MaskedAutoencoder, "forward", exhaust)
    with pytest.raises(RunError, match=r"even at one image.*--activation_checkpointing") as failure:
        train("pretrain", photos, "run")
    assert "--batch_size" not in str(failure.value)
