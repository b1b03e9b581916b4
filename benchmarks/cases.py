"""What is timed against what. In each case the first variant is the one that ratios refer to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import ours, peers
from benchmarks.made_up import at_imagenets_size
from benchmarks.peak import training_flops
from benchmarks.timing import Variant
from data_pipeline.opening import open_splits
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Purpose
from data_pipeline.views import ResizedCropView, ShiftView
from models import MAE_SIZES, VIT_SIZES, MAEConfig, ViTConfig
from util.cluster import usable_cores

T = TypeVar("T")


@dataclass(frozen=True)
class Setting:
    small_images: Callable[[], Path]  # a folder of 32-pixel images
    photographs: Callable[[], Path]
    scratch: Path
    is_host: bool  # whether the device is the CPU, by XLA or not
    is_cuda: bool
    trial: bool

    def pick(self, *, trial: T, host: T, accelerator: T) -> T:
        return trial if self.trial else host if self.is_host else accelerator

    def peer(self, name: str, work: Callable[..., object]) -> list[Variant]:
        """As its users run it, and on a CPU also with the setting by which our recipes keep freed memory."""
        tuned = Variant(f"{name}, with our allocator setting", work)
        return [Variant(name, work, tunes_allocator=False), *[tuned] * self.is_host]

    @property
    def workers(self) -> int:
        return usable_cores() if self.is_host else max(1, min(16, usable_cores() - 1))

    @property
    def queued(self) -> int:
        """The batches that a loader's workers keep ready."""
        return 0 if self.trial else 2 * self.workers


@dataclass(frozen=True)
class Case:
    title: str
    variants: list[Variant]
    batch: int
    batches: int  # in a round
    flops: int = 0  # for an image
    rounds: int = 7
    lead_in: int = 0  # batches
    epoch: int = 0  # images; if given, each variant's set-up is charged to its first epoch
    xla: bool = False


def mae_tiny(setting: Setting) -> Case:
    name, folder = "mae_vit_micro_patch4" if setting.trial else "mae_vit_tiny_patch4", setting.small_images()
    config, batch = _mae(name, 32), 8 if setting.trial else 64
    peer = partial(peers.pretrain, config=config, batch=batch, folder=folder)
    flags = ["--model", name, "--data_path", folder, "--batch_size", batch, "--norm_pix_loss"]
    variants = [
        *setting.peer("transformers", partial(peer, workers=setting.workers)),
        *[Variant("transformers, no workers", peer, tunes_allocator=False)] * setting.is_host,
        Variant("ours", partial(ours.pretrain, flags=flags)),
    ]
    title = f"Pretraining {name} from a folder of 32-pixel images, set-up charged to the first epoch"
    batches, lead_in = setting.pick(trial=(1, 0), host=(3, 0), accelerator=(30, setting.queued))
    return Case(title, variants, batch, batches, training_flops(config), lead_in=lead_in, epoch=_count(folder))


def mae_base(setting: Setting) -> Case:
    name = "mae_vit_micro_patch16" if setting.trial else "mae_vit_base_patch16"
    config, batch = _mae(name, 224), setting.pick(trial=2, host=8, accelerator=256)
    variants = [
        *setting.peer("transformers", partial(peers.pretrain, config=config, batch=batch)),
        Variant("ours", partial(ours.step, config=config, batch=batch)),
        *[Variant("ours, --compile", partial(ours.step, config=config, batch=batch, compile=True))] * setting.is_cuda,
    ]
    batches = setting.pick(trial=1, host=1, accelerator=10)
    return Case(f"A step of {name} at 224 pixels", variants, batch, batches, training_flops(config), rounds=5)


