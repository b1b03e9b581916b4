"""--cache, --device_augment, and decoding small images in parallel. The device here is the CPU."""

import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from layouts import opened
from PIL import Image
from support import assert_same_run, in_processes, train, write_photos

from data_pipeline import read_image
from data_pipeline.decoding.images import UnreadableImage, is_plain_jpeg
from data_pipeline.loading import batches, in_memory
from data_pipeline.loading.batches import images_and_labels
from data_pipeline.loading.decoded_cache import cached
from data_pipeline.loading.loaders import TrainLoader
from data_pipeline.options import ReadingOptions
from data_pipeline.stores import encoded
from data_pipeline.views import ResizedCropView, ShiftView
from util.errors import UsageError


@pytest.fixture
def large():
    """Too large to be held in memory, and of three sizes."""
    for name, size in (("red", (80, 120)), ("green", (100, 70)), ("blue", (66, 66))):
        write_photos(Path("large"), {name: 6}, size, suffix="jpg")
    return Path("large")


def images_in(path, **options):
    return opened(path, channels=options.get("in_chans"), **options).train


def epoch(images, view, workers=0, batch_size=6, **settings):
    options = ReadingOptions(num_workers=workers)
    loader = TrainLoader(
        images, view, images_and_labels, options, batch_size=batch_size, max_unreadable=0.5, **settings
    )
    return [torch.cat(part).cpu() for part in zip(*loader, strict=True)], loader.unreadable


def add_awkward_files(folder):
    """Each is one that a bare JPEG decoder reads wrongly, or not at all."""
    with Image.open(folder / "red/000.jpg") as photo:
        sideways = photo.getexif()
        sideways[0x0112] = 6
        photo.save(folder / "red/001.jpg", exif=sideways)
        photo.convert("CMYK").save(folder / "red/002.jpg")
        photo.save(folder / "red/003.jpg", "PNG")
    content = (folder / "red/004.jpg").read_bytes()
    (folder / "red/004.jpg").write_bytes(content[: len(content) // 2])


def test_a_cached_run_is_the_same_run_and_decodes_nothing_the_second_time(large, monkeypatch):
    train("pretrain", large, "plain", "--max_steps 3 --min_crop 1 --input_size 72")
    train("pretrain", large, "first", "--max_steps 3 --min_crop 1 --input_size 72 --cache --num_workers 2")
    monkeypatch.setattr(encoded, "decode_image", None)
    train("pretrain", large, "second", "--max_steps 3 --min_crop 1 --input_size 72 --cache")
    assert_same_run("first", "plain")
    assert_same_run("second", "plain")


def test_large_images_are_cached_as_pillow_reduces_them(large):
    images = cached(images_in(large), Path("cache"), 68)
    assert {tuple(images.read(index).shape[1:]) for index in range(18)} == {(66, 66), (97, 68), (68, 102)}
    for index in range(18):
        found = images.read(index).permute(1, 2, 0).numpy().astype(int)
        with Image.open(images.name(index)) as photo:
            assert np.abs(found - photo.resize(found.shape[1::-1], Image.Resampling.BICUBIC)).max() <= 2
    assert len(pickle.dumps(images)) < 3 * 66 * 66  # less than one image


@pytest.mark.parametrize("layout", ["folder", "shard"])
def test_the_cache_follows_its_files_and_the_way_they_are_read(layout, large):
    def first_image(**options):
        if layout == "shard" and not Path("images.tar").exists():
            with tarfile.open("images.tar", "w") as tar:
                tar.add(large / "blue", "blue")
        return cached(images_in(large if layout == "folder" else "images.tar", **options), Path("cache"), 512).read(0)

    file = large / "blue/000.jpg"
    assert torch.equal(first_image(), read_image(file)) and torch.equal(first_image(in_chans=1), read_image(file, 1))
    add_awkward_files(large)
    shutil.copy(large / "red/001.jpg", file)
    Path("images.tar").unlink(missing_ok=True)
    assert [first_image(ignore_exif=ignore).shape[1:] for ignore in (False, True)] == [(120, 80), (80, 120)]


@pytest.mark.parametrize("kept", [0, 100, -8])
def test_a_cut_cache_is_made_again_and_a_killed_writers_file_is_removed(kept, large):
    file = cached(images_in(large), Path("cache"), 512).store.file
    content = file.read_bytes()
    file.write_bytes(content[:kept])
    abandoned = file.with_name(f".partial-1-{file.name}")
    abandoned.touch()
    assert cached(images_in(large), Path("cache"), 512).store.file.read_bytes() == content and not abandoned.exists()


def test_an_unreadable_file_is_still_named_through_the_cache(large):
    add_awkward_files(large)
    with pytest.raises(UnreadableImage, match=r"red/004\.jpg.*truncated"):
        cached(images_in(large), Path("cache"), 512).read(16)


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("pretrain", "--cache --cache_dir large/red/000.jpg/below", "Change --cache_dir"),
        ("pretrain", "--cache --cache_side 16", "would blur images of 32"),
        ("pretrain", "--device_augment --xla", "for eager PyTorch"),
        ("finetune", "--device_augment", "add --aa none"),
    ],
)
def test_what_cannot_work_is_refused(recipe, flags, message, large):
    with pytest.raises(UsageError, match=message):
        train(recipe, large, "run", flags)


