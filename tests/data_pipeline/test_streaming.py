"""Shards that are fetched: their order, their cache and their formats. test_streamed_runs.py trains on them."""

import bz2
import gc
import gzip
import json
import lzma
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from layouts import contents, make, opened, png, shard
from shard_server import numbered, numbers_in, serving_shards, write_shards

from data_pipeline.digests import image_digests
from data_pipeline.index_cache import keep, kept
from data_pipeline.labels.skew import is_sorted_by_class
from data_pipeline.loading.batches import images_and_labels
from data_pipeline.loading.loaders import TrainLoader
from data_pipeline.opening import open_here
from data_pipeline.options import DataOptions
from data_pipeline.purpose import Deferral, Purpose
from data_pipeline.streaming import transfers
from data_pipeline.streaming.cache import ShardCache
from data_pipeline.streaming.order import count_lanes, in_lanes, share_of
from data_pipeline.streaming.read_ahead import ShardFailure
from data_pipeline.views import CentreView
from data_pipeline.workers import lasting_workers
from util.errors import RunError, UsageError


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "PAUSES", (0.0, 0.0))
    Path("set").mkdir()
    with serving_shards(tmp_path / "set") as server:
        yield server


def deferred(url, **options):
    options = DataOptions(data_path=str(url), **options)
    return open_here(options, Purpose(deferral=Deferral(0.1, 4, {}))).train, options


def epochs(url, count=1, **options):
    images, options = deferred(url, **options)
    loader, seen = TrainLoader(images, CentreView((16, 16)), images_and_labels, options, batch_size=4), []
    with lasting_workers():
        for epoch in range(count):
            loader.set_epoch(epoch, is_last=epoch == count - 1)
            seen.append([number for batch, _ in loader for number in numbers_in(batch)])
    return seen


@pytest.mark.parametrize("seed", range(20))
def test_a_step_holds_the_same_images_on_any_number_of_ranks_and_none_is_left_out(seed):
    generator = np.random.default_rng(seed)
    shard_of = np.repeat(np.arange(count := generator.integers(3, 150)), generator.integers(1, 40, count))
    lanes, step = count_lanes(shard_of, None, None), 12 * int(generator.integers(1, 4))
    order = in_lanes(shard_of, lanes, seed, 0)
    assert sorted(order) == list(range(len(shard_of))) and (order != in_lanes(shard_of, lanes, seed, 1)).any()
    alone = share_of(order, lanes, step, 0, 1).reshape(-1, step)
    assert set(alone.ravel()) == set(order) and alone.size - len(order) < step
    for ranks in (2, 3, 4):
        parts = [share_of(order, lanes, step, rank, ranks).reshape(len(alone), -1) for rank in range(ranks)]
        assert (np.sort(np.hstack(parts)) == np.sort(alone)).all()


def test_at_imagenets_size_a_step_mixes_32_shards_and_each_host_needs_its_own_share():
    shard_of = np.arange(128_116) * 1024 // 128_116
    order = in_lanes(shard_of, lanes := count_lanes(shard_of, None, None), 0, 0)
    assert np.median([len(set(step)) for step in shard_of[order[: 400 * 320]].reshape(-1, 320)]) >= 32
    for hosts in (2, 8, 32):
        needed = [len(set(shard_of[share_of(order, lanes, 4096, host, hosts)])) for host in range(hosts)]
        assert max(needed) <= 1024 / hosts + 2


@pytest.mark.parametrize(
    ("classes", "shards", "size"), [(2, 12, 50), (10, 16, 20), (1000, 100, 1000), (21000, 64, 500)]
)
def test_shards_that_are_sorted_by_class_are_told_from_shuffled_ones_and_all_mixed(classes, shards, size):
    shard_of, labels = np.arange(shards * size) // size, np.arange(shards * size) * classes // (shards * size)
    shuffled = np.random.default_rng(0).permutation(labels)
    assert not is_sorted_by_class(shuffled, shard_of) and count_lanes(shard_of, shuffled, None)
    assert count_lanes(shard_of, labels, 4) == 4
    assert (count_lanes(shard_of, labels, None) is None) == (classes < size * 10)  # or no batch could show them all


@pytest.mark.parametrize("workers", [0, 2])
def test_half_a_cache_is_never_passed_and_each_shard_is_fetched_about_once_an_epoch(workers, web):
    half, peaks = write_shards("set", 24) // 2, [0]

    def measure(*_):
        with suppress(FileNotFoundError):
            peaks.append(sum(file.stat().st_size for file in Path("cache/shards").iterdir()))

    web.before = measure
    seen = epochs(web.url, 3, max_cache_gb=half / 1e9, cache_dir="cache", num_workers=workers)
    measure()
    assert all(sorted(epoch) == list(range(192)) for epoch in seen) and seen[0] != seen[1]
    assert half / 2 < max(peaks) <= half and 2 * 24 < web.fetched.total() <= 3 * 24 + 2
    web.fetched.clear()
    assert epochs(web.url, 3, cache_dir="roomy") == seen and set(web.fetched.values()) == {1}
    assert epochs(web.url, 1, cache_dir="roomy") == seen[:1] and set(web.fetched.values()) == {1}


