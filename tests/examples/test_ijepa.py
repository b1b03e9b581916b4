"""examples/ijepa.py: that it is the paper's method, and that a method outside the project gets all that ours have."""

import ast
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from scipy.stats import entropy
from support import (
    ROOT,
    arguments,
    assert_same_moments,
    assert_same_run,
    checkpoint,
    in_processes,
    installed,
    log_lines,
    train,
)

import models
from data_pipeline.draws import Draws
from examples import ijepa
from util.errors import UsageError

EXAMPLE = ROOT / "examples" / "ijepa.py"


def test_it_is_short_and_needs_no_private_name():
    source = EXAMPLE.read_text()
    names = [getattr(node, "attr", None) or getattr(node, "name", None) or "" for node in ast.walk(ast.parse(source))]
    assert len(source.splitlines()) < 200 and "._" not in source.replace(".__init__", "")
    assert {name for name in names if name.startswith("_")} == {"__init__", "__call__"}


def box(ids, grid):
    rows, columns = np.divmod(ids, grid[1])
    return np.ptp(rows) + 1, np.ptp(columns) + 1


@pytest.mark.parametrize("grid", [(5, 5), (7, 7), (8, 8), (14, 14), (8, 12)])
def test_blocks_are_whole_rectangles_of_the_papers_scale_and_aspect_anywhere_in_the_image(grid):
    masks, noise = ijepa.MultiBlock(grid), Draws(0, 0, np.arange(1000)).uniform("block", 3)
    papers = [(masks.target_shapes, 0.15, 0.2, 0.75, 1.5), (masks.context_shapes, 0.85, 1, 1, 1)]
    for shapes, least, most, widest, tallest in papers:
        blocks = ijepa.draw_block(grid, shapes, noise).numpy()
        for block in np.unique(blocks, axis=0):
            height, width = box(np.flatnonzero(block), grid)
            assert block.sum() == height * width and least <= block.mean() <= most
            assert widest <= height * grid[1] / (width * grid[0]) <= tallest
        assert blocks.any(axis=0).all()


@pytest.mark.parametrize("grid", [(5, 5), (7, 7), (14, 14)])
def test_the_context_never_holds_a_target_and_an_images_masks_do_not_depend_on_its_batch(grid):
    masks, patches = ijepa.MultiBlock(grid), grid[0] * grid[1]
    _, context, targets = masks(None, None, Draws(0, 0, np.arange(500)))
    assert context.shape == (500, patches // 4) and targets.shape[:2] == (500, 4) and targets.shape[2] >= 0.15 * patches
    for seen, blocks in zip(context.numpy(), targets.numpy(), strict=True):
        assert not set(seen) & set(blocks.flat)
        assert all(len(set(ids)) == len(ids) and np.prod(box(ids, grid)) <= 0.2 * patches for ids in blocks)
    assert np.mean([len(set(seen)) == len(seen) for seen in context.numpy()]) > 0.95
    torch.testing.assert_close(masks(None, None, Draws(0, 0, np.array([7])))[1:], (context[7:8], targets[7:8]))


def test_a_grid_too_coarse_for_the_blocks_is_refused(photos):
    with pytest.raises(UsageError, match="4×4 patches are too few"):
        train("ijepa", photos, "run", "--patch_size 4")


def timms(encoder):
    sizes = {"img_size": 16, "patch_size": 2, "embed_dim": 16, "depth": 2, "num_heads": 2}
    vit = timm.models.VisionTransformer(**sizes, num_classes=0)
    vit.load_state_dict({key.removeprefix("fc_"): value for key, value in encoder.state_dict().items()})
    return vit


def test_the_loss_equals_timms_layers_run_on_one_image_and_block_at_a_time():
    torch.manual_seed(0)
    model = models.build(ijepa.JepaConfig(input_size=16, patch_size=2, embed_dim=16, depth=2, num_heads=2))
    for parameter in model.parameters():  # so that the two encoders differ
        parameter.data += 0.1 * torch.randn_like(parameter)
    pixels, context, targets = ijepa.MultiBlock((8, 8))(
        torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8), None, Draws(0, 0, np.arange(3))
    )
    student, teacher, predictor = timms(model.context_encoder), timms(model.target_encoder), model.predictor
    norm = lambda width, **_: torch.nn.LayerNorm(width, 1e-6)  # noqa: E731
    blocks = [timm.models.vision_transformer.Block(8, 2, qkv_bias=True, norm_layer=norm) for _ in predictor.blocks]
    blocks = torch.nn.Sequential(*blocks)
    blocks.load_state_dict(predictor.blocks.state_dict())
    mean, std = (torch.tensor(values)[:, None, None] for values in (model.card.mean, model.card.std))

    expected = torch.zeros(3)
    for index, image in enumerate((pixels[:, None] / 255 - mean) / std):
        wanted, seen = teacher.forward_features(image)[0, 1:], context[index]
        wanted = torch.nn.functional.layer_norm(wanted, (16,), eps=0) * (15 / 16) ** 0.5
        tokens = student._pos_embed(student.patch_embed(image))[:, [0, *(seen + 1).tolist()]]
        known = predictor.narrow(student.norm(student.blocks(tokens))[0, 1:]) + predictor.positions[0, seen]
        for ids in targets[index]:
            x = blocks(torch.cat([known, predictor.mask_token + predictor.positions[0, ids]])[None])[0, len(seen) :]
            expected[index] += (predictor.widen(predictor.norm(x)) - wanted[ids]).square().mean() / 4
    torch.testing.assert_close(model(pixels, context, targets)[0], expected)


