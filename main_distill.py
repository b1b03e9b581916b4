"""Teaches a model another's features. With no arguments it runs configs/distill/quickstart.yaml on the sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from data_pipeline.views import ResizedCropView
from engine_distill import Evaluation, TeacherTargets
from recipes.quick_probe import QuickProbeOptions
from recipes.student import StudentOptions, StudentWithProjector, build_student
from recipes.teacher import TeacherOptions, load_teacher, require_same_teacher
from training.architecture import starting_weights
from training.data import open_data
from training.optimizers import OPTIMIZERS, build_optimizer, decay_groups
from training.placement import place
from training.plan import make_plan
from training.run import Run
from util.cli import exit_with
from util.config import parse_options
from util.errors import UsageError
from util.launch import launch
from util.options import option, redefault


@dataclass(frozen=True)
class DistillOptions(QuickProbeOptions, TeacherOptions, StudentOptions):
    """Train a student to predict a teacher's features of unlabelled images."""

    example = "distill --config small_data --data_path photos --teacher facebook/dinov2-small"
    main_options = "data_path teacher model input_size output_dir epochs batch_size resume xla"

    epochs: int = redefault(StudentOptions, "epochs", 100)
    warmup_epochs: float = redefault(StudentOptions, "warmup_epochs", 5)
    optimizer: str = option("adamw", "one of ours, or a plugin's", registry=OPTIMIZERS)
    cache_features: bool = option(True, "the teacher sees each whole image once; otherwise each of the student's crops")
    min_crop: float = option(0.5, "the least share of an image's area in a crop", above=0, high=1)
    flip: bool = option(True, "mirror half of the images")
    val_images: int = option(2000, "hold out, and evaluate on, at most this many images", low=1)


def distill(options: DistillOptions) -> dict[str, Any]:
    if not options.teacher and (options.data_path or options.dataset != "auto"):
        raise UsageError("--teacher must be given: a checkpoint, or a Hub name such as facebook/dinov2-small")
    if options.eval and not options.resume:
        raise UsageError("--eval scores a student together with its projector: give its run with --resume")
    with Run(options, "distill") as run:
        weights = starting_weights(run, options, options.init)
        splits = open_data(run, weights, limit=options.val_images)
        plan = make_plan(options, len(splits.train))
        student = build_student(options, splits, weights, resuming=bool(run.resumed))
        del weights
        teacher = load_teacher(options, student)
        require_same_teacher(run, teacher)
        run.announce(splits, student, plan.batches, f"{plan.lr:.3g}")

        targets = TeacherTargets(teacher, student.config.input_size, splits.train, plan)
        model = place(StudentWithProjector(student, targets.train_features.values, options.seed), options)
        groups = decay_groups(model, options.weight_decay)
        optimizer = build_optimizer(options.optimizer, model, groups, plan.lr, betas=(0.9, 0.95))
        loader = targets.loader(ResizedCropView(student.config.input_size, options.min_crop, flip=options.flip))
        evaluation = Evaluation(model, targets, splits, run, plan)
        run.track(evaluation.metrics, model=student, projector=model.projector, optimizer=optimizer)
        return plan.train(run, [targets.phase(model, optimizer)], loader, evaluation)


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    """Returns the contents of results.json."""
    return launch(distill, parse_options(DistillOptions, argv, "distill"))


if __name__ == "__main__":
    exit_with(main)
