"""A reported metric is of images that the model was never trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from compatibility import make
from layouts import write
from PIL import Image
from scipy import stats
from support import ROOT, TINY_KEYWORDS, checkpoint, log_lines, main, train, write_photos
from torchvision import transforms
from torchvision.datasets import ImageFolder

from training.data import open_data
from util.errors import UsageError
from vision_recipes import api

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

    for script in ("main_pretrain", "main_finetune", "main_linprobe", "main_cifar", "main_distill"):
        monkeypatch.setattr(f"{script}.open_data", watched)
    return seen


def listed(folder="run"):
    return set((Path(folder) / "held_out.txt").read_text().splitlines())


@pytest.mark.parametrize("weights", ["--resume run", "--resume run/checkpoint-best.pth", "--finetune run"])
def test_scoring_the_runs_own_data_keeps_its_split_however_the_path_is_spelled(weights, data, opened):
    trained = train("linprobe", data, "run", f"{SPLIT} --epochs 1")
    scored = main("linprobe", f"--eval {weights} --data_path {data.resolve()}/ --precision fp32")
    assert opened[1][1] == opened[0][1]
    assert (scored["loss"], scored["scored_on"]) == (pytest.approx(trained["loss"]), trained["scored_on"])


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
    write_photos(Path("untested/train"), {"red": 2, "green": 2}, seed=9)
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


def test_numbered_classes_from_a_table_match_folders_in_another_order():
    write_photos(Path("numbered"), {str(number): 5 for number in range(12)})
    rows = [f"{file},{file.parent.name}\n" for file in sorted(Path("numbered").glob("*/*"))]
    Path("numbered.csv").write_text("path,label\n" + "".join(rows))
    train("linprobe", "numbered.csv", "run", "--epochs 1")
    shutil.copytree("numbered", "copy")
    shutil.copy("numbered.csv", "copy.csv")
    folders, table = (main("linprobe", f"--eval --resume run --data_path {path}") for path in ("copy", "copy.csv"))
    assert folders["n"] == len(listed()) and folders["loss"] == pytest.approx(table["loss"])


def test_the_same_names_with_other_pixels_are_other_images(data):
    first = train("linprobe", data, "a", "--max_steps 1")["scored_on"]
    assert train("cifar", data, "b", "--max_steps 1 --seed 1")["scored_on"] == first
    write_photos(data, {"red": 12, "green": 12, "blue": 12}, seed=5)
    assert train("linprobe", data, "c", "--max_steps 1")["scored_on"] != first


def test_the_classes_are_listed_doubtful_ones_refused_and_useless_models_warned_of(photos, capsys):
    write_photos(Path("data"), {"cat": 20, "Unsorted_2024": 4})
    with pytest.raises(UsageError, match=r'"Unsorted_2024" .* no label.*--lenient_data'):
        train("linprobe", "data", "run")
    train("linprobe", "data", "run", "--val_share 0.25 --lr 0 --lenient_data")
    shown = capsys.readouterr()
    assert "classes, from folder names: Unsorted_2024 3, cat 15\n" in shown.out
    assert "no better than always guessing" in shown.err
    train("cifar", photos, "good", "--epochs 4")
    assert not capsys.readouterr().err


# An image is known by its content

CLASSIFIER = TINY_KEYWORDS["finetune"] | {"max_steps": 1, "val_share": 0.25}


def contents(names, root="data"):
    return {Path(root, name).read_bytes() for name in names}


def noise(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 8, 8, 3), np.uint8)


@pytest.mark.parametrize("seed", range(3))
def test_moving_adding_and_removing_files_changes_no_other_images_side(seed, data, opened):
    train("linprobe", data, "run", f"{SPLIT} --max_steps 1")
    before = [contents(side) for side in opened[0]]
    moved, removed = np.random.default_rng(seed).choice(sorted(data.glob("[rg]*/*")), 2, replace=False)
    moved.rename(data / "blue" / "moved.png")
    gone = {removed.read_bytes()}
    Image.fromarray(noise(1)[0]).resize((16, 16)).save(removed)
    train("linprobe", data, "run", f"{SPLIT} --resume run")
    assert [contents(side) for side in opened[1]] == [before[0] - gone | {removed.read_bytes()}, before[1] - gone]
    assert listed() == opened[1][1]


def test_a_new_split_depends_on_neither_order_nor_names_nor_the_container(data, opened):
    train("linprobe", data, "run", f"{SPLIT} --max_steps 1")
    files = np.random.default_rng(0).permutation(sorted(data.glob("*/*")))
    Path("flat").mkdir()
    rows = [f"{shutil.copy(file, f'flat/{n}.png')},{file.parent.name}" for n, file in enumerate(files)]
    train("linprobe", write("t.csv", "path,label", *rows), "table", f"{SPLIT} --max_steps 1")
    api.finetune(ImageFolder(data, transforms.RandomCrop(8)), output_dir="dataset", split_seed=7, **CLASSIFIER)
    assert contents(listed("table"), ".") == contents(listed()) == contents(listed("dataset"))


@pytest.mark.parametrize("form", ["npz", "items"])
def test_a_row_put_in_front_changes_no_score(form):
    def data(images, labels):
        np.savez("d.npz", images=images, labels=labels)
        return "d.npz" if form == "npz" else list(zip(map(transforms.ToTensor(), images), labels, strict=True))

    images, labels = noise(41), np.arange(41) % 2
    honest = api.finetune(data(images[1:], labels[1:]), output_dir="run", **CLASSIFIER)
    again = api.finetune(data(images, labels), resume="run", eval=True, precision="fp32")
    assert (again["n"], again["loss"]) == (10, pytest.approx(honest["loss"]))


def test_copies_stay_on_one_side_of_a_made_split(data, opened):
    for file in list(data.glob("*/*")):
        shutil.copy(file, file.with_stem(f"copy of {file.stem}"))
    train("linprobe", data, "run", f"{SPLIT} --max_steps 1")
    assert contents(opened[0][0]).isdisjoint(contents(opened[0][1])) and len(opened[0][1]) == 18


def test_copies_of_held_out_images_leave_training_and_are_counted(photos, opened, capsys):
    shutil.copytree(photos, "data")
    shutil.copy("data/val/red/000.png", "data/train/red/leak.png")
    assert train("linprobe", "data", "run", "--max_steps 1")["n"] == 13
    assert "red/leak.png" not in opened[0][0] and "not used: 1 (training images" in capsys.readouterr().out
    with pytest.raises(UsageError, match="--score_training_images"):
        train("linprobe", "data/val", "same", "--max_steps 1 --val_data data/val")
    same = train("linprobe", "data/val", "same", "--max_steps 1 --val_data data/val --score_training_images")
    assert same["n"] == same["seen_with_labels"] == 13


# From weights to weights

PATHS = {
    "fine-tuning": lambda: train("finetune", "data", "middle", "--finetune first --max_steps 1"),
    "a student": lambda: train("distill", "data", "middle", "--teacher first --max_steps 1"),
    **{
        f"a {format} export": lambda format=format: api.export("first", "middle", format=format)
        for format in ("timm", "transformers", "safetensors")
    },
}


@pytest.mark.parametrize("path", PATHS)
def test_learnt_images_are_never_scored_after_any_path_from_weights_to_weights(path, data, opened):
    train("finetune", data, "first", f"{SPLIT} --cls_token --max_steps 1")
    write_photos(data / "blue", {"new": 12}, seed=3)
    PATHS[path]()
    shutil.rmtree("first"), data.rename("moved")
    results = train("linprobe", "moved", "last", "--finetune middle --split_seed 1 --max_steps 1")
    assert opened[-1][1] >= opened[0][1] and opened[-1][1].isdisjoint(opened[0][0])
    assert results["seen_with_labels"] == 0


def test_pretrainings_split_is_kept_under_another_task_unless_another_is_asked_for(data, opened):
    train("pretrain", data, "mae", f"{SPLIT} --max_steps 1")
    write("t.csv", "path,age", *(f"{file},{n / 7}" for n, file in enumerate(data.glob("*/*"))))
    kept = train("linprobe", "t.csv", "kept", "--finetune mae --task regression --max_steps 1")
    other = train("linprobe", data, "other", "--finetune mae --val_share 0.5 --max_steps 1")
    assert opened[1] == opened[0] and kept["seen_without_labels"] == 0
    assert other["n"] == 18 and other["seen_without_labels"] == len(opened[2][1] & opened[0][0]) > 0
    train("cifar", "t.csv", "control", "--split_from mae --task regression --optimizer adamw --max_steps 1")
    assert opened[3] == opened[0]


def test_images_that_were_learnt_cannot_be_held_out_afterwards(photos):
    train("linprobe", photos, "run", "--max_steps 1")
    with pytest.raises(UsageError, match="trained on all"):
        main("linprobe", "--eval --resume run --hold_out")
    with pytest.raises(UsageError, match="trained on all"):
        train("linprobe", photos, "further", "--finetune run --hold_out --max_steps 1")


def test_scoring_leaves_out_learnt_images_unless_they_are_asked_for(photos):
    train("linprobe", photos, "run", "--max_steps 1")
    api.export("run", "out", format="safetensors")
    shutil.copytree(photos / "val", "mixed"), shutil.copytree(photos / "train/red", "mixed/red/old")
    shutil.copytree(photos / "train", "copy")
    assert api.linprobe("mixed", finetune="out", eval=True)["n"] == 13
    with pytest.raises(UsageError, match="--score_training_images"):
        api.linprobe("copy", finetune="out", eval=True)
    asked = api.linprobe("mixed", finetune="out", eval=True, score_training_images=True)
    assert (asked["n"], asked["seen_with_labels"]) == (29, 16)
    Path("out/training_record.npz").unlink()
    assert api.linprobe("mixed", finetune="out", eval=True)["n"] == 29


def test_a_dataset_under_another_transform_is_not_taken_for_new_images():
    items = list(zip(noise(20), [0, 1] * 10, strict=True))
    api.finetune(items, output_dir="run", **CLASSIFIER)
    with pytest.raises(UsageError, match="same transform"):
        api.finetune([(image // 2, label) for image, label in items], finetune="run", eval=True)


def test_a_model_is_scored_on_the_column_that_it_learnt(photos):
    def table(name, split, header):
        files = enumerate(sorted((photos / split).glob("*/*")))
        return write(name, header, *(f"{file},{n % 2},{n // 2 % 2}" for n, file in files))

    train("linprobe", table("train.csv", "train", "path,hat,label"), "run", "--label_column hat --max_steps 1")
    scored = api.linprobe(table("new.csv", "val", "path,hat,label"), finetune="run", eval=True, output_dir="e")
    assert list(pd.read_csv("e/predictions.csv")["truth"]) == [n % 2 for n in range(scored["n"])]
    with pytest.raises(UsageError, match='learnt "hat", not "label"'):
        api.linprobe("new.csv", finetune="run", eval=True, label_column="label")
    pd.read_csv("new.csv").drop(columns="hat").rename(columns={"label": "scarf"}).to_csv("other.csv", index=False)
    with pytest.raises(UsageError, match=r"learnt hat.*give --label_column scarf"):
        api.linprobe("other.csv", finetune="run", eval=True)
    assert api.linprobe("other.csv", finetune="run", eval=True, label_column="scarf")["n"] == 13


# Checkpoints that know their split by its names


@pytest.fixture
def released():
    make.write_data()
    return Path(shutil.copytree(ROOT / "tests/compatibility/v1_folders/linprobe", "run"))


def test_a_released_run_keeps_its_split_in_a_copy_without_its_list_and_in_its_children(released, opened):
    expected = listed()
    shutil.copy("run/checkpoint-last.pth", "alone.pth"), shutil.copytree("photos", "copy")
    main("linprobe", "--eval --resume alone.pth --data_path photos")
    main("linprobe", "--eval --resume run --data_path copy")
    train("linprobe", "photos", "child", "--finetune run --max_steps 1 --embed_dim 8 --depth 1")
    assert [val for _, val in opened] == [expected] * 3


def test_a_released_run_whose_names_have_come_to_mean_other_images_is_refused(released):
    write_photos(Path("photos"), {"red": 12}, seed=4)
    with pytest.raises(UsageError, match="no longer stand for the images"):
        main("linprobe", "--eval --resume run")


# Groups


def patients(heading, split=False):
    write_photos(Path("data"), {"scan": 40})
    cells = [
        f"data/scan/{n:03}.png,{'ab'[n // 4 % 2]},p{n // 4}" + f",{'train' if n % 4 else 'val'}" * split
        for n in range(40)
    ]
    return write("t.csv", f"path,label,{heading}" + ",split" * split, *cells)


def held_patients():
    return [int(Path(name).stem) // 4 for name in listed()]


@pytest.mark.parametrize("heading", ["patient_id", "Patient ID", "PatientID", "subject", "group", "subject no."])
def test_a_column_like_a_patients_keeps_its_rows_together_unasked(heading):
    train("linprobe", patients(heading), "run", f"{SPLIT} --max_steps 1")
    assert len(held_patients()) == 4 * len(set(held_patients())) > 0


def test_a_table_of_patients_groups_class_folders_too():
    write_photos(Path("data"), {"red": 20, "blue": 20})
    files = sorted(Path("data").glob("*/*"))
    write(
        "data/who.csv", "file,patient", *(f"{f.relative_to('data')},{f.parent.name}{int(f.stem) // 4}" for f in files)
    )
    assert list(train("linprobe", "data", "run", f"{SPLIT} --max_steps 1")["per_class"]) == ["blue", "red"]
    assert len(listed()) == 4 * len({(Path(name).parent, int(Path(name).stem) // 4) for name in listed()})


def test_a_column_that_is_only_about_patients_or_is_the_label_is_no_group():
    assert "group_column" not in api.check_data(patients("patient_age"), label_column="label")["read_as"]
    assert len(api.check_data(patients("subject"), label_column="subject")["splits"]["train"]["per_class"]) == 10


def test_a_given_split_that_divides_a_group_is_refused_and_both_ways_out_work():
    with pytest.raises(UsageError, match=r'10 group\(s\), such as "p0".*--hold_out.*--ignore_groups'):
        train("linprobe", patients("patient", split=True), "run")
    assert train("linprobe", "t.csv", "given", "--ignore_groups --max_steps 1")["n"] == 10
    train("linprobe", "t.csv", "run", f"{SPLIT} --hold_out --max_steps 1")
    assert len(held_patients()) == 3 * len(set(held_patients())) > 0


# The test split, and what a score says of itself


@pytest.fixture
def with_test(photos):
    shutil.copytree(photos / "train", "data/train"), shutil.copytree(photos / "val", "data/test")
    return "data"


@pytest.mark.parametrize("data", ["data", "data/train --val_data data/test"])
def test_the_best_checkpoint_is_not_chosen_on_a_test_split(data, with_test):
    Path("data/test/red").rename("spare"), Path("data/test/blue").rename("data/test/red")  # so training does harm
    results = train("linprobe", data, "run", "--epochs 4 --best_metric loss")
    assert min(line["loss"] for line in log_lines("run")) < results["loss"] == results["best"]["value"]
    assert checkpoint("run", "best")["step"] == results["steps"]


def test_patience_watches_a_made_split_and_leaves_the_test_split_for_eval(with_test):
    assert train("linprobe", "data", "run", f"{SPLIT} --patience 2 --max_steps 2")["n"] == 12
    assert main("linprobe", "--resume auto --output_dir run")["n"] == 12
    assert main("linprobe", "--eval --resume run")["n"] == 13


def test_an_accuracy_is_printed_with_its_count_and_wilsons_interval(photos, capsys):
    results = train("linprobe", photos, "run", "--max_steps 1")
    expected = stats.binomtest(round(results["acc1"] * 0.13), 13).proportion_ci(method="wilson")
    assert results["acc1_interval"] == pytest.approx([100 * expected.low, 100 * expected.high], abs=1e-3)
    [line] = [line for line in capsys.readouterr().out.splitlines() if " acc1 " in line]
    assert f"(95%: {100 * expected.low:.1f} to {100 * expected.high:.1f})" in line and line.endswith("  n 13")


def test_unreadable_held_out_files_count_against_the_limit_and_the_run_is_saved(photos):
    shutil.copytree(photos, "data")
    for file in Path("data/val/red").iterdir():
        file.write_bytes(b"")
    with pytest.raises(UsageError, match=r"4 of 13 .*--max_unreadable"):
        train("linprobe", "data", "run", "--epochs 1")
    assert train("linprobe", "data", "run", "--epochs 1 --resume auto --max_unreadable 0.5")["n"] == 9
