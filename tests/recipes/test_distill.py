"""main_distill.py. Being killed and resumed is in test_recovery.py, and the stand-ins have it in their tables."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    ROOT,
    TEACHER,
    assert_same_moments,
    assert_same_run,
    checkpoint,
    in_processes,
    log_lines,
    main,
    train,
    write_photos,
)
from test_dinov2 import saved as saved_dinov2
from torchvision.transforms.functional import normalize, rgb_to_grayscale

import engine_distill
import models
from models import ModelCard, ViTConfig
from recipes.teacher import Teacher
from util.errors import UsageError
from vision_recipes import api

RELEASED = ROOT / "tests/compatibility/v1"
STILL = "--min_crop 1 --no_flip"


def test_the_held_out_loss_is_the_share_of_transformers_variance_that_the_student_misses(photos, tmp_path):
    theirs = saved_dinov2(tmp_path / "dino", "registers").requires_grad_(False)
    results = train("distill", photos, "run", "--teacher dino --teacher_input_size 24 --epochs 6 --lr 1e-2")

    def features(split):
        images = [Image.open(file) for file in sorted(photos.glob(f"{split}/*/*.png"))]
        pixels = np.stack([image.resize((24, 24), Image.Resampling.BICUBIC) for image in images])
        pixels = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
        return theirs(normalize(pixels, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))).pooler_output

    known, projector = features("train"), checkpoint("run")["projector"]
    own = torch.from_numpy(api.embed("run", photos / "val"))
    predicted = (own @ projector["weight"].T + projector["bias"]) * known.var(dim=0).mean().sqrt() + known.mean(dim=0)
    missed = (predicted - features("val")).square().mean() / known.var(dim=0).mean()
    assert results["val_loss"] == pytest.approx(missed.item(), rel=1e-3) and missed < 0.4
    again = main("distill", "--resume run --eval --output_dir scored")
    assert again["val_loss"] == pytest.approx(results["val_loss"], rel=1e-5)


@pytest.mark.parametrize("student", ["vit_micro_patch4 --depth 1", "test_resnet", "fastnet --model_fields widths=8"])
def test_the_result_is_the_student_alone_which_the_other_commands_take_whole(student, photos, capsys):
    short = f"--data_path {photos} --batch_size 8 --max_steps 1 --precision fp32"
    main("distill", f"--teacher {RELEASED / 'cifar'} --model {student} {short} --output_dir run")
    loaded = models.load("run")
    assert loaded.config.nb_classes == 0 and loaded.state_dict().keys() == checkpoint("run")["model"].keys()
    main("linprobe", f"--finetune run {short} --output_dir probe")
    images = torch.randn(2, 3, 16, 16)
    assert torch.equal(models.load("probe")(images, output="features"), loaded(images, output="features"))
    main("export", "--checkpoint run --format safetensors --output out")
    assert torch.equal(models.load("out")(images, output="features"), loaded(images, output="features"))
    capsys.readouterr()
    main("finetune", f"--finetune run {short} --cls_token --output_dir tuned")
    assert "dropped:" not in capsys.readouterr().out.replace("dropped: head.weight", "")


@pytest.mark.parametrize(
    ("have", "bands", "wanted", "shown"),
    [
        (3, (), 3, lambda x: x),
        (1, (), 3, lambda x: x.expand(-1, 3, -1, -1)),
        (3, (), 1, rgb_to_grayscale),
        (5, (4, 2, 0), 3, lambda x: x[:, [4, 2, 0]]),
        (5, (1,), 3, lambda x: x[:, [1, 1, 1]]),
    ],
)
def test_the_teacher_gets_its_own_channels_and_normalisation(have, bands, wanted, shown):
    model = models.build(ViTConfig(input_size=8, in_chans=wanted, patch_size=4, embed_dim=8, depth=1, num_heads=2))
    model.card, model.source = ModelCard((0.3, 0.6, 0.5)[:wanted], (0.2, 0.4, 0.3)[:wanted]), "tiny"
    card = ModelCard(tuple(0.4 + n / 20 for n in range(have)), tuple(0.3 - n / 50 for n in range(have)))
    pixels = torch.randint(256, (2, have, 8, 8), dtype=torch.uint8)
    expected = model(normalize(shown(pixels / 255), model.card.mean, model.card.std))
    for images in (pixels, normalize(pixels / 255, card.mean, card.std)):  # deep images arrive normalised
        torch.testing.assert_close(Teacher(model, card, bands)(images), expected, rtol=0, atol=1e-3)


def test_floats_on_any_scale_teach_the_same_through_chosen_bands(capsys):
    values = np.random.default_rng(0).normal(size=(24, 5, 16, 16)).astype(np.float32)
    losses = []
    for name, array in {"a": 300 * values + 2000, "b": values / 1000 + 5}.items():
        np.savez(f"{name}.npz", x_train=array[:20], x_test=array[20:])  # a made split would depend on the values
        losses.append(train("distill", f"{name}.npz", name, "--teacher_bands 4 2 0 --max_steps 1")["val_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)
    train("distill", "a.npz", "c", "--max_steps 1")
    assert "is for 3 bands, and the images have 5" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "shape"), [("", "20×20"), ("8 --input_size 8 12", "8×12"), ("11", "16×16")])
def test_the_teachers_size_follows_the_students_in_whole_patches(flags, shape, photos, tmp_path, capsys):
    saved_dinov2(tmp_path / "dino", "plain")
    train("distill", photos, "run", f"--teacher dino --max_steps 1 {flags and f'--teacher_min_side {flags}'}")
    assert f"teacher: dino, 0.01 M parameters, images of 3×{shape}" in capsys.readouterr().out


def test_cached_features_train_as_the_live_teacher_does_where_the_crops_are_whole(photos, monkeypatch, capsys):
    monkeypatch.setattr("data_pipeline.views.MAX_ASPECT", 1.0)
    flags = f"{STILL} --teacher_input_size 24 --max_steps 3"
    train("distill", photos, "cached", flags)
    monkeypatch.setattr(engine_distill, "MAX_CACHED_BYTES", 100)
    train("distill", photos, "live", flags)
    assert "so it sees each crop instead" in capsys.readouterr().err
    assert_same_moments("cached", "live", 1e-3)


def test_the_cache_is_reused_until_the_teacher_its_view_or_an_image_changes(photos, capsys):
    shutil.copytree(photos, "photos"), shutil.copy(TEACHER, "teacher.pth")
    runs = iter(range(10))

    def computes(flags=""):
        train("distill", "photos", f"run{next(runs)}", f"--teacher teacher.pth --max_steps 1 {flags}")
        return "computing those of 48 images" in capsys.readouterr().out

    assert computes() and not computes("--seed 1 --embed_dim 8")
    assert computes("--teacher_input_size 8") and computes("--teacher_bands 2 1 0") and computes("--input_size 8 16")
    write_photos(Path("photos/train"), {"red": 1}, seed=5)
    assert computes()
    content, stat = torch.load(TEACHER), Path("teacher.pth").stat()
    content["model"]["norm.weight"] *= 2
    torch.save(content, "teacher.pth"), os.utime("teacher.pth", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert computes()
    with pytest.raises(UsageError, match=r"learnt from other weights than teacher\.pth holds"):
        train("distill", "photos", "run0", "--teacher teacher.pth --resume run0")


def test_unreadable_files_leave_every_image_with_its_own_features(tmp_path):
    for name in ("clean", "damaged"):  # too large to be held in memory
        write_photos(tmp_path / name / "train", {"red": 8, "blue": 8}, (70, 90))
        write_photos(tmp_path / name / "val", {"red": 2, "blue": 2}, (70, 90))
    for split in ("train", "val"):
        (tmp_path / "damaged" / split / "blue/000a.png").write_bytes(b"not a picture")
    clean, damaged = (train("distill", name, f"{name}-run", "--input_size 16") for name in ("clean", "damaged"))
    assert damaged["val_loss"] == clean["val_loss"] and (damaged["n"], len(damaged["left_out"])) == (4, 1)


def test_a_live_teacher_resumes_exactly_in_a_bucket_and_is_probed_beside_its_student(photos, tmp_path):
    flags, bucket = "--no_cache_features --probe_interval 2", f"memory://{tmp_path.name}/run"
    results = train("distill", photos, "whole", flags)
    assert results["probe_acc1"] == results["teacher_probe_acc1"] == 100
    train("distill", photos, bucket, f"{flags} --max_steps 4")
    train("distill", photos, "rest", f"{flags} --resume {bucket}")
    assert_same_run("rest", "whole")


@pytest.mark.processes
def test_two_sharded_ranks_train_a_convolutional_student_as_one_device_does(photos):
    flags = f"--teacher {TEACHER} --model smallnet --model_fields widths=4,8 --data_path {photos}"
    flags += " --precision fp32 --sync_bn --max_steps 2 --effective_batch_size 16 --probe_interval 1 --warmup_epochs 1"
    two = in_processes(main, "distill", f"{flags} --fsdp --output_dir two", ranks=2)[0].value
    assert two["val_loss"] == pytest.approx(main("distill", f"{flags} --output_dir one")["val_loss"], rel=1e-3)
    assert_same_moments("two", "one", 1e-2)


def test_the_quickstart_learns_from_the_samples_own_teacher():
    lines = []
    results = api.distill(train_images=640, val_images=200, precision="fp32", output_dir="run", on_epoch=lines.append)
    assert results["val_loss"] < 0.85 and lines == log_lines("run")


def test_a_sweep_pools_its_seeds(photos):
    settings = f"data_path: {photos}, model: smallnet, epochs: 1, precision: fp32"
    plan = f"recipe: distill\noptions: {{{settings}}}\nseeds: [0, 1]\ngrid: {{teacher: [{TEACHER}]}}"
    Path("sweep.yaml").write_text(plan)
    [row] = main("sweep", "sweep.yaml --output_dir sweep")
    losses = [log_lines(folder)[0]["val_loss"] for folder in Path("sweep").glob("*seed*")]
    assert len(losses) == 2 and row["val_loss"] == pytest.approx(np.mean(losses))
    Path("sweep.yaml").write_text(plan.replace("]}", ", gone.pth]}"))
    with pytest.raises(UsageError, match=r"gone\.pth"):
        main("sweep", "sweep.yaml --output_dir second")
    assert not list(Path().glob("second/*/*.pth"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--teacher null", "--teacher must be given"),
        (f"--teacher {RELEASED / 'biggan'}", "holds a BigGAN"),
        (f"--teacher {ROOT}/tests/reference/mae_plain/checkpoint.pth", "give --teacher_num_heads"),
        ("--teacher_bands 0 1 3", "takes 3, or one, of those that are read"),
        (f"--eval --init {TEACHER}", "give its run with --resume"),
        (f"--resume {TEACHER}", "use it as --teacher, or as --init"),
    ],
)
def test_what_cannot_be_distilled_is_refused(flags, message, photos):
    with pytest.raises((UsageError, models.ModelError), match=message):
        train("distill", photos, "run", flags)
