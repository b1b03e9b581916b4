"""Pretrains a masked autoencoder. With no arguments it runs configs/mae/quickstart.yaml on the built-in sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from data_pipeline.augmentation.patch_masks import WithMasks
from data_pipeline.views import ResizedCropView
from engine_pretrain import normaliser, reconstruction_loss
from recipes.autoencoder import AutoencoderOptions, build_autoencoder, loss_on_blanks
from recipes.autoencoder_evaluation import Evaluation
from recipes.quick_probe import QuickProbeOptions
from training.architecture import starting_weights
from training.data import open_data
from training.largest_batch import with_largest_batch
from training.optimizers import OPTIMIZERS, build_optimizer, decay_groups
from training.placement import place
from training.plan import make_plan
from training.resolution import ResolutionOptions, sizes_by_epoch
from training.run import Run
from util.cli import exit_with
from util.config import parse_options
from util.launch import launch
from util.options import option


@dataclass(frozen=True)
class PretrainOptions(QuickProbeOptions, ResolutionOptions, AutoencoderOptions):
    """Pretrain a masked autoencoder."""

    example = "pretrain --config small_data --data_path photos --output_dir mae"
    main_options = "data_path model init input_size output_dir epochs batch_size resume xla"

    min_crop: float = option(0.2, "the least share of an image's area in a crop", above=0, high=1)
    max_crop: float = option(1.0, "the greatest share", above=0, high=1)
    use_byol_crop: bool = option(False, "draw each crop once, and clamp it to the image")
    flip: bool = option(True, "mirror half of the images")
    val_images: int = option(2000, "hold out, and evaluate on, at most this many images", low=1)
    largest_batch: bool | None = option(
        None, "take the largest batch that fits and divides the effective batch, as when --batch_size is unset"
    )
    optimizer: str = option("adamw", "one of ours, or a plugin's", registry=OPTIMIZERS)


def pretrain(options: PretrainOptions) -> dict[str, Any]:
    with Run(options, "pretrain") as run:
        weights = starting_weights(run, options, options.init)
        splits = open_data(run, weights, limit=options.val_images)
        plan = make_plan(options, len(splits.train))
        model = place(build_autoencoder(options, splits, weights, resuming=bool(run.resumed)), options)
        del weights
        plan = with_largest_batch(plan, run, model, partial(loss_on_blanks, model))
        groups = decay_groups(model, options.weight_decay)
        optimizer = build_optimizer(options.optimizer, model, groups, plan.lr, betas=(0.9, 0.95))

        view = ResizedCropView(
            model.config.input_size, options.min_crop, options.max_crop, options.use_byol_crop, options.flip
        )
        loader = plan.loader(splits.train, view, WithMasks(model.config))
        evaluation = Evaluation(model, splits, run, plan)
        run.track(evaluation.metrics, model=model, optimizer=optimizer)
        run.announce(splits, model, plan.batches, f"{plan.lr:.3g}")

        sizes = [] if options.eval else sizes_by_epoch(options, model.config)
        stages = {size: model.accept_size(size) for size in dict.fromkeys(sizes)}

        def set_resolution(epoch: int) -> None:
            loader.set_view(replace(view, size=sizes[epoch]), WithMasks(stages[sizes[epoch]]))

        phase = plan.phase(model, optimizer, reconstruction_loss(model), prepare=normaliser(model))
        return plan.train(run, [phase], loader, evaluation, before_epoch=set_resolution)


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    """Returns the contents of results.json."""
    return launch(pretrain, parse_options(PretrainOptions, argv, "mae"))


if __name__ == "__main__":
    exit_with(main)
