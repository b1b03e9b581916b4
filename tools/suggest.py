"""The `suggest` command."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from upath import UPath

from data_pipeline.audit import thumbnail
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.manifest import LabelInfo
from data_pipeline.options import DataOptions, SourceOptions
from data_pipeline.purpose import as_flags
from data_pipeline.readers.exported import manifest_columns
from evaluation.pictures import LINE, legible
from models.formats.remote import as_path
from recipes.few_labels.encoding import PoolEncoder
from recipes.few_labels.options import FewLabelsOptions, FitOptions
from recipes.few_labels.pool import make_pool, open_with_unlabelled
from recipes.few_labels.progress import Progress
from recipes.few_labels.search import ENCODING_SHARE, further_rows
from recipes.few_labels.starting import starting_features
from recipes.few_labels.suggestion import most_worth_labelling
from tools.inputs import files_of
from training.identity import identify, short_digest
from util import misc
from util.config import parse_options
from util.errors import UsageError
from util.files import write_csv, write_picture
from util.given_data import Data
from util.launch import launch
from util.options import option, plain_values, redefault
from util.outputs import OutputFiles, written_by_us
from util.storage import writing
from util.text import printable

PER_SHEET, _ACROSS, _SIDE, _MARGIN = 50, 10, 160, 6
_WAY_OUT = "give a folder, arrays or shards as --data_path"


@dataclass(frozen=True)
class SuggestOptions(FewLabelsOptions, SourceOptions):
    """Choose the images that are most worth labelling. Write a table to fill in, and numbered sheets of them."""

    example = "suggest --data_path photos --count 100 --output labels.csv"
    main_options = "data_path count output minutes task checkpoint public"

    data_path: Data | None = option(None, "a folder, or a table with the labels so far", required=True)
    count: int = option(100, "images to choose", low=1, high=5000)
    output: str = option("", "a CSV file; the sheets go beside it", required=True)
    minutes: float = redefault(FewLabelsOptions, "minutes", 5.0)
    max_unreadable: float = redefault(DataOptions, "max_unreadable", DataOptions.max_unreadable)
    cache_dir: str | None = redefault(DataOptions, "cache_dir", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output and not self.output.lower().endswith(".csv"):
            raise UsageError(f"--output must end in .csv, and is {self.output}")

    def as_fit_options(self) -> FitOptions:
        shared = {each.name for each in fields(self)} & {each.name for each in fields(FitOptions)}
        return FitOptions(**{name: getattr(self, name) for name in shared})


def suggest(options: SuggestOptions) -> list[str]:
    """The chosen images' names, the most useful first."""
    began, searching = time.monotonic(), options.as_fit_options()
    opened = _without_folders_as_labels(open_with_unlabelled(searching))
    outputs = OutputFiles("suggest", options.overwrite, (options.data_path, options.val_data, *options.checkpoint))
    table = as_path(options.output) if options.output else None
    if table:
        outputs.check([table, *_sheet_files(table, options.count)], files_of(opened.train.manifest))
        _columns(table, opened, opened.train.entries[:0])  # which refuses images that it cannot name
    pool = make_pool(opened, searching, needs_labels=False)
    if len(pool) - len(pool.labels) < options.count:
        raise UsageError(
            f"--count is {options.count:,}, and {opened.description} has {len(pool) - len(pool.labels):,} different "
            "images without a label: lower it, or add images"
        )

    name = short_digest([plain_values(options), identify(searching, opened, has_labels=True)])
    progress = Progress(searching.cache_path / "suggest" / name, options.minutes, began)
    progress.say(
        f"{len(pool):,} images, {len(pool.labels):,} of them labelled. This takes up to {options.minutes:g} minutes"
    )
    features = starting_features(PoolEncoder(pool, searching), progress, ENCODING_SHARE, least=2 * options.count)
    features = features.reweighted() if features.labels.is_scored.any() else features
    if len(more := further_rows(features, progress, wants_unlabelled=True)):
        features = features.extended(more, progress)
    count = min(options.count, len(features.rows) - len(features.labels))  # some may be unreadable
    chosen = features.rows[most_worth_labelling(features.space(), features.labels, count, options.seed)]
    shutil.rmtree(progress.folder, ignore_errors=True)
    for why in list(features.encoder.unreadable)[:10]:
        misc.warn(printable(f"{why}. It is not suggested"))
    images = opened.train.subset(np.searchsorted(opened.train.entries, pool.images.entries[chosen]))
    if table:
        _write(table, opened, images, outputs)
        looked_at = f"{len(features.rows):,} of the {len(pool):,} images"
        misc.say(printable(f"chose {len(images):,} from {looked_at}. They are the first rows of {options.output}"))
        sheet, command = _sheet_files(table, count)[0], f"fit {as_flags(data_path=options.output)}"
        misc.say(printable(f"Look at {sheet}, fill in their labels, and run `{command}`"))
    return list(map(images.name, range(len(images))))


