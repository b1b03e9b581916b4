"""One step and one evaluation of a student, and the teacher's features that both compare it with."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from data_pipeline.draws import Draws
from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.loading.loaders import TrainLoader, check_unreadable
from data_pipeline.loading.ready import at_most, native_size
from data_pipeline.views import CentreView, Size, View
from evaluation.feature_cache import cached_outputs
from evaluation.inference import Outputs, centre_view, collect, normalised_for
from evaluation.metric import Metric
from recipes.quick_probe import QuickProbe
from recipes.student import StudentWithProjector
from recipes.teacher import Teacher
from training.plan import Plan
from training.run import Run
from util import misc
from util.phase import Phase

MAX_CACHED_BYTES = 2 << 30  # each rank holds the features in memory
_STATISTICS_IMAGES = 1000  # training images


class TeacherTargets:
    """Images with the teacher's features: those of the whole image, computed once, or those of each crop."""

    def __init__(self, teacher: Teacher, student_size: Size, train: ImageSet, plan: Plan[Any]) -> None:
        self.teacher, self._train, self._plan = teacher, train, plan
        self._view = _StudentCentreView(teacher.size, student_size[0] / student_size[1])
        self.is_cached = plan.options.cache_features and not plan.options.eval
        if self.is_cached:
            width = self._computed(at_most(train, 8)).values.shape[1]
            if 4 * width * len(train) > MAX_CACHED_BYTES:
                misc.warn(f"the teacher's features pass {MAX_CACHED_BYTES >> 30} GB, so it sees each crop instead")
                self.is_cached = False
        sample = train if self.is_cached else at_most(train, _STATISTICS_IMAGES)
        self.train_features = self.features_of(sample)
        check_unreadable(self.train_features.left_out, len(train), plan.options.max_unreadable)

    def features_of(self, images: ImageSet) -> Outputs:
        plan, options = self._plan, self._plan.options
        if not options.cache_features:
            return self._computed(images)
        key = self.teacher.identity, self._view, options.ignore_exif, plan.precision
        return cached_outputs(lambda: self._computed(images), images, key, options.cache_path, "teacher")

    def _computed(self, images: ImageSet) -> Outputs:
        loader = self._plan.eval_loader(images, self._view)
        return collect(self.teacher, loader, lambda batch: self.teacher(batch[0]), self._plan.precision)

    def loader(self, view: View) -> TrainLoader:
        """Yields the student's images with the cached features, or else with the teacher's images."""
        if self.is_cached:
            return self._plan.loader(with_targets(self._train, self.train_features), view)
        stored = native_size(self._train)
        has_more_detail = stored is None or min(stored) > min(view.size)
        zoom = max(1, min(self.teacher.size) / min(view.size)) if has_more_detail else 1
        larger = replace(view, size=(round(view.size[0] * zoom), round(view.size[1] * zoom)))
        return self._plan.loader(self._train, larger, _StudentAndTeacherCrops(view.size, self.teacher.size))

    def phase(self, model: StudentWithProjector, optimizer: torch.optim.Optimizer) -> Phase:
        def loss(batch: tuple[Tensor, Tensor]) -> Tensor:
            with torch.no_grad():
                targets = batch[1] if self.is_cached else self.teacher(batch[1])
            return model(batch[0], targets).mean()

        def prepare(batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            return normalised_for(model, batch[0]), batch[1]

        return self._plan.phase(model, optimizer, loss, prepare=prepare)


def with_targets(images: ImageSet, features: Outputs) -> ImageSet:
    """The images that could be read, with their features for labels, so that a substitute image has its own."""
    images = images.subset(features.indices.numpy()) if features.left_out else images
    return replace(images, labels=features.values.numpy())


@dataclass(frozen=True)
class _StudentCentreView(View):
    """The part of an image that the student is scored on, which has its `aspect`, at another size."""

    aspect: float  # height over width

    def __call__(self, images: Tensor, draws: Draws) -> Tensor:
        centre = CentreView((self.size[0], max(1, round(self.size[0] / self.aspect))))(images)
        return CentreView(self.size, squash=True)(centre)


@dataclass(frozen=True)
class _StudentAndTeacherCrops:
    student: Size
    teacher: Size

    def __call__(self, crops: Tensor, labels: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        return CentreView(self.student, squash=True)(crops), CentreView(self.teacher, squash=True)(crops)


class Evaluation:
    """The share of the teacher's variance in held-out images that is left unexplained, and now and then a probe."""

    def __init__(
        self, model: StudentWithProjector, targets: TeacherTargets, splits: Splits, run: Run, plan: Plan[Any]
    ) -> None:
        self._model, self._precision = model, plan.precision
        val = at_most(splits.held_out, plan.options.val_images)
        self._probe = probe = QuickProbe(splits, val, run, plan)
        self.metrics = [Metric("val_loss", higher_is_better=False), *probe.metrics]
        self._targets = targets.features_of(val)
        self._loader = plan.eval_loader(with_targets(val, self._targets), centre_view(model))
        self._teacher_acc1 = probe.accuracy(targets.features_of(probe.train), self._targets) if probe.metrics else None

    def __call__(self) -> dict[str, Any]:
        model = self._model
        losses = collect(model, self._loader, lambda b: model(normalised_for(model, b[0]), b[1]), self._precision)
        metrics: dict[str, Any] = {"val_loss": losses.values.double().mean().item()}
        if self._probe.is_due:
            metrics |= {"probe_acc1": self._probe.accuracy_of(model), "teacher_probe_acc1": self._teacher_acc1}
            metrics["probe_n"] = self._probe.count
        return metrics | {"n": len(losses.values), "left_out": self._targets.left_out + losses.left_out}
