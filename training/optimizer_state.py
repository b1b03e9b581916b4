"""Any optimizer's state, out of a checkpoint. Rates, decay and the choice of kernel stay this run's own."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from util import misc
from util.errors import UsageError

CHANGED_GROUP_KEYS = "changed_group_keys"  # an entry beside an optimizer's `state` and `param_groups`


class GroupSettings:
    """A param group may hold state beside its settings, as Prodigy's does. A key whose value changes is state."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.initial = optimizer, deepcopy([_settings(group) for group in optimizer.param_groups])

    def changed_group_keys(self) -> list[list[str]]:
        return [
            [key for key, value in _settings(group).items() if key not in first or _differs(value, first[key])]
            for group, first in zip(self.optimizer.param_groups, self.initial, strict=False)
        ]

    def init_state_with_dummy_step(self, saved: dict[str, Any]) -> None:
        """A step shows on which device, and how sharded, the optimizer keeps a factored or scalar moment.

        That step changes the weights: load them after it.
        """
        if CHANGED_GROUP_KEYS not in saved:  # the original programs'
            return
        if all(_has_parameters_shape(saved["state"].get(n, {}), p) for n, p in enumerate(self._trained())):
            return
        for parameter in self._trained():
            parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
        self.optimizer.step()
        self.optimizer.zero_grad()
        for group, first, kept in zip(
            self.optimizer.param_groups, self.initial, saved[CHANGED_GROUP_KEYS], strict=False
        ):
            for key in _settings(group).keys() - kept:
                del group[key]
            group.update({key: deepcopy(value) for key, value in first.items() if key not in kept})

    def _trained(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


def restore_optimizer(optimizer: Optimizer, saved: dict[str, Any], name: str) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    if all(parameter.ndim == 0 for parameter in parameters[len(numbers) :]):
        del parameters[len(numbers) :]  # scalars come last, and a checkpoint may have no state for them
    if len(numbers) != len(parameters):
        raise UsageError(f"the checkpoint's {name} is for {len(numbers)} tensors, and this run has {len(parameters)}")

    state: dict[Any, Any] = {key: value for key, value in saved["state"].items() if isinstance(key, str)}
    own = {}
    for place, (number, parameter) in enumerate(zip(numbers, parameters, strict=True)):
        if moments := saved["state"].get(number):
            if CHANGED_GROUP_KEYS not in saved and not _has_parameters_shape(moments, parameter):
                raise UsageError(f"the checkpoint's {name} orders its tensors otherwise than this recipe does")
            state[place] = own[parameter] = _placed_moments(moments, parameter, optimizer)
    groups = optimizer.state_dict()["param_groups"]
    for group, then, keys in zip(groups, saved["param_groups"], saved.get(CHANGED_GROUP_KEYS, ()), strict=False):
        group.update({key: _placed(then[key], group.get(key), parameters[0].device) for key in keys})

    optimizer.load_state_dict(saved | {"state": state, "param_groups": groups})
    for parameter, moments in own.items():  # PyTorch has given each tensor its parameter's type and device
        optimizer.state[parameter].update({key: value for key, value in moments.items() if _has_tensors(value)})


def _placed_moments(moments: dict[str, Any], parameter: Tensor, optimizer: Optimizer) -> dict[str, Any]:
    initial, placed = optimizer.state.get(parameter, {}), {}
    for key, value in moments.items():
        if key == "step" and isinstance(optimizer, torch.optim.Adam):  # the original programs counted in an int
            placed[key] = torch.tensor(float(value), device=parameter.device if optimizer.defaults["fused"] else "cpu")
        else:
            usual = torch.zeros(()) if key == "step" else parameter
            is_own = key in initial and getattr(value, "shape", None) != parameter.shape
            placed[key] = _placed(value, initial[key] if is_own else usual, parameter.device)
    return placed


def _placed(value: Any, example: Any, device: torch.device) -> Any:
    """Nested tensors, each where a tensor of its shape lies in `example`, or else on `device`."""
    examples = {leaf.shape: leaf for leaf in tree_leaves(example) if isinstance(leaf, Tensor)}

    def place(tensor: Tensor) -> Tensor:
        like = examples.get(tensor.shape)
        if like is None:
            return tensor.to(device)
        return misc.backend().like(tensor, like if like.dtype == tensor.dtype else like.to(tensor.dtype))

    return tree_map_only(Tensor, place, value)


def _has_parameters_shape(moments: dict[str, Any], parameter: Tensor) -> bool:
    leaves = tree_leaves({key: value for key, value in moments.items() if key != "step"})
    return all(leaf.shape == parameter.shape for leaf in leaves if isinstance(leaf, Tensor))


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "lr")}  # the loop sets the rate


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def _differs(value: Any, first: Any) -> bool:
    return _has_tensors([value, first]) or value != first
