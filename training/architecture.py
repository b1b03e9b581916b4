"""Which network a run trains: the checkpoint's if there is one, and otherwise what the options name."""

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any, get_args, get_type_hints

from data_pipeline.image_set import Splits
from data_pipeline.loading.ready import native_size
from data_pipeline.options import MaskOptions
from models.architectures import EncoderConfig, MAEConfig, as_size, named_sizes
from models.build import KINDS, MODELS, build, configure, field_names, kind_of
from models.card import ModelCard
from models.formats.weights import Weights
from models.limits import MAX_DEPTH, MAX_HEADS, MAX_PATCH, MAX_PATCHES, MAX_SIDE, MAX_WIDTH
from models.loading import read_weights, weights_in
from models.transfer import backbone_of, transfer
from training.options import ScheduleOptions
from training.placement import seeded
from training.run import Run
from training.statistics import StatisticsOptions, choose_card
from util import misc
from util.errors import UsageError, did_you_mean
from util.options import Declaration, Spec, option

SMALL_MODEL_WIDTH, SMALL_INPUT = 192, 32
_FROM_THE_RUN = {"in_chans", "probe_head", "probe_settings", "target_width", "model_args"}


@dataclass(frozen=True)
class ArchitectureOptions:
    """Each is unset by default: the checkpoint, or else the named model, then decides."""

    model: str | None = option(None, "a named architecture; it must agree with the checkpoint, if there is one")
    default_model: str = option(
        "vit_large_patch16", "the architecture where neither --model nor a checkpoint gives one"
    )
    input_size: tuple[int, ...] = option(
        (), "a side, or height and width; unset: the checkpoint's or model's", low=1, high=MAX_SIDE
    )
    patch_size: int | None = option(
        None, "unset: the model's own, as for the sizes below", low=1, high=MAX_PATCH, unset="-1"
    )
    embed_dim: int | None = option(None, "the encoder's width", low=4, high=MAX_WIDTH, unset="-1")
    depth: int | None = option(None, "the encoder's blocks", low=1, high=MAX_DEPTH, unset="-1")
    num_heads: int | None = option(None, "the encoder's attention heads", low=1, high=MAX_HEADS, unset="-1")
    no_k_bias_in_vit: bool | None = option(None, "attention has biases for queries and values only")
    model_fields: tuple[str, ...] = option((), "NAME=VALUE, for fields of the model's config that have no flag")

    def given(self, names: set[str]) -> dict[str, Any]:
        """The architecture fields that the options set: by --model, and then one by one."""
        values = {name: getattr(self, name, None) for name in names - {"model"}}
        values = (named_sizes(self.model) or {}) | {k: v for k, v in values.items() if v is not None and v != ()}
        return {name: as_size(v) if name == "input_size" else v for name, v in values.items() if name in names}

    def given_for(self, config_class: type) -> dict[str, Any]:
        """Those, and --model_fields. A plugin's own field never takes an option that merely has its name."""
        flagged = {name for ours in KINDS.values() for name in field_names(ours)}
        given, kinds = self.given(field_names(config_class) & flagged), get_type_hints(config_class)
        settable = field_names(config_class) - _FROM_THE_RUN - {name for name in flagged if hasattr(self, name)}
        for pair in self.model_fields:
            name, equals, text = (part.strip() for part in pair.partition("="))
            if not equals or name not in settable:
                raise UsageError(
                    f"--model_fields takes NAME=VALUE for {', '.join(sorted(settable)) or 'no field of this model'}, "
                    f'not "{pair}".{did_you_mean(name, settable)}'
                )
            given[name] = _typed(name, kinds[name], text)
        return given


def _typed(name: str, kind: Any, text: str) -> Any:
    optional = type(None) in get_args(kind)
    if "tuple" in str(kind):
        text = text.strip("[](), ") or "none"  # as Python or YAML writes one
    try:
        return Spec(name, get_args(kind)[0] if optional else kind, optional, None, Declaration("")).convert(text)
    except (ValueError, TypeError) as error:
        raise UsageError(f"--model_fields {name} {error}") from None


