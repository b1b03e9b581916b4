"""Pixels without data stay out of the statistics, reach the model as the mean, and are unlabelled."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from layouts import opened
from PIL import Image
from support import assert_same_run, log_lines, main, train

import models
from data_pipeline import read_image
from data_pipeline.loading.decoded_cache import cached
from data_pipeline.opening import open_splits
from data_pipeline.purpose import Purpose
from tools.check_data import CheckDataOptions
from vision_recipes import api

VALUES = np.random.default_rng(0).integers(60, 200, (40, 16, 16))
GAPS = np.zeros(VALUES.shape, bool)
GAPS[1, :, :5] = GAPS[22] = True  # in files that are not among the few probed ones
KINDS = {
    "lowest float": (np.float32, np.finfo(np.float32).min, "-3.4028234663852886e+38", 1),
    "rounded tag": (np.float32, np.finfo(np.float32).min, "-3.40282e+38", 1),
    "inexact float": (np.float32, -9999.9, "-9999.9", 1),
    "lowest double": (np.float64, np.finfo(np.float64).min, "-1.7976931348623157e+308", 1),
    "NaN": (np.float32, np.nan, "nan", 1),
    "signed": (np.int16, -9999, "-9999.0", 65535),
    "zero": (np.uint16, 0, "0", 65535),
    "byte": (np.uint8, 255, "255", 255),
}


def save(file, values, tag=None, **settings):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(file, values, extratags=[(42113, "s", 0, tag)] if tag else [], **settings)


def write_tiles(kind):
    dtype, marker, tag, white = KINDS[kind]
    for index, (values, gaps) in enumerate(zip(VALUES, GAPS, strict=True)):
        save(f"data/train/{index:02}.tif", np.where(gaps, marker, values).astype(dtype), tag if gaps.any() else None)
    save("data/val/0.tif", VALUES[0].T.astype(dtype))
    return white


def features_with_the_mean_filled_in(model, values):
    normalised = np.where(GAPS, 0, (values - model.card.mean[0]) / model.card.std[0])
    return model(torch.tensor(normalised[:, None]).float(), output="features").detach().numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_a_tiffs_marked_pixels_are_left_out_of_the_statistics_and_filled_with_the_mean(kind):
    values = VALUES / write_tiles(kind)
    expected = pytest.approx([values[~GAPS].mean(), values[~GAPS].std()], rel=1e-3)
    found = main("check_data", "--data_path data --in_chans 1")["splits"]["train"]
    assert found["mean"] + found["std"] == expected
    train("pretrain", "data", "run", "--in_chans 1 --max_steps 1")
    model = models.load("run")
    assert [*model.card.mean, *model.card.std] == expected and model.card.full_precision == (kind != "byte")
    filled = features_with_the_mean_filled_in(model, values)
    np.testing.assert_allclose(api.embed("run", "data/train"), filled, atol=1e-4)


@pytest.mark.parametrize("trained_on", ["floats", "bytes"])
@pytest.mark.parametrize("given_as", ["file", "Dataset"])
def test_nan_in_arrays_and_datasets_is_no_data(given_as, trained_on):
    values = np.where(GAPS | (np.arange(16) == 3), np.nan, VALUES / 255)[:, None].astype(np.float32)
    np.save("floats.npy", values)
    np.save("bytes.npy", VALUES[:, None].astype(np.uint8))
    train("pretrain", f"{trained_on}.npy", "run", "--max_steps 1")
    model, data = models.load("run"), "floats.npy" if given_as == "file" else list(torch.tensor(values))
    assert api.check_data(data)["splits"]["train"]["mean"] == pytest.approx([np.nanmean(values)])
    filled = features_with_the_mean_filled_in(model, np.nan_to_num(values[:, 0], nan=model.card.mean[0]))
    np.testing.assert_allclose(api.embed("run", data), filled, atol=1e-4)


def test_a_black_pixel_is_no_data_but_a_colour_without_blue_is_data():
    save("data/1.tif", np.uint8([[[0, 0, 0], [90, 30, 0], [30, 10, 80]]]), "0", photometric="rgb")
    assert opened("data", full_precision=None).train.read(0).isnan().sum(dim=0).tolist() == [[3, 0, 0]]
    assert read_image("data/1.tif")[:, 0, 0].tolist() == [60, 20, 40]


def test_the_cache_shrinks_an_image_without_spreading_its_gaps():
    save("data/1.tif", np.where(np.arange(16) < 6, np.nan, np.full((16, 16), 7, np.float32)))
    small = cached(opened("data", full_precision=None, channels=1).train, Path("cache"), side=8).read(0)
    assert small[..., :3].isnan().all() and np.allclose(small[..., 3:], 7)


@pytest.mark.parametrize("flags", ["--aa rand-m9-mstd0.5-inc1", "--aa none --cache --cache_side 66 --device_augment"])
def test_augmentation_never_meets_a_gap(flags):
    for index in range(12):
        values = np.where(GAPS[1], -9999, VALUES[index]).repeat(5, 0).repeat(5, 1)
        save(f"data/{index % 2}/{index}.tif", values.astype(np.int16), "-9999")
    train("finetune", "data", "run", f"--epochs 1 --warmup_epochs 0 {flags}")
    assert np.isfinite([value for name, value in log_lines("run")[0].items() if "loss" in name]).all()


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("form", ["tag", "NaN", "palette"])
def test_a_mask_is_unlabelled_where_it_or_its_image_has_no_data(form, orientation):
    classes, own_gaps = VALUES[0, :8] % 3, GAPS[1].T[:8]
    image = np.where(GAPS[1, :8], -9999, VALUES[0, :8]).astype(np.int16)
    Path("data/images").mkdir(parents=True)
    tifffile.imwrite("data/images/1.tif", image, extratags=[(42113, "s", 0, "-9999"), (274, "H", 1, orientation)])
    if form == "NaN":
        save("data/masks/1.tif", np.where(own_gaps, np.nan, classes).astype(np.float32))
    else:
        colours = {"colormap": np.arange(768, dtype=np.uint16).reshape(3, 256) * 80} if form == "palette" else {}
        save("data/masks/1.tif", np.where(own_gaps, 99, classes).astype(np.uint8), "99", **colours)
    splits = open_splits(CheckDataOptions(data_path="data"), Purpose("masks", full_precision=None))
    expected = np.rot90(np.where(own_gaps | GAPS[1, :8], -1, classes), -(orientation == 6))
    assert np.array_equal(splits.masks.read(0), expected) and len(splits.class_names) == 3
    assert splits.masks.pixels(splits.train).tolist() == [(expected == number).sum() for number in (0, 1, 2, -1)]


def test_a_segmenter_scores_only_pixels_that_have_data():
    for name, index in (("train", 0), ("train", 22), ("val", 1)):
        save(f"data/{name}/images/{index}.tif", np.where(GAPS[index], 0, VALUES[index]).astype(np.uint8), "0")
        Path(f"data/{name}/masks").mkdir(exist_ok=True)
        Image.fromarray(np.uint8(VALUES[index] > 130)).save(f"data/{name}/masks/{index}.png")
    results = train("segment", "data", "run", "--epochs 1 --warmup_epochs 0")
    assert sum(each["n"] for each in results["per_class"].values()) == (~GAPS[1]).sum()


def test_a_run_on_bytes_with_gaps_resumes_exactly():
    write_tiles("byte")
    train("pretrain", "data", "whole", "--cache")
    train("pretrain", "data", "parts", "--cache --max_steps 4")
    train("pretrain", "data", "parts", "--cache --resume auto")
    assert_same_run("parts", "whole")
