"""Files of rows and columns as cells of text, whatever they mean."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

from data_pipeline.decoding.images import SUFFIXES
from data_pipeline.labels.values import as_text
from data_pipeline.readers.parquet_files import parquet_records
from util.errors import UsageError
from util.text import decode, encoding_of

PROBED_ROWS = 50
_MAX_TABLE_BYTES = 2 << 30
_MAX_LINE_BYTES = 1 << 20
_MAX_JSON_NESTING = 64
_SPACES_AFTER_PATH = "  "  # stands for a list separated by spaces, whose paths have spaces too
_LEADING_PATH = re.compile(rf'^\s*([^"]+?(?:{"|".join(map(re.escape, SUFFIXES))}))(?=\s)', re.IGNORECASE)

Row = tuple[int, list[str]]  # the number of its first line, and its cells
Records = Iterator[tuple[int, dict[Any, Any]]]


class Sheet:
    """Rows that name their columns, as in JSON Lines, Parquet and a DataFrame. The names come as a first row."""

    names_columns, delimiters, encoding = True, (",",), ""

    def __init__(self, where: Path | str, unit: str, records: Callable[[], Records]) -> None:
        self.where, self.origin, self._records = str(where), f"{where}, {unit}", records
        self.file = where if isinstance(where, Path) else Path("rows")

    def rows(self, delimiter: str) -> Iterator[Row]:
        records = self._records()
        first = list(islice(records, PROBED_ROWS))
        keys = list(dict.fromkeys(key for _, record in first for key in record))
        yield 0, list(map(str, keys))
        for line, record in chain(first, records):
            if any(cells := [as_text(record.get(key)) or "" for key in keys]):
                yield line, cells


class _DelimitedSheet(Sheet):
    """Python's reader, since Arrow's takes no row that is shorter than the others and no space before a quote."""

    names_columns, delimiters = False, (",", ";", "\t", "|", " ", _SPACES_AFTER_PATH)  # type: ignore[assignment]

    def __init__(self, file: Path, utf8: bytes) -> None:
        self.where, self.origin, self.file, self._utf8 = str(file), f"{file}, line", file, utf8

    def rows(self, delimiter: str) -> Iterator[Row]:
        """Those that are not blank."""
        lines: Iterable[str] = _lines(self._utf8)
        if delimiter == _SPACES_AFTER_PATH:
            lines = (_LEADING_PATH.sub(r'"\1"', line.strip() + "\n") for line in lines)
        reader, line = csv.reader(lines, delimiter=delimiter[0], skipinitialspace=True), 1
        has_apostrophes = b"'" in self._utf8
        try:
            for row in reader:
                cells = list(map(str.strip, row))
                if has_apostrophes:  # one before a formula's first character keeps it text in a spreadsheet
                    cells = [cell[1:] if cell.startswith(("'=", "'+", "'@", "'-")) else cell for cell in cells]
                if any(cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(f'{self.origin} {line}: a " is not closed, or a cell is too long: {error}') from error


def open_sheet(file: Path, encoding: str | None) -> Sheet:
    if file.suffix.lower() == ".parquet":
        return Sheet(file, "row", lambda: enumerate(parquet_records(file), 1))
    content = _content(file)
    encoding = encoding or encoding_of(content, file, "Name its encoding with --encoding.")
    if b"\0" in (utf8 := decode(content, file, encoding).encode())[:1024]:
        raise UsageError(f"{file} is not text in {encoding}. Name its encoding, as in --encoding utf-16-le")
    is_json = file.suffix.lower() == ".jsonl"
    sheet = Sheet(file, "line", lambda: _json_records(file, utf8)) if is_json else _DelimitedSheet(file, utf8)
    sheet.encoding = encoding
    return sheet


def _lines(utf8: bytes) -> Iterable[str]:
    return io.TextIOWrapper(io.BytesIO(utf8), "utf-8", newline="")


def _json_records(file: Path, utf8: bytes) -> Records:
    """Python's parser, since Arrow's takes no column of both numbers and names, and rewrites what looks like a date."""
    for line, text in enumerate(_lines(utf8), 1):
        if text.strip():
            try:
                record = parse_json(text)
            except ValueError as error:
                raise UsageError(f"{file}, line {line} cannot be read as JSON: {error}") from error
            if not isinstance(record, dict):
                raise UsageError(f'{file}, line {line} is not an object such as {{"file_name": "1.jpg"}}')
            yield line, record


def parse_json(text: str) -> Any:
    if text.count("[") + text.count("{") > _MAX_JSON_NESTING:
        tokens = re.findall(r'"(?:[^"\\]|\\.)*+"?|([][{}])', text)  # a bracket in a string does not count
        depths = accumulate(1 if bracket in "[{" else -1 for bracket in tokens if bracket)
        if any(depth > _MAX_JSON_NESTING for depth in depths):
            raise UsageError(f"it nests deeper than the limit of {_MAX_JSON_NESTING} levels")
    return json.loads(text)


def cell_at(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _content(file: Path) -> bytes:
    try:
        if file.stat().st_size > _MAX_TABLE_BYTES:
            raise UsageError(f"{file} is larger than the limit of {_MAX_TABLE_BYTES >> 30} GiB for a table")
        content = file.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    start = 0
    while (end := start + _MAX_LINE_BYTES + 1) <= len(content):
        if (last_break := max(content.rfind(mark, start, end) for mark in (b"\n", b"\r"))) < 0:
            line = content.count(b"\n", 0, start) + 1
            raise UsageError(f"{file}, line {line} is longer than the limit of {_MAX_LINE_BYTES >> 20} MiB for a line")
        start = last_break + 1
    return content
