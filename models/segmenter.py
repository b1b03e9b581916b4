"""A class for each pixel, from any backbone's feature maps."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architectures import HeadConfig, ImageConfig, Size
from .card import ModelCard
from .errors import ModelError
from .protocols import features
from .transformer import LayerNorm

_LEAST_WIDTH = 16


@dataclass(frozen=True, kw_only=True)
class SegmenterConfig(ImageConfig):
    """`input_size` is the window. Any size goes: it is padded to a multiple of `stride` for the backbone."""

    backbone: dict[str, Any] = field(hash=False)  # its kind, and the fields of its config but `input_size`
    stride: int = 1
    nb_classes: int
    head: str = "conv"
    head_width: int = 128
    maps: tuple[tuple[int, int], ...] = ()  # each one's stride and width, the finest first; measured once, and stored

    @property
    def padded_size(self) -> Size:
        height, width = (math.ceil(side / self.stride) * self.stride for side in self.input_size)
        return height, width

    def as_classifier(self, probe: bool = False) -> HeadConfig:
        raise ModelError("this is a run of main_segment.py: give it to --finetune, to start from its backbone")


class Segmenter(nn.Module):
    def __init__(self, config: SegmenterConfig, backbone: Any) -> None:
        super().__init__()
        self.backbone, self.config, self.card = backbone, config, ModelCard()
        self._is_frozen = False
        maps = tuple((stride, width) for stride, width in config.maps)  # a file holds lists
        self.config = config = replace(config, maps=maps or self._measured_maps())
        if config.head not in _HEADS:
            raise ModelError(f'there is no head named "{config.head}": upgrade vision-recipes')
        self.head: Any = _HEADS[config.head](config)

    def forward(self, imgs: Tensor, output: Literal["logits", "features"] = "logits") -> Tensor:
        """[batch, classes, height, width] of normalised windows, or the backbone's pooled features."""
        (height, width), padded = self.config.input_size, self.config.padded_size
        if imgs.shape[2:] != (height, width):
            raise ModelError(
                f"the model takes windows of {height}×{width}, not {imgs.shape[2]}×{imgs.shape[3]}: "
                "`predict` slides one over any image, and `load` takes another input_size"
            )
        imgs = F.pad(imgs, (0, padded[1] - width, 0, padded[0] - height))
        if output == "features":
            return features(self.backbone, imgs)
        return _resized(self.head(imgs, self._maps(imgs)), padded)[:, :, :height, :width]

    def _maps(self, imgs: Tensor) -> list[Tensor]:
        """Each stage's, where a network has stages, or else the last tokens. Each is [batch, width, rows, columns]."""
        backbone = self.backbone
        strides = {stage["reduction"] for stage in getattr(backbone, "feature_info", ())}
        if len(strides) > 1 and hasattr(backbone, "forward_intermediates"):
            return list(backbone.forward_intermediates(imgs, intermediates_only=True))
        if hasattr(backbone, "stage_maps"):
            return list(backbone.stage_maps(imgs))
        tokens = backbone(imgs, output="tokens")
        if tokens.ndim != 3:
            raise ModelError(f'{type(backbone).__name__} needs output="tokens", for [batch, tokens, width], to segment')
        tokens = tokens[:, getattr(backbone, "num_prefix_tokens", 0) :]
        return [tokens.transpose(1, 2).unflatten(2, _grid(tokens.shape[1], self.config.padded_size))]

    def _measured_maps(self) -> tuple[tuple[int, int], ...]:
        with torch.no_grad():
            maps = self.eval()._maps(self._blank())
        self.train()
        side = max(self.config.padded_size)
        return tuple((round(side / max(each.shape[2:])), each.shape[1]) for each in maps)

    def _blank(self) -> Tensor:
        return torch.zeros(1, self.config.in_chans, *self.config.padded_size)

    def choose_trained(self, freeze_backbone: bool) -> None:
        """Freezes the weights that no logit depends on, such as a classifier's last norm: DDP would wait for them."""
        self._is_frozen = freeze_backbone
        if freeze_backbone:
            self.backbone.requires_grad_(False)
            return
        trained, blank = [each for each in self.backbone.parameters() if each.requires_grad], self.eval()._blank()
        gradients = torch.autograd.grad(self.head(blank, self._maps(blank)).sum(), trained, allow_unused=True)
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode).backbone.train(mode and not self._is_frozen)
        return self

    def get_classifier(self) -> nn.Module:
        return self.head.classify


