from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from support import checkpoint, train
from test_mae import SMALL
from test_registered_models import plugin  # noqa: F401

from data_pipeline.augmentation.patch_masks import WithMasks
from data_pipeline.draws import Draws
from evaluation.pictures import reconstruct
from models import MAEConfig, MaskedAutoencoder, ModelError, register_masking, register_target
from models.masking import random_squares
from models.patches import masks_from_noise, patchify
from util.errors import UsageError


def drawn(config, indices=range(64), epoch=0):
    return WithMasks(config)(None, None, Draws(0, epoch, np.array(indices)))[1:]


def hidden_of(config, *which):
    keep, restore = drawn(config, *which)
    return (restore >= keep.shape[1]).view(-1, *config.grid)


@pytest.mark.parametrize("seed", range(16))
def test_blocks_hide_exactly_the_count_in_whole_squares_on_any_grid(seed):
    generator = np.random.default_rng(seed)
    group, rows, columns = (int(generator.integers(*bounds)) for bounds in ((1, 4), (1, 12), (4, 12)))
    ratio, size = generator.uniform(0.05, 0.75), (4 * group * rows, 4 * group * columns)
    config = MAEConfig(**SMALL, input_size=size, masking="block", mask_ratio=ratio, mask_downsampling=group)
    (keep, restore), hidden = drawn(config), hidden_of(config)
    assert keep.shape[1] == int(rows * columns * (1 - ratio)) * group**2
    assert torch.equal(restore.gather(1, keep), torch.arange(keep.shape[1]).expand_as(keep))
    assert set(patchify(hidden[:, None], group).sum(dim=2).unique().tolist()) == {0, group**2}


def test_blocks_are_contiguous_and_fall_everywhere():
    config = MAEConfig(**SMALL, input_size=56, mask_ratio=0.4)
    blocks, scattered = (hidden_of(replace(config, masking=name), range(500)) for name in ("block", "random"))
    pieces = [np.mean([ndimage.label(mask)[1] for mask in masks.numpy()]) for masks in (blocks, scattered)]
    assert pieces[0] < 2.5 and pieces[1] > 15
    shares = blocks.float().mean(dim=0)
    assert shares.min() > 0.02 and shares.max() < 0.9 and len(blocks.unique(dim=0)) > 490


def test_an_images_blocks_depend_on_its_index_and_epoch_and_not_on_its_batch():
    config = MAEConfig(**SMALL, input_size=32, masking="block")
    together = drawn(config)[1]
    assert torch.equal(torch.cat([drawn(config, [index])[1] for index in range(64)]), together)
    assert not (drawn(config, epoch=1)[1] == together).all(dim=1).any()


def test_pred_share_takes_any_hidden_patch_equally_often_whatever_the_scores():
    register_masking("lowest")(lambda draw, grid, count: torch.arange(16).view(grid))
    restore = drawn(MAEConfig(**SMALL, input_size=16, masking="lowest"), range(2000))[1]
    assert (restore[:, :4] < 4).all()
    torch.testing.assert_close((restore[:, 4:] < 7).float().mean(dim=0), torch.full((12,), 0.25), rtol=0, atol=0.04)


def test_the_random_rule_is_the_one_that_is_registered():
    draws, config = Draws(0, 0, np.arange(64)), MAEConfig(**SMALL, input_size=(16, 32))
    scores = random_squares(lambda count: draws.uniform("mask", count), config.grid, 24)
    torch.testing.assert_close(drawn(config), masks_from_noise(scores.flatten(1), config.grid, 0.75))


def test_a_models_own_masks_follow_its_rule():
    mask = MaskedAutoencoder(MAEConfig(**SMALL, input_size=16, masking="rows"))(torch.randn(9, 3, 16, 16))[2]
    assert mask.view(9, 4, 4).sum(dim=2).sort().values.tolist() == [[0, 4, 4, 4]] * 9


