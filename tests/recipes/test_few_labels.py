"""The parts of `fit`, each against scikit-learn, SciPy or a closed form."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize, scale
from sklearn.semi_supervised import LabelSpreading

from data_pipeline.draws import Draws
from recipes.contrastive import contrastive_loss
from recipes.few_labels import propagation
from recipes.few_labels.calibration import fit_temperature, temperature_for
from recipes.few_labels.estimate import estimate
from recipes.few_labels.labels import NEVER_SCORED, Labels, with_folds
from recipes.few_labels.learners import FeatureSpace, Probe, Propagation
from recipes.few_labels.student import student_loss
from recipes.few_labels.suggestion import most_worth_labelling
from recipes.few_labels.symmetry import MIRRORS, MirroredCropView
from recipes.few_labels.validation import Validation, change_in_loss, cross_validate
from recipes.few_labels.whitening import fit_whitening
from training.tasks import Single


def clusters(sizes, noise, seed=0, width=16):
    """Rows of length 1 in a random order, and each one's cluster."""
    generator = np.random.default_rng(seed)
    classes = generator.permutation(np.repeat(np.arange(len(sizes)), sizes))
    rows = np.eye(width)[classes] + noise * generator.standard_normal((len(classes), width))
    return normalize(rows).astype(np.float32), classes


def labels_of(rows, classes, groups=None, seed=0):
    rows = np.sort(rows)
    one_hot, groups = (
        np.eye(classes.max() + 1, dtype=np.float32)[classes[rows]],
        rows if groups is None else groups[rows],
    )
    return with_folds(Labels("classes", rows, one_hot, groups, rows), np.ones(len(rows), bool), seed)


def some_of_each(classes, count):
    return np.concatenate([np.flatnonzero(classes == label)[:count] for label in np.unique(classes)])


def test_whitening_is_scikit_learns_pca_with_half_of_its_whitening():
    features = np.random.default_rng(0).normal(size=(150, 4)) @ np.random.default_rng(1).normal(size=(4, 9))
    features = scale(features).astype(np.float32)
    pca = PCA(4).fit(features)
    theirs = normalize(pca.transform(features) / np.sqrt(pca.singular_values_))
    ours = fit_whitening(3 * features + 7, 4)(torch.from_numpy(3 * features + 7)).numpy()
    np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T, atol=5e-3)


def test_the_graph_has_scikit_learns_neighbours_in_any_size_of_block(monkeypatch):
    features, _ = clusters([70, 80], 0.5)
    monkeypatch.setattr(propagation, "_BLOCK_VALUES", 1)
    weights = kneighbors_graph(features, 10, metric="cosine").toarray() * (features @ features.T) ** 3
    weights += weights.T
    expected = weights / np.sqrt(np.outer(weights.sum(axis=0), weights.sum(axis=0)))
    np.testing.assert_allclose(propagation.neighbour_graph(features).toarray(), expected, atol=1e-6)


def test_spreading_reaches_the_closed_form_and_scikit_learns_labels():
    features, classes = clusters([50, 50, 50], 0.3)
    graph, rows = propagation.neighbour_graph(features), some_of_each(classes, 2)
    sources = np.zeros((150, 3), np.float32)
    sources[rows, classes[rows]] = 1
    found = propagation.spread(graph, sources, reach=0.9, steps=200)
    np.testing.assert_allclose(found, np.linalg.solve(np.eye(150) - 0.9 * graph.toarray(), sources), atol=1e-4)

    edges = kneighbors_graph(features, 10, metric="cosine").toarray() * (features @ features.T) ** 3
    peer = LabelSpreading(kernel=lambda *_: edges + edges.T, alpha=0.9, max_iter=500, tol=1e-9)
    peer.fit(features, np.where(sources.any(axis=1), classes, -1))
    np.testing.assert_allclose(found / found.sum(axis=1, keepdims=True), peer.label_distributions_, atol=1e-3)


def test_a_heads_scores_are_those_of_ridge_regression_without_that_image():
    features, classes = clusters([30, 30], 0.4)
    space, targets = FeatureSpace([features], [1], anchors=8), np.eye(2, dtype=np.float32)[classes]
    for row in (0, 31):
        others = np.arange(60) != row
        peer = Ridge(1e-4 * 60, fit_intercept=False).fit(space.basis[others].astype(float), targets[others])
        np.testing.assert_allclose(space.head_for(targets).scores[row], peer.predict(space.basis[[row]])[0], atol=2e-3)


@pytest.mark.parametrize("sizes", [[120] * 5, [450, 100, 30, 12, 8], [200, 150, 100, 80, 70], [500, 100]])
def test_propagation_loses_nothing_to_a_probe_and_keeps_classes_of_any_size(sizes):
    features, classes = clusters(sizes, 0.22)
    space, labels = FeatureSpace([features], [1], anchors=50), labels_of(some_of_each(classes, 2), classes)
    unlabelled = np.setdiff1d(np.arange(600), labels.rows)
    probed, found = (learner(space, labels).scores.argmax(axis=1) for learner in (Probe(), Propagation()))
    assert (found == classes)[unlabelled].mean() > max(0.96, (probed == classes)[unlabelled].mean() - 0.005)


