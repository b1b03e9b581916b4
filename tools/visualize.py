from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from PIL import Image

from data_pipeline.augmentation.patch_masks import WithMasks
from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.draws import Draws
from data_pipeline.loading.ready import at_most
from evaluation.inference import centre_view
from evaluation.pictures import reconstruct, reconstruction_sheet
from models import NamedNetConfig
from models.protocols import Autoencoder
from tools.inputs import InferenceOptions
from util import misc
from util.config import parse_options
from util.errors import UsageError
from util.files import write_picture
from util.launch import launch
from util.options import option


@dataclass(frozen=True)
class VisualizeOptions(InferenceOptions):
    """Draw images, their masked versions and an autoencoder's reconstructions."""

    example = "visualize --input photos --checkpoint mae --output reconstructions.png"
    main_options = "input checkpoint output num mask_ratio"
    command, suffix = "visualize", ".png"

    num: int = option(8, "images to show", low=1, high=1024)
    mask_ratio: float | None = option(None, "the hidden share; unset: the checkpoint's", above=0, below=1)
    seed: int = option(0, "decides the masks", low=0, high=2**64 - 1)


def visualize(options: VisualizeOptions) -> Image.Image:
    model, images = options.open()
    if isinstance(model.config, NamedNetConfig) and not model.config.nb_classes and "#" not in str(options.checkpoint):
        model, images = replace(options, checkpoint=f"{options.checkpoint}#model").open()  # it stood for its encoder
    if not isinstance(model, Autoencoder):
        raise UsageError(f"{options.checkpoint} has no decoder to reconstruct with: give a pretraining checkpoint")
    images, shown = at_most(images, options.num), []
    for index in range(len(images)):
        try:
            shown.append(centre_view(model)(images.read(index)[None]))
        except UnreadableImage as error:
            misc.warn(f"{error}. Left out")
    if not shown:
        raise UsageError(f"no image chosen from {options.input} can be read")
    masks = WithMasks(replace(model.config, mask_ratio=options.mask_ratio or model.config.mask_ratio))
    indices = torch.arange(len(shown))
    rows = reconstruct(model, *masks(torch.cat(shown), indices, Draws(options.seed, 0, indices.numpy())))
    picture = reconstruction_sheet(rows, model.config.norm_pix_loss, model.config.target)
    options.write(lambda file: write_picture(file, picture))
    return picture


def main(argv: Sequence[object] | None = None) -> Image.Image:
    return launch(visualize, parse_options(VisualizeOptions, argv))
