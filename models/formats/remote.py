"""fsspec URLs. They are here because weights come from them, and `models` imports nothing else of the project."""

import re
from typing import Any

import fsspec

from ..errors import ModelError

_DRIVERS = {"gs": ("gcsfs", "gs"), "gcs": ("gcsfs", "gs"), "s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3")}


def is_remote(source: object) -> bool:
    """Whether `source` is a URL. One that has lost a slash is refused, or it would name a local folder."""
    name = str(source)
    if (mangled := re.match(r"(\w{2,}):/(?!/)", name)) and mangled[1].lower() in fsspec.available_protocols():
        meant = name.replace(":/", "://", 1)
        raise ModelError(f'{name} lacks a slash, as after pathlib.Path. Did you mean "{meant}"?')
    return re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", name) is not None


def file_system(url: str) -> tuple[Any, str]:
    """The URL's file system, and its path there."""
    protocol, _, rest = url.partition("://")
    protocol = protocol.lower()
    try:
        return fsspec.core.url_to_fs(f"{protocol}://{rest}")
    except ImportError as error:
        if protocol not in _DRIVERS:
            raise ModelError(f"{url} needs a driver that is not installed: {error}") from None
        package, extra = _DRIVERS[protocol]
        raise ModelError(f"{url} needs the `{extra}` extra: pip install {package}") from None
    except ValueError as error:
        raise ModelError(f"cannot open {url}: {error}") from None
