"""I-JEPA (Assran et al. 2023, arXiv:2301.08243): from one block of an image, predict the features of four others.

It is written as a method of your own would be, outside vision-recipes. With no arguments it trains on the built-in
sample. Then: vision-recipes linprobe --finetune THE_RUNS_FOLDER
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vision_recipes.data_pipeline.draws import Draws
from vision_recipes.data_pipeline.views import ResizedCropView
from vision_recipes.evaluation.inference import centre_view, collect, normalised_for
from vision_recipes.evaluation.metric import Metric
from vision_recipes.models import EncoderConfig, VisionTransformer, register_model
from vision_recipes.models.patches import sincos_positions, take
from vision_recipes.models.transformer import Block, LayerNorm, run_blocks
from vision_recipes.training.architecture import ModelOptions, build_model, starting_weights
from vision_recipes.training.averaging import WeightAverage
from vision_recipes.training.data import open_data
from vision_recipes.training.optimizers import OPTIMIZERS, build_optimizer, decay_groups
from vision_recipes.training.placement import place
from vision_recipes.training.plan import make_plan
from vision_recipes.training.run import Run
from vision_recipes.util.cli import exit_with
from vision_recipes.util.config import parse_options
from vision_recipes.util.errors import UsageError
from vision_recipes.util.launch import launch
from vision_recipes.util.options import option, redefault

Range = tuple[float, float]


@dataclass(frozen=True)
class JepaOptions(ModelOptions):
    """Pretrain with I-JEPA. Masks, momentum and decay are the paper's; sizes and the schedule suit a CPU."""

    default_model: str = redefault(ModelOptions, "default_model", "vit_micro_patch4")
    epochs: int = redefault(ModelOptions, "epochs", 2)
    warmup_epochs: float = redefault(ModelOptions, "warmup_epochs", 0.2)
    blr: float = redefault(ModelOptions, "blr", 4e-3)
    weight_decay: float = redefault(ModelOptions, "weight_decay", 0.04)
    final_weight_decay: float = option(0.4, "the decay rises to this in a line, unless it is 0", low=0)
    momentum: float = option(0.996, "of the target encoder's average; it rises to 1 in a line", low=0, high=1)
    predictor_depth: int | None = option(None, "the predictor's blocks; unset: the checkpoint's, or 2", low=1, high=64)
    min_crop: float = option(0.8, "the least share of an image's area in a crop", above=0, high=1)
    optimizer: str = option("adamw", "one of ours, or a plugin's", registry=OPTIMIZERS)


def block_shapes(grid: tuple[int, int], scale: Range, aspect: Range) -> Tensor:
    """[shapes, 2]: each height and width, in patches, whose shares of the image's sides meet both ranges."""
    shapes = torch.cartesian_prod(torch.arange(1, grid[0] + 1), torch.arange(1, grid[1] + 1))
    area = shapes.prod(dim=1).double() / (grid[0] * grid[1])
    ratio = (shapes[:, 0] * grid[1]).double() / (shapes[:, 1] * grid[0])
    fits = (scale[0] <= area) & (area <= scale[1]) & (aspect[0] <= ratio) & (ratio <= aspect[1])
    if not fits.any():
        raise UsageError(f"{grid[0]}×{grid[1]} patches are too few for I-JEPA's blocks: lower --patch_size")
    return shapes[fits]


def draw_block(grid: tuple[int, int], shapes: Tensor, noise: Tensor) -> Tensor:
    """bool [batch, patches]: one of the shapes, anywhere that it fits. `noise` is [batch, 3]."""
    size = shapes[(noise[:, 0] * len(shapes)).long()]
    corner = (noise[:, 1:] * (torch.tensor(grid) - size + 1)).long()
    offsets = torch.cartesian_prod(torch.arange(grid[0]), torch.arange(grid[1])) - corner[:, None]
    return ((offsets >= 0) & (offsets < size[:, None])).all(dim=2)


def pick(region: Tensor, count: int, noise: Tensor) -> Tensor:
    """[batch, count] of the region's patches, at random. Those of a region that has fewer come round again."""
    return (noise - 2 * region).argsort(dim=1).gather(1, torch.arange(count) % region.sum(dim=1, keepdim=True))


