"""Finding and opening weight files. No file can run code: only tensors, plain values and a Namespace are unpickled."""

import argparse
import hashlib
import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..build import check_format
from ..errors import ModelError

WEIGHT_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors")


def is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def locate(source: str | Path) -> Path:
    """The local file or folder for a path, a URL or a Hub name."""
    name = str(source)
    if is_url(name):
        return _download(name)
    path = Path(name).expanduser()
    if path.exists():
        return path
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and path.suffix not in WEIGHT_SUFFIXES
    if not is_hub_name or (path.parent.is_dir() and not name.startswith("timm/")):
        raise ModelError(f"{name} does not exist")
    return _from_hub(name)


def _download(url: str) -> Path:
    digest = hashlib.sha256(url.encode()).hexdigest()[:12]
    target = Path(torch.hub.get_dir()) / "checkpoints" / f"{digest}-{url.partition('?')[0].rsplit('/', 1)[-1]}"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(target), progress=False)
            verify(target)
        except (OSError, ModelError) as error:
            target.unlink(missing_ok=True)
            raise ModelError(f"cannot download {url}: {error}") from None
    return target


def _from_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    def optional(file: str) -> bool:
        try:
            return bool(hf_hub_download(name, file))
        except Exception:  # the Hub client has many kinds; a missing weights file is reported by the reader
            return False

    try:
        config = Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        raise ModelError(f"{name} is not a local path, and the Hugging Face Hub did not give it: {reason}") from None
    if not optional("model.safetensors"):
        optional("pytorch_model.bin")
    if not name.startswith("timm/"):
        optional("preprocessor_config.json")
    return config.parent


def verify(path: Path) -> None:
    """`torch.load` ignores the checksums in its own archive, and would hand back flipped bits as weights."""
    with path.open("rb") as file:
        if path.suffix == ".safetensors" or file.read(2) == b"\x80\x02":  # formats that have no checksums
            return
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()
    except Exception as error:  # a mangled directory raises nearly anything
        damaged = str(error)
    if damaged:
        raise ModelError(f"{path} is damaged, or not a checkpoint ({damaged})")


def read_file(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, "pt") as file:
                state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118  (not a dict)
                description = json.loads((file.metadata() or {}).get("vision_recipes", "{}"))
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{path} is damaged or not a safetensors file ({error})") from None
        content = {description.pop("entry", "model"): state, **description}
    else:
        content = _unpickle(path)
    check_format(content, path)
    return content


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        verify(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except ModelError:
        raise
    except Exception as error:  # bytes that are not a checkpoint can fail anywhere in the unpickler
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise ModelError(f"{path} holds {named[1]}, which is not loaded because it could run code") from None
        raise ModelError(f"{path} is damaged or not a checkpoint ({type(error).__name__})") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds a {type(content).__name__}, not a checkpoint")
    return content


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None


def read_folder_state(folder: Path) -> dict[str, torch.Tensor]:
    """The tensors of a folder in the Hub's layout."""
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not files:
        raise ModelError(f"{folder} has neither model.safetensors nor pytorch_model.bin")
    return {key: tensor for file in files for key, tensor in state_of(read_file(file)).items()}


def state_of(checkpoint: dict[str, Any], entry: str = "model") -> dict[str, torch.Tensor]:
    """The tensors in a checkpoint or a bare state dict, without the prefixes of DDP and `torch.compile`."""
    state = next(
        (checkpoint[key] for key in (entry, "state_dict") if isinstance(checkpoint.get(key), dict)), checkpoint
    )
    return {
        re.sub(r"^(module\.)+", "", str(key).replace("_orig_mod.", "")): value
        for key, value in state.items()
        if isinstance(value, torch.Tensor)
    }
