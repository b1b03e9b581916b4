"""Which files of a folder hold its model. The rules go by names, so they serve a disk and a bucket alike."""

import json
import re
from collections.abc import Callable, Collection
from fnmatch import filter as matching

from ..errors import ModelError
from ..record import RECORD_FILE

WEIGHT_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".pth.tar")
PROCESSOR_FILE = "preprocessor_config.json"
JOINT_PROCESSOR_FILE = "processor_config.json"  # of a model for images and text
SETTINGS_FILES = ("config.json", PROCESSOR_FILE, JOINT_PROCESSOR_FILE, RECORD_FILE)
# In the order in which transformers and timm look for them.
HUB_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model.pth",
    "model.pth",
)
# In a folder without a config.json: a run of ours, an export, a run of the original BigGAN, of timm or of Lightning.
_MAIN_FILES = (
    "checkpoint-last.pth",
    "model.safetensors",
    "G_ema.pth",
    "G.pth",
    "model_best.pth.tar",
    "last.pth.tar",
    "last.ckpt",
)


def main_file(names: Collection[str], folder: object) -> str:
    """The checkpoint that stands for a folder: one of a known name, the highest numbered, or the only one."""
    if known := [name for name in _MAIN_FILES if name in names]:
        return known[0]
    numbered = {int(found[1]): name for name in names if (found := re.fullmatch(r"checkpoint-(\d+)\.pth", name))}
    if numbered:
        return numbered[max(numbered)]
    others = sorted(name for name in names if name.endswith(WEIGHT_SUFFIXES) and not name.startswith("."))
    if len(others) > 1:
        raise ModelError(f"the folder {folder} holds {len(others)} checkpoints: name one, such as {others[-1]}")
    if not others:
        raise ModelError(f"the folder {folder} holds none of config.json, {', '.join(_MAIN_FILES)}")
    return others[0]


def tensor_files(names: Collection[str], read: Callable[[str], bytes], folder: object) -> list[str]:
    """The weights beside a config.json: one file, or the shards that an index lists."""
    first = next((name for name in HUB_FILES if name in names), None)
    if first is None:
        if files := matching(names, "model*.safetensors") or matching(names, "pytorch_model*.bin"):
            return sorted(files)
        raise ModelError(f"{folder} has neither model.safetensors nor pytorch_model.bin")
    files = shards_in(read(first), f"{folder}/{first}") if first.endswith(".json") else [first]
    if missing := [name for name in files if name not in names]:
        raise ModelError(f"{folder} lacks {missing[0]}, which {first} lists")
    return files


def shards_in(index: bytes, source: str) -> list[str]:
    try:
        shards = sorted(set(json.loads(index)["weight_map"].values()))
        if shards and all(re.fullmatch(r"\w[\w.-]*", name) for name in shards):
            return shards
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise ModelError(f"{source} is damaged: its weight_map must name files beside it")
