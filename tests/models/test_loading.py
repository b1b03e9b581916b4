import json
import os

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import REFERENCE, serving

import models
from models import ModelError
from models.loading import weights_in
from models.patches import masks_from_noise
from training.architecture import ArchitectureOptions
from util.options import specs

PLAIN, HEADS = REFERENCE / "mae_plain" / "checkpoint.pth", {"num_heads": 2, "decoder_num_heads": 4}


@pytest.fixture
def state():
    return models.loading.open_source(PLAIN)["model"]


@pytest.mark.parametrize("case", ["vit_cls_token", "vit_global_pool", "vit_linear_probe"])
def test_classifiers_match_the_original(case):
    expected = load_file(REFERENCE / case / "expected.safetensors")
    model = models.load(
        REFERENCE / case / "checkpoint.pth", **json.loads((REFERENCE / case / "case.json").read_text())["load"]
    )
    torch.testing.assert_close(model(expected["imgs"]), expected["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("bare", [False, True])
def test_wrappers_prefixes_are_removed(state, prefix, bare):
    wrapped = {prefix + key: value for key, value in state.items()}
    torch.save(wrapped if bare else {"model": wrapped}, "file.pth")
    torch.testing.assert_close(dict(models.load("file.pth", **HEADS).state_dict()), dict(state))


def test_an_encoder_only_file_gives_an_encoder_and_no_random_decoder(state):
    encoder = {key: value for key, value in state.items() if not key.startswith(("decoder", "mask_token"))}
    torch.save({"model": encoder}, "encoder.pth")
    model = models.load("encoder.pth", **HEADS)
    torch.testing.assert_close(dict(model.state_dict()), encoder)
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 32)


def test_a_transformers_folder_matches_transformers():
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    sizes |= {f"decoder_{name}": value for name, value in sizes.items()}
    config = ViTMAEConfig(
        **sizes, image_size=16, patch_size=4, layer_norm_eps=1e-3, norm_pix_loss=True, initializer_range=0.3
    )
    theirs = ViTMAEForPreTraining(config).eval()
    theirs.save_pretrained("folder")
    imgs, noise = torch.randn(2, 3, 16, 16), torch.rand(2, 16)
    expected = theirs(imgs, noise=noise)
    found = models.load("folder")(imgs, *masks_from_noise(noise, (4, 4), 0.75))
    torch.testing.assert_close(found, (expected.loss, expected.logits, expected.mask), rtol=0, atol=1e-4)


def test_positions_are_resized_bicubically_and_the_class_row_stays(state):
    table = models.load(PLAIN, **HEADS, input_size=(16, 48)).pos_embed
    grid = state["pos_embed"][0, 1:].T.reshape(1, 32, 8, 8)
    torch.testing.assert_close(table[0, 1:].T.reshape(1, 32, 4, 12), F.interpolate(grid, (4, 12), mode="bicubic"))
    assert torch.equal(table[0, 0], state["pos_embed"][0, 0])


def test_a_url_is_downloaded_once():
    with serving(PLAIN.parent) as (url, requests):
        loaded = [models.load(f"{url}/checkpoint.pth", **HEADS) for _ in range(2)]
    assert requests == ["/checkpoint.pth"] and loaded[1].config.embed_dim == 32


def test_loading_leaves_the_random_stream_alone():
    before = torch.get_rng_state()
    models.load(PLAIN, **HEADS)
    assert torch.equal(torch.get_rng_state(), before)


def test_head_counts_are_never_guessed():
    with pytest.raises(ModelError, match="give num_heads"):
        models.load(PLAIN)


def test_no_matching_key_and_a_missing_key_are_errors(state):
    torch.save({"model": {"conv1.weight": torch.zeros(1)}}, "other.pth")
    with pytest.raises(ModelError, match="no matching keys"):
        models.load("other.pth")
    del state["blocks.1.mlp.fc2.weight"]
    torch.save({"model": state}, "part.pth")
    with pytest.raises(ModelError, match=r"no weights that fit blocks"):
        models.load("part.pth", **HEADS)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_checkpoint_cannot_run_code(state, tmp_path):
    torch.save({"model": state, "args": Payload()}, "bad.pth")
    with pytest.raises(ModelError, match="could run code"):
        models.load("bad.pth", **HEADS)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:9000], lambda b: b[:90000] + b"flip" + b[90004:]])
def test_damage_is_found_even_inside_a_tensor(damage, tmp_path):
    (tmp_path / "bad.pth").write_bytes(damage(PLAIN.read_bytes()))
    with pytest.raises(ModelError, match=r"bad\.pth is damaged"):
        models.load("bad.pth", **HEADS)


def test_a_file_that_cannot_be_opened_is_a_model_error(tmp_path):
    with pytest.raises(ModelError, match=r"cannot read .*absent\.pt"):
        models.formats.files.read_file(tmp_path / "absent.pt")


def test_a_later_format_is_refused(state):
    torch.save({"model": state, "format_version": 99}, "future.pth")
    with pytest.raises(ModelError, match="upgrade"):
        models.load("future.pth")


def test_the_deepest_model_that_the_options_allow_is_read_and_a_deeper_one_is_never_built():
    sizes = {"input_size": 4, "patch_size": 4, "embed_dim": 4, "num_heads": 1}
    deepest = specs(ArchitectureOptions)["depth"].declared.high
    model = models.build(models.ViTConfig(depth=deepest, **sizes))
    weights = weights_in(models.describe(model) | {"model": model.state_dict()}, "deep", {})  # what `load` checks
    assert weights.config.depth == deepest == 1024
    with pytest.raises(ModelError, match="the limit is 1,024"):
        models.build(models.ViTConfig(depth=deepest + 1, **sizes))
