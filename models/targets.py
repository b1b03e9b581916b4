"""What an autoencoder predicts of each patch. A target is one function, registered by name."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .architectures import AutoencoderConfig, Size
from .errors import ModelError
from .hog import draw_hog, hog
from .patches import patchify, unpatchify
from .registry import Registry
from .texture import draw_texture, texture

Compute = Callable[[Tensor, int], Tensor]
Drawing = Callable[[Tensor, int, Size], Tensor]


def as_tiles(values: Tensor, size: int, image_size: Size) -> Tensor:
    """For a target with no drawing of its own: each patch shows its values as a small grey square, row by row."""
    side = int((values.shape[-1] - 1) ** 0.5) + 1
    shown = torch.arange(size) * side // size
    return unpatchify(values[..., (shown[:, None] * side + shown).flatten() % values.shape[-1]], size, image_size)


@dataclass(frozen=True)
class Target:
    compute: Compute
    draw: Drawing


TARGETS = Registry(
    "target", pixels=Target(patchify, unpatchify), hog=Target(hog, draw_hog), texture=Target(texture, draw_texture)
)


def register_target(name: str, draw: Drawing = as_tiles) -> Callable[[Compute], Compute]:
    """Lets `--target NAME` choose `target(imgs, size)`, which returns [batch, patches, any width].

    `imgs` are whole and normalised: on the device in a step, and on the CPU for the baseline's mean and the picture.
    The patches are `size` pixels wide, in rows from the top left.
    `draw(values, size, image_size)` makes [batch, 1 or 3, height, width] of such values, on any scale.
    """
    add = TARGETS.register(name)

    def register(compute: Compute) -> Compute:
        add(Target(compute, draw))
        return compute

    return register


def target_values(config: AutoencoderConfig, imgs: Tensor) -> Tensor:
    """[batch, predicted patches, width], by the config's target, and never at a lower precision than `imgs`."""
    size = config.pred_size
    with torch.autocast(imgs.device.type, enabled=False):
        values = TARGETS.find(config.target, "this model").compute(imgs, size)
    shape = [len(imgs), imgs.shape[2] * imgs.shape[3] // size**2, config.target_width or "any width"]
    found = list(values.shape) if isinstance(values, Tensor) else []
    if len(found) != 3 or found[:2] != shape[:2] or config.target_width not in (None, found[2]) or not found[2]:
        wanted = ", ".join(map(str, shape))
        raise ModelError(f'the target "{config.target}" must return a tensor [{wanted}], not {found or type(values)}')
    return values if values.is_floating_point() else values.float()


def measured_width(config: AutoencoderConfig) -> int:
    blank = torch.zeros(2, config.in_chans, *config.input_size, device="cpu")
    return target_values(config, blank).shape[-1]


def patch_statistics(patches: Tensor) -> tuple[Tensor, Tensor]:
    return patches.mean(dim=-1, keepdim=True), (patches.var(dim=-1, keepdim=True) + 1e-6).sqrt()


def standardised(patches: Tensor) -> Tensor:
    mean, deviation = patch_statistics(patches)
    return (patches - mean) / deviation
