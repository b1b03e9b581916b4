"""How many images each shard holds, by what its publisher wrote beside it or, for Parquet, at its end."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from data_pipeline.readers.parquet_files import NamedFile, row_count
from data_pipeline.streaming import transfers
from data_pipeline.streaming.store import Shard
from util.errors import UsageError

_LISTS = ("sizes.json", "_info.json", "info.json", "wids-meta.json")  # open_clip's, timm's two, and wids'
_LIKELY_FOOTER = 1 << 16  # bytes


def count_parquet(shards: Sequence[Shard]) -> None:
    transfers.in_parallel(_count_by_footer, shards)


def count_tars(shards: Sequence[Shard]) -> None:
    by_folder = defaultdict(list)
    for shard in shards:
        by_folder[posixpath.dirname(transfers.split_query(shard.file.url)[0])].append(shard)
    for own in by_folder.values():
        contents = transfers.in_parallel(partial(_beside, own[0]), _LISTS)
        for name, content in zip(_LISTS, contents, strict=True):
            counts = dict(_listed(content))
            for shard in own:
                _take(shard, counts.get(posixpath.basename(shard.name)), name)
        if left := [shard for shard in own if shard.count is None]:
            _count_by_statistics(left[0])
            transfers.in_parallel(_count_by_statistics, left[1:] if left[0].count else [])


def _take(shard: Shard, count: object, source: str) -> None:
    if shard.count is None and str(count).isdecimal() and int(str(count)):
        shard.count, shard.counted_by = int(str(count)), source


def _beside(shard: Shard, name: str) -> Any:
    """None where there is no such JSON file."""
    path, query = transfers.split_query(shard.file.url)
    with suppress(UsageError, ValueError):
        url = f"{posixpath.dirname(path)}/{name}{query}"
        return json.loads(transfers.read(url, lambda system, path: system.cat_file(path)))
    return None


def _listed(content: Any) -> Iterator[tuple[str, object]]:
    with suppress(AttributeError, KeyError, TypeError, ValueError):  # a file of that name with another purpose
        if "splits" in content:
            for split in content["splits"].values():
                yield from zip(map(posixpath.basename, split["filenames"]), split["shard_lengths"], strict=True)
        elif "shardlist" in content:
            yield from ((posixpath.basename(entry["url"]), entry["nsamples"]) for entry in content["shardlist"])
        else:
            yield from content.items()


def _count_by_statistics(shard: Shard) -> None:
    """img2dataset's."""
    name = f"{posixpath.basename(shard.name).partition('.')[0]}_stats.json"
    if isinstance(content := _beside(shard, name), dict):
        _take(shard, content.get("successes"), name)


def _count_by_footer(shard: Shard) -> None:
    def last(length: int) -> bytes:
        start, end = max(0, shard.file.size - length), shard.file.size
        return transfers.read(shard.file.url, lambda system, path: system.cat_file(path, start=start, end=end))

    tail = last(_LIKELY_FOOTER)
    if tail.endswith(b"PAR1") and (length := int.from_bytes(tail[-8:-4], "little") + 8) > len(tail):
        tail = last(length)
    shard.count, shard.counted_by = row_count(NamedFile(str(shard.file), tail)), "its footer"
