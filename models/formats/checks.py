"""A file's claims are checked against its tensors before anything of that size is made."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..build import MODELS, Config, build
from ..ensemble import EnsembleConfig
from ..errors import ModelError
from ..limits import MAX_PATCHES, MAX_RESIZED_SIDE, MAX_STRIDE, check_fields
from ..segmenter import SegmenterConfig
from .weights import Weights

_SPARE_VALUES = 2**22  # so that a tiny model may lack its head
_SPARE_BUFFER_VALUES = 2**26  # attention masks and indices are computed, not stored


def check_claims(weights: Weights) -> None:
    """Refuses an architecture that is past the limits, or that the stored tensors plainly do not fill."""
    source, state = weights.source, weights.state
    check_size(weights.config, weights)
    check_held(state, source)
    inner = [weights.config.backbone] if isinstance(weights.config, SegmenterConfig) else []
    inner += weights.config.members if isinstance(weights.config, EnsembleConfig) else ()
    if weights.config.registered_as or any(each["kind"] in MODELS.added for each in inner):
        return  # a plugin's code need not run on the meta device
    held = sum(tensor.numel() for tensor in state.values())
    budget = _Budget(4 * len(state), 4 * held + _SPARE_VALUES, source)  # timm builds a pruned model whole first
    with torch.random.fork_rng(devices=[]), torch.device("meta"), budget:
        model = build(weights.config)
    # transformers' decoder may be shaped as ours cannot be, and fine-tuning drops it.
    for key, own in model.state_dict().items():
        if key in state and state[key].shape != own.shape and not key.startswith("decoder"):
            raise ModelError(
                f"{source} does not hold the architecture that it claims: "
                f"{key} has shape {list(state[key].shape)}, not {list(own.shape)}"
            )
    for tensors, spare in ((model.parameters(), _SPARE_VALUES), (model.buffers(), _SPARE_BUFFER_VALUES)):
        if (needed := sum(tensor.numel() for tensor in tensors)) > 2 * held + spare:
            raise ModelError(f"{source} claims an architecture of {needed:,} values, and holds {held:,}")


def check_size(config: Config, weights: Weights) -> None:
    """The limits, for the weights' own architecture or for one that the user has changed."""
    check_fields(vars(config), weights.source)
    (height, width), crop_pct = config.input_size, weights.card.crop_pct
    images = f"images of {height}×{width} are asked of {weights.source}"
    if not (min(height, width) > 0 and crop_pct > 0 and max(height, width) / crop_pct <= MAX_RESIZED_SIDE):
        raise ModelError(f"{images}, at crop_pct {crop_pct}: a side is 1 to {MAX_RESIZED_SIDE:,} pixels")
    part = "backbone." if isinstance(config, SegmenterConfig) else ""
    if isinstance(config, SegmenterConfig) and not 0 < config.stride <= MAX_STRIDE:
        raise ModelError(f"{weights.source} claims a stride of {config.stride}, and the limit is {MAX_STRIDE}")
    stem = weights.state.get(f"{part}patch_embed.proj.weight")
    if stem is not None and f"{part}pos_embed" in weights.state and height * width > MAX_PATCHES * stem.shape[-1] ** 2:
        raise ModelError(f"{images}, which is more than {MAX_PATCHES:,} patches: lower input_size")


def check_held(state: dict[str, Tensor], source: str) -> None:
    """Views can repeat a few stored bytes in any shape. Tied weights do, but only a few times."""
    real = [tensor for tensor in state.values() if tensor.layout == torch.strided and not tensor.is_meta]
    stored = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in real}
    if len(real) < len(state) or sum(tensor.nbytes for tensor in real) > 4 * sum(stored.values()) + _SPARE_VALUES:
        raise ModelError(f"{source} claims tensors whose values it does not hold")


class _Budget(TorchFunctionMode):
    """Ends a build as soon as its layers, which get their weights from `torch.empty`, have asked for too much."""

    def __init__(self, tensors: int, values: int, source: str) -> None:
        self.tensors, self.values, self.source = tensors, values, source

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) == "torch.nn.init":  # slow on the meta device, and of no use
            return kwargs["tensor"]
        result = function(*args, **kwargs or {})
        if function is torch.empty:
            self.tensors, self.values = self.tensors - 1, self.values - result.numel()
            if min(self.tensors, self.values) < 0:
                raise ModelError(f"{self.source} claims an architecture far larger than the weights that it holds")
        return result
