"""16-bit and floating-point images, from their files as far as the model."""

import random
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from layouts import opened
from PIL import Image
from support import assert_same_run, checkpoint, log_lines, main, train
from timm.data import auto_augment

import models
from data_pipeline.augmentation import float_colour
from data_pipeline.augmentation.colour import ColourView
from data_pipeline.draws import Draws
from data_pipeline.views import CentreView, ResizedCropView, ShiftView
from util.errors import UsageError

LABELS = np.arange(24) % 3
ONE_EPOCH = "--epochs 1 --warmup_epochs 0"


def faint(bands=13, side=16):
    """Each band varies by less than one 8-bit step, so bytes would make every image the same."""
    noise = np.random.default_rng(0).integers(0, 40, (24, side, side, bands))
    return (noise + 30 * LABELS[:, None, None, None] + 257 * np.arange(1, bands + 1)).astype(np.uint16)


def write_tiffs(folder, images):
    for index, (image, label) in enumerate(zip(images, LABELS, strict=False)):
        file = Path(folder) / ("val" if index >= 18 else "train") / f"c{label}" / f"{index:02}.tif"
        file.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(file, image, photometric="minisblack", planarconfig="contig")
    return folder


def write_arrays(file, images):
    first, last = (part[np.argsort(LABELS[part], kind="stable")] for part in np.split(np.arange(24), [18]))
    np.savez(file, x_train=images[first], y_train=LABELS[first], x_val=images[last], y_val=LABELS[last])
    return file


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    root = tmp_path_factory.mktemp("deep")
    train("pretrain", write_tiffs(root / "data", faint()), root / "run", ONE_EPOCH)
    return root


def test_all_bands_are_found_and_the_checkpoint_carries_their_statistics(pretrained):
    model, values = models.load(pretrained / "run"), faint()[:18] / 65535
    assert model.config.in_chans == 13 and model.card.full_precision
    np.testing.assert_allclose(model.card.mean, values.mean(axis=(0, 1, 2)), rtol=1e-5)
    np.testing.assert_allclose(model.card.std, values.std(axis=(0, 1, 2)), rtol=1e-5)
    assert np.asarray(Image.open(pretrained / "run/reconstructions.png"))[2:66, -66:-2].std() > 10


def test_embed_gives_the_model_the_exact_values_and_tells_those_one_apart(pretrained):
    images = np.stack([faint()[0], faint()[0] + 1])
    features = main("embed", f"--checkpoint {pretrained}/run --input {write_tiffs('new', images)} --output f.npz")
    model = models.load(pretrained / "run")
    normalised = torch.tensor((images / 65535 - model.card.mean) / model.card.std).permute(0, 3, 1, 2)
    expected = model(normalised.float(), output="features").detach().numpy()
    np.testing.assert_allclose(features["features"], expected, atol=1e-4)
    assert np.abs(expected[0] - expected[1]).max() > 1e-2


def test_fine_tuning_predict_and_visualize_keep_the_checkpoints_statistics(pretrained):
    data = write_tiffs("data", faint() + 5)
    results = train("finetune", data, "tuned", f"--finetune {pretrained}/run --epochs 6 --aa none --mixup 0 --cutmix 0")
    before, after = models.load(pretrained / "run").card, models.load("tuned").card
    assert (after.mean, after.std, after.full_precision, results["acc1"]) == (before.mean, before.std, True, 100)
    rows = main("predict", "--checkpoint tuned --input data/val --output p.csv")
    assert [label for _, label, _ in rows] == [Path(path).parent.name for path, _, _ in rows]
    picture = main("visualize", f"--checkpoint {pretrained}/run --input data --num 1 --output v.png")
    assert np.asarray(picture)[2:66, -66:-2].std() > 10


def test_values_on_another_scale_than_the_checkpoints_are_refused(pretrained):
    np.save("counts.npy", faint().astype(np.float32))
    with pytest.raises(UsageError, match="on another scale"):
        main("embed", f"--checkpoint {pretrained}/run --input counts.npy --output f.npz")
    np.save("flat.npy", np.full_like(faint(), 900, np.int32))
    assert len(main("embed", f"--checkpoint {pretrained}/run --input flat.npy --output f.npz")["features"]) == 24


