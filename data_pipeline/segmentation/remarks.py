"""What a user should hear of their masks before a run: what was assumed, and what looks like a slip."""

import re

import numpy as np

from data_pipeline.image_set import Splits
from data_pipeline.segmentation.masks import Masks
from data_pipeline.sources.labels import some
from util.errors import UsageError

_VOID = re.compile(r"_*(void|ignored?|unlabell?ed|unannotated|no.?data)_*", re.IGNORECASE)


def remarks(masks: Masks, splits: Splits, ignore_index: int | None, scoring: bool) -> list[str]:
    """`ignore_index` is the one that was asked for. Masks that nothing can be learnt from are refused."""
    legend, ignored, notes = masks.coding.legend, masks.coding.ignore_index, []
    if ignored != ignore_index:
        notes.append(f"{ignored} marks unlabelled pixels, as is usual. --ignore_index changes that")
    if ignored is not None and legend.source and 0 <= ignored < len(legend.names):
        notes.append(f'class {ignored}, "{legend.names[ignored]}", is unlabelled: it is never learnt or predicted')
    if scoring:
        return notes
    pixels, classes = masks.pixels(splits.train.labels)[:-1], dict(enumerate(legend.names))
    if np.count_nonzero(pixels) < 2:
        hint = " Masks of 0 and 255 are two classes, if --ignore_index is not 255." if ignored == 255 else ""
        raise UsageError(f"the training masks of {splits.description} show fewer than two classes.{hint}")
    if absent := [f'"{name}"' for number, name in classes.items() if not pixels[number] and number != ignored]:
        notes.append(f"no training mask has the class(es) {some(absent)}")
    if not pixels[-1] and legend.source and not legend.colours and not _VOID.fullmatch(legend.names[-1]):
        notes.append(f'"{legend.names[0]}" is class 0. If that line of {legend.source} is a title, remove it')
    if void := [number for number, name in classes.items() if _VOID.fullmatch(name) and number != ignored]:
        notes.append(f'"{classes[void[0]]}" is a class like any other. To leave it out, give --ignore_index {void[0]}')
    return notes
