"""Tells the files that runs wrote from a user's files of the same names, which a run must not replace."""

import os
import re

from upath import UPath

from training.checkpoints import newest_first
from training.options import RunOptions
from training.tasks import TASKS
from util.errors import UsageError
from util.options import plain_values
from util.storage import is_file, names_in, publish, read_start

RESULTS, FAILURE = "results.json", "failure.json"
_CONFIG, _LOG, _PREDICTIONS, _HELD_OUT = "config.yaml", "log.txt", "predictions.csv", "held_out.txt"
_PICTURES = "curves|lr_find|reconstructions|samples|D_inputs|overlays|mistakes|confusion|scatter|average_precision"
_CHECKPOINTS = r"checkpoint-(last|best|best-\d+|\d+)\.pth(\.bak|\.damaged)?"
# What a run's file begins with. The original MAE programs wrote the same log.
_BEGINNINGS = {
    _CONFIG: rb"(?s).*^(format_version|wandb_project):",
    _LOG: rb'\{.*"epoch": \d|\Z',
    RESULTS: rb'\{\s*"recipe":',
    f"{RESULTS}.bak": rb'\{\s*"recipe":',
    FAILURE: rb'\{\s*"error":',
    _PREDICTIONS: rb"path,truth",
}
_WRITTEN = "|".join([*map(re.escape, [*_BEGINNINGS, _HELD_OUT, "wandb-id.txt"]), rf"({_PICTURES})\.png", _CHECKPOINTS])
_HEAD_BYTES = 1 << 16


def protect_users_files(folder: UPath, options: RunOptions, was_locked: bool) -> None:
    """Refuses a run that could replace one of its inputs or, without `--overwrite`, a file that no run wrote.

    `was_locked` says that the folder had a lock file, which a run leaves once it has begun.
    """
    names = [name for name in names_in(folder) if re.fullmatch(_WRITTEN, name)]
    if not names:
        return
    ours = _written_by_runs(folder, names, options, was_locked)
    foreign = [name for name in names if name not in ours]
    for flag, source in _inputs(options):
        # All that is in a folder may be read, as a label table beside the images is.
        read = foreign if _is_same(source, folder) else [name for name in names if _is_same(source, folder / name)]
        if read and not (options.resume and read == [_CONFIG] and _CONFIG in ours):
            raise UsageError(
                f"the run could replace {folder / read[0]}, which --{flag} reads: choose another --output_dir"
            )
    if foreign and not options.overwrite:
        raise UsageError(
            f"the run could replace files in {folder} that no run wrote ({', '.join(foreign)}): "
            "choose another --output_dir, move them away, or add --overwrite"
        )


def keep_original_programs_log(folder: UPath) -> None:
    """Their checkpoints hold no history, from which a resumed run could write those lines again."""
    names = names_in(folder)
    if _LOG in names and newest_first(folder) and not {_CONFIG, f"{_LOG}.bak"}.intersection(names):
        publish(folder / _LOG, folder / f"{_LOG}.bak")


def _written_by_runs(folder: UPath, names: list[str], options: RunOptions, was_locked: bool) -> set[str]:
    beginnings = dict(_BEGINNINGS)
    if getattr(options, "task", None) in TASKS.added:  # it has columns of its own
        beginnings[_PREDICTIONS] = rb"path,"
    known = {
        name
        for name in beginnings.keys() & names
        if is_file(folder / name) and re.match(beginnings[name], read_start(folder / name, _HEAD_BYTES), re.MULTILINE)
    }
    has_checkpoints = bool(newest_first(folder))
    if _CONFIG in known and (was_locked or has_checkpoints or known & {_LOG, RESULTS}):  # a config alone is a copy
        return known | (set(names) - beginnings.keys())
    if has_checkpoints:  # of the original programs, or copied here
        return known | {name for name in names if name == _HELD_OUT or re.fullmatch(_CHECKPOINTS, name)}
    return set()


def _inputs(options: RunOptions) -> list[tuple[str, str]]:
    """Every text among the options that may be a path, with its flag."""
    values = plain_values(options) | {"config": list(options.config_files)}
    if options.table and isinstance(options.data_path, str):
        values["table"] = [options.table, f"{options.data_path}/{options.table}"]
    return [
        (flag, item)
        for flag, value in values.items()
        for item in (value if isinstance(value, list) else [value])
        if isinstance(item, str) and item and flag not in ("output_dir", "log_dir", "resume", "cache_dir")
    ]


def _is_same(source: str, file: UPath) -> bool:
    if file.protocol:
        return source.rstrip("/") == str(file)
    return os.path.realpath(os.path.expanduser(source.removeprefix("file://"))) == os.path.realpath(str(file))  # noqa: PTH111
