"""Images that are decoded from files when they are read."""

import os
import statistics
import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from data_pipeline.image_set import ImageSet
from data_pipeline.images import (
    MODES,
    PathOrStream,
    UnreadableImage,
    binary_stream,
    decode_image,
    decode_values,
    stored_raster,
)
from data_pipeline.rasters import Raster
from util.errors import UsageError

PROBED_FILES = 16
_DEPTHS = {255: "8 bits", 65535: "16 bits or more", 1: "floats"}  # by the value that counts as 1


@dataclass(frozen=True)
class Reading:
    """How the user wants images read. With `channels` None, they keep the source's own."""

    channels: int | None = None
    ignore_exif: bool = False
    full_precision: bool | None = False  # float32 in place of uint8; with None, if the data has more than 8 bits


class PackedNames:
    """Many names in two arrays. A list of strings would be copied into every forked worker by its reference counts."""

    def __init__(self, names: Iterable[str]) -> None:
        packed, encoding, errors = bytearray(), sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
        for name in names:
            packed += f"{name}\0".encode(encoding, errors)
        self.text = np.frombuffer(packed, np.uint8)
        self.ends = np.flatnonzero(self.text == 0)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> str:
        start = self.ends.item(index - 1) + 1 if index % len(self.ends) else 0
        return os.fsdecode(self.text.data[start : self.ends.item(index)].tobytes())

    def __iter__(self) -> Iterator[str]:
        return iter(os.fsdecode(self.text.tobytes()).split("\0")[:-1])


class EncodedImages(ImageSet):
    is_encoded = True
    _has_warned = False

    def __init__(self, names: PackedNames, labels: np.ndarray | None, reading: Reading) -> None:
        self.names, self.labels, self.reading, self.ignore_exif = names, labels, reading, reading.ignore_exif

    @abstractmethod
    def file(self, index: int) -> PathOrStream: ...

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def channels(self) -> int:  # type: ignore[override]
        """Pictures are read as RGB. Bands of any other meaning are all kept."""
        if self.reading.channels is not None:
            return self.reading.channels
        keeps_extras = self.reading.full_precision is not False
        counts = [probe.bands if keeps_extras or not probe.is_picture else 3 for probe in self._probes]
        return statistics.mode(counts or [3])

    @cached_property
    def is_deep(self) -> bool:
        if self.reading.full_precision is None:
            return any(probe.white != 255 for probe in self._probes)
        return self.reading.full_precision

    def read(self, index: int, at_least: tuple[int, int] | None = None) -> Tensor:
        decode = decode_values if self.is_deep else decode_image
        return decode(self.file(index), self.channels, at_least, self.ignore_exif, partial(self._check, index))

    def _check(self, index: int, raster: Raster) -> None:
        """Warns of the first file that is unlike those which the set was judged by."""
        if self._has_warned or not self._probes:
            return
        usual = statistics.mode(probe.white for probe in self._probes)
        if self.is_deep and raster.white != usual:
            problem = f"holds {_DEPTHS[raster.white]}, and most images {_DEPTHS[usual]}. Bytes count as 255ths,"
            problem += " wider integers as 65,535ths and floats as stored: check that they are on one scale"
        elif not self.is_deep and raster.white == 65535 and all(probe.white == 255 for probe in self._probes):
            problem = "holds 16 bits, but is reduced to the others' 8 bits. --full_precision keeps them"
        elif raster.values.shape[2] < self.channels == 4 and all(probe.bands == 4 for probe in self._probes):
            problem = "lacks the fourth band that the others have, and gets one that is all white"
        else:
            return
        self._has_warned = True  # printed by any rank or loader worker, since only one may meet the file
        print(f"warning: {self.name(index)} {problem}", file=sys.stderr, flush=True)

    def encoded(self, index: int) -> bytes | None:
        try:
            with binary_stream(self.file(index)) as stream:
                return stream.read()
        except OSError:  # `read` reports it
            return None

    def _stamp_of(self, file: Path, place: object = None) -> bytes:
        return repr((str(file.absolute()), place, self._settings)).encode() + _version(file)

    @property
    def _settings(self) -> tuple[int, bool, bool]:
        return self.channels, self.ignore_exif, self.is_deep

    @cached_property
    def _probes(self) -> list["_Probe"]:
        """Of a few files spread over the set."""
        probes = []
        for index in np.unique(np.linspace(0, len(self) - 1, min(PROBED_FILES, len(self))).astype(int)).tolist():
            with suppress(UnreadableImage):  # `read` reports it
                if raster := stored_raster(self.file(index), self.reading.channels):
                    bands = raster.values.shape[2]
                    if bands == raster.colours + raster.has_alpha and bands != self.reading.channels:
                        bands = 3
                    probes.append(_Probe(index, bands, raster.colours > 0, raster.white, float(raster.values.max())))
                else:
                    probes.append(_Probe(index))
        return probes

    def probe_depth(self) -> list[str]:
        """What a few files spread over the set show of its bands and its depth."""
        notes = []
        if self._probes and not any(probe.gives(self.channels) for probe in self._probes):
            raise UsageError(
                f"--in_chans is {self.channels} (or the checkpoint's is), but images such as"
                f" {self.name(self._probes[0].place)} have {self._probes[0].bands} bands"
            )
        if self.reading.channels is None and self.channels != 3:
            notes.append(f"images such as {self.name(0)} have {self.channels} bands, and all are read")
        deep = [probe for probe in self._probes if probe.white != 255]
        if self.is_deep or not deep:
            return notes
        what = f"images such as {self.name(deep[0].place)}"
        peaks = [probe.peak for probe in deep if probe.white == 65535]
        return notes + (depth_warning(max(peaks, default=65535), what) or [f"{what} are reduced to 8 bits"])


