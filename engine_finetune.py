"""One epoch and one evaluation of a classifier: fine-tuned, probed, or trained from scratch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from data_pipeline.image_set import ImageSet
from data_pipeline.loaders import EvalLoader, TrainLoader
from data_pipeline.mixing import Mixer, MixingOptions
from data_pipeline.views import View
from evaluation.classification import METRICS, judge, largest_class_share, scoring_batch, summarise
from evaluation.inference import collect, normalised_for
from evaluation.metric import Metric
from evaluation.plots import plot_confusion
from evaluation.probes import labels_of
from training.averaging import WeightAverage
from training.loop import train_epoch
from training.lr_find import find_learning_rate
from training.phase import Phase
from training.plan import Plan
from training.run import Run
from util import misc
from util.options import specs


def classification_phase(model: Any, optimizer: torch.optim.Optimizer, args: Any, ema: WeightAverage | None) -> Phase:
    plan, bare = Plan.of(args), getattr(model, "module", model)
    mixer = Mixer(_mixing(plan.options), bare.config.input_size)

    def prepare(batch: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        images, labels, *drawn = batch
        return mixer.apply(normalised_for(bare, images), labels, drawn[0] if drawn else {}, bare.config.nb_classes)

    def loss(batch: tuple[Tensor, Tensor]) -> Tensor:
        images, targets = batch
        return -(targets * model(images).float().log_softmax(dim=1)).sum(dim=1).mean()

    return plan.phase(model, optimizer, loss, prepare=prepare, after_update=ema.update if ema else None)


def _mixing(options: Any) -> MixingOptions:
    """A user's own `Namespace` gets what it asks for, and nothing that it does not name."""
    if isinstance(options, MixingOptions):
        return options
    asked: dict[str, Any] = {
        name: value for name in specs(MixingOptions) if (value := getattr(options, name, None)) is not None
    }
    return replace(MixingOptions(smoothing=0.0), **asked)


def train_one_epoch(
    model: nn.Module,
    data_loader: Iterable[Any],
    optimizer: torch.optim.Optimizer,
    device: torch.device | str,
    epoch: int,
    loss_scaler: Any,
    log_writer: Any = None,
    args: Any = None,
    ema: WeightAverage | None = None,
) -> dict[str, float]:
    """As `engine_pretrain.train_one_epoch`, on batches of `(imgs, labels)` or of what a `Mixer` collates."""
    phase = classification_phase(model, optimizer, args, ema)
    return train_epoch([phase], data_loader, device, epoch, loss_scaler, log_writer, args)


class Evaluation:
    """The model's figures. The average's begin with `ema_`; those that use mirror images end in `_flips`."""

    def __init__(
        self,
        model: Any,
        images: ImageSet,
        view: View | None,
        run: Run,
        args: Any,
        ema: WeightAverage | None = None,
        left_out: Sequence[str] = (),
    ) -> None:
        self.run, self.args, self.class_names = run, args, model.card.class_names
        self._plan = plan = Plan.of(args)
        batch_size = scoring_batch(plan.batches.per_rank, len(self.class_names))
        self.loader = EvalLoader(images, view, plan.options, batch_size=batch_size)
        self.left_out = list(left_out)  # before the loader, as when features were cached
        models = {"": model} | ({"ema_": ema.average} if ema else {})
        flips = {"": False} | ({"_flips": True} if plan.options.flip_eval else {})
        self.variants = {(start, end): (models[start], flips[end]) for start in models for end in flips}
        self.metrics = [
            Metric(f"{start}{name}{end}", name != "loss") for start, end in self.variants for name in METRICS
        ]

    def __call__(self) -> dict[str, Any]:
        figures, confusion = self._score(*self.variants["", ""])
        self.run.picture("confusion", lambda: plot_confusion(confusion, self.class_names))
        for (start, end), variant in list(self.variants.items())[1:]:
            more, _ = self._score(*variant)
            figures |= {f"{start}{name}{end}": more[name] for name in METRICS}
        return figures

    def _score(self, model: Any, flips: bool) -> tuple[dict[str, Any], Tensor]:
        images = self.loader.images

        def logits(batch: tuple[Tensor, Tensor]) -> Tensor:
            imgs = normalised_for(model, batch[0])
            return (model(imgs) + model(imgs.flip(3))) / 2 if flips else model(imgs)

        outputs = collect(
            model, self.loader, logits, self._plan.precision, lambda rows, which: judge(rows, labels_of(images, which))
        )
        figures, confusion = summarise(outputs.values, labels_of(images, outputs.indices), self.class_names)
        return figures | {"left_out": self.left_out + outputs.left_out}, confusion


def fit(
    run: Run,
    model: nn.Module,
    loader: TrainLoader,
    optimizer: torch.optim.Optimizer,
    evaluation: Evaluation,
    args: Any,
    ema: WeightAverage | None = None,
) -> dict[str, Any]:
    """Trains, or does what `--eval` or `--lr_find` ask for in its place."""
    options = Plan.of(args).options
    if options.lr_find and not options.eval:
        return find_learning_rate(run, classification_phase(model, optimizer, args, None), loader, args)
    if options.eval:
        results = run.evaluate_only(evaluation)
    else:
        for epoch in run.epochs(loader, evaluation):
            run.end_epoch(train_one_epoch(model, loader, optimizer, run.device, epoch, run.scaler, run, args, ema))
        results = run.finish()
    _warn_if_guessing(results, evaluation.loader.images)
    return results


def _warn_if_guessing(results: dict[str, Any], images: ImageSet) -> None:
    guessing = largest_class_share(labels_of(images, torch.arange(len(images))))
    if results.get("acc1", 100) <= guessing + 1e-9 < 100:
        misc.warn(f"acc1 {results['acc1']:.4g} is no better than always guessing the largest class ({guessing:.4g})")
