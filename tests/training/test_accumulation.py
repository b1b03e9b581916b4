"""Loading and computing inside a window of accumulated batches."""

import copy

import pytest
import torch
from support import assert_same_run, train
from test_loop import by_hand, own_script
from torch.utils.data import DataLoader

import engine_pretrain
from data_pipeline.loading.batches import BatchMaker
from engine_pretrain import train_one_epoch
from models import MaskedAutoencoder
from util.batches import Window
from util.errors import UsageError


def noting(owner, method, letter, events, monkeypatch):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **kwargs: events.append(letter) or original(*args, **kwargs))


def test_a_recipe_computes_each_batch_before_it_asks_for_the_next(photos, monkeypatch):
    events = []
    noting(BatchMaker, "__getitem__", "L", events, monkeypatch)
    noting(MaskedAutoencoder, "forward", "C", events, monkeypatch)
    train("pretrain", photos, "run", "--batch_size 4 --accum_iter 6 --epochs 1")
    assert "".join(events).startswith("LC" * 12)


@pytest.mark.parametrize("recipe", ["finetune", "biggan"])
def test_that_changes_no_bit_against_loading_the_whole_window_first(recipe, photos, monkeypatch):
    flags = "--batch_size 2 --accum_iter 3 --max_steps 2"
    train(recipe, photos, "overlapped", flags)
    monkeypatch.setattr(engine_pretrain, "Window", lambda batches, size=None: Window(batches))
    train(recipe, photos, "whole", flags)
    assert_same_run("overlapped", "whole")


@pytest.mark.parametrize(("workers", "expected"), [(1, "LCLCLCLC" + "LLCC"), (0, "LLLLCCCC" + "LLCC")])
def test_a_users_loader_overlaps_if_it_has_workers_but_not_in_its_short_last_window(workers, expected, monkeypatch):
    model, loader, optimizer, args = own_script(accum_iter=4)
    events = []

    class Noted(DataLoader):
        def __iter__(self):
            return (events.append("L") or batch for batch in super().__iter__())

    noting(MaskedAutoencoder, "forward", "C", events, monkeypatch)
    train_one_epoch(model, Noted(loader.dataset, 4, num_workers=workers), optimizer, "cpu", 0, None, args=args)
    assert "".join(events) == expected


@pytest.mark.parametrize("seed", range(4))
def test_batches_of_any_lengths_count_by_their_images(seed):
    model, loader, optimizer, args = own_script(count=36, accum_iter=4)
    generator, batches = torch.Generator().manual_seed(seed), []
    for window in torch.arange(36).split(12):
        cuts = (torch.randperm(11, generator=generator)[:3] + 1).sort().values
        batches += [loader.dataset[rows] for rows in window.tensor_split(cuts)]
    reference = copy.deepcopy(model)
    means = train_one_epoch(model, batches, optimizer, "cpu", 0, None, args=args)
    assert means["loss"] == pytest.approx(by_hand(reference, loader, 12))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("given", [0, 2, 4])
def test_a_loader_that_is_shorter_than_it_says_is_named(given):
    model, loader, optimizer, args = own_script(accum_iter=4)

    class Short(list):
        def __len__(self):
            return 8

    with pytest.raises(UsageError, match="loader ended"):
        train_one_epoch(model, Short(list(loader)[:given]), optimizer, "cpu", 0, None, args=args)
