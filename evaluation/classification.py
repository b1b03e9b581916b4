"""A classifier's metrics. Accuracies, precision, recall and F1 are all percentages."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from evaluation.lettering import MAX_LABEL
from util import misc

METRICS = ("acc1", "acc5", "loss", "precision", "recall", "f1")
_MAX_DENSE_CLASSES = 1000  # above it, a confusion matrix is sparse
MAX_LISTED_CLASSES = 25_000  # in `per_class`: ImageNet-21k fits, in about 3 MB
_MAX_LOGITS = 1 << 22  # of a batch, on each device


def scoring_batch(batch_size: int, classes: int) -> int:
    """A rank's batch, made smaller where its logits would take much memory."""
    devices = misc.backend().device_count // misc.get_world_size()
    return min(batch_size, devices * max(1, _MAX_LOGITS // classes))


def judge(logits: Tensor, labels: Tensor) -> Tensor:
    """For each image: its loss, the predicted class, and whether its label is among the top five."""
    top = logits.topk(min(5, logits.shape[1]), dim=1).indices
    losses = F.cross_entropy(logits, labels, reduction="none")
    return torch.stack([losses, logits.argmax(dim=1), (top == labels[:, None]).any(dim=1)], dim=1)


def confusion_to_draw(labels: Tensor, predicted: Tensor, classes: int) -> Tensor:
    confusion = _sparse_confusion(labels, predicted, classes)
    return confusion.to_dense() if classes <= _MAX_DENSE_CLASSES else confusion


def _sparse_confusion(labels: Tensor, predicted: Tensor, classes: int) -> Tensor:
    cells = torch.stack([labels.long(), predicted.long()])
    return torch.sparse_coo_tensor(
        cells, torch.ones_like(cells[0]), (classes, classes), check_invariants=True
    ).coalesce()


def largest_class_share(labels: Tensor) -> float:
    """The `acc1` of always guessing the commonest of these labels."""
    return 100 * labels.bincount().max().item() / len(labels)


def summarise(judged: Tensor, labels: Tensor, class_names: Sequence[str]) -> tuple[dict[str, Any], Tensor]:
    """The metrics and the confusion matrix. Macro means cover the classes that occur or are predicted."""
    losses, predicted, in_top5 = judged.double().unbind(1)
    classes, predicted = len(class_names), predicted.long()
    support, claimed = labels.bincount(minlength=classes), predicted.bincount(minlength=classes)
    hits = labels[labels == predicted].bincount(minlength=classes).double()
    by_class = {
        "precision": 100 * hits / claimed.clamp(min=1),
        "recall": 100 * hits / support.clamp(min=1),
        "f1": 200 * hits / (support + claimed).clamp(min=1),
    }
    metrics = {
        "n": len(labels),
        "acc1": 100 * hits.sum().item() / len(labels),
        "acc5": 100 * in_top5.mean().item(),
        "loss": losses.mean().item(),
        **{name: values[support + claimed > 0].mean().item() for name, values in by_class.items()},
        "balanced_accuracy": by_class["recall"][support > 0].mean().item(),
        **_listing({"n": support} | by_class, class_names),
    }
    return metrics, confusion_to_draw(labels, predicted, classes)


def _listing(by_class: dict[str, Tensor], class_names: Sequence[str]) -> dict[str, Any]:
    """Each class's metrics or, of too many classes, those of the worst."""
    worst_first = by_class["f1"].where(by_class["n"] > 0, torch.inf).argsort(stable=True)
    names = {index: class_names[index] for index in sorted(worst_first[:MAX_LISTED_CLASSES].tolist())}
    columns = {metric: values.tolist() for metric, values in by_class.items()}
    listing: dict[str, Any] = {
        "per_class": {name: {metric: columns[metric][index] for metric in columns} for index, name in names.items()}
    }
    if len(names) < len(class_names):
        listing["classes_not_listed"] = len(class_names) - len(names)
    if any(len(name) > MAX_LABEL or not name.isascii() or not name.isprintable() for name in names.values()):
        listing["class_numbers"] = {f"#{index}": name for index, name in names.items()}  # confusion.png may use them
    return listing
