"""One pass over a folder tree, which every question about its layout then consults."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from data_pipeline.images import SUFFIXES
from data_pipeline.sources.labels import some
from util.errors import UsageError

TABLES = (".csv", ".tsv", ".jsonl", ".txt")
PARQUET = (".parquet",)
ARRAYS = (".npy", ".npz")
SHARDS = (".tar",)
ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
_LITTER = {
    *("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "$recycle.bin"),
    *("system volume information", "lost+found", "@eadir", "#recycle", "@recycle", "@__thumb"),
}


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER


def has_suffix(file: Path, suffixes: tuple[str, ...]) -> bool:
    return file.name.lower().endswith(suffixes)


def _is_sidecar(name: str) -> bool:
    """A caption or the boxes of one image, of which there may be millions, as against a list such as train.txt."""
    return name.endswith(".txt") and re.search(r"\d", name) is not None


@dataclass
class Folder:
    path: Path
    packed_images: str = ""  # the sorted names of its own images, in one string to keep a million of them small
    loose: int = 0  # how many those are
    total: int = 0  # with the images of all folders below
    data_files: list[Path] = field(default_factory=list)  # tables, arrays, shards and archives
    children: list["Folder"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def filled(self) -> list["Folder"]:
        """The subfolders that hold an image at any depth."""
        return [child for child in self.children if child.total]

    def walk(self) -> Iterator["Folder"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def images(self, root: Path) -> Iterator[str]:
        """Every image in or below this folder, relative to `root`."""
        for folder in self.walk():
            if folder.loose:
                prefix = "" if folder.path == root else f"{folder.path.relative_to(root)}{os.sep}"
                yield from (prefix + name for name in folder.packed_images.split("\0"))

    def find(self, suffixes: tuple[str, ...]) -> list[Path]:
        return [file for folder in self.walk() for file in folder.data_files if has_suffix(file, suffixes)]


def scan(root: Path, notes: list[str]) -> Folder:
    """Lists `root`, following links, and notes what it passes over."""
    litter: Counter[str] = Counter()
    others: Counter[str] = Counter()

    def visit(path: Path, ancestors: tuple[Path, ...]) -> Folder:
        folder, images, subfolders = Folder(path), [], []
        if (real := path.resolve()) in ancestors:
            notes.append(f"ignored {path}: it links to a folder that contains it")
            return folder
        with os.scandir(path) as entries:
            for entry in entries:
                name = entry.name.lower()
                if is_litter(name):
                    litter["._*" if name.startswith("._") else entry.name] += 1
                elif entry.is_dir():
                    subfolders.append(entry.name)
                elif name.endswith(SUFFIXES):
                    images.append(entry.name)
                elif name.endswith(TABLES + PARQUET + ARRAYS + SHARDS + ARCHIVES) and not _is_sidecar(name):
                    folder.data_files.append(path / entry.name)
                elif entry.is_symlink() and not Path(entry.path).exists():
                    notes.append(f"ignored {entry.path}: it links to something that is missing")
                else:
                    others[f"*.{name.rpartition('.')[2]}" if "." in name else "no suffix"] += 1
        folder.packed_images, folder.loose = "\0".join(sorted(images)), len(images)
        folder.data_files.sort()
        folder.children = [visit(path / name, (*ancestors, real)) for name in sorted(subfolders)]
        folder.total = folder.loose + sum(child.total for child in folder.children)
        return folder

    try:
        tree = visit(root, ())
    except OSError as error:
        raise UsageError(f"cannot list {error.filename}: {error.strerror}") from error
    for what, counts in (("system litter", litter), ("files of other types", others)):
        if counts:
            ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
            notes.append(f"ignored {what} in {root}: {some(f'{name} ({count:,})' for name, count in ranked)}")
    return tree
