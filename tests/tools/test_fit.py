"""`suggest`, `fit` and `predict`, as a user runs them."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from stand_ins.pretend_cuda import pretend_cuda
from support import ROOT, TEACHER, checkpoint, hub_folder, installed, main, train, write_photos

import models
from recipes.few_labels import search, starting, timed_training, trained
from tools.fit import report
from util.errors import UsageError
from vision_recipes import api

OWN = {"checkpoint": TEACHER, "public": None, "output_dir": "model"}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """A few steps of each training, and no plots."""
    for name, value in {"_STUDENT_EPOCHS": 3, "_STUDENT_STEPS": 0, "_FINETUNING_EPOCHS": 2}.items():
        monkeypatch.setattr(trained, name, value)
    monkeypatch.setattr(starting, "_PRETRAINING_EPOCHS", 2)
    monkeypatch.setattr(starting, "_PRETRAINING_STEPS", 0)
    monkeypatch.setattr(report, "_draw", lambda draw, file: file.write_bytes(b"a picture"))


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """120 images in one folder, whose names begin with their classes."""
    root = tmp_path_factory.mktemp("pool")
    write_photos(root, {"red": 70, "green": 35, "blue": 15})
    (root / "all").mkdir()
    for file in sorted(root.glob("*/*.png")):
        file.rename(root / "all" / f"{file.parent.name}{file.name}")
    return root / "all"


def colour(path):
    return Path(path).stem.rstrip("0123456789")


def rows_of(file):
    return list(csv.reader(Path(file).read_text().splitlines()))


def table_of(pool, label=colour, every=5, header="path,label"):
    files = sorted(pool.iterdir())
    lines = [f"{file},{'' if number % every else label(file)}" for number, file in enumerate(files)]
    Path("labels.csv").write_text("\n".join([header, *lines]))
    return "labels.csv"


def arrays(images, labels, known):
    np.savez("data.npz", x=images.astype(np.uint8), y=np.where(np.arange(len(labels)) < known, labels, -1))
    return "data.npz"


@pytest.mark.plots
def test_the_three_commands_work_from_the_wheel_and_after_a_spreadsheet_has_saved_the_table(wheel, pool, photos):
    shutil.copytree(pool, "photos")
    script = f"""if True:
        import csv, pathlib, sys
        from vision_recipes.__main__ import main

        def run(line):
            sys.argv = ["vision-recipes", *line.split()]
            try:
                main()
            except SystemExit as stop:
                assert not stop.code

        run("suggest --data_path photos --count 12 --output labels.csv --public {TEACHER}")
        header, *rows = csv.reader(open("labels.csv"))
        for row in rows[:12]:
            row[1] = pathlib.Path(row[0]).stem.rstrip("0123456789")
        with open("labels.csv", "w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";").writerows([header, *rows, ["", ""]])
        run("fit --data_path labels.csv --minutes 15 --output_dir model --public {TEACHER}")
        run("predict --checkpoint model --input {photos}/val --output answers.csv --probabilities")
    """
    ended = installed(wheel, "-c", script)
    assert ended.returncode == 0, ended.stderr
    assert "Expected accuracy on images like these" in ended.stdout and "12 labelled and 108 unlabelled" in ended.stdout
    header, *answers = rows_of("answers.csv")
    assert header == ["path", "label", "probability", "probability_blue", "probability_green", "probability_red"]
    for path, label, best, *each in answers:
        assert (label, best) == (Path(path).parent.name, max(each, key=float))
        assert sum(map(float, each)) == pytest.approx(1, abs=1e-4)
    assert Image.open("labels-sheet-1.png").width > 1000 and Image.open("model/confusion.png").width > 100


def test_the_model_is_what_was_scored_and_embeds_exports_and_scores_anywhere(pool, photos):
    onnxruntime = pytest.importorskip("onnxruntime")
    results = api.fit(table_of(pool), val_data=photos / "val", **OWN)
    expected = results["estimate"]
    assert results["acc1"] == 100 and 70 < expected["low"] < expected["value"] < expected["high"] <= 100
    assert json.loads(Path("model/results.json").read_text()) == results and results["method"] == "label propagation"
    predicted = api.predict("model", photos / "val")
    scored = [
        (path, label, pytest.approx(float(p), abs=1e-4)) for path, _, label, p in rows_of("model/predictions.csv")[1:]
    ]
    assert predicted == scored
    np.testing.assert_allclose(np.linalg.norm(api.embed("model", photos / "val"), axis=1), 1, atol=1e-5)

    api.export("model", "plain", format="safetensors"), api.export("model", "onnx", format="onnx")
    assert api.predict("plain", photos / "val") == predicted
    images = torch.randn(5, 3, 16, 16)
    [logits] = onnxruntime.InferenceSession("onnx/model.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(logits, models.load("model")(images).detach(), atol=2e-3)
    with pytest.raises(models.ModelError, match=r"joins several networks.*safetensors, onnx"):
        api.export("model", "timm", format="timm")
    assert api.finetune(photos / "val", finetune="model", eval=True, precision="fp32")["acc1"] == 100
    with pytest.raises(UsageError, match="score_training_images"):
        api.finetune("labels.csv", finetune="model", eval=True)


def test_a_wrong_label_is_named_and_so_is_a_class_with_one_label(pool, capsys):
    slips = {"red010.png": "green", "blue000.png": "violet"}
    results = api.fit(table_of(pool, lambda file: slips.get(file.name, colour(file)), every=2), **OWN)
    assert [(Path(each["path"]).name, each["predicted"]) for each in results["doubtful_labels"]] == [
        ("red010.png", "red")
    ]
    said = capsys.readouterr().out
    assert "1 label(s) look wrong" in said and "Too few labels to test: violet" in said and "Weakest: green" in said


def test_it_needs_no_unlabelled_image_and_no_second_label(photos, capsys):
    results = api.fit(photos, **OWN)
    assert "probe" in results["method"] and (results["labels"], results["n"], results["acc1"]) == (48, 13, 100)
    results = api.fit(photos, train_images=3, methods=None, overwrite=True, **OWN)
    assert results["estimate"]["value"] is None and "Its score is unknown" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("task", "label", "metric", "expected"),
    [
        ("multilabel", {"red": "warm|rose", "green": "cool|leaf", "blue": "cool"}, "map", "cool|leaf"),
        ("regression", {"red": 1900.5, "green": 1400, "blue": 1000.25}, "mae", pytest.approx(1400, abs=120)),
    ],
)
def test_several_labels_and_numbers(task, label, metric, expected, pool, photos, monkeypatch):
    monkeypatch.setattr(search, "MIN_STUDENT_IMAGES", 10)
    results = api.fit(table_of(pool, lambda file: label[colour(file)], every=3), task=task, blank="missing", **OWN)
    found = results["estimate"]
    assert found["metric"] == metric and found["low"] <= found["value"] <= found["high"]
    assert found["value"] > 95 if task == "multilabel" else found["value"] < 100
    assert api.predict("model", photos / "val/green")[0][1] == expected
    assert any("student" in each["name"] for each in results["tried"])


@pytest.mark.parametrize("sided", [True, False])
def test_an_image_is_mirrored_only_where_that_keeps_its_class(sided, capsys, monkeypatch):
    monkeypatch.setattr(search, "MIN_STUDENT_IMAGES", 10)
    generator = np.random.default_rng(0)
    labels = np.arange(160) % 2
    images = generator.integers(60, size=(160, 16, 16, 3))
    for image, label, top in zip(images, labels, generator.integers(12, size=160), strict=True):
        if sided:
            image[top : top + 4, 12 * label : 12 * label + 4] += 190
        else:
            image[..., label] += 150
    api.fit(arrays(images, labels, 60), public=None, output_dir="model")
    said = capsys.readouterr().out
    mirrors = [line.rpartition(": ")[2] for line in said.splitlines() if "mirrors that keep" in line]
    assert mirrors == ["top to bottom" if sided else "left to right, top to bottom, along the diagonal"] * 2
    assert "Note: there are no pretrained weights, so a small network is pretrained" in said
    np.save("mirrored.npy", images[100:, :, ::-1].astype(np.uint8))
    assert [int(row[1]) for row in api.predict("model", "mirrored.npy")] == list(labels[100:] ^ sided)


def test_noise_is_not_expected_to_be_learnt_though_the_best_of_many_candidates_is_taken():
    found = []
    for seed in range(6):
        noise = np.random.default_rng(seed).integers(256, size=(150, 16, 16, 3))
        results = api.fit(arrays(noise, np.arange(150) % 2, 100), overwrite=True, methods="descriptors", **OWN)
        found.append(results["estimate"])
    assert np.mean([each["value"] for each in found]) == pytest.approx(50, abs=4.5)  # two standard errors
    assert sum(each["low"] < 50 < each["high"] for each in found) >= 4


def test_without_a_network_it_pretrains_and_a_named_checkpoint_must_load(pool, monkeypatch):
    def offline(source):
        raise models.ModelError(f"the Hub did not give {source}")

    monkeypatch.setattr("models.formats.files.from_hub", offline)
    left_out, _, pretrained = api.fit(table_of(pool), output_dir="model")["notes"]
    assert "dinov2-small is left out: the Hub did not give" in left_out and "pretrained on these images" in pretrained
    with pytest.raises(models.ModelError, match="did not give timm/absent"):
        api.fit("labels.csv", public="timm/absent")


def test_a_killed_fit_continues_to_the_same_model_and_a_finished_one_is_not_replaced(pool, monkeypatch, capsys):
    monkeypatch.setattr(search, "MIN_STUDENT_IMAGES", 10)
    monkeypatch.setattr(search, "change_in_loss", lambda new, old: (0, 1))  # so that the student is kept
    whole = api.fit(table_of(pool), **OWN | {"output_dir": "whole", "cache_dir": "elsewhere"})
    steps, epochs = timed_training.train_steps, []

    def killed_in_the_fifth(*arguments):
        epochs.append(arguments[3])
        if len(epochs) == 5:
            raise KeyboardInterrupt
        return steps(*arguments)

    monkeypatch.setattr(timed_training, "train_steps", killed_in_the_fifth)
    with pytest.raises(KeyboardInterrupt):
        api.fit("labels.csv", **OWN)
    results = api.fit("labels.csv", **OWN)
    assert epochs == [0, 1, 2, 0, 1, 1] and "a student" in results["views"] and results["estimate"] == whole["estimate"]
    torch.testing.assert_close(checkpoint("model")["model"], checkpoint("whole")["model"], rtol=0, atol=0)
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).glob("*/fit/*"))

    capsys.readouterr()
    assert api.fit("labels.csv", **OWN) == results and "finished" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"other labels.*--overwrite"):
        api.fit(table_of(pool, every=4), **OWN)
    assert api.fit("labels.csv", **OWN, overwrite=True, methods=None)["labels"] == 30


def test_with_many_labels_it_fine_tunes_and_takes_those_past_the_search_too(pool, monkeypatch):
    monkeypatch.setattr(search, "MANY_LABELS", 30)
    monkeypatch.setattr(search, "change_in_loss", lambda new, old: (0, 1))
    monkeypatch.setattr("recipes.few_labels.sizes.MAX_SEARCHED", 30)
    monkeypatch.setattr(starting, "MAX_SEARCHED", 30)
    results = api.fit(table_of(pool, every=1), **OWN)
    assert (
        results["labels"] == 120
        and results["estimate"]["n"] < 120
        and list(results["views"])[-1].endswith("fine-tuned")
    )
    frozen, *_, tuned = (member.network for member in models.load("model").members)
    assert torch.equal(frozen.cls_token, models.load(TEACHER).cls_token) and not torch.equal(
        frozen.cls_token, tuned.cls_token
    )
    assert all(colour(path) == label for path, label, _ in api.predict("model", pool))


def test_photographs_of_any_size_and_unreadable_ones_on_a_stand_in_for_a_gpu(monkeypatch, capsys):
    write_photos(Path("photos"), {"red": 40}, size=(70, 90), suffix="jpg")
    write_photos(Path("photos"), {"blue": 40}, size=(100, 80), suffix="jpg")
    Path("photos/red/007.jpg").write_bytes(b"broken")
    monkeypatch.setattr(search, "MIN_STUDENT_IMAGES", 10)
    with pretend_cuda() as device:
        results = api.fit("photos", train_images=20, device="cuda", num_workers=0, **OWN)
    assert device.operators > 100 and results["images"] == 79 and "007.jpg" in capsys.readouterr().out
    assert any("student" in each["name"] for each in results["tried"])
    assert all(label in (None, Path(path).parent.name) for path, label, _ in api.predict("model", "photos"))


def test_sixteen_bits_and_other_bands_in_a_bucket(s3):
    labels = np.arange(80) % 2
    images = np.random.default_rng(0).normal(3000, 30, (80, 5, 12, 20)) + 40 * labels[:, None, None, None]
    np.savez("data.npz", x=images.astype(np.uint16), y=np.where(np.arange(80) < 20, labels, -1))
    assert any("checkpoint-last" in view for view in api.fit("data.npz", **OWN | {"methods": None})["views"])
    api.fit("data.npz", public=None, output_dir=s3.url)
    assert [int(row[1]) for row in api.predict(s3.url, "data.npz")] == list(labels)


def test_labels_that_a_checkpoint_has_learnt_cannot_test_it(photos):
    train("finetune", photos, "learnt", "--max_steps 1")
    with pytest.raises(UsageError, match=r"has learnt the labels of all.*--score_training_images"):
        api.fit(photos, checkpoint="learnt", public=None)


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("fit", "--data_path {pool}", "no image .* has a label. `suggest` writes"),
        ("fit", "--data_path {table}", "no image .* has a label"),
        ("fit", "--methods studnet", 'Did you mean "student"'),
        ("fit", "--xla", "one process"),
        ("fit", "--data_path {photos} --output_dir mine", "did not write it.*--overwrite"),
        ("suggest", "--data_path {pool} --count 121 --output a.csv", "has 120 different images without a label"),
        ("suggest", "--data_path {table} --output {table} --overwrite", "would replace the input"),
        ("suggest", "--data_path {pool} --output {table}", "did not write it"),
        ("suggest", "--data_path {pool} --output a.xlsx", "must end in .csv"),
    ],
)
def test_bad_input_is_refused_before_any_work(command, flags, message, pool, photos):
    table = table_of(pool, lambda file: "")
    Path("mine").mkdir(), Path("mine/predictions.csv").write_text("corrected by hand")
    with pytest.raises(UsageError, match=message):
        main(command, f"--public none {flags.format(pool=pool, table=table, photos=photos)}")
    assert sorted(map(str, Path().rglob("*"))) == ["labels.csv", "mine", "mine/predictions.csv"]


def test_a_second_round_keeps_labels_and_groups_and_finds_the_missing_class(pool):
    files = sorted(pool.iterdir())
    known = {str(file): colour(file) for file in files[20::10]}
    lines = [f"{file},{known.get(str(file), '')},p{number // 3}" for number, file in enumerate(files)]
    Path("first.csv").write_text("\n".join(["Path,Species,Patient", *lines]))
    chosen = api.suggest("first.csv", count=4, output="second.csv", checkpoint=TEACHER, public=None)
    header, *rows = rows_of("second.csv")
    assert header == ["path", "Species", "split_group"] and [row[:2] for row in rows[:4]] == [
        [path, ""] for path in chosen
    ]
    assert {row[0]: row[1] for row in rows[4:14]} == known and sorted(map(",".join, rows)) == sorted(lines)
    assert "blue" in map(colour, chosen)


def test_subfolders_are_no_labels_and_a_table_among_the_images_leaves_no_sheet_as_data(photos):
    shutil.copytree(photos / "train", "trips")
    options = {"output": "trips/labels.csv", "checkpoint": TEACHER, "public": None}
    api.suggest("trips", count=6, **options)
    header, *rows = rows_of("trips/labels.csv")
    assert header == ["path", "label"] and len(rows) == 48 and {row[1] for row in rows} == {""}
    labelled = [f"{path},{path.partition('/')[0] * (number < 6)}" for number, (path, _) in enumerate(rows)]
    Path("trips/labels.csv").write_text("\n".join(["path,label", *labelled]))
    results = api.fit("trips/labels.csv", **OWN)
    assert (results["labels"], results["images"]) == (6, 48)


def test_a_stored_model_computes_the_same(photos):
    cases = ROOT / "tests/compatibility/fit"
    images = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
    expected = torch.tensor(json.loads((cases / "outputs.json").read_text()))
    torch.testing.assert_close(models.load(cases)(images), expected, rtol=0, atol=1e-3)
    assert all(label == Path(path).parent.name for path, label, _ in api.predict(cases, photos / "val"))


@pytest.mark.hub
def test_the_public_weights_go_into_one_model(photos):
    hub_folder("facebook/dinov2-small"), hub_folder("timm/resnet18.a1_in1k")
    results = api.fit(photos, train_images=6, methods=None, minutes=0.2, output_dir="model")
    assert results["acc1"] == 100 and len(models.load("model").members) == 2


def test_a_second_round_encodes_nothing_again_however_little_time_it_has(pool, monkeypatch):
    monkeypatch.setattr("recipes.few_labels.encoding.PIECE", 40)
    api.suggest(pool, count=5, checkpoint=TEACHER, public=None)
    monkeypatch.setattr("recipes.few_labels.encoding.write_outputs", None)
    assert api.fit(table_of(pool), minutes=0.001, **OWN)["images"] == 120
