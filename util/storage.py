"""Files on a disk or in a bucket, where `UPath`'s own methods are not safe enough for a run.

Its `is_file` and `iterdir` take a failing connection for a missing file, which would start a run again from nothing.
On S3, its `mkdir` creates a missing bucket, and its `unlink` says nothing when the delete is denied.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from fsspec import Callback, FSTimeoutError
from upath import UPath

from models.formats.remote import as_path, is_url
from util.errors import RunError, UsageError
from util.files import PARTIAL_PREFIX, replacing

ANSWER_SECONDS = 45  # for a question about one name. s3fs by itself keeps trying for minutes
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs")


def has_atomic_writes(path: UPath) -> bool:
    """Whether a file there appears whole or not at all. Such a store has buckets, and neither folders nor a rename."""
    return path.protocol in _OBJECT_STORES


def require_bucket(path: UPath) -> None:
    if not has_atomic_writes(path):
        return
    bucket = path.path.partition("/")[0]
    try:
        with suppress(PermissionError):  # a user may have rights to one folder alone
            _info(path.fs, bucket)
    except FileNotFoundError:
        raise UsageError(f'there is no bucket "{bucket}" for {path}: correct its name, or create it first') from None


def is_file(path: UPath) -> bool:
    try:
        return _info(path.fs, path.path)["type"] == "file"
    except (FileNotFoundError, NotADirectoryError):
        return False


def _info(system: Any, path: str) -> dict[str, Any]:
    system.invalidate_cache()  # another host may have written since
    try:
        return system.info(path, timeout=ANSWER_SECONDS) if system.async_impl else system.info(path)
    except FSTimeoutError:
        raise TimeoutError(f"the server has not answered for {ANSWER_SECONDS} s") from None


def names_in(folder: UPath) -> list[str]:
    """Sorted. A folder that does not exist holds nothing, as in a bucket."""
    folder = folder.resolve()
    folder.fs.invalidate_cache()
    try:
        entries = {entry.strip("/") for entry in folder.fs.ls(folder.path, detail=False)} - {folder.path.strip("/")}
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(entry.rpartition("/")[2] for entry in entries)


def file_beside(source: str, name: str) -> UPath | None:
    """A file of the run which a checkpoint or a folder belongs to, if it is there."""
    if is_url(source):  # a web server has no folders to look in
        return None
    path = as_path(source)
    with reading(path):
        file = (path.parent if is_file(path) else path) / name
        return file if is_file(file) else None


def read_start(file: UPath, size: int) -> bytes:
    with file.open("rb") as stream:
        return stream.read(size)


def read_text(file: UPath) -> str:
    return file.read_bytes().decode("utf-8", "surrogateescape")  # it may list file names that are not UTF-8


def publish(source: Path | UPath, target: UPath, on_progress: Callable[[], None] = lambda: None) -> None:
    """Copies a file from the disk, or within one bucket. The copy gets its name only once it is whole."""
    if not target.protocol:
        with replacing(Path(str(target))) as file:
            shutil.copyfile(str(source), file)
        return
    system = target.fs
    is_direct = has_atomic_writes(target) or target.name.startswith(PARTIAL_PREFIX)
    partial = target if is_direct else target.parent / f"{PARTIAL_PREFIX}{target.name}"
    if isinstance(source, Path):
        require_bucket(target)
        if not has_atomic_writes(target):
            system.makedirs(partial.parent.path, exist_ok=True)
        system.put_file(str(source), partial.path, callback=Callback(hooks={"parts": lambda *_, **__: on_progress()}))
        system.invalidate_cache()
        if (arrived := system.size(partial.path)) != source.stat().st_size:
            raise OSError(f"{arrived:,} of {source.stat().st_size:,} bytes arrived")
    else:
        try:
            system.cp_file(source.path, partial.path)
        except NotImplementedError:  # SFTP and FTP do not copy on the server
            partial.write_bytes(source.read_bytes())
    if partial != target:
        move(partial, target)


def move(file: UPath, target: UPath) -> None:
    """Replaces `target`, which `UPath.replace` does only on a disk."""
    if has_atomic_writes(file):
        publish(file, target)
        remove(file)
    elif file.protocol:
        file.fs.mv(file.path, target.path)
    else:
        file.replace(target)


def remove(file: UPath) -> None:
    """It may be missing."""
    try:
        with suppress(FileNotFoundError):
            file.fs.rm_file(file.path)
    except PermissionError:
        raise PermissionError(f"deleting {file} is denied") from None


def write_to(output: UPath, writer: Callable[[Path], None]) -> None:
    """`writer` makes the file at a local path."""
    if not output.protocol:
        writer(Path(str(output)))
        return
    staged = Path(tempfile.mkdtemp(prefix="vision-recipes-")) / output.name
    writer(staged)
    try:
        publish(staged, output)
    except Exception as error:  # each driver has errors of its own
        kind = UsageError if isinstance(error, UsageError) else RunError
        raise kind(f"cannot write {output}: {error}. The result is kept in {staged}") from error
    shutil.rmtree(staged.parent)


def reading(path: object) -> AbstractContextManager[None]:
    return _as_usage_error(f"cannot read {path}")


def writing(path: object) -> AbstractContextManager[None]:
    return _as_usage_error(f"cannot write to {path}")


@contextmanager
def _as_usage_error(failure: str) -> Iterator[None]:
    """A bucket's driver may raise anything."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "exit_status"):
            raise
        raise UsageError(f"{failure}: {str(error) or type(error).__name__}") from None
