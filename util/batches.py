"""A batch is any nesting of tensors that share their first axis."""

from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def batch_length(batch: Any) -> int:
    return next((len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)), 1)


def split_batch(batch: Any, pieces: int) -> list[Any]:
    size = -(-batch_length(batch) // pieces)
    rows = [slice(start, start + size) for start in range(0, batch_length(batch), size)]
    return [tree_map_only(Tensor, itemgetter(part), batch) for part in rows]
