"""Downloads come from a server on loopback, and torchvision's own readers are the reference."""

import gzip
import hashlib
import http.server
import io
import pickle
import struct
import tarfile
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from layouts import opened
from torchvision import datasets

from data_pipeline.readers import fetch
from data_pipeline.readers.fetch import download
from data_pipeline.readers.named import NAMED_SETS
from data_pipeline.stores import arrays
from util.errors import UsageError

CLASSES = {
    "cifar10": datasets.CIFAR10,
    "cifar100": datasets.CIFAR100,
    "mnist": datasets.MNIST,
    "fashion_mnist": datasets.FashionMNIST,
    "stl10": datasets.STL10,
}
LABELS = [9, 0, 0, 3, 0, 2, 7, 2]  # as Fashion-MNIST begins


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Serves `files` under /mirror. The sets' own addresses are redirected to /origin, so no test can leave."""
    state = SimpleNamespace(files={}, requests=[], cut=False, stall=False)
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if state.stall:
                finished.wait(5)
            elif (content := state.files.get(self.path.removeprefix("/mirror/"))) is None:
                self.send_error(404)
            else:
                self.send_response(200)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content[: len(content) // 2] if state.cut else content)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        address = f"http://127.0.0.1:{httpd.server_port}"
        state.mirror = f"{address}/mirror"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for published in CLASSES.values():
            if hasattr(published, "mirrors"):
                monkeypatch.setattr(published, "mirrors", [f"{address}/origin/"])
            else:
                monkeypatch.setattr(published, "url", f"{address}/origin/{published.filename}")
        threading.Thread(target=httpd.serve_forever, args=(0.005,), daemon=True).start()
        yield state
        finished.set()
        httpd.shutdown()


def fabricate(name, monkeypatch):
    """A tiny set in the published format, with torchvision's checksums set to match."""
    rng, published = np.random.default_rng(0), CLASSES[name]
    labels = LABELS if name == "fashion_mnist" else LABELS[::-1]

    def noise(*shape):
        return rng.integers(0, 256, (len(labels), *shape), np.uint8)

    if name.endswith("mnist"):
        files = {}
        for split in ("train", "t10k"):
            files[f"{split}-images-idx3-ubyte.gz"] = struct.pack(">4I", 2051, 8, 28, 28) + noise(28, 28).tobytes()
            files[f"{split}-labels-idx1-ubyte.gz"] = struct.pack(">2I", 2049, 8) + bytes(labels)
        return {file: gzip.compress(content) for file, content in files.items()}
    names, files = list("jihgfedcba"), [file for file, _ in published.train_list + published.test_list]
    if name == "stl10":
        members = {f: noise(3, 96, 96).tobytes() if "_X" in f else bytes(n + 1 for n in labels) for f in files}
        members["class_names.txt"] = "\n".join(names).encode()
    else:
        key = "labels" if name == "cifar10" else "fine_labels"
        members = {file: pickle.dumps({"data": noise(3072), key: labels}, protocol=2) for file in files}
        members[published.meta["filename"]] = pickle.dumps({published.meta["key"]: names})
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for file, content in members.items():
            member = tarfile.TarInfo(f"{published.base_folder}/{file}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    monkeypatch.setattr(published, "tgz_md5", hashlib.md5(archive.getvalue()).hexdigest())
    monkeypatch.setattr(f"{published.__module__}.check_integrity", lambda *args: True)
    return {published.filename: archive.getvalue()}


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    for index, (picture, label) in enumerate(theirs):
        assert np.array_equal(ours.read(index).permute(1, 2, 0), np.atleast_3d(picture))
        assert ours.labels[index] == label


@pytest.mark.parametrize("name", NAMED_SETS)
def test_a_set_is_downloaded_once_and_read_as_torchvision_reads_it(tmp_path, monkeypatch, server, name):
    server.files = fabricate(name, monkeypatch)
    download(name, tmp_path, server.mirror)
    assert set(server.requests) == {f"/mirror/{file}" for file in server.files}
    server.requests.clear()
    download(name, tmp_path, server.mirror + "/")
    assert not server.requests
    for splits in (opened(tmp_path, dataset=name), opened(tmp_path)):
        for images, split in ((splits.train, "train"), (splits.val, "test")):
            theirs = CLASSES[name](tmp_path, split if name == "stl10" else split == "train")
            assert_same(images, theirs)
            assert images.labels is not None
            assert list(splits.class_names) == [label.partition(" - ")[0] for label in theirs.classes]


def test_stl10_adds_its_unlabelled_images_where_no_labels_are_needed(tmp_path, monkeypatch, server):
    server.files = fabricate("stl10", monkeypatch)
    download("stl10", tmp_path, server.mirror)
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)
    message = pickle.dumps(opened(tmp_path, "optional", dataset="stl10"))
    assert len(message) < 96 * 96
    assert_same(pickle.loads(message).train, datasets.STL10(tmp_path, "train+unlabeled"))


@pytest.mark.parametrize(("name", "folder"), [("cifar10", ""), ("mnist", "MNIST/raw"), ("fashion_mnist", "")])
def test_files_put_there_by_hand_need_no_network(tmp_path, monkeypatch, server, name, folder):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for file, content in fabricate(name, monkeypatch).items():
        (tmp_path / folder / file).write_bytes(content)
    download(name, tmp_path)
    assert (len(opened(tmp_path, dataset=name).val), server.requests) == (8, [])


@pytest.mark.parametrize("fault", ["missing", "cut", "stall", "web page"])
@pytest.mark.parametrize(("name", "folder"), [("cifar100", ""), ("mnist", "MNIST/raw")])
def test_a_failed_download_leaves_nothing_and_says_what_to_put_where(
    tmp_path, monkeypatch, server, name, folder, fault
):
    files = fabricate(name, monkeypatch)
    server.files = {"missing": {}, "web page": dict.fromkeys(files, b"<html>")}.get(fault, files)
    server.cut, server.stall = fault == "cut", fault == "stall"
    if server.stall:
        monkeypatch.setattr(fetch, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(UsageError, match="timed out" if server.stall else "cannot download") as caught:
        download(name, tmp_path, server.mirror)
    assert f"Put {', '.join(files)} into {tmp_path / folder}" in str(caught.value)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [request for request in server.requests if "origin" in request]


def test_without_a_mirror_the_published_address_is_used(tmp_path, monkeypatch, server):
    server.files = {f"/origin/{file}": content for file, content in fabricate("cifar10", monkeypatch).items()}
    download("cifar10", tmp_path)
    assert set(server.requests) == {"/origin/cifar-10-python.tar.gz"}


def test_a_mirrors_query_follows_the_files_name(tmp_path, monkeypatch, server):
    server.files = {f"{file}?key=1": content for file, content in fabricate("cifar10", monkeypatch).items()}
    download("cifar10", tmp_path, f"{server.mirror}?key=1")
    assert len(opened(tmp_path).val) == 8


def test_fashion_mnist_is_never_taken_for_mnist(tmp_path, monkeypatch, server):
    server.files = fabricate("fashion_mnist", monkeypatch)
    with pytest.raises(UsageError, match="files of fashion_mnist, not of mnist"):
        download("mnist", tmp_path, server.mirror)
    for file, content in server.files.items():
        (tmp_path / file).write_bytes(content)
    with pytest.raises(UsageError, match="mnist is not in"):
        opened(tmp_path, dataset="mnist")


def test_a_cifar_file_cannot_call_functions(tmp_path):
    for file in ("train", "test", "meta"):
        (tmp_path / file).write_bytes(pickle.dumps(print))
    with pytest.raises(UsageError, match=r"asks to run builtins\.print"):
        opened(tmp_path, dataset="cifar100")


def test_the_built_in_sample_is_balanced_and_its_labels_fit_its_pictures():
    sample = opened(None)
    assert list(sample.class_names) == datasets.FashionMNIST.classes
    assert sample.train.pixels.shape == (10_000, 1, 28, 28)
    assert np.bincount(sample.train.labels).tolist() == [1000] * 10
    assert np.bincount(sample.val.labels).tolist() == [200] * 10
    train, val = (images.pixels.flatten(1).float().numpy() for images in (sample.train, sample.val))
    means = np.stack([train[sample.train.labels == label].mean(0) for label in range(10)])
    nearest = ((means**2).sum(1) - 2 * val @ means.T).argmin(1)
    assert (nearest == sample.val.labels).mean() > 0.6
