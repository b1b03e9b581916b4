import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from layouts import opened
from PIL import ExifTags, Image
from sklearn.metrics import accuracy_score, jaccard_score
from support import (
    ROOT,
    TEACHER,
    assert_same_moments,
    assert_same_run,
    checkpoint,
    in_processes,
    log_lines,
    main,
    scene,
    train,
    write_scenes,
)
from torchvision import tv_tensors
from torchvision.transforms import v2

import models
from data_pipeline.normalisation import normalise
from evaluation.windows import segmented
from models.dinov2 import Dinov2Config
from models.segmenter import _interpolation
from util.errors import UsageError
from vision_recipes import api

KEYWORDS = {"model": "smallnet", "model_fields": ["widths=8,8"], "head_width": 8, "epochs": 2, "batch_size": 8}
KEYWORDS |= {"precision": "fp32", "device": "cpu", "lr": 1e-2}


@pytest.fixture(scope="module")
def trained(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("segmenter") / "run"
    return folder, train("segment", scenes, folder, "--epochs 6 --eval_interval 6")


def pixels(folder):
    return np.concatenate([np.array(Image.open(file)).ravel() for file in sorted(Path(folder).glob("*.png"))])


def test_scoring_the_predicted_files_with_scikit_learn_gives_the_reported_metrics(trained, scenes):
    run, results = trained
    rows = main("predict", f"--checkpoint {run} --input {scenes}/val --output found --overlays --batch_size 3")
    assert [Path(file).name for _, file in rows] == [f"{index:03}.png" for index in range(5)]
    truth, said = pixels(scenes / "val/masks"), pixels("found")
    truth, said = truth[truth != 255], said[truth != 255]
    assert results["miou"] == pytest.approx(100 * jaccard_score(truth, said, average="macro")) and results["miou"] > 60
    assert results["pixel_accuracy"] == pytest.approx(100 * accuracy_score(truth, said))
    ious = [results["per_class"][name]["iou"] for name in ("red", "green", "blue")]
    assert ious == pytest.approx(100 * jaccard_score(truth, said, average=None))
    assert Image.open("found/overlays/001.png").size == (23, 41) and (run / "overlays.png").exists()
    for given in (f"--resume {run}", f"--finetune {run} --batch_size 1"):
        scored = main("segment", f"--eval {given} --data_path {scenes}/val")
        assert (scored["n"], scored["miou"]) == (5, results["miou"])


def test_an_ignored_class_is_never_predicted_and_has_no_iou(scenes):
    shutil.copytree(scenes, "data")
    Path("data/classes.txt").write_text("red\ngreen\nblue\n")
    for file in Path("data").glob("*/masks/*"):
        Image.fromarray(np.array(Image.open(file)) % 255).save(file)
    results = train("segment", "data", "run", "--ignore_index 0 --max_steps 1")
    main("predict", "--checkpoint run --input data/val --output found")
    truth, said = pixels("data/val/masks"), pixels("found")
    assert 0 not in said and results["per_class"]["red"] == {"n": 0, "iou": None}
    assert results["miou"] == pytest.approx(100 * jaccard_score(truth[truth > 0], said[truth > 0], average="macro"))
    assert main("segment", "--eval --resume run --data_path data/val")["miou"] == results["miou"]


@pytest.mark.parametrize("size", [(16, 16), (5, 40), (17, 16), (50, 37), (1, 1)])
def test_the_sliding_window_equals_a_plain_sum_over_the_whole_image(trained, size):
    model = models.load(trained[0])
    image = torch.randint(256, (3, *size), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    padded = normalise(F.pad(image, (0, 16, 0, 16)), model.card.mean, model.card.std)
    tent, total = torch.tensor([*range(1, 9), *range(8, 0, -1)]), torch.zeros(3, *padded.shape[1:])
    starts = {1: [0], 5: [0], 16: [0], 17: [0, 1], 37: [0, 7, 14, 21], 40: [0, 8, 16, 24], 50: [0, 8, 17, 26, 34]}
    for top in starts[size[0]]:
        for left in starts[size[1]]:
            window = ..., slice(top, top + 16), slice(left, left + 16)
            total[window] += model(padded[window][None])[0].detach() * tent[:, None] * tent
    found, pieces = torch.full((2, *size), -1), list(segmented(model, [("a", image, 0), ("b", image, 1)], 3, "fp32"))
    for piece in pieces:
        found[piece.tag][piece.window] += piece.classes + 1
    assert (found == total.argmax(0)[: size[0], : size[1]]).all()
    assert [piece.tag for piece in pieces if piece.is_last] == [0, 1] and pieces[-1].is_last


def test_the_loss_is_cross_entropy_over_the_labelled_pixels(scenes):
    flags = "--lr 0 --epochs 1 --min_scale 1 --max_scale 1 --no_flip --color_jitter 0"
    train("segment", scenes, "run", flags)
    model, masks = models.load("run"), torch.from_numpy(pixels(scenes / "train/masks")).view(48, 16, 16).long()
    images = torch.from_numpy(pixels(scenes / "train/images")).view(48, 16, 16, 3).permute(0, 3, 1, 2)
    logits = model(normalise(images, model.card.mean, model.card.std))
    assert log_lines("run")[0]["train_loss"] == pytest.approx(F.cross_entropy(logits, masks, ignore_index=255).item())
    train("segment", scenes, "balanced", f"{flags} --balance")
    weight = masks[masks != 255].bincount() ** -0.5
    expected = F.cross_entropy(logits, masks, weight, ignore_index=255).item()
    assert log_lines("balanced")[0]["train_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.processes
def test_neither_a_step_nor_a_metric_depends_on_how_the_batch_is_divided(scenes):
    shutil.copytree(scenes, "data")
    for index in range(0, 48, 2):  # so some of the small batches have no labelled pixel
        Image.new("L", (16, 16), 255).save(f"data/train/masks/{index:03}.png")
    whole = train("segment", "data", "whole", "--max_steps 3 --balance")
    train("segment", "data", "pieces", "--max_steps 3 --balance --batch_size 1 --accum_iter 8")
    assert_same_moments("pieces", "whole")
    for name, flags in (("ddp", ""), ("fsdp", "--fsdp")):
        flags += " --max_steps 3 --balance --batch_size 2 --accum_iter 2"
        results = in_processes(train, "segment", "data", name, flags, ranks=2)[0].value
        assert_same_moments(name, "whole")
        assert log_lines(name)[0]["train_loss"] == pytest.approx(log_lines("whole")[0]["train_loss"], rel=1e-5)
        assert results["per_class"] == main("segment", f"--eval --resume {name} --data_path data")["per_class"]
        assert [each["n"] for each in results["per_class"].values()] == [e["n"] for e in whole["per_class"].values()]


@pytest.mark.xla
@pytest.mark.processes
def test_xla_on_two_devices_equals_eager_pytorch(scenes):
    eager, flags = train("segment", scenes, "eager", "--depth 1 --max_steps 2"), "--xla --spmd --batch_size 4"
    [ended] = in_processes(
        train, "segment", scenes, "run", f"--depth 1 --max_steps 2 {flags}", env={"CPU_NUM_DEVICES": 2}
    )
    assert_same_moments("run", "eager", 1e-3)
    assert (ended.value["devices"], ended.value["miou"]) == (2, pytest.approx(eager["miou"], abs=0.2))


@pytest.mark.parametrize(("old", "new"), [(3, 12), (5, 7), (8, 3), (1, 4)])
def test_resizing_by_matrices_is_pytorchs_bilinear(old, new):
    line = torch.arange(old).float().sin()
    expected = F.interpolate(line[None, None], new, mode="linear")[0, 0]
    torch.testing.assert_close(_interpolation(new, old, line) @ line, expected)


def dinov2_file():
    model = models.build(Dinov2Config(patch_size=7, embed_dim=16, depth=1, num_heads=2, registers=2, position_side=3))
    torch.save(models.describe(model) | {"model": model.state_dict()}, "dinov2.pth")
    return "dinov2.pth"


BACKBONES = {
    "autoencoder": lambda: f"--finetune {TEACHER}",
    "classifier": lambda: f"--finetune {ROOT}/tests/compatibility/v1/finetune",
    "probe": lambda: f"--finetune {ROOT}/tests/compatibility/v1/linprobe --head linear",
    "fastnet": lambda: f"--finetune {ROOT}/tests/compatibility/v1/cifar",
    "convolutional autoencoder": lambda: f"--finetune {ROOT}/tests/compatibility/convolutional --optimizer muon",
    "dinov2": lambda: f"--finetune {dinov2_file()} --activation_checkpointing",
    "resnet": lambda: "--model test_resnet",
    "convnext": lambda: "--model test_convnext",
    "timm's ViT": lambda: "--model test_vit",
}


@pytest.mark.parametrize("backbone", BACKBONES)
def test_any_backbone_trains_at_any_window_and_every_trained_weight_gets_a_gradient(backbone, scenes):
    flags = f"--data_path {scenes} --input_size 18 27 --head_width 8 --precision fp32 --max_steps 1 --output_dir run"
    results = main("segment", f"{BACKBONES[backbone]()} {flags}")
    optimizer = checkpoint("run")["optimizer"]
    assert len(optimizer["state"]) == sum(len(group["params"]) for group in optimizer["param_groups"])
    assert main("segment", f"--eval --resume run --data_path {scenes}")["miou"] == results["miou"]
    assert models.load("run", input_size=(40, 33))(torch.zeros(1, 3, 40, 33)).shape == (1, 3, 40, 33)


def test_a_frozen_backbone_keeps_its_weights_and_statistics(scenes):
    source = ROOT / "tests/compatibility/convolutional"
    main("segment", f"--finetune {source} --freeze_backbone --data_path {scenes} --max_steps 2 --output_dir run")
    expected = models.load(source).state_dict()
    torch.testing.assert_close(models.load("run").backbone.state_dict(), expected, rtol=0, atol=0)


def test_only_a_pretrained_backbone_learns_slowly_and_a_resumed_run_remembers_which_it_has(scenes):
    def scales(folder):
        return {group.get("lr_scale", 1) for group in checkpoint(folder)["optimizer"]["param_groups"]}

    flags = f"--data_path {scenes} --backbone_lr_scale 0.1 --layer_decay 1 --head_width 8 --epochs 2 --precision fp32"
    main(
        "segment", f"{flags} --finetune {TEACHER} --random_weights --freeze_backbone --max_steps 1 --output_dir random"
    )
    main("segment", f"{flags} --finetune {TEACHER} --output_dir whole")
    main("segment", f"{flags} --finetune {TEACHER} --max_steps 2 --output_dir run")
    main("segment", f"{flags} --resume auto --output_dir run")
    assert (scales("random"), scales("run")) == ({1}, {1, 0.1})
    assert len(checkpoint("random")["optimizer"]["state"]) == len(checkpoint("run")["optimizer"]["state"])
    assert_same_run("run", "whole")


def test_a_segmenter_starts_other_runs(trained, scenes, photos, capsys):
    run, results = trained
    again = main("segment", f"--finetune {run} --data_path {scenes} --lr 0 --max_steps 1")
    assert again["miou"] == results["miou"]
    main("segment", f"--finetune {run} --data_path {scenes} --ignore_index 255 --head linear --max_steps 1")
    assert "new: head.classify" in capsys.readouterr().out
    assert main("linprobe", f"--finetune {run} --data_path {photos} --epochs 1 --warmup_epochs 0")["n"] == 13
    assert train("distill", photos, "student", f"--teacher {run} --max_steps 1")["val_loss"] > 0
    assert api.embed(run, photos / "val").shape == (13, 16)


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("segment", "--data_path {photos}", "has no masks"),
        ("segment", "--data_path {scenes} --cache", "without their masks"),
        ("segment", f"--data_path {{scenes}} --eval --finetune {TEACHER}", "no segmentation head"),
        ("segment", "--data_path {scenes} --resume {run} --head linear", "head is conv there"),
        ("segment", "--data_path {scenes} --min_scale 3", "above --max_scale"),
        ("finetune", "--data_path {scenes}", "main_segment.py"),
        ("finetune", "--data_path {photos} --resume {run}", "main_segment.py"),
        ("predict", "--checkpoint {run} --input {scenes}/val --output a.csv", "is a folder"),
        ("predict", "--checkpoint {run} --input {scenes}/val --output {scenes}/val/new", "inside the input"),
        ("predict", "--checkpoint {run} --input {scenes}/val/images --output {scenes}/val/masks", "did not write"),
    ],
)
def test_refusals(recipe, flags, message, trained, scenes, photos):
    with pytest.raises(UsageError, match=message):
        main(recipe, flags.format(run=trained[0], scenes=scenes, photos=photos))


def test_predict_keeps_same_named_images_apart_and_stores_a_mask_as_its_image_is_stored(trained, scenes):
    image, exif = Image.open(scenes / "val/images/001.png"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for folder in ("in/a", "in/b"):
        Path(folder).mkdir(parents=True)
    image.save("in/a/x.png")
    image.transpose(Image.Transpose.ROTATE_90).save("in/b/x.png", exif=exif)
    for _ in range(2):  # it replaces its own files
        main("predict", f"--checkpoint {trained[0]} --input in --output out")
    plain, turned = Image.open("out/a/x.png"), Image.open("out/b/x.png")
    assert (np.rot90(plain) == np.array(turned)).all() and turned.getexif()[ExifTags.Base.Orientation] == 6


def test_the_onnx_export_gives_the_predicted_mask(trained, scenes):
    main("export", f"--checkpoint {trained[0]} --format onnx --output onnx")
    card, file = json.loads(Path("onnx/model.json").read_text()), scenes / "val/images/000.png"
    image = ((np.array(Image.open(file)) / 255 - card["mean"]) / card["std"]).astype(np.float32).transpose(2, 0, 1)
    [logits] = onnxruntime.InferenceSession("onnx/model.onnx").run(None, {"images": image[None]})
    assert (logits[0].argmax(0) == api.predict(trained[0], file)[0][1]).all() and card["class_names"][2] == "blue"


def test_a_made_split_and_a_bucket_last_through_resuming(scenes):
    flags = "--val_share 0.25 --resume auto"
    expected = train("segment", scenes / "train", "whole", flags)
    train("segment", scenes / "train", "memory://segment/run", f"{flags} --max_steps 3")
    results = train("segment", scenes / "train", "memory://segment/run", flags)
    assert (results["n"], results["miou"]) == (12, expected["miou"])
    assert main("segment", f"--eval --resume whole --data_path {scenes}/train")["per_class"] == results["per_class"]
    rows = main("predict", f"--checkpoint memory://segment/run --input {scenes}/val --output memory://segment/masks")
    assert rows[0][1] == "memory://segment/masks/000.png"


def test_deep_images_of_five_bands(scenes):
    import tifffile

    write_scenes(Path("data"), [(16, 20)] * 16)
    for file in list(Path("data/images").iterdir()):
        bands = np.array(Image.open(file)).astype(np.uint16)[..., [0, 1, 2, 0, 1]] * 9
        tifffile.imwrite(file.with_suffix(".tif"), bands, photometric="minisblack", planarconfig="contig")
        file.unlink()
    assert train("segment", "data", "run", "--epochs 12 --eval_interval 12 --val_share 0.2")["miou"] > 60
    assert api.predict("run", "data")[0][1].shape == (16, 20)


class Flipped:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        image, mask = self.items[index]
        return v2.RandomVerticalFlip()(Image.fromarray(image), tv_tensors.Mask(mask))


def test_a_dataset_trains_as_its_files_do_and_its_random_transforms_reach_both(scenes):
    def items(split):
        files = sorted((scenes / split / "images").iterdir())
        return [
            {"image": Image.open(f), "mask": np.array(Image.open(scenes / split / "masks" / f.name))} for f in files
        ]

    files = api.segment(scenes, output_dir="files", **KEYWORDS)
    assert api.segment(items("train"), val_data=items("val"), output_dir="items", **KEYWORDS)["miou"] == files["miou"]
    generator = np.random.default_rng(0)
    flipped = Flipped([scene(generator, (16, 16)) for _ in range(64)])
    assert api.segment(flipped, **KEYWORDS | {"epochs": 5, "lr": 3e-2})["miou"] > 75


def test_the_built_in_scenes_show_the_samples_clothes_and_keep_its_splits_apart():
    splits, sample = opened(None, "masks"), opened(None)
    assert (len(splits.train), len(splits.val), splits.class_names[1:]) == (2500, 500, sample.class_names)
    for index in range(5):
        scene_, mask = splits.val.read(index)[0].numpy(), splits.masks.read(splits.val.entries[index]).numpy()
        assert scene_[mask == 0].max() <= 120 and scene_[mask > 0].min() >= 20 and 1 < len(np.unique(mask)) <= 5
    assert main("segment", "--max_steps 1 --train_images 16 --model_fields widths=4 --head_width 8")["n"] == 500
