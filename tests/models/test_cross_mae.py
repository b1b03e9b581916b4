"""CrossMAE's decoder and progressive resolution."""

import dataclasses
from functools import partial

import pytest
import timm
import torch
from support import assert_same_moments, assert_same_run, checkpoint, in_processes, log_lines, main, train
from test_mae import SMALL
from torch import nn

import models
from models import MAEConfig, MaskedAutoencoder, ModelError
from models.patches import masks_from_noise, patchify
from models.transfer import transfer
from training.resolution import ResolutionOptions, sizes_by_epoch
from util.errors import UsageError

CROSS = "--cross_decoder --pred_share 0.5 --decoder_depth 2"
STAGES = "--stage_sizes 8 12 --epochs 3"


def cross_model(**changes):
    torch.manual_seed(0)
    model = MaskedAutoencoder(MAEConfig(**SMALL | {"depth": 2} | changes, input_size=16, cross_decoder=True))
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.3)
    return model


def batch(config, count=3):
    squares = config.grid[0] * config.grid[1] // config.mask_downsampling**2
    masks = masks_from_noise(torch.rand(count, squares), config.grid, 0.75, config.mask_downsampling)
    return torch.randn(count, 3, *config.input_size), *masks


def by_the_paper(model, image, keep):
    """Every patch of one image, by PyTorch's own attention layer."""
    embedded = model.patch_embed.proj(image).flatten(1).T + model.pos_embed[0, 1:]
    layers = [torch.cat([model.cls_token[0], embedded[keep]])[None]]
    for block in model.blocks:
        layers.append(block(layers[-1]))
    x = model.mask_token + model.decoder_pos_embed[:, 1:]
    for block, weights in zip(model.decoder_blocks, model.decoder_mix.weight, strict=True):
        context = model.norm(sum(weight * layer for weight, layer in zip(weights, layers, strict=True)))
        attention, own = nn.MultiheadAttention(8, 2, kdim=16, vdim=16, batch_first=True), block.attn
        attention.load_state_dict(
            {f"{name}_proj_weight": getattr(own, name).weight for name in "qkv"}
            | {"in_proj_bias": torch.cat([own.q.bias, own.k.bias, own.v.bias])}
            | {"out_proj.weight": own.proj.weight, "out_proj.bias": own.proj.bias}
        )
        x = x + attention(block.norm1(x), context, context)[0]
        x = x + block.mlp(block.norm2(x))
    return model.decoder_pred(model.decoder_norm(x))[0]


def test_predictions_are_those_of_pytorchs_cross_attention():
    model = cross_model()
    images, keep, restore = batch(model.config)
    expected = torch.stack([by_the_paper(model, image, ids) for image, ids in zip(images, keep, strict=True)])
    torch.testing.assert_close(model(images, keep, restore)[1], expected)


def test_training_scores_the_share_and_evaluation_all_hidden_patches():
    model = cross_model(pred_share=0.25)
    images, keep, restore = batch(model.config)
    errors = (model(images, keep, restore)[1] - patchify(images, 4)).square().mean(dim=2)
    for training, last_rank in ((True, 4 + 3), (False, 16)):
        chosen = (restore >= 4) & (restore < last_rank)
        expected = (errors * chosen).sum(dim=1) / chosen.sum(dim=1)
        torch.testing.assert_close(model.train(training)(images, keep, restore, output="losses"), expected)


def test_hidden_pixels_never_reach_a_prediction_and_every_weight_learns():
    model = cross_model(pred_share=0.5)
    images, keep, restore = batch(model.config)
    _, pred, mask = model(images.requires_grad_(), keep, restore)
    seen = patchify(torch.autograd.grad(pred.sum(), images)[0], 4).abs().sum(dim=2) > 0
    assert torch.equal(seen, mask == 0)
    model(images, keep, restore, output="losses").mean().backward()
    assert [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None] == []


@pytest.mark.parametrize("output", ["all", "losses"])
@pytest.mark.parametrize(
    "fields", [{}, {"cross_decoder": True}, {"decoder_downsampling": 2, "mask_downsampling": 2}], ids=str
)
def test_a_stage_computes_what_the_model_loaded_at_that_size_does(fields, output):
    model = MaskedAutoencoder(MAEConfig(**SMALL, **fields, input_size=(32, 48)))
    keys, smaller = list(model.state_dict()), MaskedAutoencoder(dataclasses.replace(model.config, input_size=(16, 24)))
    transfer(models.formats.weights.Weights(model.config, model.state_dict(), model.card, "model"), smaller)
    inputs = batch(smaller.config)
    with pytest.raises(ModelError, match="takes images of shape"):
        model(*inputs)
    assert model.accept_size((16, 24)) == smaller.config and list(model.state_dict()) == keys
    torch.testing.assert_close(model(*inputs, output=output), smaller(*inputs, output=output))


