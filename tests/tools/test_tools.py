"""predict, embed, visualize and export."""

import csv
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import main, train, write_photos

import models
from models import MAEConfig, ModelCard, ModelError, NamedNetConfig, ViTConfig
from models.patches import masks_from_noise
from util.errors import UsageError

ENCODER = {"input_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
VIT = ViTConfig(**ENCODER, nb_classes=3)
MAE = MAEConfig(**ENCODER, decoder_embed_dim=8, decoder_depth=1, decoder_num_heads=2, norm_pix_loss=True)
CARD = ModelCard((0.4, 0.5, 0.6), (0.2, 0.3, 0.4), 0.8, class_names=("=cat", "dog", "émeu"))
RESNET = NamedNetConfig(model="test_resnet", input_size=32, nb_classes=3)


def saved(config, **changes):
    """A model in which no weight or statistic has its initial value, written to model.pth."""
    torch.manual_seed(0)
    model = models.build(dataclasses.replace(config, **changes)).eval()
    model.card = dataclasses.replace(CARD, class_names=()) if isinstance(config, MAEConfig) else CARD
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.add_(0.1 * torch.rand_like(value) - 0.05)
    torch.save({"model": model.state_dict(), **models.describe(model)}, "model.pth")
    return model, torch.randn(3, model.config.in_chans, *model.config.input_size)


def export(format):
    return main("export", f"--checkpoint model.pth --format {format} --output out")


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (VIT, {}),
        (VIT, {"global_pool": False, "probe_head": True}),
        (VIT, {"no_k_bias_in_vit": True, "input_size": (8, 24), "in_chans": 5}),
        (VIT, {"in_chans": 1}),
        (VIT, {"norm_eps": 1e-12}),
        (RESNET, {"probe_head": True}),
    ],
)
def test_timm_loads_an_export_with_the_same_logits(config, changes):
    model, images = saved(config, **changes)
    theirs = timm.create_model(f"local-dir:{export('timm')}", pretrained=True).eval()
    close(theirs(images), model(images))
    close(models.load("out")(images), model(images))
    assert tuple(theirs.pretrained_cfg["label_names"]) == CARD.class_names


def test_an_autoencoder_goes_to_timm_as_the_encoder_that_embed_uses():
    model, images = saved(MAE)
    close(
        timm.create_model(f"local-dir:{export('timm')}", pretrained=True).eval()(images),
        model(images, output="features"),
    )


def test_transformers_loads_an_autoencoder_with_its_eps():
    from transformers import ViTMAEForPreTraining

    model, images = saved(MAE, norm_eps=1e-2, no_k_bias_in_vit=True)
    theirs, noise = ViTMAEForPreTraining.from_pretrained(export("transformers")).eval(), torch.rand(3, 16)
    output = theirs(images, noise=noise)
    close((output.loss, output.logits, output.mask), model(images, *masks_from_noise(noise, (4, 4), 0.75)))


