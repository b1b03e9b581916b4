"""BigGAN-PyTorch's command lines, weights at URLs, and what is refused for its size."""

import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from support import REFERENCE, ROOT, TINY, checkpoint, main, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_scores import save_tiny_dinov2

from models import ModelError
from recipes.gan.flags import differences
from recipes.gan.options import BigGANOptions
from util.config import parse_options
from util.errors import UsageError

RELEASED = ROOT / "tests/compatibility/v1/biggan/checkpoint-last.pth"
EVERY = "--parallel --shuffle --G_ortho 0.0 --num_best_copies 5 --num_save_copies 2 --seed 0"
IMAGENET = f"{EVERY} --dataset I128_hdf5 --num_workers 8 --BN_eps 1e-5 --G_eval_mode --test_every 2000"
ATTENDING = f"{IMAGENET} --num_D_steps 1 --G_lr 1e-4 --D_lr 4e-4 --G_attn 64 --D_attn 64 --ema --use_ema"
BIG = (
    f"{ATTENDING} --G_B2 0.999 --D_B2 0.999 --G_nl inplace_relu --D_nl inplace_relu --SN_eps 1e-6 --adam_eps 1e-6 "
    "--G_shared --G_init ortho --D_init ortho --hier --shared_dim 128 --ema_start 20000 --use_multiepoch_sampler"
)
SMALL = "--G_nl relu --D_nl relu --SN_eps 1e-8 --adam_eps 1e-8 --G_init xavier --D_init xavier --save_every 1000"


def batches(size, count):
    return f"--batch_size {size} --num_G_accumulations {count} --num_D_accumulations {count}"


LAUNCH_SCRIPTS = {
    "bs256x8": f"{BIG} {batches(256, 8)} --G_ch 96 --D_ch 96 --dim_z 120 --load_in_mem --save_every 1000",
    "bs512x4": f"{BIG} {batches(512, 4)} --G_ch 96 --D_ch 96 --dim_z 120 --load_in_mem --save_every 1000",
    "ch64": f"{BIG} {batches(256, 8)} --G_ch 64 --D_ch 64 --dim_z 120 --load_in_mem --save_every 1000",
    "deep": f"{BIG} {batches(256, 8)} --model BigGANdeep --G_ch 128 --D_ch 128 --G_depth 2 --D_depth 2 --dim_z 128 "
    "--save_every 500 --skip_init --base_root scratch",
    "SAGAN": f"{ATTENDING} {batches(128, 2)} {SMALL} --ema_start 2000 --name_suffix SAGAN_ema",
    "SNGAN": f"{IMAGENET} {batches(64, 1)} {SMALL} --num_D_steps 5 --G_lr 2e-4 --D_lr 2e-4 --G_B2 0.900 --D_B2 0.900 "
    "--G_attn 0 --D_attn 0 --D_thin --name_suffix SNGAN",
    "cifar": f"{EVERY} {batches(50, 1)} --dataset C10 --num_epochs 500 --num_D_steps 4 --G_lr 2e-4 --D_lr 2e-4 "
    "--G_attn 0 --D_attn 0 --G_init N02 --D_init N02 --ema --use_ema --ema_start 1000 --test_every 5000 "
    "--save_every 2000",
}


def parsed(flags):
    return parse_options(BigGANOptions, flags.split(), "biggan")


