"""Parquet files, and what shards add to the basics in test_file_layouts.py."""

import json
import os
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from layouts import contents, greys, inputs, make, notes, opened, png, shard
from support import train

import models
from data_pipeline.readers.parquet_files import parquet_records
from util.errors import UsageError

NAMES = ["zebra", "unused", "ant"]


def hub_file(path, first_grey, labels, names=NAMES, **columns):
    """Written by the Hub's own library."""
    datasets = pytest.importorskip("datasets")
    images = [{"bytes": png(first_grey + n), "path": None} for n in range(len(labels))]
    rows = datasets.Dataset.from_dict({"image": images, "species": labels, **columns})
    features = {**rows.features, "image": datasets.Image(), "species": datasets.ClassLabel(names=names)}
    path.parent.mkdir(parents=True, exist_ok=True)
    rows.cast(datasets.Features(features)).to_parquet(path, batch_size=2)
    return path


def plain_file(path, **columns):
    pq.write_table(pa.table(columns), path)
    return path


def test_the_hubs_layout_gives_its_splits_and_its_classes_in_their_stored_order(tmp_path):
    root = make(tmp_path / "set", "preview.png")
    hub_file(root / "data/train-00000-of-00002.parquet", 0, [2, 0, 2], site=["x", "y", "z"])
    hub_file(root / "data/train-00001-of-00002.parquet", 3, [0], site=["x"])
    hub_file(root / "data/validation-00000-of-00001.parquet", 4, [0, 1], names=["ant", "zebra"])
    hub_file(root / "data/extra-00000-of-00001.parquet", 9, [0])
    pairs = [(0, "ant"), (1, "zebra"), (2, "ant"), (3, "zebra")]
    assert contents(root, "classes") == (pairs, [(4, "ant"), (5, "zebra")])
    splits = opened(root)
    assert (list(splits.class_names), splits.train.labels.tolist()) == (NAMES, [2, 0, 2, 0])
    assert splits.train.lasting_names()[3] == "data/train-00001-of-00002.parquet:row 1"
    assert splits.label_source.startswith('column "species"')
    assert contents(root / "data/train-{00000..00001}-of-00002.parquet") == (pairs, None)
    assert greys(inputs(root, channels=1)) == [9, 0, 1, 2, 3, 4, 5]


def test_withheld_labels_are_not_a_class_and_classes_of_one_name_stay_apart(tmp_path):
    hub_file(tmp_path / "train.parquet", 0, [0, 1], names=["crane", "crane "])
    hub_file(tmp_path / "test.parquet", 2, [-1, -1])
    assert contents(tmp_path, "classes") == ([(0, "crane (0)"), (1, "crane (1)")], None)
    hub_file(tmp_path / "train.parquet", 0, [0, -1])
    assert contents(tmp_path, "classes") == ([(0, "zebra"), (1, None)], None)


def test_plain_parquet_has_the_columns_and_the_doubts_of_any_table(tmp_path):
    images = [png(n) for n in range(3)]
    file = plain_file(
        tmp_path / "all.parquet", jpg=images, fine=[10, 9, 9], coarse=[*"aba"], split=["train"] * 2 + ["val"]
    )
    with pytest.raises(UsageError, match='"fine", "coarse"'):
        opened(file, "classes")
    assert contents(file, label_column="fine") == ([(0, "10"), (1, "9")], [(2, "9")])
    with pytest.raises(UsageError, match="segmentation"):
        opened(plain_file(file, image=images, annotation=images), "classes")
    with pytest.raises(UsageError, match="segmentation"):
        opened(plain_file(file, image=images, label=images), "classes")
    with pytest.raises(UsageError, match="multi-label"):
        opened(plain_file(file, image=images, labels=[[0, 1], [1], []]), "classes")
    assert contents(file, "optional")[0] == [(0, None), (1, None), (2, None)]


def test_parquet_may_list_files(tmp_path):
    make(tmp_path, "train/1.png", "train/2.png")
    plain_file(tmp_path / "train/metadata.parquet", file_name=["2.png", "1.png"], label=["a", "b"])
    assert contents(tmp_path, "classes")[0] == [(1, "a"), (0, "b")]


def test_several_sets_and_damaged_parquet_are_refused(tmp_path):
    for name in ("cropped", "full"):
        (tmp_path / name).mkdir()
        file = plain_file(tmp_path / name / "train-0.parquet", image=[png(0)])
    with pytest.raises(UsageError, match="several data sets: cropped, full"):
        opened(tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UsageError, match=r"train-0\.parquet is truncated"):
        opened(file)


def test_one_large_row_group_is_not_held_in_memory(tmp_path):
    rows = [np.random.default_rng(n).bytes(50_000) for n in range(1000)]
    pq.write_table(pa.table({"image": rows}), "big.parquet", use_dictionary=False, write_batch_size=16)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in parquet_records(tmp_path / "big.parquet", ["image"], 32)]
    assert len(held) == 1000 and 0 < max(held) < 15_000_000


