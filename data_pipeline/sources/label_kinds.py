"""Tells labels that are classes from those that are measurements, lists, masks or captions."""

import re
from collections.abc import Sequence

from data_pipeline.images import SUFFIXES
from data_pipeline.raw_labels import is_number as is_number

_MAX_FRACTIONS = 20  # a few, such as ratings from 0.5 to 5, are classes
MIN_IMAGES_TO_JUDGE = 20  # below this, a class for each image may be a small trial


def unlike_classes(names: Sequence[str], images: int) -> str | None:
    """What these distinct labels, of so many images, look like if not like classes: the end of "the labels..."."""
    nearly_unique = images >= MIN_IMAGES_TO_JUDGE and len(names) > 0.9 * images
    count = f'{len(names):,} different values for {images:,} images, such as "{names[-1][:60]}"'
    if all(name.lower().endswith(SUFFIXES) for name in names):
        return f'are image files, such as "{names[0]}". That looks like segmentation, which is main_segment.py'
    if all(map(is_number, names)):
        has_fractions = not all(float(name.replace(",", ".")).is_integer() for name in names)
        if nearly_unique or (has_fractions and len(names) > min(_MAX_FRACTIONS, max(images // 2, 2))):
            return f"are numbers, with {count}. That looks like regression, which is --task regression"
        return None
    if all(name.startswith("{") and name.endswith("}") for name in names):
        return f'are records, such as "{names[0][:60]}". That looks like boxes or other annotations'
    if example := _list_among(names):
        if re.fullmatch(r"[-+\d\s,.eE\[\]]*", example) and re.search(r"\.\d*[1-9]", example):
            return f'are lists such as "{example[:60]}". That looks like regression, which is --task regression'
        return f'are lists, such as "{example[:60]}". That looks like multi-label data, which is --task multilabel'
    return f"have {count}. That looks like captions or ids" if nearly_unique else None


def _list_among(names: Sequence[str]) -> str | None:
    """A label that is several labels. Names such as "tiger shark" or "shark, white" are one."""
    if bracketed := [name for name in names if name.startswith("[") and name.endswith("]") and "," in name]:
        return bracketed[0]
    items = {name: re.split(r"[\s,;|]+", name) for name in names}
    if not (long := [name for name in names if len(items[name]) > 1]):
        return None
    alone = {name for name in names if len(items[name]) == 1}
    vocabulary = {item for parts in items.values() for item in parts}
    joins_classes = 2 * sum(alone.issuperset(items[name]) for name in long) > len(long)
    combines_words = len(names) > len(vocabulary) and len({len(parts) for parts in items.values()}) > 1
    is_many_hot = vocabulary == {"0", "1"}
    return long[0] if joins_classes or combines_words or is_many_hot else None
