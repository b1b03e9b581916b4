"""Copies of the files on a web server, which are fetched again when the server says that they have changed."""

import base64
import hashlib
import logging
import shutil
from collections.abc import Callable
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import Request, urlopen

from ..secrets import without_secrets

_TIMEOUT = 60  # seconds of silence


def update_copy(url: str, copy: Path, check: Callable[[Path], None] = lambda _: None) -> None:
    """The caller holds a lock on the folder. A download that `check` refuses is not kept."""
    stamp, partial = (copy.with_name(f".{kind}-{copy.name}") for kind in ("version", "partial"))
    if copy.exists() and stamp.exists():
        try:
            if _current_version(url) == stamp.read_text():
                return
        except OSError as error:
            if isinstance(error, HTTPError) and error.code < 500:
                raise
            # As the Hub's client does, so that a machine without a network can use what was fetched for it.
            logging.getLogger(__name__).warning(f"{without_secrets(url)} cannot be reached: using the last download")
            return
    try:
        with _open(url, "GET") as response, partial.open("wb") as file:
            shutil.copyfileobj(response, file)
            if response.length:
                raise OSError(f"its last {response.length:,} bytes did not arrive")
        check(partial)
        partial.replace(copy)
        stamp.write_text(_version(response) or "")
    finally:
        partial.unlink(missing_ok=True)


def _current_version(url: str) -> str | None:
    try:
        response = _open(url, "HEAD")
    except HTTPError:  # a signed URL is good for one method only
        response = _open(url, "GET")
    with response:
        return _version(response)


def _version(response: HTTPResponse) -> str | None:
    """None if the server does not tell, and the file must then be fetched each time."""
    tag, time, size = (response.headers[name] for name in ("ETag", "Last-Modified", "Content-Length"))
    return hashlib.sha256(repr((tag, time, size)).encode()).hexdigest() if tag or time else None


def _open(url: str, method: str) -> HTTPResponse:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl(), method=method)
    if login:
        user, _, password = map(unquote, login.partition(":"))
        encoded = base64.b64encode(f"{user}:{password}".encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded}")
    try:
        return urlopen(request, timeout=_TIMEOUT)
    except (HTTPException, ValueError) as error:  # their messages quote pieces of the URL
        raise OSError(f"the address or the server's answer is malformed ({type(error).__name__})") from None
