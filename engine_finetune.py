"""One step and one evaluation of a classifier: fine-tuned, probed, or trained from scratch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from data_pipeline.augmentation.mixing import Mixer, MixingOptions
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.loaders import EvalLoader, TrainLoader
from data_pipeline.views import View
from evaluation.classification import scoring_batch
from evaluation.inference import Outputs, collect, normalised_for
from evaluation.metric import Metric
from evaluation.mistakes import mistakes_sheet
from evaluation.probes import labels_of
from models.protocols import Losses
from training.averaging import WeightAverage
from training.lr_find import find_learning_rate
from training.plan import Plan
from training.run import Run
from training.tasks import task_of
from util import misc
from util.files import write_csv
from util.phase import Phase


def classification_phase(
    model: Any, optimizer: torch.optim.Optimizer, plan: Plan[Any], ema: WeightAverage | None = None
) -> Phase:
    """On batches that a `Mixer` collates or, for a probe, which mixes nothing, on `(imgs, labels)`."""
    mixing = plan.options if isinstance(plan.options, MixingOptions) else MixingOptions(smoothing=0.0, reprob=0.0)
    task, mixer = task_of(model), Mixer(mixing, model.config.input_size)

    def prepare(batch: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        images, labels, *collated = batch
        drawn = collated[0] if collated else {}
        return mixer.mix(normalised_for(model, images), task.soften(labels, mixing.smoothing), drawn)

    def loss(batch: tuple[Tensor, Tensor]) -> Losses:
        images, targets = batch
        return task.loss(model(images).float(), targets)

    return plan.phase(model, optimizer, loss, prepare=prepare, after_update=ema.update if ema else None)


class Evaluation:
    """The model's metrics. The average's begin with `ema_`; those that use mirror images end in `_flips`."""

    def __init__(
        self,
        model: Any,
        images: ImageSet,
        view: View | None,
        run: Run,
        plan: Plan[Any],
        ema: WeightAverage | None = None,
        left_out: Sequence[str] = (),
        originals: ImageSet | None = None,
    ) -> None:
        """Where `images` are cached features, `originals` are the images, and `left_out` tells of those without any."""
        self.task, self._originals = task_of(model), originals or images
        self.run, self._plan, self.class_names = run, plan, model.card.class_names
        batch_size = scoring_batch(plan.batches.per_rank, len(self.class_names))
        self.loader = EvalLoader(images, view, plan.options, batch_size=batch_size)
        self.left_out = list(left_out)
        models = {"": model} | ({"ema_": ema.average} if ema else {})
        flips = {"": False} | ({"_flips": True} if plan.options.flip_eval else {})
        self.variants = {(start, end): (models[start], flips[end]) for start in models for end in flips}
        self.metrics = [
            Metric(f"{start}{metric}{end}", metric.higher_is_better)
            for start, end in self.variants
            for metric in self.task.metrics
        ]

    def __call__(self) -> dict[str, Any]:
        metrics, outputs = self._score(*self.variants["", ""])
        if self.run.writer:
            self._show(outputs)
        for (start, end), variant in list(self.variants.items())[1:]:
            more, _ = self._score(*variant)
            metrics |= {f"{start}{name}{end}": more[name] for name in self.task.metrics if name in more}
        if (deciding := self._plan.options.best_metric or self.metrics[0]) not in metrics:
            misc.warn(f"the held-out images do not define {deciding}, so it picks no best checkpoint")
        return metrics

    def _score(self, model: Any, flips: bool) -> tuple[dict[str, Any], Outputs]:
        images, task = self.loader.images, self.task

        def compute(batch: tuple[Tensor, Tensor]) -> Tensor:
            imgs = normalised_for(model, batch[0])
            return (model(imgs) + model(imgs.flip(3))) / 2 if flips else model(imgs)

        def condense(rows: Tensor, indices: Tensor) -> Tensor:
            return task.condense(rows, labels_of(images, indices))

        outputs = collect(model, self.loader, compute, self._plan.precision, condense)
        metrics = task.figures(outputs.values, labels_of(images, outputs.indices))
        metrics |= {str(name): float(metrics[name]) for name in task.metrics if name in metrics}
        return {"n": len(outputs.indices), **metrics, "left_out": self.left_out + outputs.left_out}, outputs

    def _show(self, outputs: Outputs) -> None:
        """The task's pictures, predictions.csv and mistakes.png."""
        images, task = self.loader.images, self.task
        targets, paths = labels_of(images, outputs.indices), list(map(images.name, outputs.indices.tolist()))
        for name, draw in task.pictures(outputs.values, targets).items():
            self.run.picture(name, draw)
        write_csv(self.run.folder / "predictions.csv", task.table(paths, outputs.values, targets))
        if (worst := task.worst(outputs.values, targets)) is not None:
            index_of = {self._originals.name(index): index for index in range(len(self._originals))}
            indices = [index_of[paths[row]] for row in worst]
            self.run.picture("mistakes", lambda: mistakes_sheet(self._originals, indices, list(worst.values())))


def fit(
    run: Run,
    model: nn.Module,
    loader: TrainLoader,
    optimizer: torch.optim.Optimizer,
    evaluation: Evaluation,
    plan: Plan[Any],
    ema: WeightAverage | None = None,
) -> dict[str, Any]:
    """Trains, or does what `--eval` or `--lr_find` ask for in its place."""
    options = plan.options
    if options.balance and not options.eval:
        assert loader.images.labels is not None
        loader.shares = evaluation.task.shares(loader.images.labels)
    if options.lr_find and not options.eval:
        return find_learning_rate(run, classification_phase(model, optimizer, plan), loader)
    results = plan.train(run, [classification_phase(model, optimizer, plan, ema)], loader, evaluation)
    held_out = evaluation.loader.images
    evaluation.task.warn_if_guessing(results, labels_of(held_out, torch.arange(len(held_out))))
    return results
