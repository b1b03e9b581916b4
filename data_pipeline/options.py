from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from util.cache import cache_folder
from util.given_data import Data
from util.options import option


@dataclass(frozen=True)
class ReadingOptions:
    """How image files are read, by recipes and tools alike."""

    images: str | None = option(None, "which files are images, as in '{split}/{label}/*.jpg'; unset: they are found")
    ignore_exif: bool = option(False, "leave photographs as stored, not turned upright, as the original programs did")
    bands: tuple[int, ...] = option((), "which bands to read, in order, from 0; unset: the checkpoint's, or all", low=0)
    frame: int | None = option(None, "which frame or slice of a volume, from 0; unset: a volume is refused", low=0)
    path_column: str | None = option(None, "a table's column of images, by heading or number; unset: it is found")
    encoding: str | None = option(None, "a table's, such as gbk; unset: UTF-8, UTF-16 or Windows-1252")
    num_workers: int | None = option(
        None,
        "loader processes; unset: a rank's cores but one, up to 24 for each device, and none beside a model on a CPU",
        low=0,
        high=256,
        runtime=True,
    )
    pin_mem: bool = option(True, "pin batches, for faster copies to a GPU", runtime=True)
    max_cache_gb: float | None = option(
        None, "the most that a host keeps of shards that it fetches; unset: half the disk's room", above=0, runtime=True
    )


@dataclass(frozen=True)
class SourceOptions(ReadingOptions):
    dataset: Literal["auto", "cifar10", "cifar100", "mnist", "fashion_mnist", "stl10"] = option(
        "auto", "a set to download into --data_path; auto is whatever is there, or else the built-in sample"
    )
    data_path: Data | None = option(
        None, "a folder, table, array, or Parquet or tar shards, which may be at a URL", aliases=("data_root",)
    )
    masks: str | None = option(None, "which files are masks, as in 'labels/{id}_mask.png'; unset: they are found")
    table: str | None = option(None, "which tables list the images, as in 'meta/{split}.txt'; unset: they are found")
    mirror: str | None = option(None, "download from this URL of a folder, and from nowhere else", runtime=True)
    in_chans: int | None = option(None, "channels; unset: the checkpoint's, or else the data's", low=1, high=4096)
    label_column: str | None = option(None, "a table's labels, by heading or number, or a,b,c; unset: they are found")
    label_key: str | None = option(None, "where tar shards keep labels: a key of .json members, or a member's suffix")
    blank: Literal["missing", "negative"] | None = option(
        None, "what an empty multi-label cell means: the image is unlabelled, or it lacks the class"
    )
    lenient_data: bool = option(False, "take the labels as they are written, however unlike the task's they look")
    group_column: str | None = option(None, "a column or key that no split may divide; unset: a patient's or group's")
    ignore_groups: bool = option(False, "look for no such column, and let the data's own split divide groups")
    val_data: Data | None = option(None, "held-out images, in place of the data's own split or a made one")

    @property
    def cache_path(self) -> Path:
        return cache_folder()


@dataclass(frozen=True)
class DataOptions(SourceOptions):
    val_share: float = option(0.1, "the share held out from data that has no val split", above=0, below=1)
    hold_out: bool = option(False, "evaluate on --val_share of the training images, to choose settings fairly")
    split_seed: int = option(0, "chooses the held-out images, apart from --seed so that runs share them", low=0)
    split_from: tuple[str, ...] = option((), "hold out what these runs or weights did, and score nothing they learnt")
    score_training_images: bool = option(False, "score images even if they were trained on, which flatters a model")
    train_images: int | None = option(None, "train on this many images, class-balanced and chosen by --seed", low=1)
    max_unreadable: float = option(0.05, "the share of files that may be unreadable", low=0, high=1, runtime=True)
    cache: bool = option(False, "decode image files once, into a memory-mapped file that later runs reuse")
    cache_side: int = option(512, "with --cache: scale larger images down to this shorter side", low=1, high=16384)
    cache_dir: str | None = option(None, "where caches are kept; unset: ~/.cache/vision-recipes", runtime=True)
    shuffle_shards: int | None = option(
        None,
        "how many fetched shards are mixed at a time; unset: up to 32, or all if sorted by class",
        low=1,
        high=2**15,
    )
    index_first: bool = option(False, "read all fetched shards before the first step, as a classifier does")
    device_augment: bool = option(False, "decode JPEGs and crop on the GPU, not in loader processes", runtime=True)

    @property
    def cache_path(self) -> Path:
        return Path(self.cache_dir).expanduser() if self.cache_dir else cache_folder()


@dataclass(frozen=True)
class MaskOptions:
    ignore_index: int | None = option(
        None, "marks unlabelled pixels; unset: 255, unless masks are just 0 and 255", low=-(2**15), high=2**16 - 1
    )
