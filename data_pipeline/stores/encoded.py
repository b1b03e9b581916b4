"""Images that are decoded as they are read: files, a file for each band, and byte ranges of larger files."""

import copy
import io
import os
import statistics
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from data_pipeline import arrow
from data_pipeline.decoding.images import (
    MODES,
    PathOrStream,
    UnreadableImage,
    binary_stream,
    decode_image,
    decode_values,
    stored_raster,
)
from data_pipeline.decoding.rasters import Raster
from data_pipeline.stores.store import Note, Reading, Store
from util.errors import UsageError

PROBED_FILES = 16
_DEPTHS = {255: "8 bits", 65535: "16 bits or more", 1: "floats"}  # by the value that counts as 1


class _Probe(NamedTuple):
    row: int
    bands: int = 3
    is_picture: bool = True  # grey or RGB, perhaps with further bands
    white: int = 255
    peak: float = 255

    def gives(self, channels: int) -> bool:
        return channels == self.bands or (self.is_picture and channels in MODES)


class EncodedStore(Store):
    is_encoded = True
    ignore_exif = False
    _probes: Sequence[_Probe] = ()
    _has_warned = False

    @abstractmethod
    def file(self, row: int) -> PathOrStream: ...

    def prepared(self, reading: Reading, rows: np.ndarray, note: Note) -> "EncodedStore":
        """Pictures are read as RGB. Bands of any other meaning are all kept."""
        store, probes = copy.copy(self), self._probed(rows, reading.channels)
        keeps_extras, wide = reading.full_precision is not False, [probe for probe in probes if probe.white != 255]
        counts = [probe.bands if keeps_extras or not probe.is_picture else 3 for probe in probes]
        store.channels, store.ignore_exif = reading.channels or statistics.mode(counts or [3]), reading.ignore_exif
        store.is_high_bit_depth = bool(wide) if reading.full_precision is None else reading.full_precision
        store._probes, store.depth = probes, _DEPTHS[statistics.mode([probe.white for probe in probes] or [255])]
        if probes and not any(probe.gives(store.channels) for probe in probes):
            raise UsageError(
                f"--in_chans is {store.channels} (or the checkpoint's is), but images such as"
                f" {self.name(probes[0].row)} have {probes[0].bands} bands"
            )
        if reading.channels is None and store.channels != 3:
            note(f"images such as {self.name(int(rows[0]))} have {store.channels} bands, and all are read")
        if wide and not store.is_high_bit_depth:
            what = f"images such as {self.name(wide[0].row)}"
            peak = max((probe.peak for probe in wide if probe.white == 65535), default=65535)
            note(depth_warning(peak, what) or f"{what} are reduced to 8 bits")
        return store

    def _probed(self, rows: np.ndarray, channels: int | None) -> list[_Probe]:
        """A few files, spread over the set."""
        probes = []
        for row in rows[np.unique(np.linspace(0, len(rows) - 1, PROBED_FILES).astype(int))].tolist():
            with suppress(UnreadableImage):  # `read` reports it
                if raster := stored_raster(self.file(row), channels):
                    bands = raster.values.shape[2]
                    if bands == raster.colours + raster.has_alpha and bands != channels:
                        bands = 3
                    probes.append(_Probe(row, bands, raster.colours > 0, raster.white, float(raster.values.max())))
                else:
                    probes.append(_Probe(row))
        return probes

    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        decode = decode_values if self.is_high_bit_depth else decode_image
        return decode(self.file(row), self.channels, at_least, self.ignore_exif, partial(self._check, row))

    def _check(self, row: int, raster: Raster) -> None:
        """Warns of the first file that is unlike those which the set was judged by."""
        if self._has_warned or not self._probes:
            return
        usual, whites = statistics.mode(probe.white for probe in self._probes), {probe.white for probe in self._probes}
        if self.is_high_bit_depth and raster.white != usual:
            problem = f"holds {_DEPTHS[raster.white]}, and most images {_DEPTHS[usual]}. Bytes count as 255ths,"
            problem += " wider integers as 65,535ths and floats as stored: check that they are on one scale"
        elif not self.is_high_bit_depth and raster.white == 65535 and whites == {255}:
            problem = "holds 16 bits, but is reduced to the others' 8 bits. --full_precision keeps them"
        elif raster.values.shape[2] < self.channels == 4 and all(probe.bands == 4 for probe in self._probes):
            problem = "lacks the fourth band that the others have, and gets one that is all white"
        else:
            return
        self._has_warned = True  # printed by any rank or loader worker, since only one may meet the file
        print(f"warning: {self.name(row)} {problem}", file=sys.stderr, flush=True)

    def encoded(self, row: int) -> bytes | None:
        try:
            with binary_stream(self.file(row)) as stream:
                return stream.read()
        except OSError:  # `read` reports it
            return None

    @property
    def _settings(self) -> tuple[int, bool, bool]:
        return self.channels, self.ignore_exif, self.is_high_bit_depth


