"""Every recipe and tool as one call, whose keywords are its options. See docs/python.md."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from PIL import Image

import main_adapt
import main_biggan
import main_cifar
import main_distill
import main_finetune
import main_linprobe
import main_pretrain
import main_segment
from evaluation.metric import Metric
from models import ModelError, load, register_masking, register_model, register_target
from recipes.few_labels.options import FitOptions
from recipes.gan.options import BigGANOptions
from tools import baselines as _baselines
from tools import check_data as _check_data
from tools import compare as _compare
from tools import embed as _embed
from tools import export as _export
from tools import fid as _fid
from tools import fit as _fit
from tools import predict as _predict
from tools import sample as _sample
from tools import suggest as _suggest
from tools import sweep as _sweep
from tools import visualize as _visualize
from training.optimizers import register_optimizer
from training.tasks import RawLabels, Single, Task, register_task
from util.config import build_options
from util.errors import Diverged, Interrupted, RunError, UsageError
from util.launch import launch
from util.options import OnEpoch

from . import keywords
from ._calling import Data, Main, Text, calling, takes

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
    "adapt",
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
    "fit",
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
    "suggest",
    "sweep",
    "visualize",
]

Results = dict[str, Any]  # what results.json holds


@takes(main_pretrain.PretrainOptions)
def pretrain(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Pretrain],
) -> Results:
    """Pretrains a masked autoencoder."""
    with calling(options, on_epoch, data_path=data, val_data=val_data) as given:
        return launch(main_pretrain.pretrain, build_options(main_pretrain.PretrainOptions, given, "mae"))


@takes(main_finetune.FinetuneOptions)
def finetune(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Finetune],
) -> Results:
    """Trains a classifier, from the weights that `finetune` names or from scratch."""
    with calling(options, on_epoch, data_path=data, val_data=val_data) as given:
        return launch(main_finetune.finetune, build_options(main_finetune.FinetuneOptions, given, "finetune"))


@takes(main_linprobe.ProbeOptions)
def linprobe(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Linprobe],
) -> Results:
    """Trains a head on the frozen encoder that `finetune` names."""
    with calling(options, on_epoch, data_path=data, val_data=val_data) as given:
        return launch(main_linprobe.linprobe, build_options(main_linprobe.ProbeOptions, given, "linprobe"))


@takes(main_distill.DistillOptions)
def distill(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Distill],
) -> Results:
    """Trains the student that `model` names to predict the features of `teacher`."""
    with calling(options, on_epoch, data_path=data, val_data=val_data) as given:
        return launch(main_distill.distill, build_options(main_distill.DistillOptions, given, "distill"))


@takes(main_adapt.AdaptOptions)
def adapt(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Adapt],
) -> Results:
    """Adapts the weights that `init` names to unlabelled images. A collapsed or worse model raises `RunError`."""
    with calling(options, on_epoch, data_path=data, val_data=val_data) as given:
        return launch(main_adapt.adapt, build_options(main_adapt.AdaptOptions, given, "adapt"))


@takes(main_segment.SegmentOptions)
def segment(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Segment],
) -> Results:
    """Trains semantic segmentation on images with masks, from the weights that `finetune` names or from scratch."""
    with calling(options, on_epoch, data_path=data, val_data=val_data) as given:
        return launch(main_segment.segment, build_options(main_segment.SegmentOptions, given, "segment"))


@takes(main_cifar.CifarOptions)
def cifar(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Cifar],
) -> Results:
    """Trains a small convolutional classifier."""
    with calling(options, on_epoch, data_path=data, val_data=val_data) as given:
        return launch(main_cifar.train_cifar, build_options(main_cifar.CifarOptions, given, "cifar"))


@takes(BigGANOptions)
def biggan(
    data: Data | None = None,
    *,
    val_data: Data | None = None,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[keywords.Biggan],
) -> Results:
    """Trains a BigGAN."""
    with calling(options, on_epoch, data_path=data, val_data=val_data) as given:
        return main_biggan.launch_biggan(given)


def run(main: Main, data: Data | None = None, *, on_epoch: OnEpoch | None = None, **options: Any) -> Any:
    """Runs a recipe of your own, given its `main(argv)`, as the other calls run ours."""
    with calling(options, on_epoch, data_path=data) as given:
        return main([given])  # for its `parse_options`


@takes(_suggest.SuggestOptions)
def suggest(data: Data, **options: Unpack[keywords.Suggest]) -> list[str]:
    """The names of the images that are most worth labelling. With an `output`, it writes their table and sheets."""
    with calling(options, data_path=data) as given:
        return launch(_suggest.suggest, build_options(_suggest.SuggestOptions, given))


@takes(FitOptions)
def fit(data: Data | None = None, *, val_data: Data | None = None, **options: Unpack[keywords.Fit]) -> Results:
    """Makes the best model that the labels and `minutes` allow. Its `output_dir` is a checkpoint."""
    with calling(options, data_path=data, val_data=val_data) as given:
        return launch(_fit.fit, build_options(FitOptions, given))


@takes(_embed.EmbedOptions)
def embed(checkpoint: Text, data: Data, **options: Unpack[keywords.Embed]) -> np.ndarray:
    """An N×D array of the images' features, with nothing masked."""
    with calling(options, checkpoint=checkpoint, input=data) as given:
        return launch(_embed.embed, build_options(_embed.EmbedOptions, given))["features"]


