"""Small data sets on disk. Each image is one flat grey, which tells which file was read."""

import csv
import io
import pickle
import re
import shlex
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data_pipeline.labels.rows import groups_of
from data_pipeline.opening import open_here, open_images
from data_pipeline.options import DataOptions
from data_pipeline.purpose import Purpose
from vision_recipes import api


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


def opened(path, labels="classes", scoring=False, channels=None, full_precision=False, **options):
    purpose = Purpose(labels, channels, full_precision, scoring)
    return open_here(DataOptions(data_path=path and str(path), **options), purpose)


def inputs(path, channels):
    return open_images(str(path), DataOptions(), Purpose(channels=channels))[0]


def contents(path, labels="classes", **options):
    """Each split's (grey, class name) pairs, after the pickling that sends a listing to other ranks."""
    splits = pickle.loads(pickle.dumps(opened(path, labels, **options)))

    def pairs(images):
        labels = [-1] * len(images) if images.labels is None else images.labels
        names = [(*splits.class_names, None)[label] for label in labels]
        return list(zip(greys(images), names, strict=True))

    return pairs(splits.train), None if splits.val is None else pairs(splits.val)


def notes(path, labels="classes", **options):
    account = opened(path, labels, **options).account
    return "\n".join(account.lines() + account.notes)


def shard(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def groups(splits):
    return groups_of(splits.train.manifest, splits.train.entries).tolist()


def write(file, *lines, encoding="utf-8"):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("".join(f"{line}\n" for line in lines), encoding)
    return Path(file)


def put(root, *names):
    return make(Path(root), *names)


def put_masks(root, *names, values=(0, 1, 2)):
    """Each has equally much of every value."""
    for name in names:
        (Path(root) / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.resize(np.uint8(values), (4, 4))).save(Path(root) / name)


def checked(data="in", **options):
    """What `check_data` finds, and the rows of its manifest with paths from the folder in/."""
    found = api.check_data(data, manifest="listed.csv", **options)
    with Path("listed.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [tuple(cell.removeprefix("in/") for cell in row) for row in csv.reader(file)]
    return found, rows[1:]


def rows_of(data="in", **options):
    return checked(data, **options)[1]


def advice(data="in", **options):
    """Each run of flags in the refusal, as keywords, the way that a shell would split them."""
    with pytest.raises(api.UsageError) as caught:
        api.check_data(data, **options)
    runs = re.findall(r"(?:--\w+ (?:'[^']*'|[^\s']*[^\s.,']) ?)+", str(caught.value))
    return [dict(zip((flag[2:] for flag in words[::2]), words[1::2], strict=True)) for words in map(shlex.split, runs)]
