import gzip
import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support import (
    REFERENCE,
    ROOT,
    assert_same_run,
    checkpoint,
    command,
    in_processes,
    log_lines,
    main,
    poison_steps,
    serving,
    train,
    train_poisoned,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import models
from data_pipeline.augmentation.patch_masks import WithMasks
from data_pipeline.draws import Draws
from evaluation.pictures import reconstruct, reconstruction_sheet
from util import misc
from util.backends.xla_builds import lack_of_a_build
from util.errors import RunError, UsageError


def test_with_no_arguments_it_trains_on_the_sample_in_a_fresh_folder_each_time(capsys):
    folders = [main("pretrain", "--max_steps 1 --val_images 8")["output_dir"] for _ in range(2)]
    shown = capsys.readouterr().out
    assert folders[0] != folders[1] and all(folder in shown and checkpoint(folder)["step"] == 1 for folder in folders)
    data = r"devices: 1 .*\ndata: built-in sample, 10,000 .*\nclasses.*\n.*\n"
    assert re.search(data + r"batch: effective batch 32.*\nlearning rate: 0.002", shown)


@pytest.mark.plots
def test_a_run_learns_and_leaves_the_documented_files(photos):
    results = train(
        "pretrain", photos, "run", "--epochs 20 --lr 1e-2 --eval_interval 20 --probe_interval 10 --log_interval 6"
    )
    assert results["val_loss"] < 0.6 * results["val_loss_baseline"] and results["probe_acc1"] > 90
    assert results == json.loads(Path("run/results.json").read_text())
    assert (results["steps"], results["devices"], results["n"]) == (120, 1, 13) and results["images_per_second"] > 0
    assert [line["epoch"] for line in log_lines("run") if "val_loss" in line] == [9, 19]
    assert checkpoint("run").keys() >= {
        "format_version",
        "model",
        "optimizer",
        "epoch",
        "step",
        "args",
        "normalization",
    }
    assert checkpoint("run", 19)["epoch"] == 19 and Image.open("run/reconstructions.png")
    assert Image.open("run/curves.png").width >= 600
    events = EventAccumulator("run").Reload()
    assert [event.step for event in events.Scalars("train_loss")] == list(range(1000, 21000, 1000))
    assert events.Scalars("val_loss")[-1].value == pytest.approx(results["val_loss"]) and events.Images(
        "reconstructions"
    )


def test_the_baseline_is_the_loss_of_the_mean_image():
    greys = np.array([40, 80, 120, 200] * 4, dtype=np.uint8)  # flat images, so that masks cannot matter
    np.save("flat.npy", np.broadcast_to(greys[:, None, None], (16, 8, 8)))
    results = train("pretrain", "flat.npy", "run", "--max_steps 1 --mean 0 --std 1 --val_share 0.25")
    listed = list(map(int, Path("run/held_out.txt").read_text().split()))
    trained, held = torch.tensor(np.delete(greys, listed) / 255), torch.tensor(greys[listed] / 255)
    assert results["val_loss_baseline"] == pytest.approx((held - trained.mean()).square().mean().item(), rel=1e-4)


def test_held_out_masks_are_fixed_whatever_the_batch_or_the_epoch(photos):
    results = train("pretrain", photos, "run", "--lr 0 --eval_steps 4 --val_images 10")
    assert log_lines("run")[0]["val_loss"] == results["val_loss"] and results["n"] == 10
    assert [event.step for event in EventAccumulator("run").Reload().Scalars("val_loss")] == [667, 1000, 1333, 2000]
    again = main("pretrain", "--eval --resume run/checkpoint-last.pth --batch_size 3")
    assert again["val_loss"] == pytest.approx(results["val_loss"], rel=1e-5)


def test_a_saved_config_repeats_the_run_and_holds_no_derived_rate(photos):
    train("pretrain", photos, "run", "--blr 0.1 --lr none")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["lr"] is None
    assert_same_run(main("pretrain", "--config run/config.yaml --num_workers 1")["output_dir"], "run")


def test_a_new_run_never_overwrites_checkpoints(photos):
    train("pretrain", photos, "run", "--max_steps 1")
    before = Path("run/checkpoint-last.pth").read_bytes()
    with pytest.raises(UsageError, match="--resume auto"):
        train("pretrain", photos, "run")
    assert Path("run/checkpoint-last.pth").read_bytes() == before


def test_a_refused_run_leaves_no_folder():
    with pytest.raises(UsageError, match="nowhere"):
        train("pretrain", "nowhere", "run")
    assert not Path("run").exists()


@pytest.mark.processes
def test_a_nan_ends_the_run_with_its_step_and_the_last_good_checkpoint(photos):
    [ended] = in_processes(train_poisoned, {2}, 0, "pretrain", photos, "run", "--ckpt_steps 1 --log_interval 100")
    assert ended.status == 1 and "Traceback" not in ended.output
    assert "at step 2. The last good checkpoint is run/checkpoint-last.pth" in ended.output
    assert checkpoint("run")["step"] == 1


def test_weights_that_overflow_under_finite_gradients_are_not_saved(photos):
    with pytest.raises(RunError, match="step 1 left values that are not finite"):
        train("pretrain", photos, "run", "--lr 1e39 --warmup_epochs 0 --ckpt_steps 1")
    assert not list(Path("run").glob("checkpoint*"))


@pytest.mark.parametrize("recipe", ["pretrain", "cifar", "biggan"])
def test_skipping_counts_bad_steps_up_to_a_limit(recipe, photos, monkeypatch):
    poison_steps({2, 3}, patch=monkeypatch.setattr)
    assert train(recipe, photos, "run", "--on_nonfinite skip --max_steps 4")["skipped_steps"] == 2
    with pytest.raises(RunError, match=r"step 3, after the 1 skipped"):
        train(recipe, photos, "strict", "--on_nonfinite skip --max_skipped 1")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_near_float32_and_keeps_float32_weights(precision, photos):
    full, half = (
        train("pretrain", photos, p, f"--precision {p} --max_steps 3")["val_loss"] for p in ("fp32", precision)
    )
    assert half != full and half == pytest.approx(full, rel=0.1)
    assert checkpoint(precision)["model"]["cls_token"].dtype == torch.float32
    assert ("scaler" in checkpoint(precision)) == (precision == "fp16")


@pytest.mark.parametrize(("has_it", "expected"), [(True, "bf16"), (False, "fp32")])
def test_bf16_is_the_default_where_the_hardware_has_it(has_it, expected, photos, monkeypatch):
    monkeypatch.setattr(misc.backend(), "has_bf16", lambda: has_it)
    assert train("pretrain", photos, "run", "--precision auto --max_steps 1")["dtype"] == expected


def test_init_continues_at_another_size_and_says_what_is_new(photos, capsys):
    state = models.loading.open_source(REFERENCE / "mae_plain/checkpoint.pth")["model"]
    torch.save({"model": {k: v for k, v in state.items() if not k.startswith(("decoder", "mask"))}}, "encoder.pth")
    main(
        "pretrain",
        f"--init encoder.pth --num_heads 2 --input_size 16 24 --data_path {photos} "
        "--lr 0 --batch_size 8 --max_steps 1 --output_dir run",
    )
    assert "resized: pos_embed\n  new: mask_token, decoder_pos_embed" in capsys.readouterr().out
    saved = checkpoint("run")["model"]
    assert (
        torch.equal(saved["blocks.1.attn.qkv.weight"], state["blocks.1.attn.qkv.weight"])
        and saved["pos_embed"].shape[1] == 25
    )


def test_the_originals_training_checkpoint_resumes_with_its_optimizer(photos):
    flags = f"--resume {REFERENCE}/mae_plain/after_five_steps.pth --num_heads 2 --decoder_num_heads 4 --epochs 6"
    main("pretrain", f"{flags} --data_path {photos} --batch_size 24 --output_dir run")
    assert [line["epoch"] for line in log_lines("run")] == [5]
    assert checkpoint("run")["optimizer"]["state"][0]["step"] == 5 + 2


def test_a_command_line_of_the_long_sequence_program_runs_unchanged(photos):
    flags = (
        "--model mae_vit_base_patch16_dec384d12h8b --batch_size -1 --effective_batch_size 8 --accum_iter 2 --epochs 1 "
        "--input_size 64 --patch_size -1 --decoder_embed_dim -1 --decoder_depth 1 --no_k_bias_in_vit --min_crop 0.3 "
        "--max_crop 0.9 --use_byol_crop --mask_ratio 0.75 --mask_downsampling 2 --decoder_downsampling 2 "
        "--pred_downsampling 2 --norm_pix_loss --weight_decay 0.05 --blr 1.5e-4 --min_lr 0 --warmup_epochs 0 "
        "--ckpt_interval 1 --seed 0 --resume automatic --start_epoch 0 --num_workers 1 --no_pin_mem --device cpu "
        f"--world_size 1 --local_rank -1 --dist_url env:// --output_dir out --log_dir logs --data_path {photos}"
    )
    assert main("pretrain", f"{flags} --depth 1 --max_steps 1")["steps"] == 1  # the last two only shorten it
    assert checkpoint("out")["model"]["decoder_pred.weight"].shape == (32 * 32 * 3, 384) and list(
        Path("logs").glob("events*")
    )


def test_the_picture_keeps_visible_patches_and_owns_up_to_borrowed_statistics():
    model = models.load(REFERENCE / "mae_norm_pix/checkpoint.pth", num_heads=2, decoder_num_heads=4)
    model.card = models.ModelCard((0.5,) * 3, (0.5,) * 3)  # so that a grey patch has no contrast to borrow
    images = torch.full((2, 3, 32, 32), 200, dtype=torch.uint8)
    rows = reconstruct(model, *WithMasks(model.config)(images, None, Draws(0, 0, np.arange(2))))
    assert (rows[1] == 128).float().mean() == 0.75 and (rows[2].int() - 200).abs().max() <= 1
    assert reconstruction_sheet(rows, True).height > reconstruction_sheet(rows, False).height


def write_mnist(folder):
    folder.mkdir()
    for split, count in (("train", 32), ("t10k", 10)):
        pixels, labels = np.random.default_rng(0).bytes(count * 784), bytes(index % 10 for index in range(count))
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">4I", 2051, count, 28, 28) + pixels)
        )
        (folder / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(struct.pack(">2I", 2049, count) + labels))