def test_the_rank_is_one_in_a_collapse_and_else_the_exponential_of_scipys_entropy():
    features = torch.randn(50, 8, generator=torch.Generator().manual_seed(0))
    assert ijepa.effective_rank(features[:1].expand(50, 8)) == pytest.approx(1)
    assert ijepa.effective_rank(features) == pytest.approx(np.exp(entropy(np.linalg.svd(features.numpy())[1])))


def test_the_target_follows_by_a_rising_momentum_the_decay_rises_and_resuming_is_exact(photos):
    flags, before = "--train_images 16 --momentum 0.6 --warmup_epochs 0", None
    for step in range(1, 5):
        train("ijepa", photos, "resumed", f"{flags} --max_steps {step} --resume auto")
        saved = checkpoint("resumed")
        context, target = (saved["model"][f"{part}_encoder.blocks.0.mlp.fc1.weight"] for part in ("context", "target"))
        if before is not None:
            momentum = {2: 0.7, 3: 0.8, 4: 0.9}[step]
            torch.testing.assert_close(target, momentum * before + (1 - momentum) * context, rtol=0, atol=1e-6)
        decays = [group["weight_decay"] for group in saved["optimizer"]["param_groups"]]
        assert decays == pytest.approx([0, 0.04 + 0.09 * (step - 1)])
        before = target
    results = train("ijepa", photos, "whole", flags)
    assert_same_run("resumed", "whole")
    assert {"train_spread", "train_grad_norm", "val_loss", "feature_rank"} <= log_lines("whole")[-1].keys()
    assert train("ijepa", photos, "scored", "--eval --resume whole")["feature_rank"] == results["feature_rank"]


@pytest.mark.processes
@pytest.mark.parametrize("flags", ["", "--fsdp --activation_checkpointing"])
def test_two_ranks_compute_what_one_does(flags, photos):
    common = "--train_images 16 --momentum 0.5 --depth 1 --effective_batch_size 8 --batch_size 4"
    one = train("ijepa", photos, "one", common)
    two = in_processes(train, "ijepa", photos, "two", f"{common} {flags}", ranks=2)[0].value
    assert (two["devices"], two["val_loss"]) == (2, pytest.approx(one["val_loss"], rel=1e-4))
    assert_same_moments("two", "one")


def test_it_takes_a_config_and_a_bucket_and_needs_no_arguments(capsys, tmp_path):
    with pytest.raises(SystemExit):
        ijepa.main(["--help"])
    assert "--predictor_depth" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        ijepa.main(["--print_config"])
    assert "default_model: vit_micro_patch4" in capsys.readouterr().out
    Path("small.yaml").write_text("depth: 1\npredictor_depth: 1\nmax_steps: 1\ntrain_images: 64\nembed_dim: 24")
    bucket = f"memory://{tmp_path.name}/run"
    assert ijepa.main(["--config", "small.yaml", "--output_dir", bucket])["steps"] == 1
    assert models.load(bucket).config.input_size == (28, 28)  # the built-in sample's


@pytest.mark.processes
def test_on_the_wheel_beside_a_users_own_packages_it_trains_an_encoder_that_linprobe_takes(wheel, photos):
    shutil.copy(EXAMPLE, "mine.py")
    for name in ("models", "util"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("raise ImportError('this is the user\\'s own')")
    ended = installed(wheel, "mine.py", *arguments("ijepa", photos, "run", "--epochs 1"))
    assert ended.returncode == 0, ended.stderr
    assert json.loads(Path("run/results.json").read_text())["recipe"] == "ijepa"
    flags = f"--finetune run --data_path {photos} --output_dir probe --config quickstart --epochs 5 --batch_size 8"
    ended = installed(wheel, "-m", "vision_recipes", "linprobe", *flags.split())  # without --plugin
    assert ended.returncode == 0, ended.stderr
    assert json.loads(Path("probe/results.json").read_text())["acc1"] > 90
    pretrained, probed = checkpoint("run")["model"], checkpoint("probe")["model"]
    for key in ("blocks.0.mlp.fc1.weight", "fc_norm.weight"):
        assert torch.equal(probed[key], pretrained[f"target_encoder.{key}"])
        assert not torch.equal(probed[key], pretrained[f"context_encoder.{key}"])
