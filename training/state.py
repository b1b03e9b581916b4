"""The live objects of a run, to and from the whole CPU tensors that a checkpoint holds."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from models.formats.files import state_of
from training.optimizer_state import CHANGED_GROUP_KEYS, GroupSettings, restore_optimizer
from util import misc
from util.errors import UsageError


class TrainingState:
    """Modules, optimizers and anything else with a state dict, by name. The first is the model."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self.parts = {name: part for name, part in parts.items() if part is not None}
        self.modules = {name: part for name, part in self.parts.items() if isinstance(part, nn.Module)}
        self.model_name = next(iter(self.modules), "model")
        self._optimizers = {
            name: GroupSettings(part) for name, part in self.parts.items() if isinstance(part, torch.optim.Optimizer)
        }

    @property
    def model(self) -> nn.Module:
        return self.modules[self.model_name]

    def snapshot(self) -> dict[str, Any]:
        """A copy for the master to save. Every rank must call it, since each may hold a shard."""
        holds_shards = any(hasattr(parameter, "placements") for parameter in self.model.parameters())
        if misc.is_main_process() or holds_shards or misc.XLA_CFG["is_xla"]:
            states = {name: part.state_dict() for name, part in self.parts.items()}
            for name, settings in self._optimizers.items():
                states[name][CHANGED_GROUP_KEYS] = settings.changed_group_keys()
            return misc.backend().fetch(states)
        return {}

    def can_resume_from(self, checkpoint: dict[str, Any]) -> bool:
        return all(name in checkpoint for name in self._optimizers)

    def load(self, checkpoint: dict[str, Any]) -> None:
        for name, settings in self._optimizers.items():
            settings.init_state_with_dummy_step(checkpoint.get(name, {}))
        self.load_weights(checkpoint)
        for name, part in self.parts.items():
            if name in checkpoint and name not in self.modules:
                restore(part, checkpoint[name], name)

    def load_weights(self, checkpoint: dict[str, Any]) -> None:
        for name, module in self.modules.items():  # an average that the checkpoint lacks starts from the model
            restore(module, state_of(checkpoint, name if name in checkpoint else self.model_name), name)

    def broadcast_buffers(self) -> None:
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
        restore_optimizer(target, state, name)
    elif state:
        target.load_state_dict(state)


def _shape(tensor: Tensor | None) -> torch.Size | None:
    return None if tensor is None else tensor.shape
