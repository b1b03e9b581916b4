"""Class folders for training, beside a flat held-out folder that a table labels, as in Tiny ImageNet and GTSRB."""

import os
from dataclasses import replace
from pathlib import Path

from data_pipeline.image_set import Splits
from data_pipeline.sources.files import Reading
from data_pipeline.sources.labels import UNLABELLED_SPLIT, Part, join, split_named
from data_pipeline.sources.request import Request
from data_pipeline.sources.table import Table
from data_pipeline.sources.tables import join_tables, split_of
from util.errors import UsageError


def with_listed_val(splits: Splits, root: Path, files: list[Path], reading: Reading, request: Request) -> Splits | None:
    if splits.val is not None or request.labels != "needed" or request.scoring or request.options.lenient_data:
        return None
    for file in [file for split in ("val", "test") for file in files if split_of(file) == split]:
        try:
            table = Table(file, request)
        except UsageError:  # it is about something else
            continue
        if (column := table.columns.naming(set(splits.class_names))) is None:
            continue
        options = replace(request.options, label_column=str(column + 1))
        notes = [note for note in splits.notes if UNLABELLED_SPLIT not in note]
        listed = join_tables([table], reading, notes, replace(request, options=options, scoring=True))
        folders = {listed.train.name(index).rpartition(os.sep)[0] for index in range(len(listed.train))}
        if all(
            split_named(os.path.relpath(folder, root).partition(os.sep)[0]) in ("val", "test") for folder in folders
        ):
            notes.append(f"the held-out images are labelled by {listed.label_source}")
            train = Part(splits.train, splits.class_names, splits.description, splits.label_source)
            return join([train, Part(listed.train, listed.class_names, str(file))], splits.description, notes, request)
    return None
