"""transformers' folders of any vision encoder, read and written by the library itself."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..architectures import as_size
from ..card import ModelCard
from ..errors import ModelError
from ..transformers_net import (
    TransformersConfig,
    TransformersNet,
    encoder_class,
    plain_arguments,
    pooler_argument,
    quiet_library,
)
from .files import read_folder_state, read_json
from .image_processors import library_card, preprocessor_of
from .transformers_vit import class_names_in, labels_of
from .weights import Weights


def read_any(folder: Path, source: str, hints: dict[str, Any]) -> Weights:
    """Of a model for images and text, such as CLIP, it takes the image tower."""
    whole = read_json(folder / "config.json")
    with quiet_library() as transformers:
        model_type, arguments = _image_tower(whole, transformers)
        model_class, own_config = encoder_class(model_type, arguments)
        stored = read_folder_state(folder)  # by us, so that no file can run code
        encoder, has_pooler = _loaded(model_class, own_config, stored, source)
        channels = getattr(own_config, "num_channels", 3)
        card, size = library_card(folder, channels, hints, source)
        config = TransformersConfig(
            model=model_type,
            model_args=plain_arguments(own_config.to_dict()),
            input_size=size or as_size(getattr(own_config, "image_size", None) or 224),
            in_chans=channels,
            has_pooler=has_pooler,
            embed_dim=0,
            has_stages=False,
        )
        net = _measured(config, encoder, source)
        state, notes = net.state_dict(), tuple[str, ...]()
        if any(name.endswith("ForImageClassification") for name in whole.get("architectures") or ()):
            if head := _head_in(whole, stored, net, transformers):
                labels = whole.get("id2label") or {index: f"LABEL_{index}" for index in range(len(head.weight))}
                card = replace(card, class_names=class_names_in(labels))
                state |= head.state_dict(prefix="head.")
            else:
                notes = (f"the head of {source} is left out, since it is no linear layer on the features",)
    return Weights(replace(net.config, nb_classes=len(card.class_names)), state, card, source, notes)


def _image_tower(settings: dict[str, Any], transformers: Any) -> tuple[str, dict[str, Any]]:
    model_type = str(settings.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING or not isinstance(tower := settings.get("vision_config"), dict):
        return model_type, settings
    tower_class = transformers.CONFIG_MAPPING[model_type].sub_configs.get("vision_config")
    return str(getattr(tower_class, "model_type", None) or tower.get("model_type")), tower


def _loaded(model_class: Any, config: Any, stored: dict[str, Tensor], source: str) -> tuple[Any, bool]:
    """The encoder, and whether it has the pooler of its class. No weight may stay random."""
    for has_pooler in (True, False):
        keywords = pooler_argument(model_class, has_pooler)
        encoder, report = _from_state(model_class, config, stored, **keywords)
        if not (missing := sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))):
            return encoder, has_pooler
    raise ModelError(f"{source} has no weights that fit {missing[0]} of transformers' {model_class.__name__}")


def _from_state(model_class: Any, config: Any, stored: dict[str, Tensor], **keywords: Any) -> tuple[Any, dict]:
    return model_class.from_pretrained(
        None, config=config, state_dict=dict(stored), dtype=torch.float32, output_loading_info=True, **keywords
    )


@torch.no_grad()
def _measured(config: TransformersConfig, encoder: Any, source: str) -> TransformersNet:
    encoder._weight_conversions = None  # or its tensors would be named as in this very file, and not as in any
    blank = torch.zeros(1, config.in_chans, *config.input_size)
    try:
        hidden = TransformersNet(config, encoder).eval().outputs(blank, of_layers=True).hidden_states
    except TypeError as error:
        raise ModelError(f"{source} needs more than an image of one size ({error}): take another model") from None
    config = replace(config, has_stages=hidden[0].ndim == 4 or len({each.shape for each in hidden}) > 1)
    width = TransformersNet(config, encoder).features(blank).shape[1]
    return TransformersNet(replace(config, embed_dim=width), encoder).eval()


def _head_in(settings: dict[str, Any], stored: dict[str, Tensor], net: TransformersNet, transformers: Any) -> Any:
    if not (classifier_class := _classifier_class(settings["model_type"], transformers)) or "vision_config" in settings:
        return None
    labels = len(settings.get("id2label") or range(settings.get("num_labels", 2)))
    config = encoder_class(net.config.model, net.config.model_args)[1]
    config.num_labels = labels
    classifier, report = _from_state(classifier_class, config, stored)
    return None if report["missing_keys"] else _head_on_our_features(classifier, net)


def _classifier_class(model_type: str, transformers: Any) -> Any:
    found = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(transformers.CONFIG_MAPPING[model_type], None)
    return found[0] if isinstance(found, tuple) else found


@torch.no_grad()
def _head_on_our_features(classifier: Any, net: TransformersNet) -> nn.Linear | None:
    """The classifier's last linear layer, if that gives its logits from the features that `net` computes."""
    head = [layer for layer in classifier.modules() if isinstance(layer, nn.Linear)][-1]
    imgs = torch.randn(1, net.config.in_chans, *net.config.input_size, generator=torch.Generator().manual_seed(0))
    if head.in_features != net.config.embed_dim or head.bias is None:
        return None
    expected = classifier.eval()(pixel_values=imgs, **net.keywords).logits
    found = head(net.features(imgs))
    return head if found.shape == expected.shape and torch.allclose(found, expected, 1e-4, 1e-5) else None


def as_librarys_model(net: TransformersNet, head: dict[str, Tensor], card: ModelCard) -> Any:
    """The encoder, or with a `head` the library's classifier. None if that would compute something else."""
    if not net.config.nb_classes:
        return net.encoder
    with quiet_library() as transformers, torch.random.fork_rng(devices=[]):
        if not (classifier_class := _classifier_class(net.config.model, transformers)):
            return None
        config = type(net.encoder.config)(**net.encoder.config.to_dict() | labels_of(card, net.config.nb_classes))
        classifier = classifier_class(config)
    fits = not classifier.base_model.load_state_dict(net.encoder.state_dict(), strict=False).missing_keys
    if not fits or not (linear := _head_on_our_features(classifier, net)):
        return None
    if head:
        linear.load_state_dict(head)
    return classifier


def save_with_library(model: Any, net: TransformersNet, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Writes the weights, and returns the contents of config.json and preprocessor_config.json."""
    with quiet_library():
        model.save_pretrained(folder)
    return read_json(folder / "config.json"), preprocessor_of(net.config, net.card)
