"""Charts, as images. They use no pyplot, and so leave a notebook's backend and figures alone."""

import io
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor

History = list[dict[str, Any]]  # the lines of a log.txt
CURVES = (
    "train_loss",
    "train_D_loss",
    "train_G_loss",
    "val_loss",
    "loss",
    "acc1",
    "probe_acc1",
    "fid",
    "dinov2_distance",
    "variety",
)
MAX_NAMED_CLASSES = 40


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # takes half a second, which most commands need not pay

    return Figure(figsize=(width, height), layout="constrained")


def _rendered(figure: Any) -> Image.Image:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return Image.open(buffer).convert("RGB")


def plot_curves(groups: dict[str, list[History]]) -> Image.Image:
    """A panel for each figure, and a line for each group: the mean of its runs, in a band from least to greatest."""
    found = {name for runs in groups.values() for history in runs for line in history for name in line}
    names = [name for name in CURVES if name in found] or ["train_loss"]
    figure = _figure(max(6, 4 * len(names)), 3.2 + 0.22 * len(groups) * any(groups))
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for colour, (label, runs) in enumerate(groups.items()):
            by_epoch = defaultdict(list)
            for line in (line for history in runs for line in history if line.get(name) is not None):
                by_epoch[line["epoch"] + 1].append(line[name])
            epochs = sorted(by_epoch)
            low, mean, high = ([how(by_epoch[epoch]) for epoch in epochs] for how in (min, statistics.fmean, max))
            axes.plot(epochs, mean, ".-", color=f"C{colour}", label=_literal(label) if name == names[0] else None)
            axes.fill_between(epochs, low, high, color=f"C{colour}", alpha=0.2, linewidth=0)
        axes.set(title="held-out loss" if name == "loss" else name, xlabel="epoch")
    if any(groups):
        figure.legend(loc="outside lower center", frameon=False)
    return _rendered(figure)


def plot_confusion(confusion: Tensor, class_names: Sequence[str]) -> Image.Image:
    classes = len(class_names)
    side = 3 + 0.3 * min(classes, 24)
    figure = _figure(side, side)
    axes = figure.subplots()
    shares = confusion / confusion.sum(dim=1, keepdim=True).clamp(min=1)
    axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true")
    if classes <= MAX_NAMED_CLASSES:
        names = [_literal(name[:24]) for name in class_names]
        axes.set_xticks(range(classes), names, rotation=45, ha="right", fontsize=8)
        axes.set_yticks(range(classes), names, fontsize=8)
        for row, column in confusion.nonzero().tolist():
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, int(confusion[row, column]), ha="center", va="center", color=colour, fontsize=7)
    return _rendered(figure)


def plot_lr_range(rates: Sequence[float], losses: Sequence[float], suggestion: float) -> Image.Image:
    figure = _figure(6, 4)
    axes = figure.subplots()
    axes.semilogx(rates, losses)
    axes.axvline(suggestion, color="C1", label=f"suggested: {suggestion:.2g}")
    axes.set(xlabel="learning rate", ylabel="smoothed loss")
    axes.legend()
    return _rendered(figure)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib reads $…$ as mathematics
