"""Writing a model in other libraries' layouts, which then load with none of our code."""

import json
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from ..architectures import ConvMAEConfig, EncoderConfig, MAEConfig, NamedNetConfig, ViTConfig
from ..biggan import BigGANConfig, Generator
from ..build import MODELS, describe, kind_of
from ..card import ModelCard
from ..dinov2 import Dinov2Config
from ..ensemble import EnsembleConfig
from ..errors import ModelError
from ..named_nets import OWN_NAMES, head_name, timm_recipe
from ..probe import probe_kind
from ..protocols import features
from ..record import RECORD_FILE
from ..segmenter import SegmenterConfig
from ..transformers_net import TransformersConfig
from .folders import PROCESSOR_FILE
from .onnx_export import TOLERANCE, write_onnx
from .transformers_any import as_librarys_model, save_with_library
from .transformers_dinov2 import dinov2_to_transformers
from .transformers_vit import to_transformers

TIMM_EPS = 1e-6  # of its ViTs' LayerNorm, which its files cannot set
_PROBLEM_TYPES = {"multilabel": "multi_label_classification", "regression": "regression"}  # as transformers names them


def why_unsupported(model: Any) -> dict[str, str | None]:
    """For each format, why it cannot express this model, or None if it can."""
    config = model.config
    if (kind := kind_of(config, model)) in MODELS.added:
        unknown = f'it has no "{kind}", which is a plugin\'s'
        return {"timm": unknown, "transformers": unknown, "safetensors": None, "onnx": None}
    if isinstance(config, SegmenterConfig):
        unknown = "it has no such segmentation head"
        return {"timm": unknown, "transformers": unknown, "safetensors": None, "onnx": None}
    if isinstance(config, EnsembleConfig):
        unknown = "it has no model that joins several networks"
        return {"timm": unknown, "transformers": unknown, "safetensors": None, "onnx": None}
    if (probe := probe_kind(config)) != "linear":
        unknown = f"it has no head like the {probe} probe's"
        return {"timm": unknown, "transformers": unknown, "safetensors": None, "onnx": None}
    if isinstance(config, TransformersConfig):
        other = (
            None if as_librarys_model(model, {}, model.card) else "its classifier is no linear layer on these features"
        )
        return {"timm": "it has no such architecture", "transformers": other, "safetensors": None, "onnx": None}
    if isinstance(config, Dinov2Config):
        joint = "its ViT has no head on both the class token and the patches" if config.joint_pool else None
        return {"timm": joint or _why_eps_matters(model), "transformers": None, "safetensors": None, "onnx": None}
    foreign = isinstance(config, BigGANConfig | ConvMAEConfig) or getattr(config, "model", None) in OWN_NAMES
    transformers = None
    if not isinstance(config, EncoderConfig):
        transformers = "it takes only our ViTs"
    elif isinstance(config, ViTConfig) and config.global_pool:
        transformers = "it has no mean-pooled ViT classifier (fine-tune with --cls_token for that)"
    elif isinstance(config, MAEConfig) and config.cross_decoder:
        transformers = "it has no cross-attention decoder"
    elif isinstance(config, MAEConfig) and config.target != "pixels":
        transformers = "its ViT-MAE predicts only pixels"
    elif isinstance(config, MAEConfig) and config.decoder_downsampling > 1:
        transformers = "it has no downsampled decoder"
    elif isinstance(config, MAEConfig) and config.input_size[0] != config.input_size[1]:
        transformers = "its ViT-MAE takes only square images"
    return {
        "timm": "it has no such architecture" if foreign else _why_eps_matters(model),
        "transformers": transformers,
        "safetensors": None,
        "onnx": "only a BigGAN's generator is exported" if foreign and _entry(model) == "D" else None,
    }


