"""The decoders of a masked autoencoder.

Their layers are the autoencoder's own attributes, so that they have the names of the published weights. A decoder adds
them to it, and holds nothing else.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architectures import MAEConfig, Size
from .patches import take
from .transformer import Block, LayerNorm, Mlp, Recomputable, attend, run_blocks

if TYPE_CHECKING:
    from .mae import MaskedAutoencoder


@dataclass
class Latent:
    """What a decoder is given."""

    layers: list[Tensor]  # [batch, 1 + visible, width], before the encoder's first block and after each
    ids_restore: Tensor
    positions: Tensor  # [1, 1 + the decoder's patches, its width]
    grid: Size


class Decoder(ABC):
    @abstractmethod
    def add_layers(self, mae: "MaskedAutoencoder") -> None: ...

    @abstractmethod
    def all_patches(self, mae: "MaskedAutoencoder", latent: Latent) -> Tensor:
        """[batch, predicted patches, width], in the image's order."""

    @abstractmethod
    def hidden_patches(self, mae: "MaskedAutoencoder", latent: Latent, order: Tensor) -> Tensor:
        """[batch, hidden, width], for less work. `order` lists the visible patches, and then those that are wanted."""


class SelfAttentionDecoder(Decoder):
    """MAE's: a small transformer over the encoded patches, and a mask token for each hidden one."""

    def add_layers(self, mae: "MaskedAutoencoder") -> None:
        config = mae.config
        width, down = config.decoder_embed_dim, config.decoder_downsampling
        up = down // config.pred_downsampling
        mae.decoder_embed = nn.Linear(config.embed_dim, width)
        mae.decoder_downsample = nn.Conv2d(width, width, down, down) if down > 1 else None
        mae.decoder_upsample = nn.ConvTranspose2d(width, width, up, up) if up > 1 else None
        mae.decoder_blocks = nn.ModuleList(
            Block(config, width, config.decoder_num_heads) for _ in range(config.decoder_depth)
        )

    def all_patches(self, mae: "MaskedAutoencoder", latent: Latent) -> Tensor:
        encoded, down = mae.decoder_embed(mae.norm(latent.layers[-1])), mae.config.decoder_downsampling
        cls, visible = encoded[:, :1], encoded[:, 1:]
        blanks = mae.mask_token.expand(len(encoded), latent.ids_restore.shape[1] - visible.shape[1], -1)
        x = take(torch.cat([visible, blanks], dim=1), latent.ids_restore)
        x = _convolved(x, mae.decoder_downsample, latent.grid)
        x = run_blocks(mae.decoder_blocks, torch.cat([cls, x], dim=1) + latent.positions)[:, 1:]
        return _convolved(x, mae.decoder_upsample, (latent.grid[0] // down, latent.grid[1] // down))

    def hidden_patches(self, mae: "MaskedAutoencoder", latent: Latent, order: Tensor) -> Tensor:
        # Attention does not care for the order of its tokens, so they stay shuffled and their positions follow them.
        # The hidden ones then stand together at the end, and only they pass the last block and the prediction.
        encoded, positions = mae.decoder_embed(mae.norm(latent.layers[-1])), latent.positions
        count, rows = encoded.shape[1], F.pad(order + 1, (1, 0))
        x, hidden = encoded + take(positions, rows[:, :count]), rows[:, count:]
        if self._shares_mask_tokens(x):
            return run_blocks(mae.decoder_blocks, x, slice(count, None), shared=(mae.mask_token + positions, hidden))
        x = torch.cat([x, mae.mask_token + take(positions, hidden)], dim=1)
        return run_blocks(mae.decoder_blocks, x, slice(count, None))

    def _shares_mask_tokens(self, x: Tensor) -> bool:
        """Projecting them once for all images pays where a product costs far more than copying its result."""
        return x.is_cpu and not torch.is_autocast_enabled("cpu")


class CrossDecoder(Decoder):
    """CrossMAE's: each patch reads the encoder's layers, and none depends on which others are asked for."""

    def add_layers(self, mae: "MaskedAutoencoder") -> None:
        mae.decoder_mix = LayerMix(mae.config.depth + 1, mae.config.decoder_depth)
        mae.decoder_downsample = mae.decoder_upsample = None
        mae.decoder_blocks = nn.ModuleList(CrossBlock(mae.config) for _ in range(mae.config.decoder_depth))

    def all_patches(self, mae: "MaskedAutoencoder", latent: Latent) -> Tensor:
        return self._read(mae, latent.layers, latent.positions[:, 1:].expand(len(latent.ids_restore), -1, -1))

    def hidden_patches(self, mae: "MaskedAutoencoder", latent: Latent, order: Tensor) -> Tensor:
        visible = latent.layers[0].shape[1] - 1
        return self._read(mae, latent.layers, take(latent.positions, order[:, visible:] + 1))

    def _read(self, mae: "MaskedAutoencoder", layers: list[Tensor], positions: Tensor) -> Tensor:
        x = mae.mask_token + positions
        for block, context in zip(mae.decoder_blocks, mae.norm(mae.decoder_mix(layers)).unbind(), strict=True):
            x = block(x, context)
        return x


def _convolved(tokens: Tensor, convolution: nn.Module | None, grid: Size) -> Tensor:
    if convolution is None:
        return tokens
    return convolution(tokens.transpose(1, 2).unflatten(2, grid)).flatten(2).transpose(1, 2)


class CrossAttention(nn.Module):
    def __init__(self, width: int, context_width: int, heads: int, k_bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.q = nn.Linear(width, width)
        self.k = nn.Linear(context_width, width, bias=k_bias)
        self.v = nn.Linear(context_width, width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return self.proj(attend(self.q(x), self.k(context), self.v(context), self.heads))


class CrossBlock(Recomputable):
    """CrossMAE's block (Fu et al. 2024): hidden patches read the visible ones, and never each other."""

    def __init__(self, config: MAEConfig) -> None:
        super().__init__()
        width = config.decoder_embed_dim
        self.norm1 = LayerNorm(width, eps=config.norm_eps)
        self.attn = CrossAttention(width, config.embed_dim, config.decoder_num_heads, not config.no_k_bias_in_vit)
        self.norm2 = LayerNorm(width, eps=config.norm_eps)
        self.mlp = Mlp(width, round(width * config.mlp_ratio))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return self._run(self._compute, x, context)

    def _compute(self, x: Tensor, context: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x), context)
        return x + self.mlp(self.norm2(x))


class LayerMix(nn.Module):
    """CrossMAE's inter-block attention: each decoder block reads its own weighted sum of the encoder's layers."""

    def __init__(self, layers: int, blocks: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(blocks, layers) / layers**0.5)

    def forward(self, layers: list[Tensor]) -> Tensor:
        """[decoder blocks, batch, tokens, width]."""
        return (self.weight @ torch.stack(layers).flatten(1)).unflatten(1, layers[0].shape)
