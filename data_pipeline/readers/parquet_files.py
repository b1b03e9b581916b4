"""Reading Parquet files a few rows at a time."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal

from util.errors import UsageError

if TYPE_CHECKING:
    from pyarrow import DataType
    from pyarrow.parquet import ParquetFile

_BUFFER_BYTES = 1 << 20  # without a buffer, a row group is read whole, and it may be the whole file


@dataclass(frozen=True)
class NamedFile:
    """A copy or a part of a file, which messages call by that file's name."""

    name: str
    content: Path | bytes

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return self.content.open(mode) if isinstance(self.content, Path) else io.BytesIO(self.content)

    def __str__(self) -> str:
        return self.name


File = Path | NamedFile


@contextmanager
def _opened(file: File) -> Iterator["ParquetFile"]:
    import pyarrow.parquet  # slow to import and starts a thread, and most runs never need it

    try:
        with file.open("rb") as stream:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (OSError, pyarrow.ArrowException) as error:
        raise UsageError(
            f"{file} is truncated, or is not a Parquet file ({error}). Copy it again; in a clone, run git lfs pull."
        ) from error


def parquet_records(file: File, columns: list[str] | None = None, batch: int = 1024) -> Iterator[dict[str, Any]]:
    with _opened(file) as table:
        for group in range(table.num_row_groups):
            for rows in table.iter_batches(batch, [group], columns, use_threads=False):
                yield from rows.to_pylist()


def column_values(file: File, column: str) -> list[Any]:
    with _opened(file) as table:
        return table.read([column]).column(0).to_pylist()


def row_count(file: File) -> int:
    with _opened(file) as table:
        return table.metadata.num_rows


def columns_of(file: File) -> tuple[list[str], list[str]]:
    """The names of all columns, and of those that can hold the content of files."""
    with _opened(file) as table:
        schema = table.schema_arrow
    return schema.names, [column.name for column in schema if _holds_bytes(column.type)]


def without_files(file: File) -> bytes:
    """The same table, with nulls in its columns of files."""
    import pyarrow.parquet

    with _opened(file) as table:
        schema, count = table.schema_arrow, table.metadata.num_rows
        rest = table.read([column.name for column in schema if not _holds_bytes(column.type)], use_threads=False)
    columns = [pyarrow.nulls(count, each.type) if _holds_bytes(each.type) else rest[each.name] for each in schema]
    pyarrow.parquet.write_table(pyarrow.table(columns, schema.names, metadata=schema.metadata), copy := io.BytesIO())
    return copy.getvalue()


def content_of(value: bytes | dict[str, Any] | None) -> bytes:
    return (value["bytes"] if isinstance(value, dict) else value) or b""


def stored_class_names(file: File) -> dict[str, list[str]]:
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