@pytest.mark.parametrize(
    ("recipe", "side", "flags"),
    [
        ("pretrain", 16, ""),
        ("pretrain", 68, "--cache --cache_side 66"),
        ("pretrain", 68, "--device_augment"),
        ("finetune", 16, "--aa none --color_jitter 0.4"),
        ("linprobe", 16, "--cache_features"),
        ("cifar", 16, "--optimizer sgd --lr 0.01"),
    ],
)
def test_a_run_is_the_same_whatever_unit_its_images_are_stored_in(recipe, side, flags):
    words = faint(3, side)
    train(recipe, write_tiffs("words", words), "first", f"{ONE_EPOCH} {flags}")
    floats = (words.astype(np.float32) - 600) * 1e-9
    data = write_tiffs("floats", floats) if side > 16 else write_arrays("floats.npz", floats)
    train(recipe, data, "second", f"{ONE_EPOCH} {flags}")
    first, second = ({k: v for k, v in log_lines(run)[0].items() if "loss" in k} for run in ("first", "second"))
    assert len(first) > 1 and first == pytest.approx(second, rel=2e-3)


def test_a_stopped_run_resumes_exactly_with_randaugment():
    data = write_tiffs("data", faint(4))
    train("finetune", data, "whole")
    train("finetune", data, "parts", "--max_steps 4")
    train("finetune", data, "parts", "--resume auto")
    assert_same_run("parts", "whole")


def test_a_run_of_the_release_goes_on_in_eight_bits():
    images = np.random.default_rng(0).integers(0, 2**16, (24, 16, 16, 1), np.uint16)
    train("pretrain", write_arrays("bytes.npz", np.rint(images / 257).astype(np.uint8)), "whole")
    train("pretrain", write_arrays("words.npz", images), "old", "--no_full_precision --max_steps 4")
    content = checkpoint("old")
    del content["args"]["full_precision"], content["normalization"]["full_precision"]
    torch.save(content, "old/checkpoint-last.pth")
    Path("old/config.yaml").unlink()
    train("pretrain", "words.npz", "old", "--resume auto --overwrite")
    torch.testing.assert_close(checkpoint("old")["model"], checkpoint("whole")["model"], rtol=0, atol=0)


def test_weights_from_photographs_get_new_statistics_only_where_theirs_do_not_fit(photos):
    train("pretrain", photos, "mae", "--max_steps 1")
    wide = np.random.default_rng(0).integers(0, 2**16, (24, 16, 16, 3), np.uint16)
    for name, images, mean in (("wide", wide, 0.485), ("faint", faint(3), faint(3)[:18, ..., 0].mean() / 65535)):
        train("linprobe", write_arrays(f"{name}.npz", images), name, "--finetune mae --max_steps 1")
        card = models.load(name).card
        assert card.full_precision and card.mean[0] == pytest.approx(mean)


def test_a_source_gives_bytes_unless_more_is_asked_for():
    write_tiffs("data", faint())
    assert opened("data").train.read(0).dtype == torch.uint8
    assert opened("data", full_precision=None).train.read(0).dtype == torch.float32
    with pytest.raises(UsageError, match=r"--in_chans is 3 .* have 13 bands"):
        opened("data", channels=3)


@pytest.mark.parametrize(
    "view", [CentreView((8, 8)), ResizedCropView((8, 8)), ShiftView((8, 8), 2, "reflect")], ids=type
)
def test_floats_are_cropped_as_bytes_are_and_neither_rounded_nor_clipped(view):
    images = torch.randint(64, 192, (4, 3, 12, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    draws = Draws(0, 0, np.arange(4))
    for crop in (view, lambda batch, draws: view.each(batch.unbind(), draws)):
        found = crop(images / 1000 - 1, draws)
        torch.testing.assert_close((found + 1) * 1000, crop(images, draws).float(), rtol=0, atol=1.5)


@pytest.mark.parametrize("name", sorted(auto_augment.NAME_TO_OP))
def test_each_operation_on_floats_is_timms_on_bytes(name):
    coarse = np.random.default_rng(0).integers(20, 236, (8, 8, 3), np.uint8)
    picture = Image.fromarray(coarse).resize((96, 96), Image.Resampling.BILINEAR)
    settings = {"translate_const": 20, "img_mean": (128,) * 3, "interpolation": Image.Resampling.BICUBIC}
    policy = auto_augment.RandAugment([auto_augment.AugmentOp(name, 1, 7, settings)], 1)
    results = []
    for transform, image in ((policy, picture), (float_colour.on_floats(policy), np.float32(picture))):
        random.seed(0)
        results.append(np.float32(transform(image)).clip(0, 255))
    assert np.abs(results[0] - results[1]).mean() < (3 if name == "Equalize" else 1)


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "original", "augmix-m5", "3a"])
def test_a_policy_changes_deep_images_and_keeps_more_than_a_byte_of_them(policy):
    images = torch.randn(12, 5, 32, 32, generator=torch.Generator().manual_seed(0))
    found = ColourView((32, 32), CentreView((32, 32)), policy, None, (0.0,) * 5)(images, Draws(0, 0, np.arange(12)))
    assert found.dtype == torch.float32 and not torch.allclose(found, images, atol=0.01)
    assert np.median([len(image[0].unique()) for image in found]) > 256
