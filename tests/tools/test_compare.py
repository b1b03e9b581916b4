"""What `compare` pools and marks, on folders that are written here. test_experiments.py has real runs."""

import csv
import json
import os
import random
import shutil
import statistics
import sys
import time
import uuid
from pathlib import Path

import fsspec
import pytest
import yaml
from PIL import Image
from upath import UPath

from tools import compare as tool
from tools.runs import read_run
from util.errors import UsageError
from util.storage import names_in

PLOT_CURVES = tool.plot_curves


@pytest.fixture(autouse=True)
def curves(monkeypatch):
    """What would be drawn, without the time that drawing takes."""
    asked = []
    monkeypatch.setattr(tool, "plot_curves", lambda *what: asked.append(what) or Image.new("RGB", (1, 1)))
    return asked


def put(path, text):
    with fsspec.open(str(path), "w", auto_mkdir=True) as file:
        file.write(text)


def write_run(folder, acc1=50.0, results=(), log=({},), old=False, **options):
    """`acc1=None` leaves no results, and `old` ones that do not say which images were scored."""
    options |= {"format_version": 3} if "identity" in results else {}
    put(f"{folder}/config.yaml", yaml.safe_dump({"seed": 0, "epochs": len(log), "layer_decay": 1} | options))
    if not options.get("eval"):
        put(f"{folder}/log.txt", "".join(json.dumps({"epoch": n} | line) + "\n" for n, line in enumerate(log)))
    if acc1 is not None:
        common = {"recipe": "finetune", "steps": 6, "stopped_by": None, "devices": 1, "versions": {}, "n": 13}
        digest = {} if old else {"scored_on": "aaaa"}
        put(f"{folder}/results.json", json.dumps(common | digest | {"acc1": acc1} | dict(results)))


def identity(seed, weights=None, lineage=None):
    """The `lineage` of weights is the same for each seed's own run of one recipe."""
    starts = [{"finetune": each} if each else {} for each in (weights, lineage)]
    return {"identity": {"images": "i", "labels": "l", "weights": starts[0], "lineage": starts[1], "seed": seed}}


def compared(*keys, paths=("runs",)):
    return [tuple(row[key] for key in keys) for row in tool.main(paths)]


def table():
    return list(csv.DictReader(Path("comparison.csv").read_text(errors="surrogateescape").splitlines()))


def test_logging_saving_and_workers_split_no_row_but_precision_and_devices_do():
    write_run("runs/a", 50, seed=0, data_path="photos")
    write_run("runs/b", 60, seed=1, data_path="./photos/", log_interval=1, keep_last=2, num_workers=4, wandb=True)
    write_run("runs/c", 70, seed=2, data_path="photos", eval_interval=5, max_hours=9.0, cache_dir="x")
    write_run("runs/d", 10, seed=3, data_path="photos", precision="fp16")
    write_run("runs/e", 20, {"devices": 8}, seed=4, data_path="photos")
    assert compared("precision", "devices", "seeds", "acc1", "acc1_std") == [
        ("auto", 1, 3, 60, 10),
        ("fp16", 1, 1, 10, None),
        ("auto", 8, 1, 20, None),
    ]
    assert list(table()[0])[:3] == ["precision", "devices", "seeds"]


def test_rows_have_the_mean_and_deviation_of_distinct_seeds_in_any_order():
    generator, values = random.Random(0), {}
    for index in range(30):
        lr, seed, acc1 = generator.choice([0.1, 1e-5]), generator.randrange(4), generator.uniform(0, 100)
        write_run(f"runs/{index}", acc1, lr=lr, seed=seed)
        values.setdefault(lr, {}).setdefault(seed, []).append(acc1)
    paths = ["runs", *generator.sample([f"./runs/{index}/" for index in range(30)], 30)][::-1]
    for lr, seeds, runs, mean, deviation in compared("lr", "seeds", "runs", "acc1", "acc1_std", paths=paths):
        means = [statistics.mean(repeats) for repeats in values[lr].values()]
        assert (seeds, runs) == (len(means), sum(map(len, values.pop(lr).values())))
        assert (mean, deviation) == pytest.approx((statistics.mean(means), statistics.stdev(means)))
    assert not values


