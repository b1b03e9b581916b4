"""The segmenter that a run starts from, and its optimizer."""

import re
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch.optim import Optimizer

import models
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.segmentation.crops import crop_counts, repeated
from data_pipeline.segmentation.masks import Masks
from data_pipeline.segmentation.views import with_mask_plane
from models.architectures import EncoderConfig, Size, named_sizes
from models.build import kind_of
from models.formats.weights import Weights
from models.limits import MAX_SIDE, MAX_WIDTH
from models.segmenter import SegmenterConfig
from models.smallnet import DEFAULT_WIDTHS
from models.transfer import backbone_of, transfer
from recipes.classifier import choose_architecture
from training.architecture import ModelOptions, check_vit_size, normalisation, stored_fields
from training.lora import LoraOptions, with_adapters
from training.optimizers import OPTIMIZERS, build_optimizer, decay_groups, layer_decay_groups
from training.placement import seeded
from training.run import Run
from util import misc
from util.errors import UsageError
from util.options import option

_NEVER = -1e4  # the bias of a class that is not to be predicted
_CONVOLUTIONS_STRIDE = 32  # that of nearly all their last maps, which then lie evenly over the window


@dataclass(frozen=True)
class SegmenterOptions(LoraOptions, ModelOptions):
    finetune: str | None = option(None, "start from these weights: a file, a folder, a URL, a Hub or a timm/ name")
    random_weights: bool = option(False, "take only the architecture and normalisation from --finetune, as a control")
    freeze_backbone: bool = option(False, "leave a pretrained backbone as it is, and train the head alone")
    backbone_lr_scale: float = option(1.0, "a pretrained backbone's rate, as a share of the head's", above=0, high=1)
    lora_lr_scale: float = option(0.1, "the same for its adapters, with --lora_rank", above=0, high=1)
    layer_decay: float = option(0.9, "and each of its layers', as a share of the next one's", above=0, high=1)
    optimizer: str = option("adamw", "one of ours, or a plugin's", registry=OPTIMIZERS)
    backbone_muon: bool = option(True, "Muon takes a pretrained backbone too; AdamW is cheaper at small batches")
    drop_path: float = option(0.0, "stochastic depth", low=0, below=1)
    head: Literal["conv", "linear"] | None = option(None, "unset: the checkpoint's, or conv, which finds finer edges")
    head_width: int | None = option(None, "the conv head's; unset: the checkpoint's, or 128", low=8, high=MAX_WIDTH)
    max_window: int = option(
        512, "without --input_size, windows are as large as the images, up to this side", low=16, high=MAX_SIDE
    )


def crops_of_an_epoch(run: Run, images: ImageSet, masks: Masks, window: Size) -> ImageSet:
    """Images with their masks, in proportion to area. A run that began with one crop of each keeps its schedule."""
    run.entries["crops_by_area"] = run.resumed is None or run.resumed.get("crops_by_area", False)
    both = with_mask_plane(images, masks)
    if run.options.eval or not run.entries["crops_by_area"]:
        return both
    counts = crop_counts(masks.sizes[images.entries], window)
    if counts.max() > 1:
        misc.say(f"crops: an epoch takes {counts.sum():,} of {window[0]}×{window[1]} from the {len(images):,} images")
    return repeated(both, counts)


