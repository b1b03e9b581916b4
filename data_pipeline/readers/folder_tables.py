"""Joins a folder's images with the tables that lie in it."""

import os
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from data_pipeline import arrow
from data_pipeline.labels.columns import group_columns, headed_as_labels
from data_pipeline.labels.values import class_name, is_number
from data_pipeline.manifest import UNLISTED, Column, Listing
from data_pipeline.names import HELD_OUT, is_placeholder, some
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Account, Purpose, as_flags
from data_pipeline.readers.folder import no_match
from data_pipeline.readers.inventory import PARQUET, TABLES, Inventory, absolute_folder
from data_pipeline.readers.join import Finder
from data_pipeline.readers.layouts import Layout
from data_pipeline.readers.leftovers import refuse_leftovers
from data_pipeline.readers.patterns import Pattern, literal
from data_pipeline.readers.sheets import open_sheet
from data_pipeline.readers.table import AmbiguousEntry, NoPaths, Table
from data_pipeline.readers.table_search import (
    all_images,
    finder_in,
    home_of,
    one_for_each_split,
    pattern_of,
    tables_in,
    with_the_columns,
)
from data_pipeline.readers.tables import Listed, list_tables, mask_column
from util.errors import UsageError

_SEVERAL = ("sets", "values")  # kinds of label that folders seldom give


