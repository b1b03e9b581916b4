"""What `predict` writes for a segmenter: a PNG of class numbers for each image and, if asked, an overlay."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from torch import Tensor
from upath import UPath

from data_pipeline.decoding.images import SUFFIXES, upright
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.loaders import EvalLoader
from data_pipeline.readers.inventory import has_suffix
from data_pipeline.segmentation.stored import stored_layout
from data_pipeline.segmentation.views import WholeView
from evaluation.inference import left_out_by
from evaluation.overlays import class_colours, overlay
from evaluation.windows import segmented
from models.formats.remote import as_path
from tools.inputs import EveryImageOptions
from util import misc
from util.errors import UsageError
from util.files import replacing
from util.outputs import OutputFiles

_OVERLAYS = "overlays"
_UNDOING = {6: 8, 8: 6}  # every other EXIF turn undoes itself


def predict_masks(model: Any, images: ImageSet, options: EveryImageOptions, overlays: bool) -> list[tuple[str, Any]]:
    """Each image's name, with its mask's file, the mask itself if there is no output, or None if it is unreadable."""
    folder, files = as_path(options.output), _file_names(images) if options.output else []
    if overlays and not options.output:
        raise UsageError("--overlays are files, and need an --output")
    if options.output:
        wanted = files + [f"{_OVERLAYS}/{file}" for file in files if overlays]
        misc.on_master(lambda: _check_outputs(folder, wanted, images, options))
    loader = EvalLoader(images, WholeView(model.config.input_size), options, batch_size=1)
    colours = class_colours(model.config.nb_classes, model.card.fitted.get("colours", ()))

    def each_image() -> Iterator[tuple[str, Tensor, tuple[int, Tensor]]]:
        for ([image], _), [index] in loader:
            if index >= 0:
                yield images.name(int(index)), image, (int(index), image)

    results: dict[int, Any] = {}
    outputs = options.output_files()
    for classes, (index, image) in segmented(model, each_image(), options.batch_size, options.resolved_precision()):
        numbers = classes.numpy().astype(np.uint8 if model.config.nb_classes <= 256 else np.uint16)
        results[index] = str(folder / files[index]) if files else numbers
        if files:
            name = images.name(index)
            is_file = has_suffix(name, SUFFIXES) and Path(name).is_file()
            turn = stored_layout(name, options.ignore_exif)[1] if is_file else 1
            mask = Image.fromarray(upright(numbers, _UNDOING.get(turn, turn))[0].numpy())
            _save(outputs, mask, folder / files[index], turn)
        if overlays:
            _save(outputs, overlay(image, classes, colours), folder / _OVERLAYS / files[index])
    options.check_unreadable(left_out_by(loader), len(images), options.input)
    results = {index: result for found in misc.all_gather(results) for index, result in found.items()}
    if files:
        misc.say(f"wrote {len(results):,} masks{' and their overlays' if overlays else ''} to {options.output}")
    return [(images.name(index), results.get(index)) for index in range(len(images))]


def _file_names(images: ImageSet) -> list[str]:
    """The images' stems. Where two have the same, all keep the folders that tell them apart."""
    keys = [
        PurePosixPath(key if has_suffix(key, SUFFIXES) else f"{index}.png")
        for index, key in enumerate(images.lasting_names())
    ]
    names = [f"{key.stem}.png" for key in keys]
    if len(set(map(str.casefold, names))) < len(names):
        folders = [[part for part in key.parent.parts if part not in ("/", "..")] for key in keys]
        shared = len(os.path.commonprefix(folders))  # noqa: RUF071 (of lists of names)
        names = ["/".join([*parts[shared:], name]) for parts, name in zip(folders, names, strict=True)]
    [(commonest, count)] = Counter(map(str.casefold, names)).most_common(1)
    if count > 1:
        rivals = [images.name(index) for index, name in enumerate(names) if name.casefold() == commonest]
        raise UsageError(f"{rivals[0]} and {rivals[1]} would both have the mask {commonest}: rename one of them")
    return names


def _check_outputs(folder: UPath, files: list[str], images: ImageSet, options: EveryImageOptions) -> None:
    if folder.name.lower().endswith((".csv", ".png")) or (not folder.protocol and folder.is_file()):
        raise UsageError(f"the checkpoint writes a mask for each image, so --output is a folder, and not {folder}")
    options.check_outputs([folder / file for file in files], images)


def _save(outputs: OutputFiles, picture: Image.Image, file: UPath, turn: int = 1) -> None:
    """A mask is stored as its image is, with the same tag, so the two match whether or not a reader turns them."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = turn

    def write(path: Path) -> None:
        with replacing(path) as partial:
            picture.save(partial, exif=exif if turn != 1 else None)

    outputs.write(file, write)
