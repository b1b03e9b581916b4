"""A table that lists image files: where its paths are, where its header is, and its rows."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from data_pipeline.options import ReadingOptions
from data_pipeline.sources.cells import PROBED_ROWS, Row, Sheet, cell_at
from data_pipeline.sources.columns import Columns, column_named, column_names
from data_pipeline.sources.label_kinds import is_number
from data_pipeline.sources.labels import words
from data_pipeline.sources.listed_files import FileFinder, bases, is_image
from data_pipeline.sources.request import AS_FOUND, Request
from util.errors import UsageError

_MAX_SEARCHED_COLUMNS = 16  # ids are looked for in the first so many, and paths in the first so many that hold one
_PATH_WORDS = {"path", "filepath", "file", "filename", "fname", "name", "image", "img", "imageid", "id", "code"}
# Ids that are hashes, and files of a kind that is not read, which no heading looks like.
_NAMES_A_FILE = re.compile(
    r"(?=.*\d)[\da-f-]{8,}|\S*[\d/]\S*\.\w{3,4}|.+\.(hei[cf]|raw|dng|svg|pdf|npy)", re.IGNORECASE
)


class NoPaths(UsageError):
    """The table is about something else."""


class Table:
    """A table whose delimiter, path column and base folder are those under which its files exist."""

    def __init__(self, file: Path, request: Request = AS_FOUND) -> None:
        self.file, self.request, self.sheet = file, request, Sheet(file, request.options.encoding)
        self.encoding = self.sheet.encoding
        probes = {delimiter: self._first_rows(delimiter) for delimiter in self.sheet.delimiters}
        self.delimiter, self.finder, found = self._locate_paths(probes)
        self.base, rows = self.finder.base, probes[self.delimiter]
        self.path_column = max(found, key=found.__getitem__)
        self.header, self.first_line = self._find_header(rows)
        self.path_column = self._choose_paths(found, max(len(cells) for _, cells in rows), request.options)
        self.header, self.first_line = self._find_header(rows)
        probed = [cells for line, cells in rows if line >= self.first_line and cells != self.header]
        self.columns = Columns(file, self.header, probed, self.path_column)
        self.has_suffixes = any(is_image(cell_at(cells, self.path_column)) for cells in probed)

    def rows(self) -> Iterator[tuple[int, str, list[str]]]:
        """Each row's line number, path and cells."""
        matches = self.finder.matches
        for line, cells in self.sheet.rows(self.delimiter, self._names_image):
            if line >= self.first_line and cells != self.header:
                if len(paths := matches(cell := cell_at(cells, self.path_column))) != 1:
                    raise self.finder.why_not(cell, self.sheet.place(line))
                yield line, paths[0], cells

    def label_and_split_columns(self, notes: list[str]) -> tuple[int | None, int | None]:
        return self.columns.label(notes, self.request), self.columns.split(self.request)

    def shifted_cells(self, line: int, cells: list[str], label_column: int) -> str:
        """Why the label of a row with too many or too few cells cannot be trusted, or nothing if it can."""
        width = self.columns.width
        fault = f"{self.sheet.place(line)} has {len(cells)} cells, where the table has {width} columns."
        if any(cells[width:]):
            return f'{fault} Put a cell that holds "{self.delimiter[0]}" in double quotes.'
        # A row may leave out its last cells, but then its label must be one that whole rows have too.
        if label_column < len(cells) < width and (whole := self._cells_of_whole_rows):
            return "" if (label_column, cells[label_column]) in whole else f"{fault} Add those that it lacks."
        return ""

    @cached_property
    def _cells_of_whole_rows(self) -> set[tuple[int, str]]:
        whole = (cells for _, _, cells in self.rows() if len(cells) >= self.columns.width)
        return {pair for cells in whole for pair in enumerate(cells)}

    def _names_image(self, cell: str) -> bool:
        return any(map(is_image, self.finder.matches(cell)))

    def _first_rows(self, delimiter: str) -> list[Row]:
        if self.sheet.names_columns:
            return list(islice(self.sheet.rows(delimiter), PROBED_ROWS + 1))
        rows: list[Row] = []
        with suppress(UsageError):  # the delimiter may be wrong; if not, `rows` meets the fault again
            rows.extend(islice(self.sheet.rows(delimiter), PROBED_ROWS + 1))
        return rows

    def _locate_paths(self, probes: dict[str, list[Row]]) -> tuple[str, FileFinder, Counter[int]]:
        """Also gives, by column, how many different images the first rows name."""
        cells = {delimiter: _candidates(rows, self.request.options.path_column) for delimiter, rows in probes.items()}
        finders = [FileFinder(base) for base in bases(self.file)]
        most = _MAX_SEARCHED_COLUMNS * PROBED_ROWS
        paths = {delimiter: [pair for pair in pairs if is_image(pair[1])][:most] for delimiter, pairs in cells.items()}
        for finder in finders:
            delimiter, found = _most_found(finder, paths)
            if found:
                return delimiter, finder, found
        ids = {delimiter: [p for p in pairs if p[0] < _MAX_SEARCHED_COLUMNS] for delimiter, pairs in cells.items()}
        for finder in finders:
            delimiter, found = _most_found(finder, ids)
            # A few cells may match by chance, as small numbers do.
            if found and 3 * max(found.values()) >= len(probes[delimiter]):
                return delimiter, finder, found
        if examples := [cell for pairs in paths.values() for _, cell in pairs]:
            example, folder = max(examples, key=examples.count)[:200], self.file.parent
            raise NoPaths(f'{self.file} names files that do not exist, such as "{example}". Paths start from {folder}.')
        for _ in islice(self.sheet.rows(self.sheet.delimiters[0]), PROBED_ROWS):
            pass  # a fault in the text is the better explanation
        raise NoPaths(f"{self.file} has no column of image paths, such as photos/1.jpg, or of images' ids")

    def _choose_paths(self, found: Counter[int], width: int, options: ReadingOptions) -> int:
        if options.path_column:
            return column_named(options.path_column, "--path_column", self.header, width, self.file)
        rivals = [column for column, count in found.items() if 2 * count > found[self.path_column]]
        if len(rivals) == 1 or self.request.options.lenient_data:
            return self.path_column
        # Of an image and its mask, or an id and a row number, the heading tells which is the image.
        headed = [column for column in rivals if _is_path_heading(cell_at(self.header, column))]
        if len(headed) != 1:
            names = column_names(self.header, rivals)
            raise UsageError(
                f"{self.file}: any of the columns {names} could name the images. Choose with --path_column"
            )
        return headed[0]

    def _find_header(self, rows: list[Row]) -> tuple[list[str], int]:
        """The header, if any, and the first line of data. Lines above the header are titles."""
        if self.sheet.names_columns:
            return rows[0][1], 1
        named = (n for n, (_, cells) in enumerate(rows) if self._names_image(cell_at(cells, self.path_column)))
        if (first := next(named, None)) is None:
            raise UsageError(f"column {self.path_column + 1} of {self.file} names no image in {self.base}")
        data = [cells for _, cells in rows[first:]]
        while first and _resembles(rows[first - 1][1], data, self.path_column):
            first -= 1  # a row whose file is missing, which is refused in its turn
        above = rows[first - 1][1] if first else []
        is_title = not any(above[1:]) and any(data[0][1:])
        return [] if is_title or cell_at(above, 0).startswith("sep=") else above, rows[first][0]


