"""The live objects of a run, to and from the whole CPU tensors that a checkpoint holds."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from models.formats.files import state_of
from util import misc
from util.backends.eager import is_sharded
from util.errors import UsageError


class TrainingState:
    """Modules, optimizers and anything else with a state dict, by name. The first is the model."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self.parts = {name: part for name, part in parts.items() if part is not None}
        self.modules = {name: part for name, part in self.parts.items() if isinstance(part, nn.Module)}
        self.model_name = next(iter(self.modules), "model")

    @property
    def model(self) -> nn.Module:
        return self.modules[self.model_name]

    def snapshot(self) -> dict[str, Any]:
        """A copy for the master to save. Every rank must call it, since each may hold a shard."""
        if misc.is_main_process() or is_sharded(self.model) or misc.XLA_CFG["is_xla"]:
            return misc.backend().fetch({name: part.state_dict() for name, part in self.parts.items()})
        return {}

    def can_resume_from(self, checkpoint: dict[str, Any]) -> bool:
        return all(name in checkpoint for name, part in self.parts.items() if isinstance(part, torch.optim.Optimizer))

    def load(self, checkpoint: dict[str, Any]) -> None:
        self.load_weights(checkpoint)
        for name, part in self.parts.items():
            if name in checkpoint and name not in self.modules:
                restore(part, checkpoint[name], name)

    def load_weights(self, checkpoint: dict[str, Any]) -> None:
        for name, module in self.modules.items():  # an average that the checkpoint lacks starts from the model
            restore(module, state_of(checkpoint, name if name in checkpoint else self.model_name), name)

    def adopt_masters_statistics(self) -> None:
        """Each rank gathers its own batch statistics, and all of them must score one model."""
        for module in self.modules.values():
            misc.backend().copy_from_master(module.buffers())


def not_finite(snapshot: dict[str, Any]) -> list[str]:
    """The entries that hold a NaN or an infinity."""
    return [
        name
        for name, entry in snapshot.items()
        if not all(leaf.isfinite().all() for leaf in tree_leaves(entry) if isinstance(leaf, Tensor))
    ]


def restore(target: Any, state: dict[str, Any], name: str) -> None:
    """Loads a whole CPU state into a module, optimizer or scaler, however that is placed and sharded."""
    if isinstance(target, nn.Module):
        own = target.state_dict()
        if misfits := [key for key in own.keys() | state.keys() if _shape(own.get(key)) != _shape(state.get(key))]:
            raise UsageError(f"the checkpoint's {name} does not fit these options, in {', '.join(sorted(misfits)[:5])}")
        target.load_state_dict({key: misc.backend().like(state[key], value) for key, value in own.items()})
    elif isinstance(target, torch.optim.Optimizer):
        _restore_optimizer(target, state, name)
    elif state:
        target.load_state_dict(state)


def _shape(tensor: Tensor | None) -> torch.Size | None:
    return None if tensor is None else tensor.shape


def _restore_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any], name: str) -> None:
    """Takes the moments alone. Rates, decay and the choice of kernel belong to this run's options and device."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    if all(parameter.ndim == 0 for parameter in parameters[len(numbers) :]):
        del parameters[len(numbers) :]  # the first release did not train scalars, which come last
    if len(numbers) != len(parameters):
        raise UsageError(f"the checkpoint's {name} is for {len(numbers)} tensors, and this run has {len(parameters)}")
    for number, parameter in zip(numbers, parameters, strict=True):
        for key, value in saved["state"].get(number, {}).items():
            if key == "step":
                counted_on = parameter.device if optimizer.defaults.get("fused") else "cpu"
                value = torch.tensor(float(value), device=counted_on)
            elif isinstance(value, Tensor):
                if value.shape != parameter.shape:
                    raise UsageError(f"the checkpoint's {name} orders its tensors otherwise than this recipe does")
                value = misc.backend().like(value, parameter)
            optimizer.state[parameter][key] = value