def test_stages_train_at_their_sizes_and_evaluate_at_the_full_one(photos, monkeypatch):
    seen, forward = [], MaskedAutoencoder.forward

    def watched(model, imgs, *masks, **output):
        seen.append((model.training, imgs.shape[-1]))
        return forward(model, imgs, *masks, **output)

    monkeypatch.setattr(MaskedAutoencoder, "forward", watched)
    train("pretrain", photos, "run", "--stage_sizes 8 12 --stage_ends 0.5 0.75 --epochs 4")
    assert [side for training, side in seen if training] == [8] * 12 + [12] * 6 + [16] * 6
    assert {side for training, side in seen if not training} == {16}


@pytest.mark.parametrize(("epochs", "sides", "skipped"), [(1, [16], "8 and 12"), (2, [8, 16], "12")])
def test_a_short_run_ends_at_the_full_size_and_names_the_stages_that_it_skips(epochs, sides, skipped, capsys):
    options = ResolutionOptions(stage_sizes=(8, 12), epochs=epochs)
    assert sizes_by_epoch(options, MAEConfig(**SMALL, input_size=16)) == [(side, side) for side in sides]
    assert f"stage at {skipped} pixels" in capsys.readouterr().err


def test_a_run_with_both_resumes_within_a_stage_and_feeds_the_other_commands(photos):
    flags = f"{CROSS} {STAGES} --resume auto"
    whole = train("pretrain", photos, "whole", flags)
    train("pretrain", photos, "broken", f"{flags} --max_steps 8")
    train("pretrain", photos, "broken", f"{flags} --activation_checkpointing")
    assert_same_run("broken", "whole")
    assert whole["val_loss"] < log_lines("whole")[0]["val_loss"]

    assert train("finetune", photos, "classifier", "--finetune whole --max_steps 1")["steps"] == 1
    main("visualize", f"--checkpoint whole --input {photos}/val --output sheet.png")
    main("export", "--checkpoint whole --format timm --output encoder")
    images = torch.randn(2, 3, 16, 16)
    exported = timm.create_model("local-dir:encoder", pretrained=True).eval()
    torch.testing.assert_close(exported(images), models.load("whole")(images, output="features"))
    with pytest.raises(ModelError, match="no cross-attention decoder"):
        main("export", "--checkpoint whole --format transformers --output all")


@pytest.mark.parametrize(("first", "then"), [("", CROSS), (CROSS, "--no_cross_decoder")])
def test_pretraining_continues_with_the_other_decoder(first, then, photos):
    train("pretrain", photos, "first", f"{first} --max_steps 1")
    train("pretrain", photos, "then", f"--init first {then} --max_steps 1 --lr 0")
    before, after = checkpoint("first"), checkpoint("then")
    assert after["architecture"]["cross_decoder"] == (not before["architecture"]["cross_decoder"])
    assert torch.equal(before["model"]["blocks.1.mlp.fc2.weight"], after["model"]["blocks.1.mlp.fc2.weight"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pred_share 0.5", "needs cross_decoder"),
        ("--cross_decoder --decoder_downsampling 2", "leave decoder_downsampling at 1"),
        ("--stage_sizes 10", "whole patches of 4"),
        ("--stage_sizes 16", "not a smaller version"),
        ("--stage_sizes 4", "leaves 0 of 1"),
        ("--stage_sizes 12 --mask_downsampling 2", "does not divide the 3×3 grid"),
        ("--stage_sizes 8 12 --stage_ends 0.5", "one value for each"),
        ("--stage_sizes 8 12 --stage_ends 0.6 0.3 --epochs 10", "rising --stage_ends"),
    ],
)
def test_impossible_options_are_refused_before_training(flags, message, photos):
    with pytest.raises((UsageError, ModelError), match=message):
        train("pretrain", photos, "run", flags)


@pytest.mark.processes
@pytest.mark.parametrize("flags", ["", "--fsdp --activation_checkpointing"])
def test_two_ranks_give_one_ranks_answer(flags, photos):
    run = partial(train, "pretrain", photos)
    expected = run("one", f"{CROSS} {STAGES} --max_steps 8")
    ranks = in_processes(run, "two", f"{CROSS} {STAGES} --max_steps 8 --batch_size 4 {flags}", ranks=2)
    assert ranks[0].value["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
    assert_same_moments("two", "one")


@pytest.mark.xla
@pytest.mark.processes
def test_xla_compiles_once_for_each_stage_and_gives_eagers_answer(photos):
    flags = f"{CROSS} --depth 1 --stage_sizes 8 --epochs 4 --activation_checkpointing"
    found = in_processes(train, "pretrain", photos, "xla", f"{flags} --xla")[0].value
    first, *later = (line["xla_compiles"] for line in log_lines("xla"))
    assert later == [first, first + 1, first + 1] and found["xla_fallbacks"] == []
    assert found["val_loss"] == pytest.approx(train("pretrain", photos, "eager", flags)["val_loss"], rel=1e-3)
