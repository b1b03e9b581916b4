"""The frozen model that distillation learns from, and how it is shown images that were read for another."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import models
from data_pipeline import sample
from data_pipeline.normalisation import misfit, normalise
from data_pipeline.views import Size
from evaluation.feature_cache import digest_of
from models import ModelCard, ModelError
from models.architectures import as_size
from models.bands import OTHER_BANDS, band_mixing
from models.first_layer import first_layer_in_fp32
from models.formats.weights import Weights
from models.limits import MAX_HEADS, MAX_SIDE
from models.loading import read_weights
from models.protocols import features
from models.secrets import without_secrets
from training.placement import seeded
from training.run import Run
from training.statistics import GOOD_FIT
from util import misc
from util.errors import UsageError
from util.options import option

_SAMPLE_TEACHER = Path(sample.__file__).with_name("teacher.safetensors")
_LUMA = [0.299, 0.587, 0.114]


@dataclass(frozen=True)
class TeacherOptions:
    teacher: str | None = option(None, "a file, a folder, a URL or a Hub name; the built-in sample has its own")
    teacher_input_size: tuple[int, ...] = option((), "one side or both; unset: its own", low=1, high=MAX_SIDE)
    teacher_min_side: int | None = option(
        None, "or else the student's size, enlarged to this side, if that is below its own", low=1, high=MAX_SIDE
    )
    teacher_bands: tuple[int, ...] = option(
        (), "the bands that it is shown, numbered as for --bands; unset: its own, or all", low=0
    )
    teacher_num_heads: int | None = option(None, "for original weights of an unpublished size", low=1, high=MAX_HEADS)

    def teacher_hints(self) -> dict[str, Any]:
        """For what a file may not tell. A decoder is never run, so nobody should be asked about it."""
        return {"decoder_num_heads": 1} | ({"num_heads": self.teacher_num_heads} if self.teacher_num_heads else {})


class Teacher(nn.Module):
    """Takes images of its own `size`, but with the student's channels: as bytes, or normalised for the student."""

    def __init__(self, model: Any, student: ModelCard, bands: tuple[int, ...]) -> None:
        super().__init__()
        self.model, self.student_card, self.size = model.requires_grad_(False), student, model.config.input_size
        if student.full_precision:
            first_layer_in_fp32(model)
        scale, shift = channel_map(model, student, bands)
        self.scale, self.shift = nn.Buffer(scale[:, :, None, None]), nn.Buffer(shift[:, None, None])
        self.identity = digest_of(self.state_dict(), (model.config, student.mean, student.std)).hex()
        self.weights_digest = digest_of(model.state_dict()).hex()

    def forward(self, images: Tensor) -> Tensor:
        values = normalise(images, self.student_card.mean, self.student_card.std)
        return features(self.model, (values[:, None] * self.scale).sum(dim=2) + self.shift).float()


def channel_map(model: Any, card: ModelCard, bands: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
    """A matrix [its channels, the images'] and a shift, for images that were normalised by `card`.

    Undoing one normalisation, choosing channels and applying the other is one affine map.
    """
    have, wanted = len(card.mean), model.config.in_chans
    if not bands and model.card.stored_bands == (card.stored_bands or have):
        bands = model.card.bands
    if not bands and have != wanted and {have, wanted} != {1, 3}:
        misc.say(OTHER_BANDS.format(model.source, wanted, have))
        return band_mixing(model.card, card), torch.zeros(wanted)
    mixing = _mixing(card.bands or tuple(range(have)), have, wanted, bands, model.source)
    centre, spread = (torch.tensor(values) for values in (card.mean, card.std))
    own = tuple((mixing @ centre).tolist()), tuple((mixing @ spread).tolist())
    statistics = model.card.mean, model.card.std
    if card.full_precision != model.card.full_precision and misfit(own, *statistics) > GOOD_FIT:
        misc.say(f"{model.source} takes the images' statistics, since its own are for values on another scale")
        statistics = own
    mean, std = (torch.tensor(values) for values in statistics)
    return mixing * spread / std[:, None], (mixing @ centre - mean) / std


def load_teacher(options: TeacherOptions, student: Any) -> Teacher:
    source, hints = options.teacher or _SAMPLE_TEACHER, options.teacher_hints()
    with misc.master_first(), seeded(0):  # one download for each host; and replicas that are threads take turns
        try:
            size = _input_size(options, read_weights(source, hints), student.config.input_size)
        except ModelError as error:  # --num_heads is the student's
            message = str(error).replace("give num_heads", "give --teacher_num_heads")
            if "://" in str(source) and without_secrets(str(source)) == source and getattr(options, "resume", None):
                message += ". A run keeps no password or query string: if the URL had one, give it again as --teacher"
            raise ModelError(message) from None
        model: Any = models.load(source, input_size=size, **hints)
    millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
    shape = "×".join(map(str, (model.config.in_chans, *size)))
    misc.say(f"teacher: {model.source}, {millions:.2f} M parameters, images of {shape}")
    return Teacher(model, student.card, options.teacher_bands).eval().to(misc.backend().device)


def require_same_teacher(run: Run, teacher: Teacher) -> None:
    """A path may come to hold other weights, as the folder of a run that goes on does."""
    run.entries["teacher"] = teacher.weights_digest
    if run.resumed is None:
        return
    if "teacher" not in run.resumed:
        raise UsageError(f"{run.resume_from} is no checkpoint of distill: use it as --teacher, or as --init")
    if run.resumed["teacher"] != teacher.weights_digest:
        raise UsageError(
            f"{run.resume_from} learnt from other weights than {teacher.model.source} holds: "
            "give those as --teacher, or start a new run from the student with --init"
        )


def _input_size(options: TeacherOptions, weights: Weights, students: Size) -> Size:
    own = weights.config.input_size
    if options.teacher_input_size or not options.teacher_min_side:
        return as_size(options.teacher_input_size or own)
    stem = weights.state.get("patch_embed.proj.weight")  # of our ViTs and timm's
    patch = getattr(weights.config, "patch_size", 1) if stem is None else stem.shape[-1]
    zoom = max(1, options.teacher_min_side / min(students))
    size = as_size([math.ceil(round(side * zoom) / patch) * patch for side in students])
    return size if math.prod(size) < math.prod(own) else own


def _mixing(read: tuple[int, ...], have: int, wanted: int, bands: tuple[int, ...], source: str) -> Tensor:
    """`read` are the numbers of the images' bands, which make `have` channels."""
    if bands and not (set(bands) <= set(read) and len(bands) in (1, wanted)):
        raise UsageError(
            f"{source} is to be shown the bands {' '.join(map(str, bands))}, but takes {wanted}, or one, of those that "
            f"are read ({' '.join(map(str, read))}): change --teacher_bands or --bands"
        )
    if bands or have in (1, wanted):
        return torch.eye(have)[list(map(read.index, bands) if bands else range(have))].expand(wanted, -1)
    return torch.tensor([_LUMA])
