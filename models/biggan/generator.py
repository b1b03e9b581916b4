"""The generator: noise and a class become an image."""

import torch
from torch import Tensor, nn

from .config import BigGANConfig, Stage
from .layers import Attention, BatchNorm, ConditionalBatchNorm, initialize
from .spectral import SNConv, SNLinear, UpConv, channels_last, upsample


def _norm(width: int, config: BigGANConfig) -> ConditionalBatchNorm:
    if not config.G_shared:
        return ConditionalBatchNorm(width, config.n_classes, config.BN_eps, sn_eps=None)
    z_width = config.dim_z // config.z_chunks if config.hier or config.deep else 0
    return ConditionalBatchNorm(width, (config.shared_dim or config.dim_z) + z_width, config.BN_eps, config.SN_eps)


class Block(nn.Module):
    """BigGAN's residual block, which doubles the size."""

    def __init__(self, in_width: int, out_width: int, config: BigGANConfig, folded: bool) -> None:
        super().__init__()
        self.conv1 = UpConv(in_width, out_width, 3, config.SN_eps, folded)
        self.conv2 = SNConv(out_width, out_width, 3, config.SN_eps)
        self.conv_sc = UpConv(in_width, out_width, 1, config.SN_eps, folded)
        self.bn1, self.bn2 = _norm(in_width, config), _norm(out_width, config)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        h = self.conv1(self.bn1(x, condition).relu_())
        h = self.conv2(self.bn2(h, condition).relu_())
        return h.add_(self.conv_sc(x))


class Bottleneck(nn.Module):
    """BigGAN-deep's residual block. Its shortcut has no weights: it keeps the first channels."""

    def __init__(self, in_width: int, out_width: int, doubles: bool, config: BigGANConfig, folded: bool) -> None:
        super().__init__()
        hidden, eps = in_width // 4, config.SN_eps
        self.doubles = doubles
        self.conv1 = SNConv(in_width, hidden, 1, eps)
        self.conv2 = UpConv(hidden, hidden, 3, eps, folded) if doubles else SNConv(hidden, hidden, 3, eps)
        self.conv3 = SNConv(hidden, hidden, 3, eps)
        self.conv4 = SNConv(hidden, out_width, 1, eps)
        self.bn1, self.bn2, self.bn3, self.bn4 = (_norm(width, config) for width in (in_width, hidden, hidden, hidden))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        h = self.conv1(self.bn1(x, condition).relu_())
        h = self.conv2(self.bn2(h, condition).relu_())
        h = self.conv3(self.bn3(h, condition).relu_())
        h = self.conv4(self.bn4(h, condition).relu_())
        shortcut = x[:, : h.shape[1]]
        return h.add_(upsample(shortcut) if self.doubles else shortcut)


def _stage(stage: Stage, config: BigGANConfig, folded: bool) -> list[nn.ModuleList]:
    """A stage's entries in `Generator.blocks`: one for each block, with attention inside the last."""
    a, b = stage.in_width, stage.out_width
    blocks: list[nn.Module] = [Bottleneck(a, a, False, config, folded) for _ in range(config.G_depth - 1)]
    blocks.append(Bottleneck(a, b, True, config, folded) if config.deep else Block(a, b, config, folded))
    entries = [nn.ModuleList([block]) for block in blocks]
    if stage.attention:
        entries[-1].append(Attention(b, config.SN_eps))
    return entries


class Generator(nn.Module):
    """`G(z, labels)` gives images in [-1, 1]. `folded=False` resamples and convolves separately, which is slower."""

    def __init__(self, config: BigGANConfig, folded: bool = True) -> None:
        super().__init__()
        self.config = config
        stages, chunk, shared_dim = config.G_stages, config.dim_z // config.z_chunks, config.shared_dim or config.dim_z
        self.dim_z = chunk * config.z_chunks
        self.shared = nn.Embedding(config.n_classes, shared_dim) if config.G_shared else nn.Identity()
        self.linear = SNLinear(shared_dim + chunk if config.deep else chunk, stages[0].in_width * 16, config.SN_eps)
        self.blocks = nn.ModuleList(entry for stage in stages for entry in _stage(stage, config, folded))
        self.output_layer = nn.Sequential(
            BatchNorm(stages[-1].out_width, config.BN_eps),
            nn.ReLU(inplace=True),
            SNConv(stages[-1].out_width, config.channels, 3, config.SN_eps),
        )
        initialize(self, config.G_init)

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        """[batch, dim_z], [batch] → [batch, channels, resolution, resolution]"""
        classes = self.shared(labels)  # [batch, shared_dim], or the labels themselves
        if self.config.deep:
            z = classes = torch.cat([classes, z], 1)
        conditions = [classes] * len(self.blocks)
        if self.config.z_chunks > 1:
            z, *chunks = z.chunk(self.config.z_chunks, 1)
            conditions = [torch.cat([classes, chunk], 1) for chunk in chunks]

        h = channels_last(self.linear(z).unflatten(1, (-1, 4, 4)))
        for entry, condition in zip(self.blocks, conditions, strict=True):
            for block in entry.children():
                h = block(h, condition)
        return self.output_layer(h).contiguous().tanh()
