"""A table that lists image files: its delimiter, where its header is, its column of images, and its cells."""

import re
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_pipeline import arrow
from data_pipeline.decoding.images import SUFFIXES
from data_pipeline.labels.columns import column_named, split_column, splits_in
from data_pipeline.labels.values import is_number
from data_pipeline.manifest import Column
from data_pipeline.names import names_masks, some, split_mentioned, split_named, words
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import as_flags
from data_pipeline.readers.inventory import has_suffix
from data_pipeline.readers.join import Asker, Finder, is_image
from data_pipeline.readers.sheets import PROBED_ROWS, Row, Sheet, cell_at
from util.errors import UsageError

_MAX_SEARCHED_COLUMNS = 16  # for ids
_CELEBA_SPLITS = "list_eval_partition"  # a table that numbers them
_PATH_WORDS = {"path", "filepath", "file", "filename", "fname", "name", "image", "img", "imageid", "id", "code"}
# Ids that are hashes, and files of a kind that is not read, which no heading looks like.
_NAMES_A_FILE = re.compile(
    r"(?=.*\d)[\da-f-]{8,}|\S*[\d/]\S*\.\w{3,4}|.+\.(hei[cf]|raw|dng|svg|pdf|npy)", re.IGNORECASE
)


class NoPaths(UsageError):
    """The table is about something else."""


