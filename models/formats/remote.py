"""Paths that may be URLs, and local copies of the weights at a URL or on the Hugging Face Hub.

`as_path` is here, and not in `util`, because `models` imports nothing else of the project.
"""

import hashlib
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import fsspec
import torch
from filelock import FileLock
from upath import UPath

from ..errors import ModelError
from .folders import HUB_FILES, PROCESSOR_FILE, SETTINGS_FILES, WEIGHT_SUFFIXES, main_file, shards_in, tensor_files
from .web import update_copy

_URL = re.compile(r"(?P<protocol>(\w+::)*[A-Za-z][\w+.-]+)://(?P<host>[^/]*)")
_DRIVERS = {"gs": ("gcsfs", "gs"), "gcs": ("gcsfs", "gs"), "s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3")}
_ATTEMPTS = 3


def is_url(source: str) -> bool:
    """Whether it is a web server's, as opposed to a bucket's or a local path."""
    return source.startswith(("http://", "https://"))


def as_path(source: object) -> UPath:
    """A local path, which is also a `pathlib.Path` and has no `protocol`, or any fsspec URL."""
    name = str(source).removeprefix("file://")
    if (mangled := re.match(r"(\w{2,}):/(?!/)", name)) and mangled[1].lower() in fsspec.available_protocols():
        meant = name.replace(":/", "://", 1)
        raise ModelError(f'{name} lacks a slash, as after pathlib.Path. Did you mean "{meant}"?')
    if not (url := _URL.match(name)):
        return UPath(Path(name).expanduser())
    protocol = url["protocol"].lower()
    try:
        for part in protocol.split("::"):
            fsspec.get_filesystem_class(part)
    except ImportError as error:
        if protocol not in _DRIVERS:
            raise ModelError(f"{name} needs a driver that is not installed: {error}") from None
        package, extra = _DRIVERS[protocol]
        raise ModelError(f"{name} needs the `{extra}` extra: pip install {package}") from None
    except ValueError as error:
        raise ModelError(f"cannot open {name}: {error}") from None
    return _path_class(f"{protocol}://{url['host']}/")(protocol + name[url.end("protocol") :].rstrip("/"))


@cache
def _path_class(root: str) -> Any:
    """`str(UPath("sftp://host/a"))` leaves out the host, and paths travel as text to other ranks and commands."""
    from upath.extensions import ProxyUPath

    with warnings.catch_warnings(action="ignore"):  # that UPath has no class of its own for this driver
        printed_root = str(UPath(root))
    if UPath(printed_root) == UPath(root):
        return UPath

    class PathWithHost(ProxyUPath):
        def __str__(self) -> str:
            return root + super().__str__().removeprefix(printed_root)

    return PathWithHost


def download(source: UPath, is_folder: bool = False) -> Path:
    """A cached copy of the file, or a folder with just those of its files that hold the model."""
    if source.name.startswith(".partial-"):
        raise ModelError(f"{source} is an upload that has not finished: name the folder, or a checkpoint in it")
    try:
        source.fs.invalidate_cache()
        if is_folder or source.fs.info(source.path)["type"] == "directory":
            return _cached([source / name for name in _model_files(source)])
        return _cached([source]) / source.name
    except ModelError:
        raise
    except FileNotFoundError:
        raise ModelError(f"{source} does not exist") from None
    except Exception as error:  # each driver has kinds of its own
        raise ModelError(f"cannot download {source}: {str(error) or type(error).__name__}") from None


def _model_files(folder: UPath) -> list[str]:
    names = {entry.rstrip("/").rpartition("/")[2] for entry in folder.fs.ls(folder.path, detail=False)}
    if "config.json" not in names:
        return [main_file(names, folder)]
    tensors = tensor_files(names, lambda name: (folder / name).read_bytes(), folder)
    index = [name for name in HUB_FILES if name in names][:1]  # or the one file of tensors itself
    return sorted(names & {*SETTINGS_FILES, *index, *tensors})


