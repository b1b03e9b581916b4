"""Trains a linear classifier on the frozen features of a pretrained model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from data_pipeline.loaders import check_unreadable
from data_pipeline.views import ResizedCropView
from engine_finetune import Evaluation, fit
from evaluation.inference import centre_view
from evaluation.probes import cached_features
from models.probe import LinearProbe
from recipes.classifier import ClassifierOptions, build_classifier
from training.architecture import starting_weights
from training.data import open_data
from training.optimizers import LARS, OPTIMIZERS, build_optimizer, decay_groups
from training.placement import place
from training.plan import make_plan
from training.run import Run
from util import misc
from util.cli import exit_with
from util.config import parse_options
from util.errors import UsageError
from util.launch import launch
from util.options import option, redefault


@dataclass(frozen=True)
class ProbeOptions(ClassifierOptions):
    """Train a linear probe."""

    batch_size: int | None = redefault(ClassifierOptions, "batch_size", 512)
    epochs: int = redefault(ClassifierOptions, "epochs", 90)
    warmup_epochs: float = redefault(ClassifierOptions, "warmup_epochs", 10)
    blr: float = redefault(ClassifierOptions, "blr", 0.1)
    weight_decay: float = redefault(ClassifierOptions, "weight_decay", 0.0)
    optimizer: str = option("lars", "LARS is the published choice, made for huge batches", registry=OPTIMIZERS)
    min_crop: float = option(0.08, "the least share of an image's area in a crop", above=0, high=1)
    cache_features: bool = option(False, "encode each image once, without augmentation, and keep the result")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cache_features and (self.flip_eval or self.fsdp):
            raise UsageError("--cache_features trains on features alone: leave out --flip_eval and --fsdp")


def linprobe(options: ProbeOptions) -> dict[str, Any]:
    with Run(options, "linprobe") as run:
        weights = starting_weights(run, options, options.finetune)
        if weights is None:
            misc.warn("without --finetune, this probes a random encoder, which is only a baseline")
        splits = open_data(run, weights, labelled=True)
        plan = make_plan(options, len(splits.train))
        model = build_classifier(options, splits, weights, resuming=bool(run.resumed), probe=True)
        del weights
        probe = LinearProbe(model)
        place(model, options)
        head = list(model.get_classifier().parameters())
        if options.optimizer == "lars":
            optimizer: Any = LARS(head, weight_decay=options.weight_decay)
        else:
            optimizer = build_optimizer(options.optimizer, model, decay_groups(model, options.weight_decay), plan.lr)
        run.announce(splits, model, plan.batches, f"{plan.lr:.3g}")

        if options.cache_features:
            encoding = (options, plan.batches.per_rank, plan.precision, options.cache_path)
            val, left_out = cached_features(model, splits.held_out, *encoding)
            train, unreadable = (val, []) if options.eval else cached_features(model, splits.train, *encoding)
            check_unreadable(unreadable, len(splits.train), options.max_unreadable)
            loader = plan.loader(train, None)
            evaluation = Evaluation(probe, val, None, run, plan, left_out=left_out, originals=splits.held_out)
        else:
            view = ResizedCropView(model.config.input_size, options.min_crop, byol=True)
            loader = plan.loader(splits.train, view)
            evaluation = Evaluation(probe, splits.held_out, centre_view(model), run, plan)
        run.track(evaluation.metrics, model=model, optimizer=optimizer)
        return fit(run, probe, loader, optimizer, evaluation, plan)


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    """Returns the contents of results.json."""
    return launch(linprobe, parse_options(ProbeOptions, argv, "linprobe"))


if __name__ == "__main__":
    exit_with(main)
