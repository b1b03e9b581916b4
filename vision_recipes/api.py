"""Every recipe and tool as one call, whose keywords are its options. See docs/python.md."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from PIL import Image

from evaluation.metric import Metric
from main_biggan import main as _biggan
from main_cifar import CifarOptions
from main_cifar import main as _cifar
from main_distill import DistillOptions
from main_distill import main as _distill
from main_finetune import FinetuneOptions
from main_finetune import main as _finetune
from main_linprobe import ProbeOptions
from main_linprobe import main as _linprobe
from main_pretrain import PretrainOptions
from main_pretrain import main as _pretrain
from main_segment import SegmentOptions
from main_segment import main as _segment
from models import ModelError, load, register_masking, register_model, register_target
from recipes.gan.options import BigGANOptions
from tools import baselines as _baselines
from tools import check_data as _check_data
from tools import compare as _compare
from tools import embed as _embed
from tools import export as _export
from tools import fid as _fid
from tools import predict as _predict
from tools import sample as _sample
from tools import sweep as _sweep
from tools import visualize as _visualize
from training.optimizers import register_optimizer
from training.tasks import RawLabels, Single, Task, register_task
from util.calls import OnEpoch
from util.errors import Diverged, Interrupted, RunError, UsageError

from . import keywords
from ._calling import Data, Main, Text, call, takes

__all__ = [
    "Diverged",
    "Interrupted",
    "Metric",
    "ModelError",
    "RawLabels",
    "RunError",
    "Single",
    "Task",
    "UsageError",
    "baselines",
    "biggan",
    "check_data",
    "cifar",
    "compare",
    "distill",
    "embed",
    "export",
    "fid",
    "finetune",
    "linprobe",
    "load",
    "predict",
    "pretrain",
    "register_masking",
    "register_model",
    "register_optimizer",
    "register_target",
    "register_task",
    "run",
    "sample",
    "segment",
    "sweep",
    "visualize",
]

Results = dict[str, Any]  # what results.json holds


@takes(PretrainOptions)
def pretrain(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Pretrain],
) -> Results:
    """Pretrains a masked autoencoder."""
    return call(_pretrain, options, on_epoch, data_path=data, val_data=val_data)


@takes(FinetuneOptions)
def finetune(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Finetune],
) -> Results:
    """Trains a classifier, from the weights that `finetune` names or from scratch."""
    return call(_finetune, options, on_epoch, data_path=data, val_data=val_data)


@takes(ProbeOptions)
def linprobe(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Linprobe],
) -> Results:
    """Trains a head on the frozen encoder that `finetune` names."""
    return call(_linprobe, options, on_epoch, data_path=data, val_data=val_data)


@takes(DistillOptions)
def distill(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Distill],
) -> Results:
    """Trains the student that `model` names to predict the features of `teacher`."""
    return call(_distill, options, on_epoch, data_path=data, val_data=val_data)


@takes(SegmentOptions)
def segment(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Segment],
) -> Results:
    """Trains semantic segmentation on images with masks, from the weights that `finetune` names or from scratch."""
    return call(_segment, options, on_epoch, data_path=data, val_data=val_data)


@takes(CifarOptions)
def cifar(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Cifar],
) -> Results:
    """Trains a small convolutional classifier."""
    return call(_cifar, options, on_epoch, data_path=data, val_data=val_data)


@takes(BigGANOptions)
def biggan(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Biggan],
) -> Results:
    """Trains a BigGAN."""
    return call(_biggan, options, on_epoch, data_path=data, val_data=val_data)


def run(main: Main, data: Data | None = None, *, on_epoch: OnEpoch | None = None, **options: Any) -> Any:
    """Runs a recipe of your own, given its `main(argv)`, as the other calls run ours."""
    return call(main, options, on_epoch, data_path=data)


@takes(_embed.EmbedOptions)
def embed(checkpoint: Text, data: Data, **options: Unpack[keywords.Embed]) -> np.ndarray:
    """An N×D array of the images' features, with nothing masked."""
    return call(_embed.main, {"output": ..., **options}, checkpoint=checkpoint, input=data)["features"]


@takes(_predict.PredictOptions)
def predict(checkpoint: Text, data: Data, **options: Unpack[keywords.Predict]) -> list[_predict.Prediction]:
    """A row for each image: its name, and then its label and probability, its task's columns, or its mask."""
    return call(_predict.main, {"output": ..., **options}, checkpoint=checkpoint, input=data)


@takes(_visualize.VisualizeOptions)
def visualize(checkpoint: Text, data: Data, **options: Unpack[keywords.Visualize]) -> Image.Image:
    """A picture of images, their masked versions and an autoencoder's reconstructions."""
    return call(_visualize.main, {"output": ..., **options}, checkpoint=checkpoint, input=data)


@takes(_sample.SampleOptions)
def sample(checkpoint: Text, **options: Unpack[keywords.Sample]) -> dict[str, np.ndarray]:
    """A BigGAN's `images`, as uint8 N×H×W×C, and their `labels`."""
    return call(_sample.main, {"output": ..., **options}, checkpoint=checkpoint)


@takes(_export.ExportOptions)
def export(checkpoint: Text, output: Text, **options: Unpack[keywords.Export]) -> Path | str:
    """Writes a model in the layout that `format` names, and returns the folder."""
    return call(_export.main, options, checkpoint=checkpoint, output=output)


@takes(_fid.FidOptions)
def fid(real: Data, fake: Data, **options: Unpack[keywords.Fid]) -> dict[str, Any]:
    """The scores of generated images against real ones."""
    return call(_fid.main, options, real=real, fake=fake)


@takes(_check_data.CheckDataOptions)
def check_data(
    data: Data | None = None, *, val_data: Data | None = None, **options: Unpack[keywords.CheckData]
) -> dict[str, Any]:
    """Reads every image, and reports classes, counts, sizes, channel statistics and problems."""
    return call(_check_data.main, options, data_path=data, val_data=val_data)


@takes(_sweep.SweepOptions)
def sweep(config: Text, *, on_epoch: OnEpoch | None = None, **options: Unpack[keywords.Sweep]) -> list[_compare.Row]:
    """Runs the grid that a YAML file describes, or what is left of it, and compares the runs."""
    return call(_sweep.main, options, on_epoch, config=config)


@takes(_compare.CompareOptions)
def compare(runs: Text | Sequence[Text], **options: Unpack[keywords.Compare]) -> list[_compare.Row]:
    """The options in which runs differ, and their results as mean and spread over seeds."""
    return call(_compare.main, options, runs=runs)


@takes(_baselines.BaselinesOptions)
def baselines(
    data: Data | None = None, *, val_data: Data | None = None, **options: Unpack[keywords.Baselines]
) -> dict[str, Any]:
    """Whether pretraining paid: the `sentence`, the `answers` by number of labels, the table's `rows`, and `notes`."""
    return call(_baselines.main, options, data_path=data, val_data=val_data)
