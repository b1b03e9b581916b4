"""Reads every image of a data set, to find what would spoil a run on it."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.decoding.scenes import strips
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.labels.values import NO_CLASS
from data_pipeline.names import some
from data_pipeline.normalisation import stretched
from data_pipeline.purpose import Account
from data_pipeline.stores.store import UnlikeImage
from data_pipeline.stores.windowed import Windowed
from util.text import printable

REPORTED_LINES = 50  # of classes and of problems; `as_dict` has them all


@dataclass
class SplitSummary:
    images: int
    per_class: dict[str, int]
    sizes: dict[str, int]  # by "height×width", the commonest first
    mean: list[
        float
    ]  # of each channel, over all pixels with data: from 0 to 1, or in a floating-point image's own units
    std: list[float]


@dataclass
class Audit:
    description: str
    notes: list[str]
    read_as: dict[str, str]  # the options that would read the data the same way
    unused: dict[str, int]  # by the reason
    unlabelled: int  # of the splits' images, where others have labels
    splits: dict[str, SplitSummary] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    # Each entry lists the copies of one picture.
    in_both_splits: list[list[str]] = field(default_factory=list)
    under_two_labels: list[list[str]] = field(default_factory=list)
    repeated: list[list[str]] = field(default_factory=list)  # in one split and under one label, which does no harm
    label_source: str = ""
    mask_problems: list[str] = field(default_factory=list)
    pixel_shares: dict[str, Any] = field(default_factory=dict)

    @property
    def problems(self) -> list[str]:
        return [
            *self.mask_problems,
            *self.unreadable,
            *(f"the same picture is in both splits: {some(copies)}" for copies in self.in_both_splits),
            *(f"the same picture has different labels: {some(copies)}" for copies in self.under_two_labels),
        ]

    def as_dict(self) -> dict[str, Any]:
        return {**asdict(self), "problems": self.problems}

    def report(self) -> str:
        account = Account(self.read_as, unused=Counter(self.unused), unlabelled=self.unlabelled)
        lines = [self.description, *(f"  {line}" for line in account.lines() + self.notes)]
        if self.unlabelled:
            lines.append(f"  {self.unlabelled:,} image(s) have no label")
        if self.label_source:
            lines.append(f"  the labels are from {self.label_source}")
        for name, split in self.splits.items():
            lines += [
                "",
                f"{name}: {split.images:,} images, {len(split.mean)} channel(s)",
                f"  height×width  {some(f'{size} ({count:,})' for size, count in split.sizes.items())}",
                f"  mean          {' '.join(f'{value:.4f}' for value in split.mean)}",
                f"  std           {' '.join(f'{value:.4f}' for value in split.std)}",
            ]
        lines += ["", *self._class_table(), ""]
        if self.repeated:
            lines.append(f"{len(self.repeated):,} picture(s) repeat within a split, such as {some(self.repeated[0])}")
        problems = self.problems
        lines += [f"{len(problems):,} problem(s):" if problems else "No problems found.", *_shortened(problems)]
        return "\n".join(map(printable, lines))

    def _class_table(self) -> list[str]:
        if self.pixel_shares:
            return _share_table(self.pixel_shares)
        if not (classes := self.splits["train"].per_class):
            return [] if self.label_source else ["No labels."]
        heading = f"{len(classes):,} classes"
        width = max(len(heading), *map(len, classes))
        rows = [
            name.ljust(width) + "".join(f"{split.per_class.get(name, 0):>10,}" for split in self.splits.values())
            for name in classes
        ]
        return [heading.ljust(width + 2) + "".join(f"{name:>10}" for name in self.splits), *_shortened(rows)]


def audit(splits: Splits) -> Audit:
    """Pictures count as the same when their decoded pixels are, whatever their files' names and formats."""
    account, sets = splits.account, _by_name(splits)
    result = Audit(splits.description, account.notes, account.flags, dict(account.unused), account.unlabelled)
    result.label_source = splits.label_source
    if splits.masks:
        result.mask_problems = splits.masks.problems
        result.pixel_shares = {
            name: _shares(splits.masks.pixels(each), splits.class_names) for name, each in sets.items()
        }
    first_copy: dict[bytes, tuple[str, int]] = {}
    copies: dict[bytes, list[tuple[str, int]]] = {}
    for split, images in sets.items():
        sizes: Counter[str] = Counter()
        sums = np.zeros((3, images.channels))  # of the pixels with data, their values and their squares
        for index in range(len(images)):
            try:
                size, own_sums, digest = _examined(images.windowed(index))
            except (UnreadableImage, UnlikeImage) as error:
                result.unreadable.append(str(error))
                continue
            sizes[size] += 1
            sums += own_sums
            if (first := first_copy.setdefault(digest, (split, index))) != (split, index):
                copies.setdefault(digest, [first]).append((split, index))
        result.splits[split] = _summary(images, splits.class_names, sizes, sums[1:] / sums[0].clip(min=1))

    for places in copies.values():
        labels = [_label(sets[split], index, splits.class_names) for split, index in places]
        names = [
            sets[split].name(index) + (f" ({label})" if label else "")
            for (split, index), label in zip(places, labels, strict=True)
        ]
        leaked, mislabelled = len({split for split, _ in places}) > 1, len(set(labels) - {""}) > 1
        if leaked:
            result.in_both_splits.append(names)
        if mislabelled:
            result.under_two_labels.append(names)
        if not leaked and not mislabelled:
            result.repeated.append(names)
    return result


