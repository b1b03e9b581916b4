"""`--val_data`: held-out images that were opened apart from the training images."""

from dataclasses import replace

from data_pipeline.image_set import Splits
from data_pipeline.normalisation import measure_statistics, misfit
from data_pipeline.options import SourceOptions
from data_pipeline.sources.groups import divided_groups
from data_pipeline.sources.labels import Part, join
from data_pipeline.sources.raw import joined
from data_pipeline.sources.request import Request
from util.given_data import is_given
from util.errors import UsageError

_OTHER_SCALE = 3  # as `misfit` counts


def refuse_two_held_out_sets(options: SourceOptions) -> None:
    if options.val_data and getattr(options, "hold_out", False):
        raise UsageError("--hold_out and --val_data both choose the held-out images: give one of them")


def with_val_data(splits: Splits, other: Splits, request: Request) -> Splits:
    """`other` was opened for scoring. Its labels come to mean what the training labels do."""
    val, raw, notes = other.held_out, splits.raw_labels, [*splits.notes, *other.notes]
    if splits.val is not None:
        notes.append(f"{other.description} is held out, in place of the split that {splits.description} has")
    if val.is_deep and misfit(measure_statistics(val, 64), *measure_statistics(splits.train, 64)) > _OTHER_SCALE:
        notes.append(f"the values of {other.description} seem to be on another scale than the training images'")
    if splits.groups is not None and other.groups is not None:
        notes += divided_groups(splits.groups, other.groups)
    if raw is not None and other.raw_labels is not None and val.labels is not None:
        raw, val.labels = joined(raw, other.raw_labels), val.labels + len(raw)
    elif splits.class_names and other.class_names:
        training = Part(splits.train, splits.class_names, splits.description)
        join([training, Part(val, _classes(other, splits), other.description)], splits.description, notes, request)
    else:
        val.labels = None
    return replace(splits, val=val, raw_labels=raw, notes=list(dict.fromkeys(notes)))


def _classes(val: Splits, train: Splits) -> tuple[str, ...]:
    """A Dataset that only numbers its classes has those of the training Dataset."""
    numbered = {str(number): name for number, name in enumerate(train.class_names)}
    are_datasets = is_given(val.description) and is_given(train.description)
    if are_datasets and numbered.keys() >= set(val.class_names) and not any(map(str.isdigit, train.class_names)):
        return tuple(numbered[name] for name in val.class_names)
    return val.class_names
