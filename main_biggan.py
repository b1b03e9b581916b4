"""Trains a BigGAN. With no arguments it runs configs/biggan/quickstart.yaml on the built-in sample."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from data_pipeline.image_set import ImageSet, Splits
from data_pipeline.views import ShiftView
from engine_gan import gan_phases
from models.biggan import Discriminator, Generator, GeneratorDiscriminator
from recipes.gan.evaluation import Evaluation
from recipes.gan.flags import differences
from recipes.gan.networks import architecture, build
from recipes.gan.options import BigGANOptions, make_gan_plan
from recipes.gan.records import log_singular_values
from training.averaging import WeightAverage
from training.data import open_for_generator
from training.optimizers import adamw
from training.run import Run
from util import misc
from util.cli import exit_with
from util.config import build_options, read_flags
from util.errors import UsageError
from util.launch import launch


def _held_out(options: BigGANOptions, splits: Splits) -> ImageSet | None:
    if options.real_split == "train":
        return None
    if splits.val is None:
        raise UsageError(f"--real_split val needs a val or test split, and {splits.description} has none")
    return splits.val


def train_biggan(options: BigGANOptions, cautions: Sequence[str] = ()) -> dict[str, Any]:
    for caution in cautions:
        misc.warn(caution)
    with Run(options, "biggan") as run:
        if options.resume and not (run.resumed or options.init) and (run.folder / "G.pth").is_file():
            raise UsageError(
                f"a run of BigGAN-PyTorch's cannot be resumed: start from its weights, --init {run.folder}"
            )
        splits = open_for_generator(run)
        if len(splits.class_names) < 2:
            misc.say(f"classes: {splits.description} gives none, so this GAN is unconditional")
        plan = make_gan_plan(options, len(splits.train))
        config = architecture(options, splits, run.resumed)
        start = replace(options, init=None, load_weights=None) if run.resumed else options  # they may be gone by now
        G, D = build(Generator, config, start, splits), build(Discriminator, config, start, splits)
        has_average = "G_ema" in run.resumed if run.resumed and options.eval else options.ema
        G_ema = build(Generator, config, start, splits) if has_average else None
        ema = WeightAverage(G, G_ema, options.ema_decay, options.ema_start) if G_ema else None
        G_optimizer = adamw([{"params": list(G.parameters())}], (options.G_B1, options.G_B2), options.adam_eps)
        D_optimizer = adamw([{"params": list(D.parameters())}], (options.D_B1, options.D_B2), options.adam_eps)

        view = ShiftView((config.resolution, config.resolution), shift=0, flip="random" if options.augment else "none")
        loader = plan.loader(splits.train, view)
        sampled = G_ema if G_ema and options.use_ema else G
        evaluation = Evaluation(sampled, splits.train, run, plan, _held_out(options, splits))
        run.track(evaluation.metrics, G=G, D=D, G_ema=G_ema, optimizer=G_optimizer, D_optimizer=D_optimizer)
        run.every(options.sample_every, evaluation.draw)
        log_singular_values(G, D, run, options)
        run.announce(replace(splits, val=None), G, plan.batches, f"G {options.G_lr:.3g}, D {options.D_lr:.3g}")

        def draw_untrained(epoch: int) -> None:
            if run.step == 0:
                evaluation.draw()  # the starting point, and on XLA the sampler's one compilation

        phases = gan_phases(GeneratorDiscriminator(G, D), (G_optimizer, D_optimizer), plan, ema, evaluation.fed_to_D)
        return plan.train(run, phases, loader, evaluation, before_epoch=draw_untrained)


def launch_biggan(given: dict[str, Any]) -> dict[str, Any]:
    """`given` are flags or keywords. `--config_from_name` puts a run's config.yaml below them."""
    options = build_options(BigGANOptions, given, "biggan")
    if options.config_from_name:
        saved = {"config": f"{options.in_own_terms().output_dir}/config.yaml", "max_steps": None, "max_hours": None}
        options = build_options(BigGANOptions, saved | given, "biggan")
    return launch(partial(train_biggan, cautions=differences(options)), options.in_own_terms())


def main(argv: Sequence[object] | None = None) -> dict[str, Any]:
    """Returns the contents of results.json."""
    return launch_biggan(read_flags(BigGANOptions, argv, "biggan"))


if __name__ == "__main__":
    exit_with(main)
