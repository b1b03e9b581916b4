"""classes.txt: a line for each class, with its name and perhaps its number or its colour."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_pipeline import arrow
from data_pipeline.labels.values import class_name
from data_pipeline.manifest import Listing
from data_pipeline.names import split_named, words
from data_pipeline.segmentation.stored import MAX_CLASSES, Colour
from util.errors import UsageError
from util.text import decode

_FILES = ("classes.txt", "_classes.csv")  # the second is Roboflow's
_MAX_BYTES = 1 << 20
_MAX_FOLDERS = 32  # of masks, in and above which the file is looked for
_GAP = r"""[\s,;:|=()\[\]"']"""
_RGB = rf"(?P<colour>\d+{_GAP}+\d+{_GAP}+\d+|#[\da-fA-F]{{6}})"
_FORMS = [
    re.compile(form)
    for form in (
        rf"(?:(?P<number>\d+)\.?{_GAP}+)?(?P<name>.*?[^\W\d].*?){_GAP}+{_RGB}{_GAP}*",
        rf"{_GAP}*{_RGB}{_GAP}+(?P<name>.+)",
        rf"(?P<number>\d+)\.?{_GAP}+(?:- )?(?P<name>.*[^\W\d].*)",
        rf"(?P<name>.*[^\W\d].*?){_GAP}+(?P<last>\d+){_GAP}*",
        r"(?P<name>.+)",
    )
]
_HEADINGS = {
    *("name", "names", "class", "classes", "label", "labels", "id", "index", "value", "pixel"),
    *("r", "g", "b", "rgb", "red", "green", "blue", "colour", "color"),
}
_TITLES = {"classes", "labels", "legend", "categories"}


@dataclass(frozen=True)
class Legend:
    """Each tuple is by class number."""

    names: tuple[str, ...]
    colours: tuple[Colour | None, ...] = ()
    source: str = ""
    is_numbered_by_order: bool = False  # of plain lines, the first of which may be a title


class _Entry(NamedTuple):
    place: str
    text: str
    name: str
    number: int | None
    last: int | None  # a number after the name, which may be part of it
    colour: Colour | None


def legend_files(listings: Sequence[Listing]) -> list[Path]:
    folders: dict[Path, Path] = {}
    for folder in (folder for listing in listings for folder in _folders(listing)):
        folders.setdefault(folder.resolve(), folder)
    listed = ((folder, name) for folder in folders.values() for name in os.listdir(folder))  # noqa: PTH208 (for speed)
    return [folder / name for folder, name in listed if name.lower() in _FILES]


def _folders(listing: Listing) -> list[Path]:
    """The data's own, and those from the masks' up to the one that holds the images too."""
    masks = listing.manifest.column("mask").drop_null()
    if listing.folder is None or not len(masks):
        return []
    few = arrow.path_list(masks.take(np.unique(np.linspace(0, len(masks) - 1, _MAX_FOLDERS).astype(int))))
    top = Path(os.path.commonpath([os.path.abspath(path) for path in (*few, listing.manifest.describe(0))]))  # noqa: PTH100
    above = [parent for path in few for parent in Path(path).absolute().parents if parent.is_relative_to(top)]
    return [
        listing.folder,
        *above,
        *(each.parent for each in (top, listing.folder.resolve()) if split_named(each.name)),
    ]


def find_legend(listings: Sequence[Listing], ignore_index: int | None) -> Legend | None:
    """The one that the data has, in one copy or several."""
    legends = [_read(file, ignore_index) for file in legend_files(listings)]
    for other in legends[1:]:
        if (other.names, other.colours) != (legends[0].names, legends[0].colours):
            raise UsageError(f"{legends[0].source} and {other.source} list different classes: keep one of them")
    return legends[0] if legends else None


def _read(file: Path, ignore_index: int | None) -> Legend:
    if file.stat().st_size > _MAX_BYTES:
        raise UsageError(f"{file} is larger than the limit of {_MAX_BYTES >> 20} MiB")
    lines = enumerate((line.strip(" \t,;") for line in decode(file.read_bytes(), file).splitlines()), 1)
    entries = [_entry(f"{file}, line {n}", line) for n, line in lines if line and not re.match(r"#(\W|$)", line)]
    while entries and _is_heading(entries[0], entries[-1]):
        del entries[0]
    if not entries:
        raise UsageError(f"{file} lists no classes")
    if all(entry.last is not None for entry in entries) and len({entry.name for entry in entries}) == len(entries):
        entries = [entry._replace(number=entry.last) for entry in entries]
    else:  # as in "zone 1" and "zone 2"
        entries = [entry if entry.last is None else entry._replace(name=_plain(entry.text)) for entry in entries]
    if any(entry.colour for entry in entries) and (odd := [entry for entry in entries if not entry.colour]):
        raise UsageError(f'{odd[0].place} has no colour, as other lines do. Write "name R G B", or remove it')
    if numbered := [entry for entry in entries if entry.number is not None]:
        if odd := [entry for entry in entries if entry.number is None]:
            raise UsageError(
                f"{numbered[0].place} begins with a number, and {odd[0].place} does not. Number all or none"
            )
    else:
        entries = [entry._replace(number=number) for number, entry in enumerate(entries)]
    is_plain = not (numbered or entries[0].colour)
    return replace(_by_number(entries, file, ignore_index), is_numbered_by_order=is_plain)


def _entry(place: str, line: str) -> _Entry:
    if len(line) > 200:
        raise UsageError(f"{place} is longer than the limit of 200 characters. Give each class a line")
    parts = next(filter(None, (form.fullmatch(line) for form in _FORMS))).groupdict()
    colour = None
    if text := parts.get("colour"):
        red, green, blue = bytes.fromhex(text[1:]) if text[0] == "#" else map(int, re.findall(r"\d+", text))
        if max(colour := (red, green, blue)) > 255:
            raise UsageError(f"{place}: a colour is three numbers from 0 to 255")
    number, last = (int(parts[key]) if parts.get(key) else None for key in ("number", "last"))
    return _Entry(place, line, _plain(parts["name"]), number, last, colour)


def _plain(name: str) -> str:
    return class_name(name.strip(" \t\"'"))


def _is_heading(entry: _Entry, final: _Entry) -> bool:
    if entry.colour or entry.number is not None:
        return False
    said, others_say_more = words(entry.text), final.colour or final.number is not None
    is_header = _HEADINGS.issuperset(said) and entry.last is None and (others_say_more or "name" in said)
    return bool(is_header or entry.text[0] == "#" or entry.text[-1] == ":" or _TITLES.intersection(said))


def _by_number(entries: list[_Entry], file: Path, ignore_index: int | None) -> Legend:
    numbered: dict[int, _Entry] = {}
    earlier: dict[object, _Entry] = {}
    for entry in entries:
        assert entry.number is not None
        for what, value in (("name", entry.name), ("number", entry.number), ("colour", entry.colour)):
            if value is not None and (first := earlier.setdefault(value, entry)) is not entry:
                raise UsageError(f"{entry.place} has the same {what} as {first.place}. Each class needs its own")
        numbered[entry.number] = entry
    if max(numbered) >= MAX_CLASSES and (max(numbered) != ignore_index or entries[0].colour):
        raise UsageError(f"{file} has the class number {max(numbered):,}, and the limit is {MAX_CLASSES:,} classes")
    has_colours, void = entries[0].colour is not None, 255 if ignore_index is None else ignore_index
    if sorted(numbered) == [0, 255] and ignore_index != 255:
        numbered[1] = numbered.pop(255)
    elif not has_colours and max(numbered) == void >= len(numbered):
        del numbered[void]  # a line for the unlabelled pixels, far above the classes
    found = [numbered.get(number) for number in range(max(numbered, default=0) + 1)]
    names = tuple(entry.name if entry else f"unlisted {number}" for number, entry in enumerate(found))
    return Legend(names, tuple(entry and entry.colour for entry in found) if has_colours else (), str(file))
