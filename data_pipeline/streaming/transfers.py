"""Files at any fsspec URL: listing and downloading them, through a network that fails now and then."""

import asyncio
import posixpath
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fsspec import Callback
from fsspec.core import url_to_fs

from models.formats.remote import is_url
from models.secrets import without_secrets
from util.errors import RunError, UsageError, explained_if_disk_full

T = TypeVar("T")
PAUSES = (1.0, 2.0, 4.0, 8.0)  # seconds before each further attempt
SILENT_SECONDS = 60.0
_REQUESTS_AT_ONCE = 16
# What tells one content of a file from another. Those that a copy in another bucket keeps come first.
_VERSIONS = ("md5Hash", "crc32c", "ETag", "etag", "blob_id", "Content-MD5", "Digest", "Last-Modified", "mtime")


class Missing(UsageError):
    """The server answers, and has no such file."""


class Denied(UsageError):
    """A bucket that may not be listed says this of a missing file too."""


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int
    version: str  # empty if the server tells none

    @classmethod
    def of(cls, url: str, info: dict[str, Any]) -> "RemoteFile":
        if info.get("size") is None:
            raise UsageError(f"the server does not tell the size of {without_secrets(url)}: copy it to a bucket")
        return cls(url, info["size"], next((str(info[key]) for key in _VERSIONS if info.get(key)), ""))

    def __str__(self) -> str:
        return without_secrets(self.url)


def has_scheme(path: object) -> bool:
    """Also a URL that lost a slash to pathlib, which would otherwise name a local folder such as `gs:`."""
    return bool(re.match(r"(\w+::)*[A-Za-z][\w+.-]+:/", str(path)))


def split_query(url: str) -> tuple[str, str]:
    """Only a web server's URL has one."""
    path, mark, query = url.partition("?") if is_url(url) else (url, "", "")
    return path, mark + query


def look_up(url: str) -> RemoteFile:
    return RemoteFile.of(url, _retried(url, lambda: _info(url, threading.Event())))


def walk(folder: str) -> Iterator[dict[str, RemoteFile | None]]:
    """The files of each folder below it, by their paths from there. A web server's listing tells only their names."""
    (base, query), waiting = split_query(folder), [""]
    while waiting:
        inner = waiting.pop()
        files: dict[str, RemoteFile | None] = {}
        for name, info in sorted(_entries(f"{base}/{inner}{query}").items()):
            if info["type"] == "directory":
                waiting.append(f"{inner}{name}/")
            else:
                files[inner + name] = None if is_url(folder) else RemoteFile.of(f"{base}/{inner}{name}", info)
        yield files


def _entries(folder: str) -> dict[str, dict[str, Any]]:
    system, path = _system(folder)
    system.invalidate_cache()
    own = split_query(path)[0].strip("/")
    listed = {info["name"].strip("/"): info for info in _retried(folder, lambda: system.ls(path, detail=True))}
    return {posixpath.basename(name): info for name, info in listed.items() if posixpath.dirname(name) == own}


def read(url: str, action: Callable[[Any, str], T]) -> T:
    """`action(filesystem, path)`, for a small file or a small part of one."""
    return _retried(url, lambda: action(*_system(url)))


def in_parallel(request: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """For small requests, whose time is all latency."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, items))


def download(file: RemoteFile, target: Path, stop: threading.Event) -> None:
    """Raises `CancelledError` once `stop` is set."""

    def attempt() -> None:
        system, path = _system(file.url)
        # In parts, s3fs holds half a gigabyte and reports its progress too seldom. Several shards are fetched at once.
        settings = {"max_concurrency": 1} if "s3" in system.protocol else {}
        _watched(system, stop, "get_file", path, str(target), **settings)
        if RemoteFile.of(file.url, _info(file.url, stop)) != file:
            raise UsageError(f"{file} has changed since the data was opened. Put it back as it was, or start a new run")
        if (arrived := target.stat().st_size) != file.size:
            raise OSError(f"{arrived:,} of its {file.size:,} bytes arrived")

    _retried(file.url, attempt, stop)


def _system(url: str) -> tuple[Any, str]:
    if not is_url(url):
        return url_to_fs(url)
    from aiohttp import ClientTimeout  # by default it gives a whole download five minutes

    timeout = ClientTimeout(None, sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
    return url_to_fs(url, client_kwargs={"timeout": timeout})


def _info(url: str, stop: threading.Event) -> dict[str, Any]:
    system, path = _system(url)
    system.invalidate_cache()
    return _watched(system, stop, "info", path)


def _watched(system: Any, stop: threading.Event, method: str, *arguments: Any, **settings: Any) -> Any:
    """Ends the call when it is no longer wanted or, with the drivers of buckets and the web, when it falls silent."""
    heard = [time.monotonic()]

    def hear(*_: object, **__: object) -> None:
        heard[0] = time.monotonic()
        if stop.is_set():
            raise CancelledError

    if method == "get_file":
        settings["callback"] = Callback(hooks={"progress": hear})
    if not system.async_impl:
        return getattr(system, method)(*arguments, **settings)
    call = asyncio.run_coroutine_threadsafe(getattr(system, f"_{method}")(*arguments, **settings), system.loop)
    try:
        while not wait([call], 0.1).done:
            if stop.is_set():
                raise CancelledError
            if time.monotonic() - heard[0] > SILENT_SECONDS:
                raise TimeoutError(f"the server has been silent for {SILENT_SECONDS:g} s")
        return call.result()
    finally:
        call.cancel()


def _retried(url: str, action: Callable[[], T], stop: threading.Event | None = None) -> T:
    stop, shown, pauses = stop or threading.Event(), without_secrets(url), list(PAUSES)
    while not stop.is_set():
        try:
            return action()
        except (UsageError, CancelledError):
            raise
        except Exception as error:  # each driver has kinds of its own
            if (full := explained_if_disk_full(error, f"the copy of {shown}")) is not error:
                raise full from None
            # The web's driver calls every failure a missing file.
            cause: Any = (error.__cause__ or error) if is_url(url) else error
            if isinstance(cause, FileNotFoundError | NotADirectoryError) or getattr(cause, "status", 0) == 404:
                raise Missing(f"{shown} does not exist") from None
            reason = without_secrets(str(cause) or type(cause).__name__)
            if isinstance(cause, PermissionError) or getattr(cause, "status", 0) in (401, 403):
                raise Denied(f"{shown} may not be read ({reason}). Check the credentials") from None
            if not pauses:
                raise RunError(f"cannot fetch {shown}, in {len(PAUSES) + 1} attempts: {reason}") from None
        stop.wait(pauses.pop(0))
    raise CancelledError
