"""Sheets of images."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.utils import make_grid

from data_pipeline.normalisation import to_pixels, viewable
from evaluation.inference import evaluating, normalised_for
from evaluation.lettering import fonts_for
from models.errors import ModelError
from models.targets import TARGETS, patch_statistics, target_values
from util import misc
from util.batches import split_batch
from util.text import printable

LEAST_SIDE, GAP, LINE = 64, 2, 14
_NORM_PIX_CAPTION = "norm_pix_loss: each hidden patch's mean and contrast are borrowed from the original."
_TARGET_CAPTIONS = {
    "hog": "edges (HOG), and not pixels: each stroke is an edge, coloured by its direction",
    "texture": "texture, and not pixels: red is a patch's brightness, green its roughness and blue its streakiness",
}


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
    width = max(margin + grid.width, int(ImageDraw.Draw(grid).textbbox((0, 0), caption)[2]) + 8)
    picture = Image.new("RGB", (width, grid.height + (LINE + GAP) * len(caption.splitlines())), "white")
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
    """uint8 [3, images, channels, height, width]: the originals, what the model saw, and that with its predictions.

    Where the target is not pixels, the third row is the drawn target with the predictions, and a fourth is without.
    """
    backend, config = misc.backend(), model.config
    imgs = normalised_for(model, images)
    values = target_values(config, imgs)
    with evaluating(model):  # one at a time, which fits wherever training does
        singles = split_batch((imgs, ids_keep, ids_restore), len(imgs))
        pred = torch.cat([backend.fetch(model(*backend.send(one, backend.device))[1]) for one in singles])
    if config.norm_pix_loss:
        mean, deviation = patch_statistics(values)
        pred = pred * deviation + mean
    hidden = (ids_restore >= ids_keep.shape[1]).view(-1, 1, *config.grid)
    hidden = hidden.repeat_interleave(config.patch_size, dim=2).repeat_interleave(config.patch_size, dim=3)
    shown, predicted = viewable(images), _drawn(config, pred)
    rows = [shown, shown.masked_fill(hidden, 128)]
    if config.target == "pixels":
        is_high_bit_depth = images.is_floating_point()
        predicted = viewable(predicted) if is_high_bit_depth else to_pixels(predicted, model.card.mean, model.card.std)
        return torch.stack([*rows, torch.where(hidden, predicted, shown)])
    target = _drawn(config, values)
    low, high = target.amin(dim=(1, 2, 3), keepdim=True), target.amax(dim=(1, 2, 3), keepdim=True)
    for drawing in (torch.where(hidden, predicted, target), target):
        rows.append(((drawing - low) / (high - low).clamp(min=1e-12) * 255).round().clamp(0, 255).byte())
    return torch.stack([as_rgb(row) for row in rows])


def _drawn(config: Any, values: Tensor) -> Tensor:
    drawing = TARGETS[config.target].draw(values.float(), config.pred_size, config.input_size)
    if not isinstance(drawing, Tensor) or (len(drawing), *drawing.shape[2:]) != (len(values), *config.input_size):
        height, width = config.input_size
        raise ModelError(f'the drawing of the target "{config.target}" must be [batch, channels, {height}, {width}]')
    return drawing


def reconstruction_sheet(rows: Tensor, norm_pix_loss: bool, target: str = "pixels") -> Image.Image:
    names, captions = ["original", "masked", "reconstructed"], [_NORM_PIX_CAPTION] * norm_pix_loss
    if target != "pixels":
        names[2:] = f"predicted {target}", f"true {target}"
        captions.insert(0, f"The model predicts {_TARGET_CAPTIONS.get(target, f'{target}, and not pixels')}.")
    return sheet(rows.flatten(0, 1), rows.shape[1], names, "\n".join(captions))
