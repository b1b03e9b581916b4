"""A loaded model's images are those that its own library would give it."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
import transformers
from support import main
from timm.data import create_transform, resolve_data_config
from torchvision.transforms.functional import to_pil_image

import models
from evaluation.inference import centre_view, normalised_for
from models import ModelError

SHAPES = [(30, 50), (57, 31), (24, 24), (41, 48), (19, 90), (33, 38)]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def save_vit(folder, side=24, **processor):
    config = transformers.ViTConfig(**SIZES, image_size=side, patch_size=side // 3, num_labels=3, layer_norm_eps=1e-6)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    if processor:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))


def assert_prepared_alike(model, prepare, atol=1e-5):
    for shape in SHAPES:
        image = torch.randint(256, (3, *shape), dtype=torch.uint8)
        found = normalised_for(model, centre_view(model)(image[None]))[0]
        torch.testing.assert_close(found, prepare(to_pil_image(image)), rtol=1e-5, atol=atol)


def by_transformers(processor):
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": 24}),
        ("ViT", {"size": {"height": 24, "width": 24}, "resample": 3, "do_normalize": False}),
        ("ViT", {"size": 24, "rescale_factor": 1 / 127.5, "image_mean": [1, 1, 1], "image_std": [1, 1, 1]}),
        ("ViT", {"size": 24, "do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]}),
        ("DeiT", {"size": 27, "crop_size": 24}),
        ("Bit", {"size": {"shortest_edge": 24}, "crop_size": 24}),
        ("Bit", {"size": 47, "crop_size": {"height": 24, "width": 24}}),
        ("CLIP", {"size": 31, "crop_size": 24}),
    ],
)
def test_images_are_those_of_transformers_processor(kind, settings):
    save_vit("vit", image_processor_type=f"{kind}ImageProcessor", **settings)
    processor = transformers.AutoImageProcessor.from_pretrained("vit", backend="pil")
    assert_prepared_alike(models.load("vit"), by_transformers(processor), atol=1e-4)


def test_every_resized_side_survives_being_stored_as_a_share():
    save_vit("vit")
    for side in range(24, 100):
        settings = {"image_processor_type": "DeiTImageProcessor", "size": side, "crop_size": 24}
        Path("vit/preprocessor_config.json").write_text(json.dumps(settings))
        assert int(24 / models.load("vit").card.crop_pct) == side


def test_a_vit_without_a_processor_gets_the_one_that_transformers_has_for_it():
    save_vit("vit")
    assert_prepared_alike(models.load("vit"), by_transformers(transformers.ViTImageProcessorPil(size=24)))
    assert models.load("vit", mean=0.25).card.mean == (0.25,) * 3


@pytest.mark.parametrize(
    "settings",
    [
        {"image_processor_type": "ConvNextImageProcessor"},
        {"size": {"shortest_edge": 24, "longest_edge": 30}},
        {"size": {"height": 24, "width": 40}, "do_center_crop": True, "crop_size": 24},
    ],
)
def test_a_processor_that_cannot_be_followed_is_refused(settings):
    save_vit("vit", **settings)
    with pytest.raises(ModelError, match="save a ViTImageProcessor"):
        models.load("vit")
    transformers.ViTImageProcessor(size=24).save_pretrained("vit")
    assert models.load("vit").card.crop_mode == "squash"


@pytest.mark.parametrize("size", [(24, 24), (16, 28)])
@pytest.mark.parametrize("settings", [{"crop_pct": 0.9}, {"crop_pct": 1.15}, {"crop_pct": 0.8, "crop_mode": "squash"}])
def test_images_are_those_of_timms_transform(size, settings):
    theirs = timm.create_model("test_resnet", pretrained_cfg_overlay=settings | {"input_size": (3, *size)})
    timm.models._hub.save_for_hf(theirs, "net", safe_serialization=True)
    assert_prepared_alike(models.load("net"), create_transform(**resolve_data_config(model=theirs)))


@pytest.mark.parametrize("format", ["timm", "transformers", "safetensors"])
def test_fine_tuned_weights_and_their_exports_keep_the_processors_images(format, photos):
    save_vit("vit", image_processor_type="DeiTImageProcessor", size=27, crop_size=24)
    main("finetune", f"--finetune vit --data_path {photos} --output_dir run --max_steps 1 --batch_size 2")
    main("export", f"--checkpoint run --format {format} --output out")
    processor = transformers.AutoImageProcessor.from_pretrained("vit", backend="pil")
    for source in ("run", "out"):
        assert_prepared_alike(models.load(source), by_transformers(processor))


@pytest.fixture
def snapshot(monkeypatch, tmp_path):
    """Of `someone/vit`, in the cache of a machine that is offline. Only the model has ever been fetched."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, commit = tmp_path / "hub/models--someone--vit", "a" * 40
    save_vit(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return repository / "snapshots" / commit


def test_offline_a_snapshot_that_merely_lacks_its_processor_is_refused(snapshot):
    with pytest.raises(ModelError, match=f"put that file into {snapshot}"):
        models.load("someone/vit")
    transformers.ViTImageProcessor(size=24, image_mean=[0.1] * 3).save_pretrained(snapshot)
    assert models.load("someone/vit").card.mean == (0.1,) * 3


def test_offline_a_repository_that_is_known_to_have_no_processor_loads(snapshot):
    absent = snapshot.parents[1] / ".no_exist" / snapshot.name
    absent.mkdir(parents=True)
    (absent / "preprocessor_config.json").touch()
    assert models.load("someone/vit").card.mean == (0.5,) * 3
