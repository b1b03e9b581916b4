"""Initial weights, dropped paths and BYOL's crops follow the distributions that their papers give."""

import copy
import itertools
import math
import random

import numpy as np
import pytest
import torch
from scipy import stats

import models
from data_pipeline.draws import Draws
from data_pipeline.views import ResizedCropView
from models.biggan import BigGANConfig, Discriminator, Generator

ENCODER = {"input_size": 8, "patch_size": 4, "embed_dim": 256, "depth": 1, "num_heads": 2}
UNLIKELY = 1e-4  # the p-value below which a sample is not of that distribution


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def follows(values, distribution):
    return stats.kstest(torch.as_tensor(values).detach().flatten()[:20_000], distribution.cdf).pvalue > UNLIKELY


def within(bound):
    return stats.uniform(-bound, 2 * bound)


def glorot(inputs, outputs):
    return within(math.sqrt(6 / (inputs + outputs)))


def assert_starts_as_maes_vit(parameters):
    """The patch embedding counts as a linear layer, and queries, keys and values as one matrix."""
    for name, value in parameters.items():
        if name.endswith("_token"):
            assert follows(value, stats.norm(0, 0.02)), name
        elif name.endswith("bias") and name != "patch_embed.proj.bias":
            assert not value.any(), name
        elif "norm" in name:
            assert (value == 1).all(), name
        elif name == "patch_embed.proj.bias":  # a convolution's default
            assert follows(value, within(1 / math.sqrt(3 * 4 * 4)))
        elif not name.endswith("pos_embed"):
            assert follows(value, glorot(value[0].numel(), len(value))), name


@pytest.mark.parametrize("options", [{}, {"no_k_bias_in_vit": True}, {"cross_decoder": True}])
def test_an_autoencoder_starts_from_glorots_uniform_weights_and_small_normal_tokens(options):
    decoder = {"decoder_embed_dim": 256, "decoder_depth": 1, "decoder_num_heads": 2}
    parameters = dict(models.build(models.MAEConfig(**ENCODER, **decoder, **options)).named_parameters())
    parameters.pop("decoder_mix.weight", None)  # two numbers have no distribution
    assert_starts_as_maes_vit(parameters)


@pytest.mark.parametrize(("probe", "head", "deviation"), [(False, "head", 2e-5), (True, "head.1", 0.01)])
def test_a_classifier_starts_as_the_encoder_does_under_a_nearly_silent_head(probe, head, deviation):
    parameters = dict(models.build(models.ViTConfig(**ENCODER, nb_classes=10, probe_head=probe)).named_parameters())
    assert follows(parameters.pop(f"{head}.weight"), stats.norm(0, deviation))
    assert_starts_as_maes_vit(parameters)


def test_fastnets_head_starts_at_unit_variance():
    model = models.build(models.NamedNetConfig(model="fastnet", input_size=16, nb_classes=100, widths=(32,)))
    assert follows(model.head.weight, within(math.sqrt(3)))


@pytest.mark.parametrize("style", ["ortho", "N02", "xavier"])
@pytest.mark.parametrize("network", [Generator, Discriminator])
def test_every_matrix_of_biggan_starts_in_the_style_asked_for_its_network(network, style):
    other = "N02" if style == "ortho" else "ortho"
    styles = {"G_init": other, "D_init": other, f"{network.__name__[0]}_init": style}
    sizes = {"resolution": 32, "n_classes": 20, "G_ch": 8, "D_ch": 8, "dim_z": 16, "G_attn": "16", "D_attn": "16"}
    parameters = dict(network(BigGANConfig(**sizes, **styles)).named_parameters())
    assert [value.item() for name, value in parameters.items() if name.endswith("gamma")] == [0]
    for name, value in parameters.items():
        if value.ndim < 2:
            continue
        matrix = value.detach().flatten(1)
        if style == "ortho":
            torch.testing.assert_close(torch.linalg.svdvals(matrix), torch.ones(min(matrix.shape)), msg=name)
        else:
            fans = matrix.shape[1], len(value) * value[0, 0].numel()
            assert follows(value, stats.norm(0, 0.02) if style == "N02" else glorot(*fans)), name


@pytest.mark.parametrize(("index", "rate"), [(0, 0), (1, 0.2), (2, 0.4)])
@torch.no_grad()
def test_a_block_drops_each_branch_for_whole_images_at_a_rate_that_rises_with_depth(index, rate):
    config = models.ViTConfig(**ENCODER | {"embed_dim": 8, "depth": 3}, drop_path=0.4)
    block, tokens = models.build(config).blocks[index], torch.randn(1, 5, 8)

    def with_branches_scaled(attention, mlp):
        scaled = copy.deepcopy(block).eval()
        for layer, factor in ((scaled.attn.proj, attention), (scaled.mlp.fc2, mlp)):
            layer.weight *= factor
        return scaled(tokens)

    outputs = block.train()(tokens.expand(4000, -1, -1))
    fates = [(0, rate), (1 / (1 - rate), 1 - rate)]  # a branch's factor, and its chance
    matched = 0
    for (attention, first_chance), (mlp, second_chance) in itertools.product(fates, fates):
        count = ((outputs - with_branches_scaled(attention, mlp)).abs().amax(dim=(1, 2)) < 1e-4).sum().item()
        assert count / 4000 == pytest.approx(first_chance * second_chance, abs=0.025)
        matched += count
    assert matched == 4000


def byol_boxes(height, width, count, *areas):
    view = ResizedCropView((32, 32), *areas, byol=True)
    return torch.stack(view.boxes(height, width, Draws(0, 0, np.arange(count))), dim=1)


def test_byols_box_is_cut_down_to_a_narrow_image_and_not_drawn_again():
    top, left, tall, wide = byol_boxes(1000, 16_000, 2000, 1, 1).T
    assert (top == 0).all() and (tall == 1000).all()
    assert follows(wide, stats.loguniform(4000 * math.sqrt(3 / 4), 4000 * math.sqrt(4 / 3)))
    assert follows(left / (16_000 - wide), stats.uniform())


@pytest.mark.parametrize(("height", "width"), [(240, 320), (400, 100), (6, 6)])
def test_byols_boxes_are_distributed_as_single_draws_clamped_to_the_image(height, width):
    generator, expected = random.Random(0), []
    for _ in range(4000):
        area = height * width * generator.uniform(0.08, 0.9)
        aspect = math.exp(generator.uniform(math.log(3 / 4), math.log(4 / 3)))
        tall, wide = min(height, round(math.sqrt(area / aspect))), min(width, round(math.sqrt(area * aspect)))
        expected.append((generator.randint(0, height - tall), generator.randint(0, width - wide), tall, wide))
    found = byol_boxes(height, width, 4000, 0.08, 0.9)
    assert (found[:, :2] + found[:, 2:] <= torch.tensor([height, width])).all()
    assert (stats.ks_2samp(found, expected, method="asymp").pvalue > UNLIKELY).all()
