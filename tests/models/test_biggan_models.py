"""BigGAN's networks against the recorded numbers, their own plain form and closed forms."""

import copy
import dataclasses
import json
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import REFERENCE
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from data_pipeline.augmentation.diffaugment import diff_augment
from models.biggan import (
    BigGANConfig,
    Discriminator,
    Generator,
    GeneratorDiscriminator,
    from_state_dict,
    hinge_d,
    hinge_g,
    interpolate,
    is_biggan,
    orthogonal_penalty_,
    standing_statistics,
    truncated_noise,
)
from models.biggan.layers import Attention
from models.biggan.spectral import SNLinear
from models.errors import ModelError

CASES = ["biggan_32", "biggan_64_shared_hier", "biggan_deep_64"]
HIER = {"G_shared": True, "hier": True, "shared_dim": 6}
DEEP = {**HIER, "model": "BigGANdeep", "G_depth": 2, "D_depth": 2}
VARIANTS = {
    "tables": {},
    "shared_thin": {"G_shared": True, "D_thin": True, "G_init": "N02", "D_init": "xavier"},
    "hier_attention": {**HIER, "G_attn": "8_16", "D_attn": "8"},
    "deep": {**DEEP, "G_attn": "16", "D_attn": "16"},
}
each_variant = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tiny(**options):
    defaults = {"resolution": 32, "n_classes": 5, "G_ch": 2, "D_ch": 2, "dim_z": 15, "G_attn": "0", "D_attn": "0"}
    return BigGANConfig(**defaults | options)


def pair(config, folded=True):
    """Both networks, with attention switched on: it starts as the identity."""
    both = GeneratorDiscriminator(Generator(config, folded), Discriminator(config, folded))
    for name, parameter in both.named_parameters():
        if name.endswith("gamma"):
            torch.nn.init.constant_(parameter, 0.5)
    return both


def inputs(G, count=3):
    return torch.randn(count, G.dim_z), torch.randint(G.config.n_classes, (count,))


def recorded(case, name):
    return torch.load(REFERENCE / case / f"{name}.pth", weights_only=True)


def changed(module, before):
    return {key for key, value in module.state_dict().items() if not torch.equal(value, before[key])}