@pytest.mark.parametrize("root", [".", "memory://"])
def test_seeds_pool_when_each_has_its_own_pretraining_of_one_recipe(root):
    root = f"memory://{uuid.uuid4().hex}" if root != "." else root
    for seed, (name, recipe, acc1) in enumerate([("a", "x", 50), ("b", "x", 60), ("c", "y", 90), ("d", "z", 20)]):
        write_run(f"{root}/runs/{name}", acc1, identity(seed, name, recipe), seed=seed, finetune=f"{root}/pre/{name}")
    write_run(f"{root}/runs/e", 10, identity(4), seed=4)
    rows = tool.main([f"{root}/runs", "--output", f"{root}/out/c.png"])
    assert [(row["seeds"], row["acc1"]) for row in rows] == [(2, 55), (1, 90), (1, 20), (1, 10)]
    assert rows[0]["finetune"] == f"{root}/pre/a and 1 more" and names_in(UPath(f"{root}/out")) == ["c.csv", "c.png"]


def test_runs_that_kept_no_identity_pool_where_the_path_of_their_weights_has_their_seed():
    for seed in (0, 1):
        write_run(f"gone/{seed}", seed=seed, finetune=f"/gone/seed={seed}/weights.pth")
        write_run(f"gone/other{seed}", seed=seed, finetune=f"/gone/v{seed}/weights.pth")
    assert compared("seeds", paths=["gone"]) == [(2,), (1,), (1,)]


def test_pretrainings_that_every_seed_used_are_each_a_row():
    for pretraining in (0, 1):
        for seed in (0, 1):
            write_run(f"runs/{pretraining}{seed}", 10 * pretraining + seed, seed=seed, finetune=f"pre{pretraining}")
    assert compared("finetune", "seeds", "acc1") == [("pre0", 2, 0.5), ("pre1", 2, 10.5)]


def test_a_run_that_names_itself_as_its_weights_is_still_compared():
    write_run("runs/a", finetune="runs/a/checkpoint-last.pth")
    assert compared("acc1") == [(50,)]


def test_runs_that_were_scored_on_different_images_are_never_pooled(capsys):
    write_run("runs/a", 10, seed=0)
    write_run("runs/b", 20, {"scored_on": "bbbb"}, seed=1)
    for seed, (acc1, cats) in enumerate([(30, 6), (40, 6), (50, 7)], 2):
        counts = {"per_class": {"cat": {"n": cats}, "dog": {"n": 13 - cats}}}
        write_run(f"runs/old{seed}", acc1, counts, seed=seed, old=True)
    write_run("runs/unreadable", 60, {"left_out": ["cat/1.png is empty"]}, seed=5)
    assert compared("seeds", "acc1") == [(1, 10), (1, 20), (2, 35), (1, 50), (1, 60)]
    assert "not scored on the same images" in capsys.readouterr().out


def test_runs_that_were_cut_short_or_failed_are_marked_and_enter_no_mean(capsys):
    write_run("runs/a", 80, seed=0, patience=2)
    write_run("runs/b", 90, {"stopped_by": "patience"}, seed=1, patience=2)
    write_run("runs/c", 10, {"stopped_by": "max_hours"}, seed=2, patience=2, max_hours=1.0)
    write_run("runs/d", None, seed=3, patience=2)
    write_run("runs/e", 99, seed=4, patience=2)  # its results are older than its failure
    put("runs/e/failure.json", json.dumps({"error": "the loss is nan", "diverged": True, "steps": 3}))
    put("runs/f/failure.json", json.dumps({"error": "out of memory", "diverged": False, "steps": 0}))
    assert compared("status", "seeds", "acc1") == [("finished", 2, 85), ("cut short by max_hours", 1, 10)]
    assert [(row["status"], row["acc1"]) for row in table()[2:]] == [
        ("unfinished", ""),
        ("diverged", ""),
        ("failed", ""),
    ]
    shown = capsys.readouterr().out
    assert "runs/e: the loss is nan" in shown and "cut short by max_hours" in shown and "99" not in shown


