"""Which of a table's columns holds the labels, and which the splits."""

import shlex
from collections.abc import Collection
from dataclasses import dataclass
from statistics import mode

from data_pipeline.images import SUFFIXES
from data_pipeline.raw_labels import is_number
from data_pipeline.sources.cells import cell_at
from data_pipeline.sources.labels import LABEL_WORDS, class_name, some, split_named, words
from data_pipeline.sources.request import Request
from util.errors import UsageError, did_you_mean

_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "phase", "usage")
_LABEL_HEADINGS = (
    *LABEL_WORDS,
    "class name",
    "classname",
    "label name",
    "class id",
    "classid",
    "label id",
    "category id",
)
_NO_TARGET = {"id", "index", "idx", "fold", "kfold", "patient", "subject", "group", "unnamed"}


def column_named(name: str, flag: str, header: list[str], width: int, where: object) -> int:
    """The column that the user gave: by its heading, in any letter case, or by its number from 1."""
    for headings, wanted in ((header, name), ([heading.casefold() for heading in header], name.casefold())):
        if headings.count(wanted) > 1:
            raise UsageError(f'{where} has several columns headed "{name}". Give {flag} a number, from 1.')
        if wanted in headings:
            return headings.index(wanted)
    if name in map(str, range(1, width + 1)):
        return int(name) - 1
    known = f"Its columns are {column_names(header, range(width))}.{did_you_mean(name, header)}"
    raise UsageError(f'{flag} is "{name}", but {where} has no such column. {known}')


def column_names(header: list[str], columns: Collection[int]) -> str:
    return some((f'"{cell_at(header, column) or column + 1}"' for column in columns), limit=20)


