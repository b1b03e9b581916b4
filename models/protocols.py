"""What the engines ask of a model. They always call its outermost `forward`, so no subclass or wrapper is passed by."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from .architectures import MAEConfig
from .errors import ModelError

Losses = Tensor | Mapping[str, Tensor]  # of each image. With names, "loss" is trained on and the others are logged
_ADVICE = (
    'a forward that takes `output` or **keywords must give each image\'s loss for output="losses", as a tensor or as '
    '"loss" in a dict. To return (loss, pred, mask) alone, declare it as forward(self, imgs, ids_keep, ids_restore)'
)


@runtime_checkable
class Autoencoder(Protocol):
    """Called with images and masks it gives `(loss, pred, mask)`, and with `output="losses"` each image's loss."""

    config: MAEConfig

    def losses(self, imgs: Tensor, pred: Tensor, mask: Tensor) -> Losses: ...

    def targets(self, patches: Tensor) -> Tensor: ...


@runtime_checkable
class Classifier(Protocol):
    """Called with images it gives logits, and with `output="features"` what its head sees."""

    def get_classifier(self) -> nn.Module: ...


def _wrapping(model: nn.Module) -> list[nn.Module]:
    """The model and, from the outside in, what torch.compile, DDP and their like have wrapped."""
    children = dict(model.named_children())
    inner = children.get("_orig_mod", children.get("module"))
    return [model] if inner is None else [model, *_wrapping(inner)]


def takes_output(model: nn.Module) -> bool:
    return all(
        any(each.name == "output" or each.kind is each.VAR_KEYWORD for each in parameters.values())
        for parameters in (inspect.signature(layer.forward).parameters for layer in _wrapping(model))
    )


def features(model: Any, imgs: Tensor) -> Tensor:
    if takes_output(model):
        return model(imgs, output="features")
    if not hasattr(model, "features"):
        raise ModelError(f"{type(model).__name__} gives no features: it needs a method features(imgs)")
    return model.features(imgs)


def feature_width(model: Any) -> int:
    """Of a model on the CPU, which it leaves in eval mode."""
    with torch.no_grad():
        return features(model.eval(), torch.zeros(1, model.config.in_chans, *model.config.input_size)).shape[1]


def losses_of(model: nn.Module) -> Callable[..., Losses]:
    """A function of images and masks. It gives each image's loss where the model can, and else the batch's."""
    layers = _wrapping(model)
    if not (isinstance(layers[-1], Autoencoder) and takes_output(model)):
        return partial(_first_result, model)
    forwards = [layer.forward for layer in layers[:-1] if not type(layer).__module__.startswith("torch.")]
    knows = all("output" in inspect.signature(forward).parameters for forward in (*forwards, layers[-1].forward))
    return partial(_each_images_loss, model, knows)


def _first_result(model: nn.Module, *batch: Tensor) -> Losses:
    returned = model(*batch)
    return returned if isinstance(returned, (Tensor, Mapping)) else returned[0]


def _each_images_loss(model: nn.Module, knows_output: bool, *batch: Tensor) -> Losses:
    """A forward that only passes `output` on may take the losses for `(loss, pred, mask)`, and keep the first."""
    try:
        losses = model(*batch, output="losses")
    except ValueError as error:
        if not knows_output:
            error.add_note(_ADVICE)
        raise
    loss = losses.get("loss") if isinstance(losses, Mapping) else losses
    if not isinstance(loss, Tensor) or (loss.ndim == 0 and not knows_output):
        raise ModelError(_ADVICE)
    return losses


def batch_means(losses: Losses) -> Losses:
    return losses.mean() if isinstance(losses, Tensor) else {name: each.mean() for name, each in losses.items()}
