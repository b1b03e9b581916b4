"""Downloads torchvision's data sets. Nothing incomplete or unchecked ever gets its final name."""

import http.client
import socket
import tarfile
import tempfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from data_pipeline.readers.named import LAYOUTS, identify_idx, idx_file, locate, read_idx
from data_pipeline.streaming.transfers import has_scheme
from util.errors import UsageError

TIMEOUT_SECONDS = 30  # of silence, not for the whole download
_CLASSES = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion_mnist": "FashionMNIST",
    "stl10": "STL10",
}


def download(name: str, root: str | Path, mirror: str | None = None) -> None:
    """Makes sure that the set is in `root`. `mirror`, the URL of the folder with its files, replaces the address."""
    if has_scheme(root):
        raise UsageError(f"{root} is a URL, and --dataset {name} is kept on a disk: give a folder as --data_path")
    root = Path(root).expanduser()
    if locate(name, root):
        return
    if mirror and not mirror.lower().startswith(("http://", "https://", "file://")):
        raise UsageError(f'--mirror is "{mirror}", but must begin with http://, https:// or file://')
    if mirror and urlsplit(mirror).username:
        raise UsageError(f"--mirror takes no login. Download the files of {name} yourself, and put them into {root}")
    from torchvision import datasets  # slow to import, and needed only here

    try:
        (root / LAYOUTS[name][0]).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as scratch, ExitStack() as stack:
            stack.callback(socket.setdefaulttimeout, socket.getdefaulttimeout())
            socket.setdefaulttimeout(TIMEOUT_SECONDS)  # `download_url` takes none
            fetch = _fetch_idx_files if name in ("mnist", "fashion_mnist") else _fetch_archive
            fetch(name, getattr(datasets, _CLASSES[name]), root, Path(scratch), mirror)
    except OSError as error:
        raise UsageError(f"cannot write {name} into {root}: {error}. Choose another --data_path.") from error


def _fetch_idx_files(name: str, published: Any, root: Path, scratch: Path, mirror: str | None) -> None:
    from torchvision.datasets.utils import extract_archive

    layout, files = LAYOUTS[name]
    folder = root / layout
    folder.mkdir(exist_ok=True)
    missing = [f"{file}.gz" for file in files if not idx_file(folder, file).is_file()]
    way_out = f"Put {', '.join(missing)} into {folder}"
    # Not by md5: Debian, for one, serves the same data compressed differently.
    for file in missing:
        _fetch([mirror] if mirror else published.mirrors, scratch / file, read_idx, way_out)
    if f"{files[1]}.gz" in missing and (actual := identify_idx(scratch)) not in (name, None):
        raise UsageError(f"{mirror} holds the files of {actual}, not of {name}. {way_out}, or give another --mirror.")
    for file in missing:
        (scratch / file).replace(folder / file)
    for file in files:  # torchvision reads only the unpacked files
        if not (folder / file).is_file():
            read_idx(folder / f"{file}.gz")
            Path(extract_archive(folder / f"{file}.gz", scratch)).replace(folder / file)


def _fetch_archive(name: str, published: Any, root: Path, scratch: Path, mirror: str | None) -> None:
    from torchvision.datasets.utils import check_md5, extract_archive

    def check(file: Path) -> None:
        if not check_md5(file, published.tgz_md5):
            raise UsageError(f"{file} is damaged (its md5 is not {published.tgz_md5}). Delete or replace it.")

    layout, files = LAYOUTS[name]
    if (archive := root / published.filename).is_file():
        check(archive)
    else:
        address = mirror or published.url.rpartition("/")[0]
        _fetch([address], scratch / archive.name, check, f"Put {archive.name} into {root}")
        (scratch / archive.name).replace(archive)
    try:
        extract_archive(archive, scratch)
    except (tarfile.TarError, zlib.error) as error:
        raise UsageError(f"cannot unpack {archive} ({error}). Delete or replace it.") from error
    (root / layout).mkdir(exist_ok=True)
    # Those that mark the set as complete go last.
    for file in sorted((scratch / layout).iterdir(), key=lambda file: file.name in files):
        file.replace(root / layout / file.name)


def _fetch(folders: list[str], target: Path, check: Callable[[Path], object], way_out: str) -> None:
    from torchvision.datasets.utils import download_url

    failures = []
    for folder in folders:
        parts = urlsplit(folder)
        url = parts._replace(path=f"{parts.path.rstrip('/')}/{target.name}").geturl()
        try:
            target.unlink(missing_ok=True)
            download_url(url, target.parent, target.name)
            check(target)
            return
        except UsageError:
            failures.append(f"{url} (what arrived is incomplete or is another file: it fails its checksum)")
        except (OSError, ValueError, RuntimeError, http.client.HTTPException) as error:
            failures.append(f"{url} ({error})")
    raise UsageError(f"cannot download {' or '.join(failures)}. {way_out}, or give a --mirror that has the files.")
