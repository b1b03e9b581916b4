"""Finding and opening weight files. No file can run code: see `unpickling`."""

import json
import re
import zipfile
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from safetensors import SafetensorError, safe_open
from upath import UPath

from ..errors import ModelError
from ..migration import migrate_checkpoint
from .folders import WEIGHT_SUFFIXES, tensor_files
from .remote import as_path, download, from_hub, is_hub_name, is_url, locked_cache
from .unpickling import unpickle
from .web import update_copy

_WRAPPING = re.compile(r"_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")


def locate(source: str | Path | UPath) -> Path:
    """The local file or folder for a path, a URL or a Hub name. Of a remote folder, only its model is fetched."""
    name = str(source)
    if is_url(name):
        return _from_web(name)
    path = as_path(name)
    if path.protocol:
        return download(path)
    if path.exists():
        return Path(str(path))
    if not is_hub_name(name):
        raise ModelError(f"{name} does not exist")
    return from_hub(name)


def _from_web(url: str) -> Path:
    """A server does not say whether an address is a folder's, so that is tried if it gives no checkpoint."""
    try:
        return _download_file(url)
    except ModelError as error:
        if "?" not in url and not url.endswith(WEIGHT_SUFFIXES):
            with suppress(ModelError):
                return download(as_path(url), is_folder=True)
        raise error from None


def _download_file(url: str) -> Path:
    try:
        with locked_cache(url) as folder:
            copy = folder / (urlsplit(url).path.rpartition("/")[2] or "weights")
            update_copy(url, copy, verify)
    except (OSError, HTTPException, ValueError) as error:
        raise ModelError(f"cannot download {url}: {error}") from None
    return copy


def verify(path: Path) -> None:
    """`torch.load` ignores the checksums in its own archive, and would hand back flipped bits as weights."""
    with path.open("rb") as file:
        if path.suffix == ".safetensors" or file.read(2) == b"\x80\x02":  # formats that have no checksums
            return
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
            is_bomb = unpacked > 100 * path.stat().st_size + 2**26  # weights hardly shrink
            damaged = f"it unpacks to {unpacked:,} bytes" if is_bomb else archive.testzip()
    except Exception as error:  # a mangled directory raises nearly anything
        damaged = str(error)
    if damaged:
        raise ModelError(f"{path} is damaged, or not a checkpoint ({damaged})")


def read_file(path: Path) -> dict[str, Any]:
    """Its content. A checkpoint or an export of ours comes in the current format."""
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, "pt") as file:
                state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118  (not a dict)
                description = json.loads((file.metadata() or {}).get("vision_recipes", "{}"))
        except (SafetensorError, OSError, ValueError, RecursionError) as error:
            raise ModelError(f"{path} is damaged or not a safetensors file ({error})") from None
        content = {description.pop("entry", "model"): state, **description}
    else:
        try:
            verify(path)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
        content = unpickle(path)
    return migrate_checkpoint(content, path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds a {type(content).__name__}, not settings")
    return content


def read_folder_state(folder: Path) -> dict[str, torch.Tensor]:
    """The tensors of a folder in the Hub's layout."""
    files = tensor_files([path.name for path in folder.iterdir()], lambda name: (folder / name).read_bytes(), folder)
    return {key: tensor for file in files for key, tensor in state_of(read_file(folder / file)).items()}


def state_of(checkpoint: dict[str, Any], entry: str = "model") -> dict[str, torch.Tensor]:
    """The tensors in a checkpoint or a bare state dict, without the prefixes of DDP, FSDP and `torch.compile`."""
    state = next(
        (checkpoint[key] for key in (entry, "state_dict") if isinstance(checkpoint.get(key), dict)), checkpoint
    )
    named = ((_WRAPPING.sub("", str(key)), value) for key, value in state.items())
    return {re.sub(r"^(module\.)+", "", key): value for key, value in named if isinstance(value, torch.Tensor)}