class MultiBlock:
    """Makes a loader yield `(imgs, context, targets)`. Their shapes never change, so XLA compiles the step once."""

    def __init__(self, grid: tuple[int, int]) -> None:
        self.grid, self.patches = grid, grid[0] * grid[1]
        self.target_shapes = block_shapes(grid, scale=(0.15, 0.2), aspect=(0.75, 1.5))
        self.context_shapes = block_shapes(grid, scale=(0.85, 1.0), aspect=(1.0, 1.0))

    def __call__(self, images: Tensor, labels: Tensor, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
        context = draw_block(self.grid, self.context_shapes, draws.uniform("context", 3))
        targets, smallest = [], int(self.target_shapes.prod(dim=1).min())
        for number in range(4):  # they cover 80% at most, so some context is always left
            block = draw_block(self.grid, self.target_shapes, draws.uniform(f"target {number}", 3))
            targets.append(pick(block, smallest, draws.uniform(f"patches {number}", self.patches)))
            context &= ~block
        kept = pick(context, self.patches // 4, draws.uniform("patches", self.patches))  # the paper's mean share
        return images, kept, torch.stack(targets, dim=1)


@dataclass(frozen=True, kw_only=True)
class JepaConfig(EncoderConfig):
    predictor_depth: int = 2


class Predictor(nn.Module):
    """A ViT of half the encoder's width, which reads the context beside a mask token for each patch of one block."""

    def __init__(self, config: JepaConfig) -> None:
        super().__init__()
        width = replace(config, embed_dim=config.embed_dim // 2).embed_dim  # which checks it against the heads
        self.narrow, self.widen = nn.Linear(config.embed_dim, width), nn.Linear(width, config.embed_dim)
        self.mask_token = nn.Parameter(torch.randn(width) * 0.02)
        self.positions = nn.Buffer(sincos_positions(config.grid, width)[:, 1:].clone(), persistent=False)
        self.blocks = nn.ModuleList(Block(config, width, config.num_heads) for _ in range(config.predictor_depth))
        self.norm = LayerNorm(width, eps=config.norm_eps)

    def forward(self, encoded: Tensor, context: Tensor, targets: Tensor) -> Tensor:
        known = self.narrow(encoded) + take(self.positions, context)  # [batch, context, width]
        wanted = self.mask_token + take(self.positions, targets)  # [batch, blocks, patches, width]
        x = torch.cat([known[:, None].expand(-1, targets.shape[1], -1, -1), wanted], dim=2).flatten(0, 1)
        x = run_blocks(self.blocks, x, wanted=slice(context.shape[1], None))
        return self.widen(self.norm(x)).reshape(len(targets), -1, encoded.shape[-1])


@register_model("ijepa", encoder="target_encoder")  # which is what the other commands take from a checkpoint
class IJepa(nn.Module):
    def __init__(self, config: JepaConfig) -> None:
        super().__init__()
        self.context_encoder, self.predictor = VisionTransformer(config.as_classifier()), Predictor(config)
        self.context_encoder.pos_embed.requires_grad_(False)
        self.target_encoder = copy.deepcopy(self.context_encoder).requires_grad_(False)

    def forward(self, pixels: Tensor, context: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's loss, and its mean target [batch, width]."""
        imgs = normalised_for(self, pixels)
        with torch.no_grad():
            tokens = self.target_encoder(imgs, output="tokens").float()  # of the whole image: it is masked afterwards
            tokens = (tokens - tokens.mean(-1, True)) / tokens.std(-1, keepdim=True)  # so shrinking gains nothing
        predicted = self.predictor(self.context_encoder(imgs, output="tokens", ids_keep=context), context, targets)
        errors = F.mse_loss(predicted.float(), take(tokens, targets.flatten(1)), reduction="none")
        return errors.mean(dim=(1, 2)), tokens.mean(dim=1)


def effective_rank(features: Tensor) -> float:
    """RankMe (Garrido et al. 2023): 1 if all images have the same features, and at most their width."""
    singular = torch.linalg.svdvals(features.double())
    return torch.special.entr(singular / singular.sum()).sum().exp().item()


def pretrain(options: JepaOptions) -> dict[str, Any]:
    with Run(options, "ijepa") as run:
        weights = starting_weights(run, options, None)
        splits = open_data(run, weights, limit=2000)
        plan = make_plan(options, len(splits.train))
        model = place(build_model("ijepa", options, splits, weights, resuming=bool(run.resumed)), options)
        optimizer = build_optimizer(options.optimizer, model, decay_groups(model, options.weight_decay), plan.lr)
        masks = MultiBlock(model.config.grid)
        view = ResizedCropView(model.config.input_size, options.min_crop, flip=False)
        loader = plan.loader(splits.train, view, masks)
        held_out = plan.eval_loader(splits.held_out, centre_view(model), masks)
        steps = options.epochs * loader.steps_per_epoch
        average = WeightAverage(model.context_encoder, model.target_encoder, options.momentum)

        def loss(batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
            losses, features = model(*batch)  # in a collapse, the loss and the spread over images both fall to 0
            return {"loss": losses.mean(), "spread": features.std(dim=0, correction=0).mean()}

        def raise_decay() -> None:
            for group in filter(lambda group: group["weight_decay"], optimizer.param_groups):
                group["weight_decay"] = between(options.weight_decay, options.final_weight_decay, run.step / steps)

        def follow(step: int) -> None:
            average.decay = between(options.momentum, 1.0, (step - 1) / steps)
            average.update(step)

        def evaluate() -> dict[str, float]:
            rows = collect(model, held_out, lambda batch: torch.column_stack(model(*batch)), plan.precision).values
            return {"val_loss": rows[:, 0].mean().item(), "feature_rank": effective_rank(rows[:, 1:])}

        run.track([Metric("feature_rank", higher_is_better=True)], model=model, optimizer=optimizer)
        run.announce(splits, model, plan.batches, f"{plan.lr:.3g}")
        phase = plan.phase(model, optimizer, loss, before_update=raise_decay, after_update=follow)
        return plan.train(run, [phase], loader, evaluate)


def between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


def main(argv: list[str] | None = None) -> dict[str, Any]:
    return launch(pretrain, parse_options(JepaOptions, argv, "ijepa"))


if __name__ == "__main__":
    exit_with(main)
