"""Checkpoints and configs of released format versions. The files under compatibility/ are never rewritten.

Each was made by `train(recipe, photos, folder, "--max_steps 3")`, and outputs.safetensors by `outputs_of`.
Those under tasks/ are fine-tunings on the fixture `table`, with their runs' own predictions.csv.
Those under distill/, convolutional/ and segment/ were made like the first ones, and have their outputs beside them.
"""

import csv

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, TEACHER, checkpoint, main

import models

RUNS = sorted(ROOT.glob("tests/compatibility/v*/*/checkpoint-last.pth"))


def outputs_of(file):
    model = models.load(file)
    if file.parent.name == "biggan":
        return model(torch.linspace(-1, 1, 16).view(2, 8), torch.tensor([0, 2]))
    return model(torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16), output="features")


def test_every_recipe_has_a_version_1_checkpoint():
    assert {file.parent.name for file in RUNS if file.parts[-3] == "v1"} == {
        "pretrain",
        "finetune",
        "linprobe",
        "cifar",
        "biggan",
    }


@pytest.mark.parametrize("file", RUNS, ids=lambda file: "/".join(file.parts[-3:-1]))
def test_a_released_checkpoint_computes_the_same_and_resumes_under_its_config(file, photos, capsys):
    recipe, expected = file.parent.name, load_file(file.parent.parent / "outputs.safetensors")
    torch.testing.assert_close(outputs_of(file), expected[recipe], rtol=0, atol=1e-4)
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
    torch.testing.assert_close(outputs_of(file), expected, rtol=0, atol=1e-4)
    flags = f"--config {run}/config.yaml --resume {file} --data_path {photos} --teacher {TEACHER} --max_steps 4"
    assert main("distill", f"{flags} --output_dir run")["steps"] == 4
    assert f"data_path photos -> {photos}; teacher teacher.pth -> {TEACHER}\n" in capsys.readouterr().err
    assert torch.equal(checkpoint("run")["projector"]["mean"], checkpoint(run)["projector"]["mean"])


def test_a_convolutional_autoencoders_checkpoint_computes_the_same_and_resumes_under_its_config(photos):
    run = ROOT / "tests/compatibility/convolutional"
    file, order = run / "checkpoint-last.pth", torch.arange(16).expand(2, -1)
    imgs = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
    loss, pred, _ = models.load(f"{file}#model")(imgs, order[:, :6], order)
    found = {"features": outputs_of(file), "loss": loss, "pred": pred}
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
