"""Scalar parameters under FSDP, which can shard only tensors that have an axis."""

from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor


def replicate_scalars(model: nn.Module, mesh: DeviceMesh) -> set[nn.Parameter]:
    """Keeps each scalar whole on every rank, with its gradient averaged. Returns them, for FSDP to ignore.

    They become DTensors like the sharded weights, since optimizers and norms cannot mix those with plain tensors.
    """
    scalars = set()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.ndim == 0:
                scalar = nn.Parameter(DTensor.from_local(parameter.detach(), mesh), parameter.requires_grad)
                module.register_parameter(name, scalar)
                module.register_forward_pre_hook(partial(_show_plain, name, scalar))
                module.register_forward_hook(partial(_hide_plain, name), always_call=True)
                scalars.add(scalar)
    return scalars


def _show_plain(name: str, scalar: Any, module: nn.Module, inputs: object) -> None:
    """Activations are plain tensors. While the module runs, an attribute of that kind shadows the parameter."""
    plain = vars(module)[name] = scalar.to_local().clone()
    if plain.requires_grad:
        plain.register_hook(_mean_over_ranks)


def _hide_plain(name: str, module: nn.Module, inputs: object, output: object) -> None:
    vars(module).pop(name, None)


def _mean_over_ranks(gradient: Tensor) -> Tensor:
    mean = gradient / dist.get_world_size()
    dist.all_reduce(mean)
    return mean
