"""One step and one evaluation of a segmenter."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_pipeline.image_set import ImageSet
from data_pipeline.segmentation.coding import UNLABELLED
from data_pipeline.segmentation.masks import Masks
from data_pipeline.segmentation.views import image_and_mask, with_mask_plane
from evaluation.inference import normalised_for
from evaluation.metric import Metric
from evaluation.overlays import Excerpts, class_colours, overlay_row, overlay_sheet
from evaluation.windows import WholeImages, segmented
from training.plan import Plan
from training.run import Run
from util import misc
from util.errors import UsageError
from util.phase import Phase

_DRAWN, _CROPS = 6, 2  # held-out images, and crops of each large one


def segmentation_phase(model: Any, optimizer: torch.optim.Optimizer, pixels: np.ndarray, plan: Plan[Any]) -> Phase:
    """`pixels` are the training masks' of each class and, last, the unlabelled ones.

    The loss is a mean over all pixels, in which unlabelled ones weigh nothing and the others make up for them. A mean
    over a batch's labelled pixels would depend on how the batch is divided, and be 0 / 0 where there are none.
    """
    shares = pixels[:-1] / pixels.sum()
    weights = np.maximum(shares, 1e-4 * shares.max()) ** (-0.5 if plan.options.balance else 0)
    weight = torch.tensor(weights / (weights @ shares), dtype=torch.float32).to(misc.backend().device)

    def loss(batch: tuple[Tensor, Tensor]) -> Tensor:
        images, masks = batch
        total = F.cross_entropy(model(images).float(), masks, weight, ignore_index=UNLABELLED, reduction="sum")
        return total / masks.numel()

    return plan.phase(model, optimizer, loss, prepare=lambda batch: (normalised_for(model, batch[0]), batch[1]))


class Evaluation:
    """Every labelled pixel of the held-out images, at their own size. In fp32, so that `predict` gives the same."""

    metrics = (Metric("miou", higher_is_better=True), Metric("pixel_accuracy", higher_is_better=True))

    def __init__(self, model: Any, images: ImageSet, masks: Masks, run: Run, plan: Plan[Any]) -> None:
        if not masks.pixels(images)[:-1].any():
            raise UsageError("the held-out masks have no labelled pixel, so nothing can be scored")
        self._model, self._run, self._batch_size = model, run, plan.batches.per_rank
        self._images = with_mask_plane(images, masks)
        self._whole = WholeImages(self._images, plan.options)
        self._drawn = set(np.linspace(0, len(images) - 1, _DRAWN).round().astype(int).tolist())

    def __call__(self) -> dict[str, Any]:
        names, images = self._model.card.class_names, self._images
        colours = class_colours(len(names), self._model.card.fitted["colours"])
        counts, rows = np.zeros((3, len(names)), np.int64), dict[int, list[Any]]()
        each = (
            (images.name(index), planes, (index, planes, Excerpts(planes) if index in self._drawn else None))
            for index, planes in self._whole
        )
        for piece in segmented(self._model, each, self._batch_size, "fp32"):
            index, planes, excerpts = piece.tag
            counts += _counts(image_and_mask(planes[:, *piece.window])[1].numpy(), piece.classes.numpy(), len(names))
            if excerpts:
                excerpts.add(piece.window, piece.classes)
            for name, shown, said in excerpts.rows(images.name(index), _CROPS) if excerpts and piece.is_last else ():
                image, truth = image_and_mask(shown)
                rows.setdefault(index, []).append((name, overlay_row(image, (truth, said), colours)))
        gathered, left_out = misc.all_gather((counts, rows)), self._whole.left_out()
        sheet = [row for _, own in sorted(item for _, found in gathered for item in found.items()) for row in own]
        self._run.picture("overlays", lambda: overlay_sheet(sheet, ("image", "truth", "prediction"), names, colours))
        metrics = _metrics(np.sum([found for found, _ in gathered], axis=0), names)
        return {"n": len(images) - len(left_out), **metrics, "left_out": left_out}


def _counts(true: np.ndarray, said: np.ndarray, classes: int) -> list[np.ndarray]:
    """Each class's labelled pixels: those that are right, those that it has, and those that it is said to have."""
    true, said = true[true != UNLABELLED], said[true != UNLABELLED]
    return [np.bincount(each, minlength=classes) for each in (true[true == said], true, said)]


def _metrics(counts: np.ndarray, names: tuple[str, ...]) -> dict[str, Any]:
    """In percent. A class that is neither there nor predicted has no IoU, and is left out of the mean."""
    hits, true, said = counts
    unions = true + said - hits
    ious = [100 * hit / union if union else None for hit, union in zip(hits.tolist(), unions.tolist(), strict=True)]
    if not true.any():
        raise UsageError("none of the held-out images that have a labelled pixel can be read")
    return {
        "miou": float(np.mean([iou for iou in ious if iou is not None])),
        "pixel_accuracy": float(100 * hits.sum() / true.sum()),
        "per_class": {name: {"n": n, "iou": iou} for name, n, iou in zip(names, true.tolist(), ious, strict=True)},
    }
