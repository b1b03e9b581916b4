"""Putting a model on its devices."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from models.first_layer import keep_input_precision
from models.transformer import Recomputable
from training.options import RunOptions
from util import misc
from util.errors import UsageError
from util.process_state import GLOBAL_GENERATORS
from util.sync_batch_norm import synchronise_batch_norm

Module = TypeVar("Module", bound=nn.Module)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For building a model: the same initial weights on every backend."""
    with GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def place(model: Module, options: RunOptions) -> Module:
    """Call it before making the optimizer, since sharding replaces the parameters."""
    backend = misc.backend()
    keep_input_precision(model)
    model.to(backend.device)
    misc.broadcast_weights(model)
    blocks = [module for module in model.modules() if isinstance(module, Recomputable)]
    if backend.device.type in ("cpu", "cuda") and not blocks:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    synchronise_batch_norm(model, across_ranks=options.sync_bn)
    if options.activation_checkpointing:
        _recompute(model, blocks)
    backend.shard(model, blocks, options.fsdp)
    return model


def _recompute(model: Any, blocks: list[Recomputable]) -> None:
    if not blocks:
        network = next((each for each in model.modules() if hasattr(each, "set_grad_checkpointing")), None)
        if network is None or misc.XLA_CFG["is_xla"]:
            raise UsageError(
                "--activation_checkpointing needs a ViT or, without --xla, a model whose library supports it"
            )
        network.set_grad_checkpointing()
    for block in blocks:
        block.recompute = _recomputed


def _recomputed(function: Callable[..., torch.Tensor], *inputs: Any) -> torch.Tensor:
    """Not the backend's own method, which a deep copy of the block would copy the backend for."""
    return misc.backend().recomputed(function, *inputs)