class Table:
    """Its delimiter and its column of images are those under which its files exist."""

    images: Column
    columns: list[Column]  # the others

    def __init__(self, sheet: Sheet, finder: Finder, options: SourceOptions) -> None:
        self.sheet, self.finder, self.file, self._options = sheet, finder, sheet.file, options
        self.split = _split_of(sheet)
        self._asker, self._known = Asker(self.file.parent, self.file.stem, self.split), set[str]()
        self.delimiter, rows, found = self._locate_paths()
        self._read_head(rows, max(found, key=found.__getitem__))
        self._read_head(rows, self._choose_paths(found))
        if self.file.stem == _CELEBA_SPLITS and len(self.columns) == 1:
            names = {"0": "train", "1": "val", "2": "test"}
            self.columns = [Column("split", partial(arrow.mapped, self.columns[0].load(), names.get))]
        self.split_column = split_column(self.columns, options.label_column)
        self.columns = [column for column in self.columns if column is not self.split_column]

    def _locate_paths(self) -> tuple[str, list[Row], Counter[int]]:
        """Also gives the first rows and, by column, how many different images they name."""
        probes = {delimiter: self._first_rows(delimiter) for delimiter in self.sheet.delimiters}
        cells = {delimiter: _candidates(rows, self._options.path_column) for delimiter, rows in probes.items()}
        paths = {key: [pair for pair in pairs if has_suffix(pair[1], SUFFIXES)] for key, pairs in cells.items()}
        ids = {key: [pair for pair in pairs if pair[0] < _MAX_SEARCHED_COLUMNS] for key, pairs in cells.items()}
        # Plain paths are tried first, so that a table in a large folder does not have it listed for nothing.
        for tried, searches in ((paths, False), (paths, True), (ids, False), (ids, True)):
            self._look_up({cell for pairs in tried.values() for _, cell in pairs}, searches)
            delimiter = max(tried, key=lambda key: max(self._found(tried[key]).values(), default=0))
            most = max(self._found(tried[delimiter]).values(), default=0)
            if most and (tried is paths or 3 * most >= len(probes[delimiter])):  # small numbers may match by chance
                if tried is paths:
                    self._look_up({cell for _, cell in paths[delimiter]}, searches=True)
                return delimiter, probes[delimiter], self._found(tried[delimiter])
        if examples := [cell for pairs in paths.values() for _, cell in pairs]:
            example, folder = max(examples, key=examples.count)[:200], self.file.parent.absolute()
            raise NoPaths(f'{self.sheet.where} names files that are not in {folder}, such as "{example}"')
        for _ in islice(self.sheet.rows(self.sheet.delimiters[0]), PROBED_ROWS):
            pass  # a fault in the text is the better explanation
        raise NoPaths(
            f"{self.sheet.where} has no column of image paths, such as photos/007.jpg, or of whole ids, such as 007"
        )

    def _first_rows(self, delimiter: str) -> list[Row]:
        if self.sheet.names_columns:
            return list(islice(self.sheet.rows(delimiter), PROBED_ROWS + 1))
        rows: list[Row] = []
        with suppress(UsageError):  # the delimiter may be wrong; if not, reading all rows meets the fault again
            rows.extend(islice(self.sheet.rows(delimiter), PROBED_ROWS + 1))
        return rows

    def _look_up(self, cells: set[str], searches: bool) -> None:
        if new := sorted(cells - self._known):
            paths = self.finder.find(arrow.texts(new), self._asker, searches)["path"]
            takes_any = self.finder.only_those or self._options.path_column
            fits = arrow.to_numpy(paths.combine_chunks().is_valid()) if takes_any else is_image(paths.combine_chunks())
            self._known.update(cell for cell, does in zip(new, fits, strict=True) if does)

    def _found(self, cells: list[tuple[int, str]]) -> Counter[int]:
        return Counter(column for column, cell in cells if cell in self._known)

    def _read_head(self, rows: list[Row], path_column: int) -> None:
        self.path_column = path_column
        self.header, self._first_line = (rows[0][1], 1) if self.sheet.names_columns else self._find_header(rows)
        data = [cells for line, cells in rows if line >= self._first_line and cells != self.header]
        filled, self._headings = max(len(_trimmed(cells)) for cells in data), _trimmed(self.header)
        is_headed = _is_path_heading(cell_at(self.header, 0)) or not cell_at(self.header, 0)
        lacks_a_heading = {len(_trimmed(cells)) for cells in data} == {len(self._headings) + 1}
        if self.header and lacks_a_heading and not (path_column or is_headed):
            self._headings = ["", *self._headings]  # as R and CelebA write it
        self.width = max(len(self._headings), min(filled, len(self.header))) or mode(map(len, data))
        everything = [
            Column(
                cell_at(self._headings, number),
                partial(self.cells, number),
                [cell_at(cells, number) for cells in data],
                number + 1,
                bool(self.header),
                fault=partial(self._shifted_cells, number),
            )
            for number in range(max(self.width, path_column + 1))
        ]
        self.images, self.columns = everything.pop(path_column), everything

    def _find_header(self, rows: list[Row]) -> tuple[list[str], int]:
        """The header, if any, and the first line below it. Lines above the header are titles."""
        column, is_list = self.path_column, mode(len(cells) for _, cells in rows) == 1
        has_count = not is_list and len(rows[0][1]) == 1 and rows[0][1][0].isdigit()  # of the rows, as in CelebA
        named = (n for n in range(has_count, len(rows)) if cell_at(rows[n][1], column) in self._known)
        if (first := next(named, None)) is None:
            raise UsageError(f"column {column + 1} of {self.sheet.where} names no image")
        data = [cells for _, cells in rows[first:]]
        while first and _resembles(rows[first - 1][1], data, column):
            first -= 1  # a row whose file is missing, which is refused in its turn
        full = [n for n in range(first) if any(rows[n][1][1:]) or not any(data[0][1:])]
        headed = [n for n in full if _is_path_heading(cell_at(rows[n][1], column))]
        if headed and headed[-1] < first - 1:  # what lies between, such as units, is refused in its turn
            first = headed[-1] + 1
        elif first - 2 in full and not cell_at(rows[first - 1][1], column) and all(_trimmed(rows[first - 2][1])):
            first -= 1
        above = rows[first - 1][1] if first - 1 in full else []
        return [] if cell_at(above, 0).startswith("sep=") else above, rows[first][0]

    def _choose_paths(self, found: Counter[int]) -> int:
        everything = sorted([self.images, *self.columns], key=lambda column: column.number)
        if self._options.path_column:
            return column_named(self._options.path_column, "--path_column", everything, self.sheet.where).number - 1
        rivals = [each for each in everything if 2 * found[each.number - 1] > found[self.path_column]]
        asked = (self._options.label_column or "").casefold()
        for is_likelier in (
            lambda column: asked not in (column.heading.casefold(), str(column.number)),
            lambda column: not holds_masks(column),
            lambda column: _is_path_heading(column.heading),
        ):
            rivals = list(filter(is_likelier, rivals)) or rivals
        if len(rivals) > 1:
            raise UsageError(
                f"{self.sheet.where}: any of the columns {some(rivals, 20)} could name the images. "
                f"Choose, as in {as_flags(path_column=rivals[0].heading or rivals[0].number)}"
            )
        return rivals[0].number - 1

    @cached_property
    def _body(self) -> tuple[np.ndarray, np.ndarray, list[pa.Array]]:
        """Each row's line and its length, which is past the width only if a cell there is filled, and the columns."""
        rows, width = self.sheet.rows(self.delimiter), max(self.width, self.path_column + 1)
        lines, lengths, chunks, blanks = array("i"), array("i"), [], [""] * width
        while True:
            cells = list[str]()  # row after row. Keeping a list for each would set off the garbage collector
            for line, row in islice(rows, 2**16):
                if line >= self._first_line and row != self.header:
                    lines.append(line)
                    lengths.append(width if len(row) > width and not any(row[width:]) else len(row))
                    cells += row if len(row) == width else (row + blanks)[:width]
            if not cells:
                break
            chunks.append([pa.array(cells[column::width], arrow.TEXT) for column in range(width)])
        whole = list(map(pa.concat_arrays, zip(*chunks, strict=True)))
        self._refuse_open_quotes(lines, whole)
        return np.asarray(lines), np.asarray(lengths), whole

    def _refuse_open_quotes(self, lines: Sequence[int], columns: list[pa.Array]) -> None:
        """A cell may span lines, unless one of those is a row."""
        for column in () if self.sheet.names_columns else columns:
            rows = np.flatnonzero(arrow.to_numpy(pc.match_substring_regex(column, "[\r\n]"))).tolist()
            later = [(row, text) for row in rows for text in column[row].as_py().splitlines()[1:]]
            entries = [cell_at(text.split(self.delimiter[0]), self.path_column).strip(' "') for _, text in later]
            self._look_up(set(entries), searches=True)
            for (row, _), entry in zip(later, entries, strict=True):
                if entry in self._known:
                    place = f"{self.sheet.origin} {lines[row]}"
                    raise UsageError(f'{place}: a " is not closed, and takes in later rows. Remove it.')

    @property
    def lines(self) -> np.ndarray:
        return self._body[0]

    def place(self, row: int) -> str:
        return f"{self.sheet.origin} {self.lines[row]}"

    def cells(self, column: int) -> pa.Array:
        return self._body[2][column]

    def _shifted_cells(self, column: int) -> str:
        """A row may leave out its last cells, but then this one must hold what a whole row does too."""
        lengths, cells = self._body[1], self.cells(column)
        is_short = (column < lengths) & (lengths < self.width)
        if is_short.any() and (is_whole := lengths == self.width).any():
            is_short &= arrow.positions(cells, cells.filter(is_whole)) < 0
        else:
            is_short[:] = False
        if not len(rows := np.flatnonzero(is_short | (lengths > self.width))):
            return ""
        quoting = f'Put a cell that holds "{self.delimiter[0]}" in double quotes.'
        fault = f"{self.place(rows[0])} has {lengths[rows[0]]} cells, where the table has {self.width} columns."
        return f"{fault} {'Add those that it lacks.' if is_short[rows[0]] else quoting}"

    @cached_property
    def splits(self) -> pa.Array | None:
        return self.split_column and splits_in(self.split_column, self.place)

    def find(self, column: Column, wants_masks: bool = False) -> pa.Table:
        """As `Finder.find`, for one of its columns."""
        asker, entries = replace(self._asker, wants_masks=wants_masks), column.load()
        if self.splits is None:
            return self.finder.find(entries, asker).combine_chunks()
        names, which = arrow.distinct(self.splits)
        parts = [
            self.finder.find(entries.filter(which == n), replace(asker, row_split=name)) for n, name in enumerate(names)
        ]
        return pa.concat_tables(parts).take(np.argsort(np.argsort(which, kind="stable"))).combine_chunks()

    @cached_property
    def files(self) -> pa.Table:
        """Each row's image. A row with none, or with several, is refused."""
        found = self.find(self.images)
        is_sound = arrow.to_numpy(pc.equal(found["path"], found["rival"]).combine_chunks(), False)
        if is_sound.all():
            return found
        row = int(np.argmin(is_sound))
        entry, one, other = (
            self.images.load()[row].as_py()[:200],
            found["path"][row].as_py(),
            found["rival"][row].as_py(),
        )
        if one is None:
            folder = self.file.parent.absolute()
            raise UsageError(f'{self.place(row)}: there is no file "{entry}" in {folder}. Fix or delete the row.')
        raise AmbiguousEntry(f'{self.place(row)}: "{entry}"', one, other)

    def masks(self, column: Column) -> pa.Array:
        """Null where the cell is blank."""
        found, entries = self.find(column, wants_masks=True), column.load()
        is_sound = pc.and_(pc.equal(found["path"], found["rival"]), pc.not_equal(found["path"], self.files["path"]))
        if len(rows := np.flatnonzero(~arrow.to_numpy(is_sound.chunk(0), False) & (arrow.to_numpy(entries) != ""))):
            problem = "no mask" if found["path"][rows[0]] == found["rival"][rows[0]] else "more than one mask"
            raise UsageError(f'{self.place(rows[0])}: there is {problem} "{entries[rows[0]].as_py()[:200]}"')
        return found["path"].chunk(0)


