"""DiffAugment against the operations and ranges of its paper."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from data_pipeline.augmentation.diffaugment import cutout, diff_augment, jitter_color, translate


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_translation_is_a_crop_of_the_zero_padded_image_by_any_offset_up_to_an_eighth():
    image = torch.rand(2, 8, 16) + 1
    padded = F.pad(image, (2, 2, 1, 1))
    crops = torch.stack([padded[:, top : top + 8, left : left + 16] for top in range(3) for left in range(5)])
    assert torch.equal(translate(image.expand(300, -1, -1, -1)).unique(dim=0), crops.unique(dim=0))


def test_cutout_zeroes_a_box_of_half_the_sides_centred_anywhere():
    boxes = torch.ones(5, 9, 2, 4, 8)
    for row in range(5):
        for column in range(9):
            boxes[row, column, :, max(row - 1, 0) : row + 1, max(column - 2, 0) : column + 2] = 0
    assert torch.equal(cutout(torch.ones(1000, 2, 4, 8)).unique(dim=0), boxes.flatten(0, 1).unique(dim=0))


def test_brightness_saturation_and_contrast_are_uniform_over_their_ranges():
    image = torch.tensor([[[2.0, 0.0]], [[0.0, -2.0]]])  # mean 0, grey levels ±1, channels ±1 about them
    out = jitter_color(image.expand(4000, -1, -1, -1))[:, :, 0]
    grey = out.mean(1)
    brightness, contrast = grey.mean(1), (grey[:, 0] - grey[:, 1]) / 2
    saturation = (out[:, 0, 0] - grey[:, 0]) / contrast
    for values, low, high in ((brightness, -0.5, 0.5), (saturation, 0, 2), (contrast, 0.5, 1.5)):
        assert_close(values.sort().values, torch.linspace(low, high, 4000), atol=0.03 * (high - low), rtol=0)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_gradient_matches_finite_differences_for_any_channel_count(channels):
    def augment(images):
        torch.manual_seed(1)
        return diff_augment(images)

    images = torch.randn(2, channels, 5, 6, dtype=torch.float64, requires_grad=True)
    assert augment(images).shape == images.shape
    assert torch.autograd.gradcheck(augment, images)


def test_all_three_operations_apply_with_fresh_numbers_for_each_image_and_call():
    images = torch.ones(64, 3, 16, 16)
    out = diff_augment(images)
    zeros = out[:, 0] == 0
    assert len(out.amax((1, 2, 3)).unique()) == 64  # colour
    assert zeros.all(2).any()  # only translation empties a whole row
    assert zeros[:, 8, 8].any()  # only cutout reaches the centre
    assert not torch.equal(out, diff_augment(images))


def test_a_policy_without_colour_moves_and_blanks_pixels_but_changes_none():
    images = torch.full((20, 3, 16, 16), 0.25)
    assert diff_augment(images, ("translation", "cutout")).unique().tolist() == [0, 0.25]
    assert diff_augment(images, ("color",)).ne(0).all()
