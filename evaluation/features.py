"""One pass of an extractor over a set of images."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resized_crop

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.image_set import ImageSet
from evaluation.extractors import Extractor
from util import misc

BATCH_BYTES = 2**26  # Inception takes images at full size, and a batch of photographs could fill the device


@dataclass
class Features:
    digests: list[bytes] = field(default_factory=list)  # of each readable image's pixels
    left_out: list[str] = field(default_factory=list)  # the names of the others
    outputs: list[dict[str, Tensor]] = field(default_factory=list)  # the extractor's, for each batch, on the CPU

    def __add__(self, other: "Features") -> "Features":
        return Features(self.digests + other.digests, self.left_out + other.left_out, self.outputs + other.outputs)

    def __getitem__(self, name: str) -> Tensor:
        return torch.cat([batch[name] for batch in self.outputs])


def digest(images: ImageSet, size: tuple[int, int] | None) -> Features:
    """Without outputs, which costs little."""
    found = Features()
    for _ in _readable(images, size, found):
        pass
    return found


@torch.no_grad()
def extract(
    images: ImageSet, size: tuple[int, int] | None, network: Extractor, device: torch.device, batch_size: int
) -> Features:
    """In full fp32: a score must not depend on the precision that training uses."""
    backend, found = misc.backend(), Features()
    with backend.full_fp32(), torch.autocast(device.type, enabled=False):
        for batch in _batches(map(network.prepare, _readable(images, size, found)), batch_size):
            found.outputs.append(backend.fetch(network(backend.send(batch, device))))
    return found


def _readable(images: ImageSet, size: tuple[int, int] | None, found: Features) -> Iterator[Tensor]:
    """In RGB. Each image is noted in `found`."""
    for index in range(len(images)):
        try:
            image = images.read(index, size).cpu()
        except UnreadableImage:
            found.left_out.append(images.name(index))
            continue
        if size:
            image = _centre_crop(image, size)
        found.digests.append(hashlib.sha256(repr(tuple(image.shape)).encode() + image.numpy().tobytes()).digest())
        yield image.expand(3, -1, -1)


def _centre_crop(image: Tensor, size: tuple[int, int]) -> Tensor:
    """The largest central box of the proportions of `size`, resized to it."""
    _, height, width = image.shape
    scale = min(height / size[0], width / size[1])
    rows, columns = (max(1, round(side * scale)) for side in size)
    top, left = (height - rows) // 2, (width - columns) // 2
    return resized_crop(image, top, left, rows, columns, list(size), InterpolationMode.BICUBIC, antialias=True)


def _batches(images: Iterable[Tensor], batch_size: int) -> Iterator[Tensor]:
    """Stacks runs of images that share a shape."""
    run: list[Tensor] = []
    for image in images:
        if run and (image.shape != run[0].shape or len(run) >= batch_size or len(run) * image.numel() >= BATCH_BYTES):
            yield torch.stack(run)
            run = []
        run.append(image)
    if run:
        yield torch.stack(run)