@pytest.mark.parametrize("name", LAUNCH_SCRIPTS)
def test_each_launch_script_of_the_original_parses_without_a_caution(name):
    options = parsed(LAUNCH_SCRIPTS[name])
    assert not differences(options) and options.in_own_terms().resolution == (32 if name == "cifar" else 128)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--no_pin_memory --toggle_grads --pbar tqdm --logstyle %3.3f", {"pin_mem": False, "output_dir": None}),
        ("--G_param SN --D_param SN --norm_style bn --which_train_fn GAN --num_G_SVs 1 --num_D_SV_itrs 1", {}),
        ("--G_mixed_precision --D_mixed_precision", {"precision": "fp16"}),
        ("--skip_init --resume", {"G_init": "default", "D_init": "default"}),
        ("--experiment_name x --name_suffix y --hashname", {"output_dir": "output_dir/x"}),
        ("--name_suffix y --output_dir here --logs_root logs", {"output_dir": "here", "log_dir": "logs/here"}),
        ("--experiment_name x --weights_root memory://w", {"output_dir": "memory://w/x"}),
        (
            "--dataset C10 --base_root b --experiment_name x",
            {"output_dir": "b/weights/x", "log_dir": "b/logs/x", "samples_root": "b/samples", "data_path": "b/data"},
        ),
    ],
)
def test_the_originals_flags_become_ours(flags, expected):
    options = parsed(flags).in_own_terms()
    assert {name: getattr(options, name) for name in expected} == expected and not differences(parsed(flags))


def test_a_folders_name_follows_the_settings_but_not_the_length_of_the_run():
    def folder(flags):
        return parsed(f"--dataset C10 --name_suffix mine {flags}").in_own_terms().output_dir

    assert folder("") == folder("--num_epochs 7 --resume") != folder("--G_lr 1e-3")
    assert folder("").endswith("_mine") and len(Path(folder("--hashname")).name) == 8


@pytest.mark.parametrize(
    "flags",
    [
        *("--G_param SVD", "--D_param None", "--norm_style gn", "--which_train_fn dummy", "--logstyle npz"),
        *("--num_G_SVs 3", "--num_D_SVs 2", "--num_G_SV_itrs 2", "--num_D_SV_itrs 5", "--load_weights best0"),
        "--config_from_name",
    ],
)
def test_a_value_that_cannot_be_done_is_refused_by_name(flags):
    with pytest.raises(UsageError, match=flags):
        parsed(flags)


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("--dataset C10 --z_var 0.5", "square"),
        ("--init old --z_var 0.5", "square"),
        ("--dataset C10 --augment", "only mirrors"),
        ("--G_mixed_precision", "both get it"),
        ("--mybn", "unbiased"),
        ("--no_shuffle", "always shuffled"),
        ("--G_eval_mode false", "eval mode"),
    ],
)
def test_a_value_with_another_effect_than_the_originals_gets_a_caution(flags, note):
    [caution] = differences(parsed(flags))
    assert note in caution


def test_a_named_run_keeps_its_samples_and_singular_values_and_resumes_by_name(photos, capsys):
    named = "--base_root b --experiment_name x --device cpu --precision fp32"
    logged = "--sv_log_interval 2 --log_D_spectra --mybn"
    main("biggan", f"{TINY['biggan']} --data_path {photos} {named} {logged} --max_steps 2")
    saved, events = checkpoint("b/weights/x"), EventAccumulator("b/logs/x").Reload()
    assert "--mybn" in capsys.readouterr().err
    assert {file.name for file in Path("b/samples/x").iterdir()} == {"samples-0.png", "samples-2.png"}
    assert [event.value for event in events.Scalars("G_sv/linear")] == [saved["G"]["linear.sv0"].item()]
    spectrum = [events.Scalars(f"D_spectrum/embed/{place}")[0].value for place in range(3)]
    assert spectrum == pytest.approx(np.linalg.svd(saved["D"]["embed.weight"].numpy()).S, rel=1e-5)
    assert main("biggan", f"{named} --config_from_name --resume --max_steps 3")["steps"] == 3
    assert "differ from the checkpoint's" not in capsys.readouterr().err


def test_a_folder_of_the_originals_is_not_taken_for_an_empty_one(photos):
    shutil.copytree(REFERENCE / "biggan_32", "old")
    with pytest.raises(UsageError, match="--init old"):
        train("biggan", photos, "old", "--resume")


