"""Tiny recipes, tiny data, and real processes that start quickly."""

import functools
import http.server
import importlib
import json
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import site
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten_with_path

ROOT = Path(__file__).resolve().parent.parent
REFERENCE = ROOT / "tests" / "reference"
TEACHER = ROOT / "tests/compatibility/v1/pretrain/checkpoint-last.pth"

_VIT = "--embed_dim 16 --depth 2 --num_heads 2 --epochs 2 --warmup_epochs 0.5 --batch_size 8"
TINY = {
    "pretrain": f"--model mae_vit_micro_patch4 {_VIT} --decoder_embed_dim 8 --decoder_num_heads 2 --lr 3e-3",
    "finetune": f"--model vit_micro_patch4 {_VIT} --lr 1e-2 --mixup 0.8 --cutmix 1 --model_ema --model_ema_decay 0.9",
    "linprobe": f"--model vit_micro_patch4 {_VIT} --lr 1",
    "cifar": "--config quickstart --widths 8 8 --epochs 2 --batch_size 8",
    "biggan": "--config quickstart --G_ch 2 --D_ch 2 --dim_z 8 --epochs 2 --batch_size 8 --ema_start 2",
    "distill": f"--teacher {TEACHER} --model vit_micro_patch4 {_VIT} --lr 3e-3",
    "adapt": f"--model vit_micro_patch4 {_VIT} --lr 3e-3",
    "segment": f"--model vit_micro_patch4 {_VIT} --head_width 8 --color_jitter 0.2 --lr 1e-2",
}
CONVOLUTIONAL = "--embed_dim -1 --depth -1 --num_heads -1 --decoder_num_heads -1"  # unsets the tiny ViT's sizes
OF_THE_WEIGHTS = "--model none --embed_dim -1 --depth -1 --num_heads -1"  # so that a checkpoint gives the network
SMALLNET = f"{CONVOLUTIONAL} --model smallnet --model_fields widths=8,8"
MULTILABEL = "--data_path {table} --task multilabel --label_column tags"  # for the fixture `table`
REGRESSION = "--data_path {table} --task regression --label_column hue,heat"
EXAMPLES = {"ijepa": f"--model vit_micro_patch4 {_VIT} --patch_size 2 --predictor_depth 1 --lr 3e-3"}
_AS_KEYWORDS = {"embed_dim": 16, "depth": 2, "num_heads": 2, "epochs": 2, "warmup_epochs": 0.5, "batch_size": 8}
TINY_KEYWORDS = {  # the same runs, for `api`
    recipe: {"precision": "fp32", "device": "cpu"} | keywords
    for recipe, keywords in {
        "pretrain": dict(_AS_KEYWORDS, model="mae_vit_micro_patch4", decoder_embed_dim=8, decoder_num_heads=2, lr=3e-3),
        "finetune": dict(_AS_KEYWORDS, model="vit_micro_patch4", lr=1e-2, mixup=0.8),
        "biggan": {"config": "quickstart", "G_ch": 2, "D_ch": 2, "dim_z": 8, "batch_size": 8},
    }.items()
}


def arguments(recipe, data, output, flags=""):
    tiny = (TINY | EXAMPLES)[recipe]
    data = scenes_of(data) if recipe == "segment" and scenes_of(data).exists() else data
    return f"{tiny} --precision fp32 --device cpu --data_path {data} --output_dir {output} {flags}".split()


def main(name, argv):
    prefix = "examples." if name in EXAMPLES else "main_" if name in TINY else "tools."
    module = importlib.import_module(prefix + name)
    return module.main(argv.split() if isinstance(argv, str) else argv)


def train(recipe, data, output, flags=""):
    return main(recipe, arguments(recipe, data, output, flags))


def checkpoint(folder, name="last"):
    return torch.load(Path(folder) / f"checkpoint-{name}.pth", weights_only=True)


def log_lines(folder):
    return [json.loads(line) for line in (Path(folder) / "log.txt").read_text().splitlines()]


def tensors(nested):
    return {str(path): leaf for path, leaf in tree_flatten_with_path(nested)[0] if isinstance(leaf, torch.Tensor)}


