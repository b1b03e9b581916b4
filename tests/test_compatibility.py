"""Checkpoints and configs of released format versions. The files under compatibility/ are never rewritten.

Those under v1_folders/, v2/ and later, adapt/ and streamed/ are whole run folders, made by compatibility/make.py.
Each under v1/ was made by `train(recipe, photos, folder, "--max_steps 3")`, and outputs.safetensors by `outputs_of`.
Those under tasks/ are fine-tunings on the fixture `table`, with their runs' own predictions.csv.
Those under distill/, convolutional/ and segment/ were made like the first ones, and have their outputs beside them.
"""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from compatibility import make
from compatibility.make import outputs_of
from safetensors.torch import load_file
from shard_server import serving_shards
from support import ROOT, TEACHER, TINY, checkpoint, main
from upath import UPath

import models
from tools.runs import read_run

RUNS = sorted(ROOT.glob("tests/compatibility/v1/*/checkpoint-last.pth"))
FOLDERS = {1: "v1_folders", 2: "v2", 3: "v3"}
FIRST = {"adapt": 3}  # the version within which a recipe came, whose case has a folder of its own


@pytest.mark.parametrize(
    ("version", "recipe"), [(v, recipe) for recipe in TINY for v in FOLDERS if v >= FIRST.get(recipe, 1)]
)
def test_a_stopped_run_goes_on_with_its_options_optimizer_and_held_out_images(version, recipe, capsys):
    cases = ROOT / "tests/compatibility" / (recipe if version == FIRST.get(recipe) else FOLDERS[version])
    expected, run = load_file(cases / "outputs.safetensors"), Path(shutil.copytree(cases / recipe, "run"))
    assert checkpoint(run)["format_version"] == version
    torch.testing.assert_close(outputs_of(run), expected[recipe], rtol=0, atol=1e-4)
    before = read_run(UPath(run))
    assert (before.recipe, before.status) == (recipe, "cut short by max_steps")

    make.write_data()
    results = main(recipe, f"--resume auto --output_dir run --device cpu --max_steps {make.END}")
    assert "change the run" not in capsys.readouterr().err
    torch.testing.assert_close(outputs_of(run), expected[f"{recipe} resumed"], rtol=0, atol=2e-3)
    assert results["scored_on"] == before.results["scored_on"]
    if recipe != "biggan":  # which holds nothing out
        assert (run / "held_out.txt").read_text() == (cases / recipe / "held_out.txt").read_text()


def test_a_stopped_run_from_a_url_goes_on_in_its_order_from_an_empty_cache():
    cases = ROOT / "tests/compatibility/streamed"
    expected, run = load_file(cases / "outputs.safetensors"), Path(shutil.copytree(cases / "pretrain", "run"))
    torch.testing.assert_close(outputs_of(run), expected["stopped"], rtol=0, atol=1e-4)
    assert not all(was_read for *_, was_read in checkpoint(run)["shards"].values())

    shutil.unpack_archive(cases / "shards.tar.xz", filter="data")
    with serving_shards("set") as server:
        main("pretrain", f"--resume auto --output_dir run --device cpu --data_path {server.url}")
    torch.testing.assert_close(outputs_of(run), expected["ended"], rtol=0, atol=2e-3)
    assert (run / "held_out.txt").read_text() == (cases / "pretrain/held_out.txt").read_text()


@pytest.mark.parametrize("version", FOLDERS)
def test_an_export_computes_the_same(version):
    cases = ROOT / "tests/compatibility" / FOLDERS[version]
    expected = load_file(cases / "outputs.safetensors")["finetune"]
    torch.testing.assert_close(outputs_of(cases / "export"), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("file", RUNS, ids=lambda file: "/".join(file.parts[-3:-1]))
def test_a_released_checkpoint_computes_the_same_and_resumes_under_its_config(file, photos, capsys):
    recipe, expected = file.parent.name, load_file(file.parent.parent / "outputs.safetensors")
    torch.testing.assert_close(outputs_of(file, logits=False), expected[recipe], rtol=0, atol=1e-4)
    flags = f"--config {file.parent}/config.yaml --resume {file} --data_path {photos} --max_steps 4 --output_dir run"
    assert main(recipe, flags)["steps"] == 4
    assert "change the run: data_path photos -> " + str(photos) + "\n" in capsys.readouterr().err
    before, after = (saved["optimizer"]["state"] for saved in (checkpoint(file.parent), checkpoint("run")))
    assert before.keys() == after.keys() and after[0].get("step", 4) == 4


@pytest.mark.parametrize(("task", "outputs"), [("multilabel", 4), ("regression", 2)])
def test_a_tasks_checkpoint_predicts_the_same_and_resumes_under_its_config(task, outputs, photos, table, capsys):
    run = ROOT / "tests/compatibility/tasks" / task
    _, *expected = csv.reader((run / "predictions.csv").read_text().splitlines())
    found = main("predict", f"--checkpoint {run} --input {photos}/val --output found.csv")
    for ours, theirs in zip(found, expected, strict=True):
        assert ours[-outputs:] == pytest.approx(tuple(map(float, theirs[-outputs:])), rel=1e-4)
    flags = f"--config {run}/config.yaml --resume {run}/checkpoint-last.pth --data_path {table} --max_steps 4"
    assert main("finetune", f"{flags} --output_dir run")["steps"] == 4
    assert f"change the run: data_path labels.csv -> {table}\n" in capsys.readouterr().err
    assert checkpoint("run")["task"] == checkpoint(run)["task"]


def test_a_students_checkpoint_computes_the_same_and_resumes_under_its_config(photos, capsys):
    run = ROOT / "tests/compatibility/distill"
    file, expected = run / "checkpoint-last.pth", load_file(run / "outputs.safetensors")["distill"]
    torch.testing.assert_close(outputs_of(file, logits=False), expected, rtol=0, atol=1e-4)
    flags = f"--config {run}/config.yaml --resume {file} --data_path {photos} --teacher {TEACHER} --max_steps 4"
    assert main("distill", f"{flags} --output_dir run")["steps"] == 4
    assert f"data_path photos -> {photos}; teacher teacher.pth -> {TEACHER}\n" in capsys.readouterr().err
    assert torch.equal(checkpoint("run")["projector"]["mean"], checkpoint(run)["projector"]["mean"])


def test_a_convolutional_autoencoders_checkpoint_computes_the_same_and_resumes_under_its_config(photos):
    run = ROOT / "tests/compatibility/convolutional"
    file, order = run / "checkpoint-last.pth", torch.arange(16).expand(2, -1)
    imgs = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
    loss, pred, _ = models.load(f"{file}#model")(imgs, order[:, :6], order)
    found = {"features": outputs_of(file, logits=False), "loss": loss, "pred": pred}
    torch.testing.assert_close(found, load_file(run / "outputs.safetensors"), rtol=0, atol=1e-4)
    flags = f"--config {run}/config.yaml --resume {file} --data_path {photos} --max_steps 4 --output_dir run"
    assert main("pretrain", flags)["steps"] == 4


def test_a_segmenters_checkpoint_computes_the_same_and_its_run_ends_as_it_did(scenes):
    run = ROOT / "tests/compatibility/segment"
    file, expected = run / "checkpoint-last.pth", load_file(run / "outputs.safetensors")
    imgs = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
    torch.testing.assert_close(models.load(file)(imgs), expected["logits"], rtol=0, atol=1e-4)
    main("segment", f"--config {run}/config.yaml --resume {file} --data_path {scenes} --max_steps 5 --output_dir run")
    torch.testing.assert_close(models.load("run")(imgs), expected["after_five_steps"], rtol=0, atol=2e-3)