def _examined(image: Tensor | Windowed) -> tuple[str, np.ndarray, bytes]:
    """Its size, each channel's sums, and a digest of its pixels."""
    size, sums = f"{image.shape[1]}×{image.shape[2]}", np.zeros((3, image.shape[0]))
    digest = hashlib.blake2b(size.encode(), digest_size=16)
    for window in strips(image.shape[1:]):
        pixels = image[:, *window].numpy()
        for channel, values in enumerate(pixels.reshape(len(pixels), -1)):
            values = values / 255 if pixels.dtype == np.uint8 else values[~np.isnan(values)]
            sums[:, channel] += len(values), values.sum(dtype=np.float64), np.square(values, dtype=np.float64).sum()
        digest.update(pixels.tobytes())
    return size, sums, digest.digest()


def contact_sheet(
    splits: Splits,
    columns: int = 8,
    max_rows: int = 24,
    side: int = 96,
    lettering: Callable[[str], tuple[str, Any]] = lambda text: (text, None),
) -> Image.Image:
    """A captioned row for each class, with training images on the left and held-out ones on the right.

    Two channels, or more than three, are shown as their mean. An unreadable file is a red square.
    `lettering` gives a caption as it can be drawn, and its font.
    """
    sets, caption, cell = _by_name(splits), 16, side + 2
    rows = min(len(splits.class_names) * splits.has_classes or min(-(-len(splits.train) // columns), columns), max_rows)
    panel = columns * cell + caption
    sheet = Image.new("RGB", (len(sets) * panel - caption, rows * (cell + caption)), "white")
    draw = ImageDraw.Draw(sheet)
    for number, (split, images) in enumerate(sets.items()):
        for row, (title, indices) in enumerate(_sheet_rows(images, splits.class_names, rows, columns)):
            left, top = number * panel, row * (cell + caption)
            text, font = lettering(f"{split}: {title}" if title else split)
            draw.text((left + 2, top + 2), text, fill="black", font=font)
            for column, index in enumerate(indices.tolist()):
                sheet.paste(thumbnail(images, index, side), (left + column * cell, top + caption))
    return sheet


def _by_name(splits: Splits) -> dict[str, ImageSet]:
    return {"train": splits.train} if splits.val is None else {"train": splits.train, "val": splits.val}


def _label(images: ImageSet, index: int, class_names: tuple[str, ...]) -> str:
    return "" if images.labels is None or images.labels[index] == NO_CLASS else class_names[images.labels[index]]


def _summary(images: ImageSet, classes: tuple[str, ...], sizes: Counter[str], moments: np.ndarray) -> SplitSummary:
    counts = (
        [] if images.labels is None else np.bincount(images.labels - NO_CLASS, minlength=len(classes) + 1)[1:].tolist()
    )
    mean, std = moments[0], np.sqrt((moments[1] - moments[0] ** 2).clip(min=0))
    per_class = dict(zip(classes, counts, strict=False))
    return SplitSummary(len(images), per_class, dict(sizes.most_common()), mean.tolist(), std.tolist())


def _shares(pixels: np.ndarray, classes: tuple[str, ...]) -> dict[str, Any]:
    """The percentage of a split's pixels that each class has, and that is unlabelled."""
    *shares, unlabelled = (100 * pixels / max(1, pixels.sum())).tolist()
    return {"classes": dict(zip(classes, shares, strict=True)), "unlabelled": unlabelled}


def _share_table(shares: dict[str, Any]) -> list[str]:
    names = list(shares["train"]["classes"])
    rows = {f"{n} {name}": [each["classes"][name] for each in shares.values()] for n, name in enumerate(names)}
    rows["unlabelled"] = [each["unlabelled"] for each in shares.values()]
    heading = f"{len(names):,} classes, by pixels"
    width = max(len(heading), *map(len, rows))
    *lines, last = [name.ljust(width) + "".join(f"{share:>9.2f}%" for share in row) for name, row in rows.items()]
    return [heading.ljust(width + 2) + "".join(f"{split:>10}" for split in shares), *_shortened(lines), f"  {last}"]


def _shortened(lines: list[str]) -> list[str]:
    rest = [f"and {len(lines) - REPORTED_LINES:,} more"] if len(lines) > REPORTED_LINES else []
    return [f"  {line}" for line in lines[:REPORTED_LINES] + rest]


def _sheet_rows(
    images: ImageSet, classes: tuple[str, ...], rows: int, columns: int
) -> Iterator[tuple[str, np.ndarray]]:
    if images.labels is None:
        shown = _spread(np.arange(len(images)), rows * columns)
        yield from (("", shown[start : start + columns]) for start in range(0, len(shown), columns))
    else:
        for label in _spread(np.arange(len(classes)), rows):
            yield classes[label], _spread(np.flatnonzero(images.labels == label), columns)


def _spread(values: np.ndarray, count: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)]


def thumbnail(images: ImageSet, index: int, side: int) -> Image.Image:
    try:
        pixels = stretched(images.sample(index, at_least=(side, side))).numpy()
    except (UnreadableImage, UnlikeImage):
        return Image.new("RGB", (side, side), "red")
    picture = Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels.mean(0).astype(np.uint8))
    scale = side / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    picture = picture.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC)
    return ImageOps.pad(picture.convert("RGB"), (side, side), color="white")
