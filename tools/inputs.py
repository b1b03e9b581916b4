"""What the tools that run a checkpoint have in common."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import models
from data_pipeline.image_set import ImageSet
from data_pipeline.options import ReadingOptions
from data_pipeline.sources import open_inputs
from models.biggan import BigGANConfig
from util import misc
from util.errors import UsageError
from util.launch import DeviceOptions
from util.options import option, redefault


@dataclass(frozen=True)
class CheckpointOptions:
    checkpoint: str = option("", "a file, a run's folder, a URL or a Hub name", required=True)
    output: str = option("", "where the result goes", required=True)
    weights: str | None = option(None, "another entry of the checkpoint: model_ema, or G in place of G_ema")
    num_heads: int | None = option(None, "for original weights of an unpublished size", low=1)
    decoder_num_heads: int | None = option(None, "likewise", low=1)

    def load_model(self, **overrides: Any) -> Any:
        overrides |= {name: getattr(self, name) for name in ("weights", "num_heads", "decoder_num_heads")}
        with misc.master_first():
            return models.load(self.checkpoint, **{name: value for name, value in overrides.items() if value})


@dataclass(frozen=True)
class InferenceOptions(CheckpointOptions, ReadingOptions, DeviceOptions):
    suffix: ClassVar[str]  # of the output

    input: str = option("", "an image, a folder, a CSV file, an array or tar shards", required=True)
    input_size: tuple[int, ...] = option((), "unset: the checkpoint's", low=1)
    batch_size: int = option(64, "images on each device at a time", low=1)
    precision: Any = redefault(DeviceOptions, "precision", "fp32")

    def __post_init__(self) -> None:
        super().__post_init__()
        if Path(self.output).suffix.lower() != self.suffix:
            raise UsageError(f"--output must end in {self.suffix}, and is {self.output}")
        if Path(self.output).resolve() == Path(self.input).resolve():
            raise UsageError(f"--output would replace the input, {self.input}")

    def open(self) -> tuple[Any, ImageSet]:
        """The model on its device, and the images."""
        model = self.load_model(input_size=self.input_size)
        if isinstance(model.config, BigGANConfig):
            raise UsageError(f"{self.checkpoint} is a BigGAN, which takes no images: use `sample`")
        channels = model.config.in_chans
        images = misc.on_master(lambda: open_inputs(self.input, channels=channels, ignore_exif=self.ignore_exif))
        return model.to(misc.backend().device), images
