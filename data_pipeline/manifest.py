"""Every data set is one Arrow table, with a row for each image."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_pipeline import arrow
from data_pipeline.stores.store import Store

UNLISTED = "unlisted"  # the split of images that lie among the others, and that a table has no row for


@dataclass(frozen=True)
class LabelInfo:
    headings: tuple[str, ...] = ()  # one for each column, and empty where it has none
    source: str = ""  # such as 'column "species" of train.csv'
    classes: tuple[str, ...] = ()  # where the data itself puts them in an order
    keeps_empty_classes: bool = False


@dataclass(frozen=True)
class Manifest:
    """The table's columns. All from `split` on may be null.

    name           the image's lasting name, the same wherever the data is mounted, as in held_out.txt
    store, row     where its bytes are
    origin, line   where a table lists it. Line 0 is nowhere
    split          train, val, test or `UNLISTED`
    group          such as a patient's id
    mask           the path of its mask, or of the file that its shapes are from
    shapes         its polygons and run lengths. Only data that has some has this column
    label 0, ...   its labels as they are written
    """

    table: pa.Table
    stores: tuple[Store, ...]
    origins: tuple[str, ...] = ("",)  # such as "train.csv, line"
    labels: LabelInfo = field(default_factory=LabelInfo)

    @classmethod
    def of(cls, store: Store, names: pa.Array, rows: np.ndarray | None = None, split: str | None = None) -> "Manifest":
        count = len(names)
        zeros = pa.array(np.zeros(count, np.int32))
        columns = {"name": names, "store": zeros, "row": np.arange(count) if rows is None else rows}
        columns |= {"origin": zeros, "line": zeros, "split": pa.repeat(pa.scalar(split, arrow.TEXT), count)}
        columns |= {"group": pa.nulls(count, arrow.TEXT), "mask": pa.nulls(count, arrow.PATH)}
        return cls(pa.table(columns), (store,))

    @classmethod
    def concat(cls, parts: Sequence["Manifest"]) -> "Manifest":
        """The first one's labels describe them all. A part that lacks them has nulls."""
        if len(parts) == 1:
            return parts[0]
        stores = list({id(store): store for part in parts for store in part.stores}.values())
        places, origins, tables = {id(store): place for place, store in enumerate(stores)}, list[str](), []
        is_text = any(column.type == arrow.TEXT for part in parts for column in part.label_columns)
        for part in parts:
            store = np.array([places[id(each)] for each in part.stores], np.int32)[part.numbers("store")]
            part = part.with_columns(store=store, origin=part.numbers("origin") + len(origins))
            if is_text:
                part = part.with_labels([column.cast(arrow.TEXT) for column in part.label_columns], part.labels)
            origins += part.origins
            tables.append(part.table)
        table = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
        return cls(table, tuple(stores), tuple(origins), parts[0].labels)

    def __len__(self) -> int:
        return self.table.num_rows

    def column(self, name: str) -> pa.Array:
        column = self.table[name]
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def numbers(self, name: str) -> np.ndarray:
        return arrow.to_numpy(self.column(name))

    def has(self, name: str) -> np.ndarray:
        return arrow.to_numpy(self.column(name).is_valid())

    @property
    def has_shapes(self) -> bool:
        return "shapes" in self.table.schema.names

    @property
    def label_columns(self) -> list[pa.Array]:
        return [self.column(f"label {number}") for number in range(len(self.labels.headings))]

    @property
    def splits(self) -> list[str | None]:
        return self.column("split").unique().to_pylist()

    def in_split(self, split: str | None) -> np.ndarray:
        return ~self.has("split") if split is None else arrow.to_numpy(pc.equal(self.column("split"), split), False)

    def in_splits(self, splits: Iterable[str | None]) -> np.ndarray:
        return reduce(np.logical_or, map(self.in_split, splits), np.zeros(len(self), bool))

    def with_columns(self, **columns: pa.Array | np.ndarray) -> "Manifest":
        return replace(self, table=pa.table(dict(zip(self.table.column_names, self.table, strict=True)) | columns))

    def with_split(self, split: str | None) -> "Manifest":
        return self.with_columns(split=pa.repeat(pa.scalar(split, arrow.TEXT), len(self)))

    def with_labels(self, columns: Sequence[pa.Array], info: LabelInfo) -> "Manifest":
        labelled = self.with_columns(**{f"label {number}": column for number, column in enumerate(columns)})
        return replace(labelled, labels=info)

    def take(self, entries: np.ndarray) -> "Manifest":
        return replace(self, table=self.table.take(entries))

    def location(self, entry: int) -> tuple[Store, int]:
        return self.stores[self.table["store"][entry].as_py()], self.table["row"][entry].as_py()

    def describe(self, entry: int) -> str:
        """The file's path, or whatever else lets a person find the image."""
        store, row = self.location(entry)
        return store.name(row)

    def place(self, entry: int) -> str:
        """Where its labels are written."""
        line = self.table["line"][entry].as_py()
        return f"{self.origins[self.table['origin'][entry].as_py()]} {line}" if line else self.describe(entry)


@dataclass(frozen=True, eq=False)
class Column:
    """One that a reader offers. Only those that are chosen are loaded."""

    heading: str
    load: Callable[[], pa.Array]  # text, or an array's numbers
    sample: Sequence[str] = ()  # its first cells
    number: int = 0  # from 1, in a table
    has_header: bool = False  # whether the table has, though this column may have no heading
    classes: tuple[str, ...] = ()
    numbers_classes: bool = False  # so that a cell is a place in `classes`, and -1 no label
    keeps_empty_classes: bool = False
    fault: Callable[[], str] = str  # why its cells cannot be trusted, if they cannot

    def __str__(self) -> str:
        return f'"{self.heading or self.number}"'


@dataclass(frozen=True)
class Listing:
    """What a reader finds in one table, array or folder: its images, and the columns that go with them."""

    manifest: Manifest
    where: str
    columns: Sequence[Column] = ()
    labels: Sequence[Column] | None = None  # where the format keeps them. In a table, they are among `columns`
    label_source: str = ""
    folder: Path | None = None  # where a list of the masks' classes may lie
