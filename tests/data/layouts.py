"""Small data sets on disk. Each image is one flat grey, which tells which file was read."""

import io
import pickle
import tarfile

from PIL import Image

from data_pipeline.options import DataOptions
from data_pipeline.sources import open_source


def png(grey):
    file = io.BytesIO()
    Image.new("L", (4, 4), grey).save(file, "PNG")
    return file.getvalue()


def make(root, *names):
    for grey, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(grey))
    return root


def greys(images):
    return [int(images.read(index)[0, 0, 0]) for index in range(len(images))]


def opened(path, labels=None, scoring=False, **options):
    return open_source("auto", path, options=DataOptions(**options), labels=labels, scoring=scoring)


def contents(path, labels=None, **options):
    """Each split's (grey, class name) pairs, after the pickling that sends a listing to other ranks."""
    splits = pickle.loads(pickle.dumps(opened(path, labels, **options)))

    def pairs(images):
        names = [None] * len(images) if images.labels is None else [splits.class_names[n] for n in images.labels]
        return list(zip(greys(images), names, strict=True))

    return pairs(splits.train), None if splits.val is None else pairs(splits.val)


def notes(path, labels=None, **options):
    return "\n".join(opened(path, labels, **options).notes)


def shard(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path
