from dataclasses import dataclass, field
from typing import Any

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # as Pillow numbers them


@dataclass(frozen=True)
class ModelCard:
    """What a user of the weights must know beside the architecture. Every loaded model has one, as `model.card`."""

    mean: tuple[float, ...] = IMAGENET_MEAN  # of each channel, on a scale of 0 to 1
    std: tuple[float, ...] = IMAGENET_STD
    crop_pct: float = 1.0  # evaluation resizes to input_size / crop_pct, and crops the centre
    interpolation: str = "bicubic"
    class_names: tuple[str, ...] = ()
    z_var: float = 1.0  # of a generator's noise
    crop_mode: str = "center"  # or "squash": the resizing before the crop does not keep the aspect
    full_precision: bool = False  # it takes 16-bit values over 65,535, or floats as stored, and then mean and std
    task: str = "single"  # the kind of label that the head predicts; `class_names` name its outputs
    fitted: dict[str, Any] = field(default_factory=dict, hash=False)  # by the task, such as a regression's scale
    # Or "timm" or "transformers": each rounds sizes and the crop's place in its own way. "floats" is as the last, with
    # resized pixels that are not rounded to bytes.
    rounding: str = "torchvision"
    bands: tuple[int, ...] = ()  # those of an image that it takes, in order; none stands for all
    stored_bands: int = 0  # how many an image had, where `bands` were chosen

    def __post_init__(self) -> None:
        for name in ("mean", "std", "class_names", "bands"):  # files hold lists
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def of_pixels(self) -> "ModelCard":
        """How it reads and normalises pixels, without its crop and its head."""
        names = ("mean", "std", "full_precision", "bands", "stored_bands")
        return ModelCard(**{name: getattr(self, name) for name in names})


def classic_crop_pct(input_size: tuple[int, int]) -> float:
    return 224 / 256 if max(input_size) <= 224 else 1.0
