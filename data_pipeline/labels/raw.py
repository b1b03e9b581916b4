"""Labels as the data holds them, for a task to make its targets of."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from data_pipeline import arrow
from data_pipeline.labels.values import flag_of, is_number
from data_pipeline.manifest import Manifest
from util import misc
from util.errors import UsageError

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # or three decimals


@dataclass(frozen=True)
class RawLabels:
    """A row of cells for each image: a table's columns, an array's, or one column of folder names."""

    headings: tuple[str, ...]  # empty where the columns have none
    cells: np.ndarray  # [images, columns], of `str` objects or of numbers
    entries: np.ndarray  # each row's in the manifest, in rising order
    place_of: Callable[[int], str]  # where an entry is written
    source: str = ""  # such as 'column "age" of train.csv'
    lenient: bool = False
    whole: "RawLabels | None" = None  # all rows, which decide what a comma means

    @classmethod
    def of(cls, manifest: Manifest, entries: np.ndarray, lenient: bool) -> "RawLabels":
        """A null becomes a blank, or NaN."""
        columns = []
        for column in manifest.label_columns:
            if column.type == arrow.TEXT:
                texts, places = arrow.distinct(column)
                columns.append(np.array([text or "" for text in texts], object)[places[entries]])
            else:
                columns.append(arrow.to_numpy(column)[entries])
        headings = manifest.labels.headings if all(manifest.labels.headings) else ()
        return cls(headings, np.stack(columns, axis=1), entries, manifest.place, manifest.labels.source, lenient)

    def __len__(self) -> int:
        return len(self.cells)

    def place(self, row: int) -> str:
        return self.place_of(int(self.entries[row]))

    def take(self, entries: np.ndarray) -> "RawLabels":
        cells = self.cells[np.searchsorted(self.entries, entries)]
        return replace(self, cells=cells, entries=entries, whole=self.whole or self)

    def strata(self, least: int, groups: np.ndarray | None = None) -> np.ndarray:
        """A number for each image, to split by. Rows that fewer than `least` images, or groups, have share one."""
        numbers: dict[object, int] = {}
        rows = map(tuple, self.cells) if self.cells.dtype == object else map(np.ndarray.tobytes, self.cells)
        strata = np.array([numbers.setdefault(row, len(numbers) + 1) for row in rows])
        counted = strata if groups is None else [stratum for stratum, _ in set(zip(strata, groups, strict=True))]
        return np.where(np.bincount(counted)[strata] < least, 0, strata)

    def in_order(self, names: Sequence[str]) -> "RawLabels":
        """The columns for a model's outputs: by their headings if they have any, and otherwise as they come."""
        found, wanted = ([name.casefold() for name in each] for each in (self.headings, names))
        if self.cells.shape[1] == len(names) and (not found or found == wanted or not set(found) & set(wanted)):
            if found and found != wanted:
                misc.warn(f"the model's outputs ({', '.join(names[:5])}) are taken to be {self.source}, in this order")
            return self
        if not set(wanted) <= set(found):
            raise UsageError(
                f"the model has {len(names)} output(s), {', '.join(names[:20])}, and the labels are {self.source}. "
                "Name the same columns with --label_column"
            )
        columns = list(map(found.index, wanted))
        whole = self.whole and self.whole.in_order(names)
        return replace(self, headings=tuple(names), cells=self.cells[:, columns], whole=whole)

    def texts(self) -> list[str]:
        """Of labels that are one column."""
        if self.cells.shape[1] != 1:
            raise UsageError(f"{self.source} are several labels for an image: choose one with --label_column")
        return list(map(str, self.cells[:, 0]))

    def lists(self) -> list[list[str]]:
        """The items of each cell, as in `['a', 'b']`, `a|b`, `a;b`, `a,b` or `a b`."""
        everything = set((self.whole or self).texts())
        plain = "".join(text for text in everything if not _is_list(text))
        separator = next((mark for mark in "|;," if mark in plain), "\n" if any(map(_is_list, everything)) else None)
        items = {text: _items(text) if _is_list(text) else text.split(separator) for text in set(self.texts())}
        items = {text: [item.strip() for item in found if item.strip()] for text, found in items.items()}
        return [items[text] for text in self.texts()]

    def flag_columns(self) -> "RawLabels | None":
        """With a column for each class, unless the labels are lists of names."""
        whole = self.whole or self
        if self.cells.shape[1] > 1 or (self.headings and (whole.flags() >= 0).all()):
            return self
        lists = whole.lists()
        is_many_hot = len({len(items) for items in lists}) == 1 and len(lists[0]) > 1
        if is_many_hot and all(flag_of(item) in (0, 1) for item in {item for items in lists for item in items}):
            return replace(self, headings=(), cells=np.array(self.lists(), object), whole=None)
        return None

    def flags(self) -> np.ndarray:
        """1, 0, or -1 for a cell that is neither. Among labels that have no 0, as CelebA's, -1 is written for it."""
        known = (self.whole or self)._flags_by_value
        if self.cells.dtype != object:
            return np.select([self.cells == value for value in (1, 0, -1)], [1, 0, known.get(-1, -1)], -1)
        return np.fromiter((known.get(cell, -1) for cell in self.cells.flat), np.int8).reshape(self.cells.shape)

    @cached_property
    def _flags_by_value(self) -> dict[object, int]:
        values = set(self.cells.flat) if self.cells.dtype == object else [n for n in (1, 0, -1) if n in self.cells]
        flags = {value: flag for value in values if (flag := flag_of(str(value))) is not None}
        return flags if 0 in flags.values() else {value: max(flag, 0) for value, flag in flags.items()}

    def spread(self) -> "RawLabels":
        """With a column for each item, where one column holds lists such as `[0.5, 2]`."""
        if self.cells.shape[1] != 1 or not any(map(_is_list, self.texts())):
            return self
        rows = [_items(text) if _is_list(text) else [text] for text in self.texts()]
        if odd := [row for row, items in enumerate(rows) if len(items) != len(rows[0])]:
            raise UsageError(
                f"{self.place(odd[0])} has {len(rows[odd[0]])} value(s), and {self.place(0)} has {len(rows[0])}. "
                "Give every image as many or, if they are lists of classes, give --task multilabel"
            )
        return replace(self, headings=(), cells=np.array(rows, object), whole=None)

    def numbers(self) -> np.ndarray:
        """float64 [images, columns]. Decimal commas are read."""
        if self.cells.dtype.kind in "biuf":
            values = self.cells.astype(np.float64)
        else:
            known = (self.whole or self)._numbers_by_text
            values = np.array([known[text] for text in self.cells.flat]).reshape(self.cells.shape)
        self.require(np.isfinite(values), "a number such as 1234.5 or 1234,5")
        return values

    def require(self, is_sound: np.ndarray, expected: str, way_out: str = "Correct it, or remove the image.") -> None:
        """Refuses the first cell that is not sound, by its place."""
        if not is_sound.all():
            row, column = np.argwhere(~is_sound)[0]
            what = f'"{self.headings[column]}"' if self.headings else "the label"
            found = f'"{str(cell)[:60]}"' if (cell := self.cells[row, column]) != "" else "missing"
            raise UsageError(f"{self.place(row)}: {what} is {found}, where {expected} is needed. {way_out}")

    def doubt(self, looks: str) -> None:
        """Refuses labels that look like another task's. `looks` ends a sentence that begins "the labels…"."""
        message = f"the labels in {self.source} {looks}"
        if not self.lenient:
            raise UsageError(f"{message}. To keep this task all the same, give --lenient_data")
        misc.warn(message)

    @cached_property
    def _numbers_by_text(self) -> dict[str, float]:
        for column in self.cells.T:
            self._check_marks(set(filter(is_number, column)))
        return {text: float(text.replace(",", ".")) if is_number(text) else np.nan for text in set(self.cells.flat)}

    def _check_marks(self, numbers: set[str]) -> None:
        """The mark in 1,200 or 1.200 may be for thousands. The column's other numbers tell."""
        commas = {text for text in numbers if "," in text}
        doubtful = set(filter(_THOUSANDS.fullmatch, numbers))
        if not commas or not (doubtful := doubtful if commas <= doubtful else doubtful - commas):
            return
        doubt = f'{self.source} has numbers such as "{min(doubtful)}", whose comma or point may mark thousands'
        if not self.lenient:
            raise UsageError(f"{doubt}. If so, remove those marks. If they are decimal, give --lenient_data")
        misc.warn(f"{doubt}. It is read as decimal")


def _is_list(text: str) -> bool:
    return text[:1] + text[-1:] in ("[]", "()")


def _items(text: str) -> list[str]:
    """Of a list as Python, JSON or NumPy prints it."""
    inside = text[1:-1]
    if "," in inside:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return list(map(str, ast.literal_eval(f"[{inside}]")))
        return [item.strip() for item in inside.split(",")]
    return [single or double or bare for single, double, bare in re.findall(r"'([^']*)'|\"([^\"]*)\"|(\S+)", inside)]
