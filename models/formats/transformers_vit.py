"""transformers' ViT-MAE and ViT folders, in both directions, without importing transformers."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..architectures import MAEConfig, ViTConfig
from ..card import ModelCard
from .files import read_folder_state, read_json
from .image_processors import preprocessor_of, processor_card, processor_settings
from .weights import Weights

FIELDS = {
    "input_size": "image_size",
    "in_chans": "num_channels",
    "patch_size": "patch_size",
    "embed_dim": "hidden_size",
    "depth": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "norm_eps": "layer_norm_eps",
}
_DECODER_FIELDS = {
    "decoder_embed_dim": "decoder_hidden_size",
    "decoder_depth": "decoder_num_hidden_layers",
    "decoder_num_heads": "decoder_num_attention_heads",
    "norm_pix_loss": "norm_pix_loss",
    "mask_ratio": "mask_ratio",
}
_PREFIXES = {
    "cls_token": "vit.embeddings.cls_token",
    "pos_embed": "vit.embeddings.position_embeddings",
    "patch_embed.proj.": "vit.embeddings.patch_embeddings.projection.",
    "blocks.": "vit.encoder.layer.",
    "norm.": "vit.layernorm.",
    "head.": "classifier.",
    "decoder_blocks.": "decoder.decoder_layers.",
    "mask_token": "decoder.mask_token",
    "decoder_": "decoder.decoder_",
}
_IN_BLOCK = {
    ".norm1.": ".layernorm_before.",
    ".norm2.": ".layernorm_after.",
    ".attn.proj.": ".attention.output.dense.",
    ".attn.qkv.": ".attention.attention.query.",
    ".mlp.fc1.": ".intermediate.dense.",
    ".mlp.fc2.": ".output.dense.",
}
_OTHER_SPELLINGS = {
    r"^(?=embeddings|encoder|layernorm)": "vit.",  # a bare encoder
    r"\.decoder_encoder\.layer\.": ".decoder_layers.",  # as transformers 5 saves the decoder
}
_PROJECTIONS = (".query.", ".key.", ".value.")


def _renamed(key: str, prefixes: dict[str, str], parts: dict[str, str]) -> str:
    for old, new in prefixes.items():
        if key.startswith(old):
            key = new + key.removeprefix(old)
            break
    return next((key.replace(old, new) for old, new in parts.items() if old in key), key)


def joined_state(stored: dict[str, Tensor], prefixes: dict[str, str], parts: dict[str, str]) -> dict[str, Tensor]:
    """Their tensors under our names, with queries, keys and values as one. The tables go from our names to theirs."""
    prefixes, parts = ({new: old for old, new in table.items()} for table in (prefixes, parts))
    state = {}
    for key, value in stored.items():
        if ".query." in key:
            value = torch.cat([stored[key.replace(".query.", name)] for name in _PROJECTIONS])
        if not any(name in key for name in (".key.", ".value.", "pooler.")):
            state[_renamed(key, prefixes, parts)] = value
    return state


def split_state(state: dict[str, Tensor], prefixes: dict[str, str], parts: dict[str, str]) -> dict[str, Tensor]:
    """The inverse of `joined_state`."""
    tensors: dict[str, Tensor] = {}
    for key, value in state.items():
        name = _renamed(key, prefixes, parts)
        pieces = zip(_PROJECTIONS, value.chunk(3), strict=True) if ".query." in name else [(".query.", value)]
        tensors |= {name.replace(".query.", projection): piece.clone() for projection, piece in pieces}
    return tensors


def _published_name(key: str) -> str:
    for pattern, replacement in _OTHER_SPELLINGS.items():
        key = re.sub(pattern, replacement, key)
    return key


def read_transformers(folder: Path, source: str, hints: dict[str, Any] | None = None) -> Weights:
    theirs = read_json(folder / "config.json")
    stored = {_published_name(key): value for key, value in read_folder_state(folder).items()}
    state = joined_state(stored, _PREFIXES, _IN_BLOCK)

    fields = {ours: theirs[name] for ours, name in FIELDS.items() if name in theirs}
    fields = {"norm_eps": 1e-12, "mlp_ratio": theirs["intermediate_size"] / theirs["hidden_size"], **fields}
    config: MAEConfig | ViTConfig
    if "decoder_embed.weight" in state:
        config = MAEConfig(**fields, **{ours: theirs[name] for ours, name in _DECODER_FIELDS.items() if name in theirs})
    else:
        config = ViTConfig(**fields, global_pool=False, nb_classes=len(state.get("head.weight", ())))
    labels = theirs.get("id2label", {}) if "head.weight" in state else {}
    names = class_names_in(labels)
    settings = processor_settings(folder, theirs["model_type"], source)
    return Weights(config, state, processor_card(settings, config.in_chans, names, hints or {}, source), source)


def to_transformers(
    config: MAEConfig | ViTConfig, state: dict[str, Tensor], card: ModelCard
) -> tuple[dict[str, Tensor], dict[str, Any], dict[str, Any]]:
    """The contents of model.safetensors, config.json and preprocessor_config.json."""
    height, width = config.input_size
    theirs: dict[str, Any] = {name: getattr(config, ours) for ours, name in FIELDS.items()}
    theirs |= {
        "image_size": height if height == width else [height, width],
        "intermediate_size": round(config.embed_dim * config.mlp_ratio),
        "hidden_act": "gelu",
        "qkv_bias": True,
    }
    if isinstance(config, MAEConfig):
        theirs |= {name: getattr(config, ours) for ours, name in _DECODER_FIELDS.items()}
        theirs["decoder_intermediate_size"] = round(config.decoder_embed_dim * config.mlp_ratio)
        theirs |= {"model_type": "vit_mae", "architectures": ["ViTMAEForPreTraining"]}
    else:
        architecture = "ViTForImageClassification" if config.nb_classes else "ViTModel"
        theirs |= labels_of(card, config.nb_classes) | {"model_type": "vit", "architectures": [architecture]}
    return split_state(state, _PREFIXES, _IN_BLOCK), theirs, preprocessor_of(config, card)


def class_names_in(id2label: dict[Any, str]) -> tuple[str, ...]:
    return tuple(id2label[index] for index in sorted(id2label, key=int))


def labels_of(card: ModelCard, classes: int) -> dict[str, Any]:
    names = card.class_names or [str(index) for index in range(classes)]
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
