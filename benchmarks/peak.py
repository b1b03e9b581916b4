"""How many operations a model needs, and how many a device can do."""

import math
import time
from multiprocessing.connection import Connection

import torch

from benchmarks.timing import Device
from models import MAEConfig, ViTConfig
from models.patches import count_groups
from util import misc


def training_flops(config: MAEConfig | ViTConfig) -> int:
    """For an image, forward and backward, of the textbook model: both sides are credited with the same work."""
    patches, pixels = math.prod(config.grid), config.patch_size**2 * config.in_chans
    # A product's backward pass costs twice its forward pass, but the pixels need no gradient.
    embedding = 4 * patches * pixels * config.embed_dim
    if isinstance(config, ViTConfig):
        products = _blocks(config.depth, 1 + patches, config.embed_dim) + config.embed_dim * config.nb_classes
        return embedding + 6 * products
    visible, width = 1 + count_groups(config.grid, config.mask_ratio, 1)[1], config.decoder_embed_dim
    encoder = _blocks(config.depth, visible, config.embed_dim) + visible * config.embed_dim * width
    decoder = _blocks(config.decoder_depth, 1 + patches, width) + (1 + patches) * width * pixels
    return embedding + 6 * (encoder + decoder)


def _blocks(depth: int, tokens: int, width: int) -> int:
    return depth * tokens * (12 * width**2 + 2 * tokens * width)


def report_device(parent: Connection, device: Device, side: int | None) -> None:
    """Sends the device's kind, its description, the precision, and the best rate of a large square product."""
    place, backend = device.start(), misc.backend()
    precision = device.precision if device.precision != "auto" else "bf16" if backend.has_bf16() else "fp32"
    backend.allow_tf32(precision != "fp32")
    is_host = place.type == "cpu" or (device.xla and not backend.has_bf16())
    side = side or (2048 if is_host else 8192)
    matrix = torch.randn(side, side).to(place, torch.bfloat16 if precision == "bf16" else torch.float32)
    seconds, kept = [], [matrix]
    for _ in range(12):
        started = time.perf_counter()
        kept[:] = [matrix @ matrix]  # XLA computes only what is still held
        device.wait()
        seconds.append(time.perf_counter() - started)
    parent.send((is_host, place.type, backend.describe(), precision, 2 * side**3 / min(seconds)))
