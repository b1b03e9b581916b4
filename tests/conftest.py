import importlib.util
import ipaddress
import os
import socket
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
os.environ.update(OMP_NUM_THREADS="1", PJRT_DEVICE="CPU", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])  # for the processes that tests start
os.environ[
    "XLA_FLAGS"
] = (  # tiny models spend their time compiling. These change the CPU's machine code, not the graph
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)
os.environ.update(  # so that no S3 client uses real keys, or asks a cloud's metadata address for some
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="made-up",
    AWS_SECRET_ACCESS_KEY="made-up",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
    os.environ.pop(name, None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts compiles the project again
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))

import pytest  # noqa: E402
import torch  # noqa: E402
from s3_server import S3Bucket, running_s3_server  # noqa: E402
from support import scenes_of, skip_plots, unpacked_wheel, write_photos, write_scenes  # noqa: E402


def pytest_collection_modifyitems(items):
    """The file with slow shared fixtures goes first: one worker makes them once, and the run ends on short tests."""
    items.sort(key=lambda item: item.path.name != "test_xla_replicas.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and importlib.util.find_spec("torch_xla") is None:
        pytest.skip("torch_xla is not installed")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own folder and caches. Only those marked `hub` may look up a host that is not loopback."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda file: None)  # it guards only against a power cut, and takes a twentieth
    caches = tmp_path_factory.mktemp("caches")
    monkeypatch.setenv("XDG_CACHE_HOME", str(caches))
    monkeypatch.setenv("TORCH_HOME", str(caches))
    if request.node.get_closest_marker("hub"):
        return
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **keywords):
        assert host in (None, "localhost") or (host[0] in "1:" and ipaddress.ip_address(host).is_loopback), host
        return resolve(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)


@pytest.fixture(autouse=True)
def plots_where_asked(request, monkeypatch):
    if not request.node.get_closest_marker("plots"):
        skip_plots(monkeypatch.setattr)


@pytest.fixture(scope="session")
def s3_server():
    with running_s3_server() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    """A new bucket on an S3 server on loopback."""
    return S3Bucket(s3_server)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes that differ in colour: 48 training and 13 held-out images of 16×16."""
    root = tmp_path_factory.mktemp("photos")
    write_photos(root / "train", {"red": 16, "green": 16, "blue": 16})
    write_photos(root / "val", {"red": 4, "green": 4, "blue": 5}, seed=1)
    write_scenes(scenes_of(root) / "train", [(16, 16)] * 48)
    write_scenes(scenes_of(root) / "val", [(16, 16), (41, 23), (9, 30), (16, 16), (11, 13)], seed=1)
    (scenes_of(root) / "classes.txt").write_text("red\ngreen\nblue\n")
    return root


@pytest.fixture(scope="session")
def scenes(photos):
    """48 training images of 16×16 with masks, and 5 held-out ones of other sizes too."""
    return scenes_of(photos)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """The project's wheel, unpacked as pip would. `support.installed(wheel, ...)` runs Python on it."""
    return unpacked_wheel(ROOT, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def table(photos, tmp_path_factory):
    """The photos with `tags` for multilabel, `hue` and `heat` for regression, and a `batch` to group by."""
    labels = {"red": ("warm|rose", 0, 1900.5), "green": ("cool|leaf", 120, 1400), "blue": ("cool", 240, 1000.25)}
    lines = ["path,split,tags,hue,heat,colour,batch"]
    for file in sorted(photos.glob("*/*/*.png")):
        split, colour = file.parts[-3:-1]
        lines.append(",".join(map(str, [file, split, *labels[colour], colour, f"{split}-{int(file.stem) // 2}"])))
    file = tmp_path_factory.mktemp("table") / "labels.csv"
    file.write_text("\n".join(lines))
    return file
