"""Weights as other programs save them, against those programs' own outputs."""

import json
import sys
import types
from argparse import Namespace
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from support import REFERENCE, checkpoint, main, train
from timm.data import create_transform, resolve_data_config
from timm.utils import CheckpointSaver, ModelEmaV3

import models
from models import ModelError
from models.loading import read_weights

IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
VIT_ARGUMENTS = {"patch_size": 4, "embed_dim": 24, "depth": 1, "num_heads": 2}


def shaken(model, seed=0):
    """No layer is left at zero, where it would hide a wrong one before it."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data.add_(0.1 * torch.randn(weight.shape, generator=generator))
    return model.eval()


def vit(size=16, classes=3, seed=0, **arguments):
    return shaken(timm.models.VisionTransformer(size, num_classes=classes, **VIT_ARGUMENTS, **arguments), seed)


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_same(ours, theirs, images=IMAGES):
    torch.testing.assert_close(ours(images), theirs(images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("entry", ["state_dict", "model_state_dict", "net", None])
@pytest.mark.parametrize("prefix", ["model.", "backbone.vit.", "module.encoder._orig_mod.", "net.module.0."])
def test_a_vit_is_found_in_any_entry_and_under_any_prefix(entry, prefix):
    theirs = vit()
    state = under(prefix, theirs.state_dict()) | {"criterion.weight": torch.ones(3)}
    torch.save({entry: state, "epoch": 3} if entry else state, "a.ckpt")
    assert_same(models.load("a.ckpt", num_heads=2), theirs)
    assert "criterion" in read_weights("a.ckpt", {"num_heads": 2}).notes[0]


def test_a_head_beside_the_backbone_is_taken_unless_a_layer_stands_between():
    backbone, head = vit(classes=0), torch.nn.Linear(24, 5)
    state = under("backbone.", backbone.state_dict()) | under("classifier.", head.state_dict())
    torch.save({"state_dict": state}, "a.ckpt")
    assert_same(models.load("a.ckpt", num_heads=2), torch.nn.Sequential(backbone, head))
    torch.save({"state_dict": state | under("neck.", torch.nn.Linear(24, 24).state_dict())}, "b.ckpt")
    assert_same(models.load("b.ckpt", num_heads=2), backbone)


def test_torchvisions_vit_gives_its_logits():
    theirs = shaken(torchvision.models.VisionTransformer(16, 4, 2, 2, 24, 96, num_classes=3))
    torch.save({"state_dict": under("backbone.", theirs.state_dict())}, "a.ckpt")
    assert_same(models.load("a.ckpt", num_heads=2), theirs)


def as_lightly(key):
    return f"decoder.{key}" if key.startswith(("decoder", "mask_token")) else f"backbone.vit.{key}"


def as_mmpretrain(key):
    part = "neck" if key.startswith(("decoder", "mask_token")) else "backbone"
    names = {"blocks": "layers", "proj": "projection" if "patch_embed" in key else "proj", "mlp": "ffn.layers"}
    names |= {"norm": "ln1", "decoder_norm": "ln1", "norm1": "ln1", "norm2": "ln2", "fc1": "0.0", "fc2": "1"}
    return ".".join([part, *(names.get(word, word) for word in key.split("."))])


@pytest.mark.parametrize("spelling", [as_lightly, as_mmpretrain])
def test_an_autoencoder_in_two_parts_is_put_together(spelling):
    state = models.loading.open_source(REFERENCE / "mae_plain/checkpoint.pth")["model"]
    extras = {"backbone.mask_token": torch.ones(1, 1, 32), "backbone.vit.head.weight": torch.ones(9, 32)}
    wrapped = {spelling(key): value for key, value in state.items()} | (extras if spelling is as_lightly else {})
    torch.save({"state_dict": wrapped}, "a.pth")
    model = models.load("a.pth", num_heads=2, decoder_num_heads=4)
    torch.testing.assert_close(dict(model.state_dict()), dict(state))


def pretend_class(monkeypatch, name, base=object):
    """Importable while the test saves it, as it was for the program that wrote the file."""
    *packages, last = name.split(".")
    for depth in range(1, len(packages) + 1):
        module = types.ModuleType(".".join(packages[:depth]))
        monkeypatch.setitem(sys.modules, module.__name__, module)
    setattr(module, last, type(last, (base,), {"__module__": module.__name__}))
    return getattr(module, last)


def test_mmpretrains_logs_are_passed_over_and_its_normalisation_is_read(monkeypatch):
    theirs, history = vit(), pretend_class(monkeypatch, "mmengine.logging.HistoryBuffer")()
    history.losses, history.best = np.ones(3), np.float64(1)
    state = {as_mmpretrain(k).replace("backbone.head", "head.layers.head"): v for k, v in theirs.state_dict().items()}
    config = "data_preprocessor = dict(\n mean=[\n 127.5,\n 51,\n 0,\n ],\n std=[255, 255, 51])"
    torch.save({"meta": {"cfg": config}, "state_dict": state, "message_hub": {"loss": history}}, "a.pth")
    ours = models.load("a.pth", num_heads=2)
    assert_same(ours, theirs)
    assert (ours.card.mean, ours.card.std) == ((0.5, 0.2, 0), (1, 1, 0.2))


def test_lightnings_hyperparameters_are_read(monkeypatch):
    theirs = shaken(timm.create_model("test_resnet", num_classes=3))
    settings = pretend_class(monkeypatch, "lightning.fabric.AttributeDict", dict)(model_name="test_resnet", mean=0.25)
    torch.save({"state_dict": under("model.", theirs.state_dict()), "hyper_parameters": settings}, "a.ckpt")
    assert_same(models.load("a.ckpt"), theirs)
    assert models.load("a.ckpt").card.mean == (0.25,) * 3


def test_a_bare_timm_network_loads_once_it_is_named():
    theirs = shaken(timm.create_model("test_resnet", num_classes=3, in_chans=1))
    torch.save(under("backbone.", theirs.state_dict()), "a.pth")
    assert_same(models.load("a.pth", model="test_resnet"), theirs, IMAGES[:, :1])
    with pytest.raises(ModelError, match="name it with --model"):
        models.load("a.pth")


def test_a_student_is_taken_over_its_teacher_and_that_is_said(caplog):
    student, teacher = vit(seed=1), vit(seed=2)
    torch.save(under("teacher.", teacher.state_dict()) | under("student.", student.state_dict()), "a.pth")
    assert_same(models.load("a.pth", num_heads=2), student)
    assert "Using student; for another, give a.pth#teacher" in caplog.text
    assert_same(models.load("a.pth#teacher", num_heads=2), teacher)


def test_two_networks_of_equal_standing_are_refused_by_name_and_an_alias_is_not():
    left = vit(seed=1)
    torch.save({"state_dict": under("left.", left.state_dict()) | under("right.", vit().state_dict())}, "a.pth")
    with pytest.raises(ModelError, match=r"several networks \(state_dict.left, state_dict.right\)"):
        models.load("a.pth", num_heads=2)
    assert_same(models.load("a.pth", num_heads=2, weights="left"), left)
    torch.save(under("vit.", left.state_dict()) | under("backbone.vit.", left.state_dict()), "b.pth")
    assert_same(models.load("b.pth", num_heads=2), left)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("path", [Path("jobs/1"), PureWindowsPath(r"C:\jobs\1")])
def test_a_path_in_args_is_read_as_text(path, zipped):
    theirs = vit()
    content = {"model": theirs.state_dict(), "args": Namespace(output_dir=path)}
    torch.save(content, "a.pth", _use_new_zipfile_serialization=zipped)
    if not zipped:  # as Windows names the class, which no other system can make
        Path("a.pth").write_bytes(Path("a.pth").read_bytes().replace(b"PureWindowsPath", b"WindowsPath"))
    assert_same(models.load("a.pth", num_heads=2), theirs)
    assert models.loading.open_source("a.pth")["args"].output_dir == str(path)


def test_a_size_that_is_given_beats_a_guessed_square():
    theirs = vit((16, 64))
    torch.save({"model": theirs.state_dict()}, "wide.pth")
    assert_same(models.load("wide.pth", num_heads=2, input_size=(16, 64)), theirs, torch.randn(2, 3, 16, 64))


@pytest.mark.parametrize("size", [(32, 32), (64, 16)])
def test_sine_cosine_positions_tell_their_own_grid(size):
    model = models.build(models.MAEConfig(input_size=size, **VIT_ARGUMENTS, decoder_depth=1, decoder_embed_dim=16))
    torch.save(model.state_dict(), "a.pth")
    assert (
        read_weights("a.pth", {"num_heads": 2, "decoder_num_heads": 2, "input_size": (16, 64)}).config.input_size
        == size
    )


def test_statistics_that_are_given_beat_a_guess_and_not_what_is_stored(photos):
    torch.save({"model": vit().state_dict()}, "bare.pth")
    args = Namespace(mean=[0.5] * 3, std=[0.5] * 3)
    torch.save({"state_dict": vit().state_dict(), "args": args, "version": 2}, "model_best.pth.tar")
    flags = f"--data_path {photos} --num_heads 2 --mean 0.3 --std 0.2 --epochs 1 --warmup_epochs 0 --batch_size 48"
    main("linprobe", f"{flags} --finetune bare.pth --output_dir a")
    assert checkpoint("a")["normalization"]["mean"] == (0.3,) * 3
    assert models.load("model_best.pth.tar", num_heads=2).card.std == (0.5,) * 3
    with pytest.raises(ValueError, match="contradict"):
        main("linprobe", f"{flags} --finetune model_best.pth.tar --output_dir b")


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("test_resnet", {"gp": "max", "model_kwargs": {"act_layer": "silu"}, "mean": [0.3], "img_size": 16}),
        ("resnet18", {"model_kwargs": {"stem_type": "deep", "channels": (8,) * 4, "stem_width": 8}, "img_size": 16}),
        ("test_efficientnet", {"bn_eps": 0.1, "input_size": [3, 16, 16], "crop_pct": 0.5, "interpolation": "box"}),
        ("vit_tiny_patch16_224.augreg_in21k", {"gp": "avg", "img_size": 16, "model_kwargs": VIT_ARGUMENTS}),
        ("vit_tiny_patch16_224", {"model_kwargs": VIT_ARGUMENTS | {"act_layer": "relu", "img_size": 16}}),
    ],
)
def test_timms_training_checkpoints_give_its_model_its_average_and_its_preprocessing(name, flags):
    args = Namespace(**{"model": name, "num_classes": 3, "gp": None, "bn_eps": None, "model_kwargs": {}} | flags)
    arguments = args.model_kwargs | ({"img_size": 16} if name.startswith("vit") else {})
    theirs = timm.create_model(name, num_classes=3, global_pool=args.gp, bn_eps=args.bn_eps, **arguments)
    average = ModelEmaV3(shaken(theirs))
    shaken(average.module, seed=1)
    Path("run").mkdir()
    saver = CheckpointSaver(theirs, torch.optim.SGD(theirs.parameters()), args, average, checkpoint_dir="run")
    saver.save_checkpoint(0, metric=1.0)

    ours, expected = models.load("run"), resolve_data_config(vars(args), model=theirs)
    assert_same(ours, theirs)
    assert_same(models.load("run", weights="model_ema"), average.module)
    assert ours.source == "run/model_best.pth.tar" and ours.config.input_size == (16, 16)
    assert all(getattr(ours.card, key) == expected[key] for key in ("mean", "std", "crop_pct", "interpolation"))


@pytest.mark.parametrize("mean", [[123.7, 116.3, 103.5], np.full(3, 0.5)])
def test_saved_statistics_that_cannot_be_understood_are_asked_for(mean):
    torch.save({"model": vit().state_dict(), "args": Namespace(mean=mean, std=torch.full((3, 1, 1), 0.5))}, "a.pth")
    with pytest.raises(ModelError, match="give mean and std"):
        models.load("a.pth", num_heads=2)
    card = read_weights("a.pth", {"num_heads": 2, "mean": (0.25,)}).card
    assert (card.mean, card.std) == ((0.25,) * 3, (0.5,) * 3)


def test_arguments_for_a_vit_that_timm_does_not_know_are_not_passed_over():
    args = Namespace(model="my_vit", model_kwargs={"act_layer": "relu"})
    torch.save({"state_dict": vit(act_layer="relu").state_dict(), "args": args, "version": 2}, "a.pth.tar")
    with pytest.raises(ModelError, match="act_layer"):
        models.load("a.pth.tar", num_heads=2)


def timm_folder(name, model_args, settings=(), **extras):
    model = shaken(timm.create_model(name, num_classes=3, **model_args))
    Path("net").mkdir()
    save_file(model.state_dict(), "net/model.safetensors")
    config = {"architecture": name, "num_classes": 3, "model_args": model_args}
    config["pretrained_cfg"] = timm.get_pretrained_cfg(name).to_dict() | {"input_size": (3, 16, 16)} | dict(settings)
    Path("net/config.json").write_text(json.dumps(config | extras))
    return model


@pytest.mark.parametrize(
    ("name", "model_args"),
    [
        ("test_resnet", {"act_layer": "silu"}),
        ("test_resnet", {"global_pool": "max", "output_stride": 8}),
        ("test_vit", {"img_size": 16, "patch_size": 4, "depth": 2, "num_heads": 4, "act_layer": "relu"}),
        ("test_vit", {"img_size": 32, "patch_size": 4, "depth": 1, "dynamic_img_size": True}),
    ],
)
def test_model_args_give_timms_logits_and_outlast_an_export(name, model_args):
    theirs = timm_folder(name, model_args)
    assert_same(models.load("net"), theirs)
    main("export", "--checkpoint net --format timm --output out")
    assert_same(timm.create_model("local-dir:out", pretrained=True).eval(), theirs)


def test_model_args_outlast_fine_tuning(photos):
    timm_folder("test_resnet", {"act_layer": "silu"})
    main("finetune", f"--data_path {photos} --finetune net --epochs 1 --batch_size 48 --precision fp32 --output_dir a")
    theirs = timm.create_model("test_resnet", num_classes=3, act_layer="silu").eval()
    theirs.load_state_dict(checkpoint("a")["model"])
    assert_same(models.load("a"), theirs)


def test_labels_by_index_and_a_background_class_are_honoured():
    timm_folder("test_resnet", {}, {"label_offset": 1}, num_classes=2, label_names={"1": "dog"})
    ours = models.load("net")
    assert_same(ours, timm.create_model("local-dir:net", pretrained=True).eval())
    assert ours.card.class_names == ("0", "dog")


@pytest.mark.parametrize("settings", [{"crop_mode": "squash"}, {"interpolation": "lanczos"}])
def test_evaluation_crops_as_timm_does(settings):
    from evaluation.inference import centre_view

    timm_folder("test_resnet", {}, settings | {"crop_pct": 0.8})
    image = torch.randint(256, (3, 30, 50), dtype=torch.uint8)
    theirs = timm.create_model("local-dir:net")
    expected = create_transform(**resolve_data_config(model=theirs), normalize=False)
    found = centre_view(models.load("net"))(image[None])[0]
    assert torch.equal(found, expected(torchvision.transforms.functional.to_pil_image(image)))


@pytest.mark.parametrize(
    ("settings", "extras", "message"),
    [
        ({"crop_mode": "border"}, {}, 'crop_mode "border"'),
        ({}, {"model_args": {"checkpoint_path": "other.pth"}}, "checkpoint_path does not"),
        ({}, {"model_args": {"pretrained": True}}, "pretrained does not"),
        ({}, {"model_args": {"no_such_argument": 1}}, "no_such_argument"),
        ({}, {"label_names": ["a", "b"]}, "3 classes, and 2 label_names"),
        ({"std": [1, 0, 1]}, {}, "std must be"),
    ],
)
def test_what_cannot_be_honoured_in_a_timm_config_is_refused(settings, extras, message):
    timm_folder("test_resnet", {}, settings)
    Path("net/config.json").write_text(json.dumps(json.loads(Path("net/config.json").read_text()) | extras))
    with pytest.raises(ModelError, match=message):
        models.load("net")


def test_the_checkpoint_that_stands_for_a_folder_is_named(photos, capsys):
    Path("run").mkdir()
    for epoch in (20, 100):
        torch.save({"model": vit().state_dict()}, f"run/checkpoint-{epoch}.pth")
    main("embed", f"--checkpoint run --num_heads 2 --input {photos / 'val'} --output a.npz")
    assert "run/checkpoint-100.pth" in capsys.readouterr().out
    train("linprobe", photos, "out", "--finetune run --embed_dim 24 --depth 1 --epochs 1")
    assert "from run/checkpoint-100.pth" in capsys.readouterr().out