def _without_folders_as_labels(opened: Splits) -> Splits:
    """Who asks what to label, of images that all lie in subfolders, has not sorted them by class."""
    manifest = opened.train.manifest
    if not opened.has_classes or opened.account.unlabelled or "{label}" not in opened.account.flags.get("images", ""):
        return opened
    misc.say("every image lies in a subfolder, so the folders' names are not taken for labels")
    opened.account.flags.pop("images")
    manifest = replace(manifest, labels=LabelInfo())
    return replace(opened.map(lambda images: replace(images, labels=None, manifest=manifest)), class_names=())


def _columns(table: UPath, opened: Splits, chosen: np.ndarray) -> dict[str, list[Any]]:
    """The chosen images, then those with labels, and then all others."""
    others, labelled = opened.train.entries, opened.only_labelled().train.entries
    entries = np.r_[chosen, labelled, others, opened.val.entries if opened.val else chosen]
    entries = entries[np.sort(np.unique(entries, return_index=True)[1])]
    home = Path(str(table.parent)) if not table.protocol else Path("/dev/null")  # from a bucket, paths are absolute
    columns = manifest_columns(home, opened.train.manifest, entries, len(others), _WAY_OUT)
    if opened.val is None:
        del columns["split"]
    headings = opened.train.manifest.labels.headings
    blank = {} if headings else {"label": [None] * len(entries)}
    return {"path": columns["path"], **blank, **columns}


def _sheet_files(table: UPath, count: int) -> list[UPath]:
    return [table.parent / f"{table.stem}-sheet-{number + 1}.png" for number in range(-(-count // PER_SHEET))]


def _write(table: UPath, opened: Splits, images: ImageSet, outputs: OutputFiles) -> None:
    columns, files = _columns(table, opened, images.entries), _sheet_files(table, len(images))
    with writing(table):
        outputs.write(table, partial(write_csv, rows=[list(columns), *zip(*columns.values(), strict=True)]))
        for number, file in enumerate(files):
            rows = range(number * PER_SHEET, min((number + 1) * PER_SHEET, len(images)))
            outputs.write(file, partial(write_picture, picture=_sheet(images, rows, table.name)))
    if not table.protocol:  # an earlier, longer list's sheets would pass for this one's
        for name, command in written_by_us(str(table.parent)).items():
            if command == "suggest" and name.startswith(f"{table.stem}-sheet-") and table.parent / name not in files:
                (table.parent / name).unlink()


def _sheet(images: ImageSet, indices: range, table: str) -> Image.Image:
    """An image's number is its row in a spreadsheet, in which the header is row 1."""
    width, height = _SIDE + _MARGIN, _SIDE + 3 * LINE
    size = _MARGIN + width * _ACROSS, 2 * LINE + height * -(-len(indices) // _ACROSS)
    pen, large = ImageDraw.Draw(sheet := Image.new("RGB", size, "white")), ImageFont.load_default(LINE + 2)
    title, font = legible(f"Each number is the image's row in {table}, whose header is row 1.")
    pen.text((_MARGIN, _MARGIN), title, fill="black", font=font)
    for place, index in enumerate(indices):
        left, top = _MARGIN + place % _ACROSS * width, 2 * LINE + place // _ACROSS * height
        sheet.paste(thumbnail(images, index, _SIDE), (left, top))
        pen.text((left, top + _SIDE), str(index + 2), fill="black", font=large)
        name, font = legible(Path(images.name(index)).name)
        while font.getlength(name) > _SIDE - 40:
            name = f"...{name[-40:][4:]}"
        pen.text((left + 40, top + _SIDE + 3), name, fill="grey", font=font)
    return sheet


def main(argv: Sequence[object] | None = None) -> list[str]:
    return launch(suggest, parse_options(SuggestOptions, argv))
