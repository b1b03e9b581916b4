"""The masked autoencoder (He et al. 2022), with the long-sequence options (Hu et al. 2022)."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architectures import MAEConfig, Size
from .card import ModelCard
from .patches import count_groups, masks_from_noise, patchify, sincos_positions, take
from .transformer import Block, Encoder, run_blocks


class MaskedAutoencoder(Encoder):
    def __init__(self, config: MAEConfig) -> None:
        super().__init__(config, learn_positions=False)
        self.config, self.card = config, ModelCard()
        width, down = config.decoder_embed_dim, config.decoder_downsampling
        up = down // config.pred_downsampling
        self.pred_size = config.patch_size * config.pred_downsampling

        self.norm = nn.LayerNorm(config.embed_dim, eps=config.norm_eps)
        self.mask_token = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        self.decoder_pos_embed = nn.Parameter(sincos_positions(config.decoder_grid, width), requires_grad=False)
        self.decoder_embed = nn.Linear(config.embed_dim, width)
        self.decoder_downsample = nn.Conv2d(width, width, down, down) if down > 1 else None
        self.decoder_upsample = nn.ConvTranspose2d(width, width, up, up) if up > 1 else None
        self.decoder_blocks = nn.ModuleList(
            Block(config, width, config.decoder_num_heads) for _ in range(config.decoder_depth)
        )
        self.decoder_norm = nn.LayerNorm(width, eps=config.norm_eps)
        self.decoder_pred = nn.Linear(width, self.pred_size**2 * config.in_chans)
        self.initialise()

    def forward(
        self,
        imgs: Tensor,
        ids_keep: Tensor | None = None,
        ids_restore: Tensor | None = None,
        mask_ratio: float | None = None,
        output: Literal["all", "losses", "features"] = "all",
    ) -> Any:
        """`(loss, pred, mask)`, where `mask` is 1 on hidden patches. Without `ids_keep`, a random mask is drawn.

        `output="losses"` gives each image's loss alone, for less work. `"features"` masks nothing, and gives
        the mean of the encoded patches.
        """
        patches = self.patchify(imgs)
        if output == "features":
            return self.norm(self.encode(patches))[:, 1:].mean(dim=1)
        if ids_keep is None or ids_restore is None:
            if ids_keep is not None or ids_restore is not None:
                raise TypeError("give both ids_keep and ids_restore, or neither")
            ids_keep, ids_restore = self._random_masks(imgs, mask_ratio)
        encoded = self.decoder_embed(self.norm(self.encode(patches, ids_keep)))  # [batch, 1 + visible, width]
        if output == "losses" and self.decoder_downsample is None:
            return self._hidden_losses(patches, encoded, ids_restore)
        pred = self._decode(encoded, ids_restore)
        mask = (ids_restore >= ids_keep.shape[1]).float()
        losses = self.losses(imgs, pred, mask)
        return losses if output == "losses" else (losses.mean(), pred, mask)

    def losses(self, imgs: Tensor, pred: Tensor, mask: Tensor) -> Tensor:
        """Each image's squared error, with every predicted patch weighted by its hidden share."""
        errors = (pred.float() - self.targets(patchify(imgs, self.pred_size))).square().mean(dim=-1)
        mask_grid = mask.reshape(-1, 1, *self.config.grid)
        shares = patchify(mask_grid, self.config.pred_downsampling).mean(dim=-1)
        return (errors * shares).sum(dim=1) / shares.sum(dim=1)

    def targets(self, patches: Tensor) -> Tensor:
        if not self.config.norm_pix_loss:
            return patches
        mean, deviation = patch_statistics(patches)
        return (patches - mean) / deviation

    def _hidden_losses(self, patches: Tensor, encoded: Tensor, ids_restore: Tensor) -> Tensor:
        # Attention does not care for the order of its tokens, so they stay shuffled and their positions follow them.
        # The hidden ones then stand together at the end, and only they pass the last block and the prediction.
        order, visible = ids_restore.argsort(dim=1), encoded.shape[1] - 1
        hidden = order[:, visible:]
        positions = take(self.decoder_pos_embed, F.pad(order + 1, (1, 0)))
        x = torch.cat([encoded, self.mask_token.expand(*hidden.shape, -1)], dim=1) + positions
        pred = self.decoder_pred(self.decoder_norm(run_blocks(self.decoder_blocks, x, slice(1 + visible, None))))
        return (pred.float() - self.targets(take(patches, hidden))).square().mean(dim=(1, 2))

    def _decode(self, encoded: Tensor, ids_restore: Tensor) -> Tensor:
        cls, visible = encoded[:, :1], encoded[:, 1:]
        blanks = self.mask_token.expand(len(encoded), ids_restore.shape[1] - visible.shape[1], -1)
        x = take(torch.cat([visible, blanks], dim=1), ids_restore)
        x = _convolved(x, self.decoder_downsample, self.config.grid)
        x = run_blocks(self.decoder_blocks, torch.cat([cls, x], dim=1) + self.decoder_pos_embed)[:, 1:]
        x = _convolved(x, self.decoder_upsample, self.config.decoder_grid)
        return self.decoder_pred(self.decoder_norm(x))

    def _random_masks(self, imgs: Tensor, mask_ratio: float | None) -> tuple[Tensor, Tensor]:
        config = self.config
        layout = config.grid, config.mask_ratio if mask_ratio is None else mask_ratio, config.mask_downsampling
        return masks_from_noise(torch.rand(len(imgs), count_groups(*layout)[0], device=imgs.device), *layout)


def patch_statistics(patches: Tensor) -> tuple[Tensor, Tensor]:
    return patches.mean(dim=-1, keepdim=True), (patches.var(dim=-1, keepdim=True) + 1e-6).sqrt()


def _convolved(tokens: Tensor, convolution: nn.Module | None, grid: Size) -> Tensor:
    if convolution is None:
        return tokens
    return convolution(tokens.transpose(1, 2).unflatten(2, grid)).flatten(2).transpose(1, 2)