def test_a_cache_that_barely_holds_the_open_shards_is_slow_but_right_and_a_smaller_one_is_refused(web):
    one = write_shards("set") / 12 / 1e9
    assert epochs(web.url, max_cache_gb=4.2 * one, cache_dir="tight", num_workers=1) == epochs(web.url)
    with pytest.raises(UsageError, match=r"read at one time take .* Raise --max_cache_gb, or mix fewer"):
        epochs(web.url, max_cache_gb=1.5 * one, cache_dir="small")
    with pytest.raises(UsageError, match=r"fetching .*train-\d+\.tar takes .* Raise --max_cache_gb"):
        epochs(web.url, max_cache_gb=0.5 * one, cache_dir="smaller")


def test_what_a_killed_fetch_left_is_removed_and_a_cut_copy_is_fetched_again(web):
    write_shards("set")
    expected, cache = epochs(web.url, cache_dir="cache"), ShardCache(Path("cache"), 1.0)
    for name in ("download", "claim"):
        cache.scratch("killed", name).write_text("999999999")
    for copy in cache.folder.glob("?" * 32):
        copy.write_bytes(copy.read_bytes()[:-100])
    with cache.fetching("other", stop := threading.Event()):
        cache.claim("other", 100, "other", stop)
    assert epochs(web.url, cache_dir="cache") == expected and len(list(cache.folder.iterdir())) == 12


NAMES = [f"train-{place:02}.tar" for place in range(12)]
PUBLISHED = {
    "open_clip": {"sizes.json": dict.fromkeys(NAMES, 8)},
    "timm": {"_info.json": {"splits": {"train": {"filenames": NAMES, "shard_lengths": [8] * 12}}}},
    "wids": {"wids-meta.json": {"shardlist": [{"url": name, "nsamples": 8} for name in NAMES]}},
    "img2dataset": {name.replace(".tar", "_stats.json"): {"count": 10, "successes": 8} for name in NAMES},
    "nothing": {"info.json": ["a", "list"], "sizes.json": {"train-00.tar": "many"}},
}


@pytest.mark.parametrize("publisher", PUBLISHED)
def test_published_counts_spare_the_first_pass_and_others_are_found_once(publisher, web):
    write_shards("set", counts=False)
    for name, content in PUBLISHED[publisher].items():
        Path("set", name).write_text(json.dumps(content))
    for _ in range(2):
        assert len(deferred(f"{web.url}/train-{{00..11}}.tar?token=secret", max_cache_gb=7e-5)[0]) == 96
        assert web.fetched.total() == (12 + 2 if publisher == "nothing" else 2)  # two tell the images' depth


def test_a_wrong_published_count_is_refused_by_name(web):
    write_shards("set")
    Path("set/sizes.json").write_text(json.dumps(dict.fromkeys(NAMES, 7)))
    with pytest.raises(ShardFailure, match=r"train-\d+\.tar holds 8 images, and sizes.json says 7"):
        epochs(web.url)


@pytest.mark.parametrize("fault", ["error", "cut", "hang"])
def test_a_failed_fetch_is_tried_again_and_then_named(fault, web, monkeypatch):
    write_shards("set", 6)
    monkeypatch.setattr(transfers, "SILENT_SECONDS", 0.2 if fault == "hang" else 60)
    web.before = lambda name, nth: fault if name == "train-03.tar" and nth < 3 else None
    assert sorted(epochs(web.url)[0]) == list(range(48)) and web.fetched["train-03.tar"] >= 3
    web.before = lambda name, nth: fault if name == "train-03.tar" else None
    with pytest.raises(RunError, match=r"cannot fetch http://.*/train-03\.tar, in 3 attempts"):
        epochs(web.url, cache_dir="other")


def test_a_shard_that_changes_during_the_run_is_refused_though_its_size_is_the_same(web):
    write_shards("set")

    def replace_all(name, nth):
        if web.fetched.total() == 8:
            for file in Path("set").glob("*.tar"):
                os.utime(file, (1e9, 1e9))

    web.before = replace_all
    with pytest.raises(ShardFailure, match=r"train-\d+\.tar has changed") as caught:
        epochs(web.url)
    assert caught.value.exit_status == 2


