"""Continues any backbone's pretraining on your images. With no arguments it runs configs/adapt/quickstart.yaml."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from data_pipeline.views import ResizedCropView
from engine_adapt import Evaluation, contrastive_phase
from models.limits import MAX_SIDE
from recipes.contrastive import JITTER, TEMPERATURE, Contrastive, TwoViews, WithJitter
from recipes.student import StudentOptions, build_student
from training.architecture import starting_weights, starts_pretrained
from training.data import open_data
from training.lora import LoraOptions, lora_rank, with_adapters
from training.optimizers import OPTIMIZERS, build_optimizer, decay_groups
from training.placement import place
from training.plan import make_plan
from training.run import Run
from util.cli import exit_with
from util.config import parse_options
from util.launch import launch
from util.options import option, redefault


@dataclass(frozen=True)
class AdaptOptions(LoraOptions, StudentOptions):
    """Adapt pretrained weights to unlabelled images, or train a new network, so that views of one image agree."""

    example = "adapt --config small_data --data_path photos --init facebook/dinov2-small"
    main_options = "data_path init bands lora_rank input_size output_dir epochs batch_size resume xla"

    epochs: int = redefault(StudentOptions, "epochs", 10)
    warmup_epochs: float = redefault(StudentOptions, "warmup_epochs", 1)
    lr: float | None = redefault(StudentOptions, "lr", 1e-3)
    sync_bn: bool = redefault(StudentOptions, "sync_bn", True)
    optimizer: str = option("adamw", "one of ours, or a plugin's", registry=OPTIMIZERS)
    backbone_lr_scale: float = option(
        0.02, "without --lora_rank: pretrained weights' rate, as a share of the projector's", above=0, high=1
    )
    temperature: float = option(TEMPERATURE, "of the contrastive loss", low=0.01, high=100)
    tile_size: int | None = option(
        None, "large TIFF scenes are cut into tiles of this side; unset: 5/4 of the input's", low=8, high=MAX_SIDE
    )
    min_crop: float = option(0.3, "the least share of an image's area in a view", above=0, high=1)
    flip: bool = option(True, "mirror half of the views")
    color_jitter: float = option(JITTER, "how much a view's brightness and each band's level vary", low=0, below=1)
    val_images: int = option(1000, "hold out, and measure the features' rank on, at most this many images", low=2)
    probe_images: int = option(1000, "probe at most this many labelled images", low=2, high=10_000)


def adapt(options: AdaptOptions) -> dict[str, Any]:
    with Run(options, "adapt") as run:
        weights = starting_weights(run, options, options.init)
        splits = open_data(run, weights, limit=options.val_images)
        is_pretrained = starts_pretrained(run, bool(options.init))
        rank = lora_rank(run, is_pretrained)
        backbone = build_student(options, splits, weights, resuming=bool(run.resumed))
        del weights
        splits = splits.map(lambda images: images.tiled(options.tile_size or max(backbone.config.input_size) * 5 // 4))
        plan = make_plan(options, len(splits.train))
        run.announce(splits, backbone, plan.batches, f"{plan.lr:.3g}")

        model = place(Contrastive(with_adapters(backbone, rank, options.seed), options.seed), options)
        scale = options.backbone_lr_scale if is_pretrained and not rank else 1.0
        groups = [group | {"lr_scale": scale} for group in decay_groups(backbone, options.weight_decay)]
        groups += decay_groups(model.projector, options.weight_decay)
        optimizer = build_optimizer(options.optimizer, model, groups, plan.lr, betas=(0.9, 0.95))
        phase = contrastive_phase(model, optimizer, plan)

        views = TwoViews.of(ResizedCropView(model.config.input_size, options.min_crop, flip=options.flip))
        loader = plan.loader(splits.train, views, WithJitter(options.color_jitter))
        evaluation = Evaluation(model, splits, run, plan)
        run.track(evaluation.metrics, model=backbone, projector=model.projector, optimizer=optimizer)
        return plan.train(run, [phase], loader, evaluation)


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    """Returns the contents of results.json."""
    return launch(adapt, parse_options(AdaptOptions, argv, "adapt"))


if __name__ == "__main__":
    exit_with(main)
