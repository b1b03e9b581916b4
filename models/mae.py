"""The masked autoencoder (He et al. 2022), with the long-sequence options (Hu et al. 2022) and CrossMAE's decoder."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .architectures import MAEConfig, Size
from .card import ModelCard
from .decoders import CrossDecoder, Latent, SelfAttentionDecoder
from .errors import ModelError
from .masking import given_or_random_masks
from .patches import count_groups, patchify, resize_positions, sincos_positions, take
from .protocols import Losses, batch_means
from .targets import measured_width, standardised, target_values
from .transformer import Encoder, LayerNorm


class MaskedAutoencoder(Encoder):
    """For another loss, a subclass overrides `errors` or, at the cost of predicting every patch, `losses`."""

    # The decoder adds those that it needs.
    decoder_embed: nn.Module
    decoder_mix: nn.Module
    decoder_downsample: nn.Module | None
    decoder_upsample: nn.Module | None
    decoder_blocks: nn.ModuleList

    def __init__(self, config: MAEConfig) -> None:
        super().__init__(config, learn_positions=False)
        if config.target != "pixels" and config.target_width is None:
            config = replace(config, target_width=measured_width(config))
        self.config, self.card, self.pred_size = config, ModelCard(), config.pred_size
        width = config.decoder_embed_dim

        self.norm = LayerNorm(config.embed_dim, eps=config.norm_eps)
        self.mask_token = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        self.decoder_pos_embed = nn.Parameter(sincos_positions(config.decoder_grid, width), requires_grad=False)
        self._decoder = CrossDecoder() if config.cross_decoder else SelfAttentionDecoder()
        self._decoder.add_layers(self)
        self.decoder_norm = LayerNorm(width, eps=config.norm_eps)
        self.decoder_pred = nn.Linear(width, config.target_width or self.pred_size**2 * config.in_chans)
        self.initialise()
        self._smaller: dict[tuple[int, ...], MAEConfig] = {}  # by the shape of an image

    def forward(
        self,
        imgs: Tensor,
        ids_keep: Tensor | None = None,
        ids_restore: Tensor | None = None,
        mask_ratio: float | None = None,
        output: Literal["all", "losses", "features"] = "all",
    ) -> Any:
        """`(loss, pred, mask)`, where `mask` is 1 on hidden patches. Without `ids_keep`, a random mask is drawn.

        `output="losses"` gives each image's loss alone, for less work. In training mode either loss covers the
        `pred_share` of the hidden patches that `ids_restore` ranks first.
        """
        if output == "features":
            return self.features(imgs)
        config = self._smaller.get(tuple(imgs.shape[1:]), self.config)
        patches = self.patchify(imgs) if config is self.config else patchify(imgs, self.patch_size)

        # Mask. By rank, the visible patches come first, and then those that are scored.
        ids_keep, ids_restore = given_or_random_masks(config, imgs, ids_keep, ids_restore, mask_ratio)
        visible, share = ids_keep.shape[1], config.pred_share if self.training else 1.0
        last = visible + max(1, round((ids_restore.shape[1] - visible) * share))

        # Encode the visible patches.
        layers = [self.embed(patches, self._resized(self.pos_embed, self.config.grid, config.grid), ids_keep)]
        for block in self.blocks:
            layers.append(block(layers[-1]))
        positions = self._resized(self.decoder_pos_embed, self.config.decoder_grid, config.decoder_grid)
        latent = Latent(layers, ids_restore, positions, config.grid)

        # Decode, and score. Where nothing reads the other patches' predictions, they are not made.
        if output == "losses" and self.decoder_downsample is None and not self._has_own_losses():
            order = ids_restore.argsort(dim=1)[:, :last]
            pred = self.decoder_pred(self.decoder_norm(self._decoder.hidden_patches(self, latent, order)))
            values = patches if config.target == "pixels" else target_values(config, imgs)
            return self._errors(pred, take(values, order[:, visible:])).mean(dim=(1, 2))
        pred = self.decoder_pred(self.decoder_norm(self._decoder.all_patches(self, latent)))
        mask = (ids_restore >= visible).float()
        losses = self.losses(imgs, pred, mask * (ids_restore < last))
        return losses if output == "losses" else (batch_means(losses), pred, mask)

    def features(self, imgs: Tensor) -> Tensor:
        """The mean of the encoded patches, with nothing masked."""
        return self.norm(self.encode(self.patchify(imgs)))[:, 1:].mean(dim=1)

    def losses(self, imgs: Tensor, pred: Tensor, mask: Tensor) -> Losses:
        """Each image's mean error, with every predicted patch weighted by its hidden share."""
        errors = self._errors(pred, target_values(self.config, imgs)).mean(dim=-1)
        mask_grid = mask.reshape(-1, 1, imgs.shape[2] // self.patch_size, imgs.shape[3] // self.patch_size)
        shares = patchify(mask_grid, self.config.pred_downsampling).mean(dim=-1)
        return (errors * shares).sum(dim=1) / shares.sum(dim=1)

    def errors(self, pred: Tensor, targets: Tensor) -> Tensor:
        """Of each value, so all three are [batch, patches, width]. A subclass may give one for each patch."""
        return (pred.float() - targets).square()

    def _errors(self, pred: Tensor, values: Tensor) -> Tensor:
        errors = self.errors(pred, self.targets(values))
        if errors.shape[:2] != values.shape[:2]:
            raise ModelError(f"errors() must not reduce over images or patches, and gives {list(errors.shape)}")
        return torch.atleast_3d(errors)

    def targets(self, patches: Tensor) -> Tensor:
        """What is predicted of these patches' pixels, or of another target's values."""
        return standardised(patches) if self.config.norm_pix_loss else patches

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

    def _resized(self, table: Tensor, old: Size, new: Size) -> Tensor:
        return table if old == new else (getattr(self, _resizer(old, new)) @ table).to(table.dtype)

    def _has_own_losses(self) -> bool:
        return type(self).losses is not _OUR_LOSSES or "losses" in self.__dict__


_OUR_LOSSES = MaskedAutoencoder.losses


def _resizer(old: Size, new: Size) -> str:
    return f"positions_{old[0]}x{old[1]}_to_{new[0]}x{new[1]}"