def _why_eps_matters(model: Any) -> str | None:
    """Scaling the weights could make up for timm's eps exactly, but they would then train differently."""
    if not isinstance(model.config, EncoderConfig) or model.config.norm_eps == TIMM_EPS:
        return None
    as_timms = deepcopy(model)
    for module in as_timms.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = TIMM_EPS
    images = torch.randn(2, model.config.in_chans, *model.config.input_size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected, found = features(model, images), features(as_timms, images)
    if (change := (found - expected).abs().max() / expected.abs().max()) <= TOLERANCE:
        return None
    return f"its LayerNorm has eps {TIMM_EPS:g}, not {model.config.norm_eps:g}, which changes features by {change:.1%}"


def export(model: Any, format: str, folder: Path) -> list[str]:
    """Writes into an empty `folder`, and returns what the user should know about the result."""
    reasons = why_unsupported(model)
    if reasons[format]:
        others = ", ".join(name for name, reason in reasons.items() if reason is None)
        raise ModelError(f"{format} cannot express this model: {reasons[format]}. These formats can: {others}")
    notes = _WRITERS[format](model, folder)
    if record := getattr(model, "record", None):
        record.write(folder)
        notes.append(f"{RECORD_FILE} keeps later runs from scoring on training images. Delete it before publishing")
    if bands := model.card.bands:
        notes.append(
            f"the model takes the bands {' '.join(map(str, bands))} of {model.card.stored_bands}, counted from 0"
        )
    if model.card.full_precision:
        notes.append("the model takes 16-bit values divided by 65,535, or floats as stored, and then mean and std")
    return notes


def _write_timm(model: Any, folder: Path) -> list[str]:
    config, card, state, notes = model.config, model.card, _plain_state(model), []
    theirs: dict[str, Any] = {"num_classes": getattr(config, "nb_classes", 0)}
    if isinstance(config, NamedNetConfig):
        theirs["architecture"], theirs["model_args"] = timm_recipe(config)
    else:
        is_mae = isinstance(config, MAEConfig)
        shared = ("patch_size", "in_chans", "embed_dim", "depth", "num_heads", "mlp_ratio")
        theirs["architecture"] = "vit_base_patch16_224"
        theirs["model_args"] = {name: getattr(config, name) for name in shared} | {
            "img_size": config.input_size,
            "global_pool": "avg" if is_mae or config.global_pool else "token",
            "fc_norm": not is_mae and config.global_pool,
        }
        if isinstance(config, Dinov2Config):
            state = _as_timms_dinov2(model, state, theirs)
        else:
            theirs["vision_recipes"] = {name: getattr(config, name) for name in ("num_heads", "input_size", "norm_eps")}
        if is_mae:
            state = {key: value for key, value in state.items() if not key.startswith(("decoder", "mask_token"))}
            notes.append("timm has no decoder, so this is the encoder. It returns the features that `embed` does")
    if card.class_names:
        theirs["label_names"] = card.class_names
    theirs |= _extras(card)
    theirs["pretrained_cfg"] = _preprocessing(model) | {"num_classes": theirs["num_classes"]}
    for name in ("full_precision", "rounding"):  # timm refuses a key there that it does not know
        if name in theirs["pretrained_cfg"]:
            theirs[name] = theirs["pretrained_cfg"].pop(name)
    _write_files(folder, state, {"config.json": theirs})
    return notes


def _as_timms_dinov2(model: Any, state: dict[str, Tensor], theirs: dict[str, Any]) -> dict[str, Tensor]:
    """Adds to `theirs`. timm keeps positions at the input size, and with registers has none for the class token."""
    config, positions = model.config, model.positions().detach()
    theirs["architecture"] = f"vit_{'giant' if config.swiglu else 'small'}_patch14_reg4_dinov2"
    theirs["model_args"] |= {"reg_tokens": config.registers, "fc_norm": False}
    if config.swiglu:
        theirs["model_args"]["mlp_ratio"] = (2 * config.gated_width + 0.5) / config.embed_dim  # it rounds down
    return state | {"cls_token": state["cls_token"] + positions[:, :1], "pos_embed": positions[:, 1:]}


def _write_transformers(model: Any, folder: Path) -> list[str]:
    state, tensors = _plain_state(model), None
    if isinstance(model.config, TransformersConfig):
        head = {key.removeprefix("head."): value for key, value in state.items() if key.startswith("head.")}
        config, preprocessor = save_with_library(as_librarys_model(model, head, model.card), model, folder)
    else:
        convert: Any = dinov2_to_transformers if isinstance(model.config, Dinov2Config) else to_transformers
        tensors, config, preprocessor = convert(model.config, state, model.card)
    config |= _extras(model.card)
    if model.card.task in _PROBLEM_TYPES:
        config["problem_type"] = _PROBLEM_TYPES[model.card.task]
    _write_files(folder, tensors, {"config.json": config, PROCESSOR_FILE: preprocessor})
    if model.card.crop_mode == "center" and "shortest_edge" not in preprocessor["size"]:
        return ["transformers' processor squeezes an image of another shape than the model's: crop it to that first"]
    return []


def _write_safetensors(model: Any, folder: Path) -> list[str]:
    description = describe(model) | {"entry": _entry(model)}
    _write_files(folder, model.state_dict(), {"model.json": description}, vision_recipes=json.dumps(description))
    return []


def _write_onnx(model: Any, folder: Path) -> list[str]:
    description = {"class_names": model.card.class_names} | _extras(model.card)
    description |= {} if isinstance(model.config, BigGANConfig) else _preprocessing(model)
    notes = write_onnx(model, folder, description, _units(model.card))
    if isinstance(model.config, SegmenterConfig):
        notes.append("it takes one window at the image's own scale: pad a smaller image, and tile a larger one")
    return notes


_WRITERS: dict[str, Callable[[Any, Path], list[str]]] = {
    "timm": _write_timm,
    "transformers": _write_transformers,
    "safetensors": _write_safetensors,
    "onnx": _write_onnx,
}


def _entry(model: Any) -> str:
    return ("G" if isinstance(model, Generator) else "D") if isinstance(model.config, BigGANConfig) else "model"


def _preprocessing(model: Any) -> dict[str, Any]:
    names = ["mean", "std"]
    if not isinstance(model.config, SegmenterConfig):  # which neither resizes nor crops
        names += ["crop_pct", "crop_mode", "interpolation", "rounding"]
    card = {name: getattr(model.card, name) for name in names}
    card |= {"full_precision": True} if model.card.full_precision else {}
    return card | {"input_size": (model.config.in_chans, *model.config.input_size)}


def _units(card: ModelCard) -> tuple[Tensor, Tensor] | None:
    """What turns a regression's outputs into its labels' own units, which other libraries' layouts then give."""
    if card.task != "regression":
        return None
    count = len(card.class_names)
    return torch.tensor(card.fitted.get("mean", [0.0] * count)), torch.tensor(card.fitted.get("std", [1.0] * count))


def _extras(card: ModelCard) -> dict[str, Any]:
    """What other libraries' files have no place for."""
    fitted = {} if _units(card) else card.fitted
    task = {} if card.task == "single" else {"vision_recipes_task": {"task": card.task, "fitted": fitted}}
    return task | (
        {"vision_recipes_bands": {"bands": card.bands, "stored_bands": card.stored_bands}} if card.bands else {}
    )


def _plain_state(model: Any) -> dict[str, Tensor]:
    """The same function with the usual parameters: one qkv bias, and a head with its batch norm and units folded in."""
    state = {key: value for key, value in model.state_dict().items() if not key.endswith((".q_bias", ".v_bias"))}
    if isinstance(model.config, NamedNetConfig | TransformersConfig):
        state = model.state_dict()
    else:
        biases = {name: module.qkv_bias() for name, module in model.named_modules() if hasattr(module, "qkv_bias")}
        state |= {f"{name}.qkv.bias": bias.detach() for name, bias in biases.items()}
    if getattr(model.config, "probe_head", False):
        head, (norm, linear) = head_name(model), model.get_classifier()
        weight = linear.weight.detach() / (norm.running_var + norm.eps).sqrt()
        state = {key: value for key, value in state.items() if not key.startswith(f"{head}.")}
        state |= {f"{head}.weight": weight, f"{head}.bias": linear.bias.detach() - weight @ norm.running_mean}
    if units := _units(model.card):
        (mean, std), weight, bias = units, f"{head_name(model)}.weight", f"{head_name(model)}.bias"
        state[weight] = state[weight] * std.view(-1, *[1] * (state[weight].ndim - 1))
        state[bias] = state[bias] * std + mean
    return state


def _write_files(folder: Path, tensors: dict[str, Tensor] | None, documents: dict[str, Any], **metadata: str) -> None:
    if tensors is not None:
        dense = {key: value.contiguous() for key, value in tensors.items()}
        # `save_file` would report a full disk as a SafetensorError.
        (folder / "model.safetensors").write_bytes(save(dense, metadata={"format": "pt", **metadata}))
    for name, content in documents.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
