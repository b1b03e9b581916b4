"""Which columns of a listing hold the labels, the splits and the groups."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from data_pipeline import arrow
from data_pipeline.decoding.images import SUFFIXES
from data_pipeline.labels.values import MISSING, class_name, flag_of, is_number
from data_pipeline.manifest import Column, LabelInfo, Listing, Manifest
from data_pipeline.names import LABEL_WORDS, group_key, some, split_named, words
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Account, DoubtfulLabels, Purpose, as_flags
from util.errors import UsageError, did_you_mean

GROUP_HEADING = "split_group"  # which needs no --group_column
_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "phase", "usage")
_LABEL_HEADINGS = (
    *LABEL_WORDS,
    *("class name", "classname", "label name", "class id", "classid", "label id", "category id"),
)
_NO_TARGET = {"id", "index", "idx", "fold", "kfold", "patient", "subject", "group", "unnamed"}


def matching(name: str | None, columns: Sequence[Column]) -> list[Column]:
    """Those with this heading, in any letter case, or else this number."""
    spellings = (
        lambda c: c.heading == name,
        lambda c: c.heading.casefold() == str(name).casefold(),
        lambda c: str(c.number) == name,
    )
    return next((found for is_it in spellings if name and (found := list(filter(is_it, columns)))), [])


def column_named(name: str, flag: str, columns: Sequence[Column], where: object) -> Column:
    if len(found := matching(name, columns)) > 1:
        raise UsageError(f'{where} has several columns headed "{name}". Give {flag} a number, from 1.')
    if not found:
        hint = did_you_mean(name, [column.heading for column in columns])
        known = f" Its columns are {some(columns, 20)}.{hint}" if columns else ""
        raise UsageError(f'{flag} is "{name}", but {where} has no such column.{known}')
    return found[0]


def _said(column: Column) -> str:
    return " ".join(words(column.heading))


def _headed(columns: Sequence[Column], headings: Sequence[str]) -> list[Column]:
    return [column for heading in headings for column in columns if _said(column) == heading]


def headed_as_labels(columns: Sequence[Column]) -> list[Column]:
    has_x = bool(_headed(columns, ["x"]))  # then y is a coordinate
    return [column for column in _headed(columns, _LABEL_HEADINGS) if not (has_x and _said(column) == "y")]


def split_column(columns: Sequence[Column], label_column: str | None) -> Column | None:
    labels = [*headed_as_labels(columns)[:1], *matching(label_column, columns)]
    by_content = [column for column in columns if column.sample and all(map(split_named, column.sample))]
    return next((column for column in _headed(columns, _SPLIT_HEADINGS) + by_content if column not in labels), None)


def splits_in(column: Column, place: Callable[[int], str]) -> pa.Array:
    splits = arrow.mapped(cells := column.load(), lambda name: split_named(name or ""))
    if splits.null_count:
        row = splits.to_pylist().index(None)
        raise UsageError(f'{place(row)}: the split is "{cells[row].as_py() or ""}". Use train, val or test.')
    return splits


def group_name(keys: Iterable[str], options: SourceOptions) -> str | None:
    """The key that --group_column names, or else one that is like a patient's and is not asked for as the label."""
    if options.group_column or options.ignore_groups:
        return options.group_column
    labels = {name.strip().casefold() for name in (options.label_column or options.label_key or "").split(",")}
    return group_key(key for key in keys if key.casefold() not in labels)


def group_columns(columns: Sequence[Column], options: SourceOptions) -> list[Column]:
    """One or none."""
    others = [column for column in columns if column not in matching(options.label_column, columns)]
    return matching(group_name((column.heading for column in others), options), columns)[:1]


def with_groups(
    listing: Listing, options: SourceOptions, purpose: Purpose, is_needed: bool, account: Account
) -> Listing:
    """Images that are only scored need none."""
    if not (found := group_columns(listing.columns, options)):
        if options.group_column and is_needed:
            column_named(options.group_column, "--group_column", listing.columns, listing.where)
        return listing
    others, groups = [column for column in listing.columns if column is not found[0]], found[0].load()
    if not options.group_column:
        has_no_labels = listing.labels is None and all(map(_is_row_id, others)) and found[0].heading != GROUP_HEADING
        if has_no_labels and (purpose.labels in ("classes", "sets", "values") or _said(found[0]) == "group"):
            return listing  # so those are its labels
        groups = arrow.mapped(groups, lambda text: None if (text or "") in MISSING else text)
        account.flags["group_column"] = found[0].heading
    elif is_needed and (is_missing := arrow.to_numpy(pc.is_in(groups.fill_null(""), arrow.texts(MISSING)))).any():
        where = listing.manifest.place(int(is_missing.argmax()))
        raise UsageError(f"{where}: the group is missing. Fill it in, or leave out --group_column")
    return replace(listing, manifest=listing.manifest.with_columns(group=groups), columns=others)


