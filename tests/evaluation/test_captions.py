"""Pictures explain themselves."""

import torch
from PIL import ImageDraw

from evaluation import plots
from evaluation.pictures import reconstruction_sheet
from training.tasks import Single


def test_a_metric_that_was_measured_once_gets_no_curve(monkeypatch):
    monkeypatch.setattr(plots, "_rendered", lambda figure: figure)
    history = [{"epoch": 0, "train_loss": 2.0}, {"epoch": 1, "train_loss": 1.0, "acc1": 50.0}]
    assert [axes.get_title() for axes in plots.plot_curves({"": [history]}).axes] == ["train_loss"]
    empty = plots.plot_curves({"": [history[1:]]})
    assert not empty.axes and "No curve yet" in empty.texts[0].get_text()


def test_a_mistake_says_which_class_was_predicted():
    task, truth = Single(["cat", "dog"]), torch.tensor([0])
    [output] = task.condense(torch.tensor([[0.0, 9.0]]), truth)
    assert task.caption(output, truth[0])[:2] == ["truth: cat", "predicted: dog"]


def test_a_reconstruction_of_edges_says_what_it_shows(monkeypatch):
    texts = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda pen, place, text, **style: texts.append(text))
    reconstruction_sheet(torch.zeros(4, 2, 3, 8, 8, dtype=torch.uint8), False, "hog")
    assert texts[2:4] == ["predicted hog", "true hog"] and "each stroke is an edge" in texts[4]
