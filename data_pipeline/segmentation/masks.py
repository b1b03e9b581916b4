"""A set's masks. All are read once at the start, so that a faulty one is refused before any time is spent."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from data_pipeline.images import UnreadableImage, upright
from data_pipeline.segmentation.coding import UNLABELLED, Coding, choose_coding
from data_pipeline.segmentation.legend import Legend
from data_pipeline.segmentation.sources import MaskSource
from data_pipeline.segmentation.stored import Shade
from models.architectures import Size
from util.errors import UsageError


@dataclass(frozen=True)
class Masks:
    source: MaskSource
    coding: Coding
    turns: np.ndarray  # the EXIF turn that lays each row on its upright image
    sizes: np.ndarray  # [rows, 2], upright
    tallies: np.ndarray  # [entries, 3]: a row, a class or `UNLABELLED`, and its pixels there
    problems: list[str]  # each names a file. A run refuses data that has any

    def read(self, row: int) -> Tensor:
        """int16 [height, width] of class numbers and `UNLABELLED`, upright."""

        def class_of(shade: Shade) -> int:
            if (number := self.coding.class_of(shade)) is None:
                raise UsageError(f"{self.source.name(row)} has {self.coding.why_not([shade])}")
            return number

        try:
            return upright(self.source.stored(row).translated(class_of), int(self.turns[row]))[0]
        except OSError as error:
            raise UsageError(_unusable(self.source.name(row), error)) from error

    def drawn(self, seed: int) -> "Masks":
        return replace(self, source=self.source.drawn(seed))

    def pixels(self, rows: np.ndarray | None) -> np.ndarray:
        """How many each class has in these masks and, last, how many are unlabelled."""
        assert rows is not None
        _, classes, counts = self.tallies[np.isin(self.tallies[:, 0], rows)].T
        slots = len(self.coding.legend.names) + 1
        return np.bincount(classes % slots, counts, slots).astype(np.int64)


@dataclass(frozen=True)
class _Found:
    counts: dict[Shade, int]
    size: Size = (0, 0)
    turn: int = 1
    problem: str = ""


def survey(source: MaskSource, legend: Legend | None, ignore_index: int | None, lenient: bool) -> Masks:
    with ThreadPoolExecutor(source.threads) as pool:
        found = list((pool.map if source.threads > 1 else map)(partial(_examined, source), range(len(source))))
    combinations = {frozenset(found[row].counts): source.name(row) for row in reversed(range(len(found)))}
    coding = choose_coding(combinations, legend, ignore_index, lenient)
    problems, tallies = [each.problem for each in found if each.problem], []
    for row, each in enumerate(found):
        pixels: Counter[int] = Counter()
        strays = []
        for shade, count in each.counts.items():
            if (number := coding.class_of(shade)) is None:
                strays.append(shade)
            pixels[UNLABELLED if number is None else number] += count
        tallies += [(row, *tally) for tally in pixels.items()]
        if strays:
            problems.append(f"{source.name(row)} has {coding.why_not(strays)}")
    turns, sizes = np.array([each.turn for each in found]), np.array([each.size for each in found])
    return Masks(source, coding, turns, sizes, np.array(tallies, np.int64).reshape(-1, 3), problems)


def _examined(source: MaskSource, row: int) -> _Found:
    if not source.name(row):  # a table's row without one, which is reported with its line
        return _Found({})
    try:
        mask = source.stored(row)
        counts, size = mask.counts(), mask.values.shape
    except OSError as error:
        return _Found({}, problem=_unusable(source.name(row), error))
    try:
        image_size, image_turn = source.image_layout(row)
    except UnreadableImage:  # the loader reports it, and leaves it out
        return _Found(counts, _turned(size, mask.orientation), mask.orientation)
    # A mask has seldom a tag of its own. It takes its image's, unless its shape shows that it was drawn upright.
    turn = image_turn if mask.orientation == 1 and size == image_size else mask.orientation
    (height, width), expected = _turned(size, turn), _turned(image_size, image_turn)
    if (height, width) == expected:
        return _Found(counts, expected, turn)
    sizes = f"is {height} pixels high and {width} wide, and its image {expected[0]} and {expected[1]}"
    return _Found(counts, problem=f"{source.name(row)} {sizes}. A mask has the size of its image")


def _turned(size: tuple[int, ...], orientation: int) -> Size:
    return (size[1], size[0]) if 5 <= orientation <= 8 else (size[0], size[1])


def _unusable(name: str, error: OSError) -> str:
    return f"{name} is no usable mask: {error.__cause__ or error}"