class _PixelNorm(LayerNorm):
    """Over each pixel's channels, so that it depends neither on the batch nor on the rest of the window."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _LinearHead(nn.Module):
    """A linear classifier on the last feature map."""

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__()
        self.classify = nn.Conv2d(config.maps[-1][1], config.nb_classes, 1)

    def forward(self, imgs: Tensor, maps: list[Tensor]) -> Tensor:
        return self.classify(maps[-1])


class _ConvHead(nn.Module):
    """Upsamples the coarsest map to half of the image's size, with a skip connection from each finer map.

    Where the backbone has none as fine, as a ViT has not, a few convolutions of the image supply the edges.
    """

    def __init__(self, config: SegmenterConfig) -> None:
        super().__init__()
        halvings = [2**n for n in range(1, 4) if 1.5 * 2**n <= config.maps[0][0]]
        widths = [_width_at(stride, config.head_width) // 2 for stride in halvings]
        pairs = zip([config.in_chans, *widths], widths, strict=False)
        self.details = nn.ModuleList(_layer(inputs, width, stride=2) for inputs, width in pairs)
        finer, (stride, inputs) = [*zip(halvings, widths, strict=True), *config.maps[:-1]], config.maps[-1]
        width = _width_at(stride, config.head_width)
        self.start = _layer(inputs, width, kernel=1)
        self.narrow, self.skips, self.blend = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for stride, inputs in reversed(finer):
            wider, width = width, _width_at(stride, config.head_width)
            self.narrow.append(nn.Conv2d(wider, width, 1, bias=False))
            self.skips.append(nn.Sequential(nn.Conv2d(inputs, width, 1, bias=False), _PixelNorm(width)))
            self.blend.append(_layer(width, width))
        self.classify = nn.Conv2d(width, config.nb_classes, 1)

    def forward(self, imgs: Tensor, maps: list[Tensor]) -> Tensor:
        details = [imgs]
        for layer in self.details:
            details.append(layer(details[-1]))
        *finer, coarsest = details[1:] + maps
        x = self.start(coarsest)
        for narrow, skip, blend, fine in zip(self.narrow, self.skips, self.blend, reversed(finer), strict=True):
            x = blend(_resized(narrow(x), (fine.shape[2], fine.shape[3])) + skip(fine))
        return self.classify(x)


_HEADS = {"conv": _ConvHead, "linear": _LinearHead}


def _width_at(stride: int, most: int) -> int:
    """Half the width at half the stride, so that each level costs about the same."""
    return max(min(most, _LEAST_WIDTH), most * min(stride, 8) // 8)


def _layer(inputs: int, width: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    # A stride's kernel is even, or the map would sit half a pixel to one side of the image.
    convolution = nn.Conv2d(inputs, width, kernel + stride - 1, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, _PixelNorm(width), nn.ReLU(inplace=True))


def _grid(tokens: int, size: Size) -> Size:
    """The rows and columns that are nearest to the image's shape."""
    exact = math.sqrt(tokens * size[0] / size[1])
    rows = min((rows for rows in range(1, tokens + 1) if tokens % rows == 0), key=lambda rows: abs(rows - exact))
    if abs(rows - exact) > 1 + exact / 8:
        raise ModelError(f"the backbone's {tokens} tokens are no grid over an image of {size[0]}×{size[1]}")
    return rows, tokens // rows


def _resized(maps: Tensor, size: Size) -> Tensor:
    """Bilinearly. On XLA as products of matrices: only a TPU has a kernel for it."""
    if maps.shape[2:] == size:
        return maps
    if maps.device.type != "xla":
        return F.interpolate(maps, size, mode="bilinear")
    rows, columns = (_interpolation(new, old, maps) for new, old in zip(size, maps.shape[2:], strict=True))
    return ((maps @ columns.T).mT @ rows.T).mT


def _interpolation(new: int, old: int, like: Tensor) -> Tensor:
    centres = ((torch.arange(new, device=like.device) + 0.5) * (old / new) - 0.5).clamp(0, old - 1)
    return (1 - (centres[:, None] - torch.arange(old, device=like.device)).abs()).clamp(min=0).to(like.dtype)
