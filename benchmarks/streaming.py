"""Batches at 224 pixels from shards in a bucket, against a disk and against `webdataset`. See docs/performance.md.

python -m benchmarks.streaming --photos flowers

The bucket is moto's S3 server on loopback, which shares the cores. Each run has an empty cache of half the data.
"""

import logging
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import made_up, peers
from benchmarks.timing import Child
from data_pipeline.normalisation import normalise
from data_pipeline.opening import open_splits
from data_pipeline.purpose import Deferral, Purpose
from data_pipeline.views import ResizedCropView
from data_pipeline.workers import lasting_workers
from models.card import IMAGENET_MEAN, IMAGENET_STD
from training.batching import Batches
from training.options import RunOptions
from training.plan import Plan
from util import misc
from util.cli import exit_with
from util.config import parse_options
from util.options import option

BATCH = 32
# So that no client uses real keys, or asks a cloud's metadata address for some.
_OFFLINE = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up", "AWS_DEFAULT_REGION": "us-east-1"}
_OFFLINE |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@dataclass(frozen=True)
class StreamingOptions:
    """Time loading from shards in a bucket."""

    photos: str | None = option(None, "a folder with train/ and val/ of photographs; unset: made-up ones")
    shards: int = option(24, "in the data", low=4)
    shard_images: int = option(256, "in each", low=1)
    epochs: int = option(2, "in a run", low=1)
    rounds: int = option(5, "runs of each contender, in turns", low=1)
    num_workers: int = option(1, "loader processes of each", low=0)
    latency: float = option(0.05, "seconds that the server waits before each answer", low=0)
    memory: bool = option(False, "compare only the peak memory with that at ten times the shards")


def _serve(parent: Connection, latency: float) -> None:
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    s3 = DomainDispatcherApplication(create_backend_app)

    def distant(*request: Any) -> Any:
        time.sleep(latency)
        return s3(*request)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, distant, threaded=True)
    parent.send(f"http://127.0.0.1:{server.port}")
    server.serve_forever()


def _ours(path: str, options: StreamingOptions, cache_gb: float, cache: str) -> Iterator[torch.Tensor]:
    own = RunOptions(data_path=path, num_workers=options.num_workers, max_cache_gb=cache_gb, cache_dir=cache)
    images = open_splits(own, Purpose(deferral=Deferral(own.val_share, 0, {}))).train
    loader = Plan(own, Batches(BATCH, 1, 1), 0.0, "fp32").loader(images, ResizedCropView((224, 224)))
    with lasting_workers():
        for epoch in range(options.epochs):
            loader.set_epoch(epoch, is_last=epoch + 1 == options.epochs)
            for pixels, _ in loader:
                # Before 2.38, glibc is slow to reuse a freed batch of floats, and that would hide the loader's memory.
                yield pixels if options.memory else normalise(pixels, IMAGENET_MEAN, IMAGENET_STD)


def _webdataset(urls: list[str], options: StreamingOptions) -> Iterator[torch.Tensor]:
    import webdataset

    steps = peers.crop_and_normalise(224)
    samples = webdataset.WebDataset(urls, shardshuffle=100).shuffle(1000).decode("pil").to_tuple("jpg", "cls")
    batches = samples.map_tuple(steps, int).batched(BATCH)
    loader = webdataset.WebLoader(
        batches, batch_size=None, num_workers=options.num_workers, persistent_workers=options.num_workers > 0
    )
    for _ in range(options.epochs):
        yield from (images for images, _ in loader)


def _run(parent: Connection, where: str | list[str], options: StreamingOptions, cache_gb: float) -> None:
    """From the first batch to the last, so the waits between epochs count."""
    import fsspec

    fsspec.config.conf["s3"] = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache:
        started, base = time.perf_counter(), misc.backend().memory_bytes()
        batches = _ours(where, options, cache_gb, cache) if isinstance(where, str) else _webdataset(where, options)
        next(batches)
        first, count = time.perf_counter(), sum(map(len, batches))
        rate = count / (time.perf_counter() - first)
    parent.send(
        {"rate": rate, "first_batch": first - started, "memory_mb": (misc.backend().memory_bytes() - base) / 1e6}
    )


def _uploaded(folder: Path, bucket: str, endpoint: str) -> str:
    import boto3

    client = boto3.client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket=bucket)
    for file in folder.iterdir():
        client.put_object(Bucket=bucket, Key=file.name, Body=file.read_bytes(), ACL="public-read")
    return f"s3://{bucket}"


def main(argv: Sequence[object] | None = None) -> dict[str, dict[str, float]]:
    options = parse_options(StreamingOptions, argv)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(patch.dict(os.environ, _OFFLINE))
        server = Child("the server", _serve, options.latency)
        stack.callback(server.end, patience=0)
        os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL_S3"] = endpoint = server.answer()
        photos = Path(options.photos) if options.photos else made_up.write_jpegs(scratch / "photos", 20, (375, 500))
        photos = made_up.at_imagenets_size(photos, scratch / "large") if options.photos else photos
        files = made_up.write_shards(photos, scratch / "shards", options.shards, options.shard_images)
        bucket, half = _uploaded(scratch / "shards", "shards", endpoint), sum(f.stat().st_size for f in files) / 2e9
        contenders: dict[str, Any] = {"ours, from a disk": str(scratch / "shards"), "ours, from the bucket": bucket}
        contenders["webdataset, from the bucket"] = [f"{endpoint}/shards/{file.name}" for file in files]
        if options.memory:
            made_up.write_shards(photos, scratch / "more", 10 * options.shards, options.shard_images)
            contenders = {"the shards": bucket, "ten times the shards": _uploaded(scratch / "more", "more", endpoint)}
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
        for number in range(options.rounds):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                child = Child(name, _run, contenders[name], options, half * (10 if name.startswith("ten") else 1))
                stack.callback(child.end)
                runs[name].append(child.answer())
    first, results = next(iter(runs.values())), {}
    for name, own in runs.items():
        ratios = [run["rate"] / reference["rate"] for run, reference in zip(own, first, strict=True)]
        results[name] = row = {key: median(run[key] for run in own) for key in own[0]} | {"ratio": median(ratios)}
        print(
            f"{name}: {row['rate']:,.0f} images/s, ratio {row['ratio']:.2f} ({min(ratios):.2f} to {max(ratios):.2f}), "
            f"first batch after {row['first_batch']:.1f} s"
            + (f", {row['memory_mb']:,.0f} MB" if options.memory else "")
        )
    return results


if __name__ == "__main__":
    exit_with(main)
