"""The masked autoencoder (He et al. 2022), with the long-sequence options (Hu et al. 2022) and CrossMAE's decoder."""

from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architectures import MAEConfig, Size
from .card import ModelCard
from .cross_attention import CrossBlock, LayerMix
from .patches import count_groups, masks_from_noise, patchify, resize_positions, sincos_positions, take
from .transformer import Block, Encoder, LayerNorm, run_blocks


class MaskedAutoencoder(Encoder):
    def __init__(self, config: MAEConfig) -> None:
        super().__init__(config, learn_positions=False)
        self.config, self.card = config, ModelCard()
        width, down = config.decoder_embed_dim, config.decoder_downsampling
        up = down // config.pred_downsampling
        self.pred_size = config.patch_size * config.pred_downsampling

        self.norm = LayerNorm(config.embed_dim, eps=config.norm_eps)
        self.mask_token = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        self.decoder_pos_embed = nn.Parameter(sincos_positions(config.decoder_grid, width), requires_grad=False)
        if config.cross_decoder:
            self.decoder_mix = LayerMix(config.depth + 1, config.decoder_depth)
        else:
            self.decoder_embed = nn.Linear(config.embed_dim, width)
        self.decoder_downsample = nn.Conv2d(width, width, down, down) if down > 1 else None
        self.decoder_upsample = nn.ConvTranspose2d(width, width, up, up) if up > 1 else None
        self.decoder_blocks = nn.ModuleList(
            CrossBlock(config) if config.cross_decoder else Block(config, width, config.decoder_num_heads)
            for _ in range(config.decoder_depth)
        )
        self.decoder_norm = LayerNorm(width, eps=config.norm_eps)
        self.decoder_pred = nn.Linear(width, self.pred_size**2 * config.in_chans)
        self.initialise()
        self._smaller: dict[tuple[int, ...], MAEConfig] = {}  # by the shape of an image

    def accept_size(self, size: Size) -> MAEConfig:
        """Lets `forward` mask and reconstruct images of this size too, and returns the architecture at that size."""
        config = replace(self.config, input_size=size)
        count_groups(config.grid, config.mask_ratio, config.mask_downsampling)
        if config != self.config:
            self._smaller[config.in_chans, *size] = config
            for old, new in {(self.config.grid, config.grid), (self.config.decoder_grid, config.decoder_grid)}:
                # Resizing is linear. As a matrix it runs on any device, and leaves the stored positions as they are.
                matrix = resize_positions(torch.eye(1 + old[0] * old[1])[None], old, new)
                self.register_buffer(_resizer(old, new), matrix.to(self.mask_token.device), persistent=False)
        return config

    def forward(
        self,
        imgs: Tensor,
        ids_keep: Tensor | None = None,
        ids_restore: Tensor | None = None,
        mask_ratio: float | None = None,
        output: Literal["all", "losses", "features"] = "all",
    ) -> Any:
        """`(loss, pred, mask)`, where `mask` is 1 on hidden patches. Without `ids_keep`, a random mask is drawn.

        `output="losses"` gives each image's loss alone, for less work. In training mode that covers the `pred_share`
        of the hidden patches that `ids_restore` ranks first. `"features"` masks nothing, and gives the mean of the
        encoded patches.
        """
        if output == "features":
            return self.norm(self.encode(self.patchify(imgs)))[:, 1:].mean(dim=1)
        config = self._smaller.get(tuple(imgs.shape[1:]), self.config)
        patches = self.patchify(imgs) if config is self.config else patchify(imgs, self.patch_size)
        if ids_keep is None or ids_restore is None:
            if ids_keep is not None or ids_restore is not None:
                raise TypeError("give both ids_keep and ids_restore, or neither")
            ids_keep, ids_restore = _random_masks(config, imgs, mask_ratio)
        tokens = self.embed(patches, self._resized(self.pos_embed, self.config.grid, config.grid), ids_keep)
        positions = self._resized(self.decoder_pos_embed, self.config.decoder_grid, config.decoder_grid)
        if output == "losses" and self.decoder_downsample is None:
            return self._hidden_losses(patches, tokens, positions, ids_restore)
        if config.cross_decoder:
            pred = self._predict_by_reading(tokens, positions[:, 1:].expand(len(imgs), -1, -1))
        else:
            pred = self._predict_grid(tokens, positions, ids_restore, config)
        mask = (ids_restore >= ids_keep.shape[1]).float()
        losses = self.losses(imgs, pred, mask)
        return losses if output == "losses" else (losses.mean(), pred, mask)

    def losses(self, imgs: Tensor, pred: Tensor, mask: Tensor) -> Tensor:
        """Each image's squared error, with every predicted patch weighted by its hidden share."""
        errors = (pred.float() - self.targets(patchify(imgs, self.pred_size))).square().mean(dim=-1)
        mask_grid = mask.reshape(-1, 1, imgs.shape[2] // self.patch_size, imgs.shape[3] // self.patch_size)
        shares = patchify(mask_grid, self.config.pred_downsampling).mean(dim=-1)
        return (errors * shares).sum(dim=1) / shares.sum(dim=1)

    def targets(self, patches: Tensor) -> Tensor:
        if not self.config.norm_pix_loss:
            return patches
        mean, deviation = patch_statistics(patches)
        return (patches - mean) / deviation

    def _resized(self, table: Tensor, old: Size, new: Size) -> Tensor:
        return table if old == new else (getattr(self, _resizer(old, new)) @ table).to(table.dtype)

    def _hidden_losses(self, patches: Tensor, tokens: Tensor, positions: Tensor, ids_restore: Tensor) -> Tensor:
        order, visible = ids_restore.argsort(dim=1), tokens.shape[1] - 1
        hidden = order[:, visible:]
        if self.config.cross_decoder:
            if self.training:
                hidden = hidden[:, : max(1, round(hidden.shape[1] * self.config.pred_share))]
            pred = self._predict_by_reading(tokens, take(positions, hidden + 1))
        else:
            pred = self._predict_hidden(tokens, positions, order)
        return (pred.float() - self.targets(take(patches, hidden))).square().mean(dim=(1, 2))

    def _encoded(self, tokens: Tensor) -> Tensor:
        """[batch, 1 + visible, the decoder's width]."""
        return self.decoder_embed(self.norm(run_blocks(self.blocks, tokens)))

    def _predict_hidden(self, tokens: Tensor, positions: Tensor, order: Tensor) -> Tensor:
        # Attention does not care for the order of its tokens, so they stay shuffled and their positions follow them.
        # The hidden ones then stand together at the end, and only they pass the last block and the prediction.
        count, rows = tokens.shape[1], F.pad(order + 1, (1, 0))
        x, hidden = self._encoded(tokens) + take(positions, rows[:, :count]), rows[:, count:]
        if x.is_cpu and not torch.is_autocast_enabled("cpu"):  # where a product costs far more than copying its result
            x = run_blocks(self.decoder_blocks, x, slice(count, None), shared=(self.mask_token + positions, hidden))
        else:
            x = torch.cat([x, self.mask_token + take(positions, hidden)], dim=1)
            x = run_blocks(self.decoder_blocks, x, slice(count, None))
        return self.decoder_pred(self.decoder_norm(x))

    def _predict_grid(self, tokens: Tensor, positions: Tensor, ids_restore: Tensor, config: MAEConfig) -> Tensor:
        encoded = self._encoded(tokens)
        cls, visible = encoded[:, :1], encoded[:, 1:]
        blanks = self.mask_token.expand(len(encoded), ids_restore.shape[1] - visible.shape[1], -1)
        x = take(torch.cat([visible, blanks], dim=1), ids_restore)
        x = _convolved(x, self.decoder_downsample, config.grid)
        x = run_blocks(self.decoder_blocks, torch.cat([cls, x], dim=1) + positions)[:, 1:]
        x = _convolved(x, self.decoder_upsample, config.decoder_grid)
        return self.decoder_pred(self.decoder_norm(x))

    def _predict_by_reading(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """CrossMAE: a patch for each of `positions` [batch, count, width]. None depends on which others are asked."""
        layers = [tokens]
        for block in self.blocks:
            layers.append(block(layers[-1]))
        x = self.mask_token + positions
        for block, context in zip(self.decoder_blocks, self.norm(self.decoder_mix(layers)).unbind(), strict=True):
            x = block(x, context)
        return self.decoder_pred(self.decoder_norm(x))


def _random_masks(config: MAEConfig, imgs: Tensor, mask_ratio: float | None) -> tuple[Tensor, Tensor]:
    layout = config.grid, config.mask_ratio if mask_ratio is None else mask_ratio, config.mask_downsampling
    return masks_from_noise(torch.rand(len(imgs), count_groups(*layout)[0], device=imgs.device), *layout)


def _resizer(old: Size, new: Size) -> str:
    return f"positions_{old[0]}x{old[1]}_to_{new[0]}x{new[1]}"


def patch_statistics(patches: Tensor) -> tuple[Tensor, Tensor]:
    return patches.mean(dim=-1, keepdim=True), (patches.var(dim=-1, keepdim=True) + 1e-6).sqrt()


def _convolved(tokens: Tensor, convolution: nn.Module | None, grid: Size) -> Tensor:
    if convolution is None:
        return tokens
    return convolution(tokens.transpose(1, 2).unflatten(2, grid)).flatten(2).transpose(1, 2)
