import json
import shutil
import statistics
import uuid
from pathlib import Path

import fsspec
import pytest
from PIL import Image
from support import ROOT, main, train
from upath import UPath

import main_cifar
from tools.sweep import Identifier, pending_runs
from training.run import Run
from util.errors import Interrupted, RunError, UsageError
from vision_recipes import api

PLAN = """
recipe: cifar
config: quickstart
options: {data_path: %s, widths: [8, 8], epochs: 1, batch_size: 16}
grid:
  lr: [1e-1, 1e-3]
seeds: [0, 1]
"""


def test_a_sweep_continues_where_it_was_interrupted_and_compares_over_seeds(photos, monkeypatch, capsys):
    Path("grid.yaml").write_text(PLAN % photos)
    steps, start_step = [], Run.start_step

    def counted(run):
        steps.append(run.step)
        start_step(run)

    monkeypatch.setattr(Run, "start_step", counted)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr("training.timing.requested_stop", lambda: 15 * (len(steps) == 5))
        main("sweep", "grid.yaml")
    epochs = []
    rows = api.sweep("grid.yaml", on_epoch=epochs.append)
    assert [line["epoch"] for line in epochs] == [0] * 3
    assert steps == [0, 1, 2] * 4 and "1 of 4 runs are finished" in capsys.readouterr().out

    losses = [json.loads(path.read_text())["loss"] for path in Path("output_dir/grid").glob("lr=1e-1*/results.json")]
    assert [(row["lr"], row["seeds"]) for row in rows] == [(0.1, 2), (0.001, 2)] and "epochs" not in rows[0]
    assert (rows[0]["loss"], rows[0]["loss_std"]) == pytest.approx((statistics.mean(losses), statistics.stdev(losses)))
    assert main("compare", "output_dir/grid --output c.png") == rows and Image.open("c.png") and Path("c.csv").exists()

    Path("grid.yaml").write_text((PLAN % photos).replace("epochs: 1", "epochs: 2"))
    with pytest.raises(UsageError, match="epochs 1 -> 2"):
        main("sweep", "grid.yaml")


def test_in_a_bucket_a_run_that_diverges_costs_no_other_and_is_not_trained_again(photos, monkeypatch, capsys):
    root = UPath(f"memory://{uuid.uuid4().hex}")
    plan = (PLAN % photos).replace("1e-1", "1e39").replace("[0, 1]", "[0]") + f"output_dir: {root}/runs"
    fsspec.filesystem("memory").pipe(f"{root}/grid.yaml", plan.encode())
    with pytest.raises(RunError, match="1 of 2 runs failed: lr=1e39"):
        main("sweep", f"{root}/grid.yaml")
    assert (root / "runs/lr=1e-3,seed=0/results.json").is_file() and not list(Path().iterdir())
    assert "diverged" in (root / "runs/comparison.csv").read_text()

    started = []
    monkeypatch.setattr(main_cifar, "main", started.append)
    monkeypatch.setattr("tools.sweep.compare", lambda *arguments: [])
    with pytest.raises(RunError, match="1 of 2 runs failed: lr=1e39"):
        main("sweep", f"{root}/grid.yaml")
    assert not started and "is not trained again" in capsys.readouterr().out
    Path("grid.yaml").write_text(plan.replace("epochs: 1", "epochs: 1, on_nonfinite: skip"))
    main("sweep", "grid.yaml")
    assert len(started) == 1 and "--lr=1e39" in started[0]


def test_probes_of_each_seeds_pretraining_pool_and_so_do_their_evaluations(photos, monkeypatch):
    monkeypatch.setattr("tools.compare.plot_curves", lambda *arguments: Image.new("RGB", (1, 1)))
    monkeypatch.setattr(Run, "picture", lambda *arguments: None)
    for seed in (0, 1):
        train("pretrain", photos, f"pre{seed}", f"--epochs 1 --batch_size 24 --seed {seed}")
    Path("grid.yaml").write_text(
        f"recipe: linprobe\nseeds: [0, 1]\noutput_dir: runs\n"
        f"options: {{data_path: {photos}, finetune: 'pre{{seed}}', epochs: 1, warmup_epochs: 0, batch_size: 24}}"
    )
    [trained] = main("sweep", "grid.yaml")
    scored = [
        main("linprobe", f"--eval --resume {run} --output_dir {run} --data_path {photos}/val")["loss"]
        for run in ("runs/seed=0", "runs/seed=1")
    ]
    rows = main("compare", "runs")
    assert [(row["eval"], row["seeds"]) for row in rows] == [(False, 2), (True, 2)]
    assert [row["loss"] for row in rows] == pytest.approx([trained["loss"], statistics.mean(scored)])

    with pytest.raises(RunError):
        main("linprobe", "--resume runs/seed=1 --output_dir runs/seed=1 --epochs 3 --lr 1e39")
    assert {row["epochs"] for row in main("compare", "runs") if not row["eval"]} == {1}


def test_a_sweep_takes_a_folder_of_format_version_1_for_its_own():
    run = UPath(shutil.copytree(ROOT / "tests/compatibility/v1/cifar", "run"))
    lines = {run: ["--config", "run/config.yaml"]}
    assert list(pending_runs("cifar", lines, Identifier("cifar"))[0]) == [run]
    Path("run/results.json").write_text('{"stopped_by": null}')
    assert pending_runs("cifar", lines, Identifier("cifar")) == ({}, [])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1e-3", "fast", "lr is a number"),
        ("grid:", "grids:", 'Did you mean "grid"'),
        ("[1e-1, 1e-3]", "1", "takes a list"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run_starts(old, new, message, photos):
    Path("grid.yaml").write_text((PLAN % photos).replace(old, new))
    with pytest.raises(UsageError, match=message):
        main("sweep", "grid.yaml")
    assert not Path("output_dir").exists()


@pytest.mark.parametrize(
    ("recipe", "grid", "message"),
    [
        ("finetune", "finetune: [{weights}, missing.pth]", "missing.pth does not exist"),
        ("linprobe", "finetune: [{weights}, grid.yaml]", "grid.yaml is damaged"),
        ("finetune", "finetune: [{weights}], depth: [null, 7]", "depth is . there, not 7"),
        ("pretrain", "init: [null, 'pre/seed={{seed}}.pth']", "pre/seed=0.pth does not exist"),
        ("biggan", "init: [null, missing]", "missing does not exist"),
    ],
)
def test_a_sweep_checks_its_weights_before_any_run_starts(recipe, grid, message, photos):
    weights = next((ROOT / "tests/compatibility/v1/pretrain").glob("*.pth"))
    Path("grid.yaml").write_text(
        f"recipe: {recipe}\noptions: {{data_path: {photos}}}\ngrid: {{{grid.format(weights=weights)}}}"
    )
    with pytest.raises(UsageError, match=message):
        main("sweep", "grid.yaml")
    assert not Path("output_dir").exists()
