"""transformers' preprocessor_config.json as a card, and back."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..architectures import ImageConfig, Size, as_size
from ..card import IMAGENET_MEAN, IMAGENET_STD, INTERPOLATIONS, ModelCard
from ..errors import ModelError
from ..transformers_net import library
from .files import read_json
from .folders import JOINT_PROCESSOR_FILE, PROCESSOR_FILE
from .statistics import statistics

# What each of their classes does where its file is silent.
_HALVES = {"statistics": ((0.5,) * 3, (0.5,) * 3)}
_CLIPS = {"statistics": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))}
_CROPPING = {"do_center_crop": True, "crop_size": 224, "resample": 3}
_CLASSES: dict[str, dict[str, Any]] = {
    "ViT": _HALVES | {"size": 224, "resample": 2},
    "DeiT": _HALVES | _CROPPING | {"size": 256},
    "Bit": _CLIPS | _CROPPING | {"size": 224, "default_to_square": False},
    "CLIP": _CLIPS | _CROPPING | {"size": 224, "default_to_square": False},
}
_SQUEEZED_FROM = 384
# For a folder that has no such file: what the published models of its type have.
_IMAGENETS = {"statistics": (IMAGENET_MEAN, IMAGENET_STD)}
_PUBLISHED: dict[str, dict[str, Any]] = {
    "vit": {},
    "vit_mae": _IMAGENETS,
    "dinov2": _IMAGENETS | {"size": 256},
}


def processor_settings(folder: Path, model_type: str, source: str) -> dict[str, Any]:
    """The file's, over those of the class that it names."""
    family, file = model_type.removesuffix("_with_registers"), folder / PROCESSOR_FILE
    usual = "Bit" if family == "dinov2" else "ViT"
    if not file.exists():
        return _CLASSES[usual] | _PUBLISHED[family]
    stored = {name: value for name, value in read_json(file).items() if value is not None}
    kind = stored.get("image_processor_type") or stored.get("feature_extractor_type") or usual
    defaults = _CLASSES.get(kind.partition("ImageProcessor")[0].removesuffix("FeatureExtractor"))
    if defaults is None:
        raise _unsupported(source, f"a {kind}")
    return defaults | stored


def library_card(folder: Path, channels: int, hints: dict[str, Any], source: str) -> tuple[ModelCard, Size | None]:
    """By transformers' own processor, whatever its class. The card is checked against what that makes of an image."""
    if not any((folder / name).exists() for name in (PROCESSOR_FILE, JOINT_PROCESSOR_FILE)):
        if not (hints.get("mean") and hints.get("std")):
            raise ModelError(
                f"{source} has no {PROCESSOR_FILE}, which says how to prepare its images: save the model's image "
                "processor into that folder, or give mean and std"
            )
        return ModelCard(*statistics({}, hints, channels)), None
    processor = library().AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    settings: dict[str, Any] = _IMAGENETS | {
        name: value for name, value in processor.to_dict().items() if value is not None
    }
    if crop_pct := settings.get("crop_pct"):  # as ConvNeXt's has it
        side = _sides(settings["crop_size"] if settings.get("do_center_crop") else settings["size"])[0]
        cropping = {"size": {"shortest_edge": int(side / crop_pct)}, "do_center_crop": True, "crop_size": side}
        settings |= cropping if side < _SQUEEZED_FROM or settings.get("do_center_crop") else {"size": side}
    card, size = processor_card(settings, channels, (), hints, source), output_size(settings)
    size = size or _sides(settings["size"])
    if channels == 3 and "vision_recipes" not in settings:
        card = _checked(card, size, processor, source)
    return card, size


def _checked(card: ModelCard, size: Size, processor: Any, source: str) -> ModelCard:
    """Red rises to the right and green downwards, so that each pixel of the result says where it came from."""
    height, width = shape = (3 * size[0], 4 * size[1])
    ramps = torch.meshgrid(torch.linspace(0, 1, height), torch.linspace(0, 1, width), indexing="ij")
    image = torch.stack([ramps[1], ramps[0], torch.full(shape, 0.2)], dim=2).mul(255).round().byte()
    made = processor(Image.fromarray(image.numpy()), return_tensors="pt")["pixel_values"][0].float()
    if made.shape != (3, *size):
        raise _unsupported(source, f"images of shape {list(made.shape)}")
    made = made * torch.tensor(card.std)[:, None, None] + torch.tensor(card.mean)[:, None, None]
    across = card.crop_pct * (1 if card.crop_mode == "squash" else 3 / 4)
    places = ((torch.arange(side) + 0.5) / side - 0.5 for side in size)
    rows, columns = torch.meshgrid(*places, indexing="ij")
    expected = torch.stack([0.5 + across * columns, 0.5 + card.crop_pct * rows, torch.full(size, 0.2)])
    if (made - expected).abs().max() > 0.01 + 1 / min(size):
        raise _unsupported(source, f"steps of {type(processor).__name__}'s own")
    is_rounded = (255 * made - (255 * made).round()).abs().max() < 0.01
    return card if is_rounded else replace(card, rounding="floats")


