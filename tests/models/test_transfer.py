"""No pretrained tensor is left random."""

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support import checkpoint, main

import models
from models import ModelError

SWIN = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 2)}


def save_timms(name, arguments):
    theirs = timm.create_model(name, num_classes=5, **arguments)
    timm.models._hub.save_for_hf(theirs, "net", model_args=arguments, safe_serialization=True)


def fine_tune(photos, flags=""):
    main(
        "finetune", f"--finetune net --data_path {photos} --output_dir run --max_steps 1 --batch_size 2 --lr 0 {flags}"
    )
    return checkpoint("run")["model"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "arguments", "size"),
    [
        ("swin_tiny_patch4_window7_224", SWIN, (32, 32)),
        ("swin_tiny_patch4_window7_224", SWIN, (16, 48)),
        ("beit_base_patch16_224", {"embed_dim": 8, "depth": 1, "num_heads": 2}, (64, 64)),
        ("deit_tiny_distilled_patch16_224", {"embed_dim": 8, "depth": 1, "num_heads": 2}, (32, 64)),
    ],
)
def test_at_another_size_every_tensor_is_the_one_that_timm_loads(name, arguments, size, photos):
    save_timms(name, arguments)
    stored = load_file("net/model.safetensors")
    save_file({key: torch.randn_like(value) / 10 for key, value in stored.items()}, "net/model.safetensors")
    expected = timm.create_model("local-dir:net", pretrained=True, img_size=size).state_dict()
    torch.testing.assert_close(models.load("net", input_size=size).state_dict(), expected)
    tuned, body = fine_tune(photos, "--input_size {} {}".format(*size)), [k for k in expected if "head" not in k]
    torch.testing.assert_close([tuned[key] for key in body], [expected[key] for key in body])


def test_weights_that_cannot_be_resized_are_refused_with_the_size_that_works(photos):
    theirs = timm.create_model("gmlp_ti16_224", num_classes=5)
    timm.models._hub.save_for_hf(theirs, "net", safe_serialization=True)
    with pytest.raises(ModelError, match="give --input_size 224 224"):
        fine_tune(photos, "--input_size 64")
    key = "blocks.0.mlp_channels.gate.proj.weight"
    assert torch.equal(fine_tune(photos, "--input_size 224 224")[key], theirs.state_dict()[key])


def test_a_checkpoint_that_lacks_a_layer_is_not_fine_tuned(photos):
    save_timms("test_resnet", {})
    stored = load_file("net/model.safetensors")
    del stored["layer2.0.conv1.weight"]
    save_file(stored, "net/model.safetensors")
    with pytest.raises(ModelError, match=r"layer2.*would stay random"):
        fine_tune(photos)
