from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from data_pipeline.sources import open_inputs
from evaluation.scores import Scorer
from util import misc
from util.config import parse_options
from util.files import to_json
from util.launch import DeviceOptions, launch
from util.options import option


@dataclass(frozen=True)
class FidOptions(DeviceOptions):
    """Score generated images against real ones, and print the record as JSON."""

    real: str = option("", "a folder, CSV file, array or tar shards; every image under it counts", required=True)
    fake: str = option("", "likewise, such as what `sample` wrote", required=True)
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


def score(options: FidOptions) -> dict[str, Any]:
    opened = partial(open_inputs, channels=None, ignore_exif=options.ignore_exif)
    real, fake = misc.on_master(lambda: (opened(options.real), opened(options.fake)))
    with misc.master_first():  # one download for each host
        scorer = Scorer(
            options.extractor,
            real,
            real_split=options.real,
            device=misc.backend().device,
            weights=options.extractor_weights,
            max_real=options.max_real,
            size=(options.size, options.size) if options.size else None,
            batch_size=options.batch_size,
            seed=options.seed,
            on_all_ranks=True,
        )
    record = scorer.record(len(fake), fake.subset)
    for caution in record["warnings"]:
        misc.warn(caution)
    misc.say(to_json(record, indent=2).rstrip())
    return record


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    return launch(score, parse_options(FidOptions, argv))
