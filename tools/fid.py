from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from data_pipeline.decoding.images import UnreadableImage
from data_pipeline.image_set import ImageSet
from data_pipeline.loading.ready import at_most
from data_pipeline.opening import open_images
from data_pipeline.options import ReadingOptions
from data_pipeline.purpose import Purpose
from evaluation.scores import Scorer
from tools.inputs import UnreadableFilesOptions
from util import misc
from util.config import parse_options
from util.errors import UsageError
from util.files import to_json
from util.given_data import Data
from util.launch import DeviceOptions, launch
from util.options import option, redefault


@dataclass(frozen=True)
class FidOptions(UnreadableFilesOptions, DeviceOptions):
    """Score generated images against real ones, and print the record as JSON."""

    example = "fid --real photos/train --fake samples.npz"
    main_options = "real fake extractor max_real size"

    real: Data = option("", "a folder, CSV file, array or tar shards; every image under it counts", required=True)
    fake: Data = option("", "likewise, such as what `sample` wrote", required=True)
    extractor: Literal["inception", "dinov2"] = option("inception", "only inception gives FID")
    extractor_weights: str | None = option(
        None, "a file, folder or URL, in place of the download", aliases=("weights",)
    )
    max_real: int | None = option(None, "use a seeded subset of the real images", low=2)
    size: int | None = option(
        None, "first crop and resize the real images to this side, as training does", low=1, high=4096
    )
    batch_size: int = option(32, "images on each device at a time", low=1, high=65_536)
    seed: int = option(0, "decides the subsets", low=0, below=2**64)
    ignore_exif: bool = option(False, "leave photographs as stored, not turned upright")
    frame: int | None = redefault(ReadingOptions, "frame", None)
    bands: tuple[int, ...] = option((), "which bands of both sets to score, in order, from 0; unset: all", low=0)


def _open(path: Data, options: FidOptions) -> tuple[ImageSet, list[str]]:
    """In 8 bits, which is what the extractors take, and with a note if the files hold more."""
    reading = ReadingOptions(ignore_exif=options.ignore_exif, frame=options.frame, bands=options.bands)
    stored, _ = open_images(path, reading, Purpose(full_precision=None))
    if not stored.is_high_bit_depth and stored.channels in (1, 3):
        return stored, []
    if stored.is_high_bit_depth:
        _require_full_range(stored, path)
    caution = f"{path} holds more than 8 bits a value, and is scored as reduced to 8 by the range of its type"
    return open_images(path, reading, Purpose())[0], [caution] if stored.is_high_bit_depth else []


def _require_full_range(images: ImageSet, path: Data) -> None:
    """Scanners put 12 bits into a 16-bit file, and in 8 bits their pictures would all be nearly black."""
    some, peaks = at_most(images, 64), []
    for index in range(len(some)):
        with suppress(UnreadableImage):
            peaks.append(float(some.read(index).max()))
    if peaks and max(peaks) < 1 / 4:
        raise UsageError(
            f"{path} uses only {max(peaks):.1%} of the range of its type, and would be scored as nearly black: "
            "scale both sets to 8 bits in the same way, and save them"
        )


def score(options: FidOptions) -> dict[str, Any]:
    real, real_cautions = misc.on_master(lambda: _open(options.real, options))
    fake, fake_cautions = misc.on_master(lambda: _open(options.fake, options))
    with misc.master_first():  # one download for each host
        scorer = Scorer(
            options.extractor,
            real,
            real_split=str(options.real),
            device=misc.backend().device,
            weights=options.extractor_weights,
            max_real=options.max_real,
            size=(options.size, options.size) if options.size else None,
            batch_size=options.batch_size,
            seed=options.seed,
            on_all_ranks=True,
        )
    record = scorer.record(len(fake), fake.subset)
    real_missing = len(scorer.real) - record["real_samples"]
    options.check_unreadable(record["left_out"][:real_missing], len(scorer.real), options.real)
    options.check_unreadable(record["left_out"][real_missing:], len(fake), options.fake)
    record["warnings"] += real_cautions + fake_cautions
    for caution in record["warnings"]:
        misc.warn(caution)
    misc.say(to_json(record, indent=2).rstrip())
    return record


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    return launch(score, parse_options(FidOptions, argv))
