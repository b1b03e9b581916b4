"""Which files a tool may replace: never an input, and without `--overwrite` only what it wrote itself.

A digest of each output is kept in the cache folder, so that nothing is left beside data or in an export.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from upath import UPath

from models.formats.remote import as_path, is_url
from models.secrets import without_secrets
from util.cache import cache_folder
from util.errors import UsageError
from util.options import option
from util.storage import is_file, names_in, require_bucket, write_to, writing


@dataclass(frozen=True)
class OutputOptions:
    overwrite: bool = option(False, "also replace files that this command did not write, or that have been edited")


@dataclass(frozen=True)
class OutputFiles:
    """`check` comes before the work, and `write` after it."""

    command: str
    overwrite: bool = False
    inputs: tuple[object, ...] = ()  # files and folders. Whatever is no path, such as None or a Hub name, is ignored

    def check(self, files: Iterable[UPath], images: Iterable[str] = (), flag: str = "--output") -> None:
        """`images` are further local inputs, which a table may list from anywhere."""
        files = list(files)
        if is_url(str(files[0])):
            raise UsageError(f"{flag} {files[0]} cannot be written: give a path, or a URL such as gs://bucket/name")
        if files[0].protocol and "?" in str(files[0].parent):
            raise UsageError(f"the query string of {flag} would become part of a folder's name: leave it out")
        with writing(files[0]):
            require_bucket(files[0])
            listed = {folder: set(names_in(folder)) for folder in {file.parent for file in files}}
            # A disk may ignore case, so it is asked for each name.
            present = [f for f in files if (f.name in listed[f.parent] if f.protocol else os.path.lexists(str(f)))]
            if not present:
                return
            sources = [as_path(source).resolve() for source in self.inputs if source and not is_url(str(source))]
            by_identity = {_identity(str(file)): file for file in present}
            for identity in map(_identity, (*map(str, sources), *images)):
                if identity in by_identity:
                    raise UsageError(f"{flag} would replace the input {by_identity[identity]}: choose another")
            written = {folder: _entries(str(folder.resolve())) for folder in listed}
            for file in present:
                if not is_file(file):
                    raise UsageError(f"{file} is no file, and cannot be replaced by one: choose another {flag}")
                inside = [source for source in sources if is_inside(file, source)]
                if (self.overwrite and not inside) or (self.command, file.name, _digest(file)) in written[file.parent]:
                    continue
                if inside:
                    raise UsageError(f"{flag} would replace {file}, a part of the input {inside[0]}: choose another")
                raise UsageError(
                    f"{file} exists, and `{self.command}` did not write it as it is now: "
                    f"choose another {flag}, or replace it with --overwrite"
                )

    def write(self, file: UPath, writer: Callable[[Path], None]) -> None:
        """`writer` makes the file at a local path."""

        def write_and_remember(local: Path) -> None:
            writer(local)
            self.remember(file, local)

        write_to(file, write_and_remember)

    def remember(self, file: UPath, content: Path) -> None:
        """That this command gave `file` the bytes of `content`."""
        with suppress(OSError):  # without a cache, the next call asks for --overwrite
            ledger = _ledger(str(file.parent.resolve()))
            ledger.parent.mkdir(parents=True, exist_ok=True)
            with ledger.open("a") as stream:
                stream.write(json.dumps([self.command, file.name, _digest(content)]) + "\n")


def written_by_us(folder: str) -> dict[str, str]:
    """The files of a local folder that are as a tool wrote them: for each name, that tool's command."""
    entries = _entries(os.path.realpath(folder))
    digests = {name: _digest(file) for _, name, _ in entries if (file := Path(folder, name)).is_file()}
    return {name: command for command, name, digest in entries if digests.get(name) == digest}


def is_inside(path: UPath, folder: object) -> bool:
    """Also true of the folder itself."""
    return f"{path.resolve()}/".startswith(f"{str(as_path(folder).resolve()).rstrip('/')}/")


def _ledger(resolved_folder: str) -> Path:
    place = os.fsencode(without_secrets(resolved_folder))
    return cache_folder() / "outputs" / f"{hashlib.sha256(place).hexdigest()[:32]}.jsonl"


def _entries(resolved_folder: str) -> set[tuple[str, ...]]:
    """The command, name and digest of all that was ever written there."""
    entries = set()
    with suppress(OSError), _ledger(resolved_folder).open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # a full disk may have cut it short
                entries.add(tuple(json.loads(line)))
    return entries


def _digest(file: Path | UPath) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()[:32]


def _identity(path: str) -> object:
    """The same for all names of a local file. A bucket's file is known by its URL."""
    with suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
        return status.st_dev, status.st_ino
    return path
