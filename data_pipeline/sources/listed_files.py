"""From a table's cell to the image file that it names."""

import os
from pathlib import Path

from data_pipeline.images import SUFFIXES
from data_pipeline.sources.labels import split_mentioned, split_named, words
from data_pipeline.sources.tree import is_litter
from util.errors import UsageError

_MAX_SEARCHED_FOLDERS = 32
ANNOTATION_FOLDERS = ("meta", "annotations", "labels", "lists", "splits")


def is_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


class FileFinder:
    """Finds files from `base`. Each folder is listed once: asking for a million files one by one takes too long."""

    def __init__(self, base: Path) -> None:
        self.base = base
        self._folders: dict[str, tuple[str, set[str]]] = {}
        self._stems: dict[str, dict[str, tuple[str, ...]]] = {}

    def matches(self, cell: str) -> list[str]:
        """The paths from `base` that the cell could mean: itself or, for an id, the images that add a suffix to it."""
        path = cell.replace("\\", "/")
        cut = path.rfind("/") + 1
        folder, name = path[:cut], path[cut:]
        if name in self._listing(folder)[1]:
            return [path]
        if names := self._by_stem(folder).get(name):
            return [folder + names[0]] if len(names) == 1 else sorted(folder + name for name in names)
        return [path] if os.path.isfile(self.base / path) else []  # noqa: PTH113 (which raises on a long name)

    def identity(self, path: str) -> str:
        """The same for every way to spell a file's path."""
        cut = path.rfind("/") + 1
        return self._listing(path[:cut])[0] + path[cut:]

    def why_not(self, cell: str, place: str) -> UsageError:
        if found := self.matches(cell):
            return UsageError(f'{place}: "{cell}" could be {" or ".join(found)}. Write it with its suffix.')
        path = cell.replace("\\", "/")[:200]
        return UsageError(f'{place}: there is no file "{path}" in {self.base.absolute()}. Fix or delete the row.')

    def _listing(self, folder: str) -> tuple[str, set[str]]:
        if folder not in self._folders:
            try:
                with os.scandir(self.base / folder) as entries:
                    names = {entry.name for entry in entries if entry.is_file()}
                self._folders[folder] = os.path.realpath(self.base / folder) + "/", names
            except (OSError, ValueError):
                self._folders[folder] = f"{self.base}/{folder}", set()
        return self._folders[folder]

    def _by_stem(self, folder: str) -> dict[str, tuple[str, ...]]:
        if folder not in self._stems:
            stems = self._stems[folder] = {}
            for name in filter(is_image, self._listing(folder)[1]):
                stem = name.rpartition(".")[0]
                stems[stem] = (*stems[stem], name) if stem in stems else (name,)
        return self._stems[folder]


def usual_bases(table: Path) -> list[Path]:
    folder, stem = table.parent, table.stem
    return [folder, folder / stem, folder / f"{stem}_images", folder / "images", folder / "train", Path()]


def bases(table: Path) -> list[Path]:
    """The folders that a table's paths may start from, the likeliest first."""
    folder, split = table.parent, split_mentioned(table.stem)
    home = folder
    if folder.absolute().name.lower() in ANNOTATION_FOLDERS:
        home = folder.parent if folder.name else Path("..")
    near = _subfolders(home)
    near += [inner for outer in near if _holds_any_class(outer) for inner in _subfolders(outer)]
    near = [path for path in near if not {"mask", "masks"} & set(words(path.name))]
    splits = {path: split_mentioned(str(path.relative_to(home))) for path in near}
    own = [path for path in near if split and splits[path] == split]
    # Another split's folder may hold other images under the same names.
    shared = [path for path in near if splits[path] in (None, "train")]
    *usual, train, working = usual_bases(table)
    return list(dict.fromkeys([*usual, *own, train, working, home, *shared]))


def _holds_any_class(folder: Path) -> bool:
    """Whether its name leaves open that the images are one folder further down, as in train/train/ or images/val/."""
    return bool(split_named(folder.name)) or folder.name.lower() in ("images", "data")


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in entries if entry.is_dir() and not is_litter(entry.name))
    except OSError:
        return []
    return [folder / name for name in names] if len(names) <= _MAX_SEARCHED_FOLDERS else []