def require_learnt_columns(labels: LabelInfo, purpose: Purpose, asked: str | None) -> None:
    """Another column may have the same classes, such as 0 and 1. One that is just headed as the label may be any."""
    found, learnt = ({name.casefold() for name in names if name} for names in (labels.headings, purpose.learnt_columns))
    is_plain = any(" ".join(words(name)) in _LABEL_HEADINGS for name in found | learnt)
    if found and learnt and found.isdisjoint(learnt) and not (asked or is_plain):
        raise UsageError(
            f"{purpose.card_source} learnt {some(purpose.learnt_columns)}, and the labels here are {labels.source}. "
            f"If those mean the same, give {as_flags(label_column=','.join(labels.headings))}"
        )


def with_labels(
    listings: Sequence[Listing], options: SourceOptions, purpose: Purpose, account: Account
) -> list[Manifest]:
    """The first listing's columns decide, and the others' are matched to them."""
    first, manifests = listings[0], []
    wanted = _label_columns(first, options, purpose, account)
    source = (
        first.label_source if first.labels else f"column{'s' * bool(wanted[1:])} {some(wanted, 20)} of {first.where}"
    )
    info = LabelInfo(tuple(column.heading for column in wanted), source if wanted else "")
    if len(wanted) == 1:
        info = replace(info, classes=wanted[0].classes, keeps_empty_classes=wanted[0].keeps_empty_classes)
    for listing in listings:
        columns = wanted if listing is first else _counterparts(listing, first, wanted, options, purpose, account)
        for fault in filter(None, (column.fault() for column in columns[:1])):
            if not options.lenient_data:
                raise UsageError(fault)
            account.note(fault)
        cells = [_cells(column, info, listing, purpose, options.lenient_data) for column in columns]
        manifests.append(listing.manifest.with_labels(cells, info if cells or listing is first else LabelInfo()))
    return manifests


def _cells(column: Column, info: LabelInfo, listing: Listing, purpose: Purpose, as_written: bool) -> pa.Array:
    """Numbers that stand for classes become their names, or those that the training images have."""
    cells, names = column.load(), column.classes or (info.classes if info.keeps_empty_classes else ())
    if not column.numbers_classes or not (names or purpose.labels in ("classes", "optional")):
        return cells
    numbers = {
        text: class_name(text) for text in cells.unique().to_pylist() if text is not None and text not in MISSING
    }
    if not names:
        negative = {number for number in numbers.values() if number.startswith("-")}
        is_a_class = as_written or (purpose.card and "-1" in purpose.card.class_names)
        if negative != {"-1"} or set(numbers.values()) == {"-1", "1"} or is_a_class:
            return cells
        return arrow.mapped(cells, lambda text: None if numbers.get(text, "-1") == "-1" else text)
    if not all(re.fullmatch(r"-?\d+", number) for number in numbers.values()):
        return cells
    by_number: dict[str, str | None] = {"-1": None} | {str(number): name for number, name in enumerate(names)}
    if unknown := set(numbers.values()) - by_number.keys():
        raise UsageError(f"{listing.where} has the label {min(unknown)}, but {len(names):,} class names")
    return arrow.mapped(cells, lambda text: by_number[numbers.get(text, "-1")])


def _counterparts(
    listing: Listing, first: Listing, wanted: list[Column], options: SourceOptions, purpose: Purpose, account: Account
) -> list[Column]:
    """Kaggle's test.csv lacks the labels, and none of its other columns may stand in for them."""
    if not wanted:
        return []
    own = listing.columns if listing.labels is None else listing.labels
    if all(column.heading for column in wanted) and all(found := [matching(each.heading, own) for each in wanted]):
        return [columns[0] for columns in found]
    if listing.labels is None and first.labels is None:
        headings, known = ({column.heading.casefold() for column in each.columns} - {""} for each in (listing, first))
        if (headings and headings <= known) or not listing.columns:
            return []
        if not (headings and known) and len(listing.columns) == len(first.columns):
            return [listing.columns[first.columns.index(column)] for column in wanted]
    chosen = _label_columns(listing, options, purpose, account)
    is_renamed = wanted[1:] and all(column.heading for column in (*wanted, *chosen))
    if chosen and (len(chosen) != len(wanted) or is_renamed):
        raise UsageError(f"the labels of {listing.where} have other columns than those of {first.where}")
    return chosen