@pytest.mark.parametrize("build", ["from_weights", "from_flags", "from_flags_plain"])
@pytest.mark.parametrize("case", CASES)
def test_recorded_images_scores_and_gradients_match(case, build):
    expected = load_file(REFERENCE / case / "expected.safetensors")
    if build == "from_weights":
        G, D = from_state_dict(recorded(case, "G")), from_state_dict(recorded(case, "D"))
    else:
        config = BigGANConfig(**json.loads((REFERENCE / case / "case.json").read_text())["flags"])
        G, D = Generator(config, build == "from_flags"), Discriminator(config, build == "from_flags")
        G.load_state_dict(recorded(case, "G"))
        D.load_state_dict(recorded(case, "D"))
    actual = {}
    for mode in ("eval", "train"):
        images = actual[f"images_{mode}"] = G.train(mode == "train")(expected["z"], expected["labels"])
        actual[f"scores_{mode}"] = D.train(mode == "train")(images, expected["labels"])
    hinge_g(actual["scores_train"]).backward()
    actual |= {"grad.linear.weight": G.linear.weight.grad, "grad.linear.bias": G.linear.bias.grad}
    assert_close(actual, {key: expected[key] for key in actual}, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_keys_come_in_the_order_by_which_the_original_numbers_its_optimizer_state(case):
    for name in ("G", "D"):
        assert list(from_state_dict(recorded(case, name)).state_dict()) == list(recorded(case, name))


@each_variant
def test_folded_equals_plain_in_outputs_and_in_a_gradient_for_every_parameter(options):
    folded, plain = pair(tiny(**options)).double(), pair(tiny(**options), folded=False).double()
    plain.load_state_dict(folded.state_dict())
    z, labels = inputs(folded.G)
    results = []
    for both in (folded, plain):
        scores, _, images = both(z.double(), labels, train_G=True, return_images=True)
        results.append((scores, images, torch.autograd.grad(scores.sum(), list(both.parameters()))))
    assert_close(*results, atol=1e-9, rtol=1e-9)


def test_folding_saves_three_tenths_of_the_arithmetic():
    def operations(folded):
        both = pair(tiny(G_ch=8, D_ch=8), folded)
        with FlopCounterMode(display=False) as counter:
            both(*inputs(both.G))
        return counter.get_total_flops()

    assert operations(True) < 0.7 * operations(False)


@pytest.mark.parametrize("options", [{}, {**HIER, "D_thin": True}, DEEP], ids=["tables", "hier_thin", "deep"])
@pytest.mark.parametrize(("resolution", "channels"), [(32, 1), (64, 2), (128, 3), (256, 4)])
def test_every_size_runs_and_is_rebuilt_from_its_weights_alone(resolution, channels, options):
    both = pair(tiny(resolution=resolution, channels=channels, G_attn="8", D_attn="8_4", **options)).eval()
    G, D = from_state_dict(both.G.state_dict()), from_state_dict(both.D.state_dict())
    z, labels = inputs(G, 1)
    scores, _, images = both(z, labels, return_images=True)
    assert images.shape == (1, channels, resolution, resolution)
    assert images.abs().max() <= 1
    assert scores.shape == (1, 1)
    assert_close((G(z, labels), D(images, labels)), (images, scores))
    Generator(BigGANConfig(**dataclasses.asdict(G.config))).load_state_dict(G.state_dict())
    Discriminator(BigGANConfig(**dataclasses.asdict(D.config))).load_state_dict(D.state_dict())


@pytest.mark.parametrize(("width", "padded"), [(96, [16, 16, 48]), (24, [8, 8, 16]), (192, [24, 24, 96])])
def test_attention_on_a_tensor_that_claims_to_be_on_cuda_pads_its_widths_and_computes_the_same(
    width, padded, monkeypatch
):
    attention, x = Attention(width, 1e-8).eval().double(), torch.randn(2, width, 4, 4, dtype=torch.float64)
    torch.nn.init.ones_(attention.gamma)
    widths, attend = [], F.scaled_dot_product_attention

    def outputs():
        y = attention(x)
        return y, torch.autograd.grad(y.square().sum(), [*attention.parameters()])

    def watched(*inputs, **keywords):
        widths.extend(tensor.shape[-1] for tensor in inputs)
        return attend(*inputs, **keywords)

    expected = outputs()
    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert_close(outputs(), expected)
    assert widths == padded


def test_hier_rounds_z_down_to_whole_chunks():
    assert Generator(tiny(**HIER, resolution=128, dim_z=128)).dim_z == 126


@each_variant
def test_eval_gives_the_same_image_in_a_batch_of_1_and_of_64_and_changes_nothing(options):
    both = pair(tiny(**options))
    both(*inputs(both.G, 8))
    z, labels = inputs(both.G, 64)
    before, stream = copy.deepcopy(both.state_dict()), torch.get_rng_state()
    many, one = (both.eval()(z[:n], labels[:n], return_images=True) for n in (64, 1))
    assert_close((one.images, one.fake_scores), (many.images[:1], many.fake_scores[:1]), atol=1e-4, rtol=1e-4)
    assert not changed(both, before)
    assert torch.equal(torch.get_rng_state(), stream)


def test_training_passes_converge_on_the_largest_singular_value():
    layer = SNLinear(7, 5, eps=1e-8)
    for _ in range(200):
        weight = layer.normalized_weight()
    assert_close(layer.sv0[0], torch.linalg.matrix_norm(layer.weight.detach(), 2))
    assert_close(torch.linalg.matrix_norm(weight, 2), torch.tensor(1.0))


def test_autocast_leaves_spectral_norm_and_statistics_in_float32():
    G = Generator(tiny(**HIER))
    exact, seen = copy.deepcopy(G), []

    def batch_norm(x, *rest):
        seen.append(x.dtype)
        return F.batch_norm(x, *rest)

    for module in G.modules():
        if hasattr(module, "batch_norm"):
            module.batch_norm = batch_norm
    z, labels = inputs(G, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert G(z, labels).dtype == torch.bfloat16
    exact(z, labels)
    assert seen == [torch.float32] * 7  # two norms in each of three blocks, and the last
    assert not any(key.endswith(("u0", "sv0")) for key in changed(G, exact.state_dict()))


@pytest.mark.parametrize("split_D", [False, True])
def test_combined_forward_scores_the_augmented_images_and_returns_the_plain_ones(split_D):
    both = pair(tiny()).eval()
    z, labels = inputs(both.G)
    real, real_labels = torch.randn(2, 3, 32, 32), torch.tensor([4, 1])
    fake = both.G(z, labels)
    expected = both.D(-fake, labels), both.D(-real, real_labels), fake
    batches = []
    both.D.register_forward_pre_hook(lambda _, args: batches.append(len(args[0])))
    actual = both(z, labels, real, real_labels, split_D=split_D, augment=torch.neg, return_images=True)
    assert_close(tuple(actual), expected, atol=1e-4, rtol=1e-4)
    assert batches == ([3, 2] if split_D else [5])
    assert both(z, labels)[1:] == (None, None)
    with pytest.raises(ValueError, match="real_labels"):
        both(z, labels, real)


@pytest.mark.parametrize("train_G", [False, True])
def test_gradients_reach_G_only_when_asked(train_G):
    both = pair(tiny())
    z, labels = inputs(both.G)
    fake, real, _ = both(z, labels, torch.randn(3, 3, 32, 32), labels, train_G=train_G, split_D=True)
    hinge_d(fake, real).backward()
    assert {parameter.grad is not None for parameter in both.G.parameters()} == {train_G}
    assert all(parameter.grad is not None for parameter in both.D.parameters())


def test_an_interleaved_batch_gets_the_scores_and_the_augmentation_of_a_joined_one():
    both, scores = pair(tiny()).eval(), []
    batch = *inputs(both.G), torch.randn(3, 3, 32, 32), torch.tensor([4, 0, 2])
    for interleave in (False, True):
        torch.manual_seed(1)
        scores.append(both(*batch, augment=partial(diff_augment, interleaved=interleave), interleave=interleave))
    assert_close(*scores)


def test_hinge_losses_match_a_worked_example():
    fake, real = torch.tensor([[-3.0], [0.5]]), torch.tensor([[2.0], [0.5], [-1.5]])
    assert hinge_d(fake, real) == 1.5 / 2 + 3 / 3
    assert hinge_g(fake) == 1.25


def test_orthogonal_penalty_adds_what_autograd_finds_and_spares_the_shared_embedding():
    G = Generator(tiny(**HIER, G_init="xavier")).double()
    for parameter in G.parameters():
        parameter.grad = torch.ones_like(parameter)
    expected = copy.deepcopy(G)
    for name, parameter in expected.named_parameters():
        parameter.grad = torch.ones_like(parameter)
        if parameter.ndim > 1 and name != "shared.weight":
            w = parameter.flatten(1)
            (0.3 / 2 * (w @ w.T * (1 - torch.eye(len(w)))).square().sum()).backward()
    orthogonal_penalty_(G, 0.3)
    assert_close([p.grad for p in G.parameters()], [p.grad for p in expected.parameters()])


@pytest.mark.parametrize("bound", [0.04, 0.5, 2.0, None])
def test_truncated_noise_follows_the_truncated_normal_distribution(bound):
    stream = torch.get_rng_state()
    z = truncated_noise(500, 100, bound, torch.Generator().manual_seed(0)).flatten().sort().values
    mass = 1 if bound is None else math.erf(bound / math.sqrt(2))
    assert_close(0.5 + torch.erf(z / math.sqrt(2)) / (2 * mass), torch.linspace(0, 1, len(z)), atol=0.01, rtol=0)
    assert z.abs().max() <= (bound or math.inf)
    assert torch.equal(torch.get_rng_state(), stream)


def test_standing_statistics_are_the_mean_over_batches_and_change_nothing_else():
    G = Generator(tiny(**HIER))
    norm, seen = G.output_layer[0], []
    norm.register_forward_pre_hook(lambda _, args: seen.append(torch.var_mean(args[0], (0, 2, 3))))
    before, stream = copy.deepcopy(G.state_dict()), torch.get_rng_state()
    standing_statistics(G, 3, 4, torch.Generator().manual_seed(0))
    variances, means = map(torch.stack, zip(*seen, strict=True))
    assert len(means.unique(dim=0)) == 3
    assert_close((norm.stored_mean, norm.stored_var), (means.mean(0), variances.mean(0)))
    assert changed(G, before) == {key for key in before if ".stored_" in key}
    assert torch.equal(torch.get_rng_state(), stream)
    assert all(module.training for module in G.modules())
    assert norm.momentum == 0.1


def test_interpolation_is_even_and_includes_both_ends():
    path = interpolate(torch.tensor([[0.0, 4.0]]), torch.tensor([[2.0, 0.0]]), 3)
    assert path.tolist() == [[[0, 4], [1, 2], [2, 0]]]


def test_loading_follows_the_keys_where_only_some_stages_of_a_size_have_attention():
    state = Discriminator(tiny(D_attn="8")).state_dict()
    state = {key: value for key, value in state.items() if not key.startswith("blocks.2.1.")}
    assert from_state_dict(state).state_dict().keys() == state.keys()


def test_loading_takes_overrides_and_leaves_the_random_stream_alone():
    stream = torch.get_rng_state()
    assert from_state_dict(recorded("biggan_32", "G"), SN_eps=1e-6).linear.eps == 1e-6
    assert torch.equal(torch.get_rng_state(), stream)
    with pytest.raises(ModelError, match="no option num_heads"):
        from_state_dict(recorded("biggan_32", "G"), num_heads=2)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("G", "blocks.1.0.conv1.bias", None, "blocks.1.0.conv1.bias is missing"),
        ("G", "blocks.2.0.conv1.weight", None, "blocks of widths"),
        ("G", "extra", torch.zeros(1), "extra is unexpected"),
        ("D", "embed.weight", None, "lack embed.weight"),
        ("D", "linear.bias", torch.zeros(2), "linear.bias has shape"),
        ("D", "linear.u0", None, "not a BigGAN"),
        ("D", "embed.weight", torch.zeros(5), "not its shapes"),
        ("D", "embed.weight", torch.zeros(1).expand(5, 16), "fewer numbers than its shape claims"),
    ],
)
def test_damaged_weights_are_refused_with_the_cause(name, key, value, message):
    state = {k: v for k, v in (recorded("biggan_32", name) | {key: value}).items() if v is not None}
    assert is_biggan(state) == (key != "linear.u0")
    with pytest.raises(ModelError, match=message):
        from_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resolution": 48}, "resolution must be one of 32, 64, 128, 256"),
        ({"G_init": "zeros"}, "G_init"),
        ({"n_classes": 0}, "n_classes"),
        ({"hier": True}, "hier needs G_shared"),
        ({"model": "BigGANdeep"}, "BigGANdeep needs G_shared"),
        ({**HIER, "dim_z": 3}, "4 chunks"),
        ({"D_depth": 2}, "needs model BigGANdeep"),
        ({"G_attn": "3264"}, "G_attn"),
        ({"D_attn": "16", "D_ch": 1}, "at least 8 channels"),
        ({**DEEP, "resolution": 128, "G_ch": 1}, "G_ch is too small"),
    ],
)
def test_impossible_architectures_are_refused_with_the_cause(options, message):
    with pytest.raises(ModelError, match=message):
        tiny(**options)
