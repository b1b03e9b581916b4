"""The projection discriminator (Miyato and Koyama 2018): an image and a class become a score."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import BigGANConfig, Stage
from .layers import Attention, initialize
from .spectral import DownConv, SNConv, SNEmbedding, SNLinear, channels_last


class Block(nn.Module):
    """BigGAN's residual block. The `first` one reads the image, and so has no leading ReLU."""

    def __init__(self, stage: Stage, first: bool, config: BigGANConfig, folded: bool) -> None:
        super().__init__()
        a, b, eps = stage.in_width, stage.out_width, config.SN_eps
        hidden = a if config.D_thin else b
        self.first = first
        self.conv1 = SNConv(a, hidden, 3, eps)
        self.conv2 = DownConv(hidden, b, 3, eps, folded) if stage.resamples else SNConv(hidden, b, 3, eps)
        self.conv_sc: nn.Module = nn.Identity()
        if stage.resamples:
            self.conv_sc = DownConv(a, b, 1, eps, folded or first)  # the published first block already pools first
        elif a != b:
            self.conv_sc = SNConv(a, b, 1, eps)

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv1(x if self.first else x.relu())
        return self.conv2(h.relu_()).add_(self.conv_sc(x))


class Bottleneck(nn.Module):
    """BigGAN-deep's residual block. Its shortcut keeps the input and appends the missing channels."""

    def __init__(self, in_width: int, out_width: int, halves: bool, eps: float) -> None:
        super().__init__()
        hidden = out_width // 4
        self.pool = nn.AvgPool2d(2) if halves else nn.Identity()
        self.conv1 = SNConv(in_width, hidden, 1, eps)
        self.conv2 = SNConv(hidden, hidden, 3, eps)
        self.conv3 = SNConv(hidden, hidden, 3, eps)
        self.conv4 = SNConv(hidden, out_width, 1, eps)
        self.conv_sc = SNConv(in_width, out_width - in_width, 1, eps) if out_width > in_width else None

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv1(x.relu())
        h = self.conv2(h.relu_())
        h = self.conv3(h.relu_())
        h = self.conv4(self.pool(h.relu_()))
        x = self.pool(x)
        return h.add_(x if self.conv_sc is None else torch.cat([x, self.conv_sc(x)], 1))


def _stage(stage: Stage, first: bool, config: BigGANConfig, folded: bool) -> nn.Sequential:
    a, b, eps = stage.in_width, stage.out_width, config.SN_eps
    blocks = nn.Sequential(
        Bottleneck(a, b, stage.resamples, eps) if config.deep else Block(stage, first, config, folded)
    )
    blocks.extend(Bottleneck(b, b, False, eps) for _ in range(config.D_depth - 1))
    return blocks.append(Attention(b, eps)) if stage.attention else blocks


class Discriminator(nn.Module):
    """`D(images, labels)` gives scores. `folded=False` convolves and pools separately, which is slower."""

    def __init__(self, config: BigGANConfig, folded: bool = True) -> None:
        super().__init__()
        self.config = config
        stages, eps = config.D_stages, config.SN_eps
        self.input_conv = SNConv(config.channels, stages[0].in_width, 3, eps) if config.deep else nn.Identity()
        self.blocks = nn.Sequential(*(_stage(stage, i == 0, config, folded) for i, stage in enumerate(stages)))
        self.linear = SNLinear(stages[-1].out_width, 1, eps)
        self.embed = SNEmbedding(config.n_classes, stages[-1].out_width, eps)
        initialize(self, config.D_init)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """[batch, channels, resolution, resolution], [batch] → [batch, 1]"""
        h = self.blocks(self.input_conv(channels_last(images)))
        features = F.relu(h).sum((2, 3), dtype=self.embed.u0.dtype)  # [batch, width]; the sum can overflow float16
        return self.linear(features) + (self.embed(labels) * features).sum(1, keepdim=True)
