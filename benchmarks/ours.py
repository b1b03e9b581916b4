"""Our side: the recipes and engines as users run them, with their checks and their logging."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import engine_finetune
import engine_pretrain
import main_biggan
import main_cifar
import main_pretrain
from benchmarks.timing import Pace
from data_pipeline.augmentation.patch_masks import WithMasks
from data_pipeline.draws import Draws
from data_pipeline.loading.batches import images_and_labels
from data_pipeline.loading.loaders import TrainLoader
from data_pipeline.loading.ready import ready_splits
from data_pipeline.normalisation import normalise
from data_pipeline.opening import open_splits
from data_pipeline.purpose import Purpose
from data_pipeline.views import View
from models import MAEConfig, ViTConfig, biggan, build
from models.card import IMAGENET_MEAN, IMAGENET_STD
from recipes.gan.options import BigGANOptions
from training.batching import Batches
from training.data import open_data
from training.optimizers import adamw, decay_groups
from training.options import RunOptions, ScheduleOptions
from training.plan import Plan
from util import misc
from util.batches import Window
from util.config import parse_options

# A run that outlasts any benchmark, and evaluates nothing meanwhile.
LONG_RUN = ["--epochs", "100000", "--eval_interval", "100000"]
LONG_EPOCH = 500_000  # images; the workers' queues run dry at an epoch's end, which the peers are spared too


def pretrain(pace: Pace, flags: list[object], repeated: bool = False) -> None:
    """With `repeated`, a small folder makes a long epoch."""

    def splits_of(*arguments: Any, **settings: Any) -> Any:
        splits = open_data(*arguments, **settings)
        return replace(splits, train=_repeated(splits.train))

    with patch.object(main_pretrain, "open_data", splits_of if repeated else open_data):
        _recipe(pace, main_pretrain.pretrain, main_pretrain.PretrainOptions, "mae", flags)


def accumulate(pace: Pace, flags: list[object], overlapped: bool) -> None:
    """Without `overlapped`, all of a window's batches are loaded before the first is computed."""
    torch.set_num_threads(1)  # or the model would take the worker's core
    with patch.object(engine_pretrain, "Window", Window if overlapped else lambda batches, size=None: Window(batches)):
        pretrain(pace, flags, repeated=True)


def cifar(pace: Pace, flags: list[object]) -> None:
    _recipe(pace, main_cifar.train_cifar, main_cifar.CifarOptions, "cifar", flags)


def gan(pace: Pace, flags: list[object], folded: bool) -> None:
    class Generator(biggan.Generator):
        def __init__(self, config: biggan.BigGANConfig) -> None:
            super().__init__(config, folded=folded)

    class Discriminator(biggan.Discriminator):
        def __init__(self, config: biggan.BigGANConfig) -> None:
            super().__init__(config, folded=folded)

    with patch.multiple(main_biggan, Generator=Generator, Discriminator=Discriminator):
        _recipe(pace, lambda options: main_biggan.train_biggan(options.in_own_terms()), BigGANOptions, "biggan", flags)


def _recipe(pace: Pace, job: Any, options_class: type, family: str, flags: list[object]) -> None:
    unpaced, device = TrainLoader.__iter__, ["--precision", pace.precision, *["--xla"] * (pace.device.type == "xla")]
    paced = patch.object(TrainLoader, "__iter__", lambda loader: pace.over(unpaced(loader)))
    with tempfile.TemporaryDirectory() as folder, paced:
        job(parse_options(options_class, [*flags, *LONG_RUN, *device, "--output_dir", folder], family))


def step(pace: Pace, config: MAEConfig | ViTConfig, batch: int, compile: bool = False) -> None:
    """The training loop, on one batch that stays on the device."""
    model = build(config).to(pace.device)
    images, labels = torch.randn(batch, 3, *config.input_size), torch.zeros(batch, dtype=torch.long)
    collate: Any = WithMasks(config) if isinstance(config, MAEConfig) else images_and_labels
    tensors = misc.backend().send(collate(images, labels, Draws(0, 0, np.arange(batch))), pace.device)
    plan = Plan(ScheduleOptions(warmup_epochs=0, epochs=1), Batches(batch, 1, 1), 1e-4, pace.precision)
    optimizer = adamw(decay_groups(model, 0.05))
    if isinstance(config, MAEConfig):
        phase = plan.phase(model, optimizer, engine_pretrain.reconstruction_loss(model))
    else:
        phase = engine_finetune.classification_phase(model, optimizer, plan)
    batches, monitor = _Repeated(pace, tensors), engine_pretrain.Monitor()
    engine_pretrain.train_steps([phase], batches, pace.device, 0, monitor, None, pace.precision, compile)


@dataclass(frozen=True)
class _Repeated:
    pace: Pace
    batch: Any

    def __len__(self) -> int:
        return LONG_EPOCH

    def __iter__(self) -> Iterator[Any]:
        return self.pace.over(itertools.repeat(self.batch))


def load(pace: Pace, folder: Path, view: View, batch: int, **reading: Any) -> None:
    """As the peers' loaders, it ends in normalised floats on the device."""
    options = RunOptions(data_path=str(folder), batch_size=batch, **reading)
    images = ready_splits(replace(open_splits(options, Purpose(channels=options.in_chans)), val=None), options, 0).train
    images = images if images.is_batched else _repeated(images)
    if options.num_workers:
        torch.set_num_threads(1)  # the workers have the cores, and no model runs here
    loader = Plan(options, Batches(batch, 1, 1), 0.0, pace.precision).loader(images, view)
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        for pixels, _ in pace.over(loader):
            normalise(pixels.to(pace.device, non_blocking=True), IMAGENET_MEAN, IMAGENET_STD)


def _repeated(images: Any) -> Any:
    return images.subset(np.arange(max(LONG_EPOCH, len(images))) % len(images))
