"""What the tools that run a checkpoint have in common."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from upath import UPath

import models
from data_pipeline import arrow
from data_pipeline.image_set import ImageSet
from data_pipeline.manifest import Manifest
from data_pipeline.normalisation import check_scale, normalised_if_float
from data_pipeline.opening import open_images
from data_pipeline.options import DataOptions, ReadingOptions
from data_pipeline.purpose import Purpose
from data_pipeline.stores.arrays import ArrayStore
from data_pipeline.stores.encoded import BandStore, FileStore, RangeStore
from models import ImageConfig, ModelCard
from models.bands import OTHER_BANDS, ForOtherBands
from models.formats.remote import as_path
from models.formats.weights import Weights
from models.limits import MAX_HEADS, MAX_SIDE
from models.segmenter import SegmenterConfig
from training.data import show
from training.statistics import StatisticsOptions, choose_card
from util import misc
from util.errors import UsageError
from util.given_data import Data
from util.launch import DeviceOptions
from util.options import option, redefault
from util.outputs import OutputFiles, OutputOptions, is_inside
from util.plugins import PluginOptions


def files_of(manifest: Manifest) -> Iterator[str]:
    """Every file that holds one of its images or masks."""
    for store in manifest.stores:
        store = store.files if isinstance(store, BandStore) else store
        if isinstance(store, FileStore):
            yield from map(store.name, range(len(store.names)))
        elif isinstance(store, RangeStore):
            yield from (str(container.file) for container in store.containers)
        elif isinstance(store, ArrayStore):
            yield str(store.stored.file)
    yield from arrow.path_list(manifest.column("mask").drop_null())


@dataclass(frozen=True)
class UnreadableFilesOptions:
    max_unreadable: float = redefault(DataOptions, "max_unreadable", DataOptions.max_unreadable)

    def check_unreadable(self, unreadable: list[str], total: int, where: object) -> None:
        if len(unreadable) > math.ceil(self.max_unreadable * total):
            raise UsageError(
                f"{len(unreadable)} of the {total} images in {where} cannot be read, which is more than "
                f"--max_unreadable {self.max_unreadable}. One of them: {unreadable[0]}. `check-data` lists them all"
            )


@dataclass(frozen=True)
class CheckpointOptions(OutputOptions, PluginOptions):
    command: ClassVar[str]

    checkpoint: str = option("", "a file, a run's folder, a URL or a Hub name", required=True)
    output: str = option("", "where the result goes", required=True)
    weights: str | None = option(None, "another entry of the checkpoint: model_ema, or G in place of G_ema")
    num_heads: int | None = option(None, "for original weights of an unpublished size", low=1, high=MAX_HEADS)
    decoder_num_heads: int | None = option(None, "likewise", low=1, high=MAX_HEADS)
    mean: tuple[float, ...] = option((), "for normalising, with weights that do not store it")
    std: tuple[float, ...] = option((), "goes with --mean", above=0)

    def output_files(self, *inputs: object) -> OutputFiles:
        without_entry = re.sub(r"#[\w.]+$", "", self.checkpoint)
        return OutputFiles(self.command, self.overwrite, (self.checkpoint, without_entry, *inputs))

    def load_model(self, **overrides: Any) -> Any:
        given = {name: getattr(self, name) for name in ("weights", "num_heads", "decoder_num_heads", "mean", "std")}
        overrides = given | overrides
        with misc.master_first():
            model = models.load(self.checkpoint, **{name: value for name, value in overrides.items() if value})
        misc.say(f"weights: {getattr(model, 'source', self.checkpoint)}")
        return model


@dataclass(frozen=True)
class InferenceOptions(CheckpointOptions, ReadingOptions, DeviceOptions):
    suffix: ClassVar[str]  # of the output
    _fits_weights: ClassVar[bool] = False  # to other bands, which no trained head would survive
    _writes_masks: ClassVar[bool] = False  # into a folder, if the checkpoint turns out to be a segmenter's

    input: Data = option("", "an image, a folder, a CSV file, an array or tar shards", required=True)
    input_size: tuple[int, ...] = option((), "unset: the checkpoint's", low=1, high=MAX_SIDE)
    batch_size: int = option(64, "images on each device at a time", low=1, high=2**20)
    full_precision: bool | None = option(
        None, "read images as floats, not as bytes; unset: as the checkpoint's run did"
    )
    precision: Any = redefault(DeviceOptions, "precision", "fp32")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._writes_masks:
            self._check_suffix()

    def _check_suffix(self) -> None:
        if self.output and Path(self.output).suffix.lower() != self.suffix:  # a call from Python needs none
            raise UsageError(f"--output must end in {self.suffix}, and is {self.output}")

    def open(self) -> tuple[Any, ImageSet]:
        """The model on its device, and the images. Refuses an output that must not be written."""
        # --mean may be for other bands than the model's, and one number suits any.
        any_bands = {"mean": self.mean[:1], "std": self.std[:1]} if self._fits_weights else {}
        model = self.load_model(input_size=self.input_size, **any_bands)
        if not isinstance(model.config, ImageConfig):
            raise UsageError(f"{self.checkpoint} is a BigGAN, which takes no images: use `sample`")
        given = {name: values for name in any_bands if len(values := getattr(self, name)) > 1}
        if is_for_own_bands := all(len(values) == model.config.in_chans for values in given.values()):
            model.card = replace(model.card, **given)
        images = misc.on_master(lambda: self._images(model.config.in_chans, model.card))
        has_own_bands = (images.channels, images.bands) == (model.config.in_chans, model.card.bands)
        if self._fits_weights and not (has_own_bands and is_for_own_bands):
            model = self._for_other_bands(model, images)
        if self.output and not (self._writes_masks and isinstance(model.config, SegmenterConfig)):
            self._check_suffix()
            misc.on_master(lambda: self.check_outputs([as_path(self.output)], images))
        return model.to(misc.backend().device), normalised_if_float(images, model.card.mean, model.card.std)

    def _images(self, channels: int, card: ModelCard) -> ImageSet:
        deep = card.full_precision if self.full_precision is None else self.full_precision
        purpose = Purpose(channels=channels, full_precision=deep, card=card, bands_of=card)
        if self._fits_weights:
            own = replace(purpose, full_precision=self.full_precision, may_change_channels=True)
            images, account = open_images(self.input, self, own)
        if not self._fits_weights or (images.channels, images.bands) == (channels, card.bands):
            images, account = open_images(self.input, self, purpose)
            if deep:
                check_scale(images, card.mean, card.std, self.checkpoint)
        show(replace(account, flags={}))
        return images

    def _for_other_bands(self, model: Any, images: ImageSet) -> Any:
        """As a run on these images would begin."""
        given = StatisticsOptions(self.mean, self.std, self.full_precision)
        card = choose_card(given, images, Weights(model.config, {}, model.card, model.source), is_fixed=False)
        if (card.mean, card.std) != (model.card.mean, model.card.std) and not self.mean:
            mean, std = (" ".join(f"{value:.4g}" for value in values) for values in (card.mean, card.std))
            misc.say(f"statistics: measured on the input. To treat other images alike, give --mean {mean} --std {std}")
        if images.channels != model.config.in_chans:
            misc.say(OTHER_BANDS.format(model.source, model.config.in_chans, images.channels))
            model = ForOtherBands(model, card)
        model.card = card
        return model

    def check_outputs(self, files: list[UPath], images: ImageSet) -> None:
        self.output_files(self.input).check(files, files_of(images.manifest))
        if files[0].suffix.lower() not in (".csv", ".npz") and is_inside(files[0], self.input):
            raise UsageError(f"--output {self.output} is inside the input, and would be taken for data: choose another")

    def write(self, writer: Callable[[Path], None], what: str = "") -> None:
        """Has the master make the output with `writer`, which takes a local path."""
        if self.output:
            misc.on_master(lambda: self.output_files().write(as_path(self.output), writer))
            misc.say(f"wrote {what and f'{what} to '}{self.output}")


@dataclass(frozen=True)
class EveryImageOptions(UnreadableFilesOptions, InferenceOptions):
    """Of the tools that give a row for each image."""
