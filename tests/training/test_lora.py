"""Low-rank adapters."""

import pytest
import timm
import torch
from support import OF_THE_WEIGHTS, TEACHER, assert_same_run, checkpoint, in_processes, main, train

import models
from models import ModelError
from models.lora import add_adapters, merged
from util.errors import UsageError

LORA = f"--finetune {TEACHER} {OF_THE_WEIGHTS} --lora_rank 2"


def test_only_attention_norms_and_the_head_change_and_attention_by_a_low_rank(photos):
    train("finetune", photos, "run", f"{LORA} --cls_token --optimizer muon")
    before, after = models.load(TEACHER).state_dict(), models.load("run").state_dict()
    changed = {key for key in after if key in before and not torch.equal(before[key], after[key])}
    matrices = {key for key in changed if "norm" not in key}
    assert matrices == {key for key in after if ".attn." in key and key.endswith(".weight")} and changed - matrices
    assert {int(torch.linalg.matrix_rank(after[key] - before[key], atol=1e-6)) for key in matrices} == {2}
    moments = sum(state["exp_avg"].numel() for state in checkpoint("run")["optimizer"]["state"].values())
    assert moments < sum(value.numel() for value in after.values()) / 3


@pytest.mark.parametrize("name", ["test_vit", "vit_small_patch16_dinov3"])
def test_merged_weights_compute_what_timms_vit_with_adapters_does(name):
    sizes = {"depth": 1, "embed_dim": 32, "num_heads": 2, "img_size": 32, "init_values": 1.0}
    adapted, plain, images = (
        timm.create_model(name, **sizes),
        timm.create_model(name, **sizes),
        torch.randn(2, 3, 32, 32),
    )
    start = adapted(images)
    add_adapters(adapted, rank=3)
    assert torch.equal(adapted(images), start)
    for key, parameter in adapted.named_parameters():
        parameter.data.normal_() if key.endswith(".up") else None
    plain.load_state_dict(merged(adapted.state_dict()))
    torch.testing.assert_close(plain(images), adapted(images))
    assert not torch.allclose(adapted(images), start, atol=1e-3)


@pytest.mark.parametrize(("recipe", "metric"), [("finetune", "loss"), ("segment", "miou")])
def test_it_resumes_exactly_is_scored_alike_and_exports_merged(recipe, metric, photos):
    results = train(recipe, photos, "whole", LORA)
    train(recipe, photos, "parts", f"{LORA} --max_steps 3")
    with pytest.raises(UsageError, match="resume with that"):
        train(recipe, photos, "other", f"{LORA} --lora_rank 3 --resume parts")
    train(recipe, photos, "parts", f"{LORA} --resume auto")
    assert_same_run("whole", "parts")
    for source in ("--resume whole", "--finetune whole"):
        scored = train(recipe, photos, source[2:8], f"{OF_THE_WEIGHTS} --eval {source}")
        assert scored[metric] == pytest.approx(results[metric], rel=1e-5)
    main("export", "--checkpoint whole --format safetensors --output out")
    assert not [key for key in models.load("out").state_dict() if "parametrizations" in key]


@pytest.mark.processes
def test_sharded_over_two_ranks_it_learns_what_one_process_does(photos):
    flags = f"{LORA} --mixup 0 --cutmix 0 --drop_path 0 --reprob 0 --max_steps 3"
    train("finetune", photos, "one", flags)
    for ended in in_processes(train, "finetune", photos, "two", f"{flags} --batch_size 4 --fsdp", ranks=2):
        assert ended.value["steps"] == 3
    torch.testing.assert_close(checkpoint("two")["model"], checkpoint("one")["model"], rtol=0, atol=2e-4)


def test_it_is_refused_where_it_would_train_nothing_of_use(photos):
    with pytest.raises(UsageError, match="would leave random weights frozen"):
        train("finetune", photos, "run", "--lora_rank 2")
    with pytest.raises(ModelError, match="above the width"):
        train("finetune", photos, "run", f"{LORA} --lora_rank 999")
    with pytest.raises(ModelError, match="this network has none"):
        add_adapters(timm.create_model("test_resnet"), 2)
