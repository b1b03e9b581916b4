"""The one join: an entry of a table is the file whose path ends with it, with or without the suffix."""

import os
import posixpath
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_pipeline import arrow
from data_pipeline.decoding.images import SUFFIXES
from data_pipeline.names import HELD_OUT, IMAGE_WORDS, is_litter, names_masks, split_mentioned, split_named, words
from data_pipeline.readers.inventory import absolute_folder

_FEW = 10_000  # entries, for which it pays to pick out the files by their last names first
_COLUMNS = ("path", "rival", "base", "name")
_IS_IMAGE = rf"(?i)\.({'|'.join(suffix[1:] for suffix in SUFFIXES)})$"


@dataclass(frozen=True)
class Candidates:
    paths: pa.Array  # absolute
    ids: pa.Array | None = None  # the same paths, with a pattern's {id} as their last name
    spelt: pa.Array | None = None  # what entries are compared with, if not `paths`


@dataclass(frozen=True)
class Asker:
    """The table whose entries are looked for."""

    folder: Path
    stem: str = ""
    split: str | None = None  # of all its rows, by its name
    row_split: str | None = None  # of these rows, by a column
    wants_masks: bool = False


def is_image(paths: pa.Array) -> np.ndarray:
    return arrow.to_numpy(pc.match_substring_regex(paths, _IS_IMAGE), False)


class Finder:
    """`candidates` are the data's images, which are listed only if need be. Unless `only_those`, any file will do."""

    def __init__(self, candidates: Callable[[], Candidates] | None, only_those: bool = False) -> None:
        self.candidates, self.only_those = candidates, only_those
        self._listings: dict[str, pa.Array] = {}

    def find(self, entries: pa.Array, asker: Asker, searches: bool = True) -> pa.Table:
        """A row for each entry, which is null where nothing fits.

        `path` is the file, and `rival` another that fits as well, or the same. `base` and `name` make up the path, and
        `name` is the entry as it is written, with the suffix. Unless it `searches`, entries are plain paths.
        """
        entries = pc.replace_substring(entries.cast(arrow.PATH), "\\", "/")
        left, parts = np.flatnonzero(arrow.to_numpy(pc.binary_length(entries), 0)), list[pa.Table]()
        found = np.full(len(entries), -1)
        for attempt in self._attempts(asker, searches):
            if len(left):
                places, part = attempt(entries if len(left) == len(entries) else entries.take(left))
                found[left[places]] = sum(map(len, parts)) + np.arange(len(places))
                left = np.delete(left, places)
                parts.append(part)
        table = pa.concat_tables(parts) if parts else pa.table(dict.fromkeys(_COLUMNS, arrow.paths([])))
        is_whole = np.array_equal(found, np.arange(len(found)))
        return table if is_whole else table.take(pa.array(found, mask=found < 0))

    def _attempts(self, asker: Asker, searches: bool) -> Iterator[Callable[[pa.Array], tuple[np.ndarray, pa.Table]]]:
        own, candidates = absolute_folder(asker.folder), self.candidates
        yield lambda entries: self._from(own, entries)
        if candidates and (searches or self.only_those):
            yield lambda entries: _joined(entries, _plain(entries, own), candidates(), _ranking(asker, own))
        yield lambda entries: self._from(absolute_folder("."), entries)
        yield lambda entries: self._from(own, _without_old_name(entries, own))
        if candidates and searches:
            yield lambda entries: self._in_any_spelling(entries, asker, own)

    @cached_property
    def _folded_candidates(self) -> Candidates:
        assert self.candidates is not None
        return Candidates(paths := self.candidates().paths, spelt=_folded(paths))

    def _in_any_spelling(self, entries: pa.Array, asker: Asker, own: str) -> tuple[np.ndarray, pa.Table]:
        """As the disk that the table was written on may have found them: in any letter case and Unicode form."""
        rank = _ranking(asker, arrow.path_at(_folded(arrow.paths([own])), 0))
        places, found = _joined(entries, _folded(_plain(entries, own)), self._folded_candidates, rank)
        paths = arrow.path_list(found["path"].combine_chunks())
        bases = arrow.paths(own if path.startswith(own) else "" for path in paths)
        names = arrow.paths(path.removeprefix(own) for path in paths)
        return places, pa.table([found["path"], found["rival"], bases, names], _COLUMNS)

    def _from(self, folder: str, entries: pa.Array) -> tuple[np.ndarray, pa.Table]:
        """Entries as paths that start at this folder, or at the root."""
        plain = _plain(entries, folder)
        files = self.candidates() if self.candidates and self.only_those else self._named(folder, plain)
        return _joined(entries, plain, files, lambda base: (0,) if base in (folder, "/") else None, folder)

    def _named(self, start: str, entries: pa.Array) -> Candidates:
        """The files of the folders that the entries name. Asking for a million one by one takes too long."""
        names = arrow.path_list(pc.replace_substring_regex(entries, "[^/]*$", "", max_replacements=1).unique())
        folders = {name if name.startswith("/") else start + name for name in names}
        for folder in folders - self._listings.keys():
            try:
                with os.scandir(os.fsencode(folder)) as listed:
                    files = pa.array((each.name for each in listed if each.is_file()), arrow.PATH)
                self._listings[folder] = arrow.joined(folder, files)
            except (OSError, ValueError):
                self._listings[folder] = arrow.paths([])
        listings = [self._listings[folder] for folder in sorted(folders)]
        return Candidates(listings[0] if len(listings) == 1 else pa.concat_arrays(listings))

    def images_beside(self, paths: pa.Array) -> int:
        """How many more images lie in the folders of these."""
        listed = self._named("", paths).paths
        others = listed.filter(is_image(listed) & (arrow.positions(listed, paths) < 0))
        return sum(not is_litter(path.rpartition("/")[2]) for path in arrow.path_list(others))


