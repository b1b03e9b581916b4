"""What the engines ask of a model. They always call its outermost `forward`, so no subclass or wrapper is passed by."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from .errors import ModelError

Losses = Tensor | Mapping[str, Tensor]  # of each image. With names, "loss" is trained on and the others are logged


@runtime_checkable
class Autoencoder(Protocol):
    """Called with images and masks it gives `(loss, pred, mask)`, and with `output="losses"` each image's loss."""

    def losses(self, imgs: Tensor, pred: Tensor, mask: Tensor) -> Losses: ...

    def targets(self, patches: Tensor) -> Tensor: ...


@runtime_checkable
class Classifier(Protocol):
    """Called with images it gives logits, and with `output="features"` what its head sees."""

    def get_classifier(self) -> nn.Module: ...


def wrapping(model: nn.Module) -> list[nn.Module]:
    """The model and, from the outside in, what torch.compile, DDP and their like have wrapped."""
    children = dict(model.named_children())
    inner = children.get("_orig_mod", children.get("module"))
    return [model] if inner is None else [model, *wrapping(inner)]


def takes_output(model: nn.Module) -> bool:
    return all(
        any(each.name == "output" or each.kind is each.VAR_KEYWORD for each in parameters.values())
        for parameters in (inspect.signature(layer.forward).parameters for layer in wrapping(model))
    )


def features(model: Any, imgs: Tensor) -> Tensor:
    if takes_output(model):
        return model(imgs, output="features")
    if not hasattr(model, "features"):
        raise ModelError(f"{type(model).__name__} gives no features: it needs a method features(imgs)")
    return model.features(imgs)


def gives_image_losses(model: nn.Module) -> bool:
    return isinstance(wrapping(model)[-1], Autoencoder) and takes_output(model)


def image_losses(model: Callable[..., Any], *batch: Tensor) -> Losses:
    """For a model that `gives_image_losses`."""
    advice = 'a forward that takes `output` or **keywords must give each image\'s loss for output="losses"'
    try:
        losses = model(*batch, output="losses")
    except ValueError as error:  # as when it unpacks (loss, pred, mask)
        error.add_note(advice)
        raise
    if not isinstance(losses, (Tensor, Mapping)):
        raise ModelError(f"{advice}, not a {type(losses).__name__}. Without those parameters it is not asked to")
    return losses


def batch_loss(model: Callable[..., Any], *batch: Tensor) -> Losses:
    """For any other, which returns its loss, alone or as the first of several things."""
    returned = model(*batch)
    return returned if isinstance(returned, (Tensor, Mapping)) else returned[0]


def batch_means(losses: Losses) -> Losses:
    return losses.mean() if isinstance(losses, Tensor) else {name: each.mean() for name, each in losses.items()}