def test_evaluations_are_rows_that_pool_by_the_seed_which_trained_the_weights():
    for seed in (0, 1):
        write_run(f"runs/{seed}", 50 + seed, seed=seed)
        scored = {"checkpoint": f"runs/{seed}/checkpoint-best.pth", "scored_on": "test"}
        write_run(f"runs/{seed}/eval-1", 70 + seed, scored | identity(seed, str(seed), "x"), eval=True)
    for name in ("old-a", "old-b"):  # results without their config
        put(f"runs/{name}/results.json", json.dumps({"recipe": "finetune", "acc1": 30.0}))
    assert compared("eval", "seeds", "acc1") == [(False, 2, 50.5), (True, 2, 70.5), (None, 1, 30), (None, 1, 30)]
    assert [row["folder"] for row in table()] == ["", "", "runs/old-a", "runs/old-b"] and "epochs" not in table()[0]


def test_evaluations_differ_by_the_options_that_they_set_and_the_step_that_they_scored():
    write_run("run", epochs=3)
    for number, (steps, options) in enumerate([(6, {}), (9, {}), (9, {"crop_pct": 0.5})], 1):
        scored = {"checkpoint": "run/checkpoint-last.pth", "steps": steps}
        write_run(f"run/eval-{number}", number, scored, eval=True, epochs=50, **options)  # 50 is the default
    assert compared("acc1", "crop_pct", paths=["run"]) == [(50, None), (1, None), (2, None), (3, 0.5)]
    assert "epochs" not in table()[0]
    assert compared("crop_pct", paths=["run/eval-2", "run/eval-3"]) == [(None,), (0.5,)]


def test_every_number_that_a_run_reports_is_shown_and_drawn(curves, monkeypatch, capsys):
    write_run("runs/a", 50, {"knn": 7.0, "note": "x", "flag": True}, [{"train_koleo": 9.0}, {"train_koleo": 2.0}])
    write_run("runs/b", 50, {"knn": None}, [{"train_koleo": 9.0}, {"train_koleo": 4.0}], seed=1)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(shutil, "get_terminal_size", lambda: os.terminal_size((30, 24)))
    [row] = tool.main(["runs"])
    assert (row["knn"], row["train_koleo"]) == (7, 3) and row.keys().isdisjoint({"note", "flag"})
    *lines, _ = capsys.readouterr().out.splitlines()
    assert "7 (1 of 2)" in "".join(lines) and "3 ± 1.4" in "".join(lines) and max(map(len, lines)) <= 30
    assert "train_koleo" in curves[0][1]


def test_awkward_values_stay_text_in_the_table_and_the_picture(monkeypatch, capsys):
    monkeypatch.setattr(tool, "plot_curves", PLOT_CURVES)
    for index, path in enumerate(["=1+1", "caf\udce9\x1b[2J", "$猫_$" + "x" * 900]):
        write_run(f"runs/{index}", log=[{"train_loss": 1.0}], data_path=path)
    tool.main(["runs"])
    assert r"caf\xe9\x1b[2J" in capsys.readouterr().out and table()[0]["data_path"] == "'=1+1"
    assert max(Image.open("comparison.png").size) <= 600


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("config.yaml", "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "alias"),
        ("config.yaml", f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100_000}]", "line 2: no run writes an alias"),
        ("results.json", "[" * 100_000, "cannot read runs/a/results.json"),
        ("results.json", "[1]", "a run did not write it"),
        ("log.txt", '{"epoch": 0}\n{"epo', "cannot read runs/a/log.txt"),
        ("log.txt", "{}", "a line without an epoch"),
    ],
    ids=lambda text: text[:12],
)
def test_a_damaged_or_swollen_file_is_refused_at_once_by_name(file, text, message):
    write_run("runs/a")
    put(f"runs/a/{file}", text)
    started = time.process_time()
    with pytest.raises(UsageError, match=message):
        compared()
    assert time.process_time() - started < 2


def test_a_users_own_recipe_keeps_its_name_and_gets_none_of_our_options():
    for seed, workers in enumerate((0, 4)):
        write_run(f"runs/own{seed}", 40, {"recipe": "turns"}, seed=seed, turns=4, num_workers=workers)
    write_run("runs/ours", 50)
    write_run("runs/running", None, turns=2)
    assert compared("recipe", "seeds") == [("finetune", 1), ("turns", 2)]
    assert [row["recipe"] for row in table()] == ["finetune", "turns", "unknown"]
    assert "mixup" not in read_run(UPath("runs/own0")).options
