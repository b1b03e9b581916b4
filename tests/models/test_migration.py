"""Stored formats: what a run writes, and how older and newer ones are read. test_compatibility.py resumes real ones."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from support import ROOT, checkpoint, main, train

import models
from main_biggan import BigGANOptions
from main_pretrain import PretrainOptions
from models.formats.files import read_file
from training.resuming import saved_options
from util.config import parse_options
from util.options import specs

STORED = ROOT / "tests/compatibility"


@pytest.mark.parametrize("recipe", ["pretrain", "biggan"])
def test_a_version_1_checkpoint_is_read_with_every_key_that_a_new_one_has(recipe, photos):
    train(recipe, photos, "run", "--max_steps 1")
    new, old = checkpoint("run"), read_file(STORED / "v1" / recipe / "checkpoint-last.pth")
    assert new["format_version"] == yaml.safe_load(Path("run/config.yaml").read_text())["format_version"] == 3
    assert old.keys() == new.keys() - {"also_named"} and old["format_version"] == 3
    for entry in ("progress", "optimizer", "task", "data"):
        assert old[entry].keys() == new[entry].keys()


def test_an_option_that_a_run_lacks_has_the_value_that_continues_it():
    oldest, later = (read_file(STORED / run / "checkpoint-last.pth") for run in ("v1/pretrain", "convolutional"))
    saved = saved_options(oldest, PretrainOptions)
    assert saved.keys() >= specs(PretrainOptions).keys()
    assert (saved["lenient_data"], saved["full_precision"], saved["optimizer"]) == (True, False, "adamw")
    assert (later["args"]["lenient_data"], later["args"]["full_precision"]) == (False, None)


def test_a_resumed_run_keeps_such_a_value_through_later_saves_and_a_new_run_does_not_take_it(photos):
    flags = f"--config {STORED}/v1/pretrain/config.yaml --data_path {photos}"
    shutil.copytree(STORED / "v1/pretrain", "run")
    for steps in (4, 5):
        main("pretrain", f"{flags} --output_dir run --resume {'auto' if steps > 4 else 'run'} --max_steps {steps}")
        assert checkpoint("run")["args"]["lenient_data"] is True
    assert parse_options(PretrainOptions, flags.split(), "mae").lenient_data is False


@pytest.mark.parametrize("key", ["standing_stats_per_rank", "no-standing-stats-per-rank"])
def test_a_removed_option_is_dropped_from_configs_and_checkpoints(key):
    Path("old.yaml").write_text(f"{key}: true\nG_ch: 7")
    assert parse_options(BigGANOptions, ["--config", "old.yaml"], "biggan").G_ch == 7
    content = checkpoint(STORED / "v1/biggan")
    content["args"]["standing_stats_per_rank"] = True
    torch.save(content, "old.pth")
    assert "standing_stats_per_rank" not in read_file(Path("old.pth"))["args"]


def test_a_groups_own_state_is_still_known_as_state():
    content = checkpoint(STORED / "segment")
    content["optimizer"]["evolved"][0] = ["d_max"]
    torch.save(content, "old.pth")
    assert read_file(Path("old.pth"))["optimizer"]["changed_group_keys"][0] == ["d_max"]


@pytest.mark.parametrize("read", ["load", "config", "compare"])
def test_a_newer_format_is_refused_with_the_way_out(read):
    Path("run").mkdir()
    torch.save(checkpoint(STORED / "v1/pretrain") | {"format_version": 99}, "run/checkpoint-last.pth")
    Path("run/config.yaml").write_text("format_version: 99\nan_option_to_come: 1")
    with pytest.raises(ValueError, match=r"run.* has format version 99, .*upgrade vision-recipes"):
        if read == "load":
            models.load("run")
        else:
            main(*(("pretrain", "--config run/config.yaml") if read == "config" else ("compare", "run")))


def test_a_checkpoint_that_does_not_fit_its_version_is_called_damaged():
    torch.save(checkpoint(STORED / "v1/pretrain") | {"args": 7}, "odd.pth")
    with pytest.raises(models.ModelError, match=r"odd\.pth is damaged"):
        models.load("odd.pth")
