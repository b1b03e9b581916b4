"""DINOv2's ViT (Oquab et al. 2023), with or without registers (Darcet et al. 2023), under timm's parameter names."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architectures import EncoderConfig, HeadConfig, ImageConfig, ViTConfig
from .card import ModelCard
from .errors import ModelError
from .patches import patchify, resizing_matrix
from .transformer import ALL, Block, Encoder, LayerNorm
from .vit import classifier_head


@dataclass(frozen=True, kw_only=True)
class Dinov2Config(ViTConfig):
    global_pool: bool = False
    joint_pool: bool = False  # the class token beside the mean patch, which the published heads take
    registers: int = 0
    swiglu: bool = False
    position_side: int = 37  # of the stored square of positions, whatever the input size
    antialias: bool = False  # in resizing that square

    def __post_init__(self) -> None:
        ImageConfig.__post_init__(self)  # any size goes: as in the original, pixels past the last patch are not seen
        if min(self.input_size) < self.patch_size:
            raise ModelError(f"input_size {min(self.input_size)} is less than one patch of {self.patch_size} pixels")
        if self.embed_dim % self.num_heads:
            raise ModelError(f"num_heads {self.num_heads} does not divide embed_dim {self.embed_dim}")

    def as_classifier(self, probe: bool = False) -> HeadConfig:
        return self

    @property
    def gated_width(self) -> int:
        """Two thirds of the plain hidden width, in multiples of 8."""
        return (int(self.embed_dim * self.mlp_ratio) * 2 // 3 + 7) // 8 * 8


class _SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 2 * hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(F.silu(gate) * value)


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class _ScaledBlock(Block):
    def __init__(self, config: EncoderConfig, width: int, heads: int, drop_path: float = 0.0) -> None:
        super().__init__(config, width, heads, drop_path)
        self.ls1, self.ls2 = LayerScale(width), LayerScale(width)

    def _compute(self, x: Tensor, wanted: slice, table: Tensor | None, ids: Tensor | None) -> Tensor:
        mixed = self.ls1(self.attn(self.norm1(x), wanted))
        x = (x if wanted == ALL else x[:, wanted]) + self._dropped(mixed)
        return x + self._dropped(self.ls2(self.mlp(self.norm2(x))))


class Dinov2(Encoder):
    block_class = _ScaledBlock

    def __init__(self, config: Dinov2Config) -> None:
        super().__init__(config, learn_positions=True, drop_path=config.drop_path)
        self.config, self.card, width = config, ModelCard(), config.embed_dim
        self.pos_embed = nn.Parameter(torch.randn(1, 1 + config.position_side**2, width) * 0.02)
        self.to_rows, self.to_columns = (
            nn.Buffer(resizing_matrix(config.position_side, side, config.antialias), persistent=False)
            for side in config.grid
        )
        if config.registers:
            self.reg_token = nn.Parameter(torch.randn(1, config.registers, width) * 0.02)
        for block in self.blocks if config.swiglu else ():
            block.mlp = _SwiGLU(width, config.gated_width)
        self.norm = LayerNorm(width, eps=config.norm_eps)
        pooled = 2 * width if config.joint_pool else width
        self.head = classifier_head(pooled, config.nb_classes, config.probe_head, deviation=2e-5)

    def forward(
        self, imgs: Tensor, output: Literal["logits", "features", "tokens"] = "logits", ids_keep: Tensor | None = None
    ) -> Tensor:
        """`"tokens"` are the normed patches, [batch, patches, width], row by row and without the registers."""
        config, patches = self.config, self.patchify(imgs)
        if output != "tokens" and not (config.global_pool or config.joint_pool):
            features = self.norm(self.encode(patches, ids_keep, wanted=slice(0, 1))[:, 0])
        else:
            encoded = self.norm(self.encode(patches, ids_keep))
            tokens = encoded[:, 1 + config.registers :]
            if output == "tokens":
                return tokens
            features = tokens.mean(dim=1)
            features = torch.cat([encoded[:, 0], features], dim=1) if config.joint_pool else features
        return features if output == "features" else self.head(features)

    def get_classifier(self) -> nn.Module:
        return self.head

    def patchify(self, images: Tensor) -> Tensor:
        if images.shape[1:] != self.image_shape:
            return super().patchify(images)  # which says what is wrong
        height, width = (side * self.patch_size for side in self.config.grid)
        return patchify(images[:, :, :height, :width], self.patch_size)

    def input_tokens(self, patches: Tensor, ids_keep: Tensor | None = None) -> Tensor:
        """[batch, 1 + registers + visible, width]."""
        x = self.embed(patches, self.positions(), ids_keep)
        if self.config.registers:  # they have no position
            x = torch.cat([x[:, :1], self.reg_token.expand(x.shape[0], -1, -1), x[:, 1:]], dim=1)
        return x

    def positions(self) -> Tensor:
        """[1, 1 + patches, width]. The stored table keeps its size, so changes of input size never blur it."""
        side = self.config.position_side
        rows = self.to_rows @ self.pos_embed[0, 1:].reshape(side, -1)
        grid = self.to_columns @ rows.unflatten(1, (side, -1))  # [rows, columns, width]
        return torch.cat([self.pos_embed[:, :1], grid.flatten(0, 1)[None]], dim=1)