def test_blocks_train_with_groups_stages_and_a_share_of_the_predictions(photos):
    flags = "--masking block --patch_size 2 --model none --default_model mae_vit_micro_patch4 --mask_downsampling 2"
    results = train("pretrain", photos, "run", f"{flags} --stage_sizes 8 --cross_decoder --pred_share 0.5")
    assert checkpoint("run")["architecture"]["masking"] == "block" and np.isfinite(results["val_loss"])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda draw, grid, count: draw(16), r"shape \[8, 4, 4\], not \[8, 16\]"),
        (lambda draw, grid, count: draw(16).numpy(), "not ndarray"),
        (lambda draw, grid, count: draw(16).view(-1, *grid) < 2, "hides 16 squares of an image.* asks for 12"),
        (lambda draw, grid, count: (draw(16).view(-1, *grid) - 1).log(), "NaN"),
        (lambda draw, grid, count: torch.rand(grid), "randomness of its own"),
    ],
)
def test_a_faulty_rule_is_refused_before_training(rule, message, photos):
    register_masking("faulty")(rule)
    with pytest.raises((ModelError, UsageError), match=message):
        train("pretrain", photos, "run", "--masking faulty")


@pytest.mark.parametrize(
    "fields",
    [{}, {"in_chans": 5}, {"cross_decoder": True}, {"decoder_downsampling": 2, "pred_downsampling": 2}],
    ids=str,
)
def test_both_paths_score_a_targets_values_on_the_hidden_patches(fields):
    model = MaskedAutoencoder(MAEConfig(**SMALL, **fields, input_size=(16, 32), target="colour"))
    imgs, masks = torch.randn(3, model.config.in_chans, 16, 32), drawn(model.config, range(3))
    loss, pred, mask = model(imgs, *masks)
    side = fields.get("pred_downsampling", 1)
    colours = imgs.unfold(2, 4 * side, 4 * side).unfold(3, 4 * side, 4 * side).mean(dim=(4, 5)).flatten(2).mT
    weights = F.avg_pool2d(mask.view(3, 4, 8), side).flatten(1)
    expected = ((pred - colours).square().mean(dim=2) * weights).sum(dim=1) / weights.sum(dim=1)
    torch.testing.assert_close((model(imgs, *masks, output="losses"), loss), (expected, expected.mean()))


def test_a_target_is_computed_in_full_precision_under_autocast():
    seen = []
    register_target("edges")(lambda imgs, size: seen.append(imgs @ imgs) or patchify(seen[-1], size))
    model = MaskedAutoencoder(MAEConfig(**SMALL, input_size=16, target="edges"))
    with torch.autocast("cpu"):
        model(torch.randn(2, 3, 16, 16))
    assert seen[-1].dtype == torch.float32


@pytest.mark.parametrize("target", [lambda imgs, size: imgs, lambda imgs, size: patchify(imgs, size)[:, 1:]])
def test_a_target_of_another_shape_is_refused(target):
    register_target("faulty")(target)
    with pytest.raises(ModelError, match=r"must return a tensor \[2, 16, any width\]"):
        MaskedAutoencoder(MAEConfig(**SMALL, input_size=16, target="faulty"))


@pytest.mark.parametrize("target", ["colour", "undrawn"])
def test_the_picture_shows_the_target_and_its_prediction_on_one_scale(target):
    register_target("undrawn")(lambda imgs, size: patchify(imgs, size)[..., :7])
    model = MaskedAutoencoder(MAEConfig(**SMALL, input_size=16, target=target))
    images, masks = torch.zeros(2, 3, 16, 16, dtype=torch.uint8), drawn(model.config, range(2))
    images[..., 8:] = 255
    torch.nn.init.zeros_(model.decoder_pred.weight), torch.nn.init.constant_(model.decoder_pred.bias, 100)
    original, _, predicted, drawing = reconstruct(model, images, *masks)
    hidden = hidden_of(model.config, range(2)).repeat_interleave(4, 1).repeat_interleave(4, 2)[:, None]
    assert torch.equal(original, images) and (drawing.int() - images).abs().max() < 32
    assert torch.equal(predicted, drawing.masked_fill(hidden, 255))
