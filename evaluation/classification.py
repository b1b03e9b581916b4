"""A classifier's figures. Accuracies, precision, recall and F1 are all percentages."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

METRICS = ("acc1", "acc5", "loss", "precision", "recall", "f1")


def judge(logits: Tensor, labels: Tensor) -> Tensor:
    """For each image: its loss, the predicted class, and whether its label is among the top five."""
    top = logits.topk(min(5, logits.shape[1]), dim=1).indices
    losses = F.cross_entropy(logits, labels, reduction="none")
    return torch.stack([losses, logits.argmax(dim=1), (top == labels[:, None]).any(dim=1)], dim=1)


def confusion_matrix(labels: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """Rows are true classes."""
    return torch.bincount(labels * classes + predicted.long(), minlength=classes**2).view(classes, classes)


def summarise(judged: Tensor, labels: Tensor, class_names: Sequence[str]) -> tuple[dict[str, Any], Tensor]:
    """The figures and the confusion matrix. Macro means cover the classes that occur or are predicted."""
    losses, predicted, in_top5 = judged.double().unbind(1)
    confusion = confusion_matrix(labels, predicted, len(class_names))
    hits, support, claimed = confusion.diagonal().double(), confusion.sum(dim=1), confusion.sum(dim=0)
    by_class = {
        "precision": 100 * hits / claimed.clamp(min=1),
        "recall": 100 * hits / support.clamp(min=1),
        "f1": 200 * hits / (support + claimed).clamp(min=1),
    }
    figures = {
        "n": len(labels),
        "acc1": 100 * hits.sum().item() / len(labels),
        "acc5": 100 * in_top5.mean().item(),
        "loss": losses.mean().item(),
        **{name: values[support + claimed > 0].mean().item() for name, values in by_class.items()},
        "per_class": {
            name: {"n": int(support[index])} | {metric: values[index].item() for metric, values in by_class.items()}
            for index, name in enumerate(class_names)
        },
    }
    return figures, confusion
