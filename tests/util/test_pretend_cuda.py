"""The branches that only a GPU takes, on a stand-in. A new recipe or tool joins by a line in its table."""

import pytest
import torch
from stand_ins.pretend_cuda import pretend_cuda
from support import MULTILABEL, REGRESSION, SMALLNET, assert_same_moments, main, train, write_photos

from models import MaskedAutoencoder

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in must not share a process with a GPU")

# Two epochs of three steps, with a log step, an evaluation and a save in the middle of an epoch.
SHORT = "--device cuda --num_workers 0 --train_images 24 --log_interval 4 --ckpt_steps 5"
RECIPES = [
    ("pretrain", "--precision bf16 --eval_steps 2 --clip_grad 1 --batch_size 4 --accum_iter 2 --max_steps 4"),
    ("pretrain", "--cross_decoder --pred_share 0.5 --stage_sizes 8 --epochs 3 --device_augment --masking block"),
    ("pretrain", "--data_path {jpegs} --input_size 16 --device_augment --activation_checkpointing --max_steps 3"),
    ("pretrain", f"{SMALLNET} --target hog --precision fp16 --max_steps 3"),
    ("finetune", "--precision fp16 --drop_path 0.1 --reprob 0.5 --flip_eval --max_steps 3"),
    ("finetune", f"{MULTILABEL} --balance --depth 1 --precision fp16 --max_steps 3"),
    ("linprobe", f"{REGRESSION} --depth 1 --precision bf16"),
    ("finetune", "--precision fp16 --optimizer muon"),
    ("linprobe", "--precision fp16 --optimizer lars"),
    ("linprobe", "--cache_features --optimizer adamw"),
    ("linprobe", "--probe attentive --depth 1 --precision fp16"),
    ("cifar", "--precision fp16 --optimizer muon --device_augment"),
    ("cifar", "--precision fp16 --optimizer sgd --lr 0.1 --cutmix 1"),
    ("distill", "--precision bf16 --max_steps 3"),
    ("distill", "--precision fp16 --no_cache_features --teacher_input_size 24 --device_augment --max_steps 3"),
    ("adapt", "--precision fp16 --device_augment --max_steps 3"),
    ("segment", "--precision bf16 --balance --max_steps 3"),
    ("segment", "--precision fp16 --optimizer muon --max_steps 3"),
    ("ijepa", "--precision bf16 --max_steps 3"),
    ("biggan", "--diffaugment --G_ortho 1e-4 --show_D_inputs --sample_every 2 --max_steps 3"),
    ("biggan", "--G_attn 16 --D_attn 16 --device_augment --augment --num_D_accumulations 2 --max_steps 2"),
]
TOOLS = [
    ("embed", "pretrain", "--input {photos}/val --output features.npz"),
    ("visualize", "pretrain", "--input {photos}/val --output picture.png"),
    ("predict", "finetune", "--input {photos}/val --output labels.csv"),
    ("predict", "segment", "--input {photos}/val --output masks --overlays"),
    ("sample", "biggan", "--num 4 --truncation 1 --standing_stats 1 --batch_size 4 --output samples.png"),
]


@pytest.fixture(scope="module")
def jpegs(tmp_path_factory):
    """Too large to be held in memory, so that the device decodes them."""
    root = tmp_path_factory.mktemp("jpegs")
    write_photos(root / "train", {"red": 12, "green": 12}, (72, 80), suffix="jpg")
    write_photos(root / "val", {"red": 2, "green": 2}, (72, 80), seed=1, suffix="jpg")
    return root


def waits_of(recipe, photos, flags=""):
    with pretend_cuda() as device:
        results = train(recipe, photos, "run", f"{SHORT} {flags}")
    assert results["steps"] > 1 and device.operators > 100
    return dict(device.waits)


@pytest.mark.parametrize(("recipe", "flags"), RECIPES)
def test_no_recipe_mixes_devices_or_waits_in_its_steady_steps(recipe, flags, photos, jpegs, table):
    assert waits_of(recipe, photos, flags.format(jpegs=jpegs, table=table)) == {}


@pytest.mark.parametrize(("tool", "recipe", "flags"), TOOLS)
def test_no_tool_mixes_devices(tool, recipe, flags, photos):
    train(recipe, photos, "run", "--max_steps 1")
    with pretend_cuda() as device:
        main(tool, f"--checkpoint run --device cuda {flags.format(photos=photos)}")
    assert device.operators > 10


def test_the_knn_probe_mixes_no_devices(photos):
    with pretend_cuda() as device:
        assert train("linprobe", photos, "run", "--probe knn --device cuda --precision bf16")["acc1"] == 100
    assert device.operators > 10


def test_scoring_mixes_no_devices(photos):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=56)
    transformers.Dinov2Model(config).save_pretrained("tiny")
    with pretend_cuda() as device:
        main("fid", f"--real {photos}/train --fake {photos}/val --extractor dinov2 --weights tiny --device cuda")
    assert device.operators > 10


def test_a_run_that_resumes_on_the_device_ends_as_one_on_the_cpu(photos):
    train("pretrain", photos, "cpu", "--train_images 24 --max_steps 4")
    train("pretrain", photos, "run", "--train_images 24 --max_steps 2")
    assert waits_of("pretrain", photos, "--resume auto --max_steps 4") == {}
    assert_same_moments("run", "cpu")


def test_skipping_bad_steps_waits_once_a_step(photos):
    assert list(waits_of("linprobe", photos, "--on_nonfinite skip --max_steps 3").values()) == [2]


def plant_in_the_loss(fault, monkeypatch):
    forward = MaskedAutoencoder.forward

    def faulty(model, *inputs, **options):
        losses = forward(model, *inputs, **options)
        return fault(losses) if model.training and torch.is_grad_enabled() else losses

    monkeypatch.setattr(MaskedAutoencoder, "forward", faulty)


def test_a_planted_item_in_a_loss_is_found_by_its_line(photos, monkeypatch):
    def fault(losses):
        return losses / losses.max().item()

    plant_in_the_loss(fault, monkeypatch)
    line = f"tests/util/test_pretend_cuda.py:{fault.__code__.co_firstlineno + 1}: _local_scalar_dense"
    assert waits_of("pretrain", photos, "--max_steps 3") == {line: 2}


def test_a_planted_cpu_tensor_in_a_product_is_refused(photos, monkeypatch):
    plant_in_the_loss(lambda losses: losses * torch.ones(len(losses)), monkeypatch)
    with pytest.raises(RuntimeError, match=r"same device, but aten\.mul"):
        waits_of("pretrain", photos)


WAITS = {
    "a condition": lambda x: bool(x.sum()),
    "a list": lambda x: x.tolist(),
    "a copy to the host": lambda x: x.cpu(),
    "a blocking upload": lambda x: torch.ones(3).to(x.device),
    "a new tensor": lambda x: torch.tensor([1.0], device=x.device),
    "a mask": lambda x: x[x > 0],
    "the host's indices": lambda x: x[torch.arange(2)],
    "an output of unknown size": lambda x: x.nonzero(),
    "the main stream": lambda x: torch.cuda.current_stream().synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_the_stand_in_counts_each_kind_of_wait(name):
    with pretend_cuda() as device:
        device.is_steady = True
        x = torch.ones(3).to("cuda", non_blocking=True) * torch.tensor(2.0) + torch.rand(3, device="cuda")
        assert x[1:].is_cuda and not device.waits
        WAITS[name](x)
    assert device.waits.total() == 1