def _label_columns(listing: Listing, options: SourceOptions, purpose: Purpose, account: Account) -> list[Column]:
    if listing.labels is not None:
        return list(listing.labels)
    learnt = [column for name in purpose.learnt_columns for column in matching(name, listing.columns)[:1]]
    if text := options.label_column:  # one heading, which may have a comma, or else several
        account.used_options.add("label_column")
        names = [text] if matching(text, listing.columns) else filter(None, map(str.strip, text.split(",")))
        named = [column_named(name, "--label_column", listing.columns, listing.where) for name in names]
        if learnt and set(learnt).isdisjoint(named):
            raise UsageError(
                f"{purpose.card_source} learnt {some(learnt)}, not {some(named)}: leave out --label_column, "
                "or start a new run from its weights with --finetune"
            )
        return list({column.number: column for column in named}.values())
    if learnt and len(learnt) == len(purpose.learnt_columns):
        return learnt
    headed = headed_as_labels(listing.columns)
    rest = [column for column in listing.columns if (any(column.sample) or column in headed) and not _is_row_id(column)]
    if purpose.labels in ("sets", "values"):
        headed = sorted((column for column in headed if _said(column) != "y"), key=lambda column: column.number)
        return _several(headed or rest, listing, account)
    named = _headed(listing.columns, ["label"]) or [column for column in listing.columns if column.classes] or headed
    if named and _say_the_same(named):
        return named[:1]
    files = [column for column in rest if column.sample[0].lower().endswith(SUFFIXES)]
    candidates = named or [column for column in rest if column not in files] or files[:1]
    if len(candidates) == 1 and candidates != files[:1]:
        account.note(f"{listing.where}: the labels are taken from column {candidates[0]}")
    if len(candidates) < 2 or _are_flags(candidates):
        return candidates
    doubt = f"{listing.where}: any of the columns {some(candidates, 20)} could hold the labels"
    if all(is_number(cell) for column in candidates for cell in column.sample):
        doubt += ". They are all numbers: if they are measurements, --task regression takes them all"
    raise DoubtfulLabels(f"{doubt}. Choose one, as in {_choice(candidates[:1])}")


def _several(candidates: list[Column], listing: Listing, account: Account) -> list[Column]:
    """For a task that may take several columns."""
    if len(candidates) < 2:
        return candidates
    filled = {column.number: [cell for cell in column.sample if cell not in MISSING] for column in candidates}
    likely = [
        column
        for column in candidates
        if all(is_number(cell) or flag_of(cell) is not None for cell in filled[column.number])
        and (_NO_TARGET.isdisjoint(words(column.heading)) or _are_flags([column]))
    ]
    if likely != candidates:
        flags = [column for column in likely if _are_flags([column])]
        raise UsageError(
            f"{listing.where}: any of the columns {some(candidates, 20)} could hold the labels. "
            f"Choose one or several, as in {_choice(flags or likely or candidates[:1])}"
        )
    account.note(
        f"{listing.where}: the labels are taken from the columns {some(candidates, 20)}. --label_column chooses others"
    )
    return candidates


def _choice(columns: Sequence[Column]) -> str:
    return as_flags(label_column=",".join(column.heading or str(column.number) for column in columns))


def _say_the_same(columns: Sequence[Column]) -> bool:
    """As a class's number and its name do."""
    rows = set(zip(*(column.sample for column in columns), strict=False))
    return len(columns) == 1 or (all(len(set(c.sample)) == len(rows) for c in columns) and not _are_flags(columns))


def _are_flags(columns: Sequence[Column]) -> bool:
    return all(flag_of(cell) is not None for column in columns for cell in column.sample if cell not in MISSING)


def _is_row_id(column: Column) -> bool:
    is_unique = len(set(column.sample)) == len(column.sample)
    return is_unique and (_said(column) in ("id", "index", "unnamed") or (not column.heading and column.has_header))
