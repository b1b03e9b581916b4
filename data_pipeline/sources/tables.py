"""A CSV file of paths, with optional labels and splits, as spreadsheets save it."""

import codecs
import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from data_pipeline.image_set import Splits
from data_pipeline.images import SUFFIXES
from data_pipeline.sources.files import ImageFiles, Reading
from data_pipeline.sources.labels import (
    LABEL_WORDS,
    Part,
    join,
    number_classes,
    some,
    split_mentioned,
    split_named,
    splits_to_use,
    words,
)
from util.errors import UsageError

PROBED_ROWS = 50
_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "phase", "usage")
_LABEL_HEADINGS = (*LABEL_WORDS, "class name", "classname", "label name", "class id", "label id", "category id")


class NoPaths(UsageError):
    """The table is about something else."""


class Table:
    """A CSV file whose delimiter, path column and base folder are those under which its files exist."""

    def __init__(self, file: Path) -> None:
        self.file, self.encoding = file, _encoding(file.read_bytes())
        self.delimiter, self.path_column, self.base = self._locate_paths()
        self.header: list[str] = []
        self.first_line = 0
        for line, cells in self._lines(self.delimiter):
            if _is_image(_cell(cells, self.path_column)):
                self.first_line = line
                break
            if _cell(cells, self.path_column) and not cells[0].startswith("sep="):
                self.header = cells  # of several lines above the data, the earlier ones are titles

    def rows(self) -> Iterator[tuple[int, str, list[str]]]:
        """Each row's line number, path and cells."""
        for line, cells in self._lines(self.delimiter):
            if line >= self.first_line and cells != self.header:
                path = _cell(cells, self.path_column).replace("\\", "/")
                if not _exists(self.base, path):
                    raise UsageError(
                        f'{self.file}, line {line}: there is no file "{path}" in {self.base}. Fix or delete the row.'
                    )
                yield line, path, cells

    def label_and_split_columns(self, notes: list[str]) -> tuple[int | None, int | None]:
        probed = [cells for _, _, cells in islice(self.rows(), PROBED_ROWS)]
        values = {
            column: [_cell(cells, column) for cells in probed]
            for column in range(max(len(self.header), *map(len, probed)))
            if column != self.path_column
        }
        headings = {" ".join(words(_cell(self.header, column))): column for column in reversed(values)}
        label = next((headings[name] for name in _LABEL_HEADINGS if name in headings), None)
        split = next((headings[name] for name in _SPLIT_HEADINGS if name in headings), None)
        rest = [column for column in values if column not in (label, split) and any(values[column])]
        if split is None:
            split = next((column for column in rest if all(map(split_named, values[column]))), None)
        # Row numbers, ids and paths of masks are not labels.
        rest = [c for c in rest if c != split and not _is_image(values[c][0]) and not self._is_row_id(c, values[c])]
        if label is None and rest:
            names = some(f'"{_cell(self.header, column) or column + 1}"' for column in rest)
            if len(rest) > 1:
                notes.append(f'{self.file} is read as unlabelled. If one of {names} is the label, head it "label"')
            else:
                label = rest[0]
                notes.append(f"{self.file}: the labels are taken from column {names}")
        return label, split

    def _is_row_id(self, column: int, values: list[str]) -> bool:
        heading = " ".join(words(_cell(self.header, column)))
        return bool(self.header) and heading in ("", "id", "index", "unnamed") and len(set(values)) == len(values)

    def _lines(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        with self.file.open(encoding=self.encoding, errors="replace", newline="") as text:
            reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
            try:
                for row in reader:
                    # An apostrophe before a formula's first character keeps it text in a spreadsheet.
                    cells = [re.sub(r"^'(?=[=+@-])", "", cell.strip()) for cell in row]
                    if any(cells):
                        yield reader.line_num, cells
            except csv.Error as error:
                raise NoPaths(f"{self.file}, line {reader.line_num}: not a CSV file ({error})") from error

    def _locate_paths(self) -> tuple[str, int, Path]:
        folder, stem = self.file.parent, self.file.stem
        bases = dict.fromkeys([folder, folder / stem, folder / f"{stem}_images", folder / "images", folder / "train"])
        cells = [
            (delimiter, column, cell.replace("\\", "/"))
            for delimiter in ",;\t|"
            for _, row in islice(self._lines(delimiter), PROBED_ROWS)
            for column, cell in enumerate(row)
            if _is_image(cell)
        ]
        if not cells:
            raise NoPaths(f"{self.file} has no column of image paths, such as photos/1.jpg")
        for base in [*bases, Path()]:
            if found := Counter((delimiter, column) for delimiter, column, cell in cells if _exists(base, cell)):
                return *found.most_common(1)[0][0], base
        example = min((cell for _, _, cell in cells), key=len)
        raise NoPaths(f'{self.file} names files that do not exist, such as "{example}". Paths start from {folder}.')


@dataclass
class _Rows:
    paths: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    first_unlabelled: str = ""  # where it is


def open_tables(files: list[Path], reading: Reading, notes: list[str]) -> Splits:
    """One table, or one for each split."""
    found: defaultdict[str | None, _Rows] = defaultdict(_Rows)
    tables = [Table(file) for file in files]
    root = str(tables[0].base) if len({table.base for table in tables}) == 1 else ""
    for table in tables:
        label_column, split_column = table.label_and_split_columns(notes)
        split = split_mentioned(table.file.stem) if len(files) > 1 else None
        for line, path, cells in table.rows():
            if split_column is not None and not (split := split_named(name := _cell(cells, split_column))):
                raise UsageError(f'{table.file}, line {line}: the split is "{name}". Use train, val or test.')
            rows = found[split]
            rows.paths.append(path if root else str(table.base / path))
            if label_column is not None and (label := _cell(cells, label_column)):
                rows.labels.append(label)
            elif not rows.first_unlabelled:
                rows.first_unlabelled = f"{table.file}, line {line}"
    where, parts = some(files), []
    for split in splits_to_use(found.keys(), where, notes):
        rows = found[split]
        if rows.labels and rows.first_unlabelled:
            raise UsageError(f"{rows.first_unlabelled}: the label is missing. Fill it in, or delete the row.")
        labels, classes = number_classes(rows.labels) if rows.labels else (None, ())
        images = ImageFiles(root, rows.paths, labels, reading)
        parts.append(Part(images, classes, f"the {split} split of {where}" if split else where))
    return join(parts, where, notes)


def table_images(file: Path, reading: Reading) -> ImageFiles:
    table = Table(file)
    return ImageFiles(str(table.base), (path for _, path, _ in table.rows()), None, reading)


def _encoding(content: bytes) -> str:
    """Excel writes UTF-16 as "Unicode Text", UTF-8 as "CSV UTF-8" and the Windows code page as "CSV"."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    try:
        content.decode("utf-8")
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _exists(base: Path, path: str) -> bool:
    try:
        return (base / path).is_file()
    except OSError:  # too long for a name
        return False