@takes(_predict.PredictOptions)
def predict(checkpoint: Text, data: Data, **options: Unpack[keywords.Predict]) -> list[_predict.Prediction]:
    """A row for each image: its name, and then its label and probability, its task's columns, or its mask."""
    with calling(options, checkpoint=checkpoint, input=data) as given:
        return launch(_predict.predict, build_options(_predict.PredictOptions, given))


@takes(_visualize.VisualizeOptions)
def visualize(checkpoint: Text, data: Data, **options: Unpack[keywords.Visualize]) -> Image.Image:
    """A picture of images, their masked versions and an autoencoder's reconstructions."""
    with calling(options, checkpoint=checkpoint, input=data) as given:
        return launch(_visualize.visualize, build_options(_visualize.VisualizeOptions, given))


@takes(_sample.SampleOptions)
def sample(checkpoint: Text, **options: Unpack[keywords.Sample]) -> dict[str, np.ndarray]:
    """A BigGAN's `images`, as uint8 N×H×W×C, and their `labels`."""
    with calling(options, checkpoint=checkpoint) as given:
        return launch(_sample.sample, build_options(_sample.SampleOptions, given))


@takes(_export.ExportOptions)
def export(checkpoint: Text, output: Text, **options: Unpack[keywords.Export]) -> Path | str:
    """Writes a model in the layout that `format` names, and returns the folder."""
    with calling(options, checkpoint=checkpoint, output=output) as given:
        return _export.run(build_options(_export.ExportOptions, given))


@takes(_fid.FidOptions)
def fid(real: Data, fake: Data, **options: Unpack[keywords.Fid]) -> dict[str, Any]:
    """The scores of generated images against real ones."""
    with calling(options, real=real, fake=fake) as given:
        return launch(_fid.score, build_options(_fid.FidOptions, given))


@takes(_check_data.CheckDataOptions)
def check_data(
    data: Data | None = None, *, val_data: Data | None = None, **options: Unpack[keywords.CheckData]
) -> dict[str, Any]:
    """Reads every image, and reports classes, counts, sizes, channel statistics and problems."""
    with calling(options, data_path=data, val_data=val_data) as given:
        return _check_data.run(build_options(_check_data.CheckDataOptions, given))


@takes(_sweep.SweepOptions)
def sweep(config: Text, *, on_epoch: OnEpoch | None = None, **options: Unpack[keywords.Sweep]) -> list[_compare.Row]:
    """Runs the grid that a YAML file describes, or what is left of it, and compares the runs."""
    with calling(options, on_epoch, config=config) as given:
        return _sweep.run(build_options(_sweep.SweepOptions, given))


@takes(_compare.CompareOptions)
def compare(runs: Text | Sequence[Text], **options: Unpack[keywords.Compare]) -> list[_compare.Row]:
    """The options in which runs differ, and their results as mean and spread over seeds."""
    with calling(options, runs=runs) as given:
        return _compare.run(build_options(_compare.CompareOptions, given))


@takes(_baselines.BaselinesOptions)
def baselines(
    data: Data | None = None, *, val_data: Data | None = None, **options: Unpack[keywords.Baselines]
) -> dict[str, Any]:
    """Whether pretraining paid: the `sentence`, the model to `use`, `answers` by labels, the `rows`, and `notes`."""
    with calling(options, data_path=data, val_data=val_data) as given:
        return _baselines.run(build_options(_baselines.BaselinesOptions, given))
