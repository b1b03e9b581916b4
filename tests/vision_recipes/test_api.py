"""The calls of `vision_recipes.api`: their keywords, their results, and what they leave behind."""

import inspect
import json
import os
import random
import re
import shutil
import signal
import sys
import threading
import typing
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, TINY_KEYWORDS, assert_same_run, checkpoint, in_processes, installed, log_lines, train

import main_pretrain
import vision_recipes
from util import misc
from util.config import parse_options
from util.launch import launch
from vision_recipes import _keywords, api, keywords

MAE = TINY_KEYWORDS["pretrain"]


def files():
    return sorted(path.name for path in Path().iterdir())


def test_keywords_train_the_run_that_flags_do_and_on_epoch_gets_its_log(photos):
    train("pretrain", photos, "flags", "--input_size 8 16 --no_flip --max_steps 9")
    lines = []
    given = {"input_size": (8, np.int64(16)), "flip": False, "max_steps": 9, "clip_grad": None, "resume": True}
    results = api.pretrain(photos, output_dir=Path("call"), on_epoch=lines.append, **MAE, **given)
    assert_same_run("call", "flags")
    assert results == json.loads(Path("call/results.json").read_text())
    assert lines == log_lines("call") and "train_grad_norm" in lines[0] and lines[1]["partial"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"epocs": 2}, 'Did you mean "epochs"'),
        ({"help": True}, 'unknown option "help"'),
        ({"print_config": True}, "unknown option"),
        ({"epochs": 2.5}, "whole number"),
        ({"epochs": None}, "needs a value"),
        ({"epochs": True}, "cannot be True"),
        ({"epochs": (1, 2)}, "takes one value"),
        ({"lr": -1e-3}, "must be"),
        ({"model": torch.nn.Identity()}, "cannot be a Identity"),
        ({"config": "quikstart"}, 'Did you mean "quickstart"'),
        ({"on_epoch": "print"}, "is a function"),
        ({"data": "a", "data_path": "b"}, "given twice"),
        ({"data": [np.zeros((4, 4))], "dataset": "cifar10"}, "leave one out"),
    ],
)
def test_a_bad_keyword_raises_before_anything_is_written(given, message):
    with pytest.raises(api.UsageError, match=message):
        api.pretrain(**given)
    assert not files()


def test_a_call_reads_no_command_line_and_stores_nothing_of_the_call(photos, monkeypatch):
    monkeypatch.setattr("argparse.ArgumentParser.parse_known_args", lambda *_: pytest.fail("a command line was read"))
    api.pretrain(photos, output_dir="run", max_steps=1, on_epoch=lambda line: None, **MAE)
    assert "python_call" not in checkpoint("run")["args"] and "python_call" not in Path("run/config.yaml").read_text()
    assert api.embed("run", photos / "val").shape == (13, 16)
    with pytest.raises(api.UsageError, match="checkpoint needs a value"):
        api.embed(None, photos)


def test_a_users_main_gets_keywords_beside_flags_of_its_own_and_a_run_inside_on_epoch_is_not_reported(photos):
    def main(argv):
        return launch(main_pretrain.pretrain, parse_options(main_pretrain.PretrainOptions, [*argv, "--seed=7"], "mae"))

    def on_epoch(line):
        lines.append(line)
        train("pretrain", photos, "inner", "--max_steps 1")

    lines = []
    api.run(main, photos, output_dir="run", max_steps=2, on_epoch=on_epoch, **MAE)
    assert lines == log_lines("run") and (checkpoint("run")["args"]["seed"], checkpoint("run")["step"]) == (7, 2)


def test_an_error_in_on_epoch_reaches_the_caller_and_the_epoch_is_saved(photos, monkeypatch):
    monkeypatch.setattr("training.saving.SAVING_SHARE", 0)
    with pytest.raises(ZeroDivisionError):
        api.pretrain(photos, output_dir="run", ckpt_interval=5, on_epoch=lambda line: 1 / 0, **MAE)
    assert checkpoint("run")["step"] == 6


def process_state():
    return {
        "threads": threading.enumerate(),
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "random": [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()],
        "environment": dict(os.environ),
        "others": [sys.stdout, sys.stderr, warnings.filters[:], dict(misc.XLA_CFG), torch.is_grad_enabled()],
    }


def test_calls_leave_the_process_as_found_and_give_the_same_run_from_threads(photos):
    def call(folder):
        api.finetune(photos, output_dir=folder, max_steps=2, **TINY_KEYWORDS["finetune"])

    with torch.no_grad():
        before = process_state()
        call("main")
        assert process_state() == before
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(call, ["one", "two"]))
    assert_same_run("one", "main")
    assert_same_run("two", "main")


