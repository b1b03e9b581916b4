"""What `predict` writes for a segmenter: each image's class numbers as a PNG or a GeoTIFF, and overlays."""

import math
import os
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor
from upath import UPath

from data_pipeline.decoding.images import SUFFIXES, upright
from data_pipeline.decoding.rasters import MAX_PIXELS
from data_pipeline.decoding.scenes import Window
from data_pipeline.image_set import ImageSet
from data_pipeline.readers.inventory import has_suffix
from data_pipeline.segmentation.stored import stored_layout
from data_pipeline.stores.windowed import Windowed
from evaluation.overlays import Excerpts, class_colours, overlay, overlay_row, overlay_sheet
from evaluation.windows import WholeImages, segmented
from models.formats.remote import as_path
from tools.inputs import EveryImageOptions
from tools.predict.geotiff import finest_file, gaps_of, georeference, write_map
from util import misc
from util.errors import UsageError
from util.files import replacing, write_picture

_OVERLAYS, _CROPS = "overlays", 6  # the second are of a scene
_UNDOING = {6: 8, 8: 6}  # every other EXIF turn undoes itself


class _Mask:
    """One image's classes, as they come in. A scene's wait in a temporary file, which is mapped only for a moment."""

    def __init__(self, images: ImageSet, index: int, image: Tensor | Windowed, classes: int, is_map: bool) -> None:
        self.index, self.image, self.size = index, image, (image.shape[1], image.shape[2])
        self.file = finest_file(*images.manifest.location(int(images.entries[index])))
        self.dtype = np.uint8 if classes + is_map <= 256 else np.uint16  # a map keeps a value for no data
        self.excerpts = Excerpts(image) if isinstance(image, Windowed) else None
        self._values: Any = None

    def add(self, window: Window, classes: Tensor) -> None:
        if self.excerpts:
            self.excerpts.add(window, classes)
        if self._values is None:
            self._values = tempfile.TemporaryFile() if self.excerpts else np.empty(self.size, self.dtype)  # noqa: SIM115
        if not self.excerpts:
            self._values[window] = classes.numpy()
            return
        for row, values in enumerate(classes.numpy().astype(self.dtype), window[0].start):
            self._values.seek((row * self.size[1] + window[1].start) * values.itemsize)
            self._values.write(values.data)

    def read(self, window: Window = (slice(None), slice(None))) -> np.ndarray:
        if not self.excerpts:
            return self._values[window]
        self._values.flush()
        return np.array(np.memmap(self._values, self.dtype, "r", shape=self.size)[window])

    def close(self) -> None:
        if self.excerpts:
            self._values.close()


def predict_masks(model: Any, images: ImageSet, options: EveryImageOptions, overlays: bool) -> list[tuple[str, Any]]:
    """Each image's name, with its mask's file, the mask itself if there is no output, or None if it is unreadable."""
    folder, files = as_path(options.output), _file_names(images) if options.output else []
    if overlays and not options.output:
        raise UsageError("--overlays are files, and need an --output")
    pictures = [f"{_OVERLAYS}/{file}" for file in files if overlays]
    files = [f"{file[:-4]}.tif" if _gets_a_map(images, index) else file for index, file in enumerate(files)]
    if options.output:
        misc.on_master(lambda: _check_outputs(folder, files + pictures, images, options))
    whole, classes, outputs = WholeImages(images, options), model.config.nb_classes, options.output_files()
    colours = class_colours(classes, model.card.fitted.get("colours", ()))
    each = (
        (images.name(index), image, _Mask(images, index, image, classes, bool(files) and files[index].endswith(".tif")))
        for index, image in whole
    )
    results: dict[int, Any] = {}
    for piece in segmented(model, each, options.batch_size, options.resolved_precision()):
        (mask := piece.tag).add(piece.window, piece.classes)
        if not piece.is_last:
            continue
        results[mask.index] = str(folder / files[mask.index]) if files else mask.read()
        if files:
            outputs.write(folder / files[mask.index], partial(_write_mask, mask, colours, options))
        if overlays:
            picture = _overlay(mask, images.name(mask.index), model.card.class_names, colours)
            outputs.write(folder / pictures[mask.index], partial(write_picture, picture=picture))
        mask.close()
    options.check_unreadable(whole.left_out(), len(images), options.input)
    results = {index: result for found in misc.all_gather(results) for index, result in found.items()}
    if files:
        misc.say(f"wrote {len(results):,} masks{' and their overlays' if overlays else ''} to {options.output}")
    return [(images.name(index), results.get(index)) for index in range(len(images))]


def _gets_a_map(images: ImageSet, index: int) -> bool:
    is_too_large = math.prod(images.scene_size(index) or ()) > MAX_PIXELS  # for a PNG that could be read again
    return is_too_large or bool(georeference(finest_file(*images.manifest.location(int(images.entries[index])))))


def _overlay(mask: _Mask, name: str, classes: tuple[str, ...], colours: np.ndarray) -> Image.Image:
    if mask.excerpts is None:
        return overlay(mask.image[:, :, :], torch.from_numpy(mask.read().astype(np.int16)), colours)
    rows = [(title, overlay_row(image, [said], colours)) for title, image, said in mask.excerpts.rows(name, _CROPS)]
    return overlay_sheet(rows, ("image", "prediction"), classes, colours)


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
    if folder.name.lower().endswith((".csv", ".png", ".tif")) or (not folder.protocol and folder.is_file()):
        raise UsageError(f"the checkpoint writes a mask for each image, so --output is a folder, and not {folder}")
    options.check_outputs([folder / file for file in files], images)


def _write_mask(mask: _Mask, colours: np.ndarray, options: EveryImageOptions, path: Path) -> None:
    """A mask is stored as its image is, with the same tag, so the two match whether or not a reader turns them."""
    turn = stored_layout(mask.file, options.ignore_exif)[1] if mask.file else 1
    turned = None if turn == 1 else upright(mask.read(), _UNDOING.get(turn, turn))[0].numpy()
    read: Any = mask.read if turned is None else turned.__getitem__
    with replacing(path) as file:
        if mask.file and path.suffix == ".tif":
            tags = georeference(mask.file) + [(ExifTags.Base.Orientation, "H", 1, turn, True)] * (turn != 1)
            gaps, no_data = gaps_of(mask.file, options.frame), np.iinfo(mask.dtype).max
            size = mask.size if turned is None else turned.shape
            write_map(file, size, lambda window: np.where(gaps(window), no_data, read(window)), colours, tags)
        else:
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = turn
            Image.fromarray(mask.read() if turned is None else turned).save(file, exif=exif if turn != 1 else None)
