"""BigGAN-PyTorch's flags that are not ours: each is translated, changes no result, or is refused by its value."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from models.formats.remote import as_path
from training.options import RunOptions
from util.errors import UsageError
from util.options import option

Z_VAR_NOTE = (
    "--z_var is the noise's variance, and BigGAN-PyTorch uses it as the deviation: "
    "for weights or settings from there, give the square of its value"
)
_OLD = "accepted for old command lines: "
# The one value that can be done, and why.
_ONLY: dict[str, tuple[object, str]] = {
    **dict.fromkeys(("G_param", "D_param"), ("SN", "every layer has spectral norm")),
    "norm_style": ("bn", "G has batch norm"),
    **dict.fromkeys(("num_G_SVs", "num_D_SVs"), (1, "for the largest three, use --log_G_spectra or --log_D_spectra")),
    **dict.fromkeys(("num_G_SV_itrs", "num_D_SV_itrs"), (1, "spectral norm takes one power iteration in a pass")),
    "which_train_fn": ("GAN", "for a short trial, use --max_steps"),
}
# What tells one run's folder from another's. As in the original, a run may resume with more epochs.
_NAMING = (
    *("resolution", "G_ch", "D_ch", "G_depth", "D_depth", "G_attn", "D_attn", "G_shared", "hier", "G_init", "D_init"),
    *("batch_size", "num_D_steps", "num_D_accumulations", "num_G_accumulations", "G_lr", "D_lr"),
    *(
        "G_B1",
        "G_B2",
        "D_B1",
        "D_B2",
        "G_ortho",
        "D_ortho",
        "sync_bn",
        "ema",
        "diffaugment",
        "model",
        "dataset",
        "seed",
    ),
)


@dataclass(frozen=True)
class OriginalFlags(RunOptions):
    experiment_name: str | None = option(None, "the name of the run's folder, without --output_dir", runtime=True)
    name_suffix: str | None = option(None, "or a name made from the settings, with this at its end", runtime=True)
    hashname: bool = option(False, "or a name that is only a digest of the settings", runtime=True)
    base_root: str | None = option(None, "holds data/, weights/, logs/ and samples/", runtime=True)
    weights_root: str | None = option(None, "holds the run's folder", runtime=True)
    logs_root: str | None = option(None, "holds a folder of TensorBoard events for the run", runtime=True)
    samples_root: str | None = option(None, "holds a folder of every samples.png of the run", runtime=True)
    config_from_name: bool = option(False, "take the options of the run that --experiment_name names", runtime=True)
    load_weights: str | None = option(None, "with --init FOLDER: best0 reads G_best0.pth, D_best0.pth")

    sv_log_interval: int = option(0, "log each spectral norm's estimate every N steps", low=0, runtime=True)
    log_G_spectra: bool = option(False, "and the three largest singular values of G's weights", runtime=True)
    log_D_spectra: bool = option(False, "likewise for D", runtime=True)

    skip_init: bool = option(False, "the same as --G_init default --D_init default", runtime=True)
    G_fp16: bool = option(False, "the same as --precision fp16, for both networks", runtime=True)
    D_fp16: bool = option(False, "likewise", runtime=True)
    G_mixed_precision: bool = option(False, "likewise", runtime=True)
    D_mixed_precision: bool = option(False, "likewise", runtime=True)
    parallel: bool = option(False, "use every local GPU, as --nproc does", runtime=True)
    no_pin_memory: bool = option(False, "the same as --no_pin_mem", runtime=True)

    G_param: str | None = option("SN", _OLD + "SN only", runtime=True)
    D_param: str | None = option("SN", _OLD + "SN only", runtime=True)
    norm_style: str = option("bn", _OLD + "bn only", runtime=True)
    num_G_SVs: int = option(1, _OLD + "1 only", runtime=True)
    num_D_SVs: int = option(1, _OLD + "1 only", runtime=True)
    num_G_SV_itrs: int = option(1, _OLD + "1 only", runtime=True)
    num_D_SV_itrs: int = option(1, _OLD + "1 only", runtime=True)
    which_train_fn: str = option("GAN", _OLD + "GAN only", runtime=True)
    mybn: bool = option(False, _OLD + "batch norm can always take standing statistics", runtime=True)
    toggle_grads: bool = option(True, _OLD + "a network that is not updated never gets gradients", runtime=True)
    pbar: Literal["mine", "tqdm"] = option("mine", _OLD + "there is one progress bar", runtime=True)
    logstyle: str = option("%3.3e", _OLD + "log.txt holds every digit", runtime=True)
    G_eval_mode: bool = option(True, _OLD + "samples always come from eval mode", runtime=True)
    shuffle: bool = option(True, _OLD + "the data is always shuffled", runtime=True)
    load_in_mem: bool = option(False, _OLD + "small images are always held in memory", runtime=True)
    use_multiepoch_sampler: bool = option(False, _OLD + "a run always resumes in mid-epoch", runtime=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, (only, reason) in _ONLY.items():
            if str(getattr(self, name)).casefold() != str(only).casefold():
                raise UsageError(f"--{name} {getattr(self, name)} is not supported, only {only}: {reason}")
        if not re.fullmatch(r"%[\d.]*[efg]", self.logstyle):
            raise UsageError(
                f"--logstyle {self.logstyle} is not supported: log.txt is text, a JSON line for each epoch"
            )
        if self.config_from_name and not self.experiment_name:
            raise UsageError("--config_from_name needs an --experiment_name")


def translated(options: Any) -> dict[str, Any]:
    """The values of our own options that the original's flags stand for. `options` are `BigGANOptions`."""
    changes = _folders(options) | _data(options) | {"config_from_name": False}
    if options.G_fp16 or options.D_fp16 or options.G_mixed_precision or options.D_mixed_precision:
        changes["precision"] = "fp16"
    if options.parallel and options.nproc == 1 and not options.xla and "RANK" not in os.environ:
        changes["nproc"] = max(1, torch.cuda.device_count())
    if options.no_pin_memory:
        changes["pin_mem"] = False
    if options.skip_init:
        changes |= {"G_init": "default", "D_init": "default"}
    return changes


