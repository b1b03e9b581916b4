"""Pretrains a masked autoencoder. With no arguments it runs configs/mae/quickstart.yaml on the built-in sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from data_pipeline.masks import WithMasks
from data_pipeline.views import ResizedCropView
from engine_pretrain import Evaluation, train_one_epoch
from recipes.autoencoder import AutoencoderOptions, build_autoencoder
from training.architecture import starting_weights
from training.data import open_data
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
class PretrainOptions(ResolutionOptions, AutoencoderOptions):
    """Pretrain a masked autoencoder."""

    min_crop: float = option(0.2, "the least share of an image's area in a crop", above=0, high=1)
    max_crop: float = option(1.0, "the greatest share", above=0, high=1)
    use_byol_crop: bool = option(False, "draw each crop once, and clamp it to the image")
    flip: bool = option(True, "mirror half of the images")
    val_images: int = option(2000, "hold out, and evaluate on, at most this many images", low=1)
    probe_interval: int | None = option(None, "fit a quick linear probe every N epochs", low=1)
    probe_images: int = option(2000, "on at most this many training images", low=2)
    optimizer: str = option("adamw", "one of ours, or a plugin's", registry=OPTIMIZERS)


def pretrain(options: PretrainOptions) -> dict[str, Any]:
    with Run(options, "pretrain") as run:
        weights = starting_weights(run, options, options.init)
        splits = open_data(run, weights, limit=options.val_images)
        plan = make_plan(options, len(splits.train))
        model = place(build_autoencoder(options, splits, weights, resuming=bool(run.resumed)), options)
        del weights
        groups = decay_groups(model, options.weight_decay)
        optimizer = build_optimizer(options.optimizer, model, groups, plan.lr, betas=(0.9, 0.95))

        view = ResizedCropView(
            model.config.input_size, options.min_crop, options.max_crop, options.use_byol_crop, options.flip
        )
        loader = plan.loader(splits.train, view, WithMasks(model.config))
        evaluation = Evaluation(model, splits, run, plan)
        run.track(evaluation.metrics, model=model, optimizer=optimizer)
        run.announce(splits, model, plan.batches, f"{plan.lr:.3g}")
        if options.eval:
            return run.evaluate_only(evaluation)

        sizes = sizes_by_epoch(options, model.config)
        stages = {size: model.accept_size(size) for size in dict.fromkeys(sizes)}
        for epoch in run.epochs(loader, evaluation):
            loader.set_view(replace(view, size=sizes[epoch]), WithMasks(stages[sizes[epoch]]))
            run.end_epoch(train_one_epoch(model, loader, optimizer, run.device, epoch, run.scaler, run, plan))
        return run.finish()


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    """Returns the contents of results.json."""
    return launch(pretrain, parse_options(PretrainOptions, argv, "mae"))


if __name__ == "__main__":
    exit_with(main)