def _plain(entries: pa.Array, folder: str) -> pa.Array:
    """Without . and .. in them. One that leads out of the folder becomes absolute."""
    is_odd = pc.match_substring_regex(entries, r"(^|/)\.\.?/|.//")
    is_odd = pc.or_(is_odd, pc.ends_with(entries, "/"))
    odd = map(posixpath.normpath, arrow.path_list(entries.filter(is_odd)))
    mended = arrow.paths(posixpath.normpath(folder + path) if path.startswith("../") else path for path in odd)
    return pc.replace_with_mask(entries, is_odd, mended) if len(mended) else entries


def _folded(paths: pa.Array) -> pa.Array:
    is_plain = pc.string_is_ascii(texts := paths.view(arrow.TEXT))
    others = (unicodedata.normalize("NFC", path).lower() for path in arrow.path_list(paths.filter(pc.invert(is_plain))))
    return pc.replace_with_mask(pc.ascii_lower(texts).view(arrow.PATH), pc.invert(is_plain), arrow.paths(others))


def _without_old_name(entries: pa.Array, folder: str) -> pa.Array:
    """Paths may begin with the data's own folder, under the name that it was published with."""
    firsts = pc.replace_substring_regex(entries, "(?s)/.*", "", max_replacements=1)
    gone = [name for name in arrow.path_list(firsts.unique()) if name and not os.path.exists(folder + name)]  # noqa: PTH110
    is_gone = pc.is_in(firsts, arrow.paths(name for name in gone if not split_named(name)))
    shorter = pc.replace_substring_regex(entries, "^[^/]*/", "", max_replacements=1)
    return pc.if_else(pc.and_(is_gone, pc.match_substring(shorter, "/")), shorter, pa.scalar(b"", arrow.PATH))


Rank = Callable[[str], tuple[int, ...] | None]  # of the folder that an entry would start from; None rules it out


def _ranking(asker: Asker, own: str) -> Rank:
    def rank(base: str) -> tuple[int, ...] | None:
        inside = base[len(os.path.commonprefix([base, own]).rpartition("/")[0]) :]  # noqa: RUF071
        split, said = split_mentioned(inside), set(words(inside))
        if asker.split and split in HELD_OUT and split != asker.split and not {asker.split, split} <= {*HELD_OUT}:
            return None  # another split may hold other images under the same names
        wanted = asker.row_split or asker.split or "train"
        return (
            names_masks(inside) != asker.wants_masks,
            not base.startswith(own),
            (wanted, None).index(split) if split in (wanted, None) else 2 + (split != "train"),
            not said & {*IMAGE_WORDS, *words(asker.stem)},
        )

    return rank


