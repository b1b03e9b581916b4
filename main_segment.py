"""Trains semantic segmentation. With no arguments it runs configs/segment/quickstart.yaml on built-in scenes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from data_pipeline.options import MaskOptions
from data_pipeline.segmentation.views import ScaledCropView, images_and_masks
from engine_segment import Evaluation, segmentation_phase
from recipes.segmenter import (
    SegmenterOptions,
    build_segmenter,
    crops_of_an_epoch,
    segmenter_optimizer,
)
from training.architecture import starting_weights, starts_pretrained
from training.data import open_data
from training.lora import lora_rank
from training.placement import place
from training.plan import make_plan
from training.run import Run
from util.cli import exit_with
from util.config import parse_options
from util.errors import UsageError
from util.launch import launch
from util.options import option, redefault


@dataclass(frozen=True)
class SegmentOptions(MaskOptions, SegmenterOptions):
    """Train a network to give each pixel a class."""

    example = "segment --config small_data --data_path streets --finetune facebook/dinov2-small"
    main_options = "data_path ignore_index finetune input_size output_dir epochs batch_size resume xla"

    default_model: str = redefault(SegmenterOptions, "default_model", "smallnet")
    epochs: int = redefault(SegmenterOptions, "epochs", 50)
    warmup_epochs: float = redefault(SegmenterOptions, "warmup_epochs", 1)
    batch_size: int | None = redefault(SegmenterOptions, "batch_size", 8)
    blr: float = redefault(SegmenterOptions, "blr", 1.6e-2)
    min_scale: float = option(0.5, "the least factor by which a training image is resized", low=0.01, high=100)
    max_scale: float = option(2.0, "the greatest", low=0.01, high=100)
    flip: bool = option(True, "mirror half of the images")
    color_jitter: float = option(0.0, "how much brightness and contrast vary", low=0, below=1)
    balance: bool = option(False, "weigh a class's pixels by one over the square root of their share")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cache or self.device_augment:
            flag = "--cache" if self.cache else "--device_augment"
            raise UsageError(f"{flag} would resize images without their masks: leave it out")


def segment(options: SegmentOptions) -> dict[str, Any]:
    with Run(options, "segment") as run:
        weights = starting_weights(run, options, options.finetune)
        splits = open_data(run, weights, labelled=True)
        assert splits.masks is not None
        is_pretrained = starts_pretrained(run, bool(options.finetune) and not options.random_weights)
        rank = lora_rank(run, is_pretrained)
        model = place(build_segmenter(options, splits, weights, bool(run.resumed), is_pretrained, rank), options)
        del weights
        crops = crops_of_an_epoch(run, splits.train, splits.masks, model.config.input_size)
        plan = make_plan(options, len(crops))
        optimizer = segmenter_optimizer(model, options, plan.lr, is_pretrained)

        scales = options.min_scale, options.max_scale
        view = ScaledCropView(model.config.input_size, *scales, options.flip, options.color_jitter)
        loader = plan.loader(crops, view, images_and_masks)
        evaluation = Evaluation(model, splits.held_out, splits.masks, run, plan)
        run.track(evaluation.metrics, model=model, optimizer=optimizer)
        run.announce(splits, model, plan.batches, f"{plan.lr:.3g}")
        phase = segmentation_phase(model, optimizer, splits.masks.pixels(splits.train), plan)
        return plan.train(run, [phase], loader, evaluation)


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    """Returns the contents of results.json."""
    return launch(segment, parse_options(SegmentOptions, argv, "segment"))


if __name__ == "__main__":
    exit_with(main)
