"""Files of rows and columns as cells of text, whatever they mean."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

from data_pipeline.images import SUFFIXES
from data_pipeline.sources.parquet_files import parquet_records
from util.errors import UsageError
from util.text import decode, encoding_of

PROBED_ROWS = 50
_MAX_TABLE_BYTES = 2 << 30
_MAX_LINE_BYTES = 1 << 20
_MAX_JSON_NESTING = 64
_SPACES_AFTER_PATH = "  "  # stands for a list separated by spaces, whose paths have spaces too
_LEADING_PATH = re.compile(rf'^\s*([^"]+?(?:{"|".join(map(re.escape, SUFFIXES))}))(?=\s)', re.IGNORECASE)

Row = tuple[int, list[str]]  # the number of its first line, and its cells


class Sheet:
    """Delimited text, JSON Lines or Parquet. The last two name their columns, which come as a first row."""

    def __init__(self, file: Path, encoding: str | None = None) -> None:
        self.file, self.kind = file, file.suffix.lower()
        self.names_columns = self.kind in (".jsonl", ".parquet")
        self.delimiters = [","] if self.names_columns else [",", ";", "\t", "|", " ", _SPACES_AFTER_PATH]
        content = b"" if self.kind == ".parquet" else _content(file)
        self.encoding = encoding or encoding_of(content, file, "Name its encoding with --encoding.")
        self._utf8 = decode(content, file, self.encoding).encode()
        if b"\0" in self._utf8[:1024]:
            raise UsageError(f"{file} is not text in {self.encoding}. Name its encoding, as in --encoding utf-16-le")

    def place(self, line: int) -> str:
        return f"{self.file}, {'row' if self.kind == '.parquet' else 'line'} {line}"

    def rows(self, delimiter: str, is_image: Callable[[str], bool] = lambda cell: False) -> Iterator[Row]:
        """The rows that are not blank. A cell may span lines, unless one of those `is_image`, and so is a row."""
        if self.kind == ".parquet":
            return _with_heading(enumerate(parquet_records(self.file), 1))
        lines = io.TextIOWrapper(io.BytesIO(self._utf8), "utf-8", newline="")
        if self.kind == ".jsonl":
            return _with_heading(self._json_records(lines))
        if delimiter == _SPACES_AFTER_PATH:
            return self._delimited((_LEADING_PATH.sub(r'"\1"', line.strip() + "\n") for line in lines), " ", is_image)
        return self._delimited(lines, delimiter, is_image)

    def _delimited(self, lines: Iterable[str], delimiter: str, is_image: Callable[[str], bool]) -> Iterator[Row]:
        reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
        has_apostrophes = b"'" in self._utf8
        try:
            for row in reader:
                if reader.line_num > line:
                    later = (text for cell in row for text in cell.splitlines()[1:])
                    if any(is_image(cell.strip(' "')) for text in later for cell in text.split(delimiter)):
                        raise UsageError(f'{self.place(line)}: a " is not closed, and takes in later rows. Remove it.')
                cells = list(map(str.strip, row))
                if has_apostrophes:  # one before a formula's first character keeps it text in a spreadsheet
                    cells = [cell[1:] if cell.startswith(("'=", "'+", "'@", "'-")) else cell for cell in cells]
                if any(cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UsageError(f'{self.place(line)}: a " is not closed, or a cell is too long: {error}') from error

    def _json_records(self, lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        for line, text in enumerate(lines, 1):
            if text.strip():
                try:
                    record = parse_json(text)
                except ValueError as error:
                    raise UsageError(f"{self.place(line)} cannot be read as JSON: {error}") from error
                if not isinstance(record, dict):
                    raise UsageError(f'{self.place(line)} is not an object such as {{"file_name": "1.jpg"}}')
                yield line, record


def parse_json(text: str) -> Any:
    if text.count("[") + text.count("{") > _MAX_JSON_NESTING:
        tokens = re.findall(r'"(?:[^"\\]|\\.)*+"?|([][{}])', text)  # a bracket in a string does not count
        depths = accumulate(1 if bracket in "[{" else -1 for bracket in tokens if bracket)
        if any(depth > _MAX_JSON_NESTING for depth in depths):
            raise UsageError(f"it nests deeper than the limit of {_MAX_JSON_NESTING} levels")
    return json.loads(text)


def as_text(value: object) -> str:
    """A value of JSON or Parquet, as a spreadsheet would hold it."""
    if isinstance(value, dict) and "path" in value:  # how Hugging Face's datasets refer to a file
        value = value["path"]
    return "" if value is None else str(value).strip()


def cell_at(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _with_heading(records: Iterator[tuple[int, dict[str, Any]]]) -> Iterator[Row]:
    first = list(islice(records, PROBED_ROWS))
    keys = list(dict.fromkeys(key for _, record in first for key in record))
    yield 0, keys
    for line, record in chain(first, records):
        yield line, [as_text(record.get(key)) for key in keys]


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
