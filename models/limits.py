"""Limits on a model's size, far above any that has been trained. Options and stored architectures share them."""

from typing import Any

from .errors import ModelError

MAX_SIDE, MAX_PATCH, MAX_WIDTH, MAX_DEPTH, MAX_HEADS = 16_384, 1024, 16_384, 1024, 1024
MAX_RESIZED_SIDE = 2 * MAX_SIDE  # in evaluation, before the central crop
MAX_PATCHES = 2**16  # of one image
MAX_STRIDE = 1024  # of a segmenter
_MAX_NUMBER, _MAX_FIELDS = 10_000_000, 10_000
_DEPTH_WORDS = ("depth", "layers", "blocks", "repeat", "stages")


def check_fields(fields: dict[str, Any], owner: str) -> None:
    """For any architecture, timm's and a plugin's too, whose fields are known only by their names."""
    items = list(fields.items())
    for name, value in items:  # which grows by what is nested
        if isinstance(value, dict):
            items += value.items()
        elif isinstance(value, list | tuple):
            items += [(name, inner) for inner in value]
        limit = MAX_DEPTH if any(word in str(name) for word in _DEPTH_WORDS) else _MAX_NUMBER
        if isinstance(value, int | float) and not abs(value) <= limit:
            raise ModelError(f"{owner} has a {name} of {value}, and the limit is {limit:,}")
        if len(items) > _MAX_FIELDS:
            raise ModelError(f"{owner} describes its architecture with more than {_MAX_FIELDS:,} values")
