"""The built-in sample, and torchvision's data sets as torchvision lays them out on disk."""

import gzip
import math
import pickle
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data_pipeline import arrow
from data_pipeline.manifest import UNLISTED, Column, Listing, Manifest
from data_pipeline.stores.arrays import ArrayStore, StoredArray
from data_pipeline.stores.store import Store, TensorStore
from util.errors import UsageError

SAMPLE = Path(__file__).parents[1] / "sample" / "fashion_mnist.npz"

_IDX_FILES = tuple(f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1"))
# Each set's folder under the root, and the files in it.
LAYOUTS = {
    "cifar10": ("cifar-10-batches-py", (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch", "batches.meta")),
    "cifar100": ("cifar-100-python", ("train", "test", "meta")),
    "mnist": ("MNIST/raw", _IDX_FILES),
    "fashion_mnist": ("FashionMNIST/raw", _IDX_FILES),
    "stl10": (
        "stl10_binary",
        ("train_X.bin", "train_y.bin", "test_X.bin", "test_y.bin", "unlabeled_X.bin", "class_names.txt"),
    ),
}
NAMED_SETS = tuple(LAYOUTS)

_IDX_CLASSES = {
    "mnist": tuple("0123456789"),
    "fashion_mnist": (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
}
# The two sets have the same file names, so their first training labels tell them apart.
_FIRST_LABELS = {(5, 0, 4, 1, 9, 2, 1, 3): "mnist", (9, 0, 0, 3, 0, 2, 7, 2): "fashion_mnist"}


def list_sample() -> list[Listing]:
    with np.load(SAMPLE) as arrays:
        classes = tuple(arrays["class_names"].tolist())
        return [
            _listing("sample", split, arrays[f"{split}_images"], arrays[f"{split}_labels"], classes)
            for split in ("train", "test")
        ]


def locate(name: str, root: Path) -> Path | None:
    """The folder that holds all of the set's files: torchvision's under `root`, or `root` itself."""
    layout, files = LAYOUTS[name]
    for folder in (root / layout, root / Path(layout).name, root):
        if name not in _IDX_CLASSES:
            if all((folder / file).is_file() for file in files):
                return folder
        elif all(idx_file(folder, file).is_file() for file in files) and (
            folder == root / layout or identify_idx(folder) in (name, None)
        ):
            return folder
    return None


def sets_in(root: Path) -> list[str]:
    found = {name: folder for name in NAMED_SETS if (folder := locate(name, root))}
    if "mnist" in found and found["mnist"] == found.get("fashion_mnist"):
        raise UsageError(f"cannot tell whose idx files are in {root}. Give --dataset mnist or --dataset fashion_mnist.")
    return list(found)


def list_named(name: str, root: Path) -> list[Listing]:
    if not (folder := locate(name, root)):
        layout, files = LAYOUTS[name]
        raise UsageError(f"{name} is not in {root}: {root / layout} should hold {', '.join(files)}")
    try:
        return (_list_idx if name in _IDX_CLASSES else _list_stl10 if name == "stl10" else _list_cifar)(name, folder)
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise UsageError(f"{name} in {folder} is damaged ({error}). Delete it, and download it again.") from error


def idx_file(folder: Path, name: str) -> Path:
    return folder / name if (folder / name).is_file() else folder / f"{name}.gz"


def read_idx(file: Path) -> np.ndarray:
    """Checks gzip's CRC, the header and the length, which vouches for a file however it was compressed."""
    content = file.read_bytes()
    try:
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        if content[:4] not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
            raise ValueError("no idx header")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise UsageError(f"{file} is damaged ({error}). Delete it, and download it again.") from error


def identify_idx(folder: Path) -> str | None:
    return _FIRST_LABELS.get(tuple(read_idx(idx_file(folder, _IDX_FILES[1])).ravel()[:8].tolist()))


def _listing(name: str, split: str, pixels: np.ndarray | Store, labels: Any, classes: tuple[str, ...]) -> Listing:
    """The set's test split is its held-out one."""
    if isinstance(pixels, np.ndarray):
        if len(pixels) != len(labels):
            raise ValueError(f"{len(pixels):,} images have {len(labels):,} labels")
        pixels = TensorStore(torch.from_numpy(np.require(pixels, np.uint8, ["C", "W"])), f"{name}/{split}")
    if not 0 <= min(labels) <= max(labels) < len(classes):
        raise ValueError("a label is out of range")
    manifest = Manifest.of(pixels, arrow.numerals(0, len(labels)), split="train" if split == "train" else "test")
    column = Column("", partial(arrow.texts(classes).take, np.array(labels)), classes=classes, keeps_empty_classes=True)
    return Listing(manifest, name, labels=[column], label_source="the sample" if name == "sample" else name)


def _list_idx(name: str, folder: Path) -> list[Listing]:
    if (actual := identify_idx(folder)) not in (name, None):
        raise UsageError(f"{folder} holds the files of {actual}, not of {name}. Delete them, and check --mirror.")
    train, train_labels, test, test_labels = (read_idx(idx_file(folder, file)) for file in _IDX_FILES)
    return [
        _listing(name, "train", train[:, None], train_labels, _IDX_CLASSES[name]),
        _listing(name, "test", test[:, None], test_labels, _IDX_CLASSES[name]),
    ]


class _ArraysOnly(pickle.Unpickler):
    """CIFAR comes as pickles. This builds their arrays, and runs nothing else that a file may ask for."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            if name in ("ndarray", "dtype"):
                return getattr(np, name)
            if name == "_reconstruct":
                return np.empty(0).__reduce__()[0]  # its module differs between NumPy 1 and 2
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in the old protocol
            return str.encode
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _list_cifar(name: str, folder: Path) -> list[Listing]:
    def unpickle(file: str) -> dict[str, Any]:
        with (folder / file).open("rb") as stream:
            return _ArraysOnly(stream, encoding="latin1").load()

    def listing(split: str, files: list[str]) -> Listing:
        batches = [unpickle(file) for file in files]
        pixels = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
        return _listing(name, split, pixels, [n for batch in batches for n in batch[f"{fine}labels"]], classes)

    *train, test, meta = LAYOUTS[name][1]
    fine = "fine_" if name == "cifar100" else ""
    classes = tuple(unpickle(meta)[f"{fine}label_names"])
    return [listing("train", train), listing("test", [test])]


def _list_stl10(name: str, folder: Path) -> list[Listing]:
    def mapped(split: str) -> ArrayStore:
        file, shape = folder / f"{split}_X.bin", (3, 96, 96)
        count, rest = divmod(file.stat().st_size, math.prod(shape))
        if rest or not count:
            raise ValueError(f"{file.name} is truncated")
        return ArrayStore(StoredArray(file, "", (count, *shape), np.dtype(np.uint8)), axes=(0, 1, 3, 2))  # by columns

    def labelled(split: str) -> Listing:
        labels, store = np.fromfile(folder / f"{split}_y.bin", np.uint8).astype(np.int64) - 1, mapped(split)
        if len(labels) != store.shape[0]:
            raise ValueError(f"{store.shape[0]:,} images have {len(labels):,} labels")
        return _listing(name, split, store, labels, tuple((folder / "class_names.txt").read_text().split()))

    train, others = labelled("train"), mapped("unlabeled")
    numbers = arrow.numerals(len(train.manifest), len(train.manifest) + others.shape[0])
    return [train, Listing(Manifest.of(others, numbers, split=UNLISTED), name, labels=[]), labelled("test")]
