"""The autoencoder that pretraining starts from."""

from dataclasses import asdict, dataclass
from typing import Any, cast

import numpy as np
import torch

from data_pipeline.augmentation.patch_masks import WithMasks
from data_pipeline.draws import Draws
from data_pipeline.image_set import Splits
from engine_pretrain import reconstruction_loss
from models import MAE_SIZES, MAEConfig, MaskedAutoencoder, build
from models.architectures import AutoencoderConfig, EncoderConfig, default_decoder
from models.build import MODELS, configure, field_names, kind_of
from models.formats.weights import Weights
from models.limits import MAX_DEPTH, MAX_HEADS, MAX_WIDTH
from models.masking import MASKINGS
from models.protocols import Losses
from models.targets import TARGETS
from models.transfer import summarise, transfer
from recipes.convolutional import convolutional_architecture, convolutional_name
from training.architecture import (
    ModelOptions,
    check_vit_size,
    fields_from_data,
    normalisation,
    plugin_fields,
    stored_fields,
)
from training.placement import seeded
from util import misc
from util.errors import UsageError, did_you_mean
from util.options import option, redefault

MAX_GROUP = 256  # patches along a side
_MASKING = {"mask_ratio", "mask_downsampling", "pred_share", "masking"}
_DECODER_LAYOUT = {"decoder_embed_dim", "decoder_depth", "decoder_downsampling", "pred_downsampling", "cross_decoder"}
_DECODER_LAYOUT |= {"target"}


@dataclass(frozen=True)
class MaskingOptions:
    mask_ratio: float | None = option(
        None, "the hidden share; unset: the checkpoint's, or 0.75; a convnet's 0.6", above=0, below=1
    )
    mask_downsampling: int | None = option(None, "hide patches in squares of k×k", low=1, high=MAX_GROUP)
    masking: str | None = option(None, "which patches to hide; unset: the checkpoint's, or random", registry=MASKINGS)


@dataclass(frozen=True)
class DecoderOptions:
    decoder_embed_dim: int | None = option(None, "the decoder's width", low=4, high=MAX_WIDTH, unset="-1")
    decoder_depth: int | None = option(None, "the decoder's blocks", low=1, high=MAX_DEPTH, unset="-1")
    decoder_num_heads: int | None = option(None, "the decoder's attention heads", low=1, high=MAX_HEADS, unset="-1")
    decoder_downsampling: int | None = option(None, "merge k×k tokens before the decoder", low=1, high=MAX_GROUP)
    pred_downsampling: int | None = option(None, "predict patches p times as wide; p divides k", low=1, high=MAX_GROUP)
    cross_decoder: bool | None = option(None, "CrossMAE's decoder: hidden patches attend only to visible ones")
    pred_share: float | None = option(None, "with it, train on this share of the hidden patches", above=0, high=1)
    norm_pix_loss: bool | None = option(None, "standardise each target patch; unset: the checkpoint's, or false")
    target: str | None = option(None, "what to predict; unset: the checkpoint's, or pixels", registry=TARGETS)
    visible_weight: float | None = option(
        None, "a convnet also predicts visible patches, at this weight; not for pixels, which it could copy", low=0
    )


@dataclass(frozen=True)
class AutoencoderOptions(MaskingOptions, DecoderOptions, ModelOptions):
    default_model: str = redefault(ModelOptions, "default_model", "mae_vit_large_patch16")
    init: str | None = option(None, "start from these weights: a file, a folder, a URL or a Hub name")


