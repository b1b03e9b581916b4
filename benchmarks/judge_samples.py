"""Does a BigGAN draw the class that it was asked for, and do its samples vary?

    python -m benchmarks.judge_samples --generator GAN_RUN --classifier CLASSIFIER_RUN

The classifier must have been trained on real images of the same data set.
"""

from dataclasses import dataclass
from typing import Any

import torch

import models
from data_pipeline.labels.classes import require_same_classes
from data_pipeline.opening import open_splits
from data_pipeline.options import SourceOptions
from data_pipeline.purpose import Purpose
from data_pipeline.views import CentreView
from evaluation.generation import generate, noise, within_class_deviation
from evaluation.inference import centre_view, normalised_for
from util.cli import exit_with
from util.config import parse_options
from util.options import option


@dataclass(frozen=True)
class JudgeOptions(SourceOptions):
    """Judge a generator's samples with a classifier of real images."""

    generator: str = option("", "a BigGAN checkpoint", required=True)
    classifier: str = option("", "a classifier's checkpoint", required=True)
    num: int = option(1000, "samples, and real images to compare them with", low=2)


@torch.no_grad()
def main() -> None:
    options = parse_options(JudgeOptions, None)
    G: Any = models.load(options.generator)
    judge: Any = models.load(options.classifier)
    require_same_classes(G.card.class_names, judge.card.class_names, options.classifier)
    labels = torch.arange(options.num) % G.config.n_classes
    fake = generate(G, noise(options.num, G.dim_z, seed=1) * G.card.z_var**0.5, labels, batch_size=100)
    recognised = judge(normalised_for(judge, centre_view(judge)(fake))).argmax(dim=1) == labels

    train = open_splits(options, Purpose("classes", G.config.channels)).only_labelled().train
    assert train.labels is not None
    chosen = torch.linspace(0, len(train) - 1, options.num).long().tolist()
    real = torch.cat([CentreView((G.config.resolution,) * 2)(train.read(index)[None]) for index in chosen])
    variety = within_class_deviation(fake, labels) / within_class_deviation(real, torch.tensor(train.labels[chosen]))
    print(f"requested class recognised: {recognised.float().mean():.1%}; variety within a class: {variety:.2f} of real")


if __name__ == "__main__":
    exit_with(main)
