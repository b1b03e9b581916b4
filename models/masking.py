"""Which patches are hidden. A rule is one function, registered by name."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .architectures import AutoencoderConfig, Size
from .errors import ModelError
from .patches import count_groups, masks_from_noise
from .registry import Registry

Draw = Callable[[int], Tensor]  # [batch, that many] numbers in [0, 1), new ones at each call
Rule = Callable[[Draw, Size, int], Tensor]
_LEAST_BLOCK, _MOST_ASPECT = 16 / 196, 1 / 0.3  # BEiT's; the first as a share of the grid


def random_squares(draw: Draw, grid: Size, count: int) -> Tensor:
    return draw(grid[0] * grid[1]).unflatten(1, grid)


def blocks(draw: Draw, grid: Size, count: int) -> Tensor:
    """Rectangles of random area and shape (Bao et al. 2022). The last is cut short, to hide exactly `count`."""
    least = max(2.0, _LEAST_BLOCK * grid[0] * grid[1])
    hidden, left = torch.tensor(False), torch.tensor([count])
    while left.any():
        area, aspect, top, side = draw(4).unbind(dim=1)
        area = least + area * (left - least).clamp(min=0)
        aspect = ((2 * aspect - 1) * math.log(_MOST_ASPECT)).exp()
        rows, columns = _span((area * aspect).sqrt(), top, grid[0]), _span((area / aspect).sqrt(), side, grid[1])
        new = (rows[:, :, None] & columns[:, None, :]).flatten(1) & ~hidden
        hidden = hidden | (new & (new.cumsum(dim=1) <= left[:, None]))
        left = count - hidden.sum(dim=1)
    return hidden.unflatten(1, grid)


def _span(length: Tensor, place: Tensor, side: int) -> Tensor:
    """bool [batch, side]: a run of about `length`, at any of the places where it fits."""
    length = length.round().clamp(1, side)
    offsets = torch.arange(side) - (place * (side - length + 1)).floor()[:, None]
    return (offsets >= 0) & (offsets < length[:, None])


MASKINGS: Registry[Rule] = Registry("masking rule", random=random_squares, block=blocks)


def register_masking(name: str) -> Callable[[Rule], Rule]:
    """Lets `--masking NAME` choose `rule(draw, grid, count)`, which returns [batch, *grid] on the CPU.

    That is either bools, true on exactly `count` squares to hide, or scores, of which the `count` highest are hidden,
    with ties broken at random. `draw(n)` gives [batch, n] numbers in [0, 1), and must be the rule's only randomness.
    """
    return MASKINGS.register(name)


def draw_masks(config: AutoencoderConfig, draw: Draw) -> tuple[Tensor, Tensor]:
    """`ids_keep` and `ids_restore`, by the config's rule."""
    group = config.mask_downsampling
    squares, kept = count_groups(config.grid, config.mask_ratio, group)
    noise = draw(squares)
    if config.masking != "random":  # whose scores are just such noise
        shuffled = draw(squares).argsort(dim=1)  # before the rule, whose number of draws may depend on the batch
        grid = (config.grid[0] // group, config.grid[1] // group)
        scores = _checked(config.masking, draw, len(noise), grid, squares - kept)
        order = shuffled.gather(1, scores.gather(1, shuffled).argsort(dim=1, stable=True))
        # The hidden squares rank last, in a random order of their own: `pred_share` takes the first of them.
        noise = noise + 2 * (order.argsort(dim=1) >= kept)
    return masks_from_noise(noise, config.grid, config.mask_ratio, group)


def given_or_random_masks(
    config: AutoencoderConfig, imgs: Tensor, keep: Tensor | None, restore: Tensor | None, mask_ratio: float | None
) -> tuple[Tensor, Tensor]:
    if keep is not None and restore is not None:
        return keep, restore
    if keep is not None or restore is not None:
        raise TypeError("give both ids_keep and ids_restore, or neither")
    config = config if mask_ratio is None else replace(config, mask_ratio=mask_ratio)
    device = imgs.device if config.masking == "random" else "cpu"  # other rules read the numbers that they draw
    keep, restore = draw_masks(config, lambda count: torch.rand(len(imgs), count, device=device))
    return keep.to(imgs.device), restore.to(imgs.device)


def _checked(name: str, draw: Draw, batch: int, grid: Size, count: int) -> Tensor:
    """The rule's result, as scores [batch, squares]."""
    scores, rule = MASKINGS.find(name, "this model")(draw, grid, count), f'the masking rule "{name}"'
    if not isinstance(scores, Tensor) or scores.shape not in ((batch, *grid), grid):
        found = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise ModelError(f"{rule} must return a tensor of shape {[batch, *grid]}, not {found}")
    scores = scores.cpu().expand(batch, *grid).flatten(1)
    if scores.isnan().any():
        raise ModelError(f"{rule} returns NaN")
    if scores.dtype == torch.bool and len(wrong := scores[scores.sum(dim=1) != count]):
        raise ModelError(
            f"{rule} hides {int(wrong[0].sum())} squares of an image, and mask_ratio asks for {count}: "
            "hide exactly `count`, or return scores, of which the highest are hidden"
        )
    return scores.double()
