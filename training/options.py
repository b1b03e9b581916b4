"""The options that every recipe takes, in groups that know nothing of one another."""

from dataclasses import dataclass
from typing import Literal

from data_pipeline.options import DataOptions
from util.errors import UsageError
from util.launch import DeviceOptions
from util.options import option


@dataclass(frozen=True)
class StepOptions:
    seed: int = option(
        0, "decides the initial weights, the order of the data and all augmentation", low=0, high=2**64 - 1
    )
    epochs: int = option(400, "passes over the data", low=1, high=1_000_000, aliases=("num_epochs",))
    batch_size: int | None = option(64, "images on each device at a time", low=1, high=2**17, unset="-1")
    effective_batch_size: int | None = option(None, "images in a step, over all devices", low=1, high=2**24, unset="-1")
    accum_iter: int = option(1, "batches whose gradients make one step", low=1, high=2**16)


@dataclass(frozen=True)
class RunningOptions:
    output_dir: str | None = option(None, "the run's folder or URL; unset: a fresh one under output_dir/", runtime=True)
    overwrite: bool = option(False, "replace files in --output_dir that no run wrote", runtime=True)
    resume: str | None = option(None, "a checkpoint's path or URL, or auto for the newest", bare="auto", runtime=True)
    start_epoch: int | None = option(None, "begin the schedule here; a resumed run knows its own", low=0, runtime=True)
    eval: bool = option(False, "score the weights, write results.json, and train nothing", runtime=True)
    eval_interval: int = option(1, "evaluate every N epochs, and after the last", low=1, aliases=("val_interval",))
    eval_steps: int | None = option(None, "also evaluate every N steps", low=1, aliases=("val_steps", "test_every"))
    best_metric: str | None = option(None, "the metric that picks checkpoint-best.pth; unset: the recipe's own")
    patience: int | None = option(None, "stop after N evaluations without a new best, on the best weights", low=1)
    max_steps: int | None = option(None, "save and stop after this step; the schedule stays", low=1, runtime=True)
    max_hours: float | None = option(None, "save and stop after this long", above=0, runtime=True)
    on_nonfinite: Literal["stop", "skip"] = option("stop", "what a NaN or infinite step does", runtime=True)
    max_skipped: int = option(10, "with --on_nonfinite skip: fail after this many", low=0, runtime=True)


@dataclass(frozen=True)
class SavingOptions:
    ckpt_interval: int = option(20, "write checkpoint-<epoch>.pth every N epochs", low=1, runtime=True)
    ckpt_steps: int | None = option(None, "also save every N steps", low=1, aliases=("save_every",), runtime=True)
    ckpt_minutes: float | None = option(None, "also save every N minutes", above=0, runtime=True)
    keep_last: int | None = option(
        None,
        "keep only the newest N numbered checkpoints; unset: all",
        low=0,
        aliases=("num_save_copies",),
        runtime=True,
    )
    keep_every: int | None = option(None, "and, beside those, that of every Nth epoch", low=1, runtime=True)
    keep_best: int = option(
        1, "keep the N latest best checkpoints", low=1, high=1000, aliases=("num_best_copies",), runtime=True
    )


@dataclass(frozen=True)
class LoggingOptions:
    log_dir: str | None = option(None, "where TensorBoard events go; unset: the run's folder", runtime=True)
    log_interval: int = option(20, "read the device and report every N steps", low=1, runtime=True)
    wandb: bool = option(False, "log to Weights & Biases too", runtime=True)
    wandb_project: str = option("vision-recipes", "the project to log to", runtime=True)


@dataclass(frozen=True)
class ExecutionOptions:
    compile: bool = option(False, "run the training step through torch.compile", runtime=True)
    fsdp: bool = option(False, "shard weights and optimizer over the devices", runtime=True)
    activation_checkpointing: bool = option(False, "recompute a ViT's blocks, to save memory", runtime=True)
    sync_bn: bool = option(False, "batch norm over all devices", aliases=("cross_replica",))


@dataclass(frozen=True)
class RunOptions(
    ExecutionOptions, LoggingOptions, SavingOptions, RunningOptions, StepOptions, DataOptions, DeviceOptions
):
    """The groups that a `Run` reads, and what no run may ask of them together."""

    main_options = "data_path output_dir epochs batch_size resume xla nproc"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size is None and self.effective_batch_size is None:
            raise UsageError("--batch_size -1 needs an --effective_batch_size")
        if self.xla and self.fsdp and not self.spmd:
            raise UsageError("on XLA, --fsdp needs --spmd")
        if self.xla and self.device_augment:
            raise UsageError("--device_augment is for eager PyTorch: XLA would compile for every size of image")
        if self.xla and self.compile:
            raise UsageError("--compile is for eager PyTorch: XLA compiles every step already")


@dataclass(frozen=True)
class RateOptions:
    lr: float | None = option(None, "the peak learning rate; unset: blr × effective batch / 256", low=0)
    blr: float = option(1e-3, "the learning rate for a batch of 256", low=0)
    min_lr: float = option(0.0, "where the schedule ends", low=0)
    warmup_epochs: float = option(40, "a linear rise from zero", low=0)
    schedule: Literal["cosine", "linear"] = option("cosine", "the decay after the warm-up")
    weight_decay: float = option(0.05, "on weights, not on biases and norms", low=0)
    clip_grad: float | None = option(None, "the greatest norm of the gradient, after its reduction", above=0)


@dataclass(frozen=True)
class ScheduleOptions(RateOptions, RunOptions):
    """All that a recipe with one optimizer needs."""
