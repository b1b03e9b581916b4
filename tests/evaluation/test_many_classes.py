"""Metrics and pictures for any number of classes, with any names."""

import json
import random
import warnings

import pytest
import torch
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from sklearn import metrics
from support import train, write_photos
from torch.utils._python_dispatch import TorchDispatchMode

from evaluation import classification, plots
from evaluation.classification import largest_class_share, scoring_batch, summarise
from evaluation.lettering import MAX_LABEL, class_labels, fonts_for
from util.files import to_json


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and not result.is_sparse:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.fixture
def drawn(monkeypatch):
    """The figures that are rendered. A glyph that is missing, or a layout that collapses, is an error."""
    figures, rendered = [], plots._rendered

    def strictly(figure):
        figures.append(figure)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            return rendered(figure)

    monkeypatch.setattr(plots, "_rendered", strictly)
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    fonts_for.cache_clear()
    yield figures
    fonts_for.cache_clear()


def row_labels(figure):
    return [label.get_text() for label in figure.axes[0].get_yticklabels()]


def judged(predicted):
    return torch.stack([torch.ones(len(predicted)), predicted, torch.ones(len(predicted))], dim=1)


def test_21841_classes_get_scikit_learns_metrics_and_a_picture_without_a_large_tensor(drawn):
    torch.manual_seed(0)
    classes, images = 21_841, 6000  # so most classes have no image
    names, labels = [f"n{index}" for index in range(classes)], torch.randint(classes, (images,))
    predicted = labels.where(torch.rand(images) < 0.6, torch.randint(classes, (images,)))
    labels[:9], predicted[:9] = 21_840, 7
    with LargestTensor() as largest:
        scores, confusion = summarise(judged(predicted), labels, names)
        picture = plots.plot_confusion(confusion, names)
    assert classes <= largest.elements <= 4 * classes and max(picture.size) < 1200 and len(to_json(scores, 2)) < 3e6

    macro = metrics.precision_recall_fscore_support(labels, predicted, average="macro", zero_division=0)
    each = metrics.precision_recall_fscore_support(labels, predicted, labels=range(classes), zero_division=0)
    for index, name in enumerate(("precision", "recall", "f1")):
        assert scores[name] == pytest.approx(100 * macro[index])
        found = torch.tensor([scores["per_class"][of][name] for of in names], dtype=torch.float64)
        torch.testing.assert_close(found, torch.from_numpy(100 * each[index]))
    assert [entry["n"] for entry in scores["per_class"].values()] == each[3].tolist()
    assert scores["acc1"] == pytest.approx(100 * metrics.accuracy_score(labels, predicted))
    shown, counts = row_labels(drawn[0]), {text.get_position(): text.get_text() for text in drawn[0].axes[0].texts}
    assert counts[shown.index("n7"), shown.index("n21840")] == "9"


def test_only_very_many_classes_make_the_scored_batch_smaller():
    assert [scoring_batch(4096, classes) for classes in (10, 1000, 21_841)] == [4096, 4096, 192]


def test_past_the_limit_the_worst_classes_that_have_images_are_listed(monkeypatch):
    monkeypatch.setattr(classification, "MAX_LISTED_CLASSES", 2)
    scores, _ = summarise(judged(torch.tensor([1, 2, 2, 0])), torch.tensor([1, 2, 3, 2]), "abcd")
    assert list(scores["per_class"]) == ["c", "d"] and scores["classes_not_listed"] == 2
    assert scores["recall"] == pytest.approx((0 + 100 + 50 + 0) / 4)


def test_the_largest_class_share_is_the_accuracy_of_always_guessing_it():
    assert largest_class_share(torch.tensor([4, 0, 4, 4, 2])) == 60


def test_awkward_names_are_drawn_without_boxes_and_results_explain_the_numbers(drawn):
    long = "Tomato leaves with %s blight, photographed in the field"
    names = ["caf\udce9", "$5_$", "a\nb\x07", "猫", "狗", "Ёж", long % "early", long % "late"]
    scores, confusion = summarise(judged(torch.arange(8)), torch.arange(8), names)
    plots.plot_confusion(confusion, names)
    *short, early, late = row_labels(drawn[0])
    assert short == [r"caf\xe9", r"\$5_\$", r"a\nb\x07", "#3", "#4", "Ёж"] and "early" in early and "late" in late
    assert json.loads(to_json(scores))["class_numbers"]["#3"] == "猫"
    plots.plot_curves({f"data_path={name}": [[{"epoch": n, "train_$x^$": 1.0} for n in (0, 1)]] for name in names})
    assert drawn[1].legends[0].texts[3].get_text() == r"data_path=\u732b"


@pytest.mark.plots
def test_a_run_on_awkward_folder_names_keeps_each_classs_metrics_and_draws_them(drawn, tmp_path):
    write_photos(tmp_path / "data/train", {"caf\udce9": 3, "$_$": 3, "猫": 3})
    write_photos(tmp_path / "data/val", {"猫": 2}, seed=1)
    train("cifar", "data", "run", "--epochs 1")
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert {name: entry["n"] for name, entry in results["per_class"].items()} == {"$_$": 0, r"caf\xe9": 0, "猫": 2}
    assert results["class_numbers"][row_labels(drawn[0])[2]] == "猫" and (tmp_path / "run/confusion.png").exists()


def test_a_font_of_the_system_is_used_for_the_names_that_it_can_draw(drawn, tmp_path, monkeypatch):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0)), pen.lineTo((500, 800)), pen.lineTo((1000, 0)), pen.closePath()
    font = FontBuilder(1000)
    font.setupGlyphOrder([".notdef", "cat"])
    font.setupCharacterMap({ord("猫"): "cat"})
    font.setupGlyf(dict.fromkeys([".notdef", "cat"], pen.glyph()))
    font.setupHorizontalMetrics(dict.fromkeys([".notdef", "cat"], (1000, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "One Cat", "styleName": "Regular"})
    font.setupOS2(), font.setupPost(), font.save("cat.ttf")
    (tmp_path / "broken.ttf").write_text("not a font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(file) for file in tmp_path.glob("*.ttf")])
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    plots.plot_confusion(torch.eye(2).long(), ["猫", "狗"])
    assert row_labels(drawn[0]) == ["猫", "#1"]


def test_different_names_never_get_the_same_label():
    generator = random.Random(0)
    pieces = ["x" * 30, "a", "b", " ", "#1", "…", "é", "e\u0301", "猫", "\udce9", "\\xe9"]
    for _ in range(500):
        names = sorted({"".join(generator.choices(pieces, k=generator.randint(1, 5))) for _ in range(12)})
        labels = class_labels(names, range(len(names)), {"猫"})
        assert len({label.strip() for label in labels}) == len(names), names
        assert all(len(label) <= MAX_LABEL + 6 and label.isprintable() and "猫" not in label for label in labels)
