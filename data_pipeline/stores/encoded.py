"""Images that are decoded as they are read: files, a file for each band, and byte ranges of larger files."""

import copy
import io
import math
import os
import statistics
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from data_pipeline import arrow
from data_pipeline.decoding.images import (
    MODES,
    PathOrStream,
    UnreadableImage,
    binary_stream,
    decode_image,
    decode_values,
    decode_window,
    reading_stream,
    stored_raster,
)
from data_pipeline.decoding.rasters import BYTES, DEPTHS, WORDS, Raster
from data_pipeline.decoding.scenes import Window, open_image_scene
from data_pipeline.decoding.tiff import has_no_data_tag
from data_pipeline.stores.store import Note, Reading, Store, UnlikeImage, resized
from util.errors import UsageError

PROBED_FILES = 16
_PROBED_HEADERS = 1000


class _Probe(NamedTuple):
    row: int
    bands: int = 3
    is_picture: bool = True  # grey or RGB, perhaps with further bands
    depth: str = BYTES
    peak: float = 255
    is_raster: bool = False

    def gives(self, channels: int) -> bool:
        return channels == self.bands or (self.is_picture and channels in MODES)


class EncodedStore(Store):
    is_encoded = True
    _reading = Reading()
    _has_four_bands = False

    @abstractmethod
    def file(self, row: int) -> PathOrStream: ...

    def prepared(self, reading: Reading, rows: np.ndarray, note: Note) -> "EncodedStore":
        """Pictures are read as RGB. Bands of any other meaning are all kept."""
        store, probes = copy.copy(self), self._probed(rows, reading)
        keeps_extras = reading.full_precision is not False or bool(reading.bands)
        wide = [probe for probe in probes if probe.depth != BYTES]
        counts = [probe.bands if keeps_extras or not probe.is_picture else 3 for probe in probes]
        store.channels = reading.channels or statistics.mode(counts or [3])
        store._has_four_bands = store.channels == 4 and statistics.mode([probe.bands for probe in probes] or [3]) == 4
        depths = [probe.depth for probe in (wide if wide and reading.chosen_by == "user" else probes)]
        if depths and not reading.depth:
            usual = next(probe for probe in probes if probe.depth == statistics.mode(depths))
            reading.check_depth(self.name(usual.row), usual.depth)
            reading = replace(reading, depth=usual.depth)
        for probe in probes:
            reading.check_depth(self.name(probe.row), probe.depth)
        store._reading, store.depth = reading, reading.depth
        store.is_high_bit_depth = bool(wide) if reading.full_precision is None else reading.full_precision
        if not store.is_high_bit_depth and reading.allows_floats and any(probe.is_raster for probe in probes):
            store.is_high_bit_depth = any(map(self._has_no_data_tag, _spread(rows, _PROBED_HEADERS)))
        if probes and not any(probe.gives(store.channels) for probe in probes):
            raise UsageError(
                f"--in_chans is {store.channels} (or the checkpoint's is), but images such as"
                f" {self.name(probes[0].row)} have {probes[0].bands} bands. To choose some, give --bands"
            )
        if reading.channels is None and store.channels != 3 and not reading.bands:
            note(f"images such as {self.name(int(rows[0]))} have {store.channels} bands, and all are read")
        if wide and not store.is_high_bit_depth:
            what = f"images such as {self.name(wide[0].row)}"
            peak = max((probe.peak for probe in wide if probe.depth == WORDS), default=65535)
            note(depth_warning(peak, what) or f"{what} are reduced to 8 bits")
        return store

    def _probed(self, rows: np.ndarray, reading: Reading) -> list[_Probe]:
        probes = []
        for row in _spread(rows, PROBED_FILES):
            with suppress(UnreadableImage):  # `read` reports it
                if raster := stored_raster(self.file(row), reading.channels, reading.frame):
                    bands, peak = raster.values.shape[2], float(raster.values.max())
                    if bands == raster.colours + raster.has_alpha and bands != reading.channels:
                        bands = 3
                    probes.append(_Probe(row, bands, raster.colours > 0, DEPTHS[raster.white], peak, is_raster=True))
                else:
                    probes.append(_Probe(row))
        return probes

    def _has_no_data_tag(self, row: int) -> bool:
        with suppress(UnreadableImage), reading_stream(self.file(row)) as stream:
            return has_no_data_tag(stream)
        return False

    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        decode, reading = decode_values if self.is_high_bit_depth else decode_image, self._reading
        return decode(
            self.file(row), self.channels, at_least, reading.ignore_exif, reading.frame, partial(self._check, row)
        )

    def _check(self, row: int, raster: Raster | None) -> None:
        """The set was judged by a few files, and every file that is read is held to that."""
        if (depth := DEPTHS[raster.white] if raster else BYTES) != self.depth:
            self._reading.check_depth(self.name(row), depth)
        if raster is None:
            return
        if raster.missing is not None and not self.is_high_bit_depth and self._reading.allows_floats:
            raise UnlikeImage(
                f"{self.name(row)} has pixels without data, unlike the files that the set was judged by."
                " Give --full_precision, so that they are filled with the mean"
            )
        if self._has_four_bands and raster.values.shape[2] < 4:
            raise UnlikeImage(f"{self.name(row)} lacks the others' fourth band. Remove it, or give --in_chans 3")

    def encoded(self, row: int) -> bytes | None:
        try:
            with binary_stream(self.file(row)) as stream:
                return stream.read()
        except OSError:  # `read` reports it
            return None

    @property
    def _settings(self) -> tuple[object, ...]:
        reading = self._reading
        return self.channels, self.is_high_bit_depth, reading.ignore_exif, reading.frame, reading.chosen_by == "user"


