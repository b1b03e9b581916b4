"""One way to name a file or folder, on a disk or at an fsspec URL."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from models.formats.remote import file_system, is_remote
from util.files import PARTIAL_PREFIX, replacing


@dataclass(frozen=True, order=True, init=False)
class Location:
    """A few of `Path`'s methods. A missing file raises `FileNotFoundError`; a driver may raise anything else."""

    url: str

    def __init__(self, source: "str | os.PathLike[str] | Location") -> None:
        name = str(source).removeprefix("file://")
        object.__setattr__(self, "url", name.rstrip("/") if is_remote(name) else str(Path(name).expanduser()))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}")

    @property
    def is_remote(self) -> bool:
        return is_remote(self.url)

    @property
    def name(self) -> str:
        return Path(self.url).name

    @property
    def parent(self) -> "Location":
        return Location(self.url.rpartition("/")[0] if self.is_remote else Path(self.url).parent)

    def resolve(self) -> "Location":
        """The same for every spelling of one place."""
        if not self.is_remote:
            return Location(Path(self.url).resolve())
        system, path = file_system(self.url)
        return Location(system.unstrip_protocol(path))

    def is_file(self) -> bool:
        if not self.is_remote:
            return Path(self.url).is_file()
        system, path = file_system(self.url)
        system.invalidate_cache()
        try:  # `isfile` would take a failing connection for a missing file
            return system.info(path)["type"] == "file"
        except FileNotFoundError:
            return False

    def names(self) -> list[str]:
        """What a folder holds, sorted. One that does not exist holds nothing, as in a bucket."""
        try:
            if not self.is_remote:
                return sorted(entry.name for entry in Path(self.url).iterdir())
            system, path = file_system(self.url)
            system.invalidate_cache()  # another host may have written since
            entries = {entry.strip("/") for entry in system.ls(path, detail=False)} - {path.strip("/")}
            return sorted(entry.rpartition("/")[2] for entry in entries)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read_bytes(self, at_most: int = -1) -> bytes:
        system, path = file_system(self.url if self.is_remote else f"file://{Path(self.url).absolute()}")
        with system.open(path, "rb") as file:
            return file.read(at_most)

    def read_text(self) -> str:
        return self.read_bytes().decode("utf-8", "surrogateescape")

    def download(self, target: Path) -> None:
        with replacing(target) as partial:
            if self.is_remote:
                system, path = file_system(self.url)
                system.get_file(path, str(partial))
            else:
                shutil.copyfile(self.url, partial)

    def upload(self, source: Path) -> None:
        """The file gets its name only once it is whole."""
        if not self.is_remote:
            Location(source).download(Path(self.url))
            return
        partial = self._partial
        system, path = file_system(partial.url)
        system.makedirs(path.rpartition("/")[0], exist_ok=True)
        system.put_file(str(source), path)
        system.invalidate_cache()
        if (arrived := system.size(path)) != source.stat().st_size:
            raise OSError(f"{arrived:,} of {source.stat().st_size:,} bytes arrived")
        if partial != self:
            partial.move_to(self)

    def copy_to(self, target: "Location") -> None:
        """Within one file system. The copy gets its name only once it is whole."""
        if not self.is_remote:
            self.download(Path(target.url))
            return
        (system, path), (_, copy) = file_system(self.url), file_system(target._partial.url)
        try:
            system.cp_file(path, copy)
        except NotImplementedError:  # SFTP and FTP do not copy on the server
            system.pipe_file(copy, system.cat_file(path))
        target._partial.move_to(target)

    def move_to(self, target: "Location") -> None:
        if self.is_remote:
            system, path = file_system(self.url)
            system.mv(path, file_system(target.url)[1])
        else:
            Path(self.url).replace(target.url)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if self.is_remote:
                system, path = file_system(self.url)
                system.rm(path)
            else:
                Path(self.url).unlink()

    @property
    def _partial(self) -> "Location":
        return self if self.name.startswith(PARTIAL_PREFIX) else self.parent / f"{PARTIAL_PREFIX}{self.name}"
