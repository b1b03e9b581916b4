"""The largest batch that fits the device. Each batch costs the host the same, whatever its size."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from models.protocols import Losses
from training.batching import Batches
from training.plan import Plan
from training.run import Run
from util import misc
from util.sync_batch_norm import has_batch_norm

ALWAYS_FITS = 64  # a batch no larger, if it is the whole step's, is not looked into
_COPIES = 4  # of the weights, beside themselves: gradients, two moments, and those in a lower precision
# The peak, over what the backward pass keeps, with a margin: ViT-B has 1.04, and 2.05 if recomputed. XLA pads arrays.
_PEAK, _PEAK_ON_XLA, _PEAK_IF_RECOMPUTED = 1.5, 2.5, 3.0


def with_largest_batch(plan: Plan[Any], run: Run, model: Any, loss_of: Callable[[int], Losses]) -> Plan[Any]:
    """For a loss that is a mean over images. `loss_of` computes it on so many blank ones.

    A batch that the user chose stays, and so does one on which batch norm would make the result depend.
    """
    options, batches = plan.options, plan.batches
    is_open = options.accum_iter == 1 and (options.batch_size is None or options.largest_batch)
    total, room = batches.per_device * batches.accum_iter, misc.backend().free_bytes() if is_open else None
    if room is None or total <= ALWAYS_FITS or has_batch_norm(model):
        return plan
    shards = (each.to_local() if hasattr(each, "to_local") else each for each in model.parameters())
    room -= _COPIES * sum(each.numel() * each.element_size() for each in shards)
    room -= total * model.config.in_chans * math.prod(model.config.input_size)  # a step's images stay on the device
    peak = _PEAK_IF_RECOMPUTED if options.activation_checkpointing else _PEAK_ON_XLA if options.xla else _PEAK
    most = int(-misc.all_reduce(-room / (peak * kept_for_an_image(model, loss_of, plan.precision)), "max"))
    fitting = [size for size in range(1, min(total, max(most, 1)) + 1) if total % size == 0]
    earlier = (run.resumed or {}).get("batch_size")  # with which the run goes on bit for bit
    run.entries["batch_size"] = size = earlier if earlier in fitting else fitting[-1]
    return replace(plan, batches=Batches(size, total // size, batches.devices))


def kept_for_an_image(model: nn.Module, loss_of: Callable[[int], Losses], precision: str) -> float:
    """In bytes, for the backward pass. The model is left as it was."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    few, more = (_kept(loss_of, count, precision) for count in (2, 4))
    model.zero_grad()
    for buffer, before in buffers:
        buffer.copy_(before)
    return max(1, (more - few) / 2)


def _kept(loss_of: Callable[[int], Losses], count: int, precision: str) -> int:
    backend, kept = misc.backend(), dict[int, Tensor]()

    def keep(tensor: Tensor) -> Tensor:
        base = tensor if tensor._base is None else tensor._base
        kept[id(base)] = base
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        with backend.autocast(backend.device, precision):
            losses = loss_of(count)
        size = sum(tensor.numel() * tensor.element_size() for tensor in kept.values())
    if backend.device.type != "xla":  # FSDP expects it. XLA then never runs the graph
        (losses if isinstance(losses, Tensor) else losses["loss"]).backward()
    kept.clear()
    return size
