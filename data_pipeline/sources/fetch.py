"""Downloads torchvision's data sets. Nothing incomplete or unchecked ever gets its final name."""

import hashlib
import http.client
import re
import shutil
import tarfile
import tempfile
import urllib.request
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from data_pipeline.sources.named import LAYOUTS, check_name, identify_idx, idx_file, locate, read_idx
from util.errors import UsageError

TIMEOUT_SECONDS = 30  # of silence, not for the whole download


def download(name: str, root: str | Path, mirror: str | None = None) -> None:
    """Makes sure that the set is in `root`. `mirror`, the URL of the folder with its files, replaces the address."""
    check_name(name)
    refuse_url(root)
    root = Path(root).expanduser()
    if locate(name, root):
        return
    if mirror and not mirror.lower().startswith(("http://", "https://", "file://")):
        raise UsageError(f'--mirror is "{mirror}", but must begin with http://, https:// or file://')
    try:
        (root / LAYOUTS[name][0]).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as scratch:
            fetch = _fetch_idx_files if name in ("mnist", "fashion_mnist") else _fetch_archive
            fetch(name, root, Path(scratch), mirror)
    except OSError as error:
        raise UsageError(f"cannot write {name} into {root}: {error}. Choose another --data_path.") from error


def refuse_url(path: str | Path | None) -> None:
    """Also one that lost a slash to pathlib, which would otherwise name a local folder such as `gs:`."""
    if re.match(r"(\w+::)*[A-Za-z][\w+.-]+:/", str(path)):
        raise UsageError(
            f"{path} is a URL, and images are read from a disk. Mount it (with gcsfuse, mount-s3 or rclone mount)"
            " or copy it to a disk, and give that folder."
        )


def _published(name: str) -> Any:
    """torchvision's class for the set, which knows its address and checksum."""
    from torchvision import datasets  # slow to import, and needed only here

    return {
        "cifar10": datasets.CIFAR10,
        "cifar100": datasets.CIFAR100,
        "mnist": datasets.MNIST,
        "fashion_mnist": datasets.FashionMNIST,
        "stl10": datasets.STL10,
    }[name]


def _fetch_idx_files(name: str, root: Path, scratch: Path, mirror: str | None) -> None:
    layout, files = LAYOUTS[name]
    folder = root / layout
    folder.mkdir(exist_ok=True)
    missing = [f"{file}.gz" for file in files if not idx_file(folder, file).is_file()]
    way_out = f"Put {', '.join(missing)} into {folder}"
    # Not by md5: Debian, for one, serves the same data compressed differently.
    for file in missing:
        _fetch([mirror] if mirror else _published(name).mirrors, scratch / file, read_idx, way_out)
    if f"{files[1]}.gz" in missing and (actual := identify_idx(scratch)) not in (name, None):
        raise UsageError(f"{mirror} holds the files of {actual}, not of {name}. {way_out}, or give another --mirror.")
    for file in missing:
        (scratch / file).replace(folder / file)
    for file in files:  # torchvision reads only the unpacked files
        if not (folder / file).is_file():
            array = read_idx(folder / f"{file}.gz")
            header = bytes([0, 0, 8, array.ndim]) + b"".join(size.to_bytes(4) for size in array.shape)
            (scratch / file).write_bytes(header + array.tobytes())
            (scratch / file).replace(folder / file)


def _fetch_archive(name: str, root: Path, scratch: Path, mirror: str | None) -> None:
    published = _published(name)
    layout, files = LAYOUTS[name]
    archive = root / published.filename

    def check(file: Path) -> None:
        with file.open("rb") as stream:
            md5 = hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if md5 != published.tgz_md5:
            raise UsageError(f"{file} is damaged (its md5 is {md5}, not {published.tgz_md5}). Delete or replace it.")

    if archive.is_file():
        check(archive)
    else:
        address = mirror or published.url.rpartition("/")[0]
        _fetch([address], scratch / archive.name, check, f"Put {archive.name} into {root}")
        (scratch / archive.name).replace(archive)
    try:
        with tarfile.open(archive, "r|gz") as tar:
            for member in tar:
                # Only base names are used, so no member can choose where it is written.
                if member.isfile() and (content := tar.extractfile(member)):
                    with (scratch / Path(member.name).name).open("wb") as unpacked:
                        shutil.copyfileobj(content, unpacked)
    except (tarfile.TarError, zlib.error) as error:
        raise UsageError(f"cannot unpack {archive} ({error}). Delete or replace it.") from error
    (root / layout).mkdir(exist_ok=True)
    for file in sorted(scratch.iterdir(), key=lambda file: file.name in files):  # those that mark it complete go last
        file.replace(root / layout / file.name)


def _fetch(folders: list[str], target: Path, check: Callable[[Path], object], way_out: str) -> None:
    failures = []
    for folder in folders:
        url = f"{folder.rstrip('/')}/{target.name}"
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, target.open("wb") as file:
                shutil.copyfileobj(response, file)
            check(target)
            return
        except UsageError:
            failures.append(f"{url} (what arrived is incomplete or is another file: it fails its checksum)")
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"{url} ({error})")
    raise UsageError(f"cannot download {' or '.join(failures)}. {way_out}, or give a --mirror that has the files.")
