"""Progressive resolution: the first epochs train on smaller images, which have fewer patches."""

from dataclasses import dataclass
from itertools import pairwise

from models.architectures import ConvMAEConfig, EncoderConfig, Size
from training.options import ScheduleOptions
from util import misc
from util.errors import UsageError
from util.options import option


@dataclass(frozen=True)
class StageOptions:
    stage_sizes: tuple[int, ...] = option(
        (), "train at these image heights first, and then at --input_size; XLA and --compile compile for each", low=1
    )
    stage_ends: tuple[float, ...] = option(
        (), "the share of the epochs at which each ends; unset: equal stages", above=0, below=1
    )


@dataclass(frozen=True)
class ResolutionOptions(StageOptions, ScheduleOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stage_ends and len(self.stage_ends) != len(self.stage_sizes):
            raise UsageError(f"--stage_ends needs one value for each of the {len(self.stage_sizes)} --stage_sizes")
        if any(first >= second for first, second in pairwise(self.stage_ends)):
            raise UsageError("each stage ends after the one before it: give rising --stage_ends")


def sizes_by_epoch(options: ResolutionOptions, config: EncoderConfig | ConvMAEConfig) -> list[Size]:
    """Stages are whole epochs, so that a run compiles once for each and resumes from its step alone."""
    count, (height, width) = len(options.stage_sizes), config.input_size
    shares = options.stage_ends or [(index + 1) / (count + 1) for index in range(count)]
    ends = [min(round(share * options.epochs), options.epochs - 1) for share in shares]
    lengths = [end - start for start, end in pairwise([0, *ends, options.epochs])]
    sizes = [(side, side * width // height) for side in options.stage_sizes]
    for side, across in sizes:
        if side >= height or side * width % height or side % config.patch_size or across % config.patch_size:
            raise UsageError(
                f"--stage_sizes {side} is not a smaller version of {height}×{width} "
                f"in whole patches of {config.patch_size} pixels"
            )
    if skipped := [str(side) for side, length in zip(options.stage_sizes, lengths, strict=False) if not length]:
        misc.warn(f"--epochs {options.epochs} leaves no whole epoch for the stage at {' and '.join(skipped)} pixels")
    return [size for size, length in zip([*sizes, config.input_size], lengths, strict=True) for _ in range(length)]