def eager_around_xla(photos):
    torch.ones((), requires_grad=True).backward()  # before torch_xla is loaded
    before = process_state()
    with ThreadPoolExecutor(1) as pool:
        on_xla = pool.submit(api.pretrain, photos, xla=True, max_steps=1, **MAE).result()
    assert process_state()["environment"] == before["environment"] and not misc.XLA_CFG["is_xla"]
    return on_xla, api.pretrain(photos, max_steps=1, **MAE)


@pytest.mark.xla
@pytest.mark.processes
def test_a_call_on_xla_works_after_eager_training_and_the_next_is_eager(photos):
    [ended] = in_processes(eager_around_xla, photos)
    on_xla, eager = ended.value
    assert on_xla["xla_compiles"] and "XLA" in on_xla["hardware"] and "XLA" not in eager["hardware"]
    assert on_xla["val_loss"] == pytest.approx(eager["val_loss"], rel=1e-3)


CELLS = """
import os, sys, torch, models, util
from vision_recipes import api
print("the cells run")

class Noise(torch.utils.data.Dataset):
    def __init__(self, make): self.make = make
    def __len__(self): return 20
    def __getitem__(self, index): return self.make(index)

@api.register_target("mean")
def mean(imgs, size):
    return torch.nn.functional.avg_pool2d(imgs, size).flatten(2).transpose(1, 2)

def note(line):
    seen.append((os.getpid(), line))
    if line["epoch"] == 1:
        raise KeyError("enough")

data, seen = Noise(lambda index: torch.randint(10 * index + 9, (3, 8, 8), dtype=torch.uint8)), []
options = OPTIONS | dict(target="mean", epochs=10_000, batch_size=None, effective_batch_size=6)
try:
    api.pretrain(data, nproc=2, output_dir="two", on_epoch=note, **options)
except KeyError:
    api.pretrain(data, max_steps=6, output_dir="one", **options)
assert {pid for pid, _ in seen} == {os.getpid()} and models.OWN and util.OWN and "training" not in sys.modules
open("seen.json", "w").write(__import__("json").dumps([line for _, line in seen]))
"""


@pytest.mark.processes
def test_two_ranks_train_what_a_notebooks_cells_define_on_the_wheel_beside_its_own_models_and_util(wheel):
    for name in ("models", "util"):
        Path(f"{name}.py").write_text("OWN = True\n")
    Path("cells.py").write_text(CELLS.replace("OPTIONS", repr(MAE)))  # with no guard, and so it must not run again
    done = installed(wheel, "cells.py")
    assert done.returncode == 0 and done.stdout.count("the cells run") == 1, done.stdout + done.stderr
    seen = json.loads(Path("seen.json").read_text())
    assert seen == log_lines("two")[:2] and checkpoint("two")["step"] >= 6
    assert seen == [pytest.approx(line, rel=1e-3) for line in log_lines("one")]


def test_the_manuals_code_runs_and_tools_return_what_they_would_write(photos):
    shutil.copytree(photos, "photos")
    cells = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(code, cells)
    assert cells["name"] == "photos/val/blue/000.png" and cells["means"]["loss"] > 0
    before = files()
    assert api.visualize("mae", cells["val"], num=2).width > 16 and files() == before
    api.embed("mae", "photos/val", output="features.npz")
    np.testing.assert_array_equal(cells["features"], np.load("features.npz")["features"])
    assert cells["features"].shape == (13, 96)
    assert len(api.compare([Path("probe")])) == 1
    assert (api.export("probe", "exported", format="safetensors") / "model.safetensors").is_file()
    assert api.check_data(cells["train"], val_data=cells["val"])["splits"] == api.check_data("photos")["splits"]


def test_a_biggan_trains_on_a_dataset_and_is_sampled_into_memory():
    data = [(np.full((32, 32, 3), 8 * index, np.uint8), "ab"[index % 2]) for index in range(16)]
    api.biggan(data, output_dir="gan", max_steps=1, **TINY_KEYWORDS["biggan"])
    drawn = api.sample("gan", num=3, classes="b")
    assert drawn["images"].shape == (3, 32, 32, 3) and drawn["labels"].tolist() == [1, 1, 1]
    assert files() == ["gan"]


def test_every_command_has_a_call_whose_keywords_editors_and_help_can_show():
    assert _keywords.FILE.read_text() == _keywords.source(), "run: python -m vision_recipes._keywords"
    for name in (*vision_recipes.RECIPES, *vision_recipes.TOOLS):
        function = getattr(api, name)
        [typed] = typing.get_args(typing.get_type_hints(function)["options"])
        shown = inspect.signature(function).parameters.keys() - function.__annotations__.keys()
        assert name in api.__all__ and typed.__annotations__.keys() == shown
    assert keywords.Pretrain.__annotations__["epochs"] is int
    assert inspect.signature(api.embed).parameters["batch_size"].default == 64
