"""Dividing work among the ranks."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from util import misc
from util.errors import RunError

T = TypeVar("T")


def shared_out(count: int, work: Callable[[np.ndarray], T]) -> list[T]:
    """Each rank calls `work` with its run of the indices below `count`, unless that is empty. `work` meets no rank.

    Every rank gets all the results, in order: plain objects and CPU tensors. If one rank fails, all of them raise.
    """
    indices = np.array_split(np.arange(count), misc.get_world_size())[misc.get_rank()]
    try:
        results = [work(indices)] if len(indices) else []
    except Exception as error:
        misc.wait_for_all(
            "shares", error if hasattr(error, "exit_status") else RunError(f"rank {misc.get_rank()}: {error!r}")
        )
        raise
    joined: list[T] = []
    for outcome in misc.wait_for_all("shares", results):
        if isinstance(outcome, Exception):
            raise outcome
        joined += outcome
    return joined