def build_autoencoder(
    options: AutoencoderOptions, splits: Splits, weights: Weights | None, resuming: bool
) -> MaskedAutoencoder:
    config: AutoencoderConfig
    if name := convolutional_name(options, weights):
        config = convolutional_architecture(name, options, splits, weights, resuming)
    elif options.visible_weight:
        raise UsageError("--visible_weight belongs to convolutional networks: for a ViT, set it to 0")
    else:
        config = _architecture(options, splits, weights, resuming)
        check_vit_size(asdict(config))
    needed_by = weights and weights.source
    MASKINGS.find(config.masking, needed_by)
    TARGETS.find(config.target, needed_by)
    _try_masks(config)
    with seeded(options.seed):
        model = cast(MaskedAutoencoder, build(config))
    model.card = normalisation(options, splits, weights).of_pixels()
    if weights and not resuming:
        has_same_target = getattr(weights.config, "target", "pixels") == config.target
        taker = model.get_submodule("encoder") if kind_of(weights.config) == "named" else model
        if options.eval and taker is not model:
            raise UsageError(f"--eval would score random weights: {weights.source} has no decoder")
        report = transfer(weights, taker, leave_out=() if has_same_target else ("decoder_pred.",), card=model.card)
        misc.say(str(report))
        if report.new and options.eval:
            raise UsageError(f"--eval would score random weights: {weights.source} lacks {summarise(report.new)}")
    return model


def loss_on_blanks(model: MaskedAutoencoder, count: int) -> Losses:
    images = torch.zeros(count, model.config.in_chans, *model.config.input_size)
    batch = WithMasks(model.config)(images, images, Draws(0, 0, np.arange(count)))
    return reconstruction_loss(model)(misc.backend().send(batch, misc.backend().device))


def _architecture(options: AutoencoderOptions, splits: Splits, weights: Weights | None, resuming: bool) -> MAEConfig:
    name = options.model or options.default_model
    plugins = [name for name, kind in MODELS.added.items() if issubclass(kind.config_class, MAEConfig)]
    if name in MODELS.added and name not in plugins:
        raise UsageError(f'the model "{name}" is no autoencoder: to be pretrained, it must extend MaskedAutoencoder')
    if name not in (*MAE_SIZES, *plugins):
        hint = did_you_mean(name, [*MAE_SIZES, "smallnet", *plugins]) or (
            " There are mae_vit_…, smallnet, and timm's ResNets and ConvNeXts."
            " If a file of yours registers it, add --plugin FILE.py"
        )
        raise UsageError(f'there is no autoencoder named "{name}".{hint}')
    kind, stored_kind = name if name in plugins else "mae", weights and kind_of(weights.config)
    if stored_kind in ("mae", *plugins) and not options.model:
        kind = str(stored_kind)
    elif weights and (resuming or options.eval) and stored_kind in ("mae", *plugins) and kind != stored_kind:
        raise UsageError(f"--model {name} contradicts {weights.source}, which is {stored_kind}: leave it out")
    config_class = MODELS[kind].config_class
    given = options.given_for(config_class)

    fields: dict[str, Any]
    if weights is None and kind in plugins:
        fields = plugin_fields(kind, options, given, splits)
    elif weights is None:
        fields = MAE_SIZES[name] | fields_from_data(MAE_SIZES[name] | given, splits)
    elif isinstance(weights.config, EncoderConfig) and stored_kind != "dinov2":
        free = _MASKING | {"norm_pix_loss", "in_chans"}
        if not resuming:
            free |= _DECODER_LAYOUT | {"input_size"} | (field_names(config_class) - field_names(MAEConfig))
        if given.get("decoder_embed_dim") not in (None, getattr(weights.config, "decoder_embed_dim", None)):
            free |= {"decoder_num_heads"}  # a decoder of another width is new altogether
        fields = default_decoder(weights.config.embed_dim) | MODELS[kind].defaults
        fields |= stored_fields(weights, given, config_class, free)
        if given.get("cross_decoder") is False:
            fields.pop("pred_share", None)
        if not resuming:
            fields.pop("target_width", None)
    else:
        stored_name = getattr(weights.config, "model", stored_kind)
        raise UsageError(
            f"{weights.source} is a {stored_name}: only MAE's ViTs, smallnet, ResNets and ConvNeXts are pretrained"
        )
    return configure(kind, fields | given | {"in_chans": splits.train.channels})


def _try_masks(config: AutoencoderConfig) -> None:
    """Refuses a mask that hides all or nothing, and a rule under which a run could not be resumed exactly."""
    masks, nothing = WithMasks(config), torch.empty(0)
    first, second = (masks(nothing, nothing, Draws(0, 0, np.arange(8)))[2] for _ in range(2))
    if not torch.equal(first, second):
        raise UsageError(f'the masking rule "{config.masking}" has randomness of its own: take all of it from `draw`')
