"""`--lora_rank`, for the recipes that go on from pretrained weights."""

from dataclasses import dataclass
from typing import Any

from models.formats.files import state_of
from models.lora import add_adapters, rank_in
from training.placement import seeded
from training.run import Run
from util import misc
from util.errors import UsageError
from util.options import option


@dataclass(frozen=True)
class LoraOptions:
    lora_rank: int | None = option(
        None, "train only adapters of this rank in a ViT's attention, its norms and the head", low=1, unset="-1"
    )


def lora_rank(run: Run, is_pretrained: bool) -> int | None:
    """A run that is resumed or scored keeps its own."""
    asked: int | None = run.options.lora_rank  # type: ignore[attr-defined]
    if run.resumed is None:
        if asked and not is_pretrained:
            raise UsageError("--lora_rank would leave random weights frozen: give pretrained ones, or set it to -1")
        return asked
    own = rank_in(state_of(run.resumed))
    if asked != own and not run.options.eval:
        raise UsageError(
            f"{run.resume_from} was trained with --lora_rank {own or -1}: resume with that, "
            "or start a new run from its weights"
        )
    return own


def with_adapters(model: Any, rank: int | None, seed: int, network: Any = None) -> Any:
    """`network` is the part of `model` that gets them. Its first layer is trained too, unless it reads plain RGB."""
    if rank:
        card = model.card
        with seeded(misc.derive_seed(seed, "adapters")):
            add_adapters(network or model, rank, len(card.mean) != 3 or bool(card.bands) or card.full_precision)
    return model
