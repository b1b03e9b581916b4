"""Masked pretraining of convolutional networks."""

import numpy as np
import pytest
import timm
import torch
from support import CONVOLUTIONAL, ROOT, SMALLNET, assert_same_run, checkpoint, main, train, write_photos

import models
from models.architectures import ConvMAEConfig
from models.errors import ModelError
from util.errors import UsageError

QUICK = "--precision fp32 --device cpu --epochs 1 --warmup_epochs 0 --batch_size 8 --max_steps 1"


@pytest.mark.parametrize(
    ("name", "channels", "size", "patch"),
    [
        ("smallnet", 1, (28, 28), 4),
        ("smallnet", 5, (21, 35), 7),
        ("smallnet", 3, (64, 96), 32),
        ("resnet10t", 3, (64, 32), 8),
        ("convnext_atto", 2, (64, 64), 16),
    ],
)
def test_no_hidden_pixel_reaches_a_prediction_and_visible_ones_do(name, channels, size, patch):
    torch.manual_seed(0)
    model = models.build(ConvMAEConfig(model=name, in_chans=channels, input_size=size, patch_size=patch, target="hog"))
    imgs, (rows, columns) = torch.randn(3, channels, *size), (size[0] // patch, size[1] // patch)
    order = torch.rand(3, rows * columns).argsort(dim=1)
    keep, restore = order[:, : rows * columns // 2], order.argsort(dim=1)
    spoilt = torch.full_like(imgs, torch.nan)  # which any layer, and any batch statistic, would pass on
    for image, places in enumerate(keep.tolist()):
        for row, column in (divmod(place, columns) for place in places):
            square = np.s_[image, :, row * patch : (row + 1) * patch, column * patch : (column + 1) * patch]
            spoilt[square] = imgs[square]
    for training in (True, False):
        with torch.no_grad():
            pred, blind, other = (model.train(training)(each, keep, restore)[1] for each in (imgs, spoilt, -imgs))
        assert torch.equal(pred, blind) and not torch.allclose(pred, other)


@pytest.mark.parametrize("weight", [0, 1])
def test_the_loss_is_the_mean_squared_error_of_the_hidden_pixels_or_of_all(weight):
    model, imgs = (
        models.build(ConvMAEConfig(model="smallnet", input_size=(8, 12), patch_size=4, visible_weight=weight)),
        torch.randn(2, 3, 8, 12),
    )
    loss, pred, mask = model(imgs)
    pixels = imgs.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 2, 3, 4, 5, 1).reshape(2, 6, 48)
    torch.testing.assert_close(loss, (pred - pixels)[mask + weight > 0].square().mean())


def test_smallnet_learns_resumes_exactly_and_serves_every_recipe_and_tool(photos, capsys):
    flags = f"{SMALLNET} --optimizer muon --lr 3e-2 --epochs 4 --eval_interval 4 --stage_sizes 8"
    results = train("pretrain", photos, "mae", flags)
    assert results["val_loss"] < 0.7 * results["val_loss_baseline"]
    train("pretrain", photos, "halves", f"{flags} --max_steps 3")
    train("pretrain", photos, "halves", f"{flags} --resume auto")
    assert_same_run("mae", "halves")

    data = f"--data_path {photos} {QUICK}"
    scored = main("pretrain", f"{data} --init mae --eval --output_dir scored")
    assert scored["val_loss"] == pytest.approx(results["val_loss"])
    capsys.readouterr()
    for recipe, more in (("finetune", ""), ("linprobe", ""), ("linprobe", "--probe attentive")):
        main(recipe, f"{data} --finetune mae {more}")
        [new] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  new: ")]
        assert "head" in new and "stages" not in new
    main("embed", f"--checkpoint mae --input {photos}/val --output features.npz")
    assert np.load("features.npz")["features"].shape[1] == 8
    main("visualize", f"--checkpoint mae --input {photos}/val --output picture.png")
    main("export", "--checkpoint mae --format safetensors --output exported")
    imgs = torch.randn(2, 3, 16, 16)
    expected = models.load("mae#model")(imgs, output="features")
    torch.testing.assert_close(models.load("exported/model.safetensors")(imgs), expected)


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_a_pretrained_timm_network_loads_in_timm_and_is_pretrained_further(name, photos):
    train("pretrain", photos, "mae", f"{CONVOLUTIONAL} --model {name} --max_steps 1")
    main("export", "--checkpoint mae --format timm --output exported")
    theirs, imgs = timm.create_model("local-dir:exported", pretrained=True).eval(), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(theirs(imgs), models.load("mae#model")(imgs, output="features"))

    main("pretrain", f"--data_path {photos} {QUICK} --init exported --lr 0 --output_dir further")
    for key, value in theirs.named_parameters():
        assert torch.equal(checkpoint("further")["model"][f"encoder.{key}"], value)


@pytest.mark.parametrize(
    ("size", "flags", "expected", "patch"),
    [
        ((28, 28), "", (28, 28), 4),
        ((33, 47), "", (32, 48), 4),
        ((70, 90), "", (64, 64), 8),
        ((9, 9), "--input_size 50", (50, 50), 2),
    ],
)
def test_sizes_come_from_the_data(size, flags, expected, patch, tmp_path):
    write_photos(tmp_path / "photos", {"red": 12}, size)
    train("pretrain", tmp_path / "photos", "mae", f"{SMALLNET} --max_steps 1 {flags}")
    config = models.load("mae#model").config
    assert (config.input_size, config.patch_size) == (expected, patch)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{SMALLNET} --cross_decoder", "--cross_decoder belongs to our ViTs"),
        ("--visible_weight 1", "belongs to convolutional networks"),
        (f"{SMALLNET} --patch_size 5", "does not divide input_size 16×16"),
        (f"{CONVOLUTIONAL} --model test_convnext --input_size 16", "needs images of 32 pixels or more"),
        (f"{CONVOLUTIONAL} --model fastnet", 'no autoencoder named "fastnet"'),
        (f"{SMALLNET} --init {ROOT}/tests/compatibility/v1/pretrain", "--model smallnet contradicts"),
    ],
)
def test_what_cannot_work_is_refused(flags, message, photos):
    with pytest.raises((UsageError, ModelError), match=message):
        train("pretrain", photos, "mae", flags)
