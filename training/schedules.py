"""Learning rates, as pure functions of how far the run has come."""

import math
from collections.abc import Callable
from typing import Any

Schedule = Callable[[float], float]  # of the fractional epoch


def warmup_then_decay(args: Any, lr: float | None = None) -> Schedule:
    """From any `args` with `min_lr`, `warmup_epochs`, `epochs` and, unless it is given here, `lr`."""
    peak = args.lr if lr is None else lr

    def rate(epoch: float) -> float:
        if epoch < args.warmup_epochs:
            return peak * epoch / args.warmup_epochs
        done = min(1.0, (epoch - args.warmup_epochs) / max(args.epochs - args.warmup_epochs, 1e-9))
        left = 1 - done if getattr(args, "schedule", "cosine") == "linear" else (1 + math.cos(math.pi * done)) / 2
        return args.min_lr + (peak - args.min_lr) * left

    return rate
