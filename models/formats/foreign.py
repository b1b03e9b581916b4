"""Single files that other programs wrote: the original MAE's, timm's training script's, and any wrapper's."""

import dataclasses
import re
from typing import Any

from ..architectures import ViTConfig, as_size, named_sizes
from ..build import Config
from ..card import ModelCard
from ..errors import ModelError
from .files import state_of
from .original import read_original, read_vit
from .original_dinov2 import is_dinov2, read_original_dinov2
from .statistics import flag_statistics
from .timm_folder import SIZE_ARGUMENTS, named_config, timm_card
from .weights import Weights
from .wrappers import VIT_STEMS, Network, as_our_vit, choose, networks_in, notes_on, saved_settings

_PLAIN_VIT = re.compile(r"(?:vit|deit)_(tiny|small|base|large|huge)_patch\d+_\d+(\..*)?")
_HEADS = {"tiny": (192, 3), "small": (384, 6), "base": (768, 12), "large": (1024, 16), "huge": (1280, 16)}


def read_foreign(checkpoint: dict[str, Any], source: str, hints: dict[str, Any], entry: str | None) -> Weights:
    saved, vits = saved_settings(checkpoint), networks_in(checkpoint, VIT_STEMS)
    claimed = saved.get("model", checkpoint.get("arch")) if "state_dict" in checkpoint else None
    claimed = claimed or saved.get("model_name")
    name = _timm_name(claimed) or (None if vits else _timm_name(hints.get("model")))
    if name:
        return _read_timms(checkpoint, name, source, hints, entry)
    if vits and is_dinov2(vits[0].state):
        has_teacher = vits[1:] and any("teacher" in network.name for network in vits)  # which its authors evaluate
        network = choose(vits, entry or ("teacher" if has_teacher else None), source)
        return dataclasses.replace(read_original_dinov2(network.state, source, hints), notes=notes_on(network))
    if vits:
        network, arguments = as_our_vit(choose(vits, entry, source)), _model_arguments(saved)
        if not _is_plain(arguments):
            raise ModelError(f"{source} was built with {arguments}, and names no model of timm's that takes them")
        hints = hints | {key: value for key, value in arguments.items() if key == "num_heads"}
        weights = dataclasses.replace(read_vit(network.state, checkpoint, source, hints), notes=notes_on(network))
        if not _is_from_timms_script(checkpoint):
            return weights
        return dataclasses.replace(weights, card=_card(saved, hints, weights.config, source, {}))
    if isinstance(claimed, str):
        raise ModelError(f'no matching keys in {source}: it is a "{claimed}", which the installed timm does not know')
    return read_original(checkpoint, source, hints)  # which says what the file lacks


def _timm_name(claimed: object) -> str | None:
    if not isinstance(claimed, str) or named_sizes(claimed):
        return None
    import timm

    name = re.sub(r"^(hf[-_]hub:)?timm/", "", claimed)
    return name if timm.is_model(name) else None


def _read_timms(
    checkpoint: dict[str, Any], name: str, source: str, hints: dict[str, Any], entry: str | None
) -> Weights:
    import timm

    saved = saved_settings(checkpoint)
    defaults = timm.get_pretrained_cfg(name)
    usual = defaults.to_dict() if defaults else {}
    arguments = _model_arguments(saved)
    stems = usual.get("first_conv") or ()
    stems = tuple(f"{stem}.weight" for stem in ([stems] if isinstance(stems, str) else stems[:1]))
    networks = _whole_entries(checkpoint) if _is_from_timms_script(checkpoint) else networks_in(checkpoint, stems)
    if not networks:
        raise ModelError(f"no matching keys in {source}: it holds no {name}")
    network = choose(networks, entry, source)

    config: Config
    plain = _PLAIN_VIT.fullmatch(name)
    if plain and _is_plain(arguments):
        network = as_our_vit(network)  # as one of ours it can also be pretrained, and exported to transformers
        width, heads = _HEADS[plain[1]]
        if "num_heads" in arguments or network.state["cls_token"].shape[-1] == arguments.get("embed_dim", width):
            hints = hints | {"num_heads": arguments.get("num_heads", heads)}
        weights = read_vit(network.state, checkpoint, source, hints)
        if not isinstance(weights.config, ViTConfig):  # an autoencoder that was built on it
            return dataclasses.replace(weights, notes=notes_on(network))
        config = weights.config
    else:
        if hints.get("input_size") and not _is_from_timms_script(checkpoint):  # the model's usual size is a guess
            usual["input_size"] = (usual.get("input_size", (3,))[0], *as_size(hints["input_size"]))
        config = named_config(name.partition(".")[0], _input_and_classes(saved, usual, network), arguments)
    return Weights(config, network.state, _card(saved, hints, config, source, usual), source, notes_on(network))


def _is_from_timms_script(checkpoint: dict[str, Any]) -> bool:
    return "state_dict" in checkpoint and checkpoint.get("version") == 2


def _whole_entries(checkpoint: dict[str, Any]) -> list[Network]:
    entries = [name for name in ("state_dict", "state_dict_ema") if checkpoint.get(name)]
    return [Network(name, state_of(checkpoint, name), {}) for name in entries]


def _model_arguments(saved: dict[str, Any]) -> dict[str, Any]:
    arguments = {"global_pool": saved.get("gp"), "bn_eps": saved.get("bn_eps")} | (saved.get("model_kwargs") or {})
    return {key: value for key, value in arguments.items() if value is not None}


def _is_plain(arguments: dict[str, Any]) -> bool:
    """Whether timm's ViT with these arguments computes what ours does."""
    return arguments.keys() <= SIZE_ARGUMENTS and arguments.get("global_pool") in (None, "token", "avg")


def _card(saved: dict[str, Any], hints: dict[str, Any], config: Config, source: str, usual: dict) -> ModelCard:
    settings = {name: saved.get(name) for name in ("crop_pct", "crop_mode", "interpolation")}
    return timm_card(settings | flag_statistics(saved, hints, source), hints, config, source, usual)


def _input_and_classes(saved: dict[str, Any], usual: dict[str, Any], network: Network) -> dict[str, Any]:
    channels, *size = usual.get("input_size", (3, 224, 224))
    stem = network.state.get(f"{usual.get('first_conv')}.weight")
    if stem is not None and stem.ndim == 4 and stem.shape[1] < channels:
        channels = stem.shape[1]
    if saved.get("img_size"):
        size = list(as_size(saved["img_size"]))
    shape = saved.get("input_size")
    shape = shape if isinstance(shape, list | tuple) and len(shape) == 3 else (saved.get("in_chans") or channels, *size)
    head = network.state.get(f"{usual.get('classifier')}.weight")
    return {"input_size": shape, "num_classes": (saved.get("num_classes") or 0) if head is None else len(head)}
