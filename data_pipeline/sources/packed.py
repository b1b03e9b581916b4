"""Images that lie end to end in a few large files, each read from its own place."""

import io
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from data_pipeline.images import UnreadableImage
from data_pipeline.sources.files import EncodedImages, PackedNames, Reading
from data_pipeline.sources.labels import split_mentioned


class PackedImages(EncodedImages):
    def __init__(
        self, shards: list[Path], root: Path, places: list[np.ndarray], names: PackedNames, reading: Reading
    ) -> None:
        """`places` has each shard's [images, (offset, size)]. `names` tell a shard's images apart."""
        super().__init__(names, None, reading)
        self.shards, self.shard_keys = shards, [shard.relative_to(root).as_posix() for shard in shards]
        numbers = np.repeat(np.arange(len(shards)), [len(block) for block in places])
        self.places = np.column_stack([numbers, np.concatenate(places)])  # [images, (shard, offset, size)]

    @abstractmethod
    def _container(self, shard: int) -> Path:
        """The file that the shard's offsets count in."""

    def name(self, index: int) -> str:
        return f"{self.shards[self.places[index, 0]]}:{self.names[index]}"

    def key(self, index: int) -> str:
        return f"{self.shard_keys[self.places[index, 0]]}:{self.names[index]}"

    def all_keys(self) -> Iterator[str]:
        shards = self.places[:, 0].tolist()
        return (f"{self.shard_keys[shard]}:{name}" for shard, name in zip(shards, self.names, strict=True))

    def stamp(self, index: int) -> bytes:
        shard, offset, _ = self.places[index].tolist()
        return self._stamp_of(self.shards[shard], offset)

    def stamps(self, indices: np.ndarray) -> Iterator[bytes]:
        yield from map(self._stamp_of, self.shards)
        yield self.places[indices].tobytes()

    def file(self, index: int) -> io.BytesIO:
        shard, offset, size = self.places[index].tolist()
        try:
            # Opened for each image: a handle kept open would share its position among forked workers.
            with self._container(shard).open("rb") as stream:
                stream.seek(offset)
                member = io.BytesIO(stream.read(size))
        except OSError as error:
            raise UnreadableImage(f"cannot read {self.name(index)}: {error.strerror}") from error
        member.name = self.name(index)
        return member


def by_split(shards: list[Path], root: Path) -> dict[str | None, list[Path]]:
    found: dict[str | None, list[Path]] = {}
    for shard in shards:
        found.setdefault(split_mentioned(str(shard.relative_to(root))), []).append(shard)
    return found