def test_a_host_that_lacks_the_copy_of_a_parquet_file_makes_its_own(tmp_path):
    images = opened(plain_file(tmp_path / "a.parquet", image=[png(7), png(8)]), cache_dir="cache").train
    shutil.rmtree("cache")
    assert greys(images) == [7, 8]


def labelled_shard(path, grey, label):
    return shard(path, {"1.png": png(grey), "1.cls": label.encode()})


def labelled_parquet(path, grey, label):
    return plain_file(path, image=[png(grey)], label=[label])


@pytest.mark.parametrize(("name", "write"), [("a.tar", labelled_shard), ("a.parquet", labelled_parquet)])
def test_a_stale_or_damaged_index_is_never_believed(tmp_path, name, write):
    file = write(tmp_path / name, 0, "a")
    stat = file.stat()
    for grey, label in enumerate("bcd", 1):
        os.utime(write(file, grey, label), ns=(stat.st_atime_ns, stat.st_mtime_ns))
        assert contents(file, cache_dir="cache")[0] == [(grey, label)]
    assert len(list(tmp_path.glob("cache/*/*.images"))) <= 1
    for kept in tmp_path.glob("cache/*/*"):
        kept.write_bytes(kept.read_bytes()[:-30])
    assert contents(file, cache_dir="cache")[0] == [(3, "d")]


def test_a_second_start_does_not_read_the_shards_through(tmp_path, monkeypatch):
    file = labelled_shard(tmp_path / "a.tar", 5, "a")
    opened(file)
    monkeypatch.delattr(tarfile, "open")
    assert contents(file)[0] == [(5, "a")]


def test_shards_open_where_no_index_can_be_kept(tmp_path):
    file = labelled_shard(tmp_path / "a.tar", 5, "a")
    assert contents(file, cache_dir=str(file))[0] == [(5, "a")]
    assert "--cache_dir" in notes(file, cache_dir=str(file))


def test_patterns_take_lists_ranges_and_folders(tmp_path):
    for grey, name in enumerate(["train/a-08", "train/a-09", "val/a-08", "val/a-09"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        labelled_shard(tmp_path / f"{name}.tar", grey, "x")
    assert contents(tmp_path / "{train,val}/a-{08..09}.tar") == ([(0, "x"), (1, "x")], [(2, "x"), (3, "x")])
    assert contents(tmp_path / "train/a-{09,08}.tar")[0] == [(1, "x"), (0, "x")]
    for pattern, message in {
        "{08,07}": "a-07.tar, which does not",
        "{08,08}": "twice",
        "{0..99999999999}": "limit",
    }.items():
        with pytest.raises(UsageError, match=message):
            opened(tmp_path / f"train/a-{pattern}.tar")


@pytest.mark.parametrize(("key", "label"), [(None, "7"), ("species", "ant"), ("meta.site", "x"), ("kind.txt", "big")])
def test_labels_are_taken_from_the_key_that_the_user_names(tmp_path, key, label):
    record = json.dumps({"species": "ant", "meta": {"site": "x"}}).encode()
    file = shard(tmp_path / "a.tar", {"1.cls": b"7", "1.kind.txt": b"big\n", "1.json": record, "1.png": png(0)})
    with pytest.raises(UsageError, match=r'nothing under "specie": --label_key can be "cls", "kind\.txt", "species"'):
        opened(file, "classes", label_key="specie")
    assert contents(file, "classes", label_key=key)[0] == [(0, label)]


@pytest.mark.parametrize("second", [{"2.json": b"{oops"}, {"2.json": b'{"label": [1, 2]}'}])
def test_faulty_labels_in_a_shard_stop_only_a_classifier(tmp_path, second):
    file = shard(tmp_path / "a.tar", {"1.png": png(0), "1.cls": b"a", "2.png": png(1), **second})
    with pytest.raises(UsageError, match=r"a\.tar:2|multi-label"):
        opened(file, "classes")
    assert contents(file, "optional")[0] == [(0, None), (1, None)]


@pytest.mark.parametrize(("unit", "count", "limit"), [(b"[", 100_000, "64 levels"), (b"[],", 3_000_000, "8 MiB")])
def test_a_huge_or_deep_json_member_is_refused_against_a_limit(tmp_path, unit, count, limit):
    with pytest.raises(UsageError, match=f"limit of {limit}"):
        opened(shard(tmp_path / "a.tar", {"1.png": png(0), "1.json": unit * count}), "optional")


def test_brackets_in_a_caption_are_not_nesting(tmp_path):
    record = json.dumps({"caption": '"' + "[" * 500, "boxes": [[1]] * 500, "label": "a"}).encode()
    assert opened(shard(tmp_path / "a.tar", {"1.png": png(0), "1.json": record})).class_names == ("a",)


def test_a_classifier_trains_on_parquet_and_keeps_its_class_names(tmp_path):
    hub_file(tmp_path / "set/train.parquet", 0, [0, 2] * 8)
    hub_file(tmp_path / "set/test.parquet", 0, [2, 2, 0])
    train("linprobe", "set", "run", "--input_size 16 --epochs 1")
    assert list(models.load("run").card.class_names) == NAMES
