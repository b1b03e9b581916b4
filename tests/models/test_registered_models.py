"""Models, masking rules and targets that a plugin registers, through the commands."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from support import ROOT, assert_same_run, checkpoint, in_processes, log_lines, main, train
from torch import nn

import models
from models import EncoderConfig, HeadConfig, ImageConfig, ModelCard, ModelError, register_model
from models.build import configure
from models.registry import REGISTRIES
from util.errors import UsageError
from util.plugins import load_plugins

ENCODER = {"input_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
NO_VIT = "--embed_dim -1 --depth -1 --num_heads -1"
STEM = {"finetune": NO_VIT, "linprobe": NO_VIT, "cifar": "--widths none --optimizer sgd --lr 0.05 --model_ema"}


@contextmanager
def no_plugins():
    before = {kind: registry.added for kind, registry in REGISTRIES.items()}
    for registry in REGISTRIES.values():
        registry.added = {}
    try:
        yield
    finally:
        for kind, added in before.items():
            REGISTRIES[kind].added = added


@pytest.fixture(autouse=True)
def plugin(isolated):
    """A copy, since a process imports each file once."""
    with no_plugins():
        load_plugins([shutil.copy(ROOT / "tests/seams_plugin.py", "mine.py")])
        yield


def save(model, file="model.pth"):
    torch.save({"model": model.state_dict(), **models.describe(model)}, file)
    return file


@pytest.mark.parametrize("recipe", STEM)
def test_a_backbone_trains_resumes_and_loads_with_its_own_fields(recipe, photos):
    flags = f"{STEM[recipe]} --model stem --model_fields sizes=[6,2] --resume auto"
    whole = train(recipe, photos, "whole", flags)
    train(recipe, photos, "broken", f"{flags} --max_steps 4")
    train(recipe, photos, "broken", flags)
    assert_same_run("broken", "whole")
    model = models.load("whole")
    assert (type(model).__name__, model.stem.weight.shape, model.config.momentum) == ("Stem", (6, 3, 2, 2), 0.25)
    rows = main("predict", f"--checkpoint whole --input {photos}/val --output labels.csv")
    assert 100 * np.mean([Path(path).parent.name == label for path, label, _ in rows]) == pytest.approx(whole["acc1"])


def test_a_backbone_embeds_exports_and_is_asked_for_by_name_where_it_is_missing(photos):
    train("finetune", photos, "run", f"{NO_VIT} --model stem --max_steps 1")
    assert main("embed", f"--checkpoint run --input {photos}/val --output f.npz")["features"].shape == (13, 8)
    main("export", "--checkpoint run --format safetensors --output plain")
    assert models.load("plain").config == models.load("run").config
    with pytest.raises(ModelError, match=r'no "stem".*These formats can: safetensors, onnx'):
        main("export", "--checkpoint run --format timm --output timm")
    main("export", "--checkpoint run --format onnx --output onnx")
    images = torch.randn(3, 3, 16, 16)
    [logits] = onnxruntime.InferenceSession("onnx/model.onnx").run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), models.load("run")(images))
    train("linprobe", photos, "probe", f"{NO_VIT} --model none --finetune run --max_steps 1")
    assert torch.equal(checkpoint("probe")["model"]["stem.weight"], checkpoint("run")["model"]["stem.weight"])
    with no_plugins(), pytest.raises(ModelError, match=r'"stem".*--plugin'):
        models.load("run")


def test_an_autoencoders_own_errors_are_trained_on_scored_and_resumed(photos):
    ours = train("pretrain", photos, "ours", "--epochs 1")
    assert train("pretrain", photos, "same", "--epochs 1 --model power_mae --model_fields power=2")[
        "val_loss"
    ] == pytest.approx(ours["val_loss"], rel=1e-5)
    flags = "--model power_mae --epochs 1 --resume auto"
    whole = train("pretrain", photos, "whole", flags)
    assert abs(whole["val_loss_baseline"] - ours["val_loss_baseline"]) > 0.1
    train("pretrain", photos, "broken", f"{flags} --max_steps 3")
    main("pretrain", "--output_dir broken --resume auto")
    assert_same_run("broken", "whole")
    assert type(models.load("whole")).__name__ == "PowerMAE" and models.load("same").config.power == 2
    with pytest.raises(UsageError, match="contradicts"):
        train("pretrain", photos, "scored", "--eval --resume whole")


@pytest.mark.parametrize("output", ["losses", "all"])
def test_errors_may_be_one_for_each_patch_but_not_one_for_each_image(output):
    decoder = {"decoder_embed_dim": 8, "decoder_depth": 1, "decoder_num_heads": 2}
    model, order = models.build(configure("mae", ENCODER | decoder)), torch.rand(16, 16).argsort()
    batch = torch.randn(16, 3, 16, 16), order[:, :4], order.argsort()  # as many images as patches, which broadcasts
    expected = model(*batch, output=output)
    model.errors = lambda pred, targets: (pred - targets).square().mean(dim=2)
    torch.testing.assert_close(model(*batch, output=output), expected)
    model.errors = lambda pred, targets: (pred - targets).square().mean(dim=(1, 2))
    with pytest.raises(ModelError, match="must not reduce over images or patches"):
        model(*batch, output=output)


def test_an_autoencoder_with_its_own_forward_logs_its_metrics_and_fine_tunes_without_its_plugin(photos):
    plain = train("pretrain", photos, "ours", "--epochs 1 --lr 0")
    results = train("pretrain", photos, "run", "--model doubled_mae --epochs 1 --lr 0")
    line = log_lines("run")[0]
    assert (results["val_loss"], results["val_plain"]) == pytest.approx((2 * plain["val_loss"], plain["val_loss"]))
    assert (line["train_loss"] / 2, line["train_plain"]) == pytest.approx((log_lines("ours")[0]["train_loss"],) * 2)
    found, expected = (main("embed", f"--checkpoint {r} --input {photos}/val --output f.npz") for r in ("run", "ours"))
    assert np.array_equal(found["features"], expected["features"])
    main("visualize", f"--checkpoint run --input {photos}/val --output sheet.png")
    train("pretrain", photos, "next", "--model none --init run --max_steps 1")
    assert checkpoint("next")["architecture"]["kind"] == "doubled_mae"
    with no_plugins():
        train("linprobe", photos, "probe", "--finetune run --max_steps 1")
        with pytest.raises(ModelError, match='"doubled_mae"'):
            train("pretrain", photos, "more", "--model none --init run")
    key = "blocks.1.mlp.fc1.weight"
    assert torch.equal(checkpoint("probe")["model"][key], checkpoint("run")["model"][key])


def test_a_rule_and_a_target_are_stored_and_needed_only_to_mask_or_score(photos):
    flags = "--masking rows --target colour --stage_sizes 8 --resume auto"
    whole = train("pretrain", photos, "whole", flags)
    train("pretrain", photos, "broken", f"{flags} --max_steps 4")
    train("pretrain", photos, "broken", flags)
    assert_same_run("broken", "whole")
    assert whole["val_loss"] < log_lines("whole")[0]["val_loss"]
    stored = checkpoint("whole")["architecture"]
    assert (stored["masking"], stored["target"], stored["target_width"]) == ("rows", "colour", 3)
    with no_plugins():
        assert train("finetune", photos, "classifier", "--finetune whole --max_steps 1")["steps"] == 1
        assert main("embed", f"--checkpoint whole --input {photos}/val --output f.npz")["features"].shape == (13, 16)
        main("export", "--checkpoint whole --format timm --output encoder")
        assert main("compare", "whole broken")[0]["runs"] == 2
        with pytest.raises(ModelError, match="predicts only pixels"):
            main("export", "--checkpoint whole --format transformers --output all")
        with pytest.raises(ModelError, match='needs the masking rule "rows"'):
            main("visualize", f"--checkpoint whole --input {photos}/val --output sheet.png")
        with pytest.raises(ModelError, match='needs the target "colour"'):
            train("pretrain", photos, "more", "--init whole --masking block")
        train("pretrain", photos, "more", "--init whole --masking block --target pixels --max_steps 1")
    assert checkpoint("more")["model"]["decoder_pred.weight"].shape == (48, 8)


def test_a_checkpoint_stands_for_its_declared_encoder_which_needs_no_plugin(photos):
    model, images = models.build(configure("pair", ENCODER)), torch.randn(2, 3, 16, 16)
    nn.init.normal_(model.teacher.fc_norm.bias)
    assert models.load(f"{save(model)}#model").state_dict().keys() == model.state_dict().keys()
    with no_plugins():
        torch.testing.assert_close(models.load("model.pth")(images), model.teacher(images))
        train("linprobe", photos, "probe", "--finetune model.pth --max_steps 1")
    torch.testing.assert_close(models.load("probe")(images, output="features"), model.teacher(images))


def test_an_autoencoders_weights_go_into_a_plugins_vit(photos):
    @register_model("negated")
    class Negated(models.VisionTransformer):
        def forward(self, imgs, output="logits"):
            return -super().forward(imgs, output)

    source = save(models.build(models.MAEConfig(**ENCODER, decoder_embed_dim=16, decoder_depth=1)))
    for name in ("negated", "vit_micro_patch4"):
        train("finetune", photos, name, f"--model {name} --finetune {source} --lr 0 --min_lr 0 --max_steps 1")
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(models.load("negated#model_ema")(images), -models.load("vit_micro_patch4")(images))


def test_weights_that_are_not_a_vits_are_not_passed_off_as_one(photos):
    @register_model("odd")
    class Odd(nn.Module):
        def __init__(self, config: EncoderConfig):
            super().__init__()
            self.cls_token = nn.Parameter(torch.zeros(1, 1, config.embed_dim))

    with pytest.raises(UsageError, match='encoder="'):
        train("linprobe", photos, "probe", f"--finetune {save(models.build(configure('odd', ENCODER)))}")


def test_an_unregistered_model_is_saved_under_its_own_name():
    class Mine(nn.Linear):
        config, card = make_dataclass("MineConfig", [("width", int)])(3), ModelCard()

    assert models.describe(Mine(3, 3))["architecture"] == {"kind": "Mine", "width": 3}
    with pytest.raises(ModelError, match='"Mine"'):
        models.load(save(Mine(3, 3)))


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("finetune", "--model stem", "--depth belongs to our ViTs"),
        ("finetune", "--model power_mae", "is no classifier"),
        ("finetune", f"{NO_VIT} --model stem --model_fields size=3", 'momentum, sizes, not "size=3". Did you mean'),
        ("finetune", f"{NO_VIT} --model stem --model_fields momentum=high", "momentum is a number"),
        ("pretrain", "--model stem", '"stem" is no autoencoder'),
        ("pretrain", "--masking row", 'Did you mean "rows"'),
    ],
)
def test_a_misused_name_is_refused(recipe, flags, message, photos):
    with pytest.raises(UsageError, match=message):
        train(recipe, photos, "run", flags)


def test_a_model_that_could_not_be_saved_or_called_is_refused_at_once():
    @dataclass(frozen=True, kw_only=True)
    class WithPath(ImageConfig):
        file: Path = Path("weights")

    class Undecorated(HeadConfig):
        width: int = 3

    with pytest.raises(ModelError, match="built in"):
        register_model("vit_base_patch16")
    with pytest.raises(ModelError, match="config: C"):
        register_model("mine")(nn.Identity)
    with pytest.raises(ModelError, match="needs @dataclass"):
        register_model("mine", Undecorated)(nn.Identity)
    with pytest.raises(ModelError, match="width, which is no field"):
        register_model("mine", HeadConfig, width=3)(nn.Identity)
    for config_class, message in ((WithPath, "only numbers, text and tuples"), (HeadConfig, "needs get_classifier")):
        register_model("mine", config_class)(nn.Identity)
        with pytest.raises(ModelError, match=message):
            models.build(configure("mine", {}))


def train_with_the_plugin(photos, output, flags):
    return train("pretrain", photos, output, f"--plugin mine.py {flags}")


PLUGGED = "--model power_mae --masking rows --target colour --depth 1 --max_steps 3"


@pytest.mark.processes
def test_two_sharded_ranks_give_one_ranks_answer(photos):
    expected = train_with_the_plugin(photos, "one", PLUGGED)
    flags = f"{PLUGGED} --batch_size 4 --fsdp --activation_checkpointing"
    found = in_processes(train_with_the_plugin, photos, "two", flags, ranks=2)[0].value
    for metric in ("val_loss", "val_loss_baseline"):
        assert found[metric] == pytest.approx(expected[metric], rel=1e-4)
    assert checkpoint("two")["architecture"] == checkpoint("one")["architecture"]


@pytest.mark.xla
@pytest.mark.processes
def test_xla_gives_eagers_answer(photos):
    found = in_processes(train_with_the_plugin, photos, "xla", f"{PLUGGED} --xla")[0].value
    assert found["val_loss"] == pytest.approx(train_with_the_plugin(photos, "eager", PLUGGED)["val_loss"], rel=1e-3)
    assert found["xla_fallbacks"] == []
