import dataclasses
import json
import math

import pytest
import torch
from safetensors.torch import load_file
from support import REFERENCE, hub_folder
from torch.utils.flop_counter import FlopCounterMode

import models
from models import MAE_SIZES, MAEConfig, MaskedAutoencoder, ModelError
from models.patches import masks_from_noise, patchify, sincos_positions, unpatchify
from training.optimizers import TracedAdamW, adamw, decay_groups
from training.state import restore

CASES = sorted(path.name for path in REFERENCE.glob("mae_*"))
SMALL = {"patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
SMALL |= {"decoder_embed_dim": 8, "decoder_depth": 2, "decoder_num_heads": 2}


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def recorded(case, file="checkpoint.pth"):
    overrides = json.loads((REFERENCE / case / "case.json").read_text())["load"]
    expected = load_file(REFERENCE / case / "expected.safetensors")
    inputs = [expected[name] for name in ("imgs", "ids_keep", "ids_restore")]
    return models.load(REFERENCE / case / file, **overrides), inputs, expected


def loss_of(model, inputs, lean):
    return model(*inputs, output="losses").mean() if lean else model(*inputs)[0]


def losses_over(steps, model, optimizer, inputs, lean):
    for group in optimizer.param_groups:
        group["lr"] = 1e-3
    losses = []
    for _ in range(steps):
        losses.append(loss_of(model, inputs, lean))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_outputs_gradients_and_ten_steps_match_the_original(case, lean):
    model, inputs, expected = recorded(case)
    close(
        dict(zip(("loss", "pred", "mask"), model(*inputs), strict=True)),
        {k: expected[k] for k in ("loss", "pred", "mask")},
    )
    loss_of(model, inputs, lean).backward()
    for name in (key for key in expected if key.startswith("grad.")):
        close(model.get_parameter(name.removeprefix("grad.")).grad, expected[name])
    model.zero_grad()
    optimizer = adamw(decay_groups(model, 0.05), (0.9, 0.95))
    assert optimizer.defaults["fused"]
    close(losses_over(10, model, optimizer, inputs, lean), expected["adamw_losses"])


@pytest.mark.parametrize("case", CASES)
def test_keys_are_the_originals_in_its_order_which_numbers_the_optimizer_state(case):
    original = models.loading.open_source(REFERENCE / case / "checkpoint.pth")["model"]
    assert list(recorded(case)[0].state_dict()) == list(original)


def test_xlas_adamw_takes_the_originals_steps():
    model, inputs, expected = recorded("mae_plain")
    optimizer = TracedAdamW(decay_groups(model, 0.05), betas=(0.9, 0.95))
    close(losses_over(10, model, optimizer, inputs, True), expected["adamw_losses"])


def test_the_originals_optimizer_state_continues_with_its_last_five_losses():
    model, inputs, expected = recorded("mae_plain", "after_five_steps.pth")
    optimizer = adamw(decay_groups(model, 0.05), (0.9, 0.95))
    restore(
        optimizer, models.loading.open_source(REFERENCE / "mae_plain/after_five_steps.pth")["optimizer"], "optimizer"
    )
    close(losses_over(5, model, optimizer, inputs, True), expected["adamw_losses"][5:])


@pytest.mark.hub
def test_the_published_vit_base_matches_transformers_under_the_same_mask():
    from transformers import ViTMAEForPreTraining

    folder = hub_folder("facebook/vit-mae-base")
    ours, theirs = models.load("facebook/vit-mae-base"), ViTMAEForPreTraining.from_pretrained(folder).eval()
    torch.manual_seed(0)
    imgs, noise = torch.randn(1, 3, 224, 224), torch.rand(1, 196)
    masks = masks_from_noise(noise, (14, 14), 0.75)
    with torch.no_grad():
        expected = theirs(imgs, noise=noise)
        close(ours(imgs, *masks), (expected.loss, expected.logits, expected.mask))
        close(ours(imgs, *masks, output="losses")[0], expected.loss)
    assert ours.config.norm_eps == theirs.config.layer_norm_eps


@pytest.mark.parametrize("seed", range(12))
def test_the_lean_path_equals_the_plain_one_for_any_shape_and_options(seed):
    torch.manual_seed(seed)

    def any_of(*values):
        return values[torch.randint(len(values), ())]

    down = any_of(1, 1, 2)
    config = MAEConfig(
        **SMALL,
        input_size=any_of((16, 16), (16, 32), (32, 16)),
        in_chans=any_of(1, 3, 13),
        norm_pix_loss=any_of(True, False),
        no_k_bias_in_vit=any_of(True, False),
        mask_downsampling=any_of(1, 2),
        decoder_downsampling=down,
        pred_downsampling=any_of(1, down),
    )
    model, imgs = MaskedAutoencoder(config), torch.randn(any_of(1, 3), config.in_chans, *config.input_size)
    gradients = []
    for lean in (False, True):
        torch.manual_seed(seed)
        gradients.append(
            torch.autograd.grad(loss_of(model, [imgs], lean), [p for p in model.parameters() if p.requires_grad])
        )
    torch.testing.assert_close(*gradients)


def test_the_lean_path_does_less_arithmetic():
    model, counts = MaskedAutoencoder(MAEConfig(**SMALL, input_size=32)), []
    for lean in (False, True):
        with FlopCounterMode(display=False) as counter:
            loss_of(model, [torch.randn(2, 3, 32, 32)], lean)
        counts.append(counter.get_total_flops())
    assert counts[1] < 0.95 * counts[0]


@pytest.mark.parametrize(
    ("name", "encoder_millions"),
    [
        ("mae_vit_base_patch16", 86),
        ("mae_vit_large_patch16_dec512d8b", 303),
        ("mae_vit_huge_patch14", 631),
        ("mae_vit_tiny_patch16", 6),
    ],
)
def test_named_encoders_have_the_published_parameter_counts(name, encoder_millions):
    with torch.device("meta"):
        model = MaskedAutoencoder(MAEConfig(**MAE_SIZES[name]))
    count = sum(p.numel() for key, p in model.named_parameters() if not key.startswith("decoder"))
    assert round(count / 1e6) == encoder_millions


def test_every_name_says_what_it_builds():
    long_sequence = [f"mae_vit_base_patch{p}_dec384d12h8b" for p in (4, 8, 16, 24, 32, 64)]
    long_sequence += [f"mae_vit_large_patch{p}_dec512d16h8b" for p in (4, 8, 16, 24, 32)]
    for name in long_sequence:
        c = MAEConfig(**MAE_SIZES[name], input_size=384)
        assert name.endswith(f"patch{c.patch_size}_dec{c.decoder_embed_dim}d{c.decoder_num_heads}h{c.decoder_depth}b")
    assert tuple(MAE_SIZES["mae_vit_tiny_patch4"].values()) == (4, 192, 12, 3, 192, 4, 3)


def test_positions_on_a_non_square_grid_follow_the_closed_form():
    table, row, column = sincos_positions((2, 5), 8)[0], 1, 3
    expected = [wave(at * f) for at in (column, row) for wave in (math.sin, math.cos) for f in (1, 0.01)]
    close(table[1 + row * 5 + column], torch.tensor(expected))
    assert not table[0].any()


def test_grouped_masks_hide_whole_squares():
    ids_keep, ids_restore = masks_from_noise(torch.rand(5, 8), (4, 8), 0.75, group=2)
    hidden = (ids_restore >= 8).view(5, 1, 4, 8)
    assert ids_keep.shape == (5, 8) and not hidden.flatten(1).gather(1, ids_keep).any()
    assert set(patchify(hidden, 2).sum(dim=2).flatten().tolist()) == {0, 4}


def test_unpatchify_undoes_patchify():
    images = torch.randn(2, 5, 8, 12)
    assert torch.equal(unpatchify(patchify(images, 4), 4, (8, 12)), images)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_size": (30, 32)}, "patch_size 4 does not divide input_size 30×32"),
        ({"num_heads": 3}, "num_heads 3 does not divide"),
        ({"mask_downsampling": 3}, "mask_downsampling 3 does not divide"),
        ({"pred_downsampling": 2}, "pred_downsampling 2 does not divide"),
    ],
)
def test_impossible_architectures_are_refused_by_name(change, message):
    with pytest.raises(ModelError, match=message):
        dataclasses.replace(MAEConfig(**SMALL, input_size=32), **change)
