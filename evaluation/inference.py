"""Running a model over a set of images: each image once and in file order, on any number of ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from data_pipeline.draws import Draws
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.loaders import EvalLoader
from data_pipeline.normalisation import Statistics, normalise
from data_pipeline.options import ReadingOptions
from data_pipeline.views import CentreView
from models.first_layer import keep_input_precision
from models.protocols import features
from util import misc
from util.backends.eager import is_sharded
from util.batches import batch_length, split_batch
from util.errors import NotFinite, RunError, UsageError


@dataclass(frozen=True)
class Outputs:
    values: Tensor  # a row for each image that could be read, on the CPU
    indices: Tensor  # which images those are, ascending
    left_out: list[str]  # why the others are missing


@contextmanager
def evaluating(model: nn.Module, precision: str = "fp32") -> Iterator[None]:
    keep_input_precision(model)
    was_training, backend = model.training, misc.backend()
    model.eval()
    try:
        with torch.no_grad(), backend.autocast(backend.device, precision):
            yield
    finally:
        model.train(was_training)


def centre_view(model: Any) -> CentreView:
    card, size = model.card, model.config.input_size
    settings = size, card.crop_pct, card.interpolation, card.crop_mode == "squash", card.rounding
    return _FloatCentreView(*settings, card.mean, card.std) if card.rounding == "floats" else CentreView(*settings)


@dataclass(frozen=True)
class _FloatCentreView(CentreView):
    """Normalises first, so that nothing is rounded to bytes."""

    mean: Statistics = ()
    std: Statistics = ()

    def __call__(self, images: Tensor, draws: Draws | None = None) -> Tensor:
        return super().__call__(normalise(images, self.mean, self.std))


def normalised_for(model: Any, images: Tensor) -> Tensor:
    return normalise(images, model.card.mean, model.card.std)


def collect(
    model: nn.Module,
    loader: EvalLoader,
    compute: Callable[[Any], Tensor],
    precision: str,
    digest: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Outputs:
    """`compute` gives a row for each image of a batch, on the device. `digest(rows, indices)` may shrink them."""
    backend, pieces, filled = misc.backend(), 1, 0
    with evaluating(model, precision):
        for batch, indices in loader:
            while (values := _try(compute, batch, pieces)) is None:
                if pieces >= batch_length(batch) or is_sharded(model) or backend.device.type == "xla":
                    raise RunError("out of memory in evaluation: lower --batch_size")
                pieces *= 2
                misc.warn(f"out of memory in evaluation: now {-(-batch_length(batch) // pieces)} images at a time")
            capacity, counts = len(loader) * len(indices), indices >= 0
            if not counts.all():
                values, indices = values[counts], indices[counts]
            values = digest(values, indices) if digest else values
            if not filled:  # one buffer: a small tensor kept for each batch would pin that batch's freed memory
                rows, places = values.new_empty((capacity, *values.shape[1:])), indices.new_empty(capacity)
            rows[filled : filled + len(indices)], places[filled : filled + len(indices)] = values, indices
            filled += len(indices)
    values, indices = misc.all_gather_cat((rows[:filled], places[:filled]))
    left_out = left_out_by(loader)
    if not values.isfinite().all():
        name = loader.images.name(int(indices[~values.reshape(len(values), -1).isfinite().all(dim=1)].min()))
        raise NotFinite(f"the model's output is not finite, first for {name}")
    order = indices.argsort()
    return Outputs(values[order], indices[order], left_out)


def left_out_by(loader: EvalLoader, others: int = 0) -> list[str]:
    """Why each file that some rank could not read is missing. The user is told once. `others` were read without it."""
    unreadable = {index: why for found in misc.all_gather(loader.unreadable) for index, why in found.items()}
    left_out = [why for _, why in sorted(unreadable.items())]
    if len(left_out) >= len(loader.images) + others:
        raise UsageError(f"none of the {len(loader.images)} images can be read. The first: {left_out[0]}")
    for why in left_out[:10] if not loader.reported else ():
        misc.warn(f"{why}. Left out, as {len(left_out)} of {len(loader.images) + others} images are")
    loader.reported = True
    return left_out


def _try(compute: Callable[[Any], Tensor], batch: Any, pieces: int) -> Tensor | None:
    """None if memory ran out."""
    backend = misc.backend()
    try:
        parts = [compute(backend.send(piece, backend.device)).float() for piece in split_batch(batch, pieces)]
        return torch.cat(backend.fetch(parts))
    except (RuntimeError, MemoryError) as error:
        if backend.is_out_of_memory(error):
            return None
        raise


def features_of(model: Any, images: ImageSet, options: ReadingOptions, batch_size: int, precision: str) -> Outputs:
    """What a classifier's head sees, or an autoencoder's mean patch token with nothing masked."""
    return features_from(model, EvalLoader(images, centre_view(model), options, batch_size=batch_size), precision)


def features_from(model: Any, loader: EvalLoader, precision: str) -> Outputs:
    """For images that are encoded again and again, by a loader that keeps its workers."""
    return collect(model, loader, lambda batch: features(model, normalised_for(model, batch[0])), precision)


def tokens_of(model: Any, images: ImageSet, options: ReadingOptions, batch_size: int, precision: str) -> Outputs:
    loader = EvalLoader(images, centre_view(model), options, batch_size=batch_size)
    return collect(model, loader, lambda batch: model(normalised_for(model, batch[0]), output="tokens"), precision)