def test_predict_agrees_with_timms_and_transformers_own_preprocessing(tmp_path):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    saved(VIT, global_pool=False, probe_head=True)
    write_photos(tmp_path / "in", {"red": 2, "blue": 2}, size=(50, 77))
    rows = main("predict", "--checkpoint model.pth --input in --output p.csv --batch_size 3")
    pictures = [Image.open(path) for path, _, _ in rows]

    in_timm = timm.create_model(f"local-dir:{export('timm')}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(in_timm))
    best = in_timm(torch.stack([transform(picture) for picture in pictures])).softmax(1).max(1)
    assert [label for _, label, _ in rows] == [CARD.class_names[index] for index in best.indices]
    assert [probability for _, _, probability in rows] == pytest.approx(best.values.tolist(), abs=1e-5)

    in_transformers = AutoModelForImageClassification.from_pretrained(export("transformers"))
    logits = in_transformers(**AutoImageProcessor.from_pretrained("out")(pictures, return_tensors="pt")).logits
    assert logits.softmax(1).amax(1).tolist() == pytest.approx(best.values.tolist(), abs=2e-3)
    assert in_transformers.config.id2label == dict(enumerate(CARD.class_names)) and models.load("out").card == CARD


@pytest.mark.parametrize(
    "config", [VIT, MAE, NamedNetConfig(model="fastnet", input_size=16, nb_classes=3, widths=(8,))]
)
def test_onnxruntime_gives_the_same_outputs_at_any_batch_size(config):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, images = saved(config)
    session = onnxruntime.InferenceSession(export("onnx") / "model.onnx")
    expected = model(images, output="features" if config is MAE else "logits")
    for count in (1, 3):
        close(torch.tensor(session.run(None, {"images": images[:count].numpy()})[0]), expected[:count])
    notes = {
        name: tuple(json.loads(text))
        for name, text in session.get_modelmeta().custom_metadata_map.items()
        if name in ("mean", "class_names")
    }
    assert notes == {"mean": CARD.mean, "class_names": model.card.class_names}


def test_safetensors_holds_any_model_whole():
    model, _ = saved(MAE, decoder_downsampling=2, norm_eps=1e-7)
    again = models.load(export("safetensors"))
    assert (again.config, again.card) == (model.config, model.card)
    close(again.state_dict(), model.state_dict())
    with pytest.raises(UsageError, match="another kind of export"):
        export("timm")


@pytest.mark.parametrize(
    ("config", "changes", "format", "message"),
    [
        (VIT, {}, "transformers", "mean-pooled.*can: timm, safetensors, onnx"),
        (MAE, {"decoder_downsampling": 2}, "transformers", "downsampled decoder.*can: timm"),
        (RESNET, {"model": "fastnet", "widths": (8,)}, "timm", "can: safetensors, onnx"),
    ],
)
def test_what_a_format_cannot_express_is_refused_with_those_that_can(config, changes, format, message):
    saved(config, **changes)
    with pytest.raises(ModelError, match=message):
        export(format)
    assert not Path("out").exists()


def test_predictions_agree_with_the_runs_accuracy_and_keep_file_order(photos):
    results = train("finetune", photos, "run")
    main("predict", f"--checkpoint run --input {photos}/val --output p.csv")
    rows = list(csv.DictReader(Path("p.csv").read_text().splitlines()))
    assert [row["path"] for row in rows] == sorted(map(str, photos.glob("val/*/*")))
    assert 100 * np.mean([Path(row["path"]).parent.name == row["label"] for row in rows]) == pytest.approx(
        results["acc1"]
    )


def test_names_that_look_like_formulas_stay_text(tmp_path):
    model, _ = saved(VIT)
    model.head.bias.data[0] = 100
    torch.save({"model": model.state_dict(), **models.describe(model)}, "model.pth")
    write_photos(tmp_path, {"=1+1": 1})
    main("predict", "--checkpoint model.pth --input =1+1 --output p.csv")
    assert Path("p.csv").read_text().splitlines()[1] == "'=1+1/000.png,'=cat,1.0"


def test_embed_masks_nothing_and_gives_the_same_twice(photos):
    saved(MAE)
    for name in "ab":
        main("embed", f"--checkpoint model.pth --input {photos}/val --output {name}.npz")
    first, second = np.load("a.npz"), np.load("b.npz")
    assert first["features"].shape == (13, 16) and np.array_equal(first["features"], second["features"])
    assert first["paths"].tolist() == sorted(map(str, photos.glob("val/*/*")))


def test_visualize_draws_three_rows(photos):
    saved(MAE, norm_pix_loss=False)
    main("visualize", f"--checkpoint model.pth --input {photos}/val --output v.png --num 2")
    assert Image.open("v.png").height == 3 * 66 + 2


@pytest.mark.parametrize(
    ("config", "tool", "flags", "message"),
    [
        (MAE, "predict", "--output p.csv", "no classification head"),
        (VIT, "visualize", "--output v.png", "no decoder"),
        (VIT, "embed", "--output e.csv", r"must end in \.npz"),
        (VIT, "embed", "", "--output must be given"),
    ],
)
def test_a_tool_refuses_what_it_cannot_do(config, tool, flags, message, photos):
    saved(config)
    with pytest.raises(UsageError, match=message):
        main(tool, f"--checkpoint model.pth --input {photos} {flags}")
