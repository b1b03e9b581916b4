"""An epoch's order, which needs only a few shards at a time, and in which each rank needs only its own.

The shards are shuffled and laid end to end, each with its images shuffled. That line is cut into lanes of one length,
and the epoch takes an image from each lane in turn. Ranks divide a step's images by lane.
"""

import numpy as np

from data_pipeline.draws import Draws
from data_pipeline.labels.skew import is_sorted_by_class
from data_pipeline.labels.values import NO_CLASS

_LANES = {2: 0, 4: 12, 8: 64, 16: 128, 32: 256}  # from so many shards on. Powers of two divide among most hosts


def count_lanes(shard_of: np.ndarray, labels: np.ndarray | None, asked: int | None) -> int | None:
    """It depends on the data alone. None says that all shards are mixed at once."""
    shards = int(np.count_nonzero(np.bincount(shard_of)))
    lanes = asked or max(count for count, least in _LANES.items() if shards >= least)
    is_sorted = (
        not asked and labels is not None and NO_CLASS not in labels and is_sorted_by_class(labels, shard_of, lanes)
    )
    return None if lanes >= shards or is_sorted else lanes


def in_lanes(shard_of: np.ndarray, lanes: int, seed: int, epoch: int) -> np.ndarray:
    """A permutation of the images, whose nth belongs to lane n % `lanes`."""
    turns = Draws(seed, epoch, np.arange(shard_of.max() + 1)).bits("order of shards")[:, 0]
    line = np.lexsort((Draws(seed, epoch, np.arange(len(shard_of))).bits("order")[:, 0], turns[shard_of]))
    order = np.empty_like(line)
    for lane, part in enumerate(np.array_split(line, lanes)):
        order[lane::lanes] = part[::-1] if lane % 2 else part  # two lanes then want the shard that they share at once
    return order


def share_of(order: np.ndarray, lanes: int, images_per_step: int, place: int, ranks: int) -> np.ndarray:
    """One rank's images. The last step is topped up from the lanes' ends, whose shards are still at hand."""
    places = np.arange(-(-len(order) // images_per_step) * images_per_step)
    places[len(order) :] -= -(-images_per_step // lanes) * lanes
    by_lane = np.argsort((places % lanes).astype(np.uint16).reshape(-1, images_per_step), axis=1, kind="stable")
    own = np.sort(np.split(by_lane, ranks, axis=1)[place], axis=1)
    return order[np.take_along_axis(places.reshape(-1, images_per_step), own, axis=1).ravel() % len(order)]
