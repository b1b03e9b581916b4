"""Which class each value of a set's masks is. That is decided once for the set, since one file may fit several ways."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from data_pipeline.names import some
from data_pipeline.segmentation.legend import Legend
from data_pipeline.segmentation.stored import MAX_CLASSES, UNLABELLED, WHITE, Colour, Shade
from util.errors import UsageError

_USUAL_IGNORE_INDEX = 255


@dataclass(frozen=True)
class Coding:
    legend: Legend
    ignore_index: int | None = None
    by_colour: bool = False
    is_two_level: bool = False  # black is class 0, and white class 1
    ignores_value: bool = False  # by colour, `ignore_index` is a grey level that masks hold, and not a class's number

    @cached_property
    def _numbers(self) -> dict[Colour | None, int]:
        return {colour: number for number, colour in enumerate(self.legend.colours) if colour}

    def class_of(self, shade: Shade) -> int | None:
        """A class number, or `UNLABELLED`, or None for a value that is neither."""
        number = self._numbers.get(shade.colour) if self.by_colour else shade.number
        if (
            self.ignore_index is not None
            and (shade.number if number is None or self.ignores_value else number) == self.ignore_index
        ):
            return UNLABELLED
        if self.is_two_level and _is_white(shade):
            return 1
        return number if number is not None and 0 <= number < len(self.legend.names) else None

    def why_not(self, strays: list[Shade]) -> str:
        """The end of "this mask has…"."""
        source, count = self.legend.source, len(self.legend.names)
        if self.by_colour or any(shade.number is None for shade in strays):
            colours = some(" ".join(map(str, shade.colour or (shade.number,))) for shade in strays)
            lack = f"{source} does not list" if self.by_colour else "no classes.txt lists"
            return f'the colour(s) {colours}, which {lack} as "name R G B". A mask has no smoothed edges'
        way_out = f"If {strays[0]} marks unlabelled pixels, give --ignore_index {strays[0]}"
        return (
            f"the value(s) {some(strays)}, and the classes{source and f' of {source}'} are 0 to {count - 1}. {way_out}"
        )

    def fitted(self) -> dict[str, Any]:
        """What a checkpoint keeps, beside the names."""
        colours = [each and list(each) for each in self.legend.colours]
        return {"ignore_index": self.ignore_index, "ignores_value": self.ignores_value, "colours": colours}


def stored_legend(names: tuple[str, ...], fitted: dict[str, Any], source: str) -> Legend:
    return Legend(names, tuple(each and tuple(each) for each in fitted.get("colours", ())), source)


def choose_coding(
    masks: dict[frozenset[Shade], str],
    legend: Legend | None,
    ignore_index: int | None,
    lenient: bool,
    ignores_value: bool,
    no_data: Collection[float | None] = (),
) -> Coding:
    """`masks` has each combination of shades that a mask holds, with the name of one such mask.

    `no_data` are the values that masks hold too, but that their tags leave out.
    """
    shades = frozenset().union(*masks)
    if legend and _are_colours(shades, legend, ignore_index):
        is_voc = any(s.is_index and s.number == _USUAL_IGNORE_INDEX and s.colour not in legend.colours for s in shades)
        greys = {*no_data, *(shade.number for shade in shades if not shade.is_index)} - {None}
        is_a_line = ignore_index in range(len(legend.names)) and (ignore_index,) * 3 in legend.colours
        ignores_value = ignores_value or (ignore_index in greys and not is_a_line)
        ignore_index = _USUAL_IGNORE_INDEX if ignore_index is None and is_voc else ignore_index
        return Coding(legend, ignore_index, by_colour=True, ignores_value=ignores_value)
    if not lenient:
        _refuse_shuffled_palettes(masks)
    labelled = [shade for shade in shades if shade.number not in (None, ignore_index)]
    if legend is None or len(legend.names) == 2:
        if all(shade.number == 0 or _is_white(shade) for shade in labelled) and any(map(_is_white, labelled)):
            return Coding(legend or Legend(("0", "1")), ignore_index, is_two_level=True)
        if ignore_index is None:
            _refuse_two_whites(masks)
    numbers = {shade.number for shade in labelled if shade.number is not None}
    classes = len(legend.names) if legend else max(numbers, default=0)
    if ignore_index is None and _USUAL_IGNORE_INDEX in numbers and classes <= _USUAL_IGNORE_INDEX:
        numbers.remove(ignore_index := _USUAL_IGNORE_INDEX)
        is_coloured = any(shade.number is None for shade in shades)  # which is refused by file
        if not (legend or lenient or is_coloured) and max(numbers, default=0) >= 16 * len(numbers) > 0:
            raise UsageError(
                f"the masks hold {some(sorted(numbers), 12)} and 255, which look like grey levels. If so, list them "
                'in classes.txt as "name V V V". If 255 marks unlabelled pixels, give --ignore_index 255'
            )
    highest = max((number for number in numbers if 0 <= number < MAX_CLASSES), default=0)
    return Coding(legend or Legend(tuple(map(str, range(highest + 1)))), ignore_index)


def _is_white(shade: Shade) -> bool:
    return shade.number in (255, 65535) or (shade.number == 1 and shade.colour == WHITE)


def _are_colours(shades: Collection[Shade], legend: Legend, ignore_index: int | None) -> bool:
    """Otherwise the masks hold numbers, and the legend's colours are only for pictures."""
    if not legend.colours:
        return False
    listed = [shade for shade in shades if shade.colour in legend.colours]
    unlisted = [s for s in shades if s not in listed and s.number not in (ignore_index, _USUAL_IGNORE_INDEX)]
    has_listed_hue = any(shade.colour and len(set(shade.colour)) > 1 for shade in listed)
    are_numbers = all(shade.number is not None and shade.number < len(legend.names) for shade in listed)
    return any(shade.number is None for shade in shades) or has_listed_hue or not (unlisted or are_numbers)


def _refuse_shuffled_palettes(masks: dict[frozenset[Shade], str]) -> None:
    """A program that shrinks pictures gives each file a palette of its own, whose numbers mean nothing."""
    entries = {shade: name for shades, name in masks.items() for shade in shades if shade.is_index}
    if len({shade.number for shade in entries}) == len(entries):
        return
    first_of: dict[Colour | None, Shade] = {}
    for shade in entries:
        if entries[first := first_of.setdefault(shade.colour, shade)] != entries[shade]:
            raise UsageError(
                f"one colour is number {first} in the palette of {entries[first]}, and {shade} in {entries[shade]}. "
                'If colours are the classes, list them in classes.txt as "name R G B". Otherwise give --lenient_data'
            )


def _refuse_two_whites(masks: dict[frozenset[Shade], str]) -> None:
    by_numbers = {frozenset(shade.number for shade in shades) - {0}: name for shades, name in masks.items()}
    if by_numbers.keys() - {frozenset()} == {frozenset({1}), frozenset({255})}:
        raise UsageError(
            f"{by_numbers[frozenset({1})]} holds 1, and {by_numbers[frozenset({255})]} holds 255. If both are "
            "the second class, save them alike. If 255 marks unlabelled pixels, give --ignore_index 255"
        )
