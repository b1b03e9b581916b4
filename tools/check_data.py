from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from data_pipeline.audit import audit, contact_sheet
from data_pipeline.image_set import Splits
from data_pipeline.options import SourceOptions
from data_pipeline.segmentation.opening import MaskOptions, find_masked
from data_pipeline.segmentation.pairing import NoMasks
from data_pipeline.segmentation.shares import class_shares
from data_pipeline.splits import find_splits
from evaluation.pictures import legible
from training.labels import with_targets
from training.opening import labels_line
from training.tasks import TASKS
from util.config import parse_options
from util.errors import UsageError
from util.files import write_picture
from util.options import option
from util.plugins import PluginOptions


@dataclass(frozen=True)
class CheckDataOptions(MaskOptions, SourceOptions, PluginOptions):
    """Read every image, and report classes, counts, sizes, channel statistics and problems."""

    output: str = option("contact_sheet.png", "where the contact sheet goes")
    strict: bool = option(False, "exit with status 2 if there is a problem")
    task: str | None = option(None, "the kind of label; unset: masks if there are any, or single", registry=TASKS)


def _open(options: CheckDataOptions) -> Splits:
    """Labels other than classes are checked as a run would, and summed up in a note."""
    if options.task is None and (options.data_path or options.ignore_index is not None):
        try:
            return find_masked(options, options.ignore_index, options.in_chans, full_precision=None)
        except NoMasks:
            if options.ignore_index is not None:
                raise
    if options.task is None or TASKS[options.task].reads_classes:
        return find_splits(options, options.in_chans, full_precision=None)
    splits = find_splits(options, options.in_chans, labels="raw", full_precision=None)
    checked = with_targets(replace(splits, val=splits.val or splits.train), options.task, None, may_lack=False)
    splits.train.labels = (splits.val or splits.train).labels = None
    return replace(splits, notes=[*splits.notes, labels_line(checked).strip()])


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    options = parse_options(CheckDataOptions, argv)
    if not options.output.lower().endswith((".png", ".jpg")):
        raise UsageError(f"--output must end in .png or .jpg, and is {options.output}")
    splits = _open(options)
    masks, shares = splits.masks, class_shares(splits) if splits.masks else {}
    if masks:  # their labels are rows of masks, which nobody wants counted
        splits.train.labels = (splits.val or splits.train).labels = None
        splits = replace(splits, class_names=())
    findings = replace(audit(splits), mask_problems=masks.problems if masks else [], pixel_shares=shares)
    print(findings.report())
    output = Path(options.output).resolve()
    if options.data_path and output.is_relative_to(Path(str(options.data_path)).resolve()):
        print("no contact sheet, since it would become part of the data: give an --output elsewhere")
    else:
        write_picture(output, contact_sheet(splits, lettering=legible))
        print(f"contact sheet: {options.output}")
    if masks and masks.problems:
        raise UsageError(f"no run takes {splits.description}, for {len(masks.problems):,} mask(s): {masks.problems[0]}")
    if options.strict and findings.problems:
        raise UsageError(f"{splits.description} has {len(findings.problems)} problems")
    return findings.as_dict()
