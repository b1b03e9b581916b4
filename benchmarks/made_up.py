"""Data for the benchmarks, for a machine that has none of the right kind."""

import io
import json
import tarfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

IMAGENET_SIZE, IMAGENET_BYTES = (500, 375), 100_000


def write_jpegs(folder: Path, count: int, size: tuple[int, int], classes: int = 10) -> Path:
    """Synthetic images. They cost about as much to decode as photographs."""
    generator = np.random.default_rng(0)
    for index in range(count + classes):
        coarse = Image.fromarray(generator.integers(256, size=(size[0] // 8, size[1] // 8, 3), dtype=np.uint8))
        smooth = np.asarray(coarse.resize(size[::-1], Image.Resampling.BICUBIC))
        grainy = (smooth + generator.integers(-12, 13, size=(*size, 1))).clip(0, 255).astype(np.uint8)
        file = folder / ("train" if index < count else "val") / str(index % classes) / f"{index}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(grainy).save(file, quality=90)
    return folder


def at_imagenets_size(photos: Path, folder: Path) -> Path:
    """For each photograph, a mosaic of it and those after it, at the quality that gives about ImageNet's bytes."""
    files = sorted(photos.glob("*/*/*"))
    for place, file in enumerate(files):
        mosaic, tiles, top = Image.new("RGB", IMAGENET_SIZE), cycle(files[place:] + files[:place]), 0
        while top < mosaic.height:
            left, lowest = 0, mosaic.height
            while left < mosaic.width:
                with Image.open(next(tiles)) as tile:
                    mosaic.paste(tile, (left, top))
                    left, lowest = left + tile.width, min(lowest, tile.height)
            top += lowest
        (target := folder / file.relative_to(photos).with_suffix(".jpg")).parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(min(_encodings(mosaic), key=lambda content: abs(len(content) - IMAGENET_BYTES)))
    return folder


def _encodings(image: Image.Image) -> Iterator[bytes]:
    for quality in (85, 90, 93, 95, 97):
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        yield file.getvalue()


def write_shards(photos: Path, folder: Path, shards: int, size: int) -> list[Path]:
    """Of the training photographs over and over, each copy with other bytes, and a sizes.json."""
    folder.mkdir(parents=True, exist_ok=True)
    images = enumerate(cycle([file.read_bytes() for file in sorted(photos.glob("train/*/*"))]))
    files = [folder / f"train-{number:04}.tar" for number in range(shards)]
    for file in files:
        with tarfile.open(file, "w", format=tarfile.USTAR_FORMAT) as tar:
            for number, jpeg in islice(images, size):
                commented = jpeg[:2] + b"\xff\xfe\x00\x0a" + b"%08d" % number + jpeg[2:]
                for suffix, content in {"jpg": commented, "cls": b"%d" % (number % 10)}.items():
                    member = tarfile.TarInfo(f"{number:08}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    (folder / "sizes.json").write_text(json.dumps({file.name: size for file in files}))
    return files
