"""Networks that learn from labels, and so can be judged only on labels that they have not seen.

Each is first trained without some of the folds. If it helps on those, it goes on with all labels.
"""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from data_pipeline.image_set import ImageSet
from data_pipeline.loading.batches import images_and_labels
from data_pipeline.loading.loaders import TrainLoader
from models.lora import attention_layers
from recipes.few_labels.encoding import Candidate
from recipes.few_labels.features import Features
from recipes.few_labels.labels import Labels
from recipes.few_labels.learners import FeatureSpace, Learner, softened
from recipes.few_labels.progress import Progress
from recipes.few_labels.starting import BATCH, small_copies
from recipes.few_labels.student import Trainee, label_loss, new_student, student_loss
from recipes.few_labels.symmetry import MirroredCropView
from recipes.few_labels.timed_training import Schedule, train
from training.placement import seeded

_STUDENT_EPOCHS, _STUDENT_STEPS = 20, 600  # on trial, which ends once it has had both. Half as many follow
_FINETUNING_EPOCHS = 10


@dataclass
class Trained(ABC):
    features: Features  # that teach it
    mirrors: list[str]
    progress: Progress

    @cached_property
    def candidate(self) -> Candidate:
        return self._candidate()

    @cached_property
    def _model(self) -> Trainee:
        with seeded(self.features.encoder.options.seed):
            return Trainee(self.candidate.member, self.features.encoder.pool.card, self._head())

    def learn(self, space: FeatureSpace, labels: Labels, learner: Learner, is_trial: bool, seconds: float) -> None:
        options, network = self.features.encoder.options, self.candidate.member.network
        images = self._images(space, labels, learner)
        view = MirroredCropView(network.config.input_size, min_area=0.5, mirrors=self.mirrors)
        loader = TrainLoader(
            images, view, images_and_labels, options, batch_size=min(BATCH, len(images)), seed=options.seed
        )
        title = f"{self.candidate.name}, {'on trial' if is_trial else 'on all labels'}"
        # Another start may find other images readable, and then chooses anew.
        taught = [(view.name, view.weight) for view in self.features.used], len(images), self.mirrors
        schedule = self._schedule(title, self.progress.file_for(f"{title} {taught}"), seconds, len(loader))
        schedule = schedule if is_trial else replace(schedule, max_epochs=max(2, schedule.max_epochs // 2))
        loss, precision = self._loss, options.resolved_precision()
        train(
            self._model, lambda batch: loss(self._model(batch[0]), batch[1]), loader, schedule, self.progress, precision
        )

    @abstractmethod
    def _candidate(self) -> Candidate: ...

    @abstractmethod
    def _head(self) -> nn.Module: ...

    @abstractmethod
    def _images(self, space: FeatureSpace, labels: Labels, learner: Learner) -> ImageSet:
        """With their targets."""

    @abstractmethod
    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def _schedule(self, title: str, file: Path, seconds: float, steps: int) -> Schedule: ...


class Student(Trained):
    """A small network that learns every image's propagated label, and its joint features, from crops of it."""

    def _candidate(self) -> Candidate:
        pool = self.features.encoder.pool
        own = [view.candidate.member.network for view in self.features.views if view.candidate.is_trained_here]
        network = (
            copy.deepcopy(own[0])
            if own
            else new_student(pool.size, pool.images.channels, self.features.encoder.options.seed)
        )
        return Candidate.of("a student", network, pool)

    def _head(self) -> nn.Module:
        width = sum(view.values.shape[1] for view in self.features.used)
        return nn.Linear(self.candidate.widths[-1], len(self.features.encoder.pool.task.names) + width)

    @cached_property
    def _pixels(self) -> ImageSet:
        encoder = self.features.encoder
        return small_copies(
            encoder.pool.images.subset(self.features.rows), self.candidate.member.network.config.input_size, encoder
        )

    def _images(self, space: FeatureSpace, labels: Labels, learner: Learner) -> ImageSet:
        scores = learner(space, labels).scores
        targets = (
            softened(scores, 0.12)
            if labels.kind == "classes"
            else scores.clip(0, 1)
            if labels.kind == "sets"
            else scores
        )
        targets[labels.rows] = labels.targets
        return replace(self._pixels, labels=np.hstack([targets, space.features]))

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        task = self.features.encoder.pool.task
        return student_loss(outputs, targets, task.label_kind, len(task.names))

    def _schedule(self, title: str, file: Path, seconds: float, steps: int) -> Schedule:
        return Schedule(title, file, seconds, max(_STUDENT_EPOCHS, _STUDENT_STEPS // steps), lr=8e-3)


@dataclass
class FineTuned(Trained):
    start: Candidate

    def _candidate(self) -> Candidate:
        return Candidate(f"{self.start}, fine-tuned", copy.deepcopy(self.start.member), self.start.widths)

    def _head(self) -> nn.Module:
        linear = nn.Linear(width := self.start.widths[-1], len(self.features.encoder.pool.task.names))
        nn.init.zeros_(linear.weight)  # so that a random head's gradients do not wreck the features
        return nn.Sequential(nn.BatchNorm1d(width, affine=False), linear)

    def _images(self, space: FeatureSpace, labels: Labels, learner: Learner) -> ImageSet:
        images = self.features.encoder.pool.images
        return replace(images.subset(self.features.rows[labels.rows]), labels=labels.targets)

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return label_loss(outputs, targets, self.features.encoder.pool.task.label_kind)

    def _schedule(self, title: str, file: Path, seconds: float, steps: int) -> Schedule:
        network = self.start.member.network
        is_small = sum(each.numel() for each in network.parameters()) < 2e6
        is_transformer = bool(attention_layers(network))
        lr = 1e-3 if is_small else 3e-5 if is_transformer else 3e-4
        return Schedule(title, file, seconds, _FINETUNING_EPOCHS, lr, "adamw", head_lr_scale=2e-3 / lr)
