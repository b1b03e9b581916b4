"""Reading Parquet files a few rows at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from util.errors import UsageError

if TYPE_CHECKING:
    from pyarrow import DataType
    from pyarrow.parquet import ParquetFile

_BUFFER_BYTES = 1 << 20  # without a buffer, a row group is read whole, and it may be the whole file


@contextmanager
def _opened(file: Path) -> Iterator["ParquetFile"]:
    import pyarrow.parquet  # slow to import and starts a thread, and most runs never need it

    try:
        with file.open("rb") as stream:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (OSError, pyarrow.ArrowException) as error:
        raise UsageError(
            f"{file} is truncated, or is not a Parquet file ({error}). Copy it again; in a clone, run git lfs pull."
        ) from error


def parquet_records(file: Path, columns: list[str] | None = None, batch: int = 1024) -> Iterator[dict[str, Any]]:
    with _opened(file) as table:
        for group in range(table.num_row_groups):
            for rows in table.iter_batches(batch, [group], columns, use_threads=False):
                yield from rows.to_pylist()


def column_values(file: Path, column: str) -> list[Any]:
    with _opened(file) as table:
        return table.read([column]).column(0).to_pylist()


def row_count(file: Path) -> int:
    with _opened(file) as table:
        return table.metadata.num_rows


def columns_of(file: Path) -> tuple[list[str], list[str]]:
    """The names of all columns, and of those that can hold the content of files."""
    with _opened(file) as table:
        schema = table.schema_arrow
    return schema.names, [column.name for column in schema if _holds_bytes(column.type)]


def content_of(value: bytes | dict[str, Any] | None) -> bytes:
    return (value["bytes"] if isinstance(value, dict) else value) or b""


def stored_class_names(file: Path) -> dict[str, list[str]]:
    """By column, the names that Hugging Face's datasets keep for the numbers in it."""
    with _opened(file) as table:
        metadata = (table.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
    try:
        features = json.loads(metadata).get("info", {}).get("features", {})
        kinds = {name: _of_items(kind) for name, kind in features.items()}
        return {name: list(map(str, kind["names"])) for name, kind in kinds.items() if _names_classes(kind)}
    except (ValueError, AttributeError, LookupError, TypeError, RecursionError) as error:
        raise UsageError(f"the description of the columns in {file} is damaged ({error}). Save it again.") from error


def _of_items(feature: Any) -> Any:
    """A list's description holds that of its items."""
    return feature[0] if isinstance(feature, list) else feature.get("feature", feature)


def _names_classes(feature: object) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "ClassLabel"


def _holds_bytes(kind: "DataType") -> bool:
    """Bare bytes, or the Hub's struct of bytes and a path."""
    members = [kind.field(number).name for number in range(kind.num_fields)]
    return "bytes" in members or str(kind) in ("binary", "large_binary", "binary_view")
