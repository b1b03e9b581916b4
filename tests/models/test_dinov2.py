"""DINOv2's weights, against transformers and timm."""

import re

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from support import assert_same_run, checkpoint, hub_folder, main

import models
from models import ModelError
from models.formats.exporting import export
from training.optimizers import layer_decay_groups
from util.errors import UsageError

KIN = {
    "plain": ("Dinov2", {}),
    "swiglu": ("Dinov2", {"use_swiglu_ffn": True}),
    "registers": ("Dinov2WithRegisters", {"num_register_tokens": 3}),
    "registers and swiglu": ("Dinov2WithRegisters", {"use_swiglu_ffn": True}),
}
_CHUNKED = r"blocks.\1.\1"
TRAINING = "--epochs 2 --warmup_epochs 0 --batch_size 8 --input_size 16 --precision fp32 --device cpu"


def saved(folder, kin, head="Model"):
    name, settings = KIN[kin]
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4, "image_size": 20}
    model = getattr(transformers, name + head)(getattr(transformers, f"{name}Config")(**sizes, **settings)).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kin", KIN)
def test_features_and_patch_tokens_equal_transformers_at_any_size(kin, tmp_path):
    theirs = saved(tmp_path, kin)
    for height, width in [(20, 20), (8, 8), (4, 4), (12, 32), (18, 23)]:
        ours, images = models.load(tmp_path, input_size=(height, width)), torch.randn(2, 3, height, width)
        expected, patches = theirs(images), (height // 4) * (width // 4)
        assert_close(ours(images), expected.pooler_output)
        assert_close(ours(images, output="tokens"), expected.last_hidden_state[:, -patches:])


@pytest.mark.parametrize("kin", ["plain", "registers"])
def test_a_published_head_gives_transformers_logits_and_exports_back(kin, tmp_path):
    theirs, images = saved(tmp_path / "in", kin, "ForImageClassification"), torch.randn(2, 3, 12, 12)
    ours = models.load(tmp_path / "in", input_size=12)
    assert_close(ours(images), theirs(images).logits)
    export(ours, "transformers", tmp_path)
    assert_close(type(theirs).from_pretrained(tmp_path)(images).logits, theirs(images).logits)
    with pytest.raises(ModelError, match="These formats can: transformers"):
        export(ours, "timm", tmp_path)


@pytest.mark.parametrize("kin", KIN)
def test_exports_give_the_same_features_in_timm_and_transformers(kin, tmp_path):
    theirs, images = saved(tmp_path / "in", kin), torch.randn(2, 3, 8, 12)
    ours, expected = models.load(tmp_path / "in", input_size=(8, 12)), theirs(images).pooler_output
    for format in ("timm", "transformers", "safetensors"):
        (tmp_path / format).mkdir()
        export(ours, format, tmp_path / format)
        assert_close(models.load(tmp_path / format)(images), expected)
    assert_close(timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()(images), expected)
    assert_close(transformers.AutoModel.from_pretrained(tmp_path / "transformers")(images).pooler_output, expected)


@pytest.mark.parametrize(("recipe", "flags"), [("finetune", "--global_pool --layer_decay 0.5"), ("linprobe", "")])
def test_a_classifier_made_of_it_resumes_exactly_and_exports(recipe, flags, photos, tmp_path):
    saved(tmp_path / "in", "registers")
    given = f"--finetune {tmp_path / 'in'} --data_path {photos} --lr 1e-2 {TRAINING} {flags} --output_dir {tmp_path}"
    main(recipe, f"{given}/whole")
    main(recipe, f"{given}/parts --max_steps 2")
    main(recipe, f"{given}/parts --resume auto")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    registers = checkpoint(tmp_path / "whole")["model"]["reg_token"]
    assert torch.equal(registers, models.load(tmp_path / "in").reg_token) == (recipe == "linprobe")

    main("export", f"--checkpoint {tmp_path / 'whole'} --format transformers --output {tmp_path / 'out'}")
    theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    images = torch.randn(2, 3, 16, 16)
    assert_close(models.load(tmp_path / "whole")(images), theirs(images).logits)


def test_layer_decay_counts_registers_as_embeddings_and_scales_with_their_blocks(tmp_path):
    saved(tmp_path, "registers")
    model = models.load(tmp_path)
    groups = {p: (g["lr_scale"], g["weight_decay"]) for g in layer_decay_groups(model, 0.1, 0.5) for p in g["params"]}
    assert groups[model.reg_token] == groups[model.pos_embed] == (0.125, 0)
    assert [groups[block.ls1.gamma] for block in model.blocks] == [(0.25, 0), (0.5, 0)]


def test_masked_pretraining_refuses_it_and_an_image_needs_one_patch(photos, tmp_path):
    saved(tmp_path / "in", "plain")
    with pytest.raises(UsageError, match="is a dinov2"):
        main("pretrain", f"--init {tmp_path / 'in'} --data_path {photos} --output_dir {tmp_path / 'out'}")
    with pytest.raises(ModelError, match="less than one patch"):
        models.load(tmp_path / "in", input_size=3)


def test_a_bare_state_dict_of_it_is_not_mistaken_for_a_plain_vit(photos):
    sizes = {"depth": 1, "embed_dim": 16, "num_heads": 2, "img_size": 28}
    torch.save(timm.create_model("vit_small_patch14_dinov2", **sizes).state_dict(), "bare.pth")
    with pytest.raises(ModelError, match=r"LayerScale.*facebook/dinov2-small"):
        main("linprobe", f"--finetune bare.pth --num_heads 2 --data_path {photos}")


@pytest.mark.hub
def test_the_published_small_model_embeds_a_photograph_as_transformers_does(photos, tmp_path):
    folder, file = hub_folder("facebook/dinov2-small"), next(photos.rglob("*.png"))
    theirs = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    pixels = transformers.BitImageProcessorPil.from_pretrained(folder)(Image.open(file), return_tensors="pt")
    found = main("embed", f"--checkpoint facebook/dinov2-small --input {file} --output {tmp_path / 'f.npz'}")
    np.testing.assert_allclose(found["features"], theirs(**pixels).pooler_output, rtol=0, atol=1e-4)
    images = torch.randn(1, 3, 84, 126)
    assert_close(models.load(folder, input_size=(84, 126))(images), theirs(images).pooler_output)


def as_its_authors_name_it(theirs):
    """transformers' tensors, renamed by hand."""
    stored, state = load_file(theirs / "model.safetensors"), {}
    names = {"embeddings.": "", "patch_projection": "patch_embed.proj", "position_embeddings": "pos_embed"}
    names |= {"encoder.layer": "blocks", "layernorm": "norm", "lambda1": "gamma"}
    names |= {"layer_scale": "ls", "attention.output.dense": "attn.proj", "attention.attention.query": "attn.qkv"}
    for key, value in stored.items():
        if ".query." in key:
            value = torch.cat([stored[key.replace("query", part)] for part in ("query", "key", "value")])
        for old, new in (names | {"weights_in": "w12", "weights_out": "w3"}).items():
            key = key.replace(old, new)
        state |= {} if ".key." in key or ".value." in key else {key: value}
    return state


@pytest.mark.parametrize("kin", ["plain", "registers and swiglu"])
def test_its_authors_backbones_and_training_checkpoints_load(kin, tmp_path):
    theirs, images = saved(tmp_path / "in", kin), torch.randn(2, 3, 12, 12)
    state = as_its_authors_name_it(tmp_path / "in")
    chunked = {f"backbone.{re.sub(r'^blocks.(.)', _CHUNKED, key)}": value for key, value in state.items()}
    chunked |= {"dino_head.mlp.0.weight": torch.ones(4, 16), "dino_head.mlp.0.bias": torch.ones(4)}
    both = {
        f"{who}.{key}": value * scale
        for who, scale in (("student", 2), ("teacher", 1))
        for key, value in chunked.items()
    }
    for number, content in enumerate([state, {"teacher": chunked}, {"model": both, "iteration": 7}]):
        torch.save(content, file := f"{number}.pth")
        assert_close(models.load(file, num_heads=2, input_size=12)(images), theirs(images).pooler_output)
    assert torch.equal(models.load("2.pth#student", num_heads=2).cls_token, 2 * state["cls_token"])
    with pytest.raises(ModelError, match="give num_heads"):
        models.load("0.pth")
