"""The classifier that fine-tuning, probing and the CIFAR recipe start from."""

from dataclasses import dataclass, replace
from typing import Any

import models
from data_pipeline.augmentation.colour import ColourView
from data_pipeline.augmentation.mixing import MixingOptions
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.labels.classes import require_same_classes
from data_pipeline.loading.loaders import EvalLoader
from data_pipeline.loading.ready import at_most, native_size
from data_pipeline.options import ReadingOptions
from data_pipeline.views import View
from evaluation.inference import centre_view, normalised_for
from models import VIT_SIZES, HeadConfig, ViTConfig
from models.architectures import named_sizes
from models.build import MODELS, configure, field_names, kind_of
from models.card import classic_crop_pct
from models.fastnet import FastNet
from models.formats.weights import Weights
from models.named_nets import OWN_NAMES, head_name
from models.transfer import summarise, transfer
from training.architecture import ModelOptions, fields_from_data, normalisation, plugin_fields, stored_fields
from training.averaging import WeightAverage
from training.lora import with_adapters
from training.placement import place, seeded
from training.tasks import TASKS
from util import misc
from util.errors import UsageError
from util.options import option

WHITENING_IMAGES = 5000
_VIT_ONLY = {"patch_size", "embed_dim", "depth", "num_heads", "no_k_bias_in_vit"}


@dataclass(frozen=True)
class ClassifierOptions(ModelOptions):
    finetune: str | None = option(None, "start from these weights: a file, a folder, a URL, a Hub or a timm/ name")
    global_pool: bool | None = option(
        None, "a ViT averages its patches, and ignores its class token", opposite="cls_token"
    )
    nb_classes: int | None = option(None, "a check: the count comes from the data", low=2)
    drop_path: float = option(0.0, "stochastic depth", low=0, below=1)
    crop_pct: float | None = option(
        None,
        "evaluation keeps this central share of each side; unset: a classifier's, or 0.875 for 65 to 224 pixels, or 1",
        above=0,
        high=1,
    )
    flip_eval: bool = option(False, "also report accuracy with each image's mirror image averaged in")
    dist_eval: bool = option(
        True, "accepted for old command lines: evaluation is always shared and exact", runtime=True
    )
    lr_find: bool = option(
        False, "try rates from 1e-6 to 10 in 100 steps, draw lr_find.png, suggest one, and train nothing", runtime=True
    )
    task: str | None = option(None, "the kind of label; unset: single, or a resumed or scored model's", registry=TASKS)
    balance: bool = option(False, "draw each class equally often, in epochs of the usual length")
    random_weights: bool = option(False, "take only the architecture and normalisation from --finetune, as a control")


def build_classifier(
    options: ClassifierOptions, splits: Splits, weights: Weights | None, resuming: bool, probe: bool = False
) -> Any:
    if options.task not in (None, splits.task):
        raise UsageError(f"--task {options.task} needs splits from `open_data`, and this script opens its own")
    classes = len(splits.class_names)
    if options.nb_classes not in (None, classes):
        raise UsageError(f"--nb_classes is {options.nb_classes}, but {splits.description} has {classes} classes")
    is_whole = resuming or options.eval  # the checkpoint's head must then be the data's
    if weights and is_whole:
        _require_matching_head(weights, splits)
        probe = getattr(weights.config, "probe_head", False)
    config = choose_architecture(options, splits, weights, resuming, probe, options.drop_path)
    with seeded(options.seed):
        model: Any = models.build(config)

    card = normalisation(options, splits, weights)
    if not (weights and _has_own_crop(weights)):
        is_small = max(config.input_size) <= 64  # such images have no margin to spare
        card = replace(card, crop_mode="center", crop_pct=1.0 if is_small else classic_crop_pct(config.input_size))
    crop_pct = options.crop_pct or card.crop_pct
    model.card = replace(
        card, crop_pct=crop_pct, class_names=splits.class_names, task=splits.task, fitted=splits.fitted
    )
    if weights and resuming:
        transfer(weights, model)
    elif weights and options.random_weights and not options.eval:
        misc.say(f"weights: random, in the architecture of {weights.source}")
    elif weights:
        keeps_head = weights.card.class_names in ((), splits.class_names) and _head_size(weights) == classes
        keeps_head &= (weights.card.task, weights.card.fitted) == (splits.task, splits.fitted)
        report = transfer(weights, model, leave_out=() if keeps_head else (f"{head_name(model)}.",))
        misc.say(str(report))
        if report.new and options.eval:
            raise UsageError(f"--eval would score random weights: {weights.source} lacks {summarise(report.new)}")
    return model


def fit_whitening(model: FastNet, images: ImageSet, options: ReadingOptions) -> None:
    """The first layer of a new fastnet is fitted to the data, and never trained."""
    loader = EvalLoader(at_most(images, WHITENING_IMAGES), centre_view(model), options, batch_size=WHITENING_IMAGES)
    (pixels, _), indices = next(iter(loader))
    model.fit_whitening(normalised_for(model, misc.all_gather_cat(pixels[indices >= 0])))


def _head_size(weights: Weights) -> int:
    return getattr(weights.config, "nb_classes", 0)


