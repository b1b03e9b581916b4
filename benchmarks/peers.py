"""The peers, set up as their documentation advises: fused attention, fused AdamW, lasting workers, pinned memory."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import datasets, transforms
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.timing import Pace
from data_pipeline.opening import open_splits
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Purpose
from models import MAEConfig, MaskedAutoencoder, ViTConfig
from models.card import IMAGENET_MEAN, IMAGENET_STD
from models.patches import masks_from_noise
from util import misc

BICUBIC = transforms.InterpolationMode.BICUBIC
ENDLESS = 10**9


def transformers_mae(config: MAEConfig) -> Any:
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    theirs = ViTMAEConfig(
        image_size=config.input_size[0],
        patch_size=config.patch_size,
        num_channels=config.in_chans,
        hidden_size=config.embed_dim,
        intermediate_size=4 * config.embed_dim,
        num_hidden_layers=config.depth,
        num_attention_heads=config.num_heads,
        decoder_hidden_size=config.decoder_embed_dim,
        decoder_intermediate_size=4 * config.decoder_embed_dim,
        decoder_num_hidden_layers=config.decoder_depth,
        decoder_num_attention_heads=config.decoder_num_heads,
        norm_pix_loss=config.norm_pix_loss,
        attn_implementation="sdpa",
    )
    return ViTMAEForPreTraining(theirs)


def pretrain(pace: Pace, config: MAEConfig, batch: int, folder: Path | None = None, workers: int = 0) -> None:
    """On the images of `folder`, or else on one batch that stays on the device."""
    model, size = transformers_mae(config), config.input_size[0]
    if folder is None:
        batches: Iterable[Any] = itertools.repeat((torch.randn(batch, 3, size, size).to(pace.device),))
    else:
        batches = _endless(photographs(folder, size), batch, workers, pace.device)
    _train(pace, model, batches, lambda images, *labels: model(pixel_values=images).loss)


def finetune(pace: Pace, config: ViTConfig, batch: int) -> None:
    shared = {name: getattr(config, name) for name in ("patch_size", "embed_dim", "depth", "num_heads")}
    model = timm.models.VisionTransformer(
        config.input_size, num_classes=config.nb_classes, global_pool="avg", drop_path_rate=config.drop_path, **shared
    )
    tensors = torch.randn(batch, 3, *config.input_size), torch.randint(config.nb_classes, (batch,))
    batches = itertools.repeat([tensor.to(pace.device) for tensor in tensors])
    _train(pace, model, batches, lambda images, labels: F.cross_entropy(model(images), labels))


def _train(pace: Pace, model: nn.Module, batches: Iterable[Any], loss_of: Callable[..., Tensor]) -> None:
    backend, device = misc.backend(), pace.device
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.05, fused=device.type in ("cpu", "cuda"))
    for batch in pace.over(batches):
        with backend.autocast(device, pace.precision):
            loss = loss_of(*(tensor.to(device, non_blocking=True) for tensor in batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        backend.run_pending()


def bare_xla_loop(pace: Pace, config: MAEConfig, batch: int) -> None:
    """Our model in the least loop that trains it: no augmentation, no check of the gradients, and nothing read back."""
    import torch_xla

    train = open_splits(SourceOptions(), Purpose()).train
    pixels = torch.stack([train.read(index) for index in range(len(train))]) / 255
    model = MaskedAutoencoder(config).to(pace.device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.05)
    for step in pace.over(itertools.count(1)):
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 + math.cos(step / 1000)) / 2
        masks = masks_from_noise(torch.rand(batch, math.prod(config.grid)), config.grid, config.mask_ratio)
        inputs = [tensor.to(pace.device) for tensor in (pixels[torch.randint(len(pixels), (batch,))], *masks)]
        with misc.backend().autocast(pace.device, pace.precision):
            loss = model(*inputs, output="losses").mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()


def photographs(folder: Path, size: int) -> Dataset:
    return datasets.ImageFolder(folder / "train", crop_and_normalise(size))


def crop_and_normalise(size: int) -> Any:
    return _pillow_steps(transforms.RandomResizedCrop(size, (0.2, 1), interpolation=BICUBIC))


def as_tensors(folder: Path, size: int) -> Dataset:
    """torchvision's own decoder and its newer transforms, which stay in uint8 until the end."""
    steps = [
        v2.RandomResizedCrop(size, (0.2, 1), interpolation=BICUBIC),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(IMAGENET_MEAN, IMAGENET_STD, inplace=True),
    ]
    return datasets.ImageFolder(folder / "train", v2.Compose(steps), loader=_decoded)


class SmallImages(Dataset):
    """Decoded beforehand and held in memory, as `torchvision.datasets.CIFAR10` holds them."""

    def __init__(self, folder: Path, size: int) -> None:
        files = datasets.ImageFolder(folder / "train")
        self.pixels = np.stack([np.asarray(files[index][0]) for index in range(len(files))])
        self.labels, self.transform = files.targets, _pillow_steps(transforms.RandomCrop(size, padding=4))

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def load(pace: Pace, dataset: Callable[[], Dataset], batch: int, workers: int) -> None:
    for images, _ in pace.over(_endless(dataset(), batch, workers, pace.device)):
        images.to(pace.device, non_blocking=True)


def _endless(dataset: Any, batch: int, workers: int, device: torch.device) -> Iterator[Any]:
    """One epoch without end, so that workers never start anew."""
    sampler = RandomSampler(dataset, num_samples=ENDLESS)
    yield from DataLoader(dataset, batch, sampler=sampler, num_workers=workers, pin_memory=device.type == "cuda")


def _pillow_steps(crop: Any) -> Any:
    finish = [transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD, inplace=True)]
    return transforms.Compose([crop, transforms.RandomHorizontalFlip(), *finish])


def _decoded(path: str) -> Tensor:
    return decode_image(path, mode="RGB")
