"""Trains a classifier for small images from scratch: the classic ResNet-18 recipe, a timm model, or a fast network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from data_pipeline.augmentation.mixing import Mixer
from data_pipeline.views import ShiftView
from engine_finetune import Evaluation, fit
from evaluation.inference import centre_view
from recipes.classifier import TrainedClassifierOptions, build_classifier, fit_whitening
from training.architecture import starting_weights
from training.data import open_data
from training.optimizers import OPTIMIZERS, Muon, build_optimizer, decay_groups
from training.placement import place
from training.plan import Plan, make_plan
from training.run import Run
from util.cli import exit_with
from util.config import parse_options
from util.errors import UsageError
from util.launch import launch
from util.options import option, redefault


@dataclass(frozen=True)
class CifarOptions(TrainedClassifierOptions):
    """Train a classifier for small images. The defaults are the classic ResNet-18 recipe."""

    example = "cifar --config cifar10_fast --dataset cifar10 --data_path data"
    main_options = "data_path dataset model output_dir epochs batch_size resume xla"

    default_model: str = redefault(TrainedClassifierOptions, "default_model", "resnet18_cifar")
    epochs: int = redefault(TrainedClassifierOptions, "epochs", 200)
    batch_size: int | None = redefault(TrainedClassifierOptions, "batch_size", 128)
    blr: float = redefault(TrainedClassifierOptions, "blr", 0.2)
    warmup_epochs: float = redefault(TrainedClassifierOptions, "warmup_epochs", 0)
    weight_decay: float = redefault(TrainedClassifierOptions, "weight_decay", 5e-4)
    aa: str | None = redefault(TrainedClassifierOptions, "aa", None)
    smoothing: float = redefault(TrainedClassifierOptions, "smoothing", 0.0)
    reprob: float = redefault(TrainedClassifierOptions, "reprob", 0.0)
    widths: tuple[int, ...] = option((), "of fastnet's stages; unset: 64 256 256", low=1, high=8192)
    shift: int = option(4, "pad by this many pixels, and crop back at a random place", low=0, high=1024)
    padding: Literal["zeros", "reflect"] = option("zeros", "what the padding holds")
    flip: Literal["random", "alternating", "none"] = option("random", "alternating mirrors an image every second epoch")
    optimizer: str = option(
        "sgd",
        "one of ours, or a plugin's; muon is for fastnet, and takes --lr for the convolutions "
        "and --weight_decay for each image",
        registry=OPTIMIZERS,
    )
    momentum: float = option(0.9, "of SGD, with Nesterov's look ahead", above=0, below=1)
    muon_momentum: float = option(0.6, "of the convolutions, under muon", low=0, below=1)
    bias_lr: float = option(0.053, "under muon: the biases' peak rate, for each image of the batch", above=0)
    head_lr: float = option(0.67, "under muon: the head's peak rate, for each image of the batch", above=0)


def make_optimizer(model: Any, plan: Plan[CifarOptions]) -> torch.optim.Optimizer:
    options = plan.options
    if options.optimizer not in ("sgd", "muon"):  # those two have settings of their own here
        return build_optimizer(options.optimizer, model, decay_groups(model, options.weight_decay), plan.lr)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if options.optimizer == "sgd":
        fused = (trained[0].is_cuda and not options.fsdp) or None
        return torch.optim.SGD(trained, plan.lr, options.momentum, 0, options.weight_decay, nesterov=True, fused=fused)
    if not hasattr(model, "fit_whitening") or not plan.lr:
        raise UsageError("--optimizer muon is for --model fastnet, at a rate above zero: use sgd or adamw")
    groups = [{"params": [p for p in trained if p.ndim == 4], "orthogonal": True, "momentum": options.muon_momentum}]
    for ndim, rate in ((1, options.bias_lr), (2, options.head_lr)):
        # Rates and decay count for each image, so that both keep their meaning at another batch size.
        settings = {"lr_scale": rate * plan.batches.effective / plan.lr, "weight_decay": options.weight_decay / rate}
        groups.append({"params": [p for p in trained if p.ndim == ndim], **settings})
    return Muon(groups, options.momentum)


def train_cifar(options: CifarOptions) -> dict[str, Any]:
    with Run(options, "cifar") as run:
        weights = starting_weights(run, options, options.finetune)
        splits = open_data(run, weights, labelled=True)
        plan = make_plan(options, len(splits.train))
        model = build_classifier(options, splits, weights, resuming=bool(run.resumed))
        if hasattr(model, "fit_whitening") and weights is None:
            fit_whitening(model, splits.train, options)
        model = place(model, options)
        ema = options.average_of(model)
        optimizer = make_optimizer(model, plan)

        size = model.config.input_size
        view = options.with_colour(ShiftView(size, options.shift, options.padding, options.flip), model.card.mean)
        loader = plan.loader(splits.train, view, Mixer(options, size))
        evaluation = Evaluation(model, splits.held_out, centre_view(model), run, plan, ema)
        run.track(evaluation.metrics, model=model, model_ema=ema and ema.average, optimizer=optimizer)
        run.announce(splits, model, plan.batches, f"{plan.lr:.3g}")
        return fit(run, model, loader, optimizer, evaluation, plan, ema)


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    """Returns the contents of results.json."""
    return launch(train_cifar, parse_options(CifarOptions, argv, "cifar"))


if __name__ == "__main__":
    exit_with(main)
