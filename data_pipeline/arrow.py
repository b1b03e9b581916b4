"""Arrow arrays from Python and back. Paths are bytes, since a file's name need not be UTF-8.

A million names take 40 MB this way, and forked workers share them. Reference counts would copy a list into each.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

PATH, TEXT = pa.large_binary(), pa.large_string()


def paths(names: Iterable[str | None]) -> pa.Array:
    return pa.array((None if name is None else os.fsencode(name) for name in names), PATH)


def texts(values: Iterable[str | None]) -> pa.Array:
    """A byte of a file's name that is not UTF-8 becomes an escape."""
    return pa.array((None if text is None else text.encode(errors="backslashreplace") for text in values), TEXT)


def path_at(array: pa.Array, index: int) -> str:
    return os.fsdecode(array[index].as_py() or b"")


def path_list(array: pa.Array) -> list[str]:
    """A null becomes an empty path."""
    encoding, errors = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()  # `os.fsdecode`, but faster
    return [name.decode(encoding, errors) for part in in_parts(array) for name in to_numpy(part, b"")]


def in_parts(array: pa.Array) -> Iterator[pa.Array]:
    """So that what is made on the way stays small."""
    return (array[start : start + 2**16] for start in range(0, len(array), 2**16))


def joined(*parts: pa.Array | str) -> pa.Array:
    """Paths, each made of these parts end to end."""
    pieces = [pa.scalar(os.fsencode(part), PATH) if isinstance(part, str) else part for part in (*parts, "")]
    return pc.binary_join_element_wise(*pieces)


def without_prefix(array: pa.Array, prefix: str) -> pa.Array:
    """Of paths that all have it."""
    return pc.binary_replace_slice(array, 0, len(os.fsencode(prefix)), b"") if prefix else array


def around_last(mark: str, array: pa.Array, side: int) -> pa.Array:
    """What goes before the last such mark, or with 1, what follows it."""
    parts = (
        pc.list_element(pc.split_pattern(part, mark, max_splits=1, reverse=True), side) for part in in_parts(array)
    )
    return pa.concat_arrays([array[:0], *parts])


def numerals(start: int, stop: int) -> pa.Array:
    return pa.array(np.arange(start, stop)).cast(TEXT).cast(PATH)


def to_numpy(array: pa.Array, null: Any = None) -> np.ndarray:
    return (array if null is None else array.fill_null(null)).to_numpy(zero_copy_only=False)


def positions(values: pa.Array, among: pa.Array) -> np.ndarray:
    """Where each value first stands, or -1."""
    return to_numpy(pc.index_in(values, among, skip_nulls=True), -1).astype(np.int64)


def distinct(array: pa.Array) -> tuple[list[Any], np.ndarray]:
    """The different values, None among them, and each element's place among those."""
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), to_numpy(encoded.indices)


def mapped(array: pa.Array, function: Callable[[Any], str | None]) -> pa.Array:
    """Text, from a function that is called once for each different value."""
    values, places = distinct(array)
    return texts(map(function, values)).take(places)


def unpacked(packed: bytes) -> pa.Array:
    """Paths that each end in a zero byte."""
    return pc.split_pattern(pa.array([packed], PATH), "\0").flatten()[:-1]
