"""`--bands`, and weights that were made for other bands."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from support import OF_THE_WEIGHTS, ROOT, TEACHER, checkpoint, main, train
from timm.models import adapt_input_conv

import models
from models.bands import band_mixing, first_layer_for
from recipes.teacher import channel_map
from util.errors import UsageError

PRETRAINED = f"--finetune {TEACHER} {OF_THE_WEIGHTS} --aa none --max_steps 2"


def write_bands(folder, bands=range(6), dtype=np.uint16):
    values = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(20, 16, 16, 6), dtype=dtype)
    for index, image in enumerate(values[..., list(bands)]):
        Path(folder, "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        file = Path(folder, "ab"[index % 2], f"{index:02}.tif")
        tifffile.imwrite(file, image, photometric="minisblack", planarconfig="contig")
    return folder


def embedded(source, data, flags=""):
    return main("embed", f"--checkpoint {source} --input {data} --output f.npz --overwrite {flags}")["features"]


@pytest.mark.parametrize("format", ["timm", "transformers", "safetensors"])
def test_a_checkpoint_and_its_exports_read_their_bands_as_if_files_held_only_those(format):
    train("finetune", write_bands("six"), "run", f"{PRETRAINED} --bands 4 0 2 --cls_token")
    main("export", f"--checkpoint run --format {format} --output out")
    expected = main(
        "predict", f"--checkpoint run --input {write_bands('three', [4, 0, 2])} --bands 0 1 2 --output a.csv"
    )
    for source in ("run", "out"):
        found = main("predict", f"--checkpoint {source} --input six --output {source}.csv")
        assert [row[2] for row in found] == pytest.approx([row[2] for row in expected], abs=1e-5)


def test_images_with_other_bands_than_those_chosen_among_are_refused():
    train("finetune", write_bands("six"), "run", f"{PRETRAINED} --bands 2 1 0")
    with pytest.raises(UsageError, match=r"chosen among 6.*choose anew with --bands"):
        main("predict", f"--checkpoint run --input {write_bands('five', range(5))} --output a.csv")
    with pytest.raises(UsageError, match="only bands 0 to 5"):
        train("finetune", "six", "other", "--bands 1 6")
    with pytest.raises(UsageError, match="--bands names 2, but 3 are needed"):
        main("predict", "--checkpoint run --input six --bands 0 1 --output a.csv")


@pytest.mark.parametrize("recipe", ["pretrain", "cifar", "biggan", "adapt"])
def test_each_recipe_reads_them_and_its_checkpoint_remembers(recipe):
    train(recipe, write_bands("six", dtype=np.uint8), "run", "--bands 5 1 3 --max_steps 1 --cache")
    card = models.load("run").card
    assert (card.bands, card.stored_bands, len(card.mean)) == ((5, 1, 3), 6, 3)


def test_no_cache_confuses_two_choices_of_bands():
    write_bands("six")
    flags = f"--finetune {TEACHER} {OF_THE_WEIGHTS} --cache --cache_features --mean 0.5 --std 0.3 --epochs 1"
    losses = [
        train("linprobe", "six", f"{n}", f"{flags} --bands {bands}")["loss"]
        for n, bands in enumerate(["0 1 2", "3 4 5", "0 1 2"])
    ]
    assert losses[0] == losses[2] != losses[1]


def test_arrays_and_photographs_have_bands_too(photos):
    pixels = np.random.default_rng(0).integers(256, size=(4, 16, 16, 5), dtype=np.uint8)
    np.save("five.npy", pixels), np.save("three.npy", pixels[..., [3, 2, 1]])
    np.testing.assert_allclose(
        embedded(TEACHER, "five.npy", "--bands 3 2 1"), embedded(TEACHER, "three.npy"), atol=1e-6
    )
    assert not np.allclose(embedded(TEACHER, photos / "val", "--bands 2 1 0"), embedded(TEACHER, photos / "val"))


@pytest.mark.parametrize("bands", [1, 2, 4, 13])
def test_a_first_layer_for_other_bands_is_timms(bands):
    filters = torch.randn(5, 3, 4, 4)
    mixing = band_mixing(models.ModelCard(), models.ModelCard((0,) * bands, (1,) * bands))
    torch.testing.assert_close(first_layer_for(filters, mixing), adapt_input_conv(bands, filters))


def test_bands_chosen_among_those_that_the_weights_know_keep_their_filters():
    train("finetune", write_bands("six"), "all", "--aa none --max_steps 1")
    train("finetune", "six", "some", f"{PRETRAINED} --finetune all --bands 4 1 --lr 0 --min_lr 0")
    before, after = (models.load(run).patch_embed.proj.weight for run in ("all", "some"))
    torch.testing.assert_close(after, 3 * before[:, [4, 1]])


@pytest.mark.parametrize(("recipe", "flag"), [("finetune", "--finetune"), ("pretrain", "--init"), ("adapt", "--init")])
def test_rgb_weights_get_a_first_layer_for_all_bands_and_the_run_says_so(recipe, flag, capsys):
    flags = f"{flag} {TEACHER} {OF_THE_WEIGHTS} --lr 0 --max_steps 1"
    train(recipe, write_bands("six"), "run", flags + " --aa none" * (recipe == "finetune"))
    assert "is for 3 bands, and the images have 6" in capsys.readouterr().out
    expected = adapt_input_conv(6, models.load(TEACHER).patch_embed.proj.weight.detach())
    torch.testing.assert_close(checkpoint("run")["model"]["patch_embed.proj.weight"], expected)
    np.testing.assert_allclose(models.load("run").card.mean, 0.5, atol=0.02)


def test_a_teacher_and_embed_follow_the_same_rule():
    source, images = ROOT / "tests/compatibility/v1/finetune", torch.randn(2, 6, 16, 16)
    teacher, wide = models.load(source), models.load(source, in_chans=6)
    scale, shift = channel_map(teacher, wide.card)
    shown = torch.einsum("bchw,oc->bohw", images, scale) + shift[:, None, None]
    torch.testing.assert_close(teacher(shown, output="features"), wide(images, output="features"), rtol=0, atol=1e-5)
    np.save("six.npy", images.numpy())
    found = embedded(source, "six.npy", "--mean 0 --std 1")
    np.testing.assert_allclose(found, wide(images, output="features").detach(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("flags", ["", "--bands 4 2 0"])
def test_the_statistics_that_embed_prints_give_one_image_its_features_again(flags, capsys):
    for file in Path(write_bands("six")).rglob("*.tif"):  # far darker than photographs
        tifffile.imwrite(file, tifffile.imread(file) // 50, photometric="minisblack", planarconfig="contig")
    expected = embedded(TEACHER, "six", flags)
    advice = capsys.readouterr().out.partition("alike, give ")[2].partition("\n")[0]
    np.testing.assert_allclose(embedded(TEACHER, "six/a/00.tif", f"{flags} {advice}"), expected[:1], atol=2e-3)
    with pytest.raises(UsageError, match="one for each of"):
        embedded(TEACHER, "six", f"{flags} --mean 0.1 0.2 --std 1 1")


def test_a_teachers_bands_are_numbered_as_the_files_are():
    teacher = models.load(TEACHER)
    card = models.ModelCard((0.5,) * 4, (0.2,) * 4, bands=(7, 3, 2, 1), stored_bands=13)
    assert channel_map(teacher, card, (1, 7, 3))[0].argmax(dim=1).tolist() == [3, 0, 1]
    with pytest.raises(UsageError, match=r"that are read \(7 3 2 1\)"):
        channel_map(teacher, card, (0, 1, 2))
