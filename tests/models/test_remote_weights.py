"""Weights at fsspec URLs."""

import io
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import huggingface_hub
import pytest
import timm
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support import ROOT, main, serving

import models
from models import ModelError
from models.formats.files import locate
from models.formats.remote import as_path

RUN = ROOT / "tests/compatibility/v1/finetune"


class Bucket(MemoryFileSystem):
    protocol = "weightbucket"
    cachable = False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("weightbucket://"))

    def get_file(self, remote, local, **keywords):
        self.fetched.append(remote.rpartition("/")[2])
        super().get_file(remote, local, **keywords)
        self.after_download(local)


@pytest.fixture
def bucket(monkeypatch):
    for name, value in {"store": {}, "pseudo_dirs": [""], "fetched": [], "after_download": lambda *_: None}.items():
        monkeypatch.setattr(Bucket, name, value, raising=False)
    fsspec.register_implementation("weightbucket", Bucket, clobber=True)
    return Bucket()


def with_bias(value):
    """Checkpoints of one size, as a run's are."""
    content, file = torch.load(RUN / "checkpoint-last.pth"), io.BytesIO()
    content["model"]["head.bias"].fill_(value)
    torch.save(content, file)
    return file.getvalue()


@pytest.mark.parametrize("end", ["", "/", "/checkpoint-last.pth"])
def test_a_run_in_memory_loads_as_it_does_from_a_disk(end, tmp_path):
    url = f"memory://{tmp_path.name}/run"
    fsspec.filesystem("memory").put(str(RUN), url, recursive=True)
    torch.testing.assert_close(models.load(url + end).state_dict(), models.load(f"file://{RUN}").state_dict())


@pytest.mark.parametrize("end", ["", "/"])
def test_a_run_that_a_web_server_lists_loads(end):
    with serving(RUN.parent) as (url, _):
        model = models.load(f"{url}/finetune{end}")
    torch.testing.assert_close(model.state_dict(), models.load(RUN).state_dict())


def test_only_the_needed_checkpoint_is_downloaded_and_only_once(bucket):
    bucket.pipe({f"/run/{name}": b"other" for name in ("checkpoint-best.pth", ".partial-1-checkpoint-last.pth")})
    bucket.pipe("/run/checkpoint-last.pth", with_bias(1))
    Bucket.after_download = lambda *_: time.sleep(0.1)
    with ThreadPoolExecutor(4) as ranks:
        copies = set(ranks.map(locate, ["weightbucket://run"] * 4))
    assert bucket.fetched == ["checkpoint-last.pth"] and models.load(copies.pop()).head.bias[0] == 1 and not copies


def test_a_file_that_changed_is_never_served_from_the_cache(bucket):
    for value in (1, 2):
        bucket.pipe("/run/checkpoint-last.pth", with_bias(value))
        assert models.load("weightbucket://run").head.bias[0] == value


def test_a_run_on_a_web_server_is_fetched_again_once_it_has_saved_again():
    Path("run").mkdir()
    with serving(Path.cwd()) as (url, _):
        for value in (1, 2):
            Path("run/checkpoint-last.pth").write_bytes(with_bias(value))
            os.utime("run/checkpoint-last.pth", (value, value))  # the server tells the time in whole seconds
            assert models.load(f"{url}/run").head.bias[0] == value


@pytest.mark.parametrize("root", ["ftp://me:secret@127.0.0.1:2121/runs", "memory://runs", "/runs"])
def test_a_path_prints_as_the_url_that_it_was_made_from(root):
    """Nothing connects: ranks and a sweep's runs get their folders as this text."""
    assert str((as_path(f"{root}/a/") / "b").parent / "c") == f"{root}/a/c"


def test_a_file_that_is_replaced_during_its_download_is_fetched_again(bucket):
    bucket.pipe("/a.pth", with_bias(1))
    Bucket.after_download = lambda *_: len(bucket.fetched) == 1 and bucket.pipe("/a.pth", with_bias(2))
    assert models.load("weightbucket://a.pth").head.bias[0] == 2


