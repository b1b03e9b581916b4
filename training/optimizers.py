"""Parameter groups and optimizers. The groups are in the original programs' order, so that their states resume."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from models.registry import Registry
from models.transfer import summarise
from training.muon import orthogonalised, with_muon
from util import misc
from util.backends.eager import whole
from util.errors import UsageError

Groups = list[dict[str, Any]]


@dataclass(frozen=True)
class OptimizerSetting:
    """What a registered optimizer may want to know, beside its groups."""

    model: nn.Module
    lr: float  # the peak: before each step, the loop sets each group's rate to the schedule's times its `lr_scale`
    betas: tuple[float, float]  # the recipe's, for Adam and its kin


OPTIMIZERS: Registry[Callable[[Groups, OptimizerSetting], torch.optim.Optimizer]] = Registry(
    "optimizer",
    adamw=lambda groups, setting: adamw(groups, setting.betas),
    muon=lambda groups, setting: with_muon(adamw(groups, setting.betas), setting.model),
    sgd=lambda groups, setting: torch.optim.SGD(groups, setting.lr, momentum=0.9, nesterov=True),
    lars=lambda groups, setting: LARS(groups),
)
register_optimizer = OPTIMIZERS.register  # of a function from `(groups, setting)` to any of PyTorch's kind


def build_optimizer(
    name: str, model: nn.Module, groups: Groups, lr: float, betas: tuple[float, float] = (0.9, 0.999)
) -> torch.optim.Optimizer:
    scales = _rate_scales(groups)  # now, since a plugin may change the groups in place
    optimizer = OPTIMIZERS.find(name)(groups, OptimizerSetting(model, lr, betas))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f'what is registered as "{name}" must return a torch.optim.Optimizer, not {optimizer!r}')
    taken = _rate_scales(optimizer.param_groups)
    if missing := [key for key, each in model.named_parameters() if each in scales and each not in taken]:
        raise UsageError(f'the optimizer "{name}" leaves out {summarise(missing)}: give it all of its `groups`')
    if set(scales.values()) != {1.0} and set(taken.values()) == {1.0}:
        misc.warn(f'the optimizer "{name}" drops the `lr_scale` of its `groups`, so --layer_decay has no effect')
    return optimizer


def _rate_scales(groups: Groups) -> dict[Tensor, float]:
    trained = ((each, group) for group in groups for each in group["params"] if each.requires_grad)
    return {parameter: group.get("lr_scale", 1.0) for parameter, group in trained}


def decay_groups(model: nn.Module, weight_decay: float) -> Groups:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
    ]
    if scalars := [p for p in trained if p.ndim == 0]:  # last, so that the others keep the original programs' numbers
        groups.append({"params": scalars, "weight_decay": 0.0})
    return groups


def layer_decay_groups(model: nn.Module, weight_decay: float, layer_decay: float) -> Groups:
    """A layer's `lr_scale` is `layer_decay` to the power of its distance from the head."""
    spared: set[str] = getattr(model, "no_weight_decay", set)()
    if not (distance_of := getattr(model, "distance_from_head", None)):
        from timm.optim import param_groups_layer_decay

        return param_groups_layer_decay(model, weight_decay, no_weight_decay_list=spared, layer_decay=layer_decay)
    groups: dict[tuple[int, bool], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        distance, decays = distance_of(name), parameter.ndim > 1 and name not in spared
        settings = {"params": [], "lr_scale": layer_decay**distance, "weight_decay": weight_decay * decays}
        groups.setdefault((distance, decays), settings)["params"].append(parameter)
    return list(groups.values())


def adamw(groups: Groups, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> torch.optim.Optimizer:
    """The loop sets the learning rate before each step."""
    kind = next(parameter for group in groups for parameter in group["params"]).device.type
    if kind == "xla":
        return TracedAdamW(groups, 0.0, betas, eps, weight_decay=0.0)
    return torch.optim.AdamW(groups, 0.0, betas, eps, weight_decay=0.0, fused=kind in ("cpu", "cuda"))


class TracedAdamW(torch.optim.AdamW):
    """AdamW for XLA, whose changing factors reach the device as data."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            trained = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not trained:
                continue
            for parameter in trained:
                if not self.state[parameter]:  # uploaded, not traced, so that the first step's graph is the usual one
                    for name in ("exp_avg", "exp_avg_sq"):
                        self.state[parameter][name] = misc.backend().like(torch.zeros(parameter.shape), parameter)
                    self.state[parameter]["step"] = torch.tensor(0.0)
                self.state[parameter]["step"] += 1
            (beta1, beta2), lr, count = group["betas"], group["lr"], int(self.state[trained[0]]["step"])
            factors = [1 - lr * group["weight_decay"], lr / (1 - beta1**count), (1 - beta2**count) ** -0.5]
            shrink, rate, unbias = misc.backend().changing(factors, trained[0].device)
            for parameter in trained:
                mean, square = self.state[parameter]["exp_avg"], self.state[parameter]["exp_avg_sq"]
                mean.mul_(beta1).add_(parameter.grad * (1 - beta1))
                square.mul_(beta2).add_(parameter.grad.square() * (1 - beta2))
                parameter.mul_(shrink).sub_(rate * mean / (square.sqrt() * unbias + group["eps"]))


class _WithVelocity(torch.optim.Optimizer):
    """Updates each parameter on its own. It skips an fp16 overflow on the device, so the scaler need not wait."""

    _step_supports_amp_scaling = True  # GradScaler then sets `found_inf` and `grad_scale` for the time of a step
    _velocity_name: str

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        overflows, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        for group in self.param_groups:
            if not group["params"]:
                continue
            [lr] = misc.backend().changing([group["lr"]], group["params"][0].device)
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                gradient = parameter.grad if scale is None else parameter.grad / scale
                velocity = _buffer(self, parameter, self._velocity_name)
                if overflows is None:
                    self._update(parameter, velocity, gradient, lr, group)
                    continue
                new_parameter, new_velocity = parameter.clone(), velocity.clone()
                self._update(new_parameter, new_velocity, gradient, lr, group)
                parameter.copy_(torch.where(overflows > 0, parameter, new_parameter))
                velocity.copy_(torch.where(overflows > 0, velocity, new_velocity))

    def _update(self, parameter: Tensor, velocity: Tensor, gradient: Tensor, lr: Any, group: dict[str, Any]) -> None:
        """Changes `parameter` and `velocity` in place."""
        raise NotImplementedError


class LARS(_WithVelocity):
    """You et al. 2017. One-dimensional parameters are neither scaled nor decayed."""

    _velocity_name = "mu"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.0,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        trust_coefficient: float = 0.001,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "trust_coefficient": trust_coefficient,
        }
        super().__init__(params, defaults)

    def _update(self, parameter: Tensor, velocity: Tensor, gradient: Tensor, lr: Any, group: dict[str, Any]) -> None:
        if parameter.ndim > 1:
            gradient = gradient + group["weight_decay"] * parameter
            size, change = whole(parameter.norm()), whole(gradient.norm())
            trust = torch.where((size > 0) & (change > 0), group["trust_coefficient"] * size / change, 1.0)
            gradient = gradient * trust
        velocity.mul_(group["momentum"]).add_(gradient)
        parameter.sub_(velocity * lr)


class Muon(_WithVelocity):
    """The CIFAR recipe's: Nesterov SGD, where `with_muon` builds on AdamW.

    In groups marked `orthogonal`, updates are Muon's, and filters are kept at unit norm on average (Jordan 2024).
    """

    _velocity_name = "momentum_buffer"

    def __init__(self, groups: Groups, momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": momentum, "weight_decay": 0.0, "orthogonal": False})

    def _update(self, parameter: Tensor, velocity: Tensor, gradient: Tensor, lr: Any, group: dict[str, Any]) -> None:
        gradient = gradient + group["weight_decay"] * parameter
        velocity.mul_(group["momentum"]).add_(gradient)
        update = gradient + group["momentum"] * velocity
        if group["orthogonal"]:
            parameter.mul_(len(parameter) ** 0.5 / whole(parameter.norm()))
            [update] = orthogonalised([update], iterations=3)
        parameter.sub_(update * lr)


def _buffer(optimizer: torch.optim.Optimizer, parameter: Tensor, name: str) -> Tensor:
    if name not in optimizer.state[parameter]:
        optimizer.state[parameter][name] = misc.backend().like(torch.zeros(parameter.shape), parameter)
    return optimizer.state[parameter][name]
