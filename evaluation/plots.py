"""Charts, as images. They use no pyplot, and so leave a notebook's backend and figures alone."""

import io
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from evaluation.lettering import class_labels, fonts_for
from util.text import printable

History = list[dict[str, Any]]  # the lines of a log.txt
CURVES = (
    "train_loss",
    "train_D_loss",
    "train_G_loss",
    "val_loss",
    "loss",
    "acc1",
    "map",
    "miou",
    "mae",
    "probe_acc1",
    "fid",
    "dinov2_distance",
    "variety",
)
MAX_NAMED_CLASSES = 40
MAX_LINES = 40  # ten colours in four styles
_MAX_PANELS, _PANELS_ACROSS = 24, 4
_NOT_CURVES = ("train_lr", "train_grad_norm")


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # takes half a second, which most commands need not pay

    return Figure(figsize=(width, height), layout="constrained")


def _rendered(figure: Any) -> Image.Image:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return Image.open(buffer).convert("RGB")


def plot_curves(groups: dict[str, list[History]], names: Sequence[str] = ()) -> Image.Image:
    """A panel for each metric, and a line for each group: the mean of its runs, in a band from least to greatest.

    Without `names`, the metrics are the main ones and whatever the loss reported. One point makes no curve.
    """
    groups = dict(list(groups.items())[:MAX_LINES])
    found = dict.fromkeys(name for runs in groups.values() for history in runs for line in history for name in line)
    wanted = names or [*CURVES, *(name for name in found if name.startswith("train_") and name not in _NOT_CURVES)]
    histories = [history for runs in groups.values() for history in runs]
    repeated = {name for name in found if any(sum(name in line for line in history) > 1 for history in histories)}
    if not (names := [name for name in dict.fromkeys(wanted) if name in repeated][:_MAX_PANELS]):
        figure = _figure(6, 1)
        figure.text(0.5, 0.5, "No curve yet: each metric has been measured once at most.", ha="center", va="center")
        return _rendered(figure)
    across, down = min(len(names), _PANELS_ACROSS), -(-len(names) // _PANELS_ACROSS)
    width = max(6, 4 * across)
    families, lacking = fonts_for("".join([*groups, *names]))
    legend = [textwrap.wrap(printable(label, lacking), 9 * width, max_lines=4, placeholder="…") for label in groups]
    figure = _figure(width, 3.2 * down + 0.22 * sum(map(len, legend)))
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(down, across, place)
        lines = [_draw_mean(axes, runs, name, index) for index, runs in enumerate(groups.values())]
        axes.set_title("held-out loss" if name == "loss" else _literal(printable(name, lacking)), family=families)
        axes.set_xlabel("epoch")
    if any(groups):
        labels = [_literal("\n".join(label)) for label in legend]
        figure.legend(lines, labels, loc="outside lower center", frameon=False, prop={"family": families})
    return _rendered(figure)


def _draw_mean(axes: Any, runs: list[History], name: str, index: int) -> Any:
    by_epoch = defaultdict(list)
    for line in (line for history in runs for line in history if isinstance(line.get(name), int | float)):
        by_epoch[line["epoch"] + 1].append(line[name])
    epochs = sorted(by_epoch)
    low, mean, high = ([how(by_epoch[epoch]) for epoch in epochs] for how in (min, statistics.fmean, max))
    axes.fill_between(epochs, low, high, color=f"C{index}", alpha=0.2, linewidth=0)
    return axes.plot(epochs, mean, (".-", "x--", "+:", "1-.")[index // 10], color=f"C{index}")[0]


def plot_confusion(confusion: Tensor, class_names: Sequence[str]) -> Image.Image:
    """Of a sparse matrix, it draws the classes that are confused most often."""
    numbers, totals, title = list(range(len(class_names))), confusion.sum(dim=1).to_dense(), ""
    if confusion.is_sparse:
        chosen = _most_confused(confusion.coalesce())
        confusion, totals = confusion.index_select(0, chosen).index_select(1, chosen).to_dense(), totals[chosen]
        numbers, title = chosen.tolist(), f"the {len(chosen)} most confused of {len(class_names):,} classes"
    names = [class_names[number] for number in numbers] if len(numbers) <= MAX_NAMED_CLASSES else []
    families, lacking = fonts_for("".join(names))
    labels = class_labels(names, numbers, lacking) if names else []
    side = 3 + 0.3 * min(len(numbers), 24) + 0.1 * max([0, *(len(label) - 12 for label in labels)])
    figure = _figure(side, side)
    axes = figure.subplots()
    shares = confusion / totals[:, None].clamp(min=1)
    axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1)
    if any(label.startswith("#") and label != name for label, name in zip(labels, names, strict=True)):
        figure.supxlabel("#: see class_numbers in results.json", fontsize=8)
    axes.set(xlabel="predicted", ylabel="true", title=title)
    if labels:
        labels = [_literal(label) for label in labels]
        axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", fontsize=8, family=families)
        axes.set_yticks(range(len(labels)), labels, fontsize=8, family=families)
        for row, column in confusion.nonzero().tolist():
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, int(confusion[row, column]), ha="center", va="center", color=colour, fontsize=7)
    return _rendered(figure)


def _most_confused(confusion: Tensor) -> Tensor:
    cells = confusion.indices().T  # [cells, 2]: true and predicted
    mistakes = confusion.values() * (cells[:, 0] != cells[:, 1])
    commonest = cells[mistakes.argsort(descending=True, stable=True)[: MAX_NAMED_CLASSES**2]]
    return torch.tensor(sorted(list(dict.fromkeys(commonest.flatten().tolist()))[:MAX_NAMED_CLASSES]))


def plot_lr_range(rates: Sequence[float], losses: Sequence[float], suggestion: float) -> Image.Image:
    figure = _figure(6, 4)
    axes = figure.subplots()
    axes.semilogx(rates, losses)
    axes.axvline(suggestion, color="C1", label=f"suggested: {suggestion:.2g}")
    axes.set(xlabel="learning rate", ylabel="smoothed loss")
    axes.legend()
    return _rendered(figure)


def plot_scatter(truth: Tensor, predicted: Tensor, names: Sequence[str]) -> Image.Image:
    """A panel for each column of [images, numbers]."""
    names = names[:_MAX_PANELS]
    across, down = min(len(names), _PANELS_ACROSS), -(-len(names) // _PANELS_ACROSS)
    families, lacking = fonts_for("".join(names))
    figure = _figure(4 * across, 4 * down)
    for place, label in enumerate(class_labels(names, range(len(names)), lacking)):
        axes, middle = figure.add_subplot(down, across, place + 1), truth[:, place].mean().item()
        axes.plot(truth[:, place].numpy(), predicted[:, place].numpy(), ".", alpha=0.5)
        axes.axline((middle, middle), slope=1, color="grey", linewidth=1)
        axes.set(xlabel="true", ylabel="predicted")
        axes.set_title(_literal(label), family=families)
    return _rendered(figure)


def plot_by_class(precisions: Sequence[float | None], chance: Sequence[float], names: Sequence[str]) -> Image.Image:
    """The average precision of the worst classes, beside what guessing would get."""
    ranked = sorted((value, number) for number, value in enumerate(precisions) if value is not None)
    values, numbers = zip(*ranked[:MAX_NAMED_CLASSES], strict=True)
    families, lacking = fonts_for("".join(shown := [names[number] for number in numbers]))
    figure, rows = _figure(7, 1.5 + 0.22 * len(numbers)), range(len(numbers))
    axes = figure.subplots()
    axes.barh(rows, values)
    axes.plot([chance[number] for number in numbers], rows, "k|")
    axes.set_yticks(rows, list(map(_literal, class_labels(shown, numbers, lacking))), fontsize=8, family=families)
    axes.set(xlim=(0, 100), xlabel="average precision (|: by guessing)")
    axes.set_title(f"the worst {len(numbers)} of {len(ranked):,} classes" if len(ranked) > len(numbers) else "")
    return _rendered(figure)


def plot_scores(panels: dict[str, list[tuple[str, list[float], int]]], axis: str) -> Image.Image:
    """A panel for each title, with a row for each (name, values, colour): a dot for each value, a bar for the mean."""
    rows = next(iter(panels.values()))
    families, lacking = fonts_for("".join(name for name, _, _ in rows))
    figure = _figure(9, 0.5 + len(panels) * (0.5 + 0.42 * len(rows)))
    grid = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, rows) in zip(grid, panels.items(), strict=True):
        for row, (_, values, colour) in enumerate(rows):
            if values:
                mean = statistics.fmean(values)
                axes.plot(values, [row] * len(values), "o", color=f"C{colour}", alpha=0.55)
                axes.plot(mean, row, "|", color="black", markersize=14)
                axes.annotate(f"{mean:.3g}", (max(values), row), (8, -3), textcoords="offset points", fontsize=9)
        names = [textwrap.fill(printable(name, lacking), 40, max_lines=2, placeholder="…") for name, _, _ in rows]
        axes.set_yticks(range(len(rows)), list(map(_literal, names)), fontsize=9, family=families)
        axes.set(title=title, ylim=(len(rows) - 0.5, -0.5), xmargin=0.12)
        axes.grid(alpha=0.3)
    grid[-1].set_xlabel(_literal(axis))
    return _rendered(figure)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib reads $…$ as mathematics
