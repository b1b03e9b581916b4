"""The ViT block and encoder, under timm's parameter names."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architectures import EncoderConfig
from .errors import ModelError
from .patches import patchify, sincos_positions, take

ALL = slice(None)


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """Each is [batch, tokens, width], as is the result."""
    return _by_heads(*(part.unflatten(-1, (heads, -1)) for part in (q, k, v))).flatten(2)


def _by_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is [batch, tokens, heads, d], as is the result."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if q.device.type == "xla":  # it has no fused kernel, and PyTorch's stand-in guards against masks we do not use
        mixed = (q * q.shape[-1] ** -0.5 @ k.transpose(-2, -1)).softmax(dim=-1) @ v
    else:
        mixed = F.scaled_dot_product_attention(q, k, v)
    return mixed.transpose(1, 2)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "xla":
            return super().forward(x)
        # torch_xla makes its own a batch norm over all tokens, for which SPMD gathers the whole batch on each device.
        centred = x.float() - x.float().mean(dim=-1, keepdim=True)
        scale = (centred.square().mean(dim=-1, keepdim=True) + self.eps).rsqrt()
        return (centred * scale * self.weight + self.bias).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, k_bias: bool) -> None:
        super().__init__()
        self.heads = heads
        if not k_bias:
            self.q_bias = nn.Parameter(torch.zeros(width))
            self.v_bias = nn.Parameter(torch.zeros(width))
        self.qkv = nn.Linear(width, 3 * width, bias=k_bias)
        self.proj = nn.Linear(width, width)

    def qkv_bias(self) -> Tensor:
        if self.qkv.bias is not None:
            return self.qkv.bias
        return torch.cat([self.q_bias, torch.zeros_like(self.q_bias), self.v_bias])

    def forward(self, x: Tensor, wanted: slice = ALL, table: Tensor | None = None, ids: Tensor | None = None) -> Tensor:
        width = x.shape[-1]
        if table is not None and ids is not None:
            own, shared = (F.linear(part, self.qkv.weight, self.qkv_bias()) for part in (x, table))
            q, k, v = torch.cat([own, take(shared, ids)], dim=1).chunk(3, dim=-1)
            q = q if wanted == ALL else q[:, wanted]
        elif wanted == ALL:
            qkv = F.linear(x.flatten(0, 1), self.qkv.weight, self.qkv_bias()).view(*x.shape[:2], 3, self.heads, -1)
            return self.proj(_by_heads(*qkv.unbind(2)).reshape(-1, width)).view(x.shape)
        else:
            q_weight, kv_weight = self.qkv.weight.split([width, 2 * width])
            q_bias, kv_bias = self.qkv_bias().split([width, 2 * width])
            q = F.linear(x[:, wanted].contiguous(), q_weight, q_bias)
            k, v = F.linear(x, kv_weight, kv_bias).chunk(2, dim=-1)
        return self.proj(attend(q, k, v, self.heads))


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)  # or each layer would reshape its input and its output, forward and backward
        return self.fc2(F.gelu(self.fc1(rows))).view(x.shape)


class Recomputable(nn.Module):
    """A block, which is the unit of sharding and of activation checkpointing."""

    recompute: Callable[..., Tensor] | None = None  # calls a function, and keeps none of its activations

    def _run(self, function: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        if self.recompute and torch.is_grad_enabled() and x.requires_grad:
            return self.recompute(function, x, *rest)
        return function(x, *rest)


class Block(Recomputable):
    def __init__(self, config: EncoderConfig, width: int, heads: int, drop_path: float = 0.0) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1 = LayerNorm(width, eps=config.norm_eps)
        self.attn = Attention(width, heads, k_bias=not config.no_k_bias_in_vit)
        self.norm2 = LayerNorm(width, eps=config.norm_eps)
        self.mlp = Mlp(width, round(width * config.mlp_ratio))

    def forward(self, x: Tensor, wanted: slice = ALL, table: Tensor | None = None, ids: Tensor | None = None) -> Tensor:
        """Computes only the `wanted` tokens. They still attend to all of them.

        The rows `ids` of `table` [1, rows, width] follow the tokens of `x`. They are projected once for all images.
        """
        return self._run(self._compute, x, wanted, table, ids)

    def _compute(self, x: Tensor, wanted: slice, table: Tensor | None, ids: Tensor | None) -> Tensor:
        if table is None or ids is None:
            mixed = self.attn(self.norm1(x), wanted)
        else:
            mixed = self.attn(self.norm1(x), wanted, self.norm1(table), ids)
            x = torch.cat([x, take(table, ids)], dim=1)
        x = (x if wanted == ALL else x[:, wanted]) + self._dropped(mixed)
        return x + self._dropped(self.mlp(self.norm2(x)))

    def _dropped(self, branch: Tensor) -> Tensor:
        if not self.training or not self.drop_path:
            return branch
        kept = torch.rand(len(branch), 1, 1, device=branch.device) >= self.drop_path
        return branch * (kept.to(branch.dtype) / (1 - self.drop_path))


class PatchEmbed(nn.Module):
    """Stored as a convolution, as in timm, and applied as a linear layer to patches that are already cut."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.proj = nn.Conv2d(config.in_chans, config.embed_dim, config.patch_size, config.patch_size)

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches, self.proj.weight.permute(0, 2, 3, 1).flatten(1), self.proj.bias)


