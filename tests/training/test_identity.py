"""A result belongs to the run that computed it: its options, weights, images and labels."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from layouts import write
from support import TINY_KEYWORDS, checkpoint, log_lines, main, train, write_photos

from data_pipeline import arrow, digests
from util.errors import RunError, UsageError
from vision_recipes import api

MORE = {"epochs": 1, "warmup_epochs": 0, "batch_size": 8, "data_path": "data", "finetune": "mae", "device": "cpu"}


@pytest.fixture
def data():
    write_photos(Path("data"), {"red": 12, "blue": 12})
    train("pretrain", "data", "mae", "--max_steps 1")
    return "data"


def other_weights():
    shutil.rmtree("mae")
    train("pretrain", "data", "mae", "--max_steps 1 --seed 1")


CHANGES = {
    "other weights": other_weights,
    "other images": lambda: write_photos(Path("data"), {"red": 1}, seed=5),
    "other labels": lambda: Path("data/red/000.png").rename("data/blue/moved.png"),
}


def files_of(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize("change", [*CHANGES, "lr", "seed", "batch_size"])
def test_resume_auto_refuses_another_run_and_the_named_folder_goes_on(change, data):
    train("finetune", data, "run", "--finetune mae --max_steps 1")
    flags, before = "--finetune mae " + ("" if change in CHANGES else f"--{change} 4"), files_of("run")
    CHANGES.get(change, tuple)()
    with pytest.raises(UsageError, match=f"run holds another run .{change}.*give --resume run$"):
        train("finetune", data, "run", f"{flags} --resume auto")
    assert files_of("run") == before
    assert train("finetune", data, "run", f"{flags} --resume run --max_steps 2")["steps"] == 2


@pytest.mark.parametrize("flags", ["--epochs 3", "--batch_size 4 --accum_iter 2", "--patience 5", "--data_path moved"])
def test_more_epochs_other_limits_and_moved_or_missing_files_are_the_same_run(flags, data):
    first = train("finetune", data, "run", "--finetune mae --max_steps 1")
    shutil.rmtree("mae"), shutil.copytree("data", "moved")
    results = train("finetune", data, "run", f"--finetune mae --resume auto {flags}")
    assert results["identity"] == first["identity"] and results["steps"] == (9 if "epochs" in flags else 6)


@pytest.mark.parametrize("how", ["--resume run", "--resume auto", "--resume alone.pth", "--resume run --config c.yaml"])
def test_resuming_starts_from_the_runs_own_options_whatever_else_is_named(how, data):
    train("finetune", data, "run", "--max_steps 1 --keep_last 1")
    shutil.copy("run/checkpoint-last.pth", "alone.pth"), write("c.yaml", "log_interval: 3")
    before, folder = checkpoint("run")["args"], "on" if "alone" in how else "run"
    main("finetune", f"{how} --data_path data --output_dir {folder} --device cpu")
    changed = {name for name, value in checkpoint(folder)["args"].items() if value != before[name]}
    assert changed <= {"resume", "max_steps", "output_dir", "log_interval"}


def test_a_finished_run_takes_no_new_options_and_a_failed_resume_leaves_no_old_results(data):
    train("pretrain", data, "done")
    before = files_of("done")
    with pytest.raises(UsageError, match=r"no step left to take with lr 0.003 -> 0.5"):
        train("pretrain", data, "done", "--resume done --lr 0.5")
    assert files_of("done") == before
    with pytest.raises(RunError):
        train("pretrain", data, "mae", "--resume mae --lr 1e30")
    assert json.loads(Path("mae/failure.json").read_text())["diverged"] and not Path("mae/results.json").exists()


def test_a_run_that_goes_on_under_other_options_keeps_no_old_best_and_is_pooled_with_no_other(data):
    train("linprobe", data, "a", "--epochs 2 --lr 0.1 --best_metric loss")
    changed = train("linprobe", data, "a", "--resume a --epochs 3 --lr 1000")
    assert changed["best"]["epoch"] == 2 and changed["loss"] > log_lines("a")[1]["loss"]
    train("linprobe", data, "b", "--epochs 3 --lr 1000 --best_metric loss --seed 1")
    assert [row["changed"] for row in api.compare(["a", "b"])] == ["on resuming", None]


def test_resume_auto_without_a_folder_passes_over_another_run_in_output_dir(data):
    api.finetune(data, output_dir="output_dir", **TINY_KEYWORDS["finetune"])
    assert api.finetune(data, resume="auto", seed=3, **TINY_KEYWORDS["finetune"])["output_dir"] != "output_dir"
    assert api.finetune(data, resume="auto", **TINY_KEYWORDS["finetune"])["output_dir"] == "output_dir"


@pytest.mark.parametrize("change", CHANGES)
def test_sweep_and_compare_notice(change, data):
    write("s.yaml", json.dumps({"recipe": "finetune", "options": MORE, "output_dir": "s"}))
    assert api.sweep("s.yaml") == api.sweep("s.yaml")
    CHANGES[change]()
    with pytest.raises(UsageError, match=change):
        api.sweep("s.yaml")
    api.sweep("s.yaml", output_dir="new")
    assert len(api.compare(["s", "new"])) == 2


def test_a_files_digest_is_kept_until_the_file_changes_even_if_its_size_and_date_do_not(monkeypatch):
    def found():
        return digests.file_digests("files", arrow.paths(["a", "b"]), Path("cache")).tolist()

    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    write("files/a", "one"), write("files/b", "two")
    time.sleep(0.05)
    assert found() == [digests.digest(b"one\n"), digests.digest(b"two\n")]
    with monkeypatch.context() as patch:
        patch.setattr(digests, "_of_file", None)
        assert found()[0] == digests.digest(b"one\n")
    status = Path("files/a").stat()
    os.utime(write("files/a", "two"), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert found() == [digests.digest(b"two\n")] * 2
    [kept] = Path("cache").rglob("*.arrow")
    kept.write_bytes(kept.read_bytes()[:-20])
    assert found() == [digests.digest(b"two\n")] * 2
