import errno
from pathlib import Path

import pytest
import timm
import torch

import models
from models import ModelError, ViTConfig
from models.formats.exporting import export


def vit(**fields):
    torch.manual_seed(0)
    sizes = {"input_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
    return models.build(ViTConfig(**sizes, nb_classes=3, **fields)).eval()


def test_a_timm_export_of_a_small_eps_has_the_checkpoints_own_weights(tmp_path):
    model = vit(norm_eps=1e-12)
    export(model, "timm", tmp_path)
    theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    torch.testing.assert_close(theirs.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert models.load(tmp_path).config == model.config


def test_an_eps_that_changes_the_features_is_refused_for_timm(tmp_path):
    with pytest.raises(ModelError, match=r"eps 1e-06, not 0\.1.*can: safetensors"):
        export(vit(norm_eps=0.1), "timm", tmp_path)
    export(vit(norm_eps=0.1), "safetensors", tmp_path)
    assert models.load(tmp_path).config.norm_eps == 0.1


def test_an_onnx_file_names_no_source_file(tmp_path):
    export(vit(), "onnx", tmp_path)
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_an_os_error(tmp_path):
    (tmp_path / "model.safetensors").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space") as failure:
        export(vit(), "timm", tmp_path)
    assert failure.value.errno == errno.ENOSPC
