"""How a foreign model's images are normalised: as its file says, or else as the user does, or else as is usual."""

import math
import re
from typing import Any

from torch import Tensor

from ..card import IMAGENET_MEAN, IMAGENET_STD
from ..errors import ModelError

Statistics = tuple[tuple[float, ...], tuple[float, ...]]


def statistics(
    stored: dict[str, Any], hints: dict[str, Any], channels: int, usual: Statistics = (IMAGENET_MEAN, IMAGENET_STD)
) -> Statistics:
    """`mean` and `std`. Where the usual ones are for another count of channels, their average stands in."""

    def pick(name: str, default: tuple[float, ...]) -> tuple[float, ...]:
        values = next((known[name] for known in (stored, hints) if known.get(name) not in (None, (), [])), None)
        if values is None:
            return tuple(default) if len(default) == channels else (sum(default) / len(default),) * channels
        values = tuple(values) if isinstance(values, list | tuple) else (values,)
        are_numbers = all(isinstance(value, int | float) and math.isfinite(value) for value in values)
        if not are_numbers or len(values) not in (1, channels) or (name == "std" and min(values) <= 0):
            raise ModelError(f"{name} must be one number, or one for each of {channels} channels, not {values}")
        return values * channels if len(values) == 1 else values

    return pick("mean", usual[0]), pick("std", usual[1])


def flag_statistics(saved: dict[str, Any], hints: dict[str, Any], source: str) -> dict[str, Any]:
    """Those among a program's saved flags. If they are unreadable, or on a scale of their own, the user must say."""
    stored = {}
    for name in ("mean", "std"):
        value = saved[name].flatten().tolist() if isinstance(saved.get(name), Tensor) else saved.get(name)
        values = value if isinstance(value, list | tuple) else [] if value is None else [value]
        if all(isinstance(number, int | float) and abs(number) <= 1 for number in values):
            stored[name] = list(values)
        elif not hints.get(name):
            raise ModelError(f"the {name} in {source} is not in plain numbers for images of 0 to 1: give mean and std")
    return stored


def mmpretrain_statistics(checkpoint: dict[str, Any]) -> dict[str, list[float]]:
    """Its checkpoints carry their config as Python text, which is searched and never run."""
    meta = checkpoint.get("meta")
    config = meta.get("cfg") if isinstance(meta, dict) else None
    if not isinstance(config, str):
        return {}
    settings = config.partition("data_preprocessor")[2]
    found = {name: re.search(rf"\b{name}=[\[(]([\d.,\s]+)", settings) for name in ("mean", "std")}
    return {name: [float(n) / 255 for n in re.findall(r"[\d.]+", text[1])] for name, text in found.items() if text}