def _cached(files: Sequence[UPath]) -> Path:
    """A folder with an up-to-date copy of each file, and of no other."""
    key: list[object] = [str(file) for file in files]
    if "::" in str(files[0]):  # fsspec takes archives to never change
        key += [file.fs.info(file.path) for file in files]
    with locked_cache(key) as folder:
        for file in files:
            if is_url(str(file)):
                update_copy(str(file), folder / file.name)
            else:
                _update_bucket_copy(file, folder)
    return folder


@contextmanager
def locked_cache(key: object) -> Iterator[Path]:
    """A folder for downloads. Its name gives nothing of `key` away."""
    folder = Path(torch.hub.get_dir()) / "checkpoints" / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        yield folder


def _update_bucket_copy(file: UPath, folder: Path) -> None:
    settings = {"check_files": True, "same_names": True, "expiry_time": False, "skip_instance_cache": True}
    files = fsspec.filesystem("filecache", fs=file.fs, cache_storage=str(folder), **settings)
    for _ in range(_ATTEMPTS):
        with suppress(TypeError):  # how the cache fails if the file is replaced during its download
            files.open(file.path).close()
            break
    else:
        raise OSError("it changed each time that it was read. Name a checkpoint that is not being written")
    arrived, size = (folder / file.name).stat().st_size, file.fs.size(file.path)
    if size not in (None, arrived):
        (folder / file.name).unlink()
        raise OSError(f"{arrived} of the {size} bytes of {file.name} arrived")


def is_hub_name(source: str) -> bool:
    """Whether a source that is not a local path could name a model. `runs/typo` does not, if `runs` is a folder."""
    found = re.fullmatch(r"(hf[-_]hub:)?(?P<owner>\w[\w.-]*)/(?P<model>[\w.-]+)(@\S+)?", source)
    if not found or found["model"].endswith(WEIGHT_SUFFIXES):
        return False
    return bool(found[1]) or found["owner"] == "timm" or not Path(found["owner"]).is_dir()


def from_hub(source: str) -> Path:
    """The folder of `name` or `name@revision`. A repository may hold its weights in several formats: one is fetched."""
    from huggingface_hub import snapshot_download

    name, _, revision = re.sub(r"^hf[-_]hub:", "", source).partition("@")

    def fetch(*files: str) -> Path:
        try:
            return Path(snapshot_download(name, revision=revision or None, allow_patterns=list(files)))
        except Exception as error:  # the Hub client has many kinds
            reason = str(error).strip().partition("\n")[0]
            message = f"{source} is not a local path, and the Hugging Face Hub did not give it: {reason}"
            raise ModelError(message) from error

    for weights in HUB_FILES:
        folder = fetch(*SETTINGS_FILES, weights)
        if (folder / weights).exists():
            if weights.endswith(".json"):
                fetch(*shards_in((folder / weights).read_bytes(), f"{source}/{weights}"))
            break
    config = folder / "config.json"
    needs_processor = config.exists() and b'"architecture"' not in config.read_bytes()  # timm's holds its own settings
    if needs_processor and not ((folder / PROCESSOR_FILE).exists() or _lacks(name, revision or None, PROCESSOR_FILE)):
        raise ModelError(
            f"the cached copy of {source} has no {PROCESSOR_FILE}, which says how to prepare its images, and the Hub "
            f"cannot be asked for it: run this once with a network, or put that file into {folder}"
        )
    return folder


def _lacks(name: str, revision: str | None, file: str) -> bool:
    """Whether the Hub has said so, now or earlier. Offline, a snapshot has only what someone once asked for."""
    import huggingface_hub as hub

    if hub.try_to_load_from_cache(name, file, revision=revision) is hub._CACHED_NO_EXIST:
        return True
    with suppress(Exception):  # older clients keep no listing
        return all(entry.path != file for entry in hub.get_cached_repo_tree(name, revision=revision))
    with suppress(Exception):
        return file not in hub.list_repo_files(name, revision=revision)
    return False