def _joined(
    entries: pa.Array, plain: pa.Array, files: Candidates, rank: Rank, start: str = ""
) -> tuple[np.ndarray, pa.Table]:
    """The entries that fit a file, and their rows."""
    wanted = pc.replace_substring_regex(plain, "^/", "") if pc.any(pc.starts_with(plain, "/")).as_py() else plain
    entry, file, is_stem, bases = endings(wanted, files)
    folders, base = arrow.distinct(bases)
    ranks = [rank(os.fsdecode(folder) + "/") for folder in folders]
    order = {each: place for place, each in enumerate(sorted({each for each in ranks if each is not None}))}
    scores = np.array([-1 if each is None else 2 * order[each] for each in ranks], np.int64)[base]
    pairs = np.flatnonzero(scores >= 0)
    scores = scores + is_stem
    best = pairs[_are_best(entry[pairs], scores[pairs])]
    # A folder that mostly loses holds other files under the same names, so it cannot fill in for a missing one.
    won, tried = (np.bincount(base[each], minlength=len(folders)) for each in (best, pairs))
    lost = tried - np.bincount(base[pairs[_are_best(entry[pairs], scores[pairs] // 2)]], minlength=len(folders))
    best = best[(lost < won)[base[best]] | (lost == 0)[base[best]]]
    first, last = np.full((2, len(entries)), -1)
    first[entry[best[::-1]]], last[entry[best]] = best[::-1], best
    same = arrow.positions(wanted, wanted)  # `endings` knows only the first of equal entries
    places = np.flatnonzero(first[same] >= 0)
    first, last = first[same[places]], last[same[places]]
    paths = files.paths.take(file[first])
    rivals = paths if np.array_equal(first, last) else files.paths.take(file[last])
    names, based = entries.take(places), arrow.joined(bases.take(first), "/")
    if is_stem[first].any():
        suffixes = arrow.around_last(".", arrow.joined(".", paths), 1)
        names = pc.if_else(is_stem[first], arrow.joined(names, ".", suffixes), names)
    if start:  # an absolute name has no base
        based = pc.if_else(pc.starts_with(names, "/"), *(pa.scalar(os.fsencode(b), arrow.PATH) for b in ("", start)))
    else:
        names = pc.replace_substring_regex(names, "^/", "")
    return places, pa.table(dict(zip(_COLUMNS, (paths, rivals, based, names), strict=True)))


def _are_best(entry: np.ndarray, scores: np.ndarray) -> np.ndarray:
    least = np.full(entry.max(initial=0) + 1, np.iinfo(np.int64).max)
    np.minimum.at(least, entry, scores)
    return scores == least[entry]


def endings(entries: pa.Array, files: Candidates) -> tuple[np.ndarray, np.ndarray, np.ndarray, pa.Array]:
    """For each file that ends with an entry: the entry, the file, whether it adds a suffix, and what goes before."""
    depths, found = arrow.to_numpy(pc.count_substring(entries, "/")), []
    for paths, stems_too in ((files.paths if files.spelt is None else files.spelt, True), (files.ids, False)):
        if paths is None:
            continue
        kept = np.arange(len(paths))
        if len(entries) < _FEW < len(paths):
            wanted, names = _cut(entries, 0)[1], _cut(paths, 0)[1]
            kept = np.flatnonzero((arrow.positions(names, wanted) >= 0) | (arrow.positions(_stems(names), wanted) >= 0))
            paths = paths.take(kept)
        for depth in np.unique(depths).tolist():
            asked = np.flatnonzero(depths == depth)
            (bases, tails), wanted = _cut(paths, depth), entries.take(asked)
            forms = [(tails, not stems_too)]
            if stems_too:
                forms.append((pc.if_else(is_image(tails), _stems(tails), None), True))
            for form, adds in forms:
                hits = np.flatnonzero((places := arrow.positions(form, wanted)) >= 0)
                found.append((asked[places[hits]], kept[hits], np.full(len(hits), adds), bases.take(hits)))
    entry, file, is_stem, bases = zip(*found, strict=True)
    return np.concatenate(entry), np.concatenate(file), np.concatenate(is_stem), pa.concat_arrays(bases)


def _cut(paths: pa.Array, depth: int) -> tuple[pa.Array, pa.Array]:
    """What goes before the last name and `depth` folders above it, and those."""
    bases, tails = [paths[:0]], [paths[:0]]
    for part in arrow.in_parts(paths):
        names = pc.split_pattern(arrow.joined("/", part), "/", max_splits=depth + 1, reverse=True)
        bases.append(arrow.without_prefix(pc.list_element(names, 0), "/"))
        tails.append(pc.binary_join(pc.list_slice(names, 1), pa.scalar(b"/", arrow.PATH)))
    return pa.concat_arrays(bases), pa.concat_arrays(tails)


def _stems(paths: pa.Array) -> pa.Array:
    return arrow.around_last(".", paths, 0)