def differences(options: Any) -> list[str]:
    """Where a value that was given has another effect than in the original."""
    is_originals = options.dataset[0] in "CI"
    halved = {options.G_fp16 or options.G_mixed_precision, options.D_fp16 or options.D_mixed_precision}
    notes = {
        Z_VAR_NOTE: options.z_var != 1 and (is_originals or options.init),
        "--augment only mirrors here, and BigGAN-PyTorch also crops at random": options.augment and is_originals,
        "half precision was asked for one network, and both get it": len(halved) == 2,
        "--mybn: batch norm stores the unbiased variance here, and the original's stores the biased": options.mybn,
        "--no_shuffle has no effect: the data is always shuffled": not options.shuffle,
        "--no_G_eval_mode has no effect: samples always come from eval mode": not options.G_eval_mode,
    }
    return [note for note, applies in notes.items() if applies]


def _folders(options: Any) -> dict[str, Any]:
    def root(kind: str) -> str | None:
        return getattr(options, f"{kind}_root") or (options.base_root and str(as_path(options.base_root) / kind))

    name = as_path(options.output_dir).name if options.output_dir else _run_name(options)
    changes = {"samples_root": root("samples")}
    is_named = root("weights") or options.experiment_name or options.name_suffix or options.hashname
    if is_named and not options.output_dir:
        changes["output_dir"] = str(as_path(root("weights") or "output_dir") / name)
    if (logs := root("logs")) and not options.log_dir:
        changes["log_dir"] = str(as_path(logs) / name)
    return changes


def _run_name(options: Any) -> str:
    if options.experiment_name:
        return options.experiment_name
    settings = repr([getattr(options, name) for name in _NAMING] + [options.name_suffix])
    digest = hashlib.sha256(settings.encode()).hexdigest()[:8]
    words = [] if options.hashname else [options.model, options.dataset, f"seed{options.seed}"]
    return "_".join([*words, digest, *([options.name_suffix] if options.name_suffix and words else [])])


def _data(options: Any) -> dict[str, Any]:
    """The original keeps each set in a folder of its own under data_root."""
    if options.dataset[0] not in "CI":
        return {}
    root = as_path(options.data_path or as_path(options.base_root or ".") / "data")
    is_cifar = options.dataset[0] == "C"
    own_folder = root / ("cifar" if is_cifar else "ImageNet")
    size = 32 if is_cifar else int(options.dataset[1:].removesuffix("_hdf5"))
    if options.resolution not in (None, size):
        raise UsageError(f"--dataset {options.dataset} means a resolution of {size}, not {options.resolution}")
    return {
        "dataset": f"cifar{options.dataset[1:]}" if is_cifar else "auto",
        "data_path": str(own_folder if Path(str(own_folder)).is_dir() else root),
        "resolution": size,
    }
