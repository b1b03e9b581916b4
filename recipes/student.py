"""The model that distillation trains, and the layer through which it predicts the teacher's features."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor, nn

import models
from data_pipeline.image_set import Splits
from models.formats.weights import Weights
from models.named_nets import head_name
from models.protocols import feature_width, features
from models.transfer import transfer
from recipes.classifier import choose_architecture, fit_whitening
from training.architecture import ModelOptions, normalisation
from training.placement import seeded
from util import misc
from util.errors import UsageError
from util.options import option, redefault


@dataclass(frozen=True)
class StudentOptions(ModelOptions):
    default_model: str = redefault(ModelOptions, "default_model", "vit_small_patch16")
    init: str | None = option(None, "start from these weights: a file, a folder, a URL or a Hub name")
    drop_path: float = option(0.0, "stochastic depth", low=0, below=1)


def build_student(options: StudentOptions, splits: Splits, weights: Weights | None, resuming: bool) -> Any:
    """A classifier without a head. A ViT learns in its class token, which is what a probe will read."""
    unlabelled = replace(splits, class_names=())
    config = choose_architecture(options, unlabelled, weights, resuming, probe=True, drop_path=options.drop_path)
    with seeded(options.seed):
        student: Any = models.build(replace(config, probe_head=False))
    student.card = normalisation(options, splits, weights).of_pixels()
    if weights and not resuming:
        misc.say(str(transfer(weights, student, leave_out=(f"{head_name(student)}.",))))
    elif not weights and hasattr(student, "fit_whitening"):
        fit_whitening(student, splits.train, options)
    return student


class _Projector(nn.Linear):
    """Predicts the teacher's features, less their `mean` and over their `deviation` in the training images."""

    def __init__(self, width: int, targets: Tensor) -> None:
        super().__init__(width, targets.shape[1])
        self.mean, self.deviation = nn.Buffer(targets.mean(dim=0)), nn.Buffer(targets.var(dim=0).mean().sqrt())
        if not self.deviation > 1e-6 * targets.abs().mean():
            raise UsageError("the teacher gives all images the same features, so there is nothing to learn from it")


class StudentWithProjector(nn.Module):
    """A checkpoint keeps the two apart, so that its model is the student alone."""

    def __init__(self, student: Any, targets: Tensor, seed: int) -> None:
        """`targets` are the teacher's features of some training images."""
        super().__init__()
        self.student, self.config, self.card = student, student.config, student.card
        with seeded(seed):
            self.projector = _Projector(feature_width(student), targets)

    def forward(self, imgs: Tensor, targets: Any = None, output: Literal["losses", "features"] = "losses") -> Tensor:
        """Each image's squared error, as a share of the teacher's variance: predicting the mean gives 1."""
        own, projector = features(self.student, imgs), self.projector
        if output == "features":
            return own
        return (projector(own).float() - (targets - projector.mean) / projector.deviation).square().mean(dim=1)
