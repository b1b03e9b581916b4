"""What runs and tools wrote into a folder of data is not read as data."""

import shutil
from pathlib import Path

import pytest
from layouts import opened
from support import main, train


def listed(path):
    splits = opened(path)
    return splits.class_names, splits.train.lasting_names(), splits.train.labels.tolist()


@pytest.mark.parametrize("output", ["data/runs/first", "data/red/run", "data"])
def test_a_runs_folder_is_neither_a_class_nor_images_even_in_a_copy(photos, output):
    shutil.copytree(Path(photos) / "train", "data")
    before = listed("data")
    train("finetune", "data", output, "--epochs 1 --warmup_epochs 0")
    assert listed("data") == listed(shutil.copytree("data", "copy")) == before
    assert any("written by a run" in reason for reason in opened("data").account.unused)


def test_the_outputs_of_tools_are_left_out_until_the_user_points_at_them(photos):
    shutil.copytree(Path(photos) / "train", "data")
    before = listed("data")
    train("finetune", "data", "run", "--max_steps 1")
    main("predict", "--checkpoint run --input data/red --output data/labels.csv")
    main("embed", "--checkpoint run --input data/red --output data/features.npz")
    main("export", "--checkpoint run --format timm --output data/export")
    main("check_data", f"--data_path {photos} --output data/sheets/overview.png")
    assert listed("data") == before
    assert len(opened("data/labels.csv").train) == len(list(Path("data/red").iterdir()))
    assert len(opened("data/sheets").train) == 1
