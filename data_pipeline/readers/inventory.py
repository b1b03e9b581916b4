"""One pass over a folder, which every question about it then consults. It knows what became of each file."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_pipeline import arrow
from data_pipeline.decoding.images import SUFFIXES
from data_pipeline.names import is_litter, some
from data_pipeline.purpose import Account
from data_pipeline.readers.own_files import is_run_folder, own_files
from util.errors import UsageError

TABLES = (".csv", ".tsv", ".jsonl", ".txt")
PARQUET = (".parquet",)
ARRAYS = (".npy", ".npz")
SHARDS = (".tar",)
COMPRESSED_SHARDS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
ARCHIVES = (*COMPRESSED_SHARDS, ".zip")
SPREADSHEETS = (".xlsx", ".xls", ".ods")
_NAMED_SUFFIXES = 5  # in the count of files that are not images


def has_suffix(file: Path | str, suffixes: tuple[str, ...]) -> bool:
    return str(file).lower().endswith(suffixes)


@dataclass
class Folder:
    path: str  # from the root, with a final slash; empty for the root
    loose: int = 0  # its own images
    total: int = 0  # with those of all folders below
    children: list["Folder"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path[:-1].rpartition("/")[2]

    @property
    def filled(self) -> list["Folder"]:
        """The subfolders that hold an image at any depth."""
        return [child for child in self.children if child.total]

    def walk(self) -> Iterator["Folder"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Inventory:
    """The files below `root`, by number: a folder's own, sorted, and then its subfolders'. Links are followed."""

    def __init__(self, root: Path) -> None:
        self.root, self.folders = root, list[str]()
        self._litter, self._empty, self._circles = Counter[str](), list[str](), 0
        self._own = list[str]()  # files and folders that runs and tools wrote
        suffixes: dict[str, int] = {}
        chunks, suffix_of, counts = [], list[int](), []
        try:
            for folder, names in self._walk("", ()):
                self.folders.append(folder)
                counts.append(len(names))
                chunks.append(os.fsencode("".join(f"{folder}{name}\0" for name in names)))
                suffix_of += (suffixes.setdefault(_suffix(name), len(suffixes)) for name in names)
        except OSError as error:
            raise UsageError(f"cannot list {error.filename}: {error.strerror}") from error
        self.paths, self.suffixes = arrow.unpacked(b"".join(chunks)), list(suffixes)
        self.suffix_of = np.array(suffix_of, np.int32)
        self.folder_of = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        self.folder_numbers = {folder: number for number, folder in enumerate(self.folders)}
        self.is_image = self.with_suffix(SUFFIXES)
        self.is_free = np.ones(len(suffix_of), bool)  # neither used nor left out for a reason yet
        self._left_out = Counter[str]()

    def _walk(self, folder: str, ancestors: tuple[int, ...]) -> Iterator[tuple[str, list[str]]]:
        path = os.path.join(self.root, folder)  # noqa: PTH118 (there may be a million)
        status, names, subfolders = os.stat(path), list[str](), list[str]()  # noqa: PTH116
        if (identity := hash((status.st_dev, status.st_ino or os.path.realpath(path)))) in ancestors:
            self._circles += 1
            return
        with os.scandir(path) as entries:
            for entry in entries:
                if is_litter(entry.name):
                    self._litter["._*" if entry.name.startswith("._") else entry.name] += 1
                else:
                    (subfolders if entry.is_dir() else names).append(entry.name)
        if folder and not (names or subfolders):
            self._empty.append(folder)
        if folder and is_run_folder(path, names):
            self._own.append(folder)
            return
        if names and (own := own_files(self.root, folder, names)):
            self._own += [folder + name for name in sorted(own)]
            names = [name for name in names if name not in own]
        yield folder, sorted(names)
        for name in sorted(subfolders):
            yield from self._walk(f"{folder}{name}/", (*ancestors, identity))

    def with_suffix(self, suffixes: tuple[str, ...]) -> np.ndarray:
        return np.array([suffix in suffixes for suffix in self.suffixes], bool)[self.suffix_of]

    def path(self, file: int) -> str:
        return arrow.path_at(self.paths, file)

    def find(self, suffixes: tuple[str, ...]) -> list[Path]:
        last = tuple(map(_suffix, suffixes))
        found = arrow.path_list(self.paths.filter(self.with_suffix(last)))
        return [self.root / path for path in found if has_suffix(path, suffixes)]

    def absolute(self, files: np.ndarray) -> pa.Array:
        return arrow.joined(absolute_folder(self.root), self.paths.take(files))

    def tree(self, is_counted: np.ndarray) -> Folder:
        counts = np.bincount(self.folder_of[is_counted], minlength=len(self.folders)).tolist()
        folders = {path: Folder(path, count, count) for path, count in zip(self.folders, counts, strict=True)}
        for path in reversed(self.folders[1:]):
            parent = folders[path[: path.rfind("/", 0, -1) + 1]]
            parent.children.append(folders[path])
            parent.total += folders[path].total
        for folder in folders.values():
            folder.children.reverse()
        return folders[""]

    def use(self, files: np.ndarray) -> None:
        self.is_free[files] = False

    def use_paths(self, paths: pa.Array) -> None:
        """Absolute ones, which may lie elsewhere."""
        free = np.flatnonzero(self.is_free)
        self.use(free[arrow.positions(self.absolute(free), paths) >= 0])

    def use_files(self, files: list[Path]) -> None:
        self.use_paths(arrow.paths(absolute_folder(file.parent) + file.name for file in files))

    def leave_out(self, files: np.ndarray, reason: str) -> None:
        self._left_out[reason] += int(self.is_free[files].sum())
        self.use(files)

    def settle(self, account: Account) -> None:
        """Counts each file that was not used under a reason."""
        for reason, count in self._left_out.items():
            account.leave_out(reason, count)
        if len(images := np.flatnonzero(self.is_free & self.is_image)):
            account.leave_out(f"images outside the layout, such as {self.root / self.path(images[0])}", len(images))
        others = Counter(self.suffix_of[self.is_free & ~self.is_image].tolist())
        for suffix, count in others.most_common(_NAMED_SUFFIXES):
            first = int(np.argmax(self.is_free & (self.suffix_of == suffix)))
            account.leave_out(f"files of another kind, such as {self.root / self.path(first)}", count)
            del others[suffix]
        account.leave_out("files of yet other kinds", others.total())
        account.leave_out(f"hidden or the system's: {some(sorted(self._litter))}", self._litter.total())
        account.leave_out(f"written by a run or a tool: {some(self._own, 3)}", len(self._own))
        if self._empty:
            account.note(f"empty folder(s) in {self.root}: {some(self._empty)}")
        account.leave_out("links to a folder that contains them", self._circles)


def absolute_folder(folder: Path | str) -> str:
    """With a final slash. Links stay as they are."""
    return os.path.abspath(folder).replace(os.sep, "/").rstrip("/") + "/"  # noqa: PTH100


def _suffix(name: str) -> str:
    return name[dot:].lower() if (dot := name.rfind(".")) >= 0 else ""