@pytest.mark.parametrize("seed", range(5))
def test_no_fold_divides_a_group_and_a_class_in_one_group_is_not_scored(seed):
    generator = np.random.default_rng(seed)
    classes, groups = np.r_[generator.integers(3, size=57), 3, 3, 4], np.r_[generator.integers(12, size=57), 20, 20, 1]
    labels = labels_of(np.arange(60), classes, groups, seed)
    assert (labels.folds[57:] == NEVER_SCORED).all() and labels.is_scored[:57].all()
    assert all(len(set(labels.folds[:57][groups[:57] == group])) <= 1 for group in range(12))


def test_labels_that_only_tell_the_groups_apart_score_like_chance():
    features, groups = clusters([10] * 16, 0.05)
    classes, space = groups % 2, FeatureSpace([features], [1], anchors=0)
    grouped, plain = (
        cross_validate(space, labels_of(np.arange(160), classes, each), Probe()) for each in (groups, None)
    )
    assert estimate(plain, Single("ab")).value > 99 and estimate(grouped, Single("ab")).low < 50


def test_the_temperature_is_logistic_regressions_slope_and_can_be_set_by_the_accuracy():
    generator = np.random.default_rng(0)
    margins = generator.normal(size=4000)
    truth = generator.random(4000) < special.expit(margins / 0.5)
    scores = np.stack([np.zeros(4000), margins], axis=1)
    slope = LogisticRegression(C=1e9, fit_intercept=False).fit(margins[:, None], truth).coef_[0, 0]
    assert 1 / fit_temperature(scores, np.eye(2)[truth.astype(int)]) == pytest.approx(slope, rel=0.01)
    assert special.expit(np.abs(margins) / temperature_for(scores, 0.9)).mean() == pytest.approx(0.9, abs=1e-3)


def test_the_error_of_a_change_is_that_of_scipys_paired_mean():
    targets, one, other = np.random.default_rng(0).normal(size=(3, 30, 1))
    labels = Labels("values", np.arange(30), targets, np.arange(30), np.zeros(30))
    changes = ((one - targets) ** 2 - (other - targets) ** 2).ravel()
    found = change_in_loss(Validation(labels, one, {}), Validation(labels, other, {}))
    assert found == pytest.approx((changes.mean(), stats.sem(changes)))


@pytest.mark.parametrize("how", ["random", "balanced", "suggested"])
def test_the_interval_covers_the_true_accuracy_however_the_labels_are_drawn(how):
    features, classes = clusters([700, 300, 120, 80], 0.45)
    space, covered = FeatureSpace([features[:800]], [1], anchors=0), 0
    for seed in range(20):
        order = np.random.default_rng(seed).permutation(800)
        rows = order[:60] if how == "random" else order[some_of_each(classes[order], 15)]
        rows = (
            most_worth_labelling(space, labels_of(rows, classes).take(rows[:0]), 60, seed)
            if how == "suggested"
            else rows
        )
        labels = labels_of(rows, classes, seed=seed)
        found = estimate(cross_validate(space, labels, Probe(), np.arange(800)), Single("abcd"))
        weights = Probe()(space, labels).weights
        true = 100 * ((features[800:] @ weights[:-1] + weights[-1]).argmax(axis=1) == classes[800:]).mean()
        covered += found.low <= true <= found.high
        assert found.high - found.low < 40
    assert covered >= 16


def test_suggestions_reach_every_cluster_and_then_the_rare_one_that_has_no_label():
    features, classes = clusters([300, 200, 80, 14, 6], 0.08)
    space, labels = FeatureSpace([features], [1], anchors=0), labels_of(some_of_each(classes, 3), classes)
    assert {*classes[most_worth_labelling(space, labels.take(np.arange(0)), 10, seed=0)]} == {0, 1, 2, 3, 4}
    common = labels.take(classes[labels.rows] < 3)
    chosen = most_worth_labelling(space, common, 4, seed=0)
    assert {3, 4} <= {*classes[chosen]} and len({*chosen} - {*common.rows}) == 4


def test_the_losses_have_their_closed_forms():
    outputs = torch.eye(3).repeat(2, 1)  # each view is its partner, and at right angles to the four others
    assert contrastive_loss(5 * outputs) == pytest.approx(np.log(1 + 4 * np.exp(-1 / 0.2)), rel=1e-5)
    targets = torch.tensor([[0.25, 0.75, 0.0, 0.6, 0.8, 0.0]])
    assert student_loss(torch.zeros(1, 6), targets, "classes", 2) == pytest.approx(np.log(2) + 1)
    assert student_loss(torch.cat([targets[:, :2], 2 * targets[:, 2:]], dim=1), targets, "values", 2) == pytest.approx(
        0
    )


@pytest.mark.parametrize(("mirrors", "count"), [((), 1), (MIRRORS[:1], 2), (MIRRORS, 8)])
def test_a_view_mirrors_only_in_the_ways_that_it_is_given(mirrors, count):
    images = torch.arange(16, dtype=torch.uint8).view(1, 1, 4, 4).expand(200, -1, -1, -1)
    view, draws = MirroredCropView((4, 4), min_area=1, byol=False, mirrors=mirrors), Draws(0, 0, np.arange(200))
    assert len(view(images, draws).unique(dim=0)) == count
    assert torch.equal(view.each(images.unbind(), draws), view(images, draws))