def _has_own_crop(weights: Weights) -> bool:
    """An autoencoder is fine-tuned on the central crop that its paper has, whatever its processor does."""
    is_squeezed = weights.card.crop_mode == "squash" and isinstance(weights.config, HeadConfig)
    return is_squeezed or _head_size(weights) > 0


def _require_matching_head(weights: Weights, splits: Splits) -> None:
    if not _head_size(weights):
        raise UsageError(
            f"{weights.source} has no classification head, and random weights are never scored or resumed: "
            "train one first, with --finetune and without --eval"
        )
    if weights.card.class_names:
        require_same_classes(splits.class_names, weights.card.class_names, weights.source)
    elif _head_size(weights) != len(splits.class_names):
        raise UsageError(f"{weights.source} has {_head_size(weights)} classes, and the data {len(splits.class_names)}")


def choose_architecture(
    options: ModelOptions, splits: Splits, weights: Weights | None, resuming: bool, probe: bool, drop_path: float
) -> HeadConfig:
    name = (options.model or options.default_model).removeprefix("timm/")
    if weights:
        stored = weights.config.as_classifier(probe and not weights.keeps_pooling)
        kind = _kind_for(weights, stored, name if options.model else None, is_whole=resuming or options.eval)
    else:
        kind = name if name in MODELS.added else "vit" if name in VIT_SIZES else "named"
    config_class = MODELS[kind].config_class
    if not issubclass(config_class, HeadConfig):
        raise UsageError(f'the model "{kind}" is no classifier: pretrain it, and give its checkpoint to --finetune')
    given = options.given_for(config_class)
    if misplaced := [key for key in sorted(_VIT_ONLY - field_names(config_class)) if getattr(options, key) is not None]:
        raise UsageError(f"--{misplaced[0]} belongs to our ViTs: {', '.join(list(VIT_SIZES)[:3])} and so on")

    fields: dict[str, Any]
    if weights:
        free = {"nb_classes", "drop_path", "in_chans"} | (set() if resuming else {"input_size"})
        free |= set() if _head_size(weights) else {"global_pool"}
        fields = MODELS[kind].defaults | stored_fields(replace(weights, config=stored), given, config_class, free)
    elif kind in MODELS.added:
        pooling = {"global_pool": not probe} if "global_pool" in field_names(config_class) else {}
        fields = pooling | plugin_fields(kind, options, given, splits)
    elif kind == "vit":
        fields = VIT_SIZES[name] | fields_from_data(VIT_SIZES[name] | given, splits) | {"global_pool": not probe}
    else:
        fields = {"model": name} | fields_from_data({}, splits)
        if name not in OWN_NAMES and native_size(splits.train) is None:
            fields["input_size"] = 224
    head: dict[str, Any] = {"nb_classes": len(splits.class_names), "drop_path": drop_path, "probe_head": probe}
    head |= {} if resuming or options.eval else {"probe_settings": {}}
    return configure(kind, fields | given | head | {"in_chans": splits.train.channels})


def _kind_for(weights: Weights, stored: HeadConfig, name: str | None, is_whole: bool) -> str:
    """The checkpoint's, unless --model puts a ViT's weights into a plugin's ViT."""
    kind = kind_of(stored)
    if kind is None:
        raise UsageError(f"no model takes a {type(stored).__name__}: decorate its class with @register_model")
    if kind == "vit" and not any(key.startswith("blocks.") for key in weights.state):
        raise UsageError(f'{weights.source} has no blocks of a ViT: register its model with encoder="a submodule"')
    if name is None or name == weights.config.registered_as:
        return kind
    if kind == "vit" and name in MODELS.added and not is_whole and issubclass(MODELS[name].config_class, ViTConfig):
        return name
    stored_name = stored.registered_as or getattr(stored, "model", "a ViT")
    if not (named_sizes(name) if kind == "vit" else name.partition(".")[0] == stored_name):
        raise UsageError(f"--model {name} contradicts {weights.source}, which is {stored_name}: leave it out")
    return kind


@dataclass(frozen=True)
class ColourOptions:
    aa: str | None = option("rand-m9-mstd0.5-inc1", "one of timm's augmentation policies, or none")
    color_jitter: float | None = option(None, "its strength; used only without --aa", low=0)

    def with_colour(self, view: View, mean: tuple[float, ...]) -> View:
        return ColourView(view.size, view, self.aa, self.color_jitter, mean) if self.aa or self.color_jitter else view


@dataclass(frozen=True)
class AveragingOptions:
    model_ema: bool = option(False, "keep a moving average of the weights, and score it too")
    model_ema_decay: float = option(0.9999, "what the average keeps of itself at each step", low=0, below=1)


@dataclass(frozen=True)
class TrainedClassifierOptions(AveragingOptions, ColourOptions, ClassifierOptions, MixingOptions):
    """For the recipes that train the whole network."""

    def average_of(self, model: Any, lora_rank: int | None = None) -> WeightAverage | None:
        if not self.model_ema:
            return None
        with seeded(self.seed):
            average: Any = models.build(model.config)
        average.card = model.card
        return WeightAverage(model, place(with_adapters(average, lora_rank, self.seed), self), self.model_ema_decay)