class FileStore(EncodedStore):
    """Files named from `root`, which is stored once."""

    def __init__(self, root: str, names: pa.Array) -> None:
        self.root, self.names = root, names

    def name(self, row: int) -> str:
        return os.path.join(self.root, arrow.path_at(self.names, row))  # noqa: PTH118 (a Path costs a tenth of a JPEG)

    def file(self, row: int) -> str:
        return self.name(row)

    def scene_size(self, row: int) -> tuple[int, int] | None:
        return scene.size if (scene := open_image_scene(self.name(row))) else None

    def window(self, row: int, window: Window) -> Tensor:
        if not (scene := open_image_scene(self.name(row))):
            return super().window(row, window)
        return decode_window(scene, window, self.channels, self.is_high_bit_depth, partial(self._check, row))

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
        self.depth = files.depth

    def prepared(self, reading: Reading, rows: np.ndarray, note: Note) -> "BandStore":
        grey = replace(reading, channels=1)
        bands = stored_raster(self.name(int(rows[0])), None, reading.frame)
        if bands and bands.values.shape[2] > 1 + bands.has_alpha:
            raise UsageError(f"{self.name(int(rows[0]))} has several bands, and a file that {{band}} names has one")
        return BandStore(self.files.prepared(grey, self._files_of(rows), note), self.channels)

    def _files_of(self, rows: np.ndarray) -> np.ndarray:
        return (rows[:, None] * self.channels + np.arange(self.channels)).ravel()

    def name(self, row: int) -> str:
        return self.files.name(row * self.channels)

    def read(self, row: int, at_least: tuple[int, int] | None = None) -> Tensor:
        bands = [self.files.read(row * self.channels + band) for band in range(self.channels)]
        size = max((band.shape[1:] for band in bands), key=torch.Size.numel)
        return torch.cat([band if band.shape[1:] == size else resized(band, size, "bilinear") for band in bands])

    def scene_size(self, row: int) -> tuple[int, int] | None:
        """Where the largest band is a scene."""
        sizes = [self.files.scene_size(row * self.channels + band) for band in range(self.channels)]
        return max(filter(None, sizes), key=math.prod, default=None)

    def window(self, row: int, window: Window) -> Tensor:
        if not (size := self.scene_size(row)):
            return super().window(row, window)
        return torch.cat([self._band_window(row * self.channels + band, window, size) for band in range(self.channels)])

    def _band_window(self, file: int, window: Window, size: tuple[int, int]) -> Tensor:
        """A coarser band is resized from a pixel more on each side, and so gives what it would as a whole."""
        whole = None if (own := self.files.scene_size(file)) else self.files.read(file)
        own = own or (whole.shape[1], whole.shape[2])  # type: ignore[union-attr]
        taken, kept, enlarged = [], [], []
        for part, coarse, fine in zip(window, own, size, strict=True):
            steps = math.gcd(coarse, fine)  # at whose ends the two grids meet
            first, last = max(0, part.start * steps // fine - 1), min(steps, math.ceil(part.stop * steps / fine) + 1)
            taken.append(slice(first * coarse // steps, last * coarse // steps))
            kept.append(slice(part.start - first * fine // steps, part.stop - first * fine // steps))
            enlarged.append((last - first) * fine // steps)
        band = self.files.window(file, (taken[0], taken[1])) if whole is None else whole[:, *taken]
        return (band if own == size else resized(band, enlarged, "bilinear"))[:, *kept]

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


def _spread(rows: np.ndarray, count: int) -> list[int]:
    return rows[np.unique(np.linspace(0, len(rows) - 1, count).astype(int))].tolist()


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
