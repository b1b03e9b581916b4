"""Messages of any size between XLA replicas, in bounded memory and with few shapes to compile.

A rendezvous makes a Python number of every byte, and puts the longest payload on every device once for each replica.
So it carries only each message's length and beginning. The rest travels as tensors.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_HEAD_BYTES = 1 << 10  # of each replica's rendezvous
PIECE_BYTES = 1 << 25  # on a device at a time, for all replicas together
_NARROWEST_BYTES = 1 << 14
_LENGTH_BYTES = 8


def exchange(
    message: bytes, rank: int, rendezvous: Callable[[bytes], list[bytes]], add_up: Callable[[Tensor], Tensor]
) -> list[bytes]:
    """Every replica's message. `add_up` sums a CPU tensor over the replicas."""
    framed = len(message).to_bytes(_LENGTH_BYTES) + message
    received = [bytearray(head) for head in rendezvous(framed[:_HEAD_BYTES].ljust(_HEAD_BYTES))]
    ends = [_LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES]) for head in received]
    if senders := [sender for sender, end in enumerate(ends) if end > _HEAD_BYTES]:
        width = _NARROWEST_BYTES
        while _HEAD_BYTES + width < max(ends) and 2 * width * len(senders) <= PIECE_BYTES:
            width *= 2
        for start in range(_HEAD_BYTES, max(ends), width):
            # Each sender fills its own row and leaves the others zero, so the sum holds all rows exactly.
            rows = np.zeros((len(senders), width), np.uint8)
            if own := framed[start : start + width]:
                rows[senders.index(rank), : len(own)] = np.frombuffer(own, np.uint8)
            total = add_up(torch.from_numpy(rows.view(np.int32))).numpy()
            for sender, row in zip(senders, total, strict=True):
                received[sender] += row.tobytes()[: max(0, ends[sender] - start)]
    return [bytes(memoryview(whole)[_LENGTH_BYTES:end]) for whole, end in zip(received, ends, strict=True)]
