import os
from dataclasses import dataclass
from typing import Any

from data_pipeline.options import DataOptions
from training.statistics import StatisticsOptions
from training.tasks import TASKS
from util.errors import UsageError, did_you_mean
from util.launch import DeviceOptions
from util.options import option, redefault
from util.outputs import OutputOptions

PUBLIC = ("facebook/dinov2-small", "timm/resnet18.a1_in1k")
METHODS = ("descriptors", "propagation", "student", "finetune")


@dataclass(frozen=True)
class FewLabelsOptions(OutputOptions, StatisticsOptions, DeviceOptions):
    minutes: float = option(15.0, "the time that it may take", above=0, high=100_000)
    checkpoint: tuple[str, ...] = option((), "your own pretrained weights, as --finetune takes them")
    public: tuple[str, ...] = option(PUBLIC, "public weights to try, or none")
    task: str | None = option(
        None, "the kind of label: single, multilabel or regression; unset: single", registry=TASKS
    )
    seed: int = option(0, "decides the clusters, the folds and all training", low=0, high=2**63 - 1)
    precision: Any = redefault(DeviceOptions, "precision", "fp32")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.xla or self.nproc > 1 or int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UsageError(
                "this command runs in one process, on a CPU or a GPU: leave out --xla, --nproc and torchrun"
            )
        if self.task in TASKS.added:
            raise UsageError(f"--task {self.task} has a loss of its own, which only finetune and linprobe can follow")


@dataclass(frozen=True)
class FitOptions(FewLabelsOptions, DataOptions):
    """Make the best model that the labels and the time allow, learning from the unlabelled images too."""

    example = "fit --data_path labels.csv --minutes 15 --output_dir model"
    main_options = "data_path output_dir minutes task checkpoint public val_data overwrite"

    output_dir: str | None = option(None, "a folder or URL; unset: one under output_dir/ for this data", runtime=True)
    methods: tuple[str, ...] = option(METHODS, "what it tries beside probing the weights, or none")

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown := [name for name in self.methods if name not in METHODS]:
            hint = did_you_mean(unknown[0], METHODS)
            raise UsageError(f'--methods are among {", ".join(METHODS)}, and "{unknown[0]}" is not.{hint}')
        if unused := [name for name in ("cache", "device_augment") if getattr(self, name)]:
            raise UsageError(f"fit keeps features, and reads each image only a few times: leave out --{unused[0]}")
