import json
import statistics
from pathlib import Path

import pytest
from PIL import Image
from support import ROOT, main

from training.run import Run
from util.errors import Interrupted, RunError, UsageError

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
        patch.setattr("training.stopping.requested_stop", lambda: 15 * (len(steps) == 5))
        main("sweep", "grid.yaml")
    rows = main("sweep", "grid.yaml")
    assert steps == [0, 1, 2] * 4 and "1 of 4 runs are finished" in capsys.readouterr().out

    losses = [json.loads(path.read_text())["loss"] for path in Path("output_dir/grid").glob("lr=1e-1*/results.json")]
    assert [(row["lr"], row["seeds"]) for row in rows] == [(0.1, 2), (0.001, 2)] and "epochs" not in rows[0]
    assert (rows[0]["loss"], rows[0]["loss_std"]) == pytest.approx((statistics.mean(losses), statistics.stdev(losses)))
    assert main("compare", "output_dir/grid --output c.png") == rows and Image.open("c.png") and Path("c.csv").exists()

    Path("grid.yaml").write_text((PLAN % photos).replace("epochs: 1", "epochs: 2"))
    with pytest.raises(UsageError, match="epochs 1 -> 2"):
        main("sweep", "grid.yaml")


def test_a_run_that_diverges_does_not_cost_the_others(photos):
    Path("grid.yaml").write_text((PLAN % photos).replace("1e-1", "1e39").replace("[0, 1]", "[0]"))
    with pytest.raises(RunError, match="1 of 2 runs failed: lr=1e39"):
        main("sweep", "grid.yaml")
    assert Path("output_dir/grid/lr=1e-3,seed=0/results.json").exists()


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
