"""Probes the frozen features of a pretrained model: with a linear layer, a learned query, or nearest neighbours."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from data_pipeline.image_set import Splits
from data_pipeline.loading.loaders import check_unreadable
from data_pipeline.views import ResizedCropView, View
from engine_finetune import Evaluation, fit
from evaluation.inference import centre_view
from evaluation.probes import cached_features, labelled_features
from models import HeadConfig
from models.formats.weights import Weights
from models.layers import has_layers, layer_widths
from models.probe import COMPARED_AT_ONCE, LinearProbe, probe_kind, set_probe, token_shape
from recipes.classifier import ClassifierOptions, build_classifier
from training.architecture import starting_weights
from training.batching import plan_batches
from training.data import open_data
from training.optimizers import LARS, OPTIMIZERS, build_optimizer, decay_groups
from training.placement import place, seeded
from training.plan import Plan, make_plan
from training.run import Run
from util import misc
from util.cli import exit_with
from util.config import parse_options
from util.errors import UsageError
from util.launch import launch
from util.options import option, redefault

MAX_CACHED_TOKEN_BYTES = 2 << 30


@dataclass(frozen=True)
class ProbeOptions(ClassifierOptions):
    """Probe a frozen encoder."""

    example = "linprobe --config few_labels --data_path photos --finetune facebook/dinov2-small"
    main_options = "data_path finetune probe cache_features input_size output_dir epochs batch_size resume xla"

    batch_size: int | None = redefault(ClassifierOptions, "batch_size", 512)
    epochs: int = redefault(ClassifierOptions, "epochs", 90)
    warmup_epochs: float = redefault(ClassifierOptions, "warmup_epochs", 10)
    blr: float = redefault(ClassifierOptions, "blr", 0.1)
    weight_decay: float = redefault(ClassifierOptions, "weight_decay", 0.0)
    optimizer: str = option("lars", "LARS is the published choice, made for huge batches", registry=OPTIMIZERS)
    min_crop: float = option(0.08, "the least share of an image's area in a crop", above=0, high=1)
    cache_features: bool = option(False, "encode each image once, without augmentation, and keep the result")
    flip: bool = option(True, "mirror half of the images")
    probe: Literal["linear", "layers", "attentive", "knn"] | None = option(
        None, "layers is linear on features of four layers; unset: linear, or a resumed or scored model's"
    )
    knn_neighbours: int = option(20, "with --probe knn: this many training images vote", low=1, high=COMPARED_AT_ONCE)
    knn_temperature: float = option(0.07, "each with the weight exp(cosine / temperature)", low=1e-6, high=1e6)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cache_features and (self.flip_eval or self.fsdp):
            raise UsageError("--cache_features trains on features alone: leave out --flip_eval and --fsdp")


def linprobe(options: ProbeOptions) -> dict[str, Any]:
    with Run(options, "linprobe") as run:
        weights = starting_weights(run, options, options.finetune)
        if weights is None:
            misc.warn("without --finetune, this probes a random encoder, which is only a baseline")
        is_whole = bool(run.resumed) or options.eval  # its head is then the checkpoint's
        kind = _choose_probe(options, weights if is_whole else None)
        splits = open_data(run, weights, labelled=True)
        model = build_classifier(options, splits, weights, resuming=bool(run.resumed), probe=True)
        del weights
        if kind == "knn":
            return _probe_by_neighbours(run, options, model, splits)
        plan, too_large = make_plan(options, len(splits.train)), False
        if kind == "attentive":
            tokens, width = token_shape(model)
            too_large = 4 * tokens * width * (len(splits.train) + len(splits.held_out)) > MAX_CACHED_TOKEN_BYTES
            if not is_whole:
                with seeded(options.seed):
                    set_probe(model, kind, width=width)
        elif kind == "layers" and not is_whole:
            if not has_layers(model):
                raise UsageError(f"{type(model).__name__} gives no features of several layers: leave out --probe")
            with seeded(options.seed):
                set_probe(model, kind, width=sum(layer_widths(model)))
        probe = LinearProbe(model)
        place(model, options)
        head = list(model.get_classifier().parameters())
        if options.optimizer == "lars":
            optimizer: Any = LARS(head, weight_decay=options.weight_decay)
        else:
            optimizer = build_optimizer(options.optimizer, model, decay_groups(model, options.weight_decay), plan.lr)
        run.announce(splits, model, plan.batches, f"{plan.lr:.3g}")

        if options.cache_features and not too_large:
            encoding = (options, plan.batches.per_rank, plan.precision, options.cache_path)
            val, left_out = cached_features(model, splits.held_out, *encoding)
            train, unreadable = (val, []) if options.eval else cached_features(model, splits.train, *encoding)
            check_unreadable(unreadable, len(splits.train), options.max_unreadable)
            loader = plan.loader(train, None)
            evaluation = Evaluation(probe, val, None, run, plan, left_out=left_out, originals=splits.held_out)
        else:
            view: View = ResizedCropView(model.config.input_size, options.min_crop, byol=True, flip=options.flip)
            if options.cache_features:
                misc.warn(f"the tokens pass {MAX_CACHED_TOKEN_BYTES >> 30} GB, so each epoch computes them again")
                view = centre_view(model)
            loader = plan.loader(splits.train, view)
            evaluation = Evaluation(probe, splits.held_out, centre_view(model), run, plan)
        run.track(evaluation.metrics, model=model, optimizer=optimizer)
        return fit(run, probe, loader, optimizer, evaluation, plan)


def _choose_probe(options: ProbeOptions, whole: Weights | None) -> str:
    kind: str = options.probe or "linear"
    if whole is not None and isinstance(whole.config, HeadConfig) and whole.config.nb_classes:
        kind = probe_kind(whole.config)
        if options.probe not in (None, kind):
            raise UsageError(
                f"--probe {options.probe} contradicts {whole.source}, whose head is {kind}: "
                "leave it out, or start a new run from its encoder with --finetune"
            )
    if kind == "knn" and (refused := [name for name in ("lr_find", "balance", "fsdp") if getattr(options, name)]):
        raise UsageError(f"--probe knn takes no training steps: leave out --{refused[0]}")
    return kind


def _probe_by_neighbours(run: Run, options: ProbeOptions, model: Any, splits: Splits) -> dict[str, Any]:
    """The head is the training images' features. A resumed run computes them again."""
    if not splits.has_classes:
        raise UsageError(f"--probe knn votes among classes, and --task {splits.task} has none: use another --probe")
    batches = plan_batches(options.batch_size, options.effective_batch_size, options.accum_iter, sys.maxsize)
    plan = Plan(options, batches, 0.0, options.resolved_precision())
    place(model, options)
    run.announce(splits, model, batches, "none")
    evaluation = Evaluation(model, splits.held_out, centre_view(model), run, plan)
    run.track(evaluation.metrics, model=model)
    if options.eval:
        return run.evaluate_only(evaluation)

    features, labels, unreadable = labelled_features(model, splits.train, options, batches.per_rank, plan.precision)
    check_unreadable(unreadable, len(splits.train), options.max_unreadable)
    images, width = features.shape
    vote = {"neighbours": min(options.knn_neighbours, images), "temperature": options.knn_temperature}
    with torch.device("meta"):
        head = set_probe(model, "knn", width=width, images=images, **vote)
    head.remember(features, labels)
    head.to(run.device)
    return run.finish_without_steps(evaluation)


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    """Returns the contents of results.json."""
    return launch(linprobe, parse_options(ProbeOptions, argv, "linprobe"))


if __name__ == "__main__":
    exit_with(main)
