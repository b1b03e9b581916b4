"""Any of transformers' vision encoders, against the library itself."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from support import assert_same_run, checkpoint, hub_folder, main, scenes_of

import models
from models import ModelError
from models.layers import each_layers_features
from training.optimizers import layer_decay_groups

VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "image_size": 32,
    "patch_size": 8,
}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 8}
STAGES = {"hidden_sizes": [4, 8, 8, 16], "depths": [1] * 4}
SQUARE, CROPPED = {"size": {"height": 32, "width": 32}}, {"size": {"shortest_edge": 36}, "crop_size": 32}
FAMILIES = {  # the model's settings, its processor, and the processor's
    "dinov3_vit": (VIT | {"num_register_tokens": 2}, "DINOv3ViT", SQUARE),
    "dinov3_convnext": (STAGES, "DINOv3ViT", SQUARE),
    "clip": ({"vision_config": VIT, "text_config": TEXT}, "CLIP", CROPPED),
    "siglip": ({"vision_config": VIT, "text_config": TEXT}, "Siglip", SQUARE),
    "convnext": (STAGES, "ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
    "resnet": (STAGES | {"embedding_size": 32, "hidden_sizes": [32] * 4}, "ConvNext", {"size": {"shortest_edge": 32}}),
    "swin": (
        {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "image_size": 32, "window_size": 2},
        "ViT",
        SQUARE,
    ),
    "beit": (VIT | {"use_absolute_position_embeddings": True}, "Beit", SQUARE | {"do_center_crop": False}),
    "ijepa": (VIT, "ViT", SQUARE),
    "vit": (VIT | {"hidden_act": "relu"}, "ViT", SQUARE),
}
TRAINING = "--epochs 2 --warmup_epochs 0 --batch_size 16 --precision fp32 --device cpu --lr 1e-3"


def saved(family, folder="net", auto=transformers.AutoModel):
    settings, processor, steps = FAMILIES[family]
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(**steps).save_pretrained(folder)
    return getattr(model, "vision_model", model).requires_grad_(False)


def prepared(folder, file):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    processor = getattr(transformers, f"{type(processor).__name__}Pil", type(processor)).from_pretrained(folder)
    return processor(Image.open(file), return_tensors="pt")["pixel_values"]


def pooled(outputs):
    return outputs["pooler_output"].flatten(1) if "pooler_output" in outputs else outputs.last_hidden_state.mean(dim=1)


@pytest.fixture
def photo():
    coarse = np.random.default_rng(0).integers(256, size=(9, 13, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((77, 50)).save("photo.png")
    return "photo.png"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_photograph_is_embedded_as_the_library_does(family, photo):
    theirs = saved(family)
    found = main("embed", f"--checkpoint net --input {photo} --output f.npz")["features"]
    np.testing.assert_allclose(found, pooled(theirs(prepared("net", photo))), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_layers_lie_over_the_image_at_another_size(family):
    theirs, images = saved(family), torch.randn(2, 3, 64, 96)
    ours, stride = (
        models.load("net", input_size=(64, 96)),
        {"swin": 8}.get(family, 32 if "net" in family or "next" in family else 8),
    )
    resizes = {"interpolate_pos_encoding": True} if family in ("clip", "siglip", "beit", "ijepa", "vit") else {}
    last, count = theirs(images, **resizes).last_hidden_state, 64 * 96 // stride**2
    expected = last.flatten(2).mT if last.ndim == 4 else last[:, -count:]
    torch.testing.assert_close(ours(images, output="tokens"), expected, rtol=0, atol=1e-4)
    assert ours.stage_maps(images)[-1].shape[2:] == (64 // stride, 96 // stride)
    assert len(each_layers_features(ours, images)) == (4 if stride == 32 else 2)


@pytest.mark.parametrize("family", ["resnet", "swin", "beit"])
def test_a_published_head_gives_the_librarys_logits(family):
    theirs, images = saved(family, auto=transformers.AutoModelForImageClassification), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(models.load("net")(images), theirs(images).logits, rtol=0, atol=1e-4)
    assert models.load("net").card.class_names == ("LABEL_0", "LABEL_1")


@pytest.mark.parametrize(("family", "flags"), [("swin", "--lora_rank 2 --model_ema"), ("resnet", "")])
def test_fine_tuning_resumes_exactly_and_exports_to_the_library(family, flags, photos):
    saved(family)
    given = f"--finetune net --data_path {photos} {TRAINING} --aa none {flags} --output_dir"
    main("finetune", f"{given} whole")
    main("finetune", f"{given} parts --max_steps 2")
    main("finetune", f"{given} parts --resume auto")
    assert_same_run("whole", "parts")
    main("export", "--checkpoint whole --format transformers --output out")
    theirs, images = transformers.AutoModelForImageClassification.from_pretrained("out"), torch.randn(2, 3, 32, 32)
    for source in ("whole", "out"):
        torch.testing.assert_close(models.load(source)(images), theirs(images).logits, rtol=0, atol=1e-4)
    assert list(theirs.config.id2label.values()) == ["blue", "green", "red"]


def test_a_checkpoint_names_its_tensors_as_the_librarys_files_do_which_outlast_its_versions():
    saved("swin")
    assert {key.removeprefix("encoder.") for key in models.load("net").state_dict()} == load_file(
        "net/model.safetensors"
    ).keys()


@pytest.mark.parametrize(
    ("family", "command", "flags"),
    [
        ("siglip", "linprobe", "--finetune net --probe layers --cache_features"),
        ("clip", "distill", "--teacher net --model smallnet"),
        ("dinov3_vit", "adapt", "--init net --lora_rank 2 --activation_checkpointing"),
        ("dinov3_vit", "segment", "--finetune net --head_width 8 --lora_rank 2"),
        ("convnext", "segment", "--finetune net --head_width 8 --optimizer muon"),
    ],
)
def test_each_recipe_takes_it_and_leaves_a_model_that_loads(family, command, flags, photos):
    saved(family)
    data = scenes_of(photos) if command == "segment" else photos
    assert main(command, f"{flags} --data_path {data} {TRAINING} --max_steps 2 --output_dir run")["steps"] == 2
    assert main("embed", f"--checkpoint run --input {photos}/val --output f.npz")["features"].std(axis=0).any()


def test_fit_takes_it(photos):
    saved("siglip")
    results = main("fit", f"--data_path {photos} --checkpoint net --public none --methods none --output_dir model")
    assert results["acc1"] > 90 and checkpoint("model")["architecture"]["members"][0]["kind"] == "transformers"


def test_layer_decay_follows_the_blocks():
    saved("clip")
    model = models.load("net")
    scales = {p: group["lr_scale"] for group in layer_decay_groups(model, 0.1, 0.5) for p in group["params"]}
    parts = [
        model.encoder.embeddings,
        model.encoder.pre_layrnorm,
        *model.encoder.encoder.layers,
        model.encoder.post_layernorm,
    ]
    assert [{scales[p] for p in part.parameters()} for part in parts] == [{0.125}, {0.125}, {0.25}, {0.5}, {1}]


def change(file, **settings):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | settings))


def test_no_code_that_a_folder_names_is_run():
    theirs, images = saved("siglip"), torch.randn(1, 3, 32, 32)
    Path("net/own.py").write_text("open('ran', 'w')\nclass Own: pass")
    own = {"auto_map": dict.fromkeys(("AutoConfig", "AutoModel", "AutoImageProcessor"), "own.Own")}
    tower = VIT | {"_attn_implementation": "someone/kernel", "attn_implementation": "someone/kernel"}
    change("net/config.json", vision_config=tower, **own)
    change("net/preprocessor_config.json", **own)
    torch.testing.assert_close(models.load("net")(images), theirs(images).pooler_output, rtol=0, atol=1e-4)
    change("net/config.json", model_type="own")
    with pytest.raises(ModelError, match="own code is never run"):
        models.load("net")
    assert not Path("ran").exists()


def test_what_would_give_other_features_is_refused_with_a_way_out():
    saved("resnet")
    transformers.MobileViTImageProcessor(size=36, crop_size=32).save_pretrained("net")  # which turns RGB to BGR
    with pytest.raises(ModelError, match="steps of MobileViTImageProcessor's own"):
        models.load("net")
    Path("net/preprocessor_config.json").unlink()
    with pytest.raises(ModelError, match="or give mean and std"):
        models.load("net")
    assert models.load("net", mean=0.3, std=0.2).card.mean == (0.3,) * 3
    save_file(dict(list(load_file("net/model.safetensors").items())[:-4]), "net/model.safetensors")
    with pytest.raises(ModelError, match="has no weights that fit"):
        models.load("net", mean=0.3, std=0.2)
    for model_type in ("bert", "detr"):
        change("net/config.json", model_type=model_type)
        with pytest.raises(ModelError, match="no plain encoder of images"):
            models.load("net")


def test_a_missing_library_is_named_with_its_install_command(monkeypatch):
    saved("resnet")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModelError, match="pip install transformers"):
        models.load("net")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "microsoft/swin-tiny-patch4-window7-224"])
def test_published_weights_give_the_librarys_features_and_classes(name, photo):
    folder = hub_folder(name)
    theirs, pixels = transformers.AutoModelForImageClassification.from_pretrained(folder), prepared(folder, photo)
    found = main("embed", f"--checkpoint {name} --input {photo} --output f.npz")["features"]
    with torch.no_grad():
        np.testing.assert_allclose(found, pooled(theirs.base_model(pixels)), rtol=0, atol=1e-4)
        torch.testing.assert_close(models.load(name)(pixels), theirs(pixels).logits, rtol=0, atol=1e-4)
