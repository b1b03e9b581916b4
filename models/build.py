"""From an architecture to a module, and the plain form in which checkpoints hold both."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, TypeVar, get_type_hints

from torch import nn

from .architectures import (
    ConvMAEConfig,
    EncoderConfig,
    HeadConfig,
    ImageConfig,
    MAEConfig,
    NamedNetConfig,
    ViTConfig,
    named_sizes,
)
from .biggan import BigGANConfig, Generator
from .card import ModelCard
from .conv_mae import ConvAutoencoder
from .descriptors import Descriptors, DescriptorsConfig
from .dinov2 import Dinov2, Dinov2Config
from .ensemble import Ensemble, EnsembleConfig
from .errors import ModelError
from .limits import check_fields
from .mae import MaskedAutoencoder
from .migration import FORMAT_VERSION
from .named_nets import OWN_NAMES, build_named_net
from .probe import set_probe
from .protocols import Classifier, takes_output
from .registry import Registry
from .segmenter import Segmenter, SegmenterConfig
from .transformers_net import TransformersConfig, TransformersNet
from .vit import VisionTransformer

Config = ImageConfig
_ModelClass = TypeVar("_ModelClass", bound=type[nn.Module])


@dataclasses.dataclass(frozen=True)
class Kind:
    make: Callable[[Any], nn.Module]
    config_class: type[Any]
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)  # of a new model's fields
    encoder: str = ""


def backbone_config(config: SegmenterConfig) -> Any:
    fields = dict(config.backbone)
    MODELS.find(kind := fields.pop("kind"), "this segmenter")
    return configure(kind, fields | {"input_size": config.padded_size})


def _ensemble(config: EnsembleConfig) -> Ensemble:
    networks = []
    for fields in map(dict, config.members):
        MODELS.find(kind := fields.pop("kind"), "this ensemble")
        networks.append(build(configure(kind, fields)))
    return Ensemble(config, networks)


MODELS = Registry(
    "model",
    mae=Kind(MaskedAutoencoder, MAEConfig),
    conv_mae=Kind(ConvAutoencoder, ConvMAEConfig, encoder="encoder"),
    vit=Kind(VisionTransformer, ViTConfig),
    dinov2=Kind(Dinov2, Dinov2Config),
    transformers=Kind(TransformersNet, TransformersConfig),
    named=Kind(build_named_net, NamedNetConfig),
    segmenter=Kind(lambda config: Segmenter(config, build(backbone_config(config))), SegmenterConfig),
    descriptors=Kind(Descriptors, DescriptorsConfig),
    ensemble=Kind(_ensemble, EnsembleConfig),
    biggan=Kind(Generator, BigGANConfig),
)
KINDS: dict[str, type[Config]] = {name: MODELS[name].config_class for name in ("mae", "vit", "named")}


def register_model(
    name: str, config_class: type[Config] | None = None, *, encoder: str = "", **defaults: Any
) -> Callable[[_ModelClass], _ModelClass]:
    """Lets `--model NAME` and checkpoints name a module that is built from one argument, its config.

    The config is a frozen dataclass of plain values: a `HeadConfig` for a classifier, an `MAEConfig` for an
    autoencoder, else an `ImageConfig`. Unless its class is given, it is the annotation of `__init__`'s `config`.
    `defaults` are values of its fields, so one class can be registered in several sizes.

    `encoder` names a submodule that is a model in its own right, such as a `VisionTransformer`. The checkpoint then
    stands for that part, which needs no plugin, and `#model` after its name for the whole.
    """
    add = MODELS.register(name)
    if named_sizes(name) or name in OWN_NAMES:
        raise ModelError(f'the model "{name}" is built in: register yours under another name')

    def register(model_class: _ModelClass) -> _ModelClass:
        constructors = (vars(owner)["__init__"] for owner in model_class.__mro__ if "__init__" in vars(owner))
        found = config_class or next(filter(None, (get_type_hints(each).get("config") for each in constructors)), None)
        if not (isinstance(found, type) and issubclass(found, ImageConfig)):
            raise ModelError(f'the model "{name}" needs `__init__(self, config: C)`, where C extends an ImageConfig')
        if "__dataclass_fields__" not in vars(found):
            raise ModelError(f"{found.__name__} needs @dataclass(frozen=True, kw_only=True), or its fields are lost")
        if "kind" in field_names(found):
            raise ModelError(f'checkpoints keep the name of a model as "kind": rename that field of {found.__name__}')
        if unknown := defaults.keys() - field_names(found):
            raise ModelError(f'the model "{name}" is given {min(unknown)}, which is no field of {found.__name__}')
        add(Kind(model_class, found, _own_defaults(found) | defaults, encoder))
        return model_class

    return register


def _own_defaults(config_class: type[Config]) -> dict[str, Any]:
    ours = [field for each in KINDS.values() for field in dataclasses.fields(each)]
    own = [field for field in dataclasses.fields(config_class) if field not in ours]
    return {field.name: field.default for field in own if field.default is not dataclasses.MISSING}


def configure(kind: str, fields: dict[str, Any]) -> Any:
    """The config from which `build` makes that kind of model."""
    for field in dataclasses.fields(MODELS[kind].config_class):
        if field.name not in fields and field.default is field.default_factory is dataclasses.MISSING:
            raise ModelError(f'the model "{kind}" has no value for its field {field.name}')
    tuples = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}  # JSON has none
    return MODELS[kind].config_class(**fields | tuples | {"registered_as": kind if kind in MODELS.added else ""})


def kind_of(config: Any, model: object = None) -> str | None:
    """The name under which this config's model is registered. `model` decides where several take such a config."""
    if name := getattr(config, "registered_as", ""):
        return name
    takers = [name for name, kind in MODELS.items() if kind.config_class is type(config)]
    makers = [name for owner in type(model).__mro__ for name in takers if MODELS[name].make is owner]
    return next(iter(makers + takers), None)