@dataclass(frozen=True)
class FolderTables:
    inventory: Inventory
    layout: Layout
    listed: Listed | None  # by the layout's patterns. None where the folder holds no images itself
    options: SourceOptions
    purpose: Purpose
    account: Account

    def joined(self) -> tuple[Layout, list[Listing]]:
        """The folder's listings, and the layout that says how they were made."""
        try:
            return self._with(tables) if (tables := self._chosen()) else self._alone()
        except UsageError as error:
            if isinstance(error, AmbiguousEntry):
                advice = as_flags(images=_telling_apart(error.one, error.other, absolute_folder(self.inventory.root)))
                error = UsageError(f"{error}, or choose the files, as in {advice}")
            if self.purpose.needs_labels or self.layout.table or self._names_columns or not self.listed:
                raise error from None
            self.account.note(f"going on without a table, which this recipe does not need: {error}")
            return self._alone()

    def _alone(self) -> tuple[Layout, list[Listing]]:
        return self.layout, [self.listed.listing] if self.listed else []

    @property
    def _names_columns(self) -> bool:
        return bool(self.options.label_column or self.options.path_column or self.options.group_column)

    @property
    def _classes(self) -> set[str]:
        """Those that the layout gives."""
        labels = self.listed and self.listed.listing.labels
        return {class_name(name) for name in (labels[0].classes if labels else ()) if not is_placeholder(name)}

    @property
    def _has_masks(self) -> bool:
        return self.listed is not None and bool(self.listed.listing.manifest.has("mask").any())

    @property
    def _is_labelled(self) -> bool:
        return len(self._classes) > 1 or self._has_masks

    def _chosen(self) -> list[Table]:
        """Where the layout gives labels, a table is used only if it is asked for, or labels a flat held-out folder."""
        options, purpose, listed = self.options, self.purpose, self.listed
        if listed and purpose.labels == "none":
            return []
        if self.layout.table:
            return self._named(self.layout.table)
        if listed and self._is_labelled and not self._names_columns:
            if options.images and (options.masks or not self._has_masks):
                return []
            if purpose.labels not in _SEVERAL:
                tables = self._found()
                if purpose.needs_labels and (held_out := list(filter(self._held_out_labels, tables))):
                    return held_out
                if purpose.needs_labels and not purpose.is_resumed:
                    refuse_leftovers(self.inventory, self.layout, tables, listed, options)
                grouping = [table for table in tables if group_columns(table.columns, options)]
                return one_for_each_split(grouping, self.inventory.root, needs_training=False)
        tables = self._found()
        if purpose.labels == "masks" and not self._has_masks:
            tables = [table for table in tables if mask_column(table, options)]
        tables = with_the_columns(tables, options)
        if listed and not options.path_column:  # a bare list of names says nothing that the folder does not
            tables = [table for table in tables if table.columns or table.split_column or table.split]
        return one_for_each_split(tables, self.inventory.root, not (purpose.scoring or self._is_labelled))

    def _finder(self, only_listed: bool) -> Finder:
        only_listed = only_listed or bool(self.options.images or self.options.masks)
        return self.listed.finder(only_listed) if self.listed else finder_in(home_of(self.inventory.root))

    def _named(self, text: str) -> list[Table]:
        inventory = self.inventory
        if not (matches := Pattern(text, "--table").select(inventory, ~inventory.is_image)):
            raise no_match(inventory, "--table", text, inventory.with_suffix(TABLES + PARQUET))
        files, finder = (inventory.root / inventory.path(file) for file in matches.files), self._finder(self._has_masks)
        return [Table(open_sheet(file, self.options.encoding), finder, self.options) for file in files]

    def _found(self) -> list[Table]:
        inventory, finder = self.inventory, self._finder(False)
        if self._has_masks:  # which a table may name too
            finder = Finder(lambda: all_images(inventory))
        tables, errors = tables_in(inventory, finder, self.options)
        for error in [] if self.listed and self.listed.listing.labels else errors:
            if self.purpose.needs_labels and not isinstance(error, NoPaths):
                raise error
            self.account.note(f"not used: {error}")
        return tables

    def _held_out_labels(self, table: Table) -> Column | None:
        """The column with the classes of a flat held-out folder, as in Tiny ImageNet and GTSRB."""
        if table.split not in HELD_OUT or not (self.listed and (classes := self._classes)):
            return None
        found = [column for column in table.columns if classes.issuperset(map(class_name, column.sample))]
        if all(map(is_number, classes)) and (table.header or table.columns[1:]):
            found = headed_as_labels(found)  # numbers could be anything
        if len(found) != 1 or (rows := self.listed.rows_of(table)).min() < 0:
            return None
        own = self.listed.take(rows)
        assert own.labels is not None
        is_flat = all(name is None or is_placeholder(name) for name in own.labels[0].load().unique().to_pylist())
        return found[0] if is_flat and {*own.manifest.splits} <= {*HELD_OUT} else None

    def _with(self, tables: list[Table]) -> tuple[Layout, list[Listing]]:
        options, listed, wants_masks = self.options, self.listed, self.purpose.labels == "masks"
        has_labels = any(len(each.columns) > len(group_columns(each.columns, options)) for each in tables)
        if self._is_labelled and not (self.layout.table or self._names_columns or self.purpose.labels in _SEVERAL):
            has_labels = any(map(self._held_out_labels, tables))  # others were taken only for their groups
        labels_held_out = has_labels and len(self._classes) > 1 and all(each.split in HELD_OUT for each in tables)
        if wants_masks:
            keeps_labels = not any(mask_column(table, options) for table in tables)
        else:
            keeps_labels = self._is_labelled and (bool(options.images) or labels_held_out or not has_labels)
            if listed and not labels_held_out and (options.label_column or not keeps_labels):
                listed = replace(listed, listing=replace(listed.listing, labels=[]))
        own = listed if keeps_labels or options.images else None  # or else the tables name the images
        if own and any(own.rows_of(table).min() < 0 for table in tables):
            tables = [Table(table.sheet, own.finder(only_those=True), options) for table in tables]
        listings = list_tables(tables, own, options, wants_masks, self.account)
        if labels_held_out and not options.label_column:
            columns = map(self._held_out_labels, tables)
            listings = [
                replace(each, labels=[one] if one else None) for each, one in zip(listings, columns, strict=True)
            ]
        listings += self._unlisted(listed, tables, listings) if listed else []
        self.inventory.use_files([table.file for table in tables])
        for table in tables:
            self.inventory.use_paths(table.files["path"].chunk(0))
        images, masks = self.layout.images if own else "", self.layout.masks if own or options.masks else ""
        return Layout(images, masks, self.layout.table or pattern_of(tables, self.inventory.root)), listings

    def _unlisted(self, listed: Listed, tables: list[Table], listings: list[Listing]) -> list[Listing]:
        """Tables speak for the splits that they list. A split's folder that they do not mention stays as it is."""
        manifest, where = listed.listing.manifest, some(table.file for table in tables)
        is_left = np.ones(len(manifest), bool)
        for table in tables:
            is_left[(rows := listed.rows_of(table))[rows >= 0]] = False
        if self.purpose.labels == "masks":
            masks = pa.concat_arrays([listing.manifest.column("mask") for listing in listings])
            is_left &= arrow.positions(listed.candidates.paths, masks) < 0
        spoken = {split or "train" for listing in listings for split in listing.manifest.splits}
        is_held = manifest.in_splits(HELD_OUT)
        is_kept = ~manifest.in_splits({None, *spoken, *manifest.take(np.flatnonzero(~is_left)).splits})
        if "train" not in spoken and (listed.listing.labels or self._has_masks):
            is_kept |= is_left & ~is_held  # what a list of held-out images leaves is for training
        self.account.leave_out(f"images that have no row in {where}", (is_left & is_held & ~is_kept).sum())
        self.account.leave_out(
            f"masks whose images have no row in {where}", (is_left & ~is_kept & manifest.has("mask")).sum()
        )
        kept, unlisted = (listed.take(np.flatnonzero(rows)) for rows in (is_kept, is_left & ~is_held & ~is_kept))
        bare = unlisted.manifest.with_split(UNLISTED).with_columns(mask=pa.nulls(len(unlisted.manifest), arrow.PATH))
        return [each for each in (kept, Listing(bare, where, labels=[])) if len(each.manifest)]


def _telling_apart(one: str, other: str, root: str) -> str:
    """A pattern below `root` for files like the first, by the folders or else the suffix in which the two differ."""
    first, second = PurePosixPath(one.removeprefix(root)), PurePosixPath(other.removeprefix(root))
    if first.parent == second.parent:
        return f"**/*{first.suffix}"
    shared = len(os.path.commonprefix([first.parent.parts[::-1], second.parent.parts[::-1]]))  # noqa: RUF071
    above = "".join(f"{literal(name)}/" for name in first.parts[: len(first.parts) - 1 - shared])
    is_inside = second.is_relative_to(above or ".")
    return f"{above}{'*/' * shared if is_inside else '**/'}*{first.suffix}"