class _Probe(NamedTuple):
    place: int
    bands: int = 3
    is_picture: bool = True  # grey or RGB, perhaps with further bands
    white: int = 255
    peak: float = 255

    def gives(self, channels: int) -> bool:
        return channels == self.bands or (self.is_picture and channels in MODES)


def _version(file: bytes | Path) -> bytes:
    """A file's size and times stand for its content, which would take as long to hash as to decode."""
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path costs more than the call)
    except OSError:
        return b"unreadable"
    return b"%d %d %d;" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class ImageFiles(EncodedImages):
    """Files named relative to `root`, which is stored once."""

    def __init__(self, root: str, names: Iterable[str], labels: np.ndarray | None, reading: Reading) -> None:
        super().__init__(PackedNames(names), labels, reading)
        self.root = root

    def name(self, index: int) -> str:
        return os.path.join(self.root, self.names[index])  # noqa: PTH118 (a Path costs a tenth of a small JPEG)

    def key(self, index: int) -> str:
        return self.names[index].replace(os.sep, "/")

    def all_keys(self) -> Iterator[str]:
        return (name.replace(os.sep, "/") for name in self.names)

    def file(self, index: int) -> str:
        return self.name(index)

    def stamp(self, index: int) -> bytes:
        return self._stamp_of(Path(self.name(index)))

    def stamps(self, indices: np.ndarray) -> Iterator[bytes]:
        yield repr((str(Path(self.root).absolute()), self._settings)).encode()
        root = os.fsencode(os.path.join(self.root, ""))  # noqa: PTH118
        names = self.names.text.tobytes().split(b"\0")
        for index in indices.tolist():
            name = names[index]
            yield name + b"\0" + _version(name if os.path.isabs(name) else root + name)  # noqa: PTH117


def depth_warning(peak: float, what: str) -> list[str]:
    if peak >= 2**14:  # cameras and scanners often put 10 to 14 bits into a 16-bit file
        return []
    return [
        f"{what} use little of the 16-bit range (up to {peak:,.0f} of 65,535). Values are divided by 257,"
        " so the pictures will be dark and lose detail: rescale them to the full range"
    ]