COMPRESSORS = {
    "tar.gz": gzip.compress,
    "tgz": gzip.compress,
    "tar.bz2": bz2.compress,
    "TAR.XZ": lzma.compress,
    "tar.zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_shard_holds_what_the_plain_one_does_on_a_disk_and_at_a_url(suffix, web):
    record = json.dumps({"patient_id": "p", "kind": "k"}).encode()
    plain = shard(
        Path("plain.tar"), {"a/1.json": record, "a/1.png": png(5), "a/1.cls": b"x", "2.png": png(9), "2.cls": b"y"}
    )
    packed = COMPRESSORS[suffix](plain.read_bytes())
    (file := Path(f"set/a.{suffix}")).write_bytes(packed)
    digests = []
    for path in (plain, file, "set", f"{web.url}/{file.name}"):
        assert contents(path) == ([(5, "x"), (9, "y")], None)
        manifest = opened(path).train.manifest
        assert manifest.column("group").to_pylist() == ["p", None]
        digests.append(image_digests(manifest, np.arange(2), Path("cache")).tolist())
    assert digests[1:] == digests[:-1]
    file.write_bytes(packed[: len(packed) * 2 // 3])
    with pytest.raises(UsageError, match="is truncated"):
        opened(file)


def test_tar_files_that_were_joined_are_refused_and_not_read_in_part():
    first, second = (shard(Path(f"{n}.tar"), {f"{n}.png": png(n)}).read_bytes() for n in range(2))
    Path("both.tar").write_bytes(first + second)
    with pytest.raises(UsageError, match="goes on after"):
        opened("both.tar", "optional")


def test_a_bucket_lists_as_the_same_folder_on_a_disk_does(s3):
    write_shards("set/train", 3, counts=False)
    write_shards("set/val", 1, split="val", first=100, counts=False)
    write_shards("set/test", 1, split="test", first=200, counts=False)
    for file in Path("set").rglob("*.tar"):
        s3.write(file.relative_to("set").as_posix(), file.read_bytes())
    for end in ("", "/", "/train", "/{train/train,val/val}-00.tar", "/train/train-{02,00}.tar"):
        assert contents(s3.url + end) == contents(f"set{end}")
        assert opened(s3.url + end).train.lasting_names() == opened(f"set{end}").train.lasting_names()
    assert contents("set/train", val_data=f"{s3.url}/val") == contents("set")
    for end, message in {
        "/train/train-{02..03}.tar": "train-03.tar does not exist",
        "/other": "does not exist",
        "/train/*.tar": "Give its folder, or a range",
        "-of-{0..99999999}.tar": "limit",
    }.items():
        with pytest.raises(UsageError, match=message):
            opened(s3.url + end)


def test_parquet_in_a_bucket_is_counted_by_its_footers_and_keeps_its_columns(s3):
    names = {"info": {"features": {"kind": {"_type": "ClassLabel", "names": ["even", "odd"]}}}}
    Path("set").mkdir()
    for place in range(8):
        numbers = range(place * 6, place * 6 + 6)
        images = pa.array([{"bytes": numbered(number), "path": None} for number in numbers])
        table = pa.table({"image": images, "kind": [number % 2 for number in numbers]})
        pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(names)}), f"set/train-{place}.parquet")
        s3.write(f"train-{place}.parquet", Path(f"set/train-{place}.parquet").read_bytes())
    assert len(deferred(s3.url, cache_dir="cache")[0]) == 48 and len(list(Path("cache/shards").iterdir())) == 2
    assert sorted(epochs(s3.url)[0]) == list(range(48))
    assert contents(s3.url) == contents("set") and opened(s3.url).class_names == ("even", "odd")


def test_loose_files_at_a_url_are_refused_with_the_advice_to_shard_them(web):
    make(Path("set"), "cat/1.png", "dog/2.png")
    pq.write_table(pa.table({"path": ["cat/1.png"], "label": ["cat"]}), "list.parquet")
    urls = [web.url, f"{web.url}/cat/1.png", f"{web.url}/list.csv", Path("set").absolute().as_uri()]
    for url in (*urls, Path("list.parquet").absolute().as_uri()):
        with pytest.raises(UsageError, match="Pack the images into tar shards"):
            opened(url)


def test_threads_read_kept_indexes_while_the_collector_lets_others_run():
    keep(Path("index"), {"digests": np.arange(3)}, pytest.fail)

    def read(depth):
        return read(depth - 1) if depth else kept(Path("index"))["digests"].tolist()

    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: sys._getframe(1).f_code.co_name == "parse" and time.sleep(1e-4))
    gc.set_threshold(1, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(read, [0, 1, 2, 3] * 25)) == [[0, 1, 2]] * 100
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