def _candidates(rows: list[Row], name: str | None) -> list[tuple[int, str]]:
    """The different cells, each with its column: only those of the column called `name`, if there is one."""
    cells = sorted({(column, cell) for _, row in rows for column, cell in enumerate(row) if cell})
    headed = {column for column, cell in cells if name and not name.isdigit() and cell.casefold() == name.casefold()}
    return [(column, cell) for column, cell in cells if column in headed] or cells


def _most_found(finder: FileFinder, cells: dict[str, list[tuple[int, str]]]) -> tuple[str, Counter[int]]:
    """The delimiter under which a column names the most images, and that count for each of its columns."""
    found = {
        delimiter: Counter(column for column, cell in pairs if any(map(is_image, finder.matches(cell))))
        for delimiter, pairs in cells.items()
    }
    return max(found.items(), key=lambda item: max(item[1].values(), default=0))


def _is_path_heading(heading: str) -> bool:
    return bool(words(heading)) and _PATH_WORDS.issuperset(words(heading))


def _resembles(cells: list[str], data: list[list[str]], path_column: int) -> bool:
    """Whether a row above the first image is data too, rather than a header or a title."""
    path = cell_at(cells, path_column)
    if is_image(path):
        return True
    if _is_path_heading(path) and not re.search(r"\d|/", path):
        return False
    if cells == [str(number) for number in range(len(cells))]:  # how pandas heads columns that have no names
        return False
    below = [row for row in data if row != cells]
    for column, cell in enumerate(cells):
        values = {cell_at(row, column) for row in below} - {""}
        if cell and _shape(cell) in set(map(_shape, values)):
            return True
    return _NAMES_A_FILE.fullmatch(path[-200:]) is not None and any(cells[1:]) == any(data[0][1:])


def _shape(cell: str) -> str:
    """What the cells of a column tend to share: img_0012 and img_7 have one shape."""
    return "0" if is_number(cell) else re.sub(r"\d+", "0", cell.rpartition(".")[0] if is_image(cell) else cell)
