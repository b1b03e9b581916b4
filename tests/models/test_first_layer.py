"""Under bf16 and fp16, the first layer still tells apart the values of a 16-bit image."""

import copy
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from support import in_processes, train
from torch import nn

from models.first_layer import first_layer_in_fp32
from models.transformer import PatchEmbed
from vision_recipes import api

WORDS = np.random.default_rng(0).integers(0, 2**16, (12, 2, 32, 32), np.uint16)


@pytest.fixture
def first_outputs():
    """The types that the layers which take images have given under autocast."""
    calls = []

    def note(layer, inputs, output):
        if isinstance(layer, PatchEmbed) or getattr(layer, "in_channels", 0) == 2:
            calls.append((output.dtype, torch.is_autocast_enabled("cpu")))

    with nn.modules.module.register_module_forward_hook(note):
        yield lambda: {dtype for dtype, is_mixed in calls if is_mixed}


@pytest.mark.parametrize("recipe", ["pretrain", "finetune", "linprobe", "cifar", "segment"])
def test_each_recipe_keeps_sixteen_bits_through_the_first_layer(first_outputs, recipe):
    for index, image in enumerate(WORDS):
        file = Path(f"data/{'images' if recipe == 'segment' else index % 2}/{index}.tif")
        file.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(file, image)
        if recipe == "segment":
            Path("data/masks").mkdir(exist_ok=True)
            tifffile.imwrite(f"data/masks/{index}.tif", np.uint8(image[0] >> 15))
    train(recipe, "data", "run", "--precision bf16 --max_steps 2")
    assert first_outputs() == {torch.float32}


def test_embed_keeps_sixteen_bits_and_leaves_bytes_to_autocast(first_outputs):
    for name, images, dtypes in (
        ("words", WORDS, {torch.float32}),
        ("bytes", np.uint8(WORDS >> 8), {torch.float32, torch.bfloat16}),
    ):
        np.save(f"{name}.npy", images)
        train("pretrain", f"{name}.npy", name, "--max_steps 1")
        api.embed(name, f"{name}.npy", precision="bf16")
        assert first_outputs() == dtypes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_copy_of_the_layer_gives_its_own_fp32_result(dtype):
    first_layer_in_fp32(original := nn.Sequential(nn.Conv2d(2, 4, 3)))
    model, images = copy.deepcopy(original), torch.randn(3, 2, 8, 8)
    nn.init.normal_(model[0].weight)
    with torch.autocast("cpu", dtype):
        found = model(images)
    assert torch.equal(found, nn.functional.conv2d(images, model[0].weight, model[0].bias))


def first_layer_on_xla():
    import torch_xla

    device = torch_xla.device()  # before autograd counts the devices
    first_layer_in_fp32(layer := nn.Conv2d(2, 4, 3))
    images = torch.randn(3, 2, 8, 8)
    expected = layer(images)
    gradients = torch.autograd.grad(expected.square().sum(), list(layer.parameters()))
    layer.to(device)
    with torch.autocast("xla", torch.bfloat16):
        found = layer(images.to(device))
    found.square().sum().backward()
    torch.testing.assert_close(
        (found.cpu(), layer.weight.grad.cpu(), layer.bias.grad.cpu()), (expected, *gradients), atol=1e-4, rtol=1e-5
    )


@pytest.mark.xla
@pytest.mark.processes
def test_xla_gives_the_fp32_result_and_gradients_under_bf16():
    [ended] = in_processes(first_layer_on_xla)
    assert ended.status == 0, ended.output