def build_segmenter(
    options: SegmenterOptions,
    splits: Splits,
    weights: Weights | None,
    resuming: bool,
    is_pretrained: bool,
    rank: int | None = None,
) -> Any:
    """`rank` is that of LoRA's adapters, which are trained even on a frozen backbone."""
    is_whole = resuming or options.eval
    if weights and is_whole and not isinstance(weights.config, SegmenterConfig):
        raise UsageError(
            f"{weights.source} has no segmentation head, and random weights are never scored or resumed: "
            "train one first, with --finetune and without --eval"
        )
    config = _architecture(options, splits, weights, resuming)
    with seeded(options.seed):
        model: Any = models.build(config)
    labels: dict[str, Any] = {"class_names": splits.class_names, "task": splits.task, "fitted": splits.fitted}
    model.card = replace(normalisation(options, splits, weights).of_pixels(), **labels)
    if weights and is_whole:
        transfer(weights, model)
    elif weights and options.random_weights:
        misc.say(f"weights: random, in the architecture of {weights.source}")
    elif weights and isinstance(weights.config, SegmenterConfig):
        has_same_classes = all(getattr(weights.card, name) == value for name, value in labels.items())
        has_same_head = (weights.config.head, weights.config.head_width) == (config.head, config.head_width)
        new = ("head.",) if not has_same_head else () if has_same_classes else ("head.classify.",)
        misc.say(str(transfer(weights, model, leave_out=new)))
    elif weights:
        misc.say(str(transfer(weights, model.backbone, card=model.card)))
    if splits.fitted["ignore_index"] in range(config.nb_classes) and not is_whole:
        with torch.no_grad():
            model.get_classifier().bias[splits.fitted["ignore_index"]] = _NEVER
    if options.freeze_backbone and not is_pretrained and not options.eval:
        misc.say("the backbone is trained despite --freeze_backbone, since it starts from random weights")
    with_adapters(model, rank, options.seed, model.backbone)
    model.choose_trained(options.freeze_backbone and is_pretrained and not rank)
    return model


def _architecture(
    options: SegmenterOptions, splits: Splits, weights: Weights | None, resuming: bool
) -> SegmenterConfig:
    # The backbone is chosen at a size that it is sure to take, and gets the window's when it is built.
    patch = options.patch_size or (named_sizes(options.model or options.default_model) or {}).get("patch_size")
    sized = replace(options, input_size=(patch,) if patch and not weights else ())
    # As for a probe, so that a ViT keeps the last norm that it was pretrained with.
    backbone = choose_architecture(sized, splits, weights and backbone_of(weights), False, True, options.drop_path)
    given = options.given({"input_size", "head", "head_width"})
    if weights and isinstance(stored := weights.config, SegmenterConfig):
        free = set() if resuming else {"input_size"} if options.eval else set(given)
        stored_fields(weights, given, SegmenterConfig, free)
        changes = {"drop_path": options.drop_path, "in_chans": backbone.in_chans}
        config = replace(stored, in_chans=backbone.in_chans, backbone=stored.backbone | changes)
    else:
        fields = asdict(replace(backbone, nb_classes=0, probe_head=False, probe_settings={}))
        del fields["input_size"], fields["registered_as"]
        config = SegmenterConfig(
            input_size=_usual_size(splits, options.max_window),
            in_chans=backbone.in_chans,
            backbone={"kind": kind_of(backbone), **fields},
            stride=_stride(backbone),
            nb_classes=0,
        )
    config = replace(config, nb_classes=len(splits.class_names), **given)
    if isinstance(backbone, EncoderConfig):
        check_vit_size(asdict(backbone) | {"input_size": config.padded_size})
    return config


def _usual_size(splits: Splits, most: int) -> Size:
    assert splits.masks is not None
    height, width = np.median(splits.masks.sizes[splits.train.entries], axis=0).clip(max=most).astype(int).tolist()
    return height, width


def _stride(backbone: Any) -> int:
    name = getattr(backbone, "model", "")
    if name == "smallnet":
        return 2 ** len(backbone.widths or DEFAULT_WIDTHS)
    if patch := re.search(r"patch(\d\d)", name):  # timm's ViTs
        return int(patch[1])
    return getattr(backbone, "patch_size", _CONVOLUTIONS_STRIDE)


def segmenter_optimizer(model: Any, options: SegmenterOptions, lr: float, is_pretrained: bool) -> Optimizer:
    """A backbone that knows nothing yet learns as fast as the head."""
    scale, decay = (options.backbone_lr_scale, options.layer_decay) if is_pretrained else (1.0, 1.0)
    scale = options.lora_lr_scale if options.lora_rank else scale
    groups = decay_groups(model.head, options.weight_decay)
    for group in layer_decay_groups(model.backbone, options.weight_decay, decay):
        if trained := [parameter for parameter in group["params"] if parameter.requires_grad]:
            groups.append(group | {"params": trained, "lr_scale": scale * group["lr_scale"]})
    is_for_head = options.optimizer == "muon" and is_pretrained and not options.backbone_muon
    return build_optimizer(options.optimizer, model.head if is_for_head else model, groups, lr)
