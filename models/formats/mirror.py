"""Local copies of weights at fsspec URLs. A copy is named by its files' versions, so it is never stale."""

import hashlib
import os
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from ..errors import ModelError
from .folders import HUB_FILES, SETTINGS_FILES, main_file, tensor_files
from .remote import file_system

# What drivers call the things that change with a file's content. Its size does not, from one save to the next.
_VERSION_KEYS = {"etag", "generation", "md5hash", "blob_id", "sha", "mtime", "lastmodified", "last_modified", "created"}
_KEEP_SECONDS = 3600  # another process may be about to open an outdated copy
_ATTEMPTS = 3


def mirror(url: str, is_folder: bool = False) -> Path:
    """A copy of the file, or a folder with just those of its files that hold the model."""
    system, path = file_system(url)
    path = path.rstrip("/")
    name = path.rpartition("/")[2]
    if name.startswith(".partial-"):
        raise ModelError(f"{url} is an upload that has not finished: name the folder, or a checkpoint in it")
    copies = Path(torch.hub.get_dir()) / "checkpoints" / _digest(url.rstrip("/"))
    try:
        system.invalidate_cache()
        if is_folder or system.info(path)["type"] == "directory":
            return _copy(system, {file: f"{path}/{file}" for file in _needed(system, path, url)}, copies)
        return _copy(system, {name: path}, copies) / name
    except ModelError:
        raise
    except FileNotFoundError:
        raise ModelError(f"{url} does not exist") from None
    except Exception as error:  # each driver has kinds of its own
        raise ModelError(f"cannot download {url}: {str(error) or type(error).__name__}") from None


def _needed(system: Any, folder: str, url: str) -> list[str]:
    names = {entry.rstrip("/").rpartition("/")[2] for entry in system.ls(folder, detail=False)}
    if "config.json" not in names:
        return [main_file(names, url)]
    tensors = tensor_files(names, lambda name: system.cat_file(f"{folder}/{name}"), url)
    index = [name for name in HUB_FILES if name in names][:1]  # or the one file of tensors itself
    return sorted(names & {*SETTINGS_FILES, *index, *tensors})


def _copy(system: Any, paths: dict[str, str], copies: Path) -> Path:
    copies.mkdir(parents=True, exist_ok=True)
    with FileLock(copies / ".lock"):
        for _ in range(_ATTEMPTS):
            versions = _versions(system, paths)
            is_versioned = all(len(version) > 1 for version in versions.values())
            copy = copies / (_digest(versions) if is_versioned else uuid.uuid4().hex)
            if copy.exists() or _download(system, paths, versions, copy):
                os.utime(copy)
                _forget_outdated(copies)
                return copy
    raise OSError("it changed each time that it was read. Name a checkpoint that is not being written")


def _download(system: Any, paths: dict[str, str], versions: dict[str, dict[str, Any]], copy: Path) -> bool:
    """False if a file was replaced meanwhile."""
    partial = copy.with_name(".partial")
    partial.mkdir(exist_ok=True)
    try:
        for name, path in paths.items():
            system.get_file(path, str(partial / name))
        if _versions(system, paths) != versions:
            return False
        for name, version in versions.items():
            if version["size"] not in (None, (partial / name).stat().st_size):
                raise OSError(f"{(partial / name).stat().st_size} of the {version['size']} bytes of {name} arrived")
        partial.rename(copy)
        return True
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _versions(system: Any, paths: dict[str, str]) -> dict[str, dict[str, Any]]:
    system.invalidate_cache()
    infos = {name: system.info(path) for name, path in paths.items()}
    return {
        name: {"size": info.get("size")} | {k: v for k, v in info.items() if v and k.lower() in _VERSION_KEYS}
        for name, info in infos.items()
    }


def _forget_outdated(copies: Path) -> None:
    for copy in copies.iterdir():
        if copy.is_dir() and time.time() - copy.stat().st_mtime > _KEEP_SECONDS:
            shutil.rmtree(copy, ignore_errors=True)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
