"""Writes the cases of a format version: a stopped run of each recipe, an export, and what they must compute.

    PYTHONPATH=.:tests python tests/compatibility/make.py tests/compatibility/v3

A folder whose name begins with `fit`, `adapt` or `streamed` gets that case alone instead. It refuses a folder that
exists, since a released version's cases are never made again.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from shard_server import serving_shards, write_shards
from support import OF_THE_WEIGHTS, TEACHER, TINY, main, scenes_of, train, write_photos, write_scenes

import models
from recipes.few_labels import search, trained
from recipes.few_labels.features import Features

STOP, END = 2, 5  # steps: one in the first epoch, and one in the second
_KEPT = ("checkpoint-last.pth", "config.yaml", "held_out.txt", "log.txt", "results.json")
_SMALLER = "--embed_dim 8 --depth 1"


def write_data():
    """Into the working folder. None of it has a held-out part, so each run makes its own."""
    write_photos(Path("photos"), {"red": 12, "green": 10, "blue": 8})
    write_scenes(scenes_of("photos"), [(16, 16)] * 30)
    shutil.copy(TEACHER, "teacher.pth")


def outputs_of(source, logits=True):
    """A generator's images, a head's logits, or else features."""
    model = models.load(source)
    if hasattr(model, "dim_z"):
        return model(torch.linspace(-1, 1, 16).view(2, 8), torch.tensor([0, 2])).contiguous()
    imgs = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
    has_head = logits and getattr(model.config, "nb_classes", 0)
    return (model(imgs) if has_head else model(imgs, output="features")).contiguous()


def make(cases):
    cases.mkdir()
    write_data()
    outputs = {}
    for recipe, tiny in TINY.items():
        flags = f"--val_share 0.2 --seed 3 {_SMALLER * ('--embed_dim' in tiny)}"
        flags += " --teacher teacher.pth" * (recipe == "distill")
        train(recipe, "photos", recipe, f"{flags} --max_steps {STOP}")
        shutil.copytree(recipe, cases / recipe, ignore=lambda _, names: set(names) - set(_KEPT))
        train(recipe, "photos", f"{recipe}-on", f"{flags} --max_steps {END}")
        outputs |= {recipe: outputs_of(recipe), f"{recipe} resumed": outputs_of(f"{recipe}-on")}
    main("export", f"--checkpoint finetune --format safetensors --output {cases}/export")
    save_file(outputs, cases / "outputs.safetensors")


def make_fit(cases):
    """A model of `fit` in which every kind of member has a weight."""
    write_data()
    search.MIN_STUDENT_IMAGES, search.change_in_loss, trained._STUDENT_STEPS = 10, lambda new, old: (0, 1), 0
    trained.new_student = lambda *_: models.build(models.NamedNetConfig(model="smallnet", widths=(4, 4), input_size=16))
    Features.reweighted = lambda features: features.with_weight(2, 0.3).with_weight(3, 0.3)
    main("fit", "--data_path photos --train_images 9 --checkpoint teacher.pth --public none --output_dir fit")
    shutil.copytree("fit", cases, ignore=lambda _, names: set(names) - set(_KEPT))
    (cases / "outputs.json").write_text(json.dumps(outputs_of("fit").tolist()))


def write_swin():
    """A family whose modules transformers names otherwise than its files do."""
    import transformers

    sizes = {"embed_dim": 4, "depths": [1], "num_heads": [1], "image_size": 16, "window_size": 2}
    transformers.SwinModel(transformers.SwinConfig(**sizes)).save_pretrained("swin")
    transformers.ViTImageProcessor(size=16).save_pretrained("swin")


def make_adapt(cases):
    """A stopped run of adapt, with adapters and chosen bands, on a network of transformers."""
    write_data(), write_swin()
    flags = f"--init swin {OF_THE_WEIGHTS} --lora_rank 2 --bands 2 0 1 --val_share 0.2 --seed 3"
    train("adapt", "photos", "adapt", f"{flags} --max_steps {STOP}")
    shutil.copytree("adapt", cases / "adapt", ignore=lambda _, names: set(names) - set(_KEPT))
    train("adapt", "photos", "on", f"{flags} --max_steps {END}")
    save_file({"adapt": outputs_of("adapt"), "adapt resumed": outputs_of("on")}, cases / "outputs.safetensors")


def make_streamed(cases):
    """A run from a URL that stopped with shards unread. The archive keeps their times, which are their versions."""
    flags = f"--max_cache_gb {write_shards('set', 24, 4) / 2e9} {_SMALLER} --seed 3"
    with serving_shards("set") as server:
        train("pretrain", server.url, "run", f"{flags} --max_steps {STOP}")
        train("pretrain", server.url, "on", flags)
    shutil.copytree("run", cases / "pretrain", ignore=lambda _, names: set(names) - set(_KEPT))
    with tarfile.open(cases / "shards.tar.xz", "w:xz") as archive:
        archive.add("set", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
    save_file({"stopped": outputs_of("run"), "ended": outputs_of("on")}, cases / "outputs.safetensors")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["XDG_CACHE_HOME"] = scratch
        makers = {"fit": make_fit, "adapt": make_adapt, "streamed": make_streamed}
        next((own for name, own in makers.items() if folder.name.startswith(name)), make)(folder)
