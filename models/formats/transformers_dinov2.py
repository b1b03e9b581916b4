"""transformers' DINOv2 folders, in both directions, without importing transformers."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..architectures import as_size
from ..card import ModelCard
from ..dinov2 import Dinov2Config
from ..errors import ModelError
from .files import read_folder_state, read_json
from .folders import PROCESSOR_FILE
from .image_processors import output_size, preprocessor_of, processor_card, processor_settings
from .transformers_vit import FIELDS, class_names_in, joined_state, labels_of, split_state
from .weights import Weights

MODEL_TYPES = {"dinov2": "Dinov2", "dinov2_with_registers": "Dinov2WithRegisters"}
_PREFIXES = {
    "cls_token": "embeddings.cls_token",
    "reg_token": "embeddings.register_tokens",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj.": "embeddings.patch_embeddings.projection.",
    "blocks.": "encoder.layer.",
    "norm.": "layernorm.",
    "head.": "classifier.",
}
_IN_BLOCK = {
    ".attn.proj.": ".attention.output.dense.",
    ".attn.qkv.": ".attention.attention.query.",
    ".ls1.gamma": ".layer_scale1.lambda1",
    ".ls2.gamma": ".layer_scale2.lambda1",
}
_IN_GATED_BLOCK = _IN_BLOCK | {".mlp.fc1.": ".mlp.weights_in.", ".mlp.fc2.": ".mlp.weights_out."}
_MASK_TOKEN = "embeddings.mask_token"  # only DINOv2's own pretraining uses it


def read_dinov2(folder: Path, source: str, hints: dict[str, Any]) -> Weights:
    theirs = read_json(folder / "config.json")
    swiglu, model_type = theirs.get("use_swiglu_ffn", False), theirs["model_type"]
    stored = {key.removeprefix(f"{model_type}."): value for key, value in read_folder_state(folder).items()}
    stored.pop(_MASK_TOKEN, None)
    state = joined_state(stored, _PREFIXES, _IN_GATED_BLOCK if swiglu else _IN_BLOCK)
    if "reg_token" in state and not state["reg_token"].numel():
        del state["reg_token"]

    fields = {ours: theirs[name] for ours, name in FIELDS.items() if name in theirs}
    height, width = as_size(theirs["image_size"])
    if height != width:
        raise ModelError(f"{source} has positions for {height}×{width} pixels, and DINOv2's are for a square")
    settings = processor_settings(folder, model_type, source)
    if (folder / PROCESSOR_FILE).exists():
        fields["input_size"] = output_size(settings) or fields["input_size"]  # 224, where image_size is 518
    classes = len(state.get("head.weight", ()))
    config = Dinov2Config(
        **fields,
        mlp_ratio=theirs.get("mlp_ratio", 4),
        swiglu=swiglu,
        registers=state["reg_token"].shape[1] if "reg_token" in state else 0,
        position_side=height // theirs["patch_size"],
        antialias=model_type == "dinov2_with_registers",
        nb_classes=classes,
        joint_pool=classes > 0,
    )
    labels = theirs.get("id2label", {}) if classes else {}
    names = class_names_in(labels)
    card = processor_card(settings, config.in_chans, names, hints, source)
    size, notes = as_size(hints.get("input_size") or config.input_size), []
    if any(side % config.patch_size for side in size):
        seen = "×".join(str(side - side % config.patch_size) for side in size)
        notes.append(f"{source} sees whole patches of {config.patch_size} pixels: the top left {seen} of each image")
    return Weights(config, state, card, source, tuple(notes))


def dinov2_to_transformers(
    config: Dinov2Config, state: dict[str, Tensor], card: ModelCard
) -> tuple[dict[str, Tensor], dict[str, Any], dict[str, Any]]:
    """The contents of model.safetensors, config.json and preprocessor_config.json."""
    model_type = "dinov2_with_registers" if config.antialias else "dinov2"
    tensors = split_state(state, _PREFIXES, _IN_GATED_BLOCK if config.swiglu else _IN_BLOCK)
    tensors[_MASK_TOKEN] = torch.zeros(1, config.embed_dim)
    theirs: dict[str, Any] = {name: getattr(config, ours) for ours, name in FIELDS.items()}
    theirs |= {
        "model_type": model_type,
        "architectures": [MODEL_TYPES[model_type] + ("ForImageClassification" if config.nb_classes else "Model")],
        "image_size": config.position_side * config.patch_size,
        "mlp_ratio": config.mlp_ratio,
        "use_swiglu_ffn": config.swiglu,
    }
    if config.antialias:
        theirs["num_register_tokens"] = config.registers
        tensors.setdefault(_PREFIXES["reg_token"], torch.zeros(1, 0, config.embed_dim))
    if config.nb_classes:
        theirs |= labels_of(card, config.nb_classes)
        if not config.joint_pool:  # theirs always takes the class token and the mean patch
            halves = [tensors["classifier.weight"], torch.zeros_like(tensors["classifier.weight"])]
            tensors["classifier.weight"] = torch.cat(halves[::-1] if config.global_pool else halves, dim=1)
        tensors = {key if key.startswith("classifier.") else f"{model_type}.{key}": t for key, t in tensors.items()}
    return tensors, theirs, preprocessor_of(config, card)