def assert_same_run(ours, theirs):
    torch.testing.assert_close(tensors(checkpoint(ours)), tensors(checkpoint(theirs)), rtol=0, atol=0)
    assert log_lines(ours) == log_lines(theirs)


def assert_same_moments(ours, theirs, tolerance=1e-4):
    """Adam's update hides a wrongly scaled gradient, and its moments do not."""
    saved = checkpoint(ours), checkpoint(theirs)
    for name in ["optimizer", *(name for name in saved[1] if name.endswith("_optimizer"))]:
        states = [each[name]["state"] for each in saved]
        for key in states[1][0].keys() - {"step"}:
            found, expected = (torch.cat([state[i][key].flatten() for i in sorted(state)]) for state in states)
            assert (found - expected).norm() <= tolerance * expected.norm(), f"{key} of {name}"


def write_photos(folder, counts, size=(16, 16), seed=0, suffix="png"):
    """Smooth noise over a colour that the class's name decides."""
    generator = np.random.default_rng(seed)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        colour = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}.get(name, (120, 120, 120))
        for index in range(count):
            coarse = np.clip(generator.normal(colour, 35, (4, 4, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC).save(
                folder / name / f"{index:03}.{suffix}"
            )


def scenes_of(photos):
    """The images with masks that segmentation takes in place of the fixture `photos`."""
    return Path(f"{photos}-scenes")


def scene(generator, size):
    """A green and a blue box on red, and a strip of 255 that is unlabelled."""
    mask = np.zeros(size, np.uint8)
    for number in (1, 2):
        top, left = (generator.integers(0, side - side // 3) for side in size)
        mask[top : top + size[0] // 2, left : left + size[1] // 2] = number
    image = np.clip(generator.normal(40 + 160 * np.eye(3)[mask], 20), 0, 255).astype(np.uint8)
    mask[: generator.integers(0, 4)] = 255
    return image, mask


def write_scenes(folder, sizes, seed=0):
    generator = np.random.default_rng(seed)
    for index, size in enumerate(sizes):
        for part, pixels in zip(("images", "masks"), scene(generator, size), strict=True):
            (folder / part).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / part / f"{index:03}.png")


def write_geotiff(file, values, **settings):
    """By GDAL. `values` are [bands, height, width]."""
    import rasterio

    Path(file).parent.mkdir(parents=True, exist_ok=True)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 399_960, 0, -10, 5_800_020)}
    shape = dict(zip(("count", "height", "width"), values.shape, strict=True))
    with rasterio.open(file, "w", "GTiff", dtype=values.dtype, **shape, **place | settings) as written:
        written.write(values)
    return file


def hub_folder(name):
    from models import ModelError
    from models.formats.files import locate

    try:
        return locate(name)
    except ModelError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")


@contextmanager
def serving(folder):
    """Yields a loopback URL of the folder, and the list of the paths that are asked for."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_GET(self):
            requests.append(self.path)
            super().do_GET()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}", requests
    finally:
        server.shutdown()
        server.server_close()


def command(*words, **environment):
    """A fresh interpreter, as a user starts one."""
    return subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, timeout=600, env=os.environ | environment
    )


def unpacked_wheel(source, folder):
    from hatchling.builders.wheel import WheelBuilder

    [built] = WheelBuilder(str(source)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(built) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def installed(wheel, *words, **environment):
    """A fresh interpreter that has the unpacked wheel and the libraries. `-S` hides an editable install."""
    libraries = os.pathsep.join([str(wheel), *site.getsitepackages()])
    return command("-S", *words, **{"PYTHONPATH": libraries} | environment)


@dataclass
class Ended:
    status: int
    output: str
    result: object

    @property
    def value(self):
        assert self.status == 0, self.output
        return self.result


def skip_plots(patch=setattr):
    """Drawing curves.png and confusion.png takes half of a tiny run's time, so only tests marked `plots` do it."""
    from training import report
    from training.tasks import single

    for module, name in ((report, "plot_curves"), (single, "plot_confusion")):
        patch(module, name, lambda *_: Image.new("RGB", (1, 1)))


def _process(function, arguments, environment, cwd, prefix):
    from util.cli import exit_with

    skip_plots()
    os.chdir(cwd)
    os.environ.update(environment)
    log = os.open(f"{prefix}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    exit_with(lambda: Path(f"{prefix}.pickle").write_bytes(pickle.dumps(function(*arguments))))


_SLOW_IMPORTS = [
    *(f"main_{recipe}" for recipe in TINY),
    *("support", "timm", "matplotlib.figure", "torch.utils.tensorboard", "torch.distributed.fsdp"),
    *("benchmarks.cases", "transformers.models.vit_mae.modeling_vit_mae", "torch_fidelity"),
    # Most of the time that importing torch_xla takes. It stays out itself, since it patches torch.
    *("functorch.compile", "torch._inductor.fx_passes.post_grad", "requests"),
]


def fork_server():
    """Starts this process's one fork server, which then also serves the benchmarks' contenders."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    multiprocessing.forkserver.ensure_running()
    return context


class Processes:
    """Ranks with torchrun's variables, forked from a server that has done the slow imports."""

    def __init__(self, function, *arguments, ranks=1, env=None):
        context = fork_server()
        self.folder = Path(tempfile.mkdtemp(dir=Path.cwd(), prefix=".ranks-"))
        self.processes = []
        for rank in range(ranks):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks} if ranks > 1 else {}
            place |= {"VISION_RECIPES_MEETING_PLACE": (self.folder / "meeting").as_uri(), "GLOO_SOCKET_IFNAME": "lo"}
            environment = dict(os.environ) | {name: str(value) for name, value in (place | (env or {})).items()}
            job = (function, arguments, environment, Path.cwd(), self.folder / str(rank))
            self.processes.append(context.Process(target=_process, args=job))
            self.processes[-1].start()

    def output(self, rank=0):
        log = self.folder / f"{rank}.log"
        return log.read_text() if log.exists() else ""

    def wait_for(self, text):
        deadline = time.monotonic() + 300
        while text not in self.output():
            assert self.processes[0].is_alive() and time.monotonic() < deadline, self.output()
            time.sleep(0.01)

    def wait(self, seconds=600):
        deadline, ended = time.monotonic() + seconds, []
        try:
            for rank, process in enumerate(self.processes):
                process.join(max(0, deadline - time.monotonic()))
                assert not process.is_alive(), f"rank {rank} hangs:\n{self.output(rank)}"
                result = self.folder / f"{rank}.pickle"
                value = pickle.loads(result.read_bytes()) if result.exists() else None
                ended.append(Ended(process.exitcode, self.output(rank), value))
        finally:
            for process in self.processes:
                process.kill()
        return ended


def in_processes(function, *arguments, ranks=1, env=None):
    return Processes(function, *arguments, ranks=ranks, env=env).wait()


def at_step(step, fault, rank=0):
    """Makes `fault(run)` happen on one rank, as that step begins. For use inside a process that a test started."""
    from training.run import Run
    from util import misc

    start_step = Run.start_step

    def faulty(run):
        if run.step + 1 == step and misc.get_rank() == rank:
            fault(run)
        start_step(run)

    Run.start_step = faulty


def poison_steps(steps, rank=0, patch=setattr):
    """Gives those steps a NaN loss on one rank, through their input."""
    import engine_finetune
    import engine_gan
    import engine_pretrain
    from training.run import Run
    from util import misc

    start_step, normalised_for, now = Run.start_step, engine_pretrain.normalised_for, {}

    def noting(run):
        now["bad"] = run.step + 1 in steps and misc.get_rank() == rank
        start_step(run)

    def poisoned(model, images):
        return normalised_for(model, images) * (float("nan") if now.pop("bad", False) else 1.0)

    patch(Run, "start_step", noting)
    for engine in (engine_pretrain, engine_finetune, engine_gan):
        patch(engine, "normalised_for", poisoned)


def train_poisoned(steps, rank, *run):
    poison_steps(steps, rank)
    return train(*run)
