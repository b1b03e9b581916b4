"""A reported metric is of images that the model was never trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import checkpoint, main, train, write_photos

from training.data import open_data
from util.errors import RunError, UsageError

SPLIT = "--val_share 0.25 --split_seed 7"


@pytest.fixture
def data():
    write_photos(Path("data"), {"red": 12, "green": 12, "blue": 12})
    return Path("data")


@pytest.fixture
def opened(monkeypatch):
    """The (training, held-out) files of each run, as its loaders got them."""
    seen = []

    def watched(*arguments, **keywords):
        splits = open_data(*arguments, **keywords)
        sets = (splits.train, splits.val)
        seen.append([{"/".join(Path(s.name(index)).parts[-2:]) for index in range(len(s))} for s in sets])
        return splits

    for script in ("main_pretrain", "main_finetune", "main_linprobe", "main_cifar"):
        monkeypatch.setattr(f"{script}.open_data", watched)
    return seen


def listed(folder="run"):
    return set((Path(folder) / "held_out.txt").read_text().splitlines())


def as_left_by_a_run_without_a_record(folder):
    (folder / "held_out.txt").unlink()
    content = checkpoint(folder)
    del content["data"]
    content["format_version"], content["progress"]["figures"] = 1, content["progress"].pop("metrics")
    torch.save(content, folder / "checkpoint-last.pth")


@pytest.mark.parametrize("seed", range(3))
def test_moving_adding_and_removing_files_changes_no_other_images_side(seed, data, opened):
    train("linprobe", data, "run", f"{SPLIT} --max_steps 1")
    assert listed() == opened[0][1] and len(listed()) == 9
    moved, removed = np.random.default_rng(seed).choice(sorted(data.glob("[rg]*/*")), 2, replace=False)
    moved.rename(data / "blue" / "moved.png")
    shutil.move(removed, "elsewhere.png")
    shutil.copy("elsewhere.png", data / "red" / "!new.png")
    train("linprobe", data, "run", f"{SPLIT} --resume auto")
    gone = {str(file.relative_to(data)) for file in (moved, removed)}
    assert opened[1] == [opened[0][0] - gone | {"blue/moved.png", "red/!new.png"}, opened[0][1] - gone]


@pytest.mark.parametrize("weights", ["--resume run", "--resume run/checkpoint-best.pth", "--finetune run"])
def test_scoring_the_runs_own_data_keeps_its_split_however_the_path_is_spelled(weights, data, opened):
    trained = train("linprobe", data, "run", f"{SPLIT} --epochs 1")
    scored = main("linprobe", f"--eval {weights} --data_path {data.resolve()}/ --precision fp32")
    assert opened[1][1] == opened[0][1]
    assert (scored["loss"], scored["scored_on"]) == (pytest.approx(trained["loss"]), trained["scored_on"])


def test_a_run_without_a_record_keeps_its_split_and_lists_it_from_then_on(data, opened):
    train("pretrain", data, "run", f"{SPLIT} --max_steps 1")
    as_left_by_a_run_without_a_record(Path("run"))
    main("pretrain", f"--eval --resume run --data_path {data}")
    train("pretrain", data, "run", f"{SPLIT} --resume auto --val_images 4 --max_steps 2")
    assert opened[0] == opened[1] == opened[2] and listed() == opened[0][1]


def test_a_checkpoint_without_its_list_is_scored_only_while_the_split_can_be_drawn_again(data, opened):
    train("linprobe", data, "run", f"{SPLIT} --max_steps 1")
    shutil.copy("run/checkpoint-last.pth", "alone.pth")
    main("linprobe", f"--eval --resume alone.pth --data_path {data}")
    assert opened[1] == opened[0]
    (data / "blue" / "000.png").rename(data / "red" / "moved.png")
    with pytest.raises(UsageError, match=r"held_out\.txt is not beside it"):
        main("linprobe", f"--eval --resume alone.pth --data_path {data}")


def test_a_checkpoint_beside_another_runs_list_keeps_its_own_split(data, opened):
    train("linprobe", data, "run", f"{SPLIT} --max_steps 1")
    train("linprobe", data, "other", "--max_steps 1")
    shutil.copy("run/checkpoint-last.pth", "other/copied.pth")
    main("linprobe", f"--eval --resume other/copied.pth --data_path {data}")
    assert opened[2] == opened[0] != opened[1]


def test_a_classifier_that_is_trained_further_keeps_its_split_on_its_own_images_alone(data, opened):
    train("linprobe", data, "run", f"{SPLIT} --max_steps 1")
    shutil.copytree(data, "copy")
    write_photos(Path("namesake"), {"red": 12, "green": 12, "blue": 12}, seed=5)
    for path in (data, "copy", "namesake"):
        train("linprobe", path, f"on_{path}", "--finetune run --split_seed 1 --max_steps 1")
    assert opened[0] == opened[1] == opened[2] and len(opened[3][1]) == 4


def test_rows_that_shift_under_a_kept_split_are_warned_of_at_every_start(capsys):
    images, labels = np.arange(20, dtype=np.uint8).repeat(256).reshape(20, 16, 16) * 10, np.arange(20) % 2
    np.savez("set.npz", images=images[:-1], labels=labels[:-1])
    train("linprobe", "set.npz", "run", f"{SPLIT} --max_steps 1")
    for steps, rows, is_shifted in ((2, slice(None), False), (3, slice(1, None), True), (4, slice(1, None), True)):
        np.savez("set.npz", images=images[rows], labels=labels[rows])
        train("linprobe", "set.npz", "run", f"{SPLIT} --resume auto --max_steps {steps}")
        assert ("were renumbered" in capsys.readouterr().err) == is_shifted


def test_images_that_were_trained_on_cannot_be_held_out_afterwards(photos, capsys):
    train("linprobe", photos, "run", "--max_steps 1")
    with pytest.raises(UsageError, match="was trained on all"):
        main("linprobe", "--eval --resume run --hold_out")
    train("linprobe", photos, "further", "--finetune run --hold_out --max_steps 1")
    assert "was trained on all" in capsys.readouterr().err


def test_pretraining_holds_out_no_more_than_it_scores_and_only_what_fine_tuning_will(data, opened):
    assert train("pretrain", data, "run", f"{SPLIT} --val_images 4 --max_steps 1")["n"] == 4
    train("finetune", data, "tuned", f"{SPLIT} --max_steps 1")
    assert len(opened[0][0]) == 32 and listed() < listed("tuned")


def test_other_data_is_scored_whole_with_classes_matched_by_name(photos):
    trained = train("cifar", photos, "run", "--epochs 4")
    before = Path("run/results.json").read_text()

    def scored(path):
        return main("cifar", f"--eval --resume auto --output_dir run --data_path {path} --precision fp32")

    assert (scored(photos / "val")["n"], scored(photos / "train")["n"]) == (13, 48) and trained["acc1"] == 100
    shutil.copytree(photos / "val" / "red", "some/red")
    shutil.copytree(photos / "val" / "green", "some/green")
    assert scored("some").items() >= {"n": 8, "acc1": 100}.items()
    shutil.copytree(photos / "train", "untested/train")
    with pytest.raises(UsageError, match="no held-out split to score"):
        scored("untested")
    Path("some/red").rename("some/reed")
    with pytest.raises(UsageError, match=r'has "reed", which it lacks\. Did you mean "red"'):
        scored("some")
    assert Path("run/results.json").read_text() == before
    assert [json.loads(file.read_text())["n"] for file in sorted(Path("run").glob("eval-*/results.json"))] == [
        13,
        48,
        8,
    ]


def test_numbered_classes_from_a_table_match_folders_in_another_order(capsys):
    write_photos(Path("numbered"), {str(number): 5 for number in range(12)})
    rows = [f"{file},{file.parent.name}\n" for file in sorted(Path("numbered").glob("*/*"))]
    Path("numbered.csv").write_text("path,label\n" + "".join(rows))
    train("linprobe", "numbered.csv", "run", "--epochs 1")
    shutil.copytree("numbered", "copy")
    shutil.copy("numbered.csv", "copy.csv")
    folders, table = (main("linprobe", f"--eval --resume run --data_path {path}") for path in ("copy", "copy.csv"))
    assert folders["n"] == 60 and folders["loss"] == pytest.approx(table["loss"])
    assert "If they are a copy, most were trained on" in capsys.readouterr().err


def test_the_same_names_with_other_pixels_are_other_images(data):
    first = train("linprobe", data, "a", "--max_steps 1")["scored_on"]
    assert train("cifar", data, "b", "--max_steps 1 --seed 1")["scored_on"] == first
    write_photos(data, {"red": 12, "green": 12, "blue": 12}, seed=5)
    assert train("linprobe", data, "c", "--max_steps 1")["scored_on"] != first


def test_a_failed_resume_never_leaves_old_results_under_its_options(photos):
    train("pretrain", photos, "run", "--max_steps 2")
    with pytest.raises(UsageError):
        train("pretrain", photos, "run", "--resume auto --depth 3")
    assert Path("run/results.json").exists() and "depth: 2" in Path("run/config.yaml").read_text()
    with pytest.raises(RunError):
        train("pretrain", photos, "run", "--resume auto --lr 1e30")
    assert json.loads(Path("run/failure.json").read_text())["diverged"] and not Path("run/results.json").exists()
    train("pretrain", photos, "run", "--resume auto")
    assert Path("run/results.json").exists() and not Path("run/failure.json").exists()


def test_the_classes_are_listed_and_doubtful_ones_and_useless_models_warned_of(photos, capsys):
    write_photos(Path("data"), {"cat": 20, "Unsorted_2024": 4})
    train("linprobe", "data", "run", "--val_share 0.25 --lr 0")
    shown = capsys.readouterr()
    assert "classes, from folder names: Unsorted_2024 3, cat 15\n" in shown.out
    assert '"Unsorted_2024" is trained on' in shown.err and "no better than always guessing" in shown.err
    train("cifar", photos, "good", "--epochs 4")
    assert not capsys.readouterr().err
