"""Finds the images of a data set, in any supported layout. See docs/data.md."""

from data_pipeline.sources.detect import open_inputs, open_source
from data_pipeline.sources.fetch import download
from data_pipeline.sources.named import NAMED_SETS
from data_pipeline.sources.selection import balanced_indices, hold_out

__all__ = ["NAMED_SETS", "balanced_indices", "download", "hold_out", "open_inputs", "open_source"]
