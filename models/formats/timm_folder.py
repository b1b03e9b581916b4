"""Folders in timm's layout: its Hub models, and our own exports."""

import dataclasses
from pathlib import Path

from ..architectures import NamedNetConfig
from ..card import ModelCard
from .files import read_folder_state, read_json
from .original import read_original
from .weights import Weights


def read_timm(folder: Path, source: str) -> Weights:
    theirs, state = read_json(folder / "config.json"), read_folder_state(folder)
    settings = theirs.get("pretrained_cfg", theirs)
    channels, *size = settings["input_size"]
    interpolation = "bilinear" if settings.get("interpolation") == "bilinear" else "bicubic"
    names = theirs.get("label_names") or ()
    card = ModelCard(settings["mean"], settings["std"], settings.get("crop_pct", 1.0), interpolation, names)
    if "vision_recipes" in theirs:  # one of our ViTs: its sizes are arguments, not part of the name
        weights = read_original(state, source, theirs["vision_recipes"])
        config = dataclasses.replace(weights.config, **theirs["vision_recipes"])
        return Weights(config, state, card, source)
    classes = theirs.get("num_classes", settings.get("num_classes", 0))
    named = NamedNetConfig(model=theirs["architecture"], input_size=size, in_chans=channels, nb_classes=classes)
    return Weights(named, state, card, source)
