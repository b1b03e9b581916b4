import numpy as np
import pytest

from data_pipeline.splits.selection import balanced_indices, held_out_indices
from util.errors import UsageError


def uneven_labels(rng, smallest):
    sizes = rng.integers(smallest, 40, rng.integers(1, 8))
    return rng.permutation(np.repeat(np.arange(len(sizes)), sizes)), sizes


def test_holding_out_leaves_every_class_in_training():
    rng = np.random.default_rng(0)
    for _ in range(200):
        labels, sizes = uneven_labels(rng, 1)
        held = held_out_indices(labels, rng.uniform(0.001, 0.999))
        assert (np.diff(held) > 0).all()
        if sizes.max() > 1:
            assert len(held) > 0 and set(np.delete(labels, held)) == set(labels)


def test_each_class_gives_its_share_to_within_one_image():
    rng = np.random.default_rng(1)
    for _ in range(200):
        (labels, sizes), share = uneven_labels(rng, 4), rng.uniform(0.05, 0.5)
        held = held_out_indices(labels, share)
        assert np.abs(np.bincount(labels[held], minlength=len(sizes)) - share * sizes).max() < 1


def test_a_balanced_choice_is_even_until_a_class_runs_out():
    rng = np.random.default_rng(2)
    for seed in range(200):
        labels, sizes = uneven_labels(rng, 1)
        count = int(rng.integers(1, len(labels) + 1))
        chosen = balanced_indices(labels, count, seed)
        taken = np.bincount(labels[chosen], minlength=len(sizes))
        assert len(chosen) == count and (np.diff(chosen) > 0).all()
        assert ((taken >= taken.max() - 1) | (taken == sizes)).all()


def test_more_images_than_there_are_is_refused():
    with pytest.raises(UsageError, match="4 images from a set of 3"):
        balanced_indices(np.arange(3), 4, seed=0)