class FileStore(EncodedStore):
    """Files named from `root`, which is stored once."""

    def __init__(self, root: str, names: pa.Array) -> None:
        self.root, self.names = root, names

    def name(self, row: int) -> str:
        return os.path.join(self.root, arrow.path_at(self.names, row))  # noqa: PTH118 (a Path costs a tenth of a JPEG)

    def file(self, row: int) -> str:
        return self.name(row)

    def stamps(self, rows: np.ndarray) -> Iterator[bytes]:
        yield repr((str(Path(self.root).absolute()), self._settings)).encode()
        root = os.fsencode(os.path.join(self.root, ""))  # noqa: PTH118
        for name in self.names.take(rows).to_pylist():
            yield name + b"\0" + _version(name if os.path.isabs(name) else root + name)  # noqa: PTH117


class BandStore(Store):
    """Row n is made of the files n × `channels` and on, which are resized to the largest of them."""

    is_encoded = True

    def __init__(self, files: Store, bands: int) -> None:
        self.files, self.channels, self.is_high_bit_depth = files, bands, files.is_high_bit_depth

    def prepared(self, reading: Reading, rows: np.ndarray, note: Note) -> "BandStore":
        grey = Reading(1, reading.ignore_exif, reading.full_precision)
        if (bands := stored_raster(self.name(int(rows[0])))) and bands.values.shape[2] > 1 + bands.has_alpha:
            raise UsageError(f"{self.name(int(rows[0]))} has several bands, and a file that {{band}} names has one")
        return BandStore(self.files.prepared(grey, self._files_of(rows), note), self.channels)

    def _files_of(self, rows: np.ndarray) -> np.ndarray:
        return (rows[:, None] * self.channels + np.arange(self.channels)).ravel()

    def name(self, row: int) -> str:
        return self.files.name(row * self.channels)

    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        bands = [self.files.read(row * self.channels + band) for band in range(self.channels)]
        size = max((band.shape[1:] for band in bands), key=torch.Size.numel)
        return torch.cat(
            [F.interpolate(b[None], size, mode="bilinear")[0] if b.shape[1:] != size else b for b in bands]
        )

    def stamps(self, rows: np.ndarray) -> Iterator[bytes]:
        yield from self.files.stamps(self._files_of(rows))


class Container(Protocol):
    """A large file of images."""

    @property
    def file(self) -> Path: ...

    @property
    def places(self) -> np.ndarray:
        """[images, (offset, size)]."""

    @property
    def members(self) -> pa.Array:
        """The names that tell its images apart."""

    def ready(self) -> Path:
        """The file that the offsets count in."""


class RangeStore(EncodedStore):
    def __init__(self, containers: Sequence[Container]) -> None:
        self.containers = containers
        self.starts = np.cumsum([0, *(len(each.places) for each in containers)])

    def _locate(self, row: int) -> tuple[Container, int]:
        which = int(np.searchsorted(self.starts, row, side="right")) - 1
        return self.containers[which], row - int(self.starts[which])

    def name(self, row: int) -> str:
        container, inner = self._locate(row)
        return f"{container.file}:{arrow.path_at(container.members, inner)}"

    def file(self, row: int) -> io.BytesIO:
        container, inner = self._locate(row)
        offset, size = container.places[inner].tolist()
        try:
            # Opened for each image: a handle kept open would share its position among forked workers.
            with container.ready().open("rb") as stream:
                stream.seek(offset)
                member = io.BytesIO(stream.read(size))
        except OSError as error:
            raise UnreadableImage(f"cannot read {self.name(row)}: {error.strerror}") from error
        member.name = self.name(row)
        return member

    def stamps(self, rows: np.ndarray) -> Iterator[bytes]:
        yield repr(self._settings).encode() + rows.tobytes()
        for container in self.containers:
            yield os.fsencode(container.file.absolute()) + _version(container.file) + container.places.tobytes()


def _version(file: bytes | Path) -> bytes:
    """A file's size and times stand for its content, which would take as long to hash as to decode."""
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path costs more than the call)
    except OSError:
        return b"unreadable"
    return b"%d %d %d;" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def depth_warning(peak: float, what: str) -> str:
    if peak >= 2**14:  # cameras and scanners often put 10 to 14 bits into a 16-bit file
        return ""
    return (
        f"{what} use little of the 16-bit range (up to {peak:,.0f} of 65,535). Values are divided by 257,"
        " so the pictures will be dark and lose detail: rescale them to the full range"
    )
