"""The mean and deviation that a run normalises its images by, and the precision at which it reads them."""

from dataclasses import dataclass, replace

from data_pipeline.decoding.rasters import BYTES
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.normalisation import (
    GROSS_MISFIT,
    Statistics,
    check_scale,
    measure_statistics,
    misfit,
    normalised_if_float,
)
from models.card import IMAGENET_MEAN, IMAGENET_STD, ModelCard
from models.formats.weights import Weights
from training.options import RunOptions
from util import misc
from util.errors import UsageError
from util.options import option

GOOD_FIT = 2  # as `misfit` counts
_VAL_DATA_SCALE = 10  # as `check_scale` counts; 12 bits beside 16 differ by 16


@dataclass(frozen=True)
class StatisticsOptions:
    mean: tuple[float, ...] = option(
        (), "for normalising; unset: the checkpoint's, ImageNet's for 8-bit RGB, or measured"
    )
    std: tuple[float, ...] = option((), "goes with --mean", above=0)
    full_precision: bool | None = option(
        None, "read images as floats, not as bytes; unset: if the data has more than 8 bits"
    )


def precision_to_read(options: RunOptions, weights: Weights | None, is_fixed: bool) -> bool | None:
    """`is_fixed` where the weights are resumed or scored, and so must see images as they always have."""
    if not isinstance(options, StatisticsOptions):
        return False
    if weights and is_fixed and (options.full_precision is None or (weights.card.full_precision and not options.eval)):
        return weights.card.full_precision
    return options.full_precision


def with_statistics(splits: Splits, options: RunOptions, weights: Weights | None, is_fixed: bool) -> Splits:
    """Sets `Splits.card`, and normalises by it the images that are read as floats."""
    if not isinstance(options, StatisticsOptions):
        return splits
    if weights and is_fixed and (needed := weights.config.in_chans) != splits.train.channels:
        raise UsageError(f"the options contradict {weights.source}: in_chans is {needed} there, not {options.in_chans}")
    card = choose_card(options, splits.train, weights, is_fixed)
    if card.full_precision and (held := splits.val) and held is not splits.train and not is_fixed:
        limit = _VAL_DATA_SCALE if options.val_data else 100
        misc.on_master(lambda: check_scale(held, *measure_statistics(splits.train, 64), "the training images", limit))
    train = normalised_if_float(splits.train, card.mean, card.std)
    val = None if splits.val is None else normalised_if_float(splits.val, card.mean, card.std)
    return replace(splits, train=train, val=val, card=card, stored_val=splits.val)


def choose_card(options: StatisticsOptions, images: ImageSet, weights: Weights | None, is_fixed: bool) -> ModelCard:
    if weights and weights.config.in_chans != images.channels:  # its statistics are those of other bands
        mean, std = _given(options, images.channels) or _measured(images)
        weights = replace(weights, card=replace(weights.card, mean=mean, std=std))
    card = _with_statistics_of(options, images, weights, is_fixed)
    return replace(card, bands=images.bands, stored_bands=images.stored_bands)


def _with_statistics_of(
    options: StatisticsOptions, images: ImageSet, weights: Weights | None, is_fixed: bool
) -> ModelCard:
    given = _given(options, images.channels)
    is_high_bit_depth = images.is_high_bit_depth and images.store.depth != BYTES  # bytes may be read as floats too
    if weights is None:
        if given is None:
            is_photographs = images.channels == 3 and not (is_high_bit_depth or options.full_precision or images.bands)
            return ModelCard(
                *((IMAGENET_MEAN, IMAGENET_STD) if is_photographs else _measured(images)),
                full_precision=is_high_bit_depth,
            )
        card, source = ModelCard(*given, full_precision=is_high_bit_depth), "--mean and --std"
    else:
        card, source = weights.card, weights.source
        # Bytes have one scale, and floats have any.
        may_change = not is_fixed and (images.is_high_bit_depth or card.full_precision)
        if given and given != (card.mean, card.std) and not may_change:
            raise UsageError(f"--mean and --std contradict {weights.source}, which has {card.mean} and {card.std}")
        if given:
            card, source = replace(card, mean=given[0], std=given[1]), "--mean and --std"
        elif may_change and (is_high_bit_depth or card.full_precision):
            mean, std = measured = _measured(images)
            if misfit(measured, card.mean, card.std) > (
                GROSS_MISFIT if is_high_bit_depth == card.full_precision else GOOD_FIT
            ):
                misc.say(f"statistics: measured anew, since those of {source} are for values on another scale")
                card = replace(card, mean=mean, std=std)
        card = replace(card, full_precision=card.full_precision if is_fixed else is_high_bit_depth)
    if is_high_bit_depth or card.full_precision:
        misc.on_master(lambda: check_scale(images, card.mean, card.std, source))
    return card


def _given(options: StatisticsOptions, channels: int) -> tuple[Statistics, Statistics] | None:
    if bool(options.mean) != bool(options.std) or {len(options.mean), len(options.std)} - {0, 1, channels}:
        raise UsageError(f"--mean and --std go together, each with one value or one for each of {channels} channels")
    mean, std = (values * channels if len(values) == 1 else values for values in (options.mean, options.std))
    return (mean, std) if mean else None


def _measured(images: ImageSet) -> tuple[Statistics, Statistics]:
    return misc.on_master(lambda: measure_statistics(images))
