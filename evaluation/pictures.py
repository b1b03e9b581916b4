"""Sheets of images."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.utils import make_grid

from data_pipeline.normalisation import to_pixels, viewable
from evaluation.inference import evaluating, normalised_for
from evaluation.lettering import fonts_for, printable
from models.mae import patch_statistics
from models.patches import patchify, unpatchify
from util import misc
from util.batches import split_batch

LEAST_SIDE, GAP, LINE = 64, 2, 14
BORROWED = "norm_pix_loss: each hidden patch's mean and contrast are borrowed from the original."


def as_rgb(images: Tensor) -> Tensor:
    """The first three channels, or the first as grey."""
    return images[:, :3] if images.shape[1] >= 3 else images[:, :1].expand(-1, 3, -1, -1)


def sheet(images: Tensor, columns: int, row_names: Sequence[str] = (), caption: str = "") -> Image.Image:
    """[images, channels, height, width] in rows of `columns`. Small images are enlarged without smoothing."""
    zoom = max(1, LEAST_SIDE // min(images.shape[2:]))
    images = viewable(as_rgb(images)).repeat_interleave(zoom, dim=2).repeat_interleave(zoom, dim=3)
    grid = Image.fromarray(make_grid(images, columns, padding=GAP, pad_value=255).permute(1, 2, 0).numpy())
    captions = [legible(name) for name in row_names]
    margin = int(max((font.getlength(name) + 8 for name, font in captions), default=0))
    width = max(margin + grid.width, int(ImageDraw.Draw(grid).textlength(caption)) + 8)
    picture = Image.new("RGB", (width, grid.height + (LINE + GAP) * bool(caption)), "white")
    picture.paste(grid, (margin, 0))
    pen, pitch = ImageDraw.Draw(picture), images.shape[2] + GAP
    for row, (name, font) in enumerate(captions):
        pen.text((4, row * pitch + (pitch - LINE) // 2), name, fill="black", font=font)
    pen.text((4, grid.height), caption, fill="black")
    return picture


def legible(name: str) -> tuple[str, Any]:
    """A name and a font for it, with escapes for the characters that no font has."""
    if name.isascii():
        return printable(name), ImageFont.load_default()
    from matplotlib import font_manager

    families, lacking = fonts_for(name)
    return printable(name, lacking), ImageFont.truetype(font_manager.findfont(families[-1]), LINE - 3)


def reconstruct(model: Any, images: Tensor, ids_keep: Tensor, ids_restore: Tensor) -> Tensor:
    """uint8 [3, images, channels, height, width]: the originals, what the model saw, and that with its predictions."""
    backend, config = misc.backend(), model.config
    imgs = normalised_for(model, images)
    with evaluating(model):  # one at a time, which fits wherever training does
        singles = split_batch((imgs, ids_keep, ids_restore), len(imgs))
        pred = torch.cat([backend.fetch(model(*backend.send(one, backend.device))[1]) for one in singles])
    if config.norm_pix_loss:
        mean, deviation = patch_statistics(patchify(imgs, model.pred_size))
        pred = pred * deviation + mean
    predicted = unpatchify(pred, model.pred_size, config.input_size)
    if images.is_floating_point():
        images, predicted = viewable(images), viewable(predicted)
    else:
        predicted = to_pixels(predicted, model.card.mean, model.card.std)
    hidden = (ids_restore >= ids_keep.shape[1]).view(-1, 1, *config.grid)
    hidden = hidden.repeat_interleave(config.patch_size, dim=2).repeat_interleave(config.patch_size, dim=3)
    return torch.stack([images, images.masked_fill(hidden, 128), torch.where(hidden, predicted, images)])


def reconstruction_sheet(rows: Tensor, norm_pix_loss: bool) -> Image.Image:
    names = ("original", "masked", "reconstructed")
    return sheet(rows.flatten(0, 1), rows.shape[1], names, BORROWED if norm_pix_loss else "")