def mae_base_jpeg(setting: Setting) -> Case:
    name, folder = "mae_vit_micro_patch16" if setting.trial else "mae_vit_base_patch16", setting.photographs()
    config, batch = _mae(name, 224), setting.pick(trial=2, host=8, accelerator=256)
    flags = ["--model", name, "--input_size", 224, "--data_path", folder, "--batch_size", batch, "--norm_pix_loss"]
    flags += ["--num_workers", setting.workers, *["--compile"] * setting.is_cuda]
    peer = partial(peers.pretrain, config=config, batch=batch, folder=folder, workers=setting.workers)
    variants = [
        *setting.peer("transformers", peer),
        Variant("ours", partial(ours.pretrain, flags=flags, repeated=True)),
        Variant("ours, --device_augment", partial(ours.pretrain, flags=[*flags, "--device_augment"], repeated=True)),
    ]
    title, batches = f"Pretraining {name} from JPEG files", setting.pick(trial=1, host=2, accelerator=setting.queued)
    return Case(title, variants, batch, batches, training_flops(config), rounds=3, lead_in=setting.queued)


def vit(setting: Setting) -> Case:
    name = setting.pick(trial="vit_micro_patch16", host="vit_small_patch16", accelerator="vit_base_patch16")
    sizes: dict[str, Any] = VIT_SIZES[name]
    config, batch = ViTConfig(**sizes, nb_classes=1000, drop_path=0.1), setting.pick(trial=2, host=8, accelerator=128)
    variants = [
        *setting.peer("timm", partial(peers.finetune, config=config, batch=batch)),
        Variant("ours", partial(ours.step, config=config, batch=batch)),
    ]
    batches = setting.pick(trial=1, host=1, accelerator=10)
    return Case(f"A fine-tuning step of {name} at 224 pixels", variants, batch, batches, training_flops(config))


def batches_32(setting: Setting) -> Case:
    folder, batch = setting.small_images(), 8 if setting.trial else 128
    peer = partial(peers.load, dataset=partial(peers.SmallImages, folder, 32), batch=batch, workers=setting.workers)
    own = partial(ours.load, folder=folder, view=ShiftView((32, 32)), batch=batch)
    variants = [
        Variant(f"torchvision, {setting.workers} workers", peer),
        Variant("ours", own),
        *[Variant("ours, --device_augment", partial(own, device_augment=True))] * setting.is_cuda,
    ]
    batches = setting.pick(trial=2, host=100, accelerator=200)
    return Case(
        "Batches of 32-pixel images in memory, cropped and flipped", variants, batch, batches, lead_in=setting.queued
    )


def batches_224(setting: Setting) -> Case:
    folder = at_imagenets_size(setting.photographs(), setting.scratch / "large")
    batch, workers = 4 if setting.trial else 32, setting.workers
    peer = partial(peers.load, batch=batch, workers=workers)
    own = partial(ours.load, folder=folder, view=ResizedCropView((224, 224)), batch=batch, num_workers=workers)
    variants = [
        Variant("torchvision", partial(peer, dataset=partial(peers.photographs, folder, 224))),
        Variant("torchvision, v2 on tensors", partial(peer, dataset=partial(peers.as_tensors, folder, 224))),
        Variant("ours", own),
        Variant("ours, --cache", partial(own, cache=True, cache_dir=str(setting.scratch))),
        *[Variant("ours, --device_augment", partial(own, device_augment=True))] * setting.is_cuda,
    ]
    if not setting.trial:  # with no model to fill the gaps, glibc before 2.38 takes that long to reuse a freed batch
        variants = [replace(variant, warm_up=100) for variant in variants]
    title = f"Batches at 224 pixels from JPEGs of 500×375 and 100 KB, with {workers} workers each"
    return Case(title, variants, batch, 2 if setting.trial else 10 * workers, rounds=9, lead_in=setting.queued)


def biggan(setting: Setting) -> Case:
    batch = 4 if setting.trial else 50
    flags = ["--config", "cifar10", "--data_path", setting.small_images(), "--batch_size", batch, "--extractor", "none"]
    flags += ["--G_ch", 2, "--D_ch", 2] * setting.trial
    variants = [
        Variant(name, partial(ours.gan, flags=flags, folded=folded), warm_up=4)
        for name, folded in (("unfolded convolutions", False), ("ours", True))
    ]
    title = "BigGAN's configs/biggan/cifar10.yaml, where four batches make a step"
    return Case(title, variants, batch, 4 * setting.pick(trial=1, host=1, accelerator=10), rounds=3)