@dataclass
class Columns:
    """A table's header, which may be empty, and its first rows."""

    where: object
    header: list[str]
    rows: list[list[str]]
    paths: int | None = None  # the column of the images

    def __post_init__(self) -> None:
        self.width = len(self.header) or mode(map(len, self.rows))
        self.others = [column for column in range(self.width) if column != self.paths]
        self.headings = {column: " ".join(words(cell_at(self.header, column))) for column in self.others}

    def values(self, column: int) -> list[str]:
        return [cell_at(cells, column) for cells in self.rows]

    def source(self, *columns: int) -> str:
        return f"{'columns' if columns[1:] else 'column'} {column_names(self.header, columns)} of {self.where}"

    def naming(self, classes: Collection[str]) -> int | None:
        """The one column that holds only these classes. Numbers could be anything, and need a label's heading too."""
        found = [c for c in self.others if all(class_name(value) in classes for value in self.values(c))]
        if all(map(is_number, classes)) and (self.header or len(self.others) > 1):
            found = [column for column in found if column in self._headed(_LABEL_HEADINGS)]
        return found[0] if len(found) == 1 else None

    def split(self, request: Request) -> int | None:
        labels = {*self._headed(_LABEL_HEADINGS)[:1], *self.matching(request.options.label_column)}
        by_content = [column for column in self.others if all(map(split_named, self.values(column)))]
        return next((c for c in self._headed(_SPLIT_HEADINGS) + by_content if c not in labels), None)

    def matching(self, name: str | None) -> list[int]:
        """The columns with this heading or number."""
        spellings = {c: (cell_at(self.header, c).casefold(), str(c + 1)) for c in self.others}
        return [column for column in self.others if name and name.casefold() in spellings[column]]

    def label(self, notes: list[str], request: Request, declared: Collection[str] = ()) -> int | None:
        """`declared` are the headings of the columns that the file itself marks as classes."""
        if request.labels == "ignored":
            return None
        if name := request.options.label_column:
            if len(named := self._named(name)) > 1:
                tasks = "which is for --task multilabel or --task regression"
                request.give_up_labels(f"--label_column names several columns of {self.where}, {tasks}", notes)
                return None
            return named[0]
        headed = self._headed(_LABEL_HEADINGS)
        if headed and request.options.lenient_data:
            return headed[0]
        if "x" in self.headings.values():  # then y is a coordinate
            headed = [column for column in headed if self.headings[column] != "y"]
        marked = [column for column in self.others if cell_at(self.header, column) in declared]
        if candidates := self._headed(("label",)) or marked or headed:
            # A class's number beside its name is no doubt.
            pairs = {tuple(cell_at(cells, column) for column in candidates) for cells in self.rows}
            if all(len(set(self.values(column))) == len(pairs) for column in candidates) and not self._flags(
                candidates
            ):
                return candidates[0]
            return self._doubt(candidates, notes, request)
        rest = self._rest(request)
        masks = [column for column in rest if self.values(column)[0].lower().endswith(SUFFIXES)]
        rest = [column for column in rest if column not in masks]
        if len(rest) == 1:
            notes.append(f"{self.where}: the labels are taken from column {column_names(self.header, rest)}")
            return rest[0]
        if masks and not rest and request.labels == "needed":
            looks = "holds image files. That looks like segmentation, which is main_segment.py."
            request.give_up_labels(f"{self.source(masks[0])} {looks}", notes)
        return self._doubt(rest, notes, request) if rest else None

    def raw_labels(self, notes: list[str], request: Request) -> list[int]:
        """For a task other than classes, which may take several columns."""
        if name := request.options.label_column:
            return self._named(name)
        rest = self._rest(request)
        headed = [c for c in self._headed(_LABEL_HEADINGS) if c in rest and self.headings[c] != "y"]
        if len(candidates := sorted(headed) or rest) < 2:
            return candidates
        numeric = [c for c in candidates if all(_is_value(cell) for cell in self.values(c) if cell)]
        likely = [c for c in numeric if _NO_TARGET.isdisjoint(self.headings[c].split()) or self._flags([c, c])]
        names = column_names(self.header, candidates)
        if likely != candidates:
            example = ",".join(cell_at(self.header, c) or str(c + 1) for c in likely or candidates[:1])
            raise UsageError(
                f"{self.where}: any of the columns {names} could hold the labels. "
                f"Choose one or several, as in --label_column {shlex.quote(example)}"
            )
        notes.append(f"{self.where}: the labels are taken from the columns {names}. --label_column chooses others")
        return candidates

    def group(self, request: Request) -> int | None:
        """Images that are only scored need no groups."""
        if not (name := request.options.group_column) or (request.scoring and not self.matching(name)):
            return None
        return column_named(name, "--group_column", self.header, self.width, self.where)

    def _named(self, text: str) -> list[int]:
        """One heading, which may have a comma, or else several with commas between them."""
        names = [text] if self.matching(text) else [name.strip() for name in text.split(",") if name.strip()] or [text]
        named = (column_named(name, "--label_column", self.header, self.width, self.where) for name in names)
        return list(dict.fromkeys(named))

    def _rest(self, request: Request) -> list[int]:
        """The columns that have no other use."""
        used = (self.split(request), *self.matching(request.options.group_column))
        is_raw = request.labels == "raw"  # its first rows may well have no class
        return [
            column
            for column in self.others
            if column not in used
            and (any(self.values(column)) or (is_raw and self.headings[column] in _LABEL_HEADINGS))
            and not self._is_row_id(column)
        ]

    def _doubt(self, candidates: list[int], notes: list[str], request: Request) -> int | None:
        doubt = f"any of the columns {column_names(self.header, candidates)} could hold the labels"
        if self._flags(candidates):
            doubt += ". They are all 0 or 1, which looks like multi-label data: --task multilabel takes them all"
        elif all(is_number(cell) for column in candidates for cell in self.values(column)):
            doubt += ". They are all numbers: if they are measurements, --task regression takes them all"
        if request.labels == "needed":
            request.give_up_labels(f"{self.where}: {doubt}. Choose one with --label_column", notes)
        notes.append(f"{self.where} is read as unlabelled: {doubt}. Choose one with --label_column")
        return None

    def _flags(self, columns: list[int]) -> bool:
        return len(columns) > 1 and {value for c in columns for value in self.values(c)} <= {"0", "1", "0.0", "1.0"}

    def _headed(self, names: tuple[str, ...]) -> list[int]:
        return [column for name in names for column in self.others if self.headings[column] == name]

    def _is_row_id(self, column: int) -> bool:
        unique = len(set(self.values(column))) == len(self.rows)
        return bool(self.header) and self.headings[column] in ("", "id", "index", "unnamed") and unique


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell.casefold() in ("true", "false", "yes", "no")
