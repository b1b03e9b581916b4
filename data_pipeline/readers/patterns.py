"""Patterns for the paths below a folder, such as `{split}/{label}/*.jpg`."""

import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from braceexpand import UnbalancedBracesError, braceexpand  # type: ignore[attr-defined]

from data_pipeline import arrow
from data_pipeline.names import SPLIT_NAME
from data_pipeline.readers.inventory import Inventory
from util.errors import UsageError, did_you_mean

FIELDS = ("id", "split", "label", "group", "band")
_MAX_FILES, _MAX_ALTERNATIVES = 1_000_000, 1000
_TOKEN = re.compile(r"(\*\*/|\*\*|\*|\?|\{[^{}]*\})")
_WILDCARDS = {"**/": "(?:[^/]+/)*?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_ANY_NAME = re.compile(r"(.*/)?\*\*?(\.[^./*?{]+)?")  # a pattern that asks only for a folder and a suffix


@dataclass(frozen=True)
class Matches:
    files: np.ndarray  # their numbers in the inventory, in order
    fields: dict[str, np.ndarray]  # for each file, the text that stands for each field, or None

    def __len__(self) -> int:
        return len(self.files)

    def take(self, places: np.ndarray) -> "Matches":
        return Matches(self.files[places], {name: values[places] for name, values in self.fields.items()})


class Pattern:
    """Letter case does not count. Of the alternatives in `{a,b}`, the first that fits a path is taken."""

    def __init__(self, text: str, flag: str = "--images") -> None:
        self.text, self._flag = text, flag
        plain = unicodedata.normalize("NFC", text).replace("\\", "/")
        try:
            alternatives = _expanded(plain, _MAX_ALTERNATIVES)
        except UnbalancedBracesError:
            raise UsageError(f"{flag} {text} has a {{ or a }} too many") from None
        self.alternatives = [each.removeprefix("./") for each in dict.fromkeys(alternatives)]
        self._regexes = list(map(self._compiled, self.alternatives))
        self.fields = [name for name in FIELDS if any(name in regex.groupindex for regex in self._regexes)]

    def _compiled(self, alternative: str) -> re.Pattern[str]:
        if alternative.startswith(("/", "~/", "../")):
            raise UsageError(
                f"{self._flag} {self.text} is a pattern below --data_path, so leave out what is above that"
            )
        parts, seen = [], set[str]()
        for token in _TOKEN.split(alternative):
            if not token.startswith("{"):
                parts.append(_WILDCARDS.get(token) or re.escape(token))
            elif (name := token[1:-1].lower()) not in FIELDS:
                known = [f"{{{field}}}" for field in FIELDS]
                hint = did_you_mean(token, known)
                raise UsageError(f"{self._flag} has {token}, which is not one of {', '.join(known)}.{hint}")
            else:
                parts.append(
                    f"(?P={name})" if name in seen else f"(?P<{name}>{SPLIT_NAME if name == 'split' else '[^/]+'})"
                )
                seen.add(name)
        return re.compile("".join(parts), re.IGNORECASE | re.DOTALL)

    def match(self, path: str) -> re.Match[str] | None:
        path = unicodedata.normalize("NFC", path)
        for regex in self._regexes:
            if match := regex.fullmatch(path):
                return match
        return None

    def alternative_of(self, match: re.Match[str]) -> str:
        return self.alternatives[self._regexes.index(match.re)]

    def select(self, inventory: Inventory, is_candidate: np.ndarray) -> Matches:
        if all(map(_ANY_NAME.fullmatch, self.alternatives)):  # so one file speaks for the others that are like it
            files = np.flatnonzero(is_candidate)
            kinds = inventory.folder_of[files].astype(np.int64) * len(inventory.suffixes) + inventory.suffix_of[files]
            _, tried, like = np.unique(kinds, return_index=True, return_inverse=True)
        else:
            files = np.flatnonzero(is_candidate & self._may_match(inventory))
            tried = like = np.arange(len(files))
        fits, fields = np.zeros(len(tried), bool), {name: np.full(len(tried), None, object) for name in self.fields}
        for start in range(0, len(tried), 2**16):
            paths = arrow.path_list(inventory.paths.take(files[tried[start : start + 2**16]]))
            for place, match in enumerate(map(self.match, paths), start):
                if match:
                    fits[place] = True
                    for name, text in match.groupdict().items():
                        fields[name][place] = text
        kept = fits[like]
        return Matches(files[kept], {name: values[like[kept]] for name, values in fields.items()})

    def _may_match(self, inventory: Inventory) -> np.ndarray:
        """A quick test by the plain parts alone, which spares most files of a large folder the exact one."""
        pieces = (re.split(r"[^\w/.-]+", _TOKEN.sub(" ", each), flags=re.ASCII) for each in self.alternatives)
        rough = "|".join(".*".join(piece.replace(".", r"\.") for piece in each) for each in pieces)
        return arrow.to_numpy(pc.match_substring_regex(inventory.paths, f"(?si)^(?:{rough})$"))

    def leading_folders(self) -> int:
        """How many folders all of its paths begin with."""
        split = [each.split("/")[:-1] for each in self.alternatives]
        depth = 0
        for names in zip(*split, strict=False):
            if len(set(names)) > 1 or re.search(r"[*{]", names[0]):
                break
            depth += 1
        return depth


def literal(text: str) -> str:
    """A pattern for this text."""
    return re.sub(r"[*{},\\]", "?", text)


def any_of(alternatives: list[str]) -> str:
    alternatives = list(dict.fromkeys(alternatives))
    return alternatives[0] if len(alternatives) == 1 else f"{{{','.join(alternatives)}}}"


def expand_braces(pattern: Path) -> list[Path]:
    """Nothing if it is no pattern."""
    if (names := expand_names(str(pattern))) == [str(pattern)]:
        return []
    for file in (files := list(map(Path, names))):
        if not file.is_file():
            raise UsageError(f"{pattern} includes {file}, which does not exist or is not a file")
    return files


def expand_names(pattern: str) -> list[str]:
    """WebDataset's way to name files: train-{000..127}.tar, or {train,val}-{0..3}.tar."""
    try:
        names = _expanded(pattern, _MAX_FILES)
    except UnbalancedBracesError:
        return [pattern]
    if repeated := [name for name, count in Counter(map(os.path.normpath, names)).items() if count > 1]:
        raise UsageError(f"{pattern} includes {os.path.basename(repeated[0])} twice")  # noqa: PTH119
    return names


def _expanded(text: str, limit: int) -> list[str]:
    ranges = re.findall(r"\{-?(\d+)\.\.-?(\d+)", text)
    is_short = sum(abs(int(last) - int(first)) for first, last in ranges) <= limit
    if not is_short or len(names := list(islice(braceexpand(text, escape=False), limit + 1))) > limit:
        raise UsageError(f"{text} counts past the limit of {limit:,} alternatives")
    return names
