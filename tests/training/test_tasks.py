"""Several labels, numbers and rare classes: their metrics, their runs, and what `predict` and `export` make of them."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics
from support import (
    MULTILABEL,
    REGRESSION,
    assert_same_moments,
    assert_same_run,
    in_processes,
    main,
    train,
    write_photos,
)

import engine_finetune
import models
from data_pipeline.loading.batches import BatchMaker
from data_pipeline.splits.selection import drawn_by_share
from training.tasks import Single
from training.tasks.multilabel import Multilabel
from training.tasks.regression import Regression
from util.errors import UsageError

PROBE = "--depth 1 --global_pool --cache_features --epochs 20 --eval_interval 20 --optimizer adamw --lr 0.1"


def columns(file):
    rows = list(csv.DictReader(Path(file).read_text().splitlines()))
    return {heading: [row[heading] for row in rows] for heading in rows[0]}


def numbers(found, prefix, names):
    return np.array([found[f"{prefix}_{name}"] for name in names], float).T


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("seed", range(3))
def test_auroc_and_balanced_accuracy_match_scikit_learn_with_tied_scores(classes, seed):
    torch.manual_seed(seed)
    labels = (torch.rand(60) ** 2 * classes).long()
    logits = torch.randn(12, classes)[torch.randint(12, (60,))]
    task = Single("abcde"[:classes])
    scores, chances = task.figures(task.condense(logits, labels), labels), logits.double().softmax(1)
    expected = metrics.roc_auc_score(labels, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
    assert scores["auroc"] == pytest.approx(100 * expected)
    assert scores["balanced_accuracy"] == pytest.approx(100 * metrics.balanced_accuracy_score(labels, logits.argmax(1)))


def test_auroc_is_left_out_for_one_class_of_images_and_keeps_no_scores_of_many_classes():
    task, labels = Single("ab"), torch.zeros(4, dtype=torch.long)
    assert "auroc" not in task.figures(task.condense(torch.randn(4, 2), labels), labels)
    many = Single(list(map(str, range(21_841))))
    assert many.condense(torch.randn(4, 21_841), labels).shape == (4, 5) and "auroc" not in many.metrics


@pytest.mark.parametrize("seed", range(3))
def test_multilabel_metrics_match_scikit_learn_over_the_classes_that_have_images(seed):
    torch.manual_seed(seed)
    truth = torch.rand(50, 4) < torch.tensor([0.5, 0.2, 0.8, 0])
    logits = (torch.randn(50, 4) + truth).round(decimals=1) - torch.tensor([0, 0, 0, 99])
    scores, some = Multilabel("abcd").figures(logits, truth), (truth[:, :3], logits[:, :3])
    assert scores["map"] == pytest.approx(100 * metrics.average_precision_score(*some))
    assert scores["auroc"] == pytest.approx(100 * metrics.roc_auc_score(*some))
    assert scores["f1"] == pytest.approx(100 * metrics.f1_score(some[0], some[1] > 0, average="macro"))
    assert scores["loss"] == pytest.approx(
        metrics.log_loss(truth.flatten(), logits.double().sigmoid().flatten()), rel=1e-5
    )
    assert scores["per_class"]["d"] == {"n": 0, "map": None, "auroc": None, "f1": None}


def test_regression_metrics_match_scikit_learn_in_the_labels_own_units():
    torch.manual_seed(0)
    mean, std = np.array([1.7e9, -3]), np.array([10, 0.01])
    targets, outputs = torch.randn(30, 2).double(), torch.randn(30, 2)
    scores = Regression("ab", {"mean": mean.tolist(), "std": std.tolist()}).figures(outputs, targets)
    pair = [values.double().numpy() * std + mean for values in (targets, outputs)]
    for name, peer in (
        ("mae", metrics.mean_absolute_error),
        ("rmse", metrics.root_mean_squared_error),
        ("r2", metrics.r2_score),
    ):
        assert scores[name] == pytest.approx(peer(*pair))
        assert [each[name] for each in scores["per_target"].values()] == pytest.approx(
            peer(*pair, multioutput="raw_values")
        )


def test_a_multilabel_run_learns_and_its_files_give_its_metrics(table, photos):
    results = train("linprobe", photos, "run", f"{MULTILABEL.format(table=table)} {PROBE}")
    found, names = columns("run/predictions.csv"), ["cool", "leaf", "rose", "warm"]
    assert found["label"] == found["truth"] == ["cool"] * 5 + ["cool|leaf"] * 4 + ["rose|warm"] * 4
    assert results["map"] == results["auroc"] == 100 and results["best"]["metric"] == "map"
    assert Image.open("run/average_precision.png")
    main("predict", f"--checkpoint run --input {photos}/val --output again.csv")
    again = columns("again.csv")
    assert again["label"] == found["label"]
    np.testing.assert_allclose(numbers(again, "probability", names), numbers(found, "probability", names), atol=1e-4)


@pytest.fixture(scope="module")
def regression(table, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("regression") / "run"
    flags = f"{REGRESSION.format(table=table)} {PROBE} --cls_token --cache_dir {folder.parent} --lr 0.03"
    return folder, train("linprobe", photos, folder, flags)


def test_a_regression_learns_and_is_reported_and_predicted_in_its_own_units(regression, photos):
    run, results = regression
    found, names = columns(run / "predictions.csv"), ["hue", "heat"]
    truth, predicted = numbers(found, "truth", names), numbers(found, "predicted", names)
    assert truth.tolist() == [[240, 1000.25]] * 5 + [[120, 1400]] * 4 + [[0, 1900.5]] * 4
    assert results["mae"] == pytest.approx(metrics.mean_absolute_error(truth, predicted), rel=1e-4)
    assert results["r2"] > 0.8 and results["best"]["metric"] == "mae" and Image.open(run / "scatter.png")
    assert models.load(run).card.fitted["mean"] == pytest.approx([120, 4300.75 / 3])  # of the training images alone
    rows = main("predict", f"--checkpoint {run} --input {photos}/val --output again.csv")
    np.testing.assert_allclose([row[1:] for row in rows], predicted, atol=0.05)


def test_scoring_takes_the_task_and_its_scale_from_the_checkpoint_and_columns_by_name(regression, table):
    run, results = regression
    rows = [line.split(",") for line in table.read_text().splitlines() if ",train," not in line]
    Path("other.csv").write_text("\n".join(f"{row[4]};{row[0]};{row[3]}".replace(".25", ",25") for row in rows))
    scoring = f"--eval --finetune {run} --data_path other.csv --precision fp32"
    assert main("linprobe", scoring)["mae"] == pytest.approx(results["mae"], rel=1e-3)
    with pytest.raises(UsageError, match=r"--task single contradicts .* whose task is regression"):
        main("linprobe", f"{scoring} --task single")
    with pytest.raises(UsageError, match=r"2 output.*hue, heat.*--label_column"):
        main("linprobe", f"{scoring} --label_column hue")


@pytest.mark.parametrize("format", ["onnx", "timm", "transformers", "safetensors"])
def test_every_export_of_a_regression_gives_its_own_units(format, regression):
    model, images = models.load(regression[0]), torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    expected = model(images) * torch.tensor(model.card.fitted["std"]) + torch.tensor(model.card.fitted["mean"])
    if format == "onnx":
        onnxruntime = pytest.importorskip("onnxruntime")
    main("export", f"--checkpoint {regression[0]} --format {format} --output out")
    if format == "onnx":
        found = onnxruntime.InferenceSession("out/model.onnx").run(["values"], {"images": images.numpy()})[0]
    else:
        again = models.load("out")
        assert again.card.task == "regression" and bool(again.card.fitted) == (format == "safetensors")
        found = numbers(
            Regression(again.card.class_names, again.card.fitted).predict(again(images).detach()),
            "predicted",
            ["hue", "heat"],
        )
    np.testing.assert_allclose(found, expected.detach(), rtol=1e-3, atol=0.05)


def test_an_onnx_export_that_differs_from_the_checkpoint_is_not_written(regression, monkeypatch):
    pytest.importorskip("onnxruntime")
    export = torch.onnx.export

    class Wrong(torch.nn.Module):
        def forward(self, images):
            return images.mean(dim=(2, 3))[:, :2]

    monkeypatch.setattr(torch.onnx, "export", lambda _, *inputs, **more: export(Wrong().eval(), *inputs, **more))
    with pytest.raises(models.ModelError, match="differs from the checkpoint"):
        main("export", f"--checkpoint {regression[0]} --format onnx --output out")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("task", [f"{MULTILABEL} --balance", f"{REGRESSION} --hold_out --group_column batch"])
def test_a_task_resumes_exactly_and_two_ranks_train_as_one(task, table, photos):
    flags = f"{task.format(table=table)} --depth 1 --aa none --train_images 24"
    train("finetune", photos, "whole", flags)
    train("finetune", photos, "run", f"{flags} --max_steps 4")
    main("finetune", "--resume auto --output_dir run --precision fp32")
    assert_same_run("run", "whole")
    assert Path("run/predictions.csv").read_text() == Path("whole/predictions.csv").read_text()

    flags += " --mixup 0 --cutmix 0 --reprob 0 --drop_path 0 --epochs 1 --effective_batch_size 8 --batch_size -1"
    one = train("finetune", photos, "one", flags)
    two = in_processes(train, "finetune", photos, "two", flags, ranks=2)[0].value
    assert_same_moments("two", "one")
    assert (two["n"], two["loss"]) == (one["n"], pytest.approx(one["loss"], rel=1e-3))
    assert columns("two/predictions.csv")["path"] == columns("one/predictions.csv")["path"]


def test_balance_draws_each_class_equally_augments_repeats_anew_and_is_refused_for_numbers(
    tmp_path, table, monkeypatch
):
    write_photos(tmp_path / "data/train", {"red": 30, "blue": 2})
    write_photos(tmp_path / "data/val", {"red": 2, "blue": 2})
    seen, collated = [], BatchMaker.collated

    def noting(maker, pixels, shown, draws):
        if maker.substitute:
            seen.extend(
                zip(maker.images.labels[shown].tolist(), map(torch.Tensor.tolist, pixels.flatten(1)), strict=True)
            )
        return collated(maker, pixels, shown, draws)

    monkeypatch.setattr(BatchMaker, "collated", noting)
    results = train("cifar", "data", "run", "--balance --epochs 1 --flip random --best_metric balanced_accuracy")
    assert Counter(label for label, _ in seen) == {0: 16, 1: 16} and results["best"]["metric"] == "balanced_accuracy"
    assert len({tuple(pixels) for label, pixels in seen if label == 0}) > 4
    with pytest.raises(UsageError, match="--balance evens out classes"):
        train("linprobe", "data", "numbers", f"{REGRESSION.format(table=table)} --balance")


def test_each_image_is_drawn_as_often_as_its_share_says_to_within_one():
    for seed in range(50):
        shares = np.random.default_rng(seed).choice([0.01, 0.3, 1, 7], size=seed + 1)
        counts = np.bincount(drawn_by_share(shares, seed), minlength=len(shares))
        assert np.abs(counts - shares * len(shares) / shares.sum()).max() < 1 + 1e-9
    many_hot = np.array([[1, 0]] * 6 + [[0, 1]] * 2 + [[0, 0]], bool)
    assert Multilabel("ab").shares(many_hot) == pytest.approx([1 / 6] * 6 + [1 / 2] * 2 + [1])


@pytest.mark.parametrize("flags", ["", "--cache_features"])
def test_predictions_give_the_accuracy_and_the_sheet_shows_the_surest_mistakes_first(flags, tmp_path, monkeypatch):
    write_photos(tmp_path / "data/train", {"red": 8, "blue": 8})
    write_photos(tmp_path / "data/val", {"red": 3, "blue": 3}, seed=1)
    for number in (0, 1):  # red images under the wrong label
        Path(f"data/val/red/00{number}.png").rename(f"data/val/blue/wrong {number}.png")
    sheets, draw = [], engine_finetune.mistakes_sheet
    monkeypatch.setattr(engine_finetune, "mistakes_sheet", lambda *given: (sheets.append(given), draw(*given))[1])
    results = train("linprobe", "data", "run", f"{PROBE.replace('--cache_features', '')} --lr 0.01 {flags}")
    found = columns("run/predictions.csv")
    assert list(found) == ["path", "truth", "label", "probability"]
    assert found["truth"] == [Path(path).parent.name for path in found["path"]]
    assert results["acc1"] == pytest.approx(100 * metrics.accuracy_score(found["truth"], found["label"])) == 400 / 6
    images, indices, captions = sheets[-1]
    wrong = sorted(
        (-float(chance), path) for path, truth, label, chance in zip(*found.values(), strict=True) if truth != label
    )
    assert [images.name(index) for index in indices] == [path for _, path in wrong]
    assert captions[0][:2] == ["truth: blue", "predicted: red"]
    red, _, blue = Image.open("run/mistakes.png").getpixel((68, 68))
    assert red > blue + 50