def test_a_download_that_was_cut_short_is_reported_and_not_kept(bucket):
    bucket.pipe("/a.pth", with_bias(1))
    Bucket.after_download = lambda _, local: io.FileIO(local, "w").close()
    with pytest.raises(ModelError, match=r"cannot download weightbucket:/+a\.pth: 0 of the"):
        models.load("weightbucket://a.pth")
    Bucket.after_download = lambda *_: None
    assert models.load("weightbucket://a.pth").head.bias[0] == 1


@pytest.mark.parametrize(
    ("path", "message"),
    [("run", "holds none of"), ("run/.partial-1-checkpoint-last.pth", "not finished"), ("typo", "does not exist")],
)
def test_an_unfinished_upload_is_never_taken(bucket, path, message):
    bucket.pipe("/run/.partial-1-checkpoint-last.pth", with_bias(1))
    with pytest.raises(ModelError, match=message):
        models.load(f"weightbucket://{path}")


def test_a_sharded_transformers_folder_in_a_bucket_gives_transformers_logits(bucket):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    theirs = ViTForImageClassification(ViTConfig(**sizes, image_size=16, patch_size=4, initializer_range=0.3)).eval()
    theirs.save_pretrained("vit", max_shard_size="8KB")
    bucket.put("vit", "/vit", recursive=True)
    bucket.pipe({"/vit/optimizer.pt": b"large", "/vit/model-00001-of-00099.safetensors": b"of an earlier save"})
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(models.load("weightbucket://vit")(images), theirs(images).logits, rtol=0, atol=1e-4)
    assert len(bucket.fetched) > 3 and not {"optimizer.pt", "model-00001-of-00099.safetensors"} & set(bucket.fetched)


def test_an_export_goes_from_a_bucket_to_a_bucket(bucket, tmp_path):
    bucket.pipe("/run/checkpoint-last.pth", with_bias(3))
    main("export", "--checkpoint weightbucket://run --format timm --output weightbucket://out")
    assert bucket.find("/out") == ["/out/config.json", "/out/model.safetensors"] and not list(tmp_path.iterdir())
    assert models.load("weightbucket://out").head.bias[0] == 3


def test_a_failed_upload_is_reported_and_leaves_the_earlier_export_whole(bucket, monkeypatch):
    def fail(self, local, remote, **keywords):
        self.pipe(remote, b"a part")
        raise ConnectionError("reset")

    flags = "--checkpoint weightbucket://a.pth --format timm --output weightbucket://out"
    bucket.pipe("/a.pth", with_bias(1))
    main("export", flags)
    monkeypatch.setattr(Bucket, "put_file", fail)
    with pytest.raises(ValueError, match=r"cannot write to weightbucket:/+out: reset"):
        main("export", flags)
    assert models.load("weightbucket://out").head.bias[0] == 1


@pytest.mark.parametrize("output", ["nowhere://bucket/out", "memory:/out", "http://127.0.0.1:1/out"])
def test_an_export_to_a_url_that_cannot_be_written_makes_no_local_folder(output, tmp_path):
    with pytest.raises(ValueError, match=re.escape(output)):
        main("export", f"--checkpoint {RUN} --format timm --output {output}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("source", ["timm/net@v2", "hf-hub:timm/net@v2", "someone/net@refs/pr/1"])
def test_every_shard_comes_from_the_revision_that_is_named(source, monkeypatch, tmp_path):
    """The Hub's download call is replaced by one that copies from a folder."""
    theirs = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models._hub.save_config_for_hf(theirs, tmp_path / "config.json")
    huggingface_hub.save_torch_model(theirs, tmp_path, max_shard_size="400KB")
    (tmp_path / "snapshot").mkdir()
    asked = []

    def download(name, revision, allow_patterns):
        asked.append(f"{name}@{revision}")
        for file in (file for pattern in allow_patterns for file in tmp_path.glob(pattern)):
            shutil.copy(file, tmp_path / "snapshot")
        return str(tmp_path / "snapshot")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(models.load(source)(images), theirs(images))
    assert set(asked) == {source.removeprefix("hf-hub:")} and len(list(tmp_path.glob("snapshot/model-*"))) > 1
