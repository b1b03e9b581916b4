"""CrossMAE's decoder block (Fu et al. 2024): hidden patches read the visible ones, and never each other."""

import torch
from torch import Tensor, nn

from .architectures import MAEConfig
from .transformer import LayerNorm, Mlp, Recomputable, attend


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
    """The paper's inter-block attention: each decoder block reads its own weighted sum of the encoder's layers."""

    def __init__(self, layers: int, blocks: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(blocks, layers) / layers**0.5)

    def forward(self, layers: list[Tensor]) -> Tensor:
        """[decoder blocks, batch, tokens, width]."""
        return (self.weight @ torch.stack(layers).flatten(1)).unflatten(1, layers[0].shape)
