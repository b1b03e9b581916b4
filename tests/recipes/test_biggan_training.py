import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import REFERENCE, checkpoint, log_lines, main, poison_steps, tensors, train

import engine_gan
import models
from evaluation.scores import Scorer
from recipes.gan import evaluation as gan_evaluation
from util.errors import RunError, UsageError
from util.phase import Updater


@pytest.fixture(scope="module")
def gan(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gan") / "run"
    train("biggan", photos, folder, "--G_shared --hier --G_attn 16")
    return folder


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("dinov2")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    Dinov2Model(Dinov2Config(**sizes)).save_pretrained(folder)
    return folder


def sample(gan, flags):
    return main("sample", f"--checkpoint {gan} --output s.npz {flags}")


def test_a_step_is_n_updates_of_D_and_one_of_G_each_with_its_own_accumulation(photos, monkeypatch):
    calls, update = [], Updater.update

    def watched(updater, phase, window, *rest):
        before = [parameter.clone() for parameter in phase.module.parameters()]
        batches = []
        counting = replace(phase, prepare=lambda batch: (batches.append(batch), phase.prepare(batch))[1])
        metrics = update(updater, counting, window, *rest)
        calls.append((phase.name, len(batches), not all(map(torch.equal, before, phase.module.parameters()))))
        return metrics

    monkeypatch.setattr(Updater, "update", watched)
    flags = "--num_D_steps 3 --num_D_accumulations 2 --num_G_accumulations 4 --epochs 1 --split_D --show_D_inputs"
    assert train("biggan", photos, "run", flags)["steps"] == 1
    assert calls == [("D", 2, True)] * 3 + [("G", 4, True)]
    saved = checkpoint("run")
    assert (saved["D_optimizer"]["state"][0]["step"], saved["optimizer"]["state"][0]["step"]) == (3, 1)
    assert Image.open("run/samples.png") and Image.open("run/D_inputs.png") and "train_G_loss" in log_lines("run")[0]


@pytest.mark.parametrize(
    "flags", ["--diffaugment", "--skip_init", "--G_ortho 1", "--D_ortho 1", "--augment", "--precision bf16"]
)
def test_each_switch_reaches_the_gradients(flags, photos):
    for name, extra in (("off", ""), ("on", flags)):
        train("biggan", photos, name, f"--max_steps 1 {extra}")
    off, on = (checkpoint(name)["optimizer"]["state"][0]["exp_avg"] for name in ("off", "on"))
    assert not torch.equal(off, on) and all(value.dtype == torch.float32 for value in checkpoint("on")["G"].values())


def test_the_policy_decides_what_D_is_fed(monkeypatch):
    np.save("grey.npy", np.full((8, 32, 32, 1), 255, dtype=np.uint8))
    real_halves, augment = [], engine_gan.diff_augment

    def watched(images, **how):
        images = augment(images, **how)
        real_halves.append(images[8:])
        return images

    monkeypatch.setattr(engine_gan, "diff_augment", watched)
    train("biggan", "grey.npy", "run", "--diffaugment --diffaugment_policy translation cutout --max_steps 1")
    assert real_halves[0].unique().tolist() == pytest.approx([0, 1])


def test_sampling_and_scoring_change_no_training_state(photos, dinov2):
    train("biggan", photos, "quiet")
    flags = "--sample_every 2 --test_every 5 --accumulate_stats --num_standing_accumulations 2 --extractor dinov2 "
    results = train("biggan", photos, "busy", f"{flags} --extractor_weights {dinov2} --num_inception_images 12")
    torch.testing.assert_close(tensors(checkpoint("busy")), tensors(checkpoint("quiet")), rtol=0, atol=0)
    assert results["best"]["metric"] == "dinov2_distance" and "fid" not in results
    assert (results["fake_samples"], results["real_samples"], results["real_split"]) == (12, 12, "train")


def test_a_failure_to_score_does_not_end_training(photos, dinov2, monkeypatch, capsys):
    results = train("biggan", photos, "a", "--extractor inception --extractor_weights missing.pth --max_steps 2")
    assert results["steps"] == 2 and "goes on without inception" in capsys.readouterr().err
    monkeypatch.setattr(Scorer, "record", lambda *_: 1 / 0)
    results = train("biggan", photos, "b", f"--extractor dinov2 --extractor_weights {dinov2} --num_inception_images 4")
    assert results["steps"] == 12 and "division" in results["score_error"]


def test_before_ema_start_the_average_is_the_trained_generator(photos):
    train("biggan", photos, "run", "--ema_start 3 --max_steps 3")
    torch.testing.assert_close(checkpoint("run")["G_ema"], checkpoint("run")["G"], rtol=0, atol=0)
    train("biggan", photos, "run", "--ema_start 3 --max_steps 4 --resume auto")
    saved = checkpoint("run")
    assert torch.equal(models.load("run").linear.weight, saved["G_ema"]["linear.weight"])
    assert not torch.equal(saved["G_ema"]["linear.weight"], saved["G"]["linear.weight"])


def test_a_loss_that_is_not_finite_is_named_as_Ds_or_Gs(photos, monkeypatch):
    with monkeypatch.context() as patch:
        poison_steps({2}, patch=patch.setattr)
        with pytest.raises(RunError, match=r"D's loss is not finite \(nan\) at step 2"):
            train("biggan", photos, "d")
    monkeypatch.setattr(engine_gan, "hinge_g", lambda scores: scores.mean() + float("inf"))
    with pytest.raises(RunError, match=r"G's loss is not finite \(inf\) at step 1"):
        train("biggan", photos, "g")


def test_variety_is_measured_within_classes_and_a_collapse_is_reported_and_spares_the_best(monkeypatch, capsys):
    grey = np.repeat([[40, 200], [100, 120]], 4, axis=1).ravel()  # one class spreads by 80, the other by 10
    pixels = np.broadcast_to(grey[:, None, None, None], (16, 32, 32, 1)).astype(np.uint8)
    np.savez("grey.npz", images=pixels, labels=np.arange(16) // 8)
    spreads = iter([(40, 14), (9, 0)])

    def healthy_then_collapsed(G, z, labels, batch_size):
        fake = 128 + torch.tensor(next(spreads))[labels] * (-1) ** torch.arange(16)
        return fake.byte()[:, None, None, None].expand(-1, 1, 32, 32)

    monkeypatch.setattr(gan_evaluation, "generate_on_all_ranks", healthy_then_collapsed)
    train("biggan", "grey.npz", "run", "--keep_last 0")
    assert [line["variety"] for line in log_lines("run")] == pytest.approx([(40 + 14) / 90, 9 / 90])
    assert capsys.readouterr().err.count("may be collapsing") == 1 and checkpoint("run", "best")["epoch"] == 0


def test_an_unlabelled_folder_and_any_channel_count_train(photos):
    shutil.copytree(photos / "train/red", "flat")
    np.save("bands.npy", np.random.default_rng(0).integers(256, size=(16, 32, 32, 5), dtype=np.uint8))
    for data, channels in (("flat", 3), ("bands.npy", 5)):
        train("biggan", data, f"run{channels}", "--max_steps 1")
        arrays = sample(f"run{channels}", "--num 2")
        assert arrays["images"].shape == (2, 32, 32, channels) and arrays["labels"].tolist() == [0, 0]


def test_16_bit_images_train_as_their_8_bit_copies_with_a_warning(capsys):
    grey = np.random.default_rng(0).integers(256, size=(8, 32, 32, 1), dtype=np.uint8)
    for name, pixels in (("bytes", grey), ("deep", grey.astype(np.uint16) * 257)):
        np.save(name, pixels)
        train("biggan", f"{name}.npy", name, "--max_steps 1")
        assert ("8 bits" in capsys.readouterr().err) == (name == "deep")
    torch.testing.assert_close(checkpoint("deep")["D"], checkpoint("bytes")["D"], rtol=0, atol=0)


def test_a_command_line_of_the_original_runs_unchanged(photos, tmp_path):
    shutil.copytree(photos / "train", tmp_path / "root/ImageNet")
    flags = (
        "--dataset I32_hdf5 --data_root root --parallel --shuffle --num_workers 0 --batch_size 8 --load_in_mem "
        "--G_batch_size 4 --num_G_accumulations 2 --num_D_accumulations 2 --num_D_steps 1 --G_lr 1e-4 --D_lr 4e-4 "
        "--D_B2 0.999 --G_B2 0.999 --G_attn 16 --D_attn 16 --G_nl inplace_relu --D_nl inplace_relu --SN_eps 1e-6 "
        "--BN_eps 1e-5 --adam_eps 1e-6 --G_ortho 0.0 --G_shared --G_init ortho --D_init ortho --hier --dim_z 20 "
        "--shared_dim 8 --G_eval_mode --G_ch 4 --D_ch 4 --ema --use_ema --ema_start 20000 --save_every 1000 "
        "--num_best_copies 5 --num_save_copies 2 --seed 0 --use_multiepoch_sampler --num_epochs 1 --model BigGANdeep "
        "--G_depth 2 --D_depth 2 --cross_replica --z_var 0.5 --which_best FID"
    )
    results = main("biggan", flags)
    assert results["steps"] == 3 and models.load(results["output_dir"]).card.z_var == 0.5


def test_training_continues_from_the_originals_files():
    np.savez("five.npz", images=np.zeros((10, 32, 32, 3), dtype=np.uint8), labels=np.arange(10) % 5)
    flags = f"--init {REFERENCE}/biggan_32 --G_ch 4 --D_ch 4 --dim_z 16 --G_lr 0 --max_steps 1"
    train("biggan", "five.npz", "run", flags)
    assert torch.equal(
        checkpoint("run")["G"]["linear.weight"], torch.load(REFERENCE / "biggan_32/G.pth")["linear.weight"]
    )


def test_an_image_depends_neither_on_its_batch_nor_on_how_many_are_drawn(gan):
    many = sample(gan, "--num 64 --standing_stats 2")["images"]
    assert np.array_equal(sample(gan, "--num 1 --standing_stats 2")["images"][0], many[0])
    assert np.abs(sample(gan, "--num 5 --batch_size 1 --standing_stats 2")["images"].astype(int) - many[:5]).max() <= 1
    assert not np.array_equal(sample(gan, "--num 1")["images"][0], many[0])


def test_classes_are_chosen_by_name_or_number(gan):
    assert sample(gan, "--num 4 --classes red 0")["labels"].tolist() == [2, 0, 2, 0]
    assert np.load("s.npz")["images"].dtype == np.uint8
    with pytest.raises(UsageError, match='Did you mean "green"'):
        sample(gan, "--classes gren")


def test_sheets_interpolations_and_truncation():
    from evaluation.generation import as_pixels, noise

    original = REFERENCE / "biggan_64_shared_hier/G.pth"
    G = models.load(original)

    def assert_drawn_from(flags, z, labels):
        expected = as_pixels(G(z, torch.tensor(labels))).permute(0, 2, 3, 1).int().numpy()
        assert np.abs(sample(original, f"{flags} --batch_size 4")["images"] - expected).max() <= 1

    a, b = noise(2, 20, 0)
    assert_drawn_from("--layout sheet --num 4 --classes 1 3", torch.stack([a, b, a, b]), [1, 1, 3, 3])
    assert_drawn_from("--layout interpolation --num 3 --classes 4", torch.stack([a, (a + b) / 2, b]), [4] * 3)
    truncated = noise(2, 20, 0, truncation=0.5)
    assert truncated.abs().max() < 0.5 and torch.equal(truncated[0][a.abs() < 0.5], a[a.abs() < 0.5])
    assert_drawn_from("--truncation 0.5 --num 2", truncated, [0, 1])


def test_samples_go_to_a_sheet_or_a_folder_that_fid_then_scores(gan, dinov2, capsys):
    main("sample", f"--checkpoint {gan} --num 6 --layout sheet --output sheet.png")
    main("sample", f"--checkpoint {gan} --num 6 --output folder")
    assert Image.open("sheet.png").height == 3 * 66 + 2
    with pytest.raises(UsageError, match="not an empty folder"):
        main("sample", f"--checkpoint {gan} --num 2 --output folder")
    sample(gan, "--num 6")
    capsys.readouterr()
    main("fid", f"--real folder --fake s.npz --extractor dinov2 --extractor_weights {dinov2}")
    shown = capsys.readouterr()
    assert json.loads(shown.out)["dinov2_distance"] == pytest.approx(0, abs=1e-4) and "too few" in shown.err


def test_a_generator_exports_to_safetensors_and_onnx(gan):
    onnxruntime = pytest.importorskip("onnxruntime")
    z, labels = torch.randn(3, 8), torch.tensor([0, 2, 1])
    expected = models.load(gan)(z, labels)
    for format in ("safetensors", "onnx"):
        main("export", f"--checkpoint {gan} --format {format} --output {format}")
    torch.testing.assert_close(models.load("safetensors")(z, labels), expected)
    [found] = onnxruntime.InferenceSession(Path("onnx/model.onnx")).run(
        None, {"z": z.numpy(), "labels": labels.numpy()}
    )
    torch.testing.assert_close(torch.tensor(found), expected, rtol=0, atol=1e-4)
