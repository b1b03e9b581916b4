"""Arrays that stay mapped, caches that follow their files, sizes past the limits, and results that go to URLs."""

import io
import os
import pickle
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from layouts import opened
from PIL import Image
from support import assert_same_run, main, train

from benchmarks import large_sets
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.decoded_cache import cached
from data_pipeline.loading.in_memory import in_memory
from data_pipeline.stores import arrays
from evaluation.pictures import sheet
from util.errors import RunError, UsageError


@pytest.mark.parametrize(("dtype", "flags"), [(np.uint8, "--in_chans 1"), (np.float64, "")])
def test_a_mapped_array_gives_the_run_of_one_in_memory_and_is_never_copied(dtype, flags, monkeypatch):
    np.save("a.npy", np.random.default_rng(0).integers(256, size=(40, 16, 16, 3)).astype(dtype))
    train("pretrain", "a.npy", "held", f"--max_steps 2 {flags}")
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(ImageSet, "pixels", None)
    train("pretrain", "a.npy", "mapped", f"--max_steps 2 {flags}")
    assert_same_run("mapped", "held")
    images, _ = in_memory(opened("a.npy", full_precision=None).train.subset(np.arange(30)))
    assert images.batch(np.arange(3)).shape == (3, 3, 16, 16) and len(pickle.dumps(images)) < 30 * 3 * 16 * 16 / 2


def test_a_cache_sees_a_change_that_keeps_a_files_size_and_date_and_files_that_swap_names():
    def greys():
        images = cached(opened("data").train, Path("cache"), 512)
        return images.batch(np.arange(2))[:, 0, 0, 0].tolist()

    Path("data").mkdir()
    first, second = Path("data/a.bmp"), Path("data/b.bmp")
    for file, grey in ((first, 10), (second, 20)):
        Image.new("L", (4, 4), grey).save(file)
        os.utime(file, (1, 1))
    assert greys() == [10, 20]
    Image.new("L", (4, 4), 30).save(first)
    os.utime(first, (1, 1))
    assert greys() == [30, 20]
    first.rename("spare"), second.rename(first), Path("spare").rename(second)
    assert greys() == [20, 30]


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it needs Linux")
def test_the_benchmark_of_large_sets_reuses_its_cache(monkeypatch, capsys):
    monkeypatch.setattr(large_sets, "in_fresh_process", lambda data, *flags: large_sets.one_step(data, flags))
    found = large_sets.main(["--megabytes", 1, "--images", 100, "--folder", "."])
    assert len(found) == 3 and capsys.readouterr().out.count("cache: reusing") == 2


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("pretrain", "--depth 10000000", "at most 1024"),
        ("pretrain", "--decoder_embed_dim 4000000", "at most 16384"),
        ("pretrain", "--decoder_embed_dim 16384 --decoder_depth 1024", "billion weights"),
        ("pretrain", "--decoder_embed_dim 16384 --decoder_downsampling 256", "billion weights"),
        ("finetune", "--embed_dim 16384 --depth 1024", "billion weights"),
        ("finetune", "--input_size 16384", "16,777,216 patches"),
        ("cifar", "--input_size 1000000", "at most 16384"),
    ],
)
def test_a_model_that_no_machine_holds_is_refused_before_the_data_is_looked_at(recipe, flags, message):
    with pytest.raises(UsageError, match=message):
        train(recipe, "nowhere", "run", flags)


def test_tools_read_a_checkpoint_at_a_url_and_write_their_results_there(photos, tmp_path, monkeypatch):
    bucket, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for recipe in ("pretrain", "linprobe"):
        train(recipe, photos, recipe, "--max_steps 1")
        bucket.put_file(f"{recipe}/checkpoint-last.pth", f"{root}/{recipe}/checkpoint-last.pth")
    for tool, run, name in (
        ("embed", "pretrain", "a.npz"),
        ("predict", "linprobe", "a.csv"),
        ("visualize", "pretrain", "a.png"),
    ):
        main(tool, f"--checkpoint {run} --input {photos}/val --output {name}")
        main(tool, f"--checkpoint {root}/{run} --input {photos}/val --output {root}/out/{name}")
    assert all(bucket.cat(f"{root}/out/{name}") == Path(name).read_bytes() for name in ("a.csv", "a.png"))
    assert np.array_equal(
        np.load(io.BytesIO(bucket.cat(f"{root}/out/a.npz")))["features"], np.load("a.npz")["features"]
    )
    assert not list(Path().glob("memory*"))

    embed = f"--checkpoint pretrain --input {photos}/val --output"
    for output, message in (("http://127.0.0.1/a.npz", "cannot be written"), ("memory:/a.npz", "lacks a slash")):
        with pytest.raises(ValueError, match=message):
            main("embed", f"{embed} {output}")
    monkeypatch.setattr(type(bucket), "put_file", None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(RunError, match="kept in") as caught:
        main("embed", f"{embed} {root}/b.npz")
    assert len(np.load(str(caught.value).rpartition("kept in ")[2])["paths"]) == 13


def test_row_names_in_any_script_are_drawn_apart():
    images = torch.zeros(1, 3, 8, 8, dtype=torch.uint8)
    assert (
        len({sheet(images, 1, [name]).tobytes() for name in ("猫", "犬", "кот", "кит", "caf\udce9", "caf\udce8")}) == 6
    )
