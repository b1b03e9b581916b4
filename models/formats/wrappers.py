"""Finding the network in another program's checkpoint: in any entry, under any prefix, by that program's names."""

import argparse
import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..errors import ModelError
from .files import state_of

State = dict[str, Tensor]

VIT_STEMS = ("patch_embed.proj.weight", "patch_embed.projection.weight", "conv_proj.weight")
_USUAL_ENTRIES = ("model", "state_dict")
_FOLLOWER = re.compile(r"(^|[._])(ema|averaged?|swa|momentum|teacher|target)($|[._])", re.IGNORECASE)
_HEAD = re.compile(r"((?:.+\.)?(?:head|head\.fc|head\.layers\.head|classifier|classification_head|fc)\.)weight")
_RENAMINGS = {
    "patch_embed.projection.weight": {  # mmpretrain
        r"^patch_embed\.projection\.": "patch_embed.proj.",
        r"^ln1\.": "norm.",
        r"^ln2\.": "fc_norm.",
        r"^layers\.": "blocks.",
        r"\.ln([12])\.": r".norm\1.",
        r"\.ffn\.layers\.0\.0\.": ".mlp.fc1.",
        r"\.ffn\.layers\.1\.": ".mlp.fc2.",
    },
    "conv_proj.weight": {  # torchvision, on which lightly also builds
        r"^conv_proj\.": "patch_embed.proj.",
        r"^class_token": "cls_token",
        r"^encoder\.pos_embedding": "pos_embed",
        r"^encoder\.ln\.": "norm.",
        r"^encoder\.layers\.encoder_layer_": "blocks.",
        r"^heads\.head\.": "head.",
        r"\.ln_([12])\.": r".norm\1.",
        r"\.self_attention\.in_proj_": ".attn.qkv.",
        r"\.self_attention\.out_proj\.": ".attn.proj.",
        r"\.mlp\.(0|linear_1)\.": ".mlp.fc1.",
        r"\.mlp\.(3|linear_2)\.": ".mlp.fc2.",
    },
}


@dataclass(frozen=True)
class Network:
    name: str  # its entry and its prefix, as in `state_dict.student`
    state: State
    outside: State  # the entry's tensors that belong to no network
    notes: tuple[str, ...] = ()


def saved_settings(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The flags that MAE and timm save, or Lightning's hyperparameters."""
    args = checkpoint.get("args", checkpoint.get("hyper_parameters"))
    return vars(args) if isinstance(args, argparse.Namespace) else args if isinstance(args, dict) else {}


def networks_in(checkpoint: dict[str, Any], stems: tuple[str, ...]) -> list[Network]:
    """Each set of tensors that has a first layer named as one of `stems`."""
    entries = {str(name): state_of({"model": entry}) for name, entry in checkpoint.items() if isinstance(entry, dict)}
    networks = []
    for entry, state in (entries | {"": state_of({"model": checkpoint})}).items():
        prefixes = _prefixes(state, stems)
        outside = {key: value for key, value in state.items() if not key.startswith(tuple(prefixes))}
        for prefix in _without_aliases(prefixes, state):
            networks.append(Network(f"{entry}.{prefix}".strip("."), _under(prefix, state), outside))
    return networks


def choose(networks: list[Network], wanted: str | None, source: str) -> Network:
    """The one that is `wanted`. Otherwise the trained one, not its moving average or its teacher."""
    names = ", ".join(network.name for network in networks)
    if wanted:
        wanted = {"model_ema": "ema"}.get(wanted, wanted)
        fitting = [network for network in networks if network.name == wanted]
        fitting = fitting or [n for n in networks if re.search(rf"(^|[._]){re.escape(wanted)}($|[._])", n.name)]
        if not fitting:
            raise ModelError(f'{source} has no weights named "{wanted}": it has {names}')
    else:
        fitting = [network for network in networks if not _FOLLOWER.search(network.name)] or networks
        fitting = [network for network in fitting if network.name.partition(".")[0] in _USUAL_ENTRIES] or fitting
    first = fitting[0]
    if len(fitting) > 1:
        raise ModelError(f"{source} holds several networks ({names}): name one, as in {source}#{first.name}")
    if wanted or len(networks) == 1:
        return first
    other = next(network for network in networks if network is not first)
    note = f"{source} holds several networks ({names}). Using {first.name}; for another, give {source}#{other.name}"
    return Network(first.name, first.state, first.outside, (note,))


def as_our_vit(network: Network) -> Network:
    """Under our names, and with the decoder or the head that a wrapper keeps beside the encoder."""
    state, outside = dict(network.state), network.outside
    decoders = _prefixes(outside, ("decoder_embed.weight",))
    if len(decoders) == 1:
        (prefix,) = decoders
        decoder = {re.sub(r"^ln1\.", "decoder_norm.", key): value for key, value in _under(prefix, outside).items()}
        state = {key: value for key, value in state.items() if not key.startswith("head.")}  # timm's, never trained
        state |= {key: value for key, value in decoder.items() if key.startswith(("decoder_", "mask_token"))}
    elif "head.weight" not in state:
        state |= _lone_head(outside)
    for stem, renamings in _RENAMINGS.items():
        if stem in state:
            for pattern, name in renamings.items():
                state = {re.sub(pattern, name, key): value for key, value in state.items()}
    taken = {id(value) for value in state.values()}
    return Network(network.name, state, {k: v for k, v in outside.items() if id(v) not in taken}, network.notes)


def notes_on(network: Network) -> tuple[str, ...]:
    parts = dict.fromkeys(".".join(key.split(".")[:-1][:2]) or key for key in network.outside)
    return (*network.notes, f"left out, as no part of {network.name}: {', '.join(parts)}") if parts else network.notes


def _lone_head(outside: State) -> State:
    """A linear layer that is named as a head, if no other layer could stand between it and the encoder."""
    layers = {key: value for key, value in outside.items() if key.endswith((".bias", ".running_mean"))}
    heads = [found[1] for key in outside if (found := _HEAD.fullmatch(key))]
    if len(heads) != 1 or layers.keys() != {f"{heads[0]}bias"}:
        return {}
    return {f"head.{key}": value for key, value in _under(heads[0], outside).items()}


def _prefixes(state: State, stems: tuple[str, ...]) -> dict[str, str]:
    """Each outermost prefix, with its stem's key: a ResNet's blocks have a `conv1` too."""
    found = {key.removesuffix(stem): key for key in state for stem in stems if f".{key}".endswith(f".{stem}")}
    outermost: dict[str, str] = {}
    for prefix in sorted(found):
        if not prefix.startswith(tuple(outermost)):
            outermost[prefix] = found[prefix]
        if len(outermost) > 100:
            raise ModelError("the checkpoint holds more than 100 networks")
    return outermost


def _without_aliases(prefixes: dict[str, str], state: State) -> list[str]:
    """A wrapper that keeps one network in two attributes saves it under two names."""
    return sorted({state[stem].data_ptr(): prefix for prefix, stem in prefixes.items()}.values())


def _under(prefix: str, state: State) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
