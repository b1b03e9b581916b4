"""Continued pretraining, and its checks of the result."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from support import (
    OF_THE_WEIGHTS,
    TEACHER,
    assert_same_moments,
    checkpoint,
    in_processes,
    log_lines,
    train,
    write_photos,
)

import models
from data_pipeline.draws import Draws
from data_pipeline.views import ResizedCropView
from engine_adapt import compared
from evaluation.probes import effective_rank, left_out_hits
from recipes.contrastive import TwoViews, contrastive_loss
from training.run import Run
from util.errors import RunError, UsageError

PRETRAINED = f"--init {TEACHER} {OF_THE_WEIGHTS}"


def test_the_loss_is_the_cross_entropy_of_finding_the_other_view():
    outputs = torch.randn(12, 5, generator=torch.Generator().manual_seed(0))
    cosines = F.cosine_similarity(outputs[:, None], outputs[None], dim=2).fill_diagonal_(-torch.inf)
    torch.testing.assert_close(contrastive_loss(outputs, 0.3), F.cross_entropy(cosines / 0.3, torch.arange(12).roll(6)))


def test_two_views_differ_and_are_the_same_for_a_batch_as_for_single_images():
    images, draws = torch.randint(256, (3, 2, 12, 12), dtype=torch.uint8), Draws(0, 0, np.arange(3))
    views = TwoViews.of(ResizedCropView((8, 8)))
    first, second = views(images, draws).chunk(2, dim=1)
    assert not torch.equal(first, second)
    assert (views.each(images.unbind(), draws).int() - views(images, draws)).abs().max() <= 2


@pytest.mark.parametrize("rank", [1, 3, 7])
def test_the_rank_counts_equally_strong_directions(rank):
    directions = torch.linalg.qr(torch.randn(20, rank))[0] @ torch.linalg.qr(torch.randn(9, rank))[0].T
    assert effective_rank(5 * directions) == pytest.approx(rank, rel=1e-4)


def test_the_probe_is_scikit_learns_ridge_fitted_without_each_image():
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=40)
    features = generator.normal(size=(3, 12))[labels] + 2 * generator.normal(size=(40, 12))
    rows, targets = (features - features.mean(axis=0)) / features.std(axis=0, ddof=1), np.eye(3)[labels]
    fitted = (Ridge(0.3 * 12).fit(np.delete(rows, n, 0), np.delete(targets, n, 0)) for n in range(40))
    expected = [ridge.predict(rows[n : n + 1]).argmax() == labels[n] for n, ridge in enumerate(fitted)]
    assert left_out_hits(torch.tensor(features), torch.tensor(labels)).tolist() == expected and 0 < sum(expected) < 40


@pytest.mark.parametrize(
    ("gained", "lost", "outcome"),
    [(9, 1, "better"), (5, 3, "no clear change"), (0, 0, "no clear change"), (1, 5, "worse")],
)
def test_only_a_difference_beyond_chance_counts(gained, lost, outcome):
    before = np.array([False] * gained + [True] * lost + [True] * 50)
    assert compared(before, np.r_[~before[: gained + lost], [True] * 50]) == outcome


def test_it_learns_without_labels_and_says_that_nothing_checked_it():
    write_photos(Path("data"), {"": 40})
    results = train("adapt", "data", "run", "--epochs 6 --lr 1e-2 --min_crop 0.9 --no_flip")
    assert results["outcome"] == "unchecked" and "probe_acc1" not in results
    assert log_lines("run")[-1]["train_loss"] < 0.8 * log_lines("run")[0]["train_loss"]


def spoil(monkeypatch, change):
    """As training that has gone wrong would."""
    end_epoch = Run.end_epoch

    def spoilt(run, means):
        with torch.no_grad():
            change(run._state.model)
        end_epoch(run, means)

    monkeypatch.setattr(Run, "end_epoch", spoilt)


def collapse(model):
    model.norm.weight.mul_(1e-4), model.norm.bias.fill_(1)


def forget_colour(model):
    filters = model.patch_embed.proj.weight
    filters.sub_(filters.mean(dim=(2, 3), keepdim=True)).mul_(100)


@pytest.mark.parametrize(("change", "words"), [(collapse, "has collapsed"), (forget_colour, "is worse than")])
def test_a_spoilt_model_fails_the_run_and_says_so_wherever_it_is_loaded(change, words, photos, monkeypatch, caplog):
    spoil(monkeypatch, change)
    for flags in ("", "--resume auto"):
        with pytest.raises(RunError, match=words):
            train("adapt", photos, "run", f"{PRETRAINED} --epochs 1 {flags}")
        assert not Path("run/results.json").exists()
        assert words in json.dumps(json.loads(Path("run/failure.json").read_text()))
    models.load("run")
    assert words in caplog.text


def test_a_resumed_run_is_still_compared_with_the_weights_that_it_began_from(photos):
    stopped = train("adapt", photos, "run", f"{PRETRAINED} --lora_rank 2 --max_steps 3")
    ended = train("adapt", photos, "run", f"{PRETRAINED} --lora_rank 2 --resume auto")
    scored = train("adapt", photos, "scored", f"{PRETRAINED} --eval")
    assert stopped["start_rank"] == ended["start_rank"] == pytest.approx(scored["rank"]) != ended["rank"]
    assert ended["probe_n"] == 61 and models.load("run").record.labelled.size == 0


@pytest.mark.processes
def test_two_ranks_have_the_loss_and_the_gradients_of_one(photos):
    flags = (
        "--model smallnet --embed_dim -1 --depth -1 --num_heads -1 --model_fields widths=4,4 --max_steps 2 --lr 1e-5"
    )
    train("adapt", photos, "one", flags)
    assert all(each.value for each in in_processes(train, "adapt", photos, "two", f"{flags} --batch_size 4", ranks=2))
    assert log_lines("two")[0]["train_loss"] == pytest.approx(log_lines("one")[0]["train_loss"], rel=1e-5)
    assert_same_moments("two", "one", tolerance=1e-3)
    assert checkpoint("two")["step"] == 2


def test_accumulation_is_refused_since_it_would_change_the_loss(photos):
    with pytest.raises(UsageError, match="cannot accumulate"):
        train("adapt", photos, "run", "--accum_iter 2")
