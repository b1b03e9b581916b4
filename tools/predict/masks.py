"""What `predict` writes for a segmenter: a PNG of class numbers for each image and, if asked, an overlay."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin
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
from tools.inputs import InferenceOptions
from util import misc
from util.errors import UsageError
from util.files import replacing
from util.storage import is_file, names_in, read_start, write_to

_OVERLAYS = "overlays"
_MARK = "vision-recipes predict"  # in each file, so that only such files are ever replaced
_UNDOING = {6: 8, 8: 6}  # every other EXIF turn undoes itself


def predict_masks(model: Any, images: ImageSet, options: InferenceOptions, overlays: bool) -> list[tuple[str, Any]]:
    """Each image's name, with its mask's file or, where there is no output, with the mask itself."""
    folder, files = as_path(options.output), _file_names(images) if options.output else []
    if overlays and not options.output:
        raise UsageError("--overlays are files, and need an --output")
    if options.output:
        wanted = files + [f"{_OVERLAYS}/{file}" for file in files if overlays]
        misc.on_master(lambda: _refuse_losses(folder, wanted, str(options.input)))
    loader = EvalLoader(images, WholeView(model.config.input_size), options, batch_size=1)
    colours = class_colours(model.config.nb_classes, model.card.fitted.get("colours", ()))

    def each_image() -> Iterator[tuple[str, Tensor, tuple[int, Tensor]]]:
        for ([image], _), [index] in loader:
            if index >= 0:
                yield images.name(int(index)), image, (int(index), image)

    results: dict[int, Any] = {}
    for classes, (index, image) in segmented(model, each_image(), options.batch_size, options.resolved_precision()):
        numbers = classes.numpy().astype(np.uint8 if model.config.nb_classes <= 256 else np.uint16)
        results[index] = str(folder / files[index]) if files else numbers
        if files:
            name = images.name(index)
            is_file = has_suffix(name, SUFFIXES) and Path(name).is_file()
            turn = stored_layout(name, options.ignore_exif)[1] if is_file else 1
            _save(Image.fromarray(upright(numbers, _UNDOING.get(turn, turn))[0].numpy()), folder / files[index], turn)
        if overlays:
            _save(overlay(image, classes, colours), folder / _OVERLAYS / files[index])
    left_out_by(loader)
    results = {index: result for found in misc.all_gather(results) for index, result in found.items()}
    if files:
        misc.say(f"wrote {len(results):,} masks{' and their overlays' if overlays else ''} to {options.output}")
    return [(images.name(index), results[index]) for index in sorted(results)]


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


def _refuse_losses(folder: UPath, files: list[str], source: str) -> None:
    if is_file(folder) or folder.name.lower().endswith((".csv", ".png")):
        raise UsageError(f"the checkpoint writes a mask for each image, so --output is a folder, and not {folder}")
    if not folder.protocol and Path(str(folder)).resolve().is_relative_to(str(as_path(source).resolve())):
        raise UsageError(f"--output {folder} is inside the input, and its masks would be taken for images next time")
    listed = {inner: set(names_in(folder / inner)) for inner in {file.rpartition("/")[0] for file in files}}
    for file in files:
        inner, _, name = file.rpartition("/")
        if name in listed[inner] and _MARK.encode() not in read_start(folder / file, 256):
            raise UsageError(
                f"{folder / file} would be replaced, and `predict` did not write it: choose another --output"
            )


def _save(picture: Image.Image, file: UPath, turn: int = 1) -> None:
    """A mask is stored as its image is, with the same tag, so the two match whether or not a reader turns them."""
    mark, exif = PngImagePlugin.PngInfo(), Image.Exif()
    mark.add_text("Software", _MARK)
    exif[ExifTags.Base.Orientation] = turn

    def write(path: Path) -> None:
        with replacing(path) as partial:
            picture.save(partial, pnginfo=mark, exif=exif if turn != 1 else None)

    write_to(file, write)
