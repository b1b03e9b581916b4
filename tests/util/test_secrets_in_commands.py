"""A URL's query string is used to download, and is found nowhere afterwards."""

import sys
import traceback
from pathlib import Path

import pytest
from support import TEACHER, arguments, main, serving

from util.cli import exit_with
from vision_recipes import api

TOKEN = "MADEUP123"


def files_with_the_token():
    return [
        file for file in Path().rglob("*") if TOKEN in (file.read_text("latin-1") if file.is_file() else "") + file.name
    ]


def test_no_file_or_stream_holds_the_token_of_a_teacher_or_of_weights(photos, capfd, monkeypatch):
    pytest.importorskip("wandb")
    with serving(TEACHER.parent) as (address, requests):
        url = f"{address}/{TEACHER.name}?token={TOKEN}"
        words = arguments("distill", photos, "student", f"--teacher {url} --epochs 1 --wandb")
        monkeypatch.setattr(sys, "argv", ["main_distill.py", *words])
        main("distill", None)
        api.linprobe(photos, finetune=url, epochs=1, warmup_epochs=0, batch_size=8, output_dir="probe")
        api.export(url, "exported", format="safetensors")
        api.embed(url, photos / "val", output="features.npz")
    assert requests and all(TOKEN in path for path in requests)
    assert f"teacher: {address}/{TEACHER.name}\n" in Path("student/config.yaml").read_text()
    assert list(Path("student").rglob("*.wandb")) and not files_with_the_token()
    assert TOKEN not in "".join(capfd.readouterr())


def test_an_error_of_a_call_does_not_show_the_token(photos, tmp_path):
    with serving(tmp_path) as (address, _), pytest.raises(api.ModelError, match="absent") as raised:
        api.embed(f"{address}/absent.pth?token={TOKEN}", photos)
    assert TOKEN not in "".join(traceback.format_exception(raised.value))


def test_a_traceback_does_not_show_the_token(capsys):
    def faulty():
        print(f"reading https://me:{TOKEN}@host/a")
        raise KeyError(f"https://host/a?{TOKEN}")

    with pytest.raises(SystemExit, match="1"):
        exit_with(faulty)
    output, errors = capsys.readouterr()
    assert output == "reading https://host/a\n" and errors.endswith("KeyError: 'https://host/a'\n")