class Encoder(nn.Module):
    """What the autoencoder and the classifier share."""

    block_class = Block

    def __init__(self, config: EncoderConfig, learn_positions: bool, drop_path: float = 0.0) -> None:
        super().__init__()
        self.image_shape = (config.in_chans, *config.input_size)
        self.patch_size = config.patch_size
        self.cls_token = nn.Parameter(torch.randn(1, 1, config.embed_dim) * 0.02)
        self.pos_embed = nn.Parameter(sincos_positions(config.grid, config.embed_dim), requires_grad=learn_positions)
        self.patch_embed = PatchEmbed(config)
        rates = [drop_path * index / max(config.depth - 1, 1) for index in range(config.depth)]
        self.blocks = nn.ModuleList(
            self.block_class(config, config.embed_dim, config.num_heads, rate) for rate in rates
        )

    def initialise(self) -> None:
        nn.init.xavier_uniform_(self.patch_embed.proj.weight.detach().flatten(1))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def no_weight_decay(self) -> set[str]:
        return {"cls_token", "reg_token", "pos_embed"}

    def distance_from_head(self, parameter_name: str) -> int:
        """In layers, for layer decay."""
        part, _, rest = parameter_name.partition(".")
        if part == "blocks":
            return len(self.blocks) - int(rest.partition(".")[0])
        return len(self.blocks) + 1 if part in ("cls_token", "reg_token", "pos_embed", "patch_embed") else 0

    def patchify(self, images: Tensor) -> Tensor:
        if images.shape[1:] != self.image_shape:
            raise ModelError(
                f"the model takes images of shape {self.image_shape}, not {tuple(images.shape[1:])}: "
                "resize them, or load it with another input_size"
            )
        return patchify(images, self.patch_size)

    def encode(self, patches: Tensor, ids_keep: Tensor | None = None, wanted: slice = ALL) -> Tensor:
        """[batch, 1 + visible, width], before the last norm."""
        return run_blocks(self.blocks, self.input_tokens(patches, ids_keep), wanted)

    def input_tokens(self, patches: Tensor, ids_keep: Tensor | None = None) -> Tensor:
        return self.embed(patches, self.pos_embed, ids_keep)

    def embed(self, patches: Tensor, table: Tensor, ids_keep: Tensor | None = None) -> Tensor:
        """What the first block takes: the class token and the visible patches, with their positions from `table`."""
        positions = table[:, 1:]
        if ids_keep is not None:
            # Embedding after the gather skips the three quarters of the patches that the encoder never sees.
            patches, positions = take(patches, ids_keep), take(positions, ids_keep)
        cls = (self.cls_token + table[:, :1]).expand(patches.shape[0], -1, -1)
        return torch.cat([cls, self.patch_embed(patches) + positions], dim=1)


def run_blocks(blocks: nn.ModuleList, x: Tensor, wanted: slice = ALL, shared: tuple[Tensor, ...] = ()) -> Tensor:
    """Nothing reads the last block's other tokens, so it computes only the `wanted` ones.

    `shared` is the first block's `table` and `ids`.
    """
    for index, block in enumerate(blocks, 1):
        x = block(x, wanted if index == len(blocks) else ALL, *(shared if index == 1 else ()))
    return x
