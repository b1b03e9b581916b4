from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from data_pipeline.audit import audit, contact_sheet
from data_pipeline.image_set import Splits
from data_pipeline.opening import open_splits
from data_pipeline.options import MaskOptions, SourceOptions
from data_pipeline.purpose import DoubtfulLabels, NoMasks, Purpose
from data_pipeline.readers.exported import write_manifest
from evaluation.pictures import legible
from models.formats.remote import as_path
from tools.inputs import files_of
from training.labels import with_targets
from training.summary import labels_line
from training.tasks import TASKS
from util import misc
from util.config import parse_options
from util.errors import UsageError
from util.files import write_picture
from util.options import option
from util.outputs import OutputFiles, OutputOptions, is_inside
from util.plugins import PluginOptions


@dataclass(frozen=True)
class CheckDataOptions(OutputOptions, MaskOptions, SourceOptions, PluginOptions):
    """Read every image, and report classes, counts, sizes, channel statistics and problems."""

    example = "check-data --data_path photos"
    main_options = "data_path task images table label_column output manifest strict"

    output: str = option("contact_sheet.png", "where the contact sheet goes")
    manifest: str | None = option(None, "also write the images, as they were read, to this CSV file for --data_path")
    strict: bool = option(False, "exit with status 2 if there is a problem")
    task: str | None = option(None, "the kind of label; unset: masks if there are any, or single", registry=TASKS)

    def __post_init__(self) -> None:
        if not self.output.lower().endswith((".png", ".jpg")):
            raise UsageError(f"--output must end in .png or .jpg, and is {self.output}")
        if self.manifest and not self.manifest.lower().endswith(".csv"):
            raise UsageError(f"--manifest must end in .csv, and is {self.manifest}")
        if self.manifest and self.is_in_the_data(self.manifest) and as_path(self.manifest).exists():
            raise UsageError(f"--manifest would replace {self.manifest}, which is part of the data: choose another")
        if self.task and self.ignore_index is not None:
            raise UsageError(f"--ignore_index is for masks, and --task {self.task} has none: leave out one of them")

    def is_in_the_data(self, file: str) -> bool:
        return any(is_inside(as_path(file), path) for path in (self.data_path, self.val_data) if path)


def _open(options: CheckDataOptions) -> Splits:
    """As a run would. Labels other than classes are summed up in a note."""
    purpose = Purpose("classes", options.in_chans, full_precision=None, is_task_named=options.task is not None)
    if options.task:
        splits = open_splits(options, replace(purpose, labels=TASKS[options.task].label_kind))
        if TASKS[options.task].label_kind != "classes":
            checked = with_targets(splits.only_labelled(), options.task, None, may_lack=False)
            splits.account.note(labels_line(checked).strip())
        return splits
    if options.data_path or options.ignore_index is not None:
        try:
            return open_splits(options, replace(purpose, labels="masks"))
        except NoMasks:
            if options.ignore_index is not None:
                raise
    try:
        return open_splits(options, purpose)
    except DoubtfulLabels:  # the images may be meant for pretraining
        return open_splits(options, replace(purpose, labels="optional"))


def run(options: CheckDataOptions) -> dict[str, Any]:
    splits = _open(options)
    manifest, sheet = splits.train.manifest, as_path(options.output)
    outputs = OutputFiles("check-data", options.overwrite, (options.data_path, options.val_data))
    if not options.is_in_the_data(options.output):
        outputs.check([sheet], files_of(manifest))
    if options.manifest:
        outputs.check([table := as_path(options.manifest)], flag="--manifest")
        entries = np.concatenate([images.entries for images in (splits.train, splits.val) if images])
        outputs.write(table, lambda file: write_manifest(file, manifest, entries, len(splits.train)))
    findings = audit(splits)
    misc.say(findings.report())
    if options.is_in_the_data(options.output):
        misc.say("no contact sheet, since it would become part of the data: give an --output elsewhere")
    else:
        outputs.write(sheet, partial(write_picture, picture=contact_sheet(splits, lettering=legible)))
        misc.say(f"contact sheet: {options.output}")
    if problems := findings.mask_problems:
        raise UsageError(f"no run takes {splits.description}, for {len(problems):,} mask(s): {problems[0]}")
    if options.strict and findings.problems:
        raise UsageError(f"{splits.description} has {len(findings.problems)} problems")
    return findings.as_dict()


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    return run(parse_options(CheckDataOptions, argv))
