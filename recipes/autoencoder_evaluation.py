"""One evaluation of a masked autoencoder."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from data_pipeline.augmentation.patch_masks import WithMasks
from data_pipeline.draws import Draws
from data_pipeline.image_set import Splits
from data_pipeline.loading.ready import at_most
from evaluation.inference import Outputs, centre_view, collect, normalised_for
from evaluation.metric import Metric
from evaluation.pictures import reconstruct, reconstruction_sheet
from models import MaskedAutoencoder
from models.protocols import Losses, losses_of
from models.targets import target_values
from recipes.quick_probe import QuickProbe
from training.plan import Plan
from training.run import Run
from util import misc
from util.batches import split_batch

SHOWN_IMAGES = 12
BASELINE_IMAGES = {True: 60_000, False: 1_000}  # training images, by whether they are already in memory


class Evaluation:
    """The held-out loss under fixed masks, a picture of reconstructions, and now and then a quick probe."""

    def __init__(self, model: MaskedAutoencoder, splits: Splits, run: Run, plan: Plan[Any]) -> None:
        self.model, self.train, self.run, self._plan = model, splits.train, run, plan
        self.val = at_most(splits.held_out, plan.options.val_images)
        self.loader = plan.eval_loader(self.val, centre_view(model), WithMasks(model.config))
        self._probe = QuickProbe(splits, self.val, run, plan)
        self.metrics = [Metric("val_loss", higher_is_better=False), *self._probe.metrics]
        self._baseline: float | None = None

    def __call__(self) -> dict[str, Any]:
        means, outputs = self._scored(losses_of(self.model), self._plan.precision)
        metrics: dict[str, Any] = {f"val_{name}": mean for name, mean in means.items()}
        metrics["val_loss_baseline"] = self.baseline
        if self._probe.is_due:
            metrics |= {"probe_acc1": self._probe.accuracy_of(self.model), "probe_n": self._probe.count}
        self._draw(outputs.indices)
        return metrics | {"n": len(outputs.values), "left_out": outputs.left_out}

    @property
    def baseline(self) -> float:
        """The loss of predicting the mean training target everywhere, under the same masks."""
        # Python 3.11's cached_property has one lock for all instances, on which replicas that are threads deadlock.
        if self._baseline is None:
            self._baseline = self._loss_of_the_mean_target()
        return self._baseline

    def _loss_of_the_mean_target(self) -> float:
        model, sample = self.model, at_most(self.train, BASELINE_IMAGES[self.train.is_batched])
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
        """The held-out images' mean of each metric."""
        names: list[str] = []

        def columns(batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
            named = _by_image(losses, normalised_for(self.model, batch[0]), *batch[1:])
            names[:] = sorted(named)
            return torch.stack([named[name].float() for name in names], dim=1)

        outputs = collect(self.model, self.loader, columns, precision)
        return {name: outputs.values[:, index].double().mean().item() for index, name in enumerate(names)}, outputs

    def _draw(self, readable: Tensor) -> None:
        count = min(SHOWN_IMAGES, len(readable))
        chosen = readable[torch.linspace(0, len(readable) - 1, count).long()]
        images = torch.cat([centre_view(self.model)(self.val.read(index)[None]) for index in chosen.tolist()])
        # Every rank runs the model, since each may hold a shard of it.
        rows = reconstruct(self.model, *WithMasks(self.model.config)(images, chosen, Draws(0, 0, chosen.numpy())))
        config = self.model.config
        self.run.picture("reconstructions", lambda: reconstruction_sheet(rows, config.norm_pix_loss, config.target))


def _named(losses: Losses) -> Mapping[str, Tensor]:
    return losses if isinstance(losses, Mapping) else {"loss": losses}


def _by_image(losses: Callable[..., Losses], *batch: Tensor) -> Mapping[str, Tensor]:
    """Each is [batch]. What gives only a batch's mean, which would count its padding, gets one image at a time."""
    named, count = _named(losses(*batch)), len(batch[0])
    if all(each.shape == (count,) for each in named.values()):
        return named
    singles = [_named(losses(*one)) for one in split_batch(batch, count)]
    return {name: torch.stack([single[name].mean() for single in singles]) for name in named}