def test_initial_weights_and_the_extractor_come_from_urls_and_resuming_needs_only_the_extractor(tmp_path):
    bucket, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for name in "GD":
        bucket.put_file(REFERENCE / f"biggan_32/{name}.pth", f"{root}/old/{name}_best0.pth")
    bucket.put(save_tiny_dinov2(tmp_path / "dinov2", seed=0), f"{root}/dinov2", recursive=True)
    pixels = np.random.default_rng(0).integers(256, size=(16, 32, 32, 3), dtype=np.uint8)
    np.savez("five.npz", x_train=pixels[:10], y_train=np.arange(10) % 5, x_test=pixels[10:], y_test=np.arange(6) % 5)
    flags = f"--init {root}/old --load_weights best0 --G_ch 4 --D_ch 4 --dim_z 16 --G_lr 0 --D_lr 0 --max_steps 1 "
    flags += f"--extractor dinov2 --extractor_weights {root}/dinov2 --num_inception_images 9 --real_split val"
    results = train("biggan", "five.npz", "run", flags)
    assert (results["real_split"], results["real_samples"], results["fake_samples"]) == ("val", 6, 9)
    for name in "GD":
        original = torch.load(REFERENCE / f"biggan_32/{name}.pth")
        assert torch.equal(checkpoint("run")[name]["linear.weight"], original["linear.weight"])
    bucket.rm(f"{root}/old", recursive=True)
    assert train("biggan", "five.npz", "run", f"{flags} --resume --max_steps 2")["steps"] == 2


def test_the_papers_config_mirrors_and_leaves_colour_alone():
    options = parsed("--config cifar10_diffaugment_paper")
    assert (options.epochs, options.augment, options.num_inception_images) == (1000, True, 10_000)
    typed = parsed("--diffaugment --diffaugment_policy Translation,cutout")
    assert options.diffaugment_policy == typed.diffaugment_policy == ("translation", "cutout")
    with pytest.raises(UsageError, match='not "crop"'):
        parsed("--diffaugment --diffaugment_policy colour crop")


SIZES = {
    "biggan": "G_ch D_ch G_depth D_depth dim_z shared_dim batch_size G_batch_size num_D_steps num_D_accumulations "
    "num_G_accumulations num_standing_accumulations num_inception_images",
    "sample --checkpoint c --output o": "num columns standing_stats batch_size",
    "fid --real r --fake f": "size batch_size",
}


@pytest.mark.parametrize("command", SIZES)
def test_every_size_has_a_limit(command):
    name, _, flags = command.partition(" ")
    for size in SIZES[command].split():
        with pytest.raises(UsageError, match=f"--{size} must be at most"):
            main(name, f"{flags} --{size} 1000000000")


def test_samples_that_would_not_fit_in_memory_or_on_a_sheet_are_refused():
    with pytest.raises(UsageError, match="at most 65536 of these images"):
        main("sample", f"--checkpoint {RELEASED} --num 100000 --output sheet.png")
    np.save("bands.npy", np.zeros((8, 32, 32, 20), dtype=np.uint8))
    train("biggan", "bands.npy", "run", "--max_steps 1")
    with pytest.raises(UsageError, match="over 16 GiB"):
        main("sample", "--checkpoint run --num 1000000 --output s.npz")


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"n_classes": 10_000_000, "G_ch": 512, "D_ch": 512}, "do not fit"),  # terabytes
        ({"model": "BigGANdeep", "G_shared": True, "G_depth": 10**7}, "at most 32"),
        ({"G_ch": "wide"}, "not a BigGAN's"),
        ({"heads": 4}, "no option heads"),
    ],
)
def test_a_checkpoint_that_claims_another_architecture_is_refused_before_it_is_built(claim, message, photos):
    content = torch.load(RELEASED)
    torch.save(content | {"architecture": content["architecture"] | claim}, "claims.pth")
    with pytest.raises((ModelError, UsageError), match=message):
        main("sample", "--checkpoint claims.pth --output s.npz")
    with pytest.raises((ModelError, UsageError), match=message):
        train("biggan", photos, "run", "--eval --resume claims.pth")