def xla_loop(setting: Setting) -> Case:
    config, batch = _mae("mae_vit_micro_patch4", 28, in_chans=1), 4 if setting.trial else 32
    config = replace(config, depth=1) if setting.trial else config
    flags = ["--config", "quickstart", "--batch_size", batch, "--depth", config.depth, "--norm_pix_loss"]
    flags += ["--log_interval"]
    variants = [
        Variant("a bare loop", partial(peers.bare_xla_loop, config=config, batch=batch), warm_up=3),
        Variant("ours, logging each 100th step", partial(ours.pretrain, flags=[*flags, 100]), warm_up=3),
        Variant("ours, logging each step", partial(ours.pretrain, flags=[*flags, 1]), warm_up=3),
    ]
    batches = 2 if setting.trial else 15
    return Case("The quickstart with --xla", variants, batch, batches, training_flops(config), xla=True)


def scale(setting: Setting) -> Case:
    """The model is so small that the loop's own costs show."""
    folder, steps = setting.small_images(), 2 if setting.trial else 150
    images = _count(folder)
    flags = ["--config", "quickstart", "--data_path", folder, "--depth", 1, "--batch_size", 4, "--train_images"]
    few, many = (partial(ours.pretrain, flags=[*flags, count]) for count in (images // 10, images))
    variants = [
        Variant(f"{images // 10:,} images, after {steps:,} steps", few, warm_up=steps),
        Variant(f"{images:,} images, after {steps:,} steps", many, warm_up=steps),
        Variant(f"{images // 10:,} images, after {10 * steps:,} steps", few, warm_up=10 * steps),
    ]
    return Case("Ten times the images, and ten times the steps", variants, 4, 2 if setting.trial else 40, rounds=15)


def accumulation(setting: Setting) -> Case:
    """The model is one whose batch takes about as long to compute as to load."""
    name = setting.pick(trial="mae_vit_micro_patch16", host="mae_vit_micro_patch16", accelerator="mae_vit_base_patch16")
    batch, size = setting.pick(trial=(1, 32), host=(16, 96), accelerator=(128, 224))
    window, workers = 2 if setting.trial else 64, 1 if setting.is_host else setting.workers
    flags = ["--model", name, "--input_size", size, "--data_path", setting.photographs(), "--batch_size", batch]
    flags += ["--accum_iter", window, "--num_workers", workers]
    variants = [
        Variant(label, partial(ours.accumulate, flags=flags, overlapped=overlapped), warm_up=window)
        for label, overlapped in (("a window loaded, then computed", False), ("ours", True))
    ]
    return Case(f"Pretraining {name} from JPEG files with --accum_iter {window}", variants, batch, window, rounds=5)


def cifar_fast(setting: Setting) -> Case:
    batch = 8 if setting.trial else 2000
    flags = ["--config", "cifar10_fast", "--data_path", setting.small_images(), "--effective_batch_size", batch]
    flags += ["--device_augment", *["--compile"] * setting.is_cuda, *["--widths", 8, 8] * setting.trial]
    title = "configs/cifar/cifar10_fast.yaml, whose whole run is 200 batches"
    batches = setting.pick(trial=1, host=1, accelerator=200)
    return Case(title, [Variant("ours", partial(ours.cifar, flags=flags))], batch, batches, rounds=3)


def _mae(name: str, size: int, in_chans: int = 3) -> MAEConfig:
    sizes: dict[str, Any] = MAE_SIZES[name]
    return MAEConfig(**sizes, input_size=(size, size), in_chans=in_chans, norm_pix_loss=True)


def _count(folder: Path) -> int:
    return len(open_splits(SourceOptions(data_path=str(folder)), Purpose()).train)


_ALL = (
    mae_base,
    mae_base_jpeg,
    cifar_fast,
    mae_tiny,
    vit,
    batches_32,
    batches_224,
    biggan,
    accumulation,
    scale,
    xla_loop,
)
CASES: dict[str, Callable[[Setting], Case]] = {case.__name__: case for case in _ALL}
