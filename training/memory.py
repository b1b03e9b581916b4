"""What to tell a user whose run is out of memory."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import ClassVar, Protocol, runtime_checkable

from torch import nn

from data_pipeline.augmentation.mixing import MixingOptions
from training.batching import Batches, plan_batches
from training.options import RunOptions
from util.errors import RunError, UsageError
from util.phase import LESS_MEMORY, OneImageTooLarge
from util.sync_batch_norm import has_batch_norm


@runtime_checkable
class _HasOwnBatchFlags(Protocol):
    WITH_SMALLER_BATCHES: ClassVar[str]

    def smaller_batches(self, batches: Batches | None) -> dict[str, int]: ...


def explain_lack_of_memory(
    error: BaseException, options: RunOptions, batches: Batches | None = None, modules: Iterable[nn.Module] = ()
) -> RunError:
    """Names the flags for smaller batches at the same effective batch, and so the same steps and rate.

    `options` are the user's. `batches` and `modules` are left out if the run has not come that far.
    """
    if isinstance(error, OneImageTooLarge):
        return OneImageTooLarge()
    modules = list(modules)
    # The loop's own error goes on with advice for a user's script, which knows nothing of configs.
    sentences = [str(error).partition(". ")[0] if isinstance(error, RunError) else "out of memory"]
    if not modules:
        sentences.append(f"Training had not begun, so the weights may be what does not fit: try {LESS_MEMORY}")
    with suppress(UsageError):  # batches that cannot be planned get their own error, once the run comes that far
        flags = options.smaller_batches(batches) if isinstance(options, _HasOwnBatchFlags) else _flags(options, batches)
        if flags:
            words = " ".join(f"--{name} {value}" for name, value in flags.items())
            sentences.append(f"For smaller batches at the same effective batch and learning rate, add `{words}`")
            sentences += _differences(options, modules)
        else:
            sentences.append("A batch is one image on each device, and cannot be divided further")
            if modules:
                sentences.append(f"Try {LESS_MEMORY}")
    return RunError(". ".join(sentences))


def _flags(options: RunOptions, batches: Batches | None) -> dict[str, int]:
    batches = batches or plan_batches(options.batch_size, options.effective_batch_size, options.accum_iter, sys.maxsize)
    if batches.per_device == 1:
        return {}
    parts = fewest_parts(batches.per_device)
    flags = {"batch_size": batches.per_device // parts, "accum_iter": batches.accum_iter * parts}
    if options.effective_batch_size:  # which --batch_size alone would clear, or contradict
        flags["effective_batch_size"] = batches.effective
    return flags


def fewest_parts(size: int) -> int:
    """The fewest equal parts that `size` can be cut into: 2, unless it is odd."""
    return next((parts for parts in range(2, size + 1) if size % parts == 0), 1)


def _differences(options: RunOptions, modules: list[nn.Module]) -> list[str]:
    """What depends on how a step's images are divided into batches."""
    changes = []
    if isinstance(options, _HasOwnBatchFlags):
        changes.append(options.WITH_SMALLER_BATCHES)
    elif any(map(has_batch_norm, modules)):
        changes.append("batch norm takes its statistics from fewer images")
    elif not modules:
        changes.append("batch norm, if the model has any, takes its statistics from fewer images")
    if isinstance(options, MixingOptions) and (options.mixup or options.cutmix or options.cutmix_minmax):
        changes.append("Mixup and CutMix pair other images")
    if options.eval or not changes:
        return []
    return [f"That is not quite the same run: {'; '.join(changes)}"]
