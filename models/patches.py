"""Images as sequences of patches: cutting, positions and masks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .architectures import Size
from .errors import ModelError


def patchify(images: Tensor, size: int) -> Tensor:
    """[batch, channels, height, width] to [batch, patches, pixels], each patch flattened as (row, column, channel)."""
    batch, channels, height, width = images.shape
    tiles = images.reshape(batch, channels, height // size, size, width // size, size)
    return tiles.permute(0, 2, 4, 3, 5, 1).reshape(batch, -1, size * size * channels)


def unpatchify(patches: Tensor, size: int, image_size: Size) -> Tensor:
    height, width = image_size
    tiles = patches.reshape(len(patches), height // size, width // size, size, size, -1)
    return tiles.permute(0, 5, 1, 3, 2, 4).reshape(len(patches), -1, height, width)


def take(tokens: Tensor, ids: Tensor) -> Tensor:
    """From [batch, tokens, width], or from one table [1, tokens, width], the rows `ids` [batch, count]."""
    if len(tokens) > 1 and tokens.device.type == "xla":  # one table of all images' rows could not be sharded by image
        return tokens.gather(1, ids[..., None].expand(-1, -1, tokens.shape[-1]))
    starts = 0 if len(tokens) == 1 else torch.arange(len(ids), device=ids.device)[:, None] * tokens.shape[1]
    return F.embedding(ids + starts, tokens.flatten(0, 1))  # copies rows, where `gather` indexes every element


def sincos_positions(grid: Size, width: int) -> Tensor:
    """[1, 1 + patches, width]: a zero row for the class token, then sines and cosines of column and of row."""
    frequencies = 10000.0 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    rows, columns = torch.meshgrid(torch.arange(grid[0]), torch.arange(grid[1]), indexing="ij")
    angles = [axis.reshape(-1, 1) * frequencies for axis in (columns, rows)]
    table = torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], dim=1)
    return F.pad(table, (0, 0, 1, 0)).float()[None]


def resize_positions(table: Tensor, old: Size, new: Size) -> Tensor:
    """Bicubic, with the class token's row untouched."""
    grid = table[:, 1:].float().unflatten(1, old).permute(0, 3, 1, 2)
    resized = F.interpolate(grid, size=new, mode="bicubic", align_corners=False)
    return torch.cat([table[:, :1].float(), resized.flatten(2).transpose(1, 2)], dim=1)


def count_groups(grid: Size, mask_ratio: float, group: int) -> tuple[int, int]:
    """How many squares of `group`×`group` patches there are, and how many of them stay visible."""
    groups = (grid[0] // group) * (grid[1] // group)
    kept = int(groups * (1 - mask_ratio))
    if not 0 < kept < groups:
        raise ModelError(
            f"mask_ratio {mask_ratio} leaves {kept} of {groups} maskable squares visible, "
            "but some must be visible and some hidden: change mask_ratio, patch_size or input_size"
        )
    return groups, kept


def masks_from_noise(noise: Tensor, grid: Size, mask_ratio: float, group: int = 1) -> tuple[Tensor, Tensor]:
    """`ids_keep` and `ids_restore`. The squares with the least `noise` [batch, squares] stay visible."""
    _, kept = count_groups(grid, mask_ratio, group)
    ranks = noise.argsort(dim=1).argsort(dim=1).reshape(-1, grid[0] // group, grid[1] // group)
    by_patch = ranks.repeat_interleave(group, dim=1).repeat_interleave(group, dim=2).flatten(1)
    order = by_patch.argsort(dim=1, stable=True)
    return order[:, : kept * group * group], order.argsort(dim=1)


def resizing_matrix(old: int, new: int, antialias: bool) -> Tensor:
    """[new, old]: bicubic resizing as a matrix, which XLA and ONNX take more readily."""
    impulses = torch.eye(old)[None, :, None]  # each a channel of one row
    return F.interpolate(impulses, (1, new), mode="bicubic", antialias=antialias)[0, :, 0].T.contiguous()
