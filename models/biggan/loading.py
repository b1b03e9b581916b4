"""Networks from our checkpoints, and from bare state dicts such as BigGAN-PyTorch's `G.pth` and `D.pth`."""

from collections.abc import Mapping
from dataclasses import fields, replace
from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ModelError
from .config import D_WIDTHS, G_WIDTHS, BigGANConfig
from .discriminator import Discriminator
from .generator import Generator

State = Mapping[str, Tensor]


def is_biggan(state: Mapping[str, Any]) -> bool:
    """Whether `state` is the state dict of a generator or a discriminator."""
    return "linear.u0" in state and "blocks.0.0.conv1.weight" in state


def from_state_dict(state: State, **overrides: Any) -> Generator | Discriminator:
    """The network that `state` describes, in eval mode.

    `overrides` are fields of `BigGANConfig`. Shapes tell all that matters except `BN_eps` and `SN_eps`.
    """
    if not is_biggan(state):
        raise ModelError("these weights are not a BigGAN generator's or discriminator's")
    _check_names(overrides)
    generates = any(key.startswith("output_layer.") for key in state)
    try:
        config = replace(_generator_config(state) if generates else _discriminator_config(state), **overrides)
    except KeyError as error:
        raise ModelError(f"the BigGAN weights lack {error.args[0]}") from None
    except (IndexError, TypeError, ValueError) as error:
        raise ModelError(f"the weights have a BigGAN's names, but not its shapes ({error})") from None

    with torch.device("meta"):  # skips the initialisation, and so leaves the random stream alone
        network = Generator(config) if generates else Discriminator(config)
    if isinstance(network, Discriminator) and "D_attn" not in overrides:
        # A size names all of D's stages that share it, but the keys may give attention to only some of them.
        for i, stage in enumerate(config.D_stages):
            if stage.attention and not _has_attention(state, i):
                network.blocks[i] = nn.Sequential(*list(network.blocks[i].children())[:-1])
    return _filled(network, state)


def from_architecture(architecture: Mapping[str, Any], state: State, discriminator: bool) -> Generator | Discriminator:
    """The network of a checkpoint's `architecture` entry, in eval mode. It gets memory only if `state` fits it."""
    given = {name: value for name, value in architecture.items() if name != "kind"}
    _check_names(given)
    try:
        with torch.device("meta"):
            network = (Discriminator if discriminator else Generator)(BigGANConfig(**given))
    except TypeError as error:
        raise ModelError(f"the checkpoint's architecture is not a BigGAN's: {error}") from None
    return _filled(network, state)


def _check_names(given: Mapping[str, Any]) -> None:
    if unknown := given.keys() - {field.name for field in fields(BigGANConfig)}:
        raise ModelError(f"BigGAN has no option {', '.join(sorted(map(str, unknown)))}")


def _filled(network: Generator | Discriminator, state: State) -> Generator | Discriminator:
    """`network` is on the meta device."""
    _check_fit(state, network)
    network.to_empty(device="cpu").load_state_dict(state)
    return network.eval()


def _generator_config(state: State) -> BigGANConfig:
    deep, shared = "blocks.0.0.conv4.weight" in state, "shared.weight" in state
    widths = [len(state[f"blocks.{i}.0.conv{4 if deep else 2}.weight"]) for i in range(_count(state, "blocks.{}.0"))]
    first = len(state["linear.weight"]) // 16
    for resolution, multiples in G_WIDTHS.items():
        ch, depth = first // multiples[0], max(len(widths) // (len(multiples) - 1), 1)
        if widths[depth - 1 :: depth] == [ch * multiple for multiple in multiples[1:]]:
            return BigGANConfig(
                model="BigGANdeep" if deep else "BigGAN",
                resolution=resolution,
                channels=len(state["output_layer.2.weight"]),
                n_classes=len(state["shared.weight" if shared else "blocks.0.0.bn1.gain.weight"]),
                G_ch=ch,
                G_depth=depth,
                G_attn=_join({8 << (i // depth) for i in range(len(widths)) if _has_attention(state, i)}),
                D_attn="0",
                **_conditioning(state, deep, chunks=len(multiples)),
            )
    raise ModelError(f"no BigGAN generator of 32 to 256 pixels has blocks of widths {widths}")


def _conditioning(state: State, deep: bool, chunks: int) -> dict[str, Any]:
    """How z and the class enter G, from the input widths of the first layer and of a norm."""
    first_input = state["linear.weight"].shape[1]
    if "shared.weight" not in state:
        return {"dim_z": first_input}
    shared_dim = state["shared.weight"].shape[1]
    hier = state["blocks.0.0.bn1.gain.weight"].shape[1] > shared_dim
    dim_z = first_input - shared_dim if deep else first_input * (chunks if hier else 1)
    return {"G_shared": True, "shared_dim": shared_dim, "hier": hier, "dim_z": dim_z}


def _discriminator_config(state: State) -> BigGANConfig:
    deep, stages = "input_conv.weight" in state, _count(state, "blocks.{}.0")
    resolution = next((size for size, multiples in D_WIDTHS.items() if len(multiples) == stages + deep), None)
    if resolution is None:
        raise ModelError(f"no BigGAN discriminator of 32 to 256 pixels has {stages} stages")
    n_classes, width = state["embed.weight"].shape
    last_convs = [state[f"blocks.{i}.0.conv2.weight"] for i in range(stages)]  # [out, hidden, 3, 3]
    config = BigGANConfig(
        model="BigGANdeep" if deep else "BigGAN",
        resolution=resolution,
        channels=state["input_conv.weight" if deep else "blocks.0.0.conv1.weight"].shape[1],
        n_classes=n_classes,
        D_ch=width // D_WIDTHS[resolution][-1],
        D_depth=_count(state, "blocks.0.{}"),
        D_thin=any(weight.shape[0] != weight.shape[1] for weight in last_convs),
        G_shared=deep,
        G_attn="0",
        D_attn="0",
    )
    return replace(config, D_attn=_join({s.size for i, s in enumerate(config.D_stages) if _has_attention(state, i)}))


def _count(state: State, pattern: str) -> int:
    """How many residual blocks are named `pattern`, numbered from 0."""
    return len(list(takewhile(lambda i: f"{pattern.format(i)}.conv1.weight" in state, count())))


def _has_attention(state: State, entry: int) -> bool:
    return any(key.startswith(f"blocks.{entry}.") and key.endswith(".gamma") for key in state)


def _join(sizes: set[int]) -> str:
    return "_".join(map(str, sorted(sizes))) or "0"


def _check_fit(state: State, network: nn.Module) -> None:
    expected = network.state_dict()
    problems = [f"{key} is missing" for key in expected if key not in state]
    problems += [f"{key} is unexpected" for key in state if key not in expected]
    problems += [
        f"{key} has shape {list(state[key].shape)}, not {list(value.shape)}"
        for key, value in expected.items()
        if key in state and state[key].shape != value.shape
    ]
    problems += [  # a view can repeat one number over any shape
        f"{key} holds fewer numbers than its shape claims"
        for key, value in state.items()
        if key in expected and value.nbytes > value.untyped_storage().nbytes()
    ]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ModelError(f"the weights do not fit a BigGAN {type(network).__name__}: {'; '.join(problems[:3])}{more}")