@dataclass(frozen=True)
class ModelOptions(ArchitectureOptions, StatisticsOptions, ScheduleOptions):
    """All that a recipe needs to train one network with one optimizer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if named := named_sizes(self.model or self.default_model):  # a checkpoint's own sizes are checked with it
            check_vit_size(named | self.given(field_names(MAEConfig)))


def check_vit_size(sizes: dict[str, Any]) -> None:
    """Refuses sizes that are each allowed, but not together. `sizes` are fields of a ViT or of an autoencoder."""
    patch, (height, width) = sizes["patch_size"], sizes.get("input_size", (0, 0))
    patches = (height // patch) * (width // patch)
    if patches > MAX_PATCHES:
        raise UsageError(
            f"--input_size {height} {width} makes {patches:,} patches of {patch} pixels, over the limit of"
            f" {MAX_PATCHES:,}: lower it, or raise --patch_size"
        )
    pixels, decoder_width = sizes.get("in_chans", 3) * patch**2, sizes.get("decoder_embed_dim", 0)
    weights = 12 * sizes["depth"] * sizes["embed_dim"] ** 2 + (pixels + patches) * sizes["embed_dim"]
    weights += 12 * sizes.get("decoder_depth", 0) * decoder_width**2
    weights += decoder_width * (pixels * sizes.get("pred_downsampling", 1) ** 2 + patches)
    if (merged := sizes.get("decoder_downsampling", 1)) > 1:
        weights += (merged * decoder_width) ** 2
    if 4 * weights > _memory():  # a model is built whole, in float32, before it is placed or sharded
        raise UsageError(
            f"a model of these sizes has {weights / 1e9:,.1f} billion weights, which take {4 * weights / 1e9:,.0f} GB,"
            f" and this machine has {_memory() / 1e9:,.0f} GB: lower its width, depth or --patch_size"
        )


def _memory() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


def starting_weights(run: Run | None, options: ModelOptions, source: str | None) -> Weights | None:
    """Those of the checkpoint that the run resumes, or else of `source`, or else none."""
    hints = options.given({"input_size", "num_heads", "decoder_num_heads", "mean", "std"})
    hints["model"] = options.model  # a bare state dict of one of timm's networks does not name itself
    if not hasattr(options, "decoder_num_heads"):
        hints["decoder_num_heads"] = 1  # this recipe drops the decoder, so nobody should be asked about it
    if run is not None and run.resumed is not None:
        return weights_in(run.resumed, str(run.resume_from), hints, "model")
    if not source:
        if options.eval:
            raise UsageError("--eval needs weights to score: give a checkpoint with --resume")
        return None
    hints["with_decoder"] = hasattr(options, "decoder_num_heads")
    hints["for_classifier"] = hasattr(options, "finetune")
    with misc.master_first():  # one download for each host
        weights = read_weights(source, hints)
    return weights if isinstance(options, MaskOptions) else backbone_of(weights)


def starts_pretrained(run: Run, by_the_options: bool) -> bool:
    """Checkpoints keep the answer, since a run may be resumed without the weights that it began from."""
    run.entries["pretrained"] = (run.resumed or {}).get("pretrained", by_the_options)
    return run.entries["pretrained"]


def stored_fields(weights: Weights, given: dict[str, Any], config_class: type, free: set[str]) -> dict[str, Any]:
    """The checkpoint's architecture. An option that contradicts it is an error, unless its field is `free`."""
    stored = {k: v for k, v in dataclasses.asdict(weights.config).items() if k in field_names(config_class)}
    if clashes := [name for name in sorted(given.keys() & stored.keys() - free) if given[name] != stored[name]]:
        details = "; ".join(f"{name} is {stored[name]} there, not {given[name]}" for name in clashes)
        raise UsageError(f"the options contradict {weights.source}: {details}. Leave them out, and --model too")
    return stored


def fields_from_data(sizes: dict[str, Any], splits: Splits) -> dict[str, Any]:
    """For a new model. The published sizes take 224 pixels; the small ones take small images as they are."""
    if sizes.get("embed_dim", 0) > SMALL_MODEL_WIDTH:
        return {"in_chans": splits.train.channels, "input_size": 224}
    size = native_size(splits.train)
    fits = size is not None and not any(side % sizes.get("patch_size", 1) for side in size)
    return {"in_chans": splits.train.channels, "input_size": size if fits else SMALL_INPUT}


def plugin_fields(name: str, options: ModelOptions, given: dict[str, Any], splits: Splits) -> dict[str, Any]:
    """For a new model that a plugin registers. The ViT sizes that it leaves open are the default model's."""
    kind = MODELS[name]
    sizes = (named_sizes(options.default_model) or {}) if issubclass(kind.config_class, EncoderConfig) else {}
    sizes = {key: size for key, size in sizes.items() if key in field_names(kind.config_class)}
    from_data = fields_from_data(sizes | kind.defaults | given, splits)
    return sizes | from_data | kind.defaults | {"in_chans": from_data["in_chans"]}


def normalisation(options: ModelOptions, splits: Splits, weights: Weights | None) -> ModelCard:
    return splits.card or choose_card(options, splits.train, weights, is_fixed=True)


def build_model(name: str, options: ModelOptions, splits: Splits, weights: Weights | None, resuming: bool) -> Any:
    """For a recipe of your own: the registered model, with its card. An option sets the config's field of its name."""
    kind = MODELS.find(name)
    given = options.given(field_names(kind.config_class)) | options.given_for(kind.config_class)
    free = set() if resuming else {"input_size", "in_chans"}
    stored = stored_fields(weights, given, kind.config_class, free) if weights else {}
    given |= {"in_chans": splits.train.channels}
    with seeded(options.seed):
        model: Any = build(configure(name, plugin_fields(name, options, given, splits) | stored | given))
    model.card = normalisation(options, splits, weights).of_pixels()
    if weights and not resuming:
        taker = model if kind_of(weights.config) == name else model.get_submodule(kind.encoder)
        misc.say(str(transfer(weights, taker, card=model.card)))
    return model
