"""Classifiers that are built by name: timm's models, and our own for small images."""

import re
from functools import cache
from typing import Any, Literal

from torch import Tensor, nn

from .architectures import NamedNetConfig
from .card import ModelCard
from .errors import ModelError
from .fastnet import FastNet
from .smallnet import SmallNet
from .vit import classifier_head

OWN_NAMES = ("fastnet", "resnet18_cifar", "smallnet")
# timm takes these beside a model's own arguments. They would have it open files, download, or build no classifier.
_FACTORY_ARGUMENTS = re.compile(
    r".*pretrained.*|.*checkpoint_path|cache_dir|model_(name|cls|cfg)|variant|feature_cfg|features_only|kwargs_filter"
    r"|pruned|scriptable|exportable|no_jit|device|dtype"
)


def build_named_net(config: NamedNetConfig) -> nn.Module:
    if config.model == "fastnet":
        return FastNet(config)
    if config.model == "smallnet":
        return SmallNet(config)
    if config.widths:
        raise ModelError(f"widths belong to fastnet and smallnet, not to {config.model}")
    import timm  # takes a second, which the other models need not pay

    name, arguments = timm_recipe(config)
    rate: dict[str, Any] = {"drop_path_rate": config.drop_path} if config.drop_path else {}
    try:
        model: Any = timm.create_model(name, num_classes=config.nb_classes, **arguments, **rate)
    except ModelError:
        raise
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        raise ModelError(f"timm cannot build {name} with {arguments | rate}: {error!r}") from None
    if config.model == "resnet18_cifar":  # ImageNet's stem would leave an 8×8 map of a 32×32 image
        model.conv1 = nn.Conv2d(config.in_chans, 64, kernel_size=3, padding=1, bias=False)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
        model.maxpool = nn.Identity()
    if config.probe_head:
        linear = model.get_classifier()
        if not isinstance(linear, nn.Linear):
            raise ModelError(f"{name} cannot be probed: its classifier is not one linear layer")
        model.set_submodule(head_name(model), classifier_head(linear.in_features, config.nb_classes, True, 0.01))
    model.config, model.card = config, ModelCard()
    model.__class__ = _with_our_call(model.__class__)
    return model


@cache
def _with_our_call(timm_class: Any) -> type:
    """A subclass, since a wrapper would change the parameters' names, and timm's factories choose the class."""

    def forward(self: Any, imgs: Tensor, output: Literal["logits", "features", "tokens"] = "logits") -> Tensor:
        if output == "tokens":
            return _as_tokens(self, self.forward_features(imgs))
        return self.forward_head(self.forward_features(imgs), pre_logits=output == "features")

    return type(timm_class.__name__, (timm_class,), {"forward": forward})


def _as_tokens(model: Any, last: Tensor) -> Tensor:
    """[batch, tokens, width], of a sequence or of a map with its channels first or last."""
    if last.ndim != 4:
        return last
    is_last = getattr(model, "output_fmt", None) == "NHWC" or last.shape[1] != model.num_features == last.shape[3]
    return last.flatten(1, 2) if is_last else last.flatten(2).transpose(1, 2)


def timm_recipe(config: NamedNetConfig) -> tuple[str, dict[str, Any]]:
    """The name and arguments under which timm builds this architecture."""
    import timm

    name = "resnet18" if config.model == "resnet18_cifar" else config.model
    if not timm.is_model(name):
        import difflib

        close = difflib.get_close_matches(name, [*OWN_NAMES, *timm.list_models()], n=1)
        raise ModelError(f'there is no model named "{name}".' + (f' Did you mean "{close[0]}"?' if close else ""))
    if refused := [key for key in config.model_args if _FACTORY_ARGUMENTS.fullmatch(key)]:
        raise ModelError(f"model_args may only describe the network, and {refused[0]} does not")
    defaults = timm.get_pretrained_cfg(name)
    sized = {"img_size": config.input_size} if defaults and defaults.fixed_input_size else {}
    return name, {"in_chans": config.in_chans, **sized, **config.model_args}


def head_name(model: Any) -> str:
    head = model.get_classifier()
    head = head[0] if isinstance(head, tuple) else head
    return next(name for name, module in model.named_modules() if module is head)
