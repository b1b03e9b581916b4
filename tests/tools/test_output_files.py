"""What the tools may replace, and what they do with unreadable images and a full disk."""

import csv
import errno
import os
import resource
import shutil
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch
from support import command, train, write_photos
from upath import UPath

from util.cli import exit_with
from util.errors import UsageError
from util.outputs import written_by_us
from vision_recipes import api


@pytest.fixture(scope="module")
def runs(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for recipe in ("pretrain", "finetune", "segment", "biggan"):
        train(recipe, photos, folder / recipe, "--max_steps 1")
    return folder


@pytest.fixture
def data(tmp_path):
    write_photos(tmp_path / "data", {"red": 10, "blue": 10})
    return sorted(Path("data").rglob("*.png"))


def listing(files, name="list.csv"):
    Path(name).write_text("".join(f"{line}\n" for line in ["path", *files]))
    return name


def contents(folder="."):
    return {str(file): file.read_bytes() for file in UPath(folder).rglob("*") if file.is_file()}


TOOLS = {  # a call that writes into the folder `out`, and one of its files
    "predict": (
        lambda runs, out, **more: api.predict(runs / "finetune", "data", output=f"{out}/a.csv", **more),
        "a.csv",
    ),
    "masks": (lambda runs, out, **more: api.predict(runs / "segment", "data/red", output=out, **more), "003.png"),
    "embed": (lambda runs, out, **more: api.embed(runs / "pretrain", "data", output=f"{out}/a.npz", **more), "a.npz"),
    "visualize": (
        lambda runs, out, **more: api.visualize(runs / "pretrain", "data", output=f"{out}/a.png", **more),
        "a.png",
    ),
    "sheet": (lambda runs, out, **more: api.sample(runs / "biggan", num=2, output=f"{out}/a.png", **more), "a.png"),
    "samples": (lambda runs, out, **more: api.sample(runs / "biggan", num=2, output=out, **more), "000000-class0.png"),
    "export": (
        lambda runs, out, **more: api.export(runs / "finetune", out, format="safetensors", **more),
        "model.json",
    ),
    "contact sheet": (lambda runs, out, **more: api.check_data("data", output=f"{out}/a.png", **more), "a.png"),
    "manifest": (lambda runs, out, **more: api.check_data("data", manifest=f"{out}/a.csv", **more), "a.csv"),
}


@pytest.mark.parametrize("in_bucket", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_replaces_its_own_output_but_an_edited_one_only_with_overwrite(tool, in_bucket, runs, data, request):
    (call, name), out = TOOLS[tool], f"{request.getfixturevalue('s3').url}/out" if in_bucket else "out"
    call(runs, out)
    written = contents(out).keys()
    call(runs, out)
    assert contents(out).keys() == written and not any(UPath(file).name.startswith(".") for file in written)

    file = UPath(out) / name
    file.write_bytes(edited := file.read_bytes() + b"\n")
    before = contents(out)
    with pytest.raises(UsageError, match=f"{name} exists.*--overwrite"):
        call(runs, out)
    assert contents(out) == before
    call(runs, out, overwrite=True)
    assert file.read_bytes() != edited


def test_a_copy_of_an_output_and_another_commands_output_are_the_users(runs, data):
    api.predict(runs / "finetune", "data", output="p.csv")
    shutil.copy("p.csv", "kept.csv")
    api.check_data("data", manifest="labels.csv")
    assert written_by_us(".") == {"p.csv": "predict", "labels.csv": "check-data", "contact_sheet.png": "check-data"}
    for output in ("kept.csv", "labels.csv"):
        with pytest.raises(UsageError, match="`predict` did not write it"):
            api.predict(runs / "finetune", "data", output=output)


def test_an_output_beside_the_images_can_be_made_again(runs, data):
    for _ in range(2):
        assert len(api.predict(runs / "finetune", "data", output="data/p.csv")) == 20
        assert len(api.embed(runs / "finetune", "data", output="data/f.npz")) == 20


def test_no_input_is_replaced_even_with_overwrite(runs, data):
    table = listing(data[:10])
    Path("link.csv").symlink_to(table)
    Path("data/notes.csv").write_text("a,b\n")
    np.savez("images.npz", images=np.zeros((4, 16, 16, 3), np.uint8))
    api.export(runs / "finetune", "exported", format="safetensors")
    shutil.copytree(runs / "finetune", "run")
    calls = [
        lambda **more: api.predict("run", table, output="link.csv", **more),
        lambda **more: api.predict("run", "link.csv", output=f"data/../{table}", **more),
        lambda **more: api.predict("run", "data", output="data/notes.csv", **more),
        lambda **more: api.predict("run#model_ema", "data", output="run/predictions.csv", **more),
        lambda **more: api.predict(runs / "segment", table, output=data[0].parent, **more),
        lambda **more: api.embed("run", "images.npz", output="images.npz", **more),
        lambda **more: api.visualize(runs / "pretrain", table, output=data[5], **more),
        lambda **more: api.visualize(runs / "pretrain", "data", output="data/red/new.png", **more),
        lambda **more: api.check_data(table, output=data[5], **more),
        lambda **more: api.export("exported/model.safetensors", "exported", format="safetensors", **more),
        lambda **more: api.export("exported#model", "exported", format="safetensors", **more),
        lambda **more: api.export("run/checkpoint-last.pth", "run", format="timm", **more),
    ]
    before = contents()
    for call in calls:
        with pytest.raises(UsageError, match=r"the input|for the export alone"):
            call(overwrite=True)
    assert contents() == before


def test_overwrite_leaves_no_part_of_another_kind_of_export(runs):
    api.export(runs / "finetune", "out", format="safetensors")
    Path("out/README.md").write_text("mine")
    api.export(runs / "finetune", "out", format="timm", overwrite=True)
    fresh = api.export(runs / "finetune", "fresh", format="timm")
    assert {file.name for file in Path("out").iterdir()} == {"README.md", *(file.name for file in fresh.iterdir())}


@pytest.mark.parametrize(("output", "message"), [("p.csv", "--overwrite"), ("s3://mistyped/p.csv", "no bucket")])
def test_the_refusal_comes_before_any_image_is_run(output, message, runs, data, s3):
    Path("p.csv").write_text("mine")
    hook = torch.nn.modules.module.register_module_forward_hook(lambda module, *_: pytest.fail(f"ran {module}"))
    with hook, pytest.raises(UsageError, match=message):
        api.predict(runs / "finetune", "data", output=output)


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("tool", TOOLS)
def test_a_full_disk_is_one_line_and_leaves_the_earlier_output(tool, runs, data):
    TOOLS[tool][0](runs, "out")
    before = contents()
    line = f"^cannot write .*{os.strerror(errno.EFBIG)}. Make room.*$"
    with pytest.raises(OSError, match=line), files_of_at_most(40):
        TOOLS[tool][0](runs, "out")
    assert contents() == before


@pytest.mark.parametrize("broken", [[0, 1, 2, 3], [3, 4, 10, 19]])
def test_unreadable_images_keep_their_rows_and_count_against_the_limit(broken, runs, data):
    run, table = runs / "finetune", listing(data)
    features, rows = api.embed(run, table), api.predict(run, table)
    for index in broken:
        data[index].write_bytes(b"")
        features[index], rows[index] = np.nan, (rows[index][0], None, None)
    for tool, output in ((api.embed, "f.npz"), (api.predict, "p.csv")):
        with pytest.raises(UsageError, match=r"4 of the 20 images.*--max_unreadable 0.05"):
            tool(run, table, output=output)
        assert not Path(output).exists()

    np.testing.assert_allclose(api.embed(run, table, max_unreadable=0.2, batch_size=3), features, atol=1e-5)
    found = api.predict(run, table, output="p.csv", max_unreadable=0.2, batch_size=3)
    assert found == [pytest.approx(row, abs=1e-5) for row in rows]
    written = list(csv.reader(Path("p.csv").read_text().splitlines()))
    assert written == [["path", "label", "probability"], *([str(cell or "") for cell in row] for row in found)]
    masks = api.predict(runs / "segment", table, max_unreadable=0.2)
    assert [index for index, (_, mask) in enumerate(masks) if mask is None] == broken


def test_two_ranks_stream_the_rows_that_one_process_returns(runs, data):
    data[6].write_bytes(b"")
    expected = api.predict(runs / "finetune", "data")
    words = f"predict --checkpoint {runs}/finetune --input data --output p.csv --batch_size 3 --nproc 2 --device cpu"
    ended = command("-m", "vision_recipes", *words.split())
    assert ended.returncode == 0, ended.stderr
    _, *rows = csv.reader(Path("p.csv").read_text().splitlines())
    found = [(path, label or None, float(probability) if probability else None) for path, label, probability in rows]
    assert found == [pytest.approx(row, abs=1e-5) for row in expected]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_command_whose_printed_output_has_no_room_ends_with_one_line(capsys):
    with Path("/dev/full").open("w") as full, redirect_stdout(full), pytest.raises(SystemExit, match="1"):
        exit_with(lambda: print("done"))
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: cannot write the command's output: {os.strerror(errno.ENOSPC)}")


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_run_whose_events_have_no_room_ends_with_one_error(photos):
    with pytest.raises(OSError, match=r"^cannot write events: "), files_of_at_most(8000):
        train(
            "finetune",
            photos,
            "run",
            "--log_dir events --epochs 1 --batch_size 1 --mixup 0 --cutmix 0 --log_interval 1",
        )
