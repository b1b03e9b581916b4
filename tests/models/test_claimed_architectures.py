"""Small files that claim what they do not hold. They are read under a cap on memory and time."""

import json
import resource
import time
import zipfile
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from support import ROOT, in_processes

from models import ModelError, load
from models.loading import read_weights

OURS = ROOT / "tests/compatibility/v1"


def own(recipe, **fields):
    content = torch.load(OURS / recipe / "checkpoint-last.pth")
    return content | {"architecture": content["architecture"] | fields}


def folder(name, config, state):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(config))
    save_file(state, f"{name}/model.safetensors")
    return name


def write_claims():
    """Each source, with what its refusal must say."""
    state, resnet = own("finetune")["model"], timm.create_model("test_resnet", num_classes=3).state_dict()
    repeated = {key: torch.zeros(1).expand(*value.shape[:-1], 10**7) for key, value in state.items()}
    files = [
        (own("finetune", depth=10**7), "limit is 1,024"),
        (own("finetune", depth=1000), "far larger"),
        (own("finetune", embed_dim=2**20), "far larger"),
        (own("finetune", nb_classes=7), "head.weight has shape"),
        (own("finetune", nb_classes=10**7), "far larger"),
        (own("finetune", input_size=(2**23, 2**23)), "a side is"),
        (own("finetune", patch_size=0), "no architecture that can be built"),
        (own("finetune", depth="deep"), "no architecture that can be built"),
        (own("finetune", kind="diffusion"), "unknown kind"),
        (own("finetune", experts=8), "unknown setting, experts"),
        (own("pretrain", decoder_embed_dim=2**20), "far larger"),
        (own("pretrain", decoder_depth=10**9), "limit is 1,024"),
        (own("cifar", widths=(10**6, 10**6)), "far larger"),
        (own("cifar", model="vit_gigantic_patch14_224", widths=(), input_size=224), "far larger"),
        (own("cifar", model="no_such_net", widths=()), "no model named"),
        ({"model": state | {"blocks.99999999.norm1.weight": torch.ones(1)}}, "limit is 1,024"),
        ({"model": repeated}, "does not hold"),
        ({"state_dict": resnet, "arch": "resnet200d"}, "far larger"),
        ({"state_dict": resnet, "arch": "resnet9000"}, "timm does not know"),
    ]
    claims = {}
    for number, (content, message) in enumerate(files):
        torch.save(content, f"{number}.pth")
        claims[f"{number}.pth"] = message
    named = {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": {}}
    claims[folder("deep", named | {"model_args": {"layers": [10**9] * 4}}, resnet)] = "limit is 1,024"
    claims[folder("wide", named | {"model_args": {"channels": [10**6] * 4}}, resnet)] = "far larger"
    sizes = {"model_type": "vit", "patch_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"hidden_size": 2**20, "intermediate_size": 2**22}
    claims[folder("vit", sizes, {f"other.{n}": torch.ones(1) for n in range(20)})] = "far larger"
    with zipfile.ZipFile("packed.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(2**27))
    return claims | {"packed.pth": "unpacks to"}


def refuse_all(claims):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
    for source, message in claims.items():
        started = time.process_time()
        with pytest.raises(ModelError, match=message):
            read_weights(source, {"num_heads": 2})
        assert time.process_time() - started < 5, source
    with pytest.raises(ModelError, match="more than 65,536 patches"):
        load(OURS / "finetune", input_size=16384)


@pytest.mark.processes
def test_huge_and_unknown_architectures_are_refused_before_they_are_built():
    (ended,) = in_processes(refuse_all, write_claims())
    assert ended.status == 0, ended.output
