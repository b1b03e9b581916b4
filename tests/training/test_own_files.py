"""A run replaces only what runs wrote, and never what it reads."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, checkpoint, main, train

from util.errors import UsageError


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", "# why these values\nlr: 1e-3\n"),
        ("config.yaml", (ROOT / "tests/compatibility/v2/finetune/config.yaml").read_text()),
        ("log.txt", "a diary"),
        ("log.txt", '{"loss": 2.0, "epoch": 0}\n'),
        ("results.json", "{}"),
        ("predictions.csv", "path,label\n"),
        ("confusion.png", "a drawing"),
        ("checkpoint-best-2.pth", "weights"),
    ],
    ids=lambda value: value[:16],
)
def test_a_users_file_is_refused_by_name_and_its_folder_stays_as_it_was(name, text, photos):
    Path("run").mkdir()
    Path("run", name).write_text(text)
    with pytest.raises(UsageError, match=rf"no run wrote \({name}\).*--overwrite"):
        train("finetune", photos, "run")
    assert contents("run") == {name: text.encode()}


def test_overwrite_replaces_a_users_file_and_other_files_need_no_flag(photos):
    Path("run").mkdir()
    Path("run/log.txt").write_text("a diary"), Path("run/notes.txt").write_text("notes")
    train("finetune", photos, "run", "--overwrite --max_steps 1")
    train("finetune", photos, "run", "--resume auto --max_steps 2")
    assert Path("run/notes.txt").read_text() == "notes" and "epoch" in Path("run/log.txt").read_text()


def test_a_table_that_is_put_into_a_runs_folder_later_is_kept(photos):
    train("finetune", photos, "run", "--max_steps 1")
    Path("run/predictions.csv").write_text("path,grade\n")
    with pytest.raises(UsageError, match=r"no run wrote \(predictions.csv\)"):
        train("finetune", photos, "run", "--resume auto")


def test_a_users_file_in_a_bucket_is_refused_too(photos, s3):
    s3.write("log.txt", b"a diary")
    with pytest.raises(UsageError, match=r"no run wrote \(log.txt\)"):
        train("finetune", photos, s3.url)


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--config run/config.yaml", "config.yaml"),
        ("--config child.yaml", "config.yaml"),
        ("--data_path run/../run/predictions.csv", "predictions.csv"),
        ("--data_path run", "checkpoint-best-2.pth"),
        ("--finetune run/checkpoint-best-2.pth", "checkpoint-best-2.pth"),
    ],
)
def test_not_even_overwrite_replaces_an_input(flags, name, photos, table):
    Path("run").mkdir()
    Path("run/config.yaml").write_text("lr: 1e-3\n"), Path("child.yaml").write_text("base: run/config.yaml\n")
    shutil.copy(table, "run/predictions.csv")
    shutil.copy(ROOT / "tests/compatibility/v2/pretrain/checkpoint-last.pth", "run/checkpoint-best-2.pth")
    before = contents("run")
    with pytest.raises(UsageError, match=f"could replace run/{name}, which {flags.split()[0]} reads"):
        train("finetune", photos, "run", f"{flags} --overwrite")
    assert contents("run") == before


def test_a_run_resumes_under_its_own_config(photos):
    train("finetune", photos, "run", "--max_steps 1")
    assert main("finetune", "--config run/config.yaml --resume auto --output_dir run --max_steps 2")["steps"] == 2


def test_a_folder_of_the_original_programs_resumes_and_keeps_its_log(photos):
    train("pretrain", photos, "ours", "--max_steps 6")
    saved, log = checkpoint("ours"), json.dumps({"train_lr": 1e-3, "train_loss": 0.9, "epoch": 0}) + "\n"
    Path("run").mkdir()
    original = {name: saved[name] for name in ("model", "optimizer", "epoch")} | {"args": argparse.Namespace()}
    torch.save(original, "run/checkpoint-0.pth")
    Path("run/log.txt").write_text(log)
    assert train("pretrain", photos, "run", "--resume run/checkpoint-0.pth")["steps"] == 12
    assert Path("run/log.txt.bak").read_text() == log


@pytest.mark.parametrize("recipe", ["pretrain", "finetune", "segment", "biggan"])
def test_every_file_that_a_run_writes_is_protected(recipe, photos):
    train(recipe, photos, "ours", "--max_steps 1")
    for file in Path("ours").glob("[!.]*"):
        if not file.name.startswith("events."):  # no two have one name
            (folder := Path(f"with-{file.name}")).mkdir()
            (folder / file.name).write_text("a user's")
            with pytest.raises(UsageError, match=r"no run wrote|another run's checkpoints"):
                train(recipe, photos, folder)