class AmbiguousEntry(UsageError):
    def __init__(self, entry: str, one: bytes = b"", other: bytes = b"") -> None:
        self.one, self.other = (path.decode(errors="surrogateescape") for path in (one, other))
        super().__init__(f"{entry} could be {self.one} or {self.other}. Write more of its path" if one else entry)


def holds_masks(column: Column) -> bool:
    cells = list(filter(None, column.sample))
    is_files = bool(cells) and all(has_suffix(cell, SUFFIXES) for cell in cells)
    return is_files and (names_masks(column.heading) or all(map(names_masks, cells)))


def _split_of(sheet: Sheet) -> str | None:
    """By the table's own name, as in train.csv, or its folder's, as in train/metadata.csv."""
    mentioned = {split_mentioned(word) for word in words(sheet.file.stem)}
    if sheet.file.stem == _CELEBA_SPLITS:
        return None
    if {"train", "val"} <= mentioned or "trainval" in words(sheet.file.stem):
        return "train"
    return split_mentioned(sheet.file.stem) or split_named(sheet.file.parent.name)


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((place + 1 for place, cell in enumerate(cells) if cell), default=0)]


def _candidates(rows: list[Row], name: str | None) -> list[tuple[int, str]]:
    """The different cells, each with its column: only those of the column called `name`, if there is one."""
    cells = sorted({(column, cell) for _, row in rows for column, cell in enumerate(row) if cell})
    headed = {column for column, cell in cells if name and not name.isdigit() and cell.casefold() == name.casefold()}
    return [(column, cell) for column, cell in cells if column in headed] or cells


def _is_path_heading(heading: str) -> bool:
    return bool(words(heading)) and _PATH_WORDS.issuperset(words(heading)) and not re.search(r"\d|/", heading)


def _resembles(cells: list[str], data: list[list[str]], path_column: int) -> bool:
    """Whether a row above the first image is data too, rather than a header or a title."""
    path = cell_at(cells, path_column)
    if has_suffix(path, SUFFIXES):
        return True
    if _is_path_heading(path) or cells == list(map(str, range(len(cells)))):  # as pandas heads columns with no names
        return False
    if any(data[0][1:]) and not any(cells[1:]):
        return False
    below = [row for row in data if row != cells]
    for column, cell in enumerate(cells):
        values = {cell_at(row, column) for row in below} - {""}
        if cell and _shape(cell) in set(map(_shape, values)):
            return True
    return _NAMES_A_FILE.fullmatch(path[-200:]) is not None and any(cells[1:]) == any(data[0][1:])


def _shape(cell: str) -> str:
    """What the cells of a column tend to share: img_0012 and img_7 have one shape."""
    stem = cell.rpartition(".")[0] if has_suffix(cell, SUFFIXES) else cell
    return "0" if is_number(cell) else re.sub(r"\d+", "0", stem)