def output_size(settings: dict[str, Any]) -> Size | None:
    """That of the processor's images, where they all have one."""
    if settings.get("do_center_crop"):
        return _sides(settings["crop_size"])
    return _sides(settings["size"]) if settings.get("do_resize", True) and _squeezes(settings) else None


def processor_card(
    settings: dict[str, Any], channels: int, class_names: tuple[str, ...], hints: dict[str, Any], source: str
) -> ModelCard:
    stored = {"mean": settings.get("image_mean"), "std": settings.get("image_std")}
    stored = {"mean": 0.0, "std": 1.0} if settings.get("do_normalize") is False else stored
    usual = settings["statistics"] if channels == 3 else _HALVES["statistics"]
    mean, std = statistics(stored, hints, channels, usual)
    full_precision = settings.get("full_precision", False)
    white = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
    if not (full_precision or math.isclose(white, 1, rel_tol=1e-6)):  # a card's are for images of 0 to 1
        mean, std = (tuple(value / white for value in values) for values in (mean, std))
    return ModelCard(
        mean,
        std,
        interpolation=INTERPOLATIONS[settings["resample"]],
        class_names=class_names,
        full_precision=full_precision,
        **_geometry(settings, source) | settings.get("vision_recipes", {}),
    )


def _geometry(settings: dict[str, Any], source: str) -> dict[str, Any]:
    size, resizes, crops = settings["size"], settings.get("do_resize", True), settings.get("do_center_crop")
    is_plain = not isinstance(size, dict) or {name for name in size if size[name]} in (
        {"height", "width"},
        {"shortest_edge"},
    )
    if not is_plain or settings.get("do_pad") or (crops and not resizes):
        raise _unsupported(source, "padding, a limit on the longer side, or a crop without resizing")
    resized = _sides(size)
    crop = _sides(settings["crop_size"]) if crops else resized
    crop_pct = min(kept / side for kept, side in zip(crop, resized, strict=True))
    if any(kept / crop_pct < side for kept, side in zip(crop, resized, strict=True)):
        crop_pct = math.nextafter(crop_pct, 0)  # or rounding down would lose a pixel
    if tuple(int(kept / crop_pct) for kept in crop) != resized:
        raise _unsupported(source, f"a crop of {crop} from {resized}, which is of another shape")
    crop_mode = "squash" if resizes and _squeezes(settings) else "center"
    return {"crop_pct": crop_pct, "crop_mode": crop_mode, "rounding": "transformers"}


def _squeezes(settings: dict[str, Any]) -> bool:
    size = settings["size"]
    if isinstance(size, dict):
        return not size.get("shortest_edge")
    return settings.get("default_to_square", True) or not isinstance(size, int)


def _sides(size: Any) -> Size:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return as_size(size)


def _unsupported(source: str, what: str) -> ModelError:
    return ModelError(
        f"the {PROCESSOR_FILE} of {source} asks for {what}, and that is not done here: "
        "in a copy of the folder, save a ViTImageProcessor or a BitImageProcessor that only resizes and crops"
    )


def preprocessor_of(config: ImageConfig, card: ModelCard) -> dict[str, Any]:
    height, width = config.input_size
    resized = {"height": int(height / card.crop_pct), "width": int(width / card.crop_pct)}
    preprocessor = {
        # ViT's own processor squeezes an image to size. This one resizes and crops the centre, as evaluation does.
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": resized["height"]} if height == width and card.crop_mode == "center" else resized,
        "crop_size": {"height": height, "width": width},
        "do_center_crop": True,
        "do_convert_rgb": config.in_chans == 3,
        "resample": INTERPOLATIONS.index(card.interpolation),
        "image_mean": list(card.mean),
        "image_std": list(card.std),
        # With these, which transformers ignores, the export scores here exactly as its checkpoint does.
        "vision_recipes": {name: getattr(card, name) for name in ("crop_pct", "crop_mode", "rounding")},
    }
    if card.full_precision:
        preprocessor |= {"full_precision": True, "do_rescale": False}
    return preprocessor
