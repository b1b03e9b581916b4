"""One epoch and one evaluation of a masked autoencoder."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from data_pipeline.draws import Draws
from data_pipeline.image_set import Splits, TensorImages
from data_pipeline.masks import WithMasks
from data_pipeline.splits import at_most
from evaluation.inference import Outputs, centre_view, collect, features_of, normalised_for
from evaluation.metric import Metric
from evaluation.pictures import reconstruct, reconstruction_sheet
from evaluation.probes import labels_of, ridge_accuracy
from models import MaskedAutoencoder
from models.protocols import Losses, batch_means, losses_of
from models.targets import target_values
from training.loop import train_epoch
from training.plan import Plan
from training.run import Run
from util import misc
from util.batches import split_batch
from util.errors import UsageError

PICTURED = 12
MEAN_IMAGE_FROM = {True: 60_000, False: 1_000}  # training images, by whether they are already in memory


def train_one_epoch(
    model: nn.Module,
    data_loader: Iterable[Any],
    optimizer: torch.optim.Optimizer,
    device: torch.device | str,
    epoch: int,
    loss_scaler: Any,
    log_writer: Any = None,
    args: Any = None,
) -> dict[str, float]:
    """Trains on batches of `(imgs, ids_keep, ids_restore)`, and returns the epoch's mean `loss` and `lr`.

    `imgs` are normalised floats, or uint8. `loss_scaler` is a `torch.amp.GradScaler` or None. `args` is a `Plan`,
    or has `lr`, `min_lr`, `warmup_epochs`, `epochs` and `accum_iter`, and perhaps `clip_grad`, `precision` and
    `compile`. `misc.XLA_CFG["is_xla"]` selects the backend. A model returns its loss first, or alone; the loss may be
    a dict of scalars, of which "loss" is trained on and the others are logged.
    """
    losses = losses_of(model)
    carded = next((module for module in model.modules() if hasattr(module, "card")), model)

    def loss(batch: tuple[Tensor, Tensor, Tensor]) -> Losses:
        return batch_means(losses(*batch))

    def prepare(batch: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return batch[0] if batch[0].is_floating_point() else normalised_for(carded, batch[0]), *batch[1:]

    phase = Plan.of(args).phase(model, optimizer, loss, prepare=prepare)
    return train_epoch([phase], data_loader, device, epoch, loss_scaler, log_writer, args)


class Evaluation:
    """The held-out loss under fixed masks, a picture of reconstructions, and now and then a quick probe."""

    def __init__(self, model: MaskedAutoencoder, splits: Splits, run: Run, args: Any) -> None:
        self.model, self.train, self.run, self.args = model, splits.train, run, args
        self._plan = plan = Plan.of(args)
        self.val = at_most(splits.held_out, plan.options.val_images)
        self.loader = plan.eval_loader(self.val, centre_view(model), WithMasks(model.config))
        self.metrics = [Metric("val_loss", higher_is_better=False)]
        self._baseline: float | None = None
        if plan.options.probe_interval:
            if splits.train.labels is None or self.val.labels is None:
                raise UsageError(f"--probe_interval needs labels, and {splits.description} has none for these images")
            self.metrics.append(Metric("probe_acc1", higher_is_better=True))
            run.also_evaluate_every.append(plan.options.probe_interval)

    def __call__(self) -> dict[str, Any]:
        model, options = self.model, self._plan.options
        means, outputs = self._scored(losses_of(model), self._plan.precision)
        figures: dict[str, Any] = {f"val_{name}": mean for name, mean in means.items()}
        figures["val_loss_baseline"] = self.baseline
        done, interval = self.run.epoch + 1, options.probe_interval
        if interval and (done % interval == 0 or done == options.epochs or options.eval):
            figures["probe_acc1"] = self._probe()
        self._draw(outputs.indices)
        return figures | {"n": len(outputs.values), "left_out": outputs.left_out}

    @property
    def baseline(self) -> float:
        """The loss of predicting the mean training target everywhere, under the same masks."""
        # Python 3.11's cached_property has one lock for all instances, on which replicas that are threads deadlock.
        if self._baseline is None:
            self._baseline = self._loss_of_the_mean_target()
        return self._baseline

    def _loss_of_the_mean_target(self) -> float:
        model, sample = self.model, at_most(self.train, MEAN_IMAGE_FROM[isinstance(self.train, TensorImages)])
        total, count = torch.zeros(()), 0
        for (images, _), indices in self._plan.eval_loader(sample, centre_view(model)):
            targets = model.targets(target_values(model.config, normalised_for(model, images)))[indices >= 0]
            total, count = total + targets.double().sum(dim=0), count + len(targets)
        mean = (misc.all_reduce(total) / misc.all_reduce(float(count))).float()
        mean = mean.to(misc.backend().device)  # where a subclass's loss has its parameters

        def losses(imgs: Tensor, keep: Tensor, restore: Tensor) -> Losses:
            return model.losses(imgs, mean.expand(len(imgs), -1, -1), (restore >= keep.shape[1]).float())

        return self._scored(losses, "fp32")[0]["loss"]

    def _scored(self, losses: Callable[..., Losses], precision: str) -> tuple[dict[str, float], Outputs]:
        """The held-out images' mean of each figure."""
        names: list[str] = []

        def columns(batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
            named = _by_image(losses, normalised_for(self.model, batch[0]), *batch[1:])
            names[:] = sorted(named)
            return torch.stack([named[name].float() for name in names], dim=1)

        outputs = collect(self.model, self.loader, columns, precision)
        return {name: outputs.values[:, index].double().mean().item() for index, name in enumerate(names)}, outputs

    def _probe(self) -> float:
        plan, labelled = self._plan, []
        for images in (at_most(self.train, plan.options.probe_images), self.val):
            features = features_of(self.model, images, plan.options, plan.batches.per_rank, plan.precision)
            labelled += [features.values, labels_of(images, features.indices)]
        return ridge_accuracy(*labelled)

    def _draw(self, readable: Tensor) -> None:
        count = min(PICTURED, len(readable))
        chosen = readable[torch.linspace(0, len(readable) - 1, count).long()]
        images = torch.cat([centre_view(self.model)(self.val.read(index)[None]) for index in chosen.tolist()])
        # Every rank runs the model, since each may hold a shard of it.
        rows = reconstruct(self.model, *WithMasks(self.model.config)(images, chosen, Draws(0, 0, chosen.numpy())))
        self.run.picture("reconstructions", lambda: reconstruction_sheet(rows, self.model.config.norm_pix_loss))


def _named(losses: Losses) -> Mapping[str, Tensor]:
    return losses if isinstance(losses, Mapping) else {"loss": losses}


def _by_image(losses: Callable[..., Losses], *batch: Tensor) -> Mapping[str, Tensor]:
    """Each is [batch]. What gives only a batch's mean, which would count its padding, gets one image at a time."""
    named, count = _named(losses(*batch)), len(batch[0])
    if all(each.shape == (count,) for each in named.values()):
        return named
    singles = [_named(losses(*one)) for one in split_batch(batch, count)]
    return {name: torch.stack([single[name].mean() for single in singles]) for name in named}