@pytest.mark.processes
def test_two_ranks_download_once_and_stop_together_when_that_fails(tmp_path):
    write_mnist(tmp_path / "served")
    with serving(tmp_path / "served") as (url, requests):
        flags = "--dataset mnist --max_steps 1 --mirror"
        ended = in_processes(train, "pretrain", "data", "run", f"{flags} {url}", ranks=2)
        assert [rank.value["n"] for rank in ended] == [10, 10] and len(set(requests)) == 4
        assert len(requests) == 8  # torchvision asks once for redirects, and once for the file
        ended = in_processes(train, "pretrain", "other", "second", f"{flags} {url}/nothing", ranks=2)
    assert all(rank.status == 2 and "-ubyte.gz" in rank.output and "other" in rank.output for rank in ended)


@pytest.mark.processes
@pytest.mark.parametrize("start", [[ROOT / "main_pretrain.py"], ["-m", "vision_recipes", "pretrain"]])
def test_bad_options_exit_with_2_and_one_line(start):
    ended = command(*start, "--epochs", "many")
    assert (ended.returncode, ended.stderr) == (2, 'error: --epochs is a number, not "many".\n')


def without_torch_xla():
    import sys

    sys.modules["torch_xla"] = None
    main("pretrain", "--xla")


@pytest.mark.processes
def test_without_torch_xla_it_says_what_to_install():
    [ended] = in_processes(without_torch_xla)
    advice = lack_of_a_build() or "pip install torch==2.9.0 torchvision==0.24.0 torch_xla==2.9.0"
    assert ended.status == 2 and advice in ended.output
