"""Folders in timm's layout: its Hub models, and our own exports."""

import dataclasses
from pathlib import Path
from typing import Any

from torch import Tensor

from ..architectures import ImageConfig, NamedNetConfig, as_size
from ..card import INTERPOLATIONS, ModelCard
from ..errors import ModelError
from .files import read_folder_state, read_json
from .original import read_original
from .statistics import statistics
from .weights import Weights

# The arguments of timm's ViT that ours has too. With any other, the model is timm's to build.
SIZE_ARGUMENTS = {"img_size", "in_chans", "patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "global_pool"}


def read_timm(folder: Path, source: str, hints: dict[str, Any] | None = None) -> Weights:
    theirs, state = read_json(folder / "config.json"), read_folder_state(folder)
    settings = theirs.get("pretrained_cfg", theirs) | theirs
    arguments = dict(theirs.get("model_args") or {})
    if "vision_recipes" in theirs and arguments.keys() <= {*SIZE_ARGUMENTS, "fc_norm"}:
        config = read_original(state, source, theirs["vision_recipes"]).config
        config = dataclasses.replace(config, **theirs["vision_recipes"])
        return Weights(config, state, timm_card(settings, hints or {}, config, source), source)
    if theirs.get("global_pool"):
        arguments.setdefault("global_pool", theirs["global_pool"])
    state = {key.removeprefix("timm_model."): value for key, value in state.items()}  # transformers' wrapper
    named = named_config(theirs["architecture"], settings, arguments)
    state |= _without_background_class(state, settings, named.nb_classes)
    return Weights(named, state, timm_card(settings, hints or {}, named, source), source)


def named_config(name: str, settings: dict[str, Any], arguments: dict[str, Any]) -> NamedNetConfig:
    """What timm would build from a `pretrained_cfg` and `model_args`. Sizes and classes become our own fields."""
    import timm

    arguments = {key: value for key, value in arguments.items() if value is not None}
    defaults = timm.get_pretrained_cfg(name.partition(".")[0])
    is_fixed = bool(defaults and defaults.fixed_input_size)
    channels, *size = settings.get("input_size", (3, 224, 224))
    if arguments.get("dynamic_img_size") or arguments.get("strict_img_size") is False:
        arguments.setdefault("img_size", None)  # that of its positions, whatever the images' size
    elif is_fixed and "img_size" in arguments:
        size = list(as_size(arguments.pop("img_size")))
    elif settings.get("fixed_input_size") and not is_fixed:
        size = list(as_size(arguments.setdefault("img_size", size)))
    channels = arguments.pop("in_chans", channels)
    classes = arguments.pop("num_classes", settings.get("num_classes", 0))
    arguments.pop("drop_path_rate", None)  # it changes no output, and training has an option for it
    return NamedNetConfig(
        model=name, input_size=as_size(size), in_chans=channels, nb_classes=classes, model_args=arguments
    )


def timm_card(
    settings: dict[str, Any],
    hints: dict[str, Any],
    config: ImageConfig,
    source: str,
    usual: dict[str, Any] | None = None,
) -> ModelCard:
    """From a `pretrained_cfg`, or the training script's flags and the `usual` settings of its model."""
    merged = dataclasses.asdict(ModelCard(crop_pct=0.875, rounding="timm"))  # timm's defaults
    merged |= {key: value for known in (usual or {}, settings) for key, value in known.items() if value}
    for name, known in (("crop_mode", ("center", "squash")), ("interpolation", INTERPOLATIONS)):
        if merged[name] not in known:
            raise ModelError(f'{source} asks for {name} "{merged[name]}", and only {", ".join(known)} are done here')
    stored = {name: settings.get(name) for name in ("mean", "std")}
    if config.in_chans != 3:  # it may still carry the RGB statistics of the model that it was made from
        stored = {name: values for name, values in stored.items() if not isinstance(values, list) or len(values) != 3}
    mean, std = statistics(stored, hints, config.in_chans, (merged["mean"], merged["std"]))
    classes = getattr(config, "nb_classes", 0)
    names = _class_names(settings.get("label_names") or settings.get("labels") or (), classes, source)
    extras = {name: merged[name] for name in ("crop_mode", "full_precision", "rounding")}
    return ModelCard(mean, std, merged["crop_pct"], merged["interpolation"], names, **extras)


def _class_names(labels: Any, classes: int, source: str) -> tuple[str, ...]:
    if not classes:
        return ()
    if isinstance(labels, dict):  # by index, with gaps
        if classes > len(labels) + 1_000_000 or not all(0 <= int(index) < classes for index in labels):
            raise ModelError(f"the label_names of {source} do not number its {classes} classes")
        return tuple(str(labels.get(str(index), index)) for index in range(classes))
    if labels and len(labels) != classes:
        raise ModelError(f"{source} has {classes} classes, and {len(labels)} label_names")
    return tuple(map(str, labels))


def _without_background_class(state: dict[str, Tensor], settings: dict[str, Any], classes: int) -> dict[str, Tensor]:
    offset = settings.get("label_offset") or 0
    head = (f"{settings.get('classifier')}.{part}" for part in ("weight", "bias"))
    return {key: state[key][offset:] for key in head if key in state and len(state[key]) == classes + offset}
