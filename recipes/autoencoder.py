"""The autoencoder that pretraining starts from."""

from dataclasses import asdict, dataclass
from typing import Any

from data_pipeline.image_set import Splits
from models import MAE_SIZES, MAEConfig, MaskedAutoencoder, ModelCard, ViTConfig
from models.architectures import default_decoder
from models.build import field_names
from models.formats.weights import Weights
from models.patches import count_groups
from models.transfer import summarise, transfer
from training.architecture import ModelOptions, fields_from_data, normalisation, stored_fields
from training.placement import seeded
from training.size_limits import MAX_DEPTH, MAX_HEADS, MAX_WIDTH, check_vit_size
from util import misc
from util.errors import UsageError, did_you_mean
from util.options import option, redefault

MAX_GROUP = 256  # patches along a side
_MASKING = {"mask_ratio", "mask_downsampling", "pred_share"}
_DECODER_LAYOUT = {"decoder_embed_dim", "decoder_depth", "decoder_downsampling", "pred_downsampling", "cross_decoder"}


@dataclass(frozen=True)
class MaskingOptions:
    mask_ratio: float | None = option(None, "the hidden share; unset: the checkpoint's, or 0.75", above=0, below=1)
    mask_downsampling: int | None = option(None, "hide patches in squares of k×k", low=1, high=MAX_GROUP)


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


@dataclass(frozen=True)
class AutoencoderOptions(MaskingOptions, DecoderOptions, ModelOptions):
    default_model: str = redefault(ModelOptions, "default_model", "mae_vit_large_patch16")
    init: str | None = option(None, "start from these weights: a file, a folder, a URL or a Hub name")


def build_autoencoder(
    options: AutoencoderOptions, splits: Splits, weights: Weights | None, resuming: bool
) -> MaskedAutoencoder:
    name = options.model or options.default_model
    if name not in MAE_SIZES:
        raise UsageError(f'there is no autoencoder named "{name}".{did_you_mean(name, MAE_SIZES)}')
    given = options.given(field_names(MAEConfig))
    fields: dict[str, Any]
    if weights is None:
        fields = MAE_SIZES[name] | fields_from_data(MAE_SIZES[name] | given, splits)
    elif isinstance(weights.config, MAEConfig | ViTConfig):
        free = _MASKING | {"norm_pix_loss"} | (set() if resuming else _DECODER_LAYOUT | {"input_size"})
        if given.get("decoder_embed_dim") not in (None, getattr(weights.config, "decoder_embed_dim", None)):
            free |= {"decoder_num_heads"}  # a decoder of another width is new altogether
        fields = default_decoder(weights.config.embed_dim) | stored_fields(weights, given, MAEConfig, free)
        if given.get("cross_decoder") is False:
            fields.pop("pred_share", None)
    else:
        raise UsageError(f"{weights.source} is a {weights.config.model}: pretraining continues only from MAE's ViTs")

    config = MAEConfig(**fields | given)
    check_vit_size(asdict(config))
    count_groups(config.grid, config.mask_ratio, config.mask_downsampling)  # refuses a mask that hides all or nothing
    with seeded(options.seed):
        model = MaskedAutoencoder(config)
    card = normalisation(options, splits, weights)
    model.card = ModelCard(card.mean, card.std, full_precision=card.full_precision)
    if weights and not resuming:
        report = transfer(weights, model)
        misc.say(str(report))
        if report.new and options.eval:
            raise UsageError(f"--eval would score random weights: {weights.source} lacks {summarise(report.new)}")
    return model
