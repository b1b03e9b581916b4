"""Writing files so that a reader, or a crash, sees the old content or the new and never a part."""

import csv
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from models.secrets import without_secrets
from util.errors import explained_if_disk_full

PARTIAL_PREFIX = ".partial-"


@contextmanager
def needing_room(what: object = None) -> Iterator[None]:
    """Whatever a library raises when the disk is full becomes `DiskFull`."""
    try:
        yield
    except Exception as error:
        if (explained := explained_if_disk_full(error, what)) is error:
            raise
        raise explained from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, which takes the place of `path` if the block succeeds."""
    partial = path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{path.name}")
    with needing_room(path.with_name(path.name.removeprefix(PARTIAL_PREFIX))):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="surrogateescape")  # as a file's name may need


def write_picture(path: Path, picture: Image.Image) -> None:
    with replacing(path) as partial:
        picture.save(partial)


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null. URLs lose their secrets."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [plain(inner) for inner in item]
        if isinstance(item, str):
            return without_secrets(item)
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), indent=indent) + "\n"


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with writing_csv(path) as add_rows:
        add_rows(rows)


@contextmanager
def writing_csv(path: Path) -> Iterator[Callable[[Iterable[Sequence[object]]], None]]:
    """Yields a function that adds rows. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        yield lambda rows: csv.writer(file).writerows([inert(cell) for cell in row] for row in rows)