def build(config: Config) -> nn.Module:
    inherited = (name for name, config_class in KINDS.items() if isinstance(config, config_class))
    name = kind_of(config) or next(inherited, None)
    if name is None:
        raise ModelError(f"no model takes a {type(config).__name__}: decorate its class with @register_model")
    check_fields(vars(config), f'the model "{name}"')  # the rule of `load`, so that whatever trains can be loaded
    model: Any = MODELS.find(name).make(config)
    if name in MODELS.added:
        try:
            json.dumps(vars(config))
        except TypeError as error:  # now, and not when a run's checkpoint turns out to be unreadable
            raise ModelError(f'the config of "{name}" may hold only numbers, text and tuples: {error}') from None
        model.config, model.card = getattr(model, "config", config), getattr(model, "card", ModelCard())
        if isinstance(config, HeadConfig) and not (takes_output(model) and isinstance(model, Classifier)):
            raise ModelError(f'the classifier "{name}" needs get_classifier() and forward(imgs, output): see Backbone')
        if (part := MODELS[name].encoder) and not hasattr(dict(model.named_modules()).get(part), "config"):
            raise ModelError(f'the model "{name}" has no submodule "{part}" with a config, to be its encoder')
    if isinstance(config, HeadConfig) and config.probe_settings:
        set_probe(model, **config.probe_settings)
    return model


def describe(model: Any) -> dict[str, Any]:
    """The entries that a checkpoint needs beside the weights, for `load` to rebuild `model`."""
    architecture, normalization = architecture_of(model), dataclasses.asdict(model.card)
    entries = {
        "format_version": FORMAT_VERSION,
        "architecture": architecture,
        "class_names": list(normalization.pop("class_names")),
        "task": {"task": normalization.pop("task"), "fitted": normalization.pop("fitted")},
        "normalization": normalization,
    }
    kind, is_added = MODELS.get(architecture["kind"]), architecture["kind"] in MODELS.added
    if kind and kind.encoder:
        encoder = architecture_of(model.get_submodule(kind.encoder))
        entries["encoder_part"] = {"name": kind.encoder, "architecture": encoder}
    elif kind and is_added and kind.config_class.as_classifier is EncoderConfig.as_classifier:
        # It is fine-tuned in our own ViT, for which nobody should need its plugin.
        entries["as_vit"] = {"kind": "vit"} | {name: architecture[name] for name in sorted(field_names(EncoderConfig))}
    return entries


def architecture_of(model: Any) -> dict[str, Any]:
    """A model that is not registered goes by its class's name, under which `load` then asks for it."""
    fields = {name: value for name, value in dataclasses.asdict(model.config).items() if name != "registered_as"}
    return {"kind": kind_of(model.config, model) or type(model).__name__.removeprefix("FSDP"), **fields}


def field_names(config_class: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config_class)} - {"registered_as"}