def test_cached_features_tell_reduced_images_from_whole_ones(large, capsys):
    for number, flags in enumerate(["", "--cache --cache_side 40", "--cache --cache_side 40"]):
        train("linprobe", large, f"run{number}", f"--cache_features --max_steps 1 {flags}")
        assert ("features: reusing" in capsys.readouterr().out) == (number == 2)


@pytest.mark.processes
def test_two_ranks_share_one_cache(large):
    ranks = in_processes(train, "pretrain", large, "run", "--cache --cache_dir cache --max_steps 1", ranks=2)
    assert [rank.value["steps"] for rank in ranks] == [1, 1] and len(list(Path("cache").glob("*.bin"))) == 2


def test_a_batch_is_the_same_however_many_images_are_held_at_once(large, monkeypatch):
    expected, _ = epoch(images_in(large), ResizedCropView((24, 24)))
    for held, batch_size in ((40_000, 9), (0, 6), (1 << 30, 1)):
        monkeypatch.setattr(batches, "HELD_BYTES", held)
        found, _ = epoch(images_in(large), ResizedCropView((24, 24)), batch_size=batch_size)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_only_plain_jpegs_go_to_the_devices_decoder(large):
    add_awkward_files(large)
    contents = [file.read_bytes() for file in sorted((large / "red").iterdir())]
    assert [is_plain_jpeg(content, 3) for content in contents] == [True, False, False, False, False, True]
    assert not is_plain_jpeg(contents[0], 1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("view", [ResizedCropView((64, 64)), ShiftView((32, 32))], ids=type)
def test_the_devices_batches_are_the_hosts_awkward_files_included(view, workers, large):
    add_awkward_files(large)
    expected, unreadable = epoch(images_in(large), view)
    found, also_unreadable = epoch(images_in(large), view, workers, device_augment=True)
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=2)
    assert torch.equal(found[1], expected[1]) and list(unreadable) == list(also_unreadable) == [16]


def test_a_jpeg_that_breaks_the_devices_decoder_is_named_by_pillow(large, capsys):
    content = (large / "red/000.jpg").read_bytes()
    table = content.index(b"\xff\xc4") + 5  # the counts of a Huffman table
    (large / "red/000.jpg").write_bytes(content[:table] + b"\xff" * 16 + content[table + 16 :])
    _, unreadable = epoch(images_in(large), ResizedCropView((64, 64)), device_augment=True)
    assert "red/000.jpg" in unreadable[12] and "so Pillow does" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["pretrain", "cifar"])
def test_small_images_kept_on_the_device_give_the_same_run(recipe, photos):
    train(recipe, photos, "host", "--max_steps 2")
    train(recipe, photos, "device", "--max_steps 2 --device_augment")
    assert_same_run("device", "host")


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="it needs Linux and two cores")
def test_small_images_decoded_in_parallel_keep_their_order_and_labels(monkeypatch):
    monkeypatch.setattr(in_memory, "CHUNK", 4)
    write_photos(Path("small"), {"blue": 5, "red": 9})
    Path("small/red/002.png").write_bytes(b"")
    images, [error] = in_memory.in_memory(images_in("small"))
    names = sorted(str(file) for file in Path("small").rglob("*.png") if file.stat().st_size)
    assert "red/002.png" in error and images.labels.tolist() == [0] * 5 + [1] * 8
    assert torch.equal(images.pixels, torch.stack([read_image(name) for name in names]))
    assert all(images.name(index).endswith(name) for index, name in enumerate(names))
    write_photos(Path("small"), {"yellow": 1}, (16, 20))
    assert not in_memory.in_memory(images_in("small"))[0].is_batched
